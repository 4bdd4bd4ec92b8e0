"""Each compiled layer, and each product with a network's Jacobian, against autograd's whole Jacobian."""

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_ac_family import NPG, PathwisePG
from sb3_ac_family.nets import compiled, in_torch
from sb3_ac_family.nets.compiled import CompiledNetwork, with_actions
from sb3_ac_family.nets.in_torch import TorchNetwork
from sb3_ac_family.nets.layers import compiled_layers
from tests.networks import VECTOR, both_paths, randomize
from tests.probes import Probe

HIDDEN = {
    "Tanh": nn.Tanh,
    "ReLU": nn.ReLU,
    "LeakyReLU": lambda: nn.LeakyReLU(0.2),
    "ELU": lambda: nn.ELU(0.7),
    "SiLU": nn.SiLU,
    "GELU": nn.GELU,
    "GELU by tanh": lambda: nn.GELU("tanh"),
    "Mish": nn.Mish,
    "LayerNorm": lambda: nn.Sequential(nn.LayerNorm(6, 0.1, elementwise_affine=False), nn.ReLU()),
    "LayerNorm with parameters": lambda: nn.Sequential(nn.LayerNorm(6, 0.1), nn.Tanh()),
}


class Heads(nn.Module):
    """A function of three observed numbers and two actions. One head gives two columns, and several give one each."""

    def __init__(self, hidden, n_heads, first=tuple):
        super().__init__()
        th.manual_seed(0)
        width = 2 if n_heads == 1 else 1
        self.heads = nn.ModuleList(
            nn.Sequential(*first(), nn.Linear(5, 6), hidden(), nn.Linear(6, 6), hidden(), nn.Linear(6, width))
            for _ in range(n_heads)
        )
        randomize(self)

    def forward(self, pairs):
        return th.cat([head(th.cat(pairs, dim=1)) for head in self.heads], dim=1)

    def network(self, path):
        if path == "torch":
            return TorchNetwork(self, list(self.parameters()), th.device("cpu"))
        return CompiledNetwork(with_actions(np.asarray), [compiled_layers([head]) for head in self.heads])


def assert_products_are_exact(module, network, n_rows=7):
    observations, actions = th.randn(n_rows, 3), th.randn(n_rows, 2, requires_grad=True)
    outputs = module((observations, actions))
    u, v = th.randn(outputs.shape), th.randn(network.size)
    entries = [th.autograd.grad(entry, network.parameters, retain_graph=True) for entry in outputs.ravel()]
    jacobian = th.stack([nn.utils.parameters_to_vector(entry) for entry in entries]).reshape(*outputs.shape, -1)
    by_row = th.einsum("ro,rop->rp", u, jacobian)
    at_actions = th.autograd.grad(outputs, actions, u)[0]

    inputs, outputs = network.own((observations, actions.detach())), outputs.detach()
    u, v, fresh = network.own(u), network.own(v), network.linearize(inputs)
    for _ in ("right after its forward pass", "after another batch's"):
        np.testing.assert_allclose(fresh.outputs, outputs, atol=1e-5)
        np.testing.assert_allclose(fresh.gradient(u), by_row.sum(0), atol=1e-4)
        np.testing.assert_allclose(fresh.row_gradients(u), by_row, atol=1e-4)
        np.testing.assert_allclose(fresh.action_gradient(u), at_actions, atol=1e-5)
        np.testing.assert_allclose(fresh.tangent(network.own(v)), jacobian @ th.as_tensor(v), atol=1e-4)
        np.testing.assert_allclose(network(inputs), outputs, atol=1e-5)
        network((3 * inputs[0], inputs[1]))
    return fresh


@both_paths
@pytest.mark.parametrize("n_heads", [1, 3])
@pytest.mark.parametrize("hidden", HIDDEN)
def test_every_product(hidden, n_heads, path):
    module = Heads(HIDDEN[hidden], n_heads)
    for n_rows in (1, 7):
        assert_products_are_exact(module, module.network(path), n_rows)


@pytest.mark.parametrize("first", [nn.SiLU, lambda: nn.LayerNorm(5)], ids=["activation", "LayerNorm"])
def test_a_network_may_begin_with_any_layer(first):
    module = Heads(nn.Tanh, 2, lambda: [first()])
    assert_products_are_exact(module, module.network("NumPy"))


@both_paths
def test_chunks_give_what_one_pass_does(path, monkeypatch):
    for backend in (compiled, in_torch):
        monkeypatch.setattr(backend, "CHUNK_ROWS", 3)
    monkeypatch.setattr(in_torch, "KEPT_NUMBERS", 9 * 2)  # The other two are computed again for each product.
    module = Heads(HIDDEN["LayerNorm with parameters"], 2)
    linearization = assert_products_are_exact(module, module.network(path), n_rows=10)
    assert list(linearization.map_chunks(lambda _, chunk: len(chunk.outputs))) == [3, 3, 3, 1]


def test_a_large_network_gives_its_rows_gradients_one_at_a_time(monkeypatch):
    monkeypatch.setattr(in_torch, "BATCHED_ROWS_SIZE", 0)
    module = Heads(nn.Tanh, 2)
    assert_products_are_exact(module, module.network("torch"))


def activated(activation, x):
    """Its values and its slopes, by the kernels."""
    nn.init.ones_((identity := nn.Linear(1, 1)).weight)
    nn.init.zeros_(identity.bias)
    layers, column = compiled_layers([identity, activation]), np.float32(x)[:, None]
    y, work = layers.forward(column)
    return y[:, 0], layers.backward(column, work, np.ones_like(y), 0, to_input=True)[1][:, 0]


@pytest.mark.parametrize("name", [name for name in HIDDEN if "LayerNorm" not in name])
def test_activations_are_exact_at_every_size(name):
    sizes = np.geomspace(1e-6, 1e6, 2000, dtype=np.float32)
    x = th.tensor(np.concatenate([-sizes, [0], sizes]), requires_grad=True)
    (y, slopes), expected = activated(HIDDEN[name](), x.detach().numpy()), HIDDEN[name]()(x)
    np.testing.assert_allclose(y, expected.detach(), rtol=2e-6, atol=1e-6 if "GELU" in name else 1e-20)
    np.testing.assert_allclose(slopes, th.autograd.grad(expected.sum(), x)[0], atol=1e-5)


@pytest.mark.parametrize("name", [name for name in HIDDEN if "LayerNorm" not in name])
def test_no_activation_hides_a_nan(name):
    assert np.isnan(activated(HIDDEN[name](), [np.nan] * 37)[0]).all()  # Enough for the vectorised loop and its rest.


def test_a_wrong_shape_never_reaches_a_kernel():
    with pytest.raises(ValueError, match="takes 5 inputs, and the one before it gives 4"):
        compiled_layers([nn.Linear(3, 4), nn.Linear(5, 1)])
    network = CompiledNetwork(np.asarray, [compiled_layers([nn.Linear(3, 4)])])
    with pytest.raises(ValueError, match="rows of 3 features, not of 2"):
        network(np.ones((2, 2), np.float32))
    linearization = network.linearize(np.ones((2, 3), np.float32))
    for product, wrong in ((linearization.gradient, np.ones((3, 4))), (linearization.tangent, np.ones(15))):
        with pytest.raises(ValueError, match="broadcast"):
            product(wrong)


@pytest.mark.parametrize("algorithm", [NPG, PathwisePG])
@pytest.mark.parametrize("hidden", HIDDEN)
def test_these_layers_keep_the_fast_path(hidden, algorithm):
    options = {"net_arch": [6, 6], "activation_fn": HIDDEN[hidden]}
    assert algorithm("MlpPolicy", Probe(VECTOR, VECTOR), policy_kwargs=options).policy.networks().in_numpy


@pytest.mark.parametrize(
    "layer",
    [nn.LayerNorm(4, bias=False), nn.LayerNorm([2, 2], elementwise_affine=False), nn.Linear(4, 4, bias=False)],
    ids=["LayerNorm without a bias", "LayerNorm on two axes", "Linear without a bias"],
)
def test_other_forms_are_left_to_torch(layer):
    assert compiled_layers([layer]) is None
