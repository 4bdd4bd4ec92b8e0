"""Steps from flat gradients, and Adam in NumPy, against torch's own optimisers."""

import copy
from importlib import import_module

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_ac_family.nets.compiled import CompiledNetwork
from sb3_ac_family.nets.descent import Descent
from sb3_ac_family.nets.in_torch import TorchNetwork
from sb3_ac_family.nets.layers import compiled_layers
from tests.networks import vector
from tests.probes import leaves


class Twins:
    """Two copies of a module with an Adam each. One is stepped by `Descent` and the other by torch alone."""

    def __init__(self, **options):
        th.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
        self.twin, self.rng = copy.deepcopy(self.module), np.random.default_rng(0)
        self.optimizers = [th.optim.Adam(each.parameters(), 0.1, **options) for each in (self.module, self.twin)]
        self.descents = {
            first: Descent(self.optimizers[0], [CompiledNetwork(np.asarray, [compiled_layers([self.module[first:]])])])
            for first in (0, 2)
        }

    def step(self, first=0):
        """Step the layers from `first` on, and compare the weights and the optimisers' state."""
        self.twin.zero_grad()
        for parameter in self.twin[first:].parameters():
            parameter.grad = th.tensor(self.rng.standard_normal(parameter.shape, np.float32))
        self.descents[first].step(np.concatenate([p.grad for p in self.twin[first:].parameters()], axis=None))
        self.optimizers[1].step()
        np.testing.assert_allclose(vector(self.module), vector(self.twin), atol=1e-6)
        ours, theirs = (dict(leaves(optimizer.state_dict()["state"])) for optimizer in self.optimizers)
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-7, err_msg=name)

    @property
    def in_numpy(self):
        return self.descents[0].compiled_adam() is not None


@pytest.mark.parametrize(
    ("options", "in_numpy"),
    [
        ({}, True),
        ({"fused": True, "betas": (0.5, 0.9), "eps": 0.1}, True),
        ({"weight_decay": 0.1}, False),
        ({"maximize": True, "fused": True}, False),
        ({"amsgrad": True}, False),
    ],
    ids=str,
)
def test_a_step_equals_adams_own(options, in_numpy):
    twins = Twins(**options)
    for step in range(8):
        for optimizer in twins.optimizers:
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            if step == 1:
                optimizer.earlier = copy.deepcopy(optimizer.state_dict())
            if step == 3:
                optimizer.load_state_dict(optimizer.earlier)
            if step == 6:
                optimizer.state.clear()
        twins.step()
        assert twins.in_numpy == in_numpy


def forget_the_last_layer(optimizer):
    for parameter in optimizer.param_groups[0]["params"][2:]:
        del optimizer.state[parameter]


def step_the_last_bias(optimizer):
    optimizer.zero_grad()
    optimizer.param_groups[0]["params"][-1].grad = th.ones(1)
    optimizer.step()


@pytest.mark.parametrize("change", [forget_the_last_layer, step_the_last_bias])
def test_a_change_to_part_of_the_state_counts(change):
    twins = Twins()
    twins.step()
    for optimizer in twins.optimizers:
        change(optimizer)
    twins.step()


def test_shared_state_stays_in_place_while_another_process_counts_a_step():
    module = nn.Linear(2, 1).share_memory()
    optimizer = th.optim.Adam(module.parameters())
    descent = Descent(optimizer, [CompiledNetwork(np.asarray, [compiled_layers([module])])])
    adam = descent.compiled_adam()
    optimizer.state[module.weight]["step"] += 1
    assert descent.compiled_adam() is adam
    assert all(tensor.is_shared() for state in optimizer.state.values() for tensor in state.values())


def test_descents_that_overlap_share_the_optimisers_state():
    twins = Twins()
    for first in (0, 2, 0, 2, 2, 0):
        twins.step(first)


@pytest.mark.parametrize("kind", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_see_every_step_for_as_long_as_they_last(kind, is_global):
    twins, calls = Twins(), []
    twins.step()
    register = getattr(twins.optimizers[0], f"register_step_{kind}_hook")
    if is_global:
        register = getattr(import_module("torch.optim.optimizer"), f"register_optimizer_step_{kind}_hook")
    with register(lambda optimizer, *_: calls.append(optimizer)):
        for _ in range(3):
            twins.step()
    twins.step()
    assert calls.count(twins.optimizers[0]) == 3
    assert twins.in_numpy


@pytest.mark.filterwarnings("error")  # A scheduler warns if it has not seen the optimiser step.
def test_a_scheduler_sets_the_rate():
    twins = Twins()
    twins.step()
    schedulers = [th.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in twins.optimizers]
    for _ in range(3):
        twins.step()
        for scheduler in schedulers:
            scheduler.step()
    assert twins.optimizers[0].param_groups[0]["lr"] == 0.1 / 8


@pytest.mark.parametrize("kind", ["pre", "post"])
def test_without_torchs_private_lists_of_hooks_torch_steps(kind, monkeypatch):
    for name in (f"_optimizer_step_{kind}_hooks", f"_global_optimizer_{kind}_hooks"):
        twins = Twins()
        assert twins.in_numpy
        with monkeypatch.context() as patch:
            patch.delattr(import_module("torch.optim.optimizer") if "global" in name else twins.optimizers[0], name)
            assert not twins.in_numpy


def test_gradients_of_shared_parameters_are_summed_and_then_clipped():
    first, shared, last, other = parameters = [nn.Parameter(th.zeros(1)) for _ in range(4)]
    networks = [TorchNetwork(None, own, th.device("cpu")) for own in ([first, shared], [last, shared])]
    other.grad = th.ones(1)
    Descent(th.optim.SGD(parameters, 1), networks).step(th.tensor([2.0, 1]), th.tensor([6.0, 2]), max_norm=0.7)
    assert [parameter.item() for parameter in parameters] == pytest.approx([-0.2, -0.3, -0.6, 0])
