"""LayerNorm, the gradient at a network's input and the lean Adam step, each against torch."""

import copy

import numpy as np
import pytest
import torch as th
from sb3_ac_family.core.descent import Descent
from sb3_ac_family.core.layers import numpy_layers
from sb3_ac_family.core.networks import NumpyNetwork, TorchNetwork
from torch import nn

from tests.pathwise.helpers import randomize, vector
from tests.probes import leaves, same


def both_forms(module):
    return NumpyNetwork(np.asarray, numpy_layers([module])), TorchNetwork(module, list(module.parameters()), "cpu")


def test_layer_norm_and_its_derivatives_match_torch():
    th.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8, 0.1, elementwise_affine=False), nn.ReLU(), nn.Linear(8, 2))
    randomize(module)
    fast, reference = both_forms(module)
    x, u, v = (th.randn(shape).numpy() for shape in ((7, 3), (7, 2), (fast.size,)))
    expected, fresh = reference.linearize(x), fast.linearize(x)
    inputs = th.tensor(x, requires_grad=True)
    module(inputs).backward(th.tensor(u))
    for _ in ("right after its forward pass", "after another batch's"):
        np.testing.assert_allclose(fresh.outputs, expected.outputs, atol=1e-5)
        np.testing.assert_allclose(fresh.gradient(u), expected.gradient(u), atol=1e-4)
        np.testing.assert_allclose(fresh.tangent(v), expected.tangent(v), atol=1e-4)
        np.testing.assert_allclose(fresh.feature_gradient(u), inputs.grad, atol=1e-5)
        fast(3 * x)


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.LayerNorm([2, 2], elementwise_affine=False)])
def test_other_forms_of_layer_norm_are_left_to_torch(norm):
    assert numpy_layers([norm]) is None


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "maximize": True}, {"amsgrad": True}],
    ids=["plain", "options", "amsgrad"],
)
def test_descent_equals_adams_own_step_to_the_last_bit(options):
    module = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    twin, network = copy.deepcopy(module), both_forms(module)[0]
    ours, theirs = (th.optim.Adam(each.parameters(), fused=True, **options) for each in (module, twin))
    descent, rng = Descent(ours, [network]), np.random.default_rng(0)
    for step in range(8):
        gradient = rng.standard_normal(network.size, np.float32)
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            if step == 3:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            if step == 6:
                optimizer.state.clear()
        descent.step(gradient)
        for parameter, piece in zip(twin.parameters(), network.split(gradient), strict=True):
            parameter.grad = th.tensor(piece)
        theirs.step()
        assert same(vector(module), vector(twin))
        assert same(dict(leaves(ours.state_dict())), dict(leaves(theirs.state_dict())))


def test_an_optimisers_hooks_see_every_step():
    module, calls = nn.Linear(2, 1), []
    optimizer, network = th.optim.Adam(module.parameters(), fused=True), both_forms(module)[0]
    descent = Descent(optimizer, [network])
    descent.step(np.ones(3))
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for _ in range(3):
        descent.step(np.ones(3))
    assert len(calls) == 3
