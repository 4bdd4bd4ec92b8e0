"""Users' modules and optimisers, in processes where these can share them, and otherwise in turn."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from tests.parallel.helpers import a3c, either_way, in_turn
from tests.probes import Probe, same, weights


class Given(BaseFeaturesExtractor):
    def __init__(self, observation_space, module):
        super().__init__(observation_space, 2)
        self.module, self.gain = module, 1.0

    def forward(self, observations):
        return self.gain * self.module(observations)


def with_module(module, **settings):
    options = {"features_extractor_class": Given, "features_extractor_kwargs": {"module": module}, "net_arch": [8]}
    return a3c(lambda: Probe(spaces.Box(4, 6, (2,))), policy_kwargs=options, **settings)


def with_optimizer(kind, **options):
    return a3c(policy_kwargs={"net_arch": [8], "optimizer_class": kind, "optimizer_kwargs": options})


@either_way
def test_a_pretrained_module_keeps_its_weights_until_it_is_thawed(processes):
    module = nn.Linear(2, 2).requires_grad_(False)
    model = with_module(module, processes=processes)
    module.weight.copy_(th.eye(2))
    model.learn(64)
    assert module.weight.equal(th.eye(2))
    module.requires_grad_(True)
    model.learn(64)
    assert not module.weight.equal(th.eye(2))
    assert model.policy.optimizer.state[module.weight]["step"] == 8


@either_way
def test_batch_norm_follows_the_observations(processes):
    norm = nn.BatchNorm1d(2, momentum=0.5)
    with_module(norm, processes=processes).learn(320)
    np.testing.assert_allclose(norm.running_mean, 5, atol=1)


def test_processes_can_follow_turns_on_the_torch_path():
    model = with_module(nn.Linear(2, 2))
    model.processes = False
    model.learn(32).processes = True
    assert model.learn(32).num_timesteps == 32


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        (th.optim.RMSprop, {}, "square_avg"),
        (RMSpropTFLike, {}, "square_avg"),
        (th.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, "momentum_buffer"),
        (th.optim.AdamW, {"amsgrad": True}, "max_exp_avg_sq"),
    ],
)
def test_the_state_of_common_optimisers_is_shared(kind, options, name):
    model = with_optimizer(kind, **options).learn(32)
    state = model.policy.optimizer.state[model.policy.value_net.bias][name]
    before = state.clone()
    model.learn(32)
    assert not state.equal(before)


class Counting(th.optim.SGD):
    """Counts its steps in a way that processes cannot share."""

    def __init__(self, parameters, lr, place):
        super().__init__(parameters, lr)
        self.param_groups[0]["place"] = place
        self.table()["count"] = th.zeros(()) if place == "new tensor" else 0

    def table(self):
        group = self.param_groups[0]
        return {"attribute": vars(self), "group": group}.get(group["place"], self.state[group["params"][0]])

    def step(self, closure=None):
        self.table()["count"] = self.table()["count"] + 1
        super().step()


@pytest.mark.parametrize("place", ["attribute", "group", "number", "new tensor"])
def test_an_optimiser_with_other_state_takes_every_step(place):
    with in_turn("Counting"):
        model = with_optimizer(Counting, place=place).learn(64)
    assert model.policy.optimizer.table()["count"] == 8


def test_an_optimisers_hooks_see_every_step():
    model, calls = a3c(), []
    model.policy.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    with in_turn("hooks"):
        model.learn(64)
    assert len(calls) == 8


def test_trying_an_optimiser_leaves_no_trace():
    tried, untried = (with_optimizer(th.optim.NAdam) for _ in range(2))
    untried.processes = False
    with in_turn("NAdam"):
        tried.learn(64)
    assert same(weights(tried), weights(untried.learn(64)))
