"""Simulators of torch tensors: the same updates as from arrays, with nothing sent to the host at each step."""

from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from sb3_ac_family import NPG, REINFORCE, QActorCritic
from sb3_ac_family.envs import TorchCartPole, TorchPendulum
from tests.batched.simulators import Tensors, simulator
from tests.masks.tasks import Masked
from tests.networks import ACTION_KINDS, VECTOR, both_devices, randomize, vector
from tests.probes import Probe, Recorder

TO_HOST = ("numpy", "__array__", "item", "tolist", "__float__", "__int__", "__bool__", "__index__")
each_class = pytest.mark.parametrize("kind", [NPG, QActorCritic, REINFORCE])


@pytest.fixture
def conversions(monkeypatch):
    counts = Counter()

    def counting(name, method):
        def convert(tensor, *args, **kwargs):
            counts[name] += 1
            counts["largest"] = max(counts["largest"], tensor.numel() * tensor.is_floating_point())
            return method(tensor, *args, **kwargs)

        return convert

    for name in TO_HOST:
        monkeypatch.setattr(th.Tensor, name, counting(name, getattr(th.Tensor, name)))
    return counts


SIMULATORS = {
    "CartPole": partial(TorchCartPole, 16),
    "Pendulum": partial(TorchPendulum, 16),
    "next-step, with masks": lambda: Tensors(simulator([lambda: Masked(Probe(VECTOR, spaces.Discrete(3)))] * 4)),
}


@each_class
@pytest.mark.filterwarnings("ignore:No episode finished")
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("name", SIMULATORS)
def test_no_step_waits_for_the_host(kind, policy, name, conversions):
    model = kind(policy, SIMULATORS[name](), n_steps=24, stats_window_size=3).learn(1)
    conversions.clear()
    steps = Recorder(lambda _: conversions.total())
    model.learn(24 * model.n_envs, steps, reset_num_timesteps=False)
    assert len(set(steps.seen[1:])) == 1
    assert conversions["largest"] <= 3, "the update sent more than a few numbers to the host"


@both_devices
@each_class
@pytest.mark.parametrize("actions", ACTION_KINDS)
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=lambda mode: mode.value)
def test_tensors_give_the_updates_that_arrays_do(kind, actions, mode, device):
    def change(wrap):
        env = wrap(simulator([partial(Probe, VECTOR, ACTION_KINDS[actions], length=3, ending="truncated")] * 2, mode))
        options = {"net_arch": [6], "optimizer_kwargs": {"eps": 1e-2}}
        model = kind(
            "MlpPolicy", env, seed=0, n_steps=8, policy_kwargs=options, **({"cg_max_steps": 3} if kind is NPG else {})
        )
        randomize(model.policy)
        start = vector(model.policy)
        return model, vector(model.learn(32).policy) - start

    (_, expected), (model, found) = change(lambda env: env), change(partial(Tensors, device=device))
    assert model.trajectory.rewards.device.type == model.device.type == device
    assert np.abs(expected).max() > 1e-4
    np.testing.assert_allclose(found, expected, rtol=1e-2, atol=2e-6 + 1e-3 * np.abs(expected).max())


def test_callbacks_get_arrays_and_their_edits_count(tmp_path):
    def edit(callback):
        callback.locals["rewards"] = 5 * callback.locals["rewards"]
        assert isinstance(callback.locals["new_obs"], np.ndarray)
        assert (
            callback.locals["values"].shape[0] == len(callback.locals["log_probs"]) == len(callback.locals["actions"])
        )
        callback.model.save(tmp_path / "model")

    model = NPG("MlpPolicy", TorchCartPole(2), n_steps=3).learn(1, Recorder(edit))
    assert (model.rollout_buffer.rewards == 5).all()
    assert next(model.rollout_buffer.get()).returns.shape == (6,)
    assert model.predict(th.zeros(2, 4))[0].shape == (2,)


@pytest.mark.parametrize("broken", [0, 1], ids=["observation", "reward"])
def test_nan_is_refused_before_the_update(broken):
    class Broken(TorchCartPole):
        def step(self, actions):
            answer = super().step(actions)
            answer[broken][0] = th.nan if self.ages[1] == 2 else answer[broken][0]
            return answer

    model = NPG("MlpPolicy", Broken(2), n_steps=2)
    before = vector(model.policy)
    with pytest.raises(ValueError, match="NaN or infinite"):
        model.learn(4)
    np.testing.assert_array_equal(vector(model.policy), before)


@both_devices
@pytest.mark.parametrize("kind", [TorchCartPole, TorchPendulum])
def test_the_shipped_tasks_step_as_gymnasiums(kind, device):
    ours, original, n_ends = kind(3, device), gym.make(kind.like), 0
    ours.reset(seed=0)
    original.reset(seed=0)
    original.action_space.seed(0)
    for _ in range(420):
        original.unwrapped.state = ours.state[1].cpu().double().numpy()
        action = original.action_space.sample()
        *expected, _ = original.step(action)
        _, *found, info = ours.step(th.as_tensor(np.array([action] * 3), device=device))
        for own, theirs in zip((info["final_obs"], *found), expected, strict=True):
            np.testing.assert_allclose(own[1].cpu(), theirs, atol=1e-4)
        if expected[2] or expected[3]:
            n_ends += 1
            original.reset()
            assert (ours.state[1].abs().cpu() <= th.tensor(kind.start_range)).all()
    assert n_ends >= 2
