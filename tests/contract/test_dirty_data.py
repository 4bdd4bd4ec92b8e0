"""Data as it really comes is learned about as well as clean data."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.tasks import Sign, lognormal
from sb3_ac_family import A3C, PathwisePG
from tests.contract.case import case_of, for_cases, with_networks
from tests.probes import Probe

SHIPPED = {
    "NPG": ({"n_steps": 128, "target_kl": 0.1}, 1024),
    "REINFORCE": ({"n_steps": 64, "learning_rate": 0.03}, 1600),
    "QActorCritic": ({"n_steps": 32, "learning_rate": 0.01}, 1200),
    "A3C": ({"n_steps": 32, "learning_rate": 0.01}, 1200),
    "TDLambdaActorCritic": ({"learning_rate": 2e-3}, 1000),
    "PathwisePG": (
        {"learning_starts": 200, "train_freq": 20, "gradient_steps": 10, "batch_size": 32, "tau": 0.1}
        | {"learning_rate": 3e-3},
        1200,
    ),
}
"""Settings under which each class learns the clean task in so many steps."""
shipped = for_cases(lambda case: case.algorithm.__name__ in SHIPPED)
POINTS = np.float32([[-0.8, 0.5], [0.1, -0.9], [0.7, 0.7]])


def sign(case, **options):
    return Sign(real_actions=not case.takes(spaces.Discrete(2)), **options)


def trained(case, env, **overrides):
    settings, steps = SHIPPED[case.algorithm.__name__]
    options = {"gamma": 0.5, "policy_kwargs": {"net_arch": [16]}, "seed": 0} | settings | overrides
    return case.algorithm("MlpPolicy", env, **options).learn(steps)


def with_outlier(number):
    readings = iter([None] * number + [-9999.0])
    return lambda x: next(readings, None) or x


DIRT = {
    "an early outlier": lambda: {"seen": with_outlier(5)},
    "a late outlier": lambda: {"seen": with_outlier(450)},
    "heavy tails": lambda: {"seen": lognormal},
    "float64 with a large offset": lambda: {"seen": lambda x: 1.7e9 + x, "dtype": np.float64},
    "an early huge reward": lambda: {"glitches": {20: -1e6}},
    "a later huge reward": lambda: {"glitches": {300: -1e6}},
}


@shipped
@pytest.mark.parametrize("dirt", DIRT)
def test_dirty_data_is_learned(case, dirt):
    env = sign(case, **DIRT[dirt]())
    assert env.accuracy(trained(case, env)) > 0.85


@pytest.mark.parametrize("name", ["NPG", "PathwisePG"])
def test_float64_keeps_its_digits_in_torch_in_files_and_in_graphs(name, tmp_path):
    case = case_of(name)
    env = sign(case, seen=lambda x: 1.7e9 + x, dtype=np.float64)
    model = trained(case, env, policy_kwargs={"net_arch": [16], "activation_fn": th.nn.Softsign})
    assert not model.policy.networks().in_numpy
    model.save(tmp_path / "model")
    loaded = case.algorithm.load(tmp_path / "model")
    assert env.accuracy(loaded) > 0.85
    observations = 1.7e9 + np.array([[-500], [-0.9], [-0.4], [0.4], [0.9], [500]])
    actions = model.predict(observations, deterministic=True)[0]
    loaded.export(tmp_path / "policy.pt2")
    exported = th.export.load(tmp_path / "policy.pt2").module()
    np.testing.assert_allclose(exported(th.tensor(observations)).detach(), actions, rtol=1e-4)
    if name == "NPG":
        loaded.export(tmp_path / "policy.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        np.testing.assert_array_equal(session.run(None, {"observation": observations})[0], actions)


@shipped
def test_a_rare_input_and_a_rare_reward_still_count(case):
    """The upper action pays 0.1, but costs 100 at one step in thirty, which the observation flags."""

    class Hazard(Probe):
        def observe(self):
            self.observation = np.float32([self.np_random.random() < 1 / 30])
            return self.observation

    def reward(observation, action):
        return float(np.sum(action)) * (-100 if observation[0] else 0.1)

    model = trained(case, Hazard(spaces.Box(0, 1, (1,)), sign(case).action_space, reward, length=1))
    model.learn(model.num_timesteps, reset_num_timesteps=False)
    assert model.predict(np.float32([1]), deterministic=True)[0].sum() <= 0


def endless(offset):
    """The best action is the mean of the observation, and only a time limit ends an episode."""
    space = spaces.Box(-1, 1, (2,))
    return Probe(space, spaces.Box(-1, 1, (1,)), lambda s, a: offset - float(a[0] - s.mean()) ** 2, ending="truncated")


@with_networks
def test_any_large_constant_in_the_rewards_gives_the_same_policy(case):
    options = {"train_freq": 1} if case.algorithm is PathwisePG else {}
    steps = 340 if "TD" in case.algorithm.__name__ else 48 if options else 96
    models = [case.model(endless(level), gamma=0.9, **options).learn(steps) for level in (-100, 100)]
    plain, shifted = (model.predict(POINTS, deterministic=True)[0] for model in models)
    assert np.ptp(plain) > 0.01
    np.testing.assert_allclose(shifted, plain, atol=0.05 * np.ptp(plain))


@shipped
def test_a_task_is_learned_with_a_constant_in_its_rewards(case):
    model = trained(case, endless(1000), gamma=0.9)
    low, high = model.predict(np.float32([[-0.8, -0.8], [0.8, 0.8]]), deterministic=True)[0]
    assert high - low > 0.5


def value_at(model, observation):
    return model.policy.predict_values(model.policy.obs_to_tensor(observation)[0]).item()


@for_cases(lambda case: case.has_networks and case.algorithm is not PathwisePG)
def test_values_are_those_of_an_infinite_horizon_and_follow_a_new_level(case):
    def paying(reward):
        return gym.wrappers.TimeLimit(Probe(spaces.Discrete(4), reward=lambda *_: reward, length=None), 8)

    model = case.model(paying(1), gamma=0.98).learn(300)
    assert value_at(model, 0) == pytest.approx(50, abs=1)
    model.set_env(paying(101))
    assert value_at(model.learn(300), 0) == pytest.approx(5050, rel=0.05)


def test_a3cs_processes_centre_the_shared_values():
    model = A3C("MlpPolicy", lambda: endless(100), n_workers=2, n_steps=32, seed=0).learn(512)
    assert value_at(model, POINTS[0]) == pytest.approx(1e4, rel=0.02)


@for_cases(lambda case: case.has_networks and case.algorithm is not PathwisePG)
def test_values_start_too_high_where_every_step_costs_the_same(case):
    """That is what takes a policy to MountainCar's flag."""
    env = Probe(spaces.Discrete(4), reward=lambda *_: -1, ending="truncated")
    assert value_at(case.model(env).learn(getattr(case.model(env), "n_steps", 0)), 0) > -50


@shipped
def test_the_statistics_follow_a_task_that_changes(case):
    model, moved = trained(case, sign(case)), sign(case, seen=lambda x: x + 100)
    model.set_env(moved)
    assert moved.accuracy(model.learn(6000 if case.algorithm.__name__ != "NPG" else 2000)) > 0.85
