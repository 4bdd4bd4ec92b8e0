"""What a model learns from is what happened, whatever the env does with its arrays."""

import copy
import warnings
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from sb3_ac_family import NPG
from tests.contract.case import for_cases, with_networks
from tests.probes import Probe, Recorder, same, weights

COUNTS = spaces.MultiDiscrete([3, 3])
VECTOR = spaces.Box(-1, 1, (2,))
BITS = spaces.Box(0, 1, (3,), bool)


class Reusing(gym.ObservationWrapper):
    """Gives the same arrays at every step."""

    kept = None

    def observation(self, observation):
        self.kept = copy.deepcopy(observation) if self.kept is None else self.kept
        for key in observation if isinstance(observation, dict) else ():
            self.kept[key][:] = observation[key]
        if not isinstance(observation, dict):
            self.kept[:] = observation
        return self.kept


class Editing(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action.copy())
        action -= 1
        return result


@for_cases()
@pytest.mark.parametrize("space", [COUNTS, spaces.Dict(a=COUNTS, b=spaces.MultiBinary(2))], ids=["array", "Dict"])
def test_an_env_that_reuses_its_observation(case, space):
    def learned(wrap, vectorise):
        def make():
            env = case.env(space, length=3, ending="truncated")
            return case.adapt(wrap(env.unwrapped))

        policy = "MultiInputPolicy" if case.has_networks and isinstance(space, spaces.Dict) else None
        model = case.model(vectorise(make), policy).learn(64)
        model.get_env().close()
        return weights(model)

    wanted = learned(lambda env: env, lambda make: make())
    assert same(learned(Reusing, lambda make: make()), wanted)
    assert same(learned(Reusing, lambda make: DummyVecEnv([make])), wanted)


class Continuing(Probe):
    """A plant that a reset leaves as it is."""

    def reset(self, **options):
        kept = getattr(self, "observation", None)
        first, info = super().reset(**options)
        return first if kept is None else kept, info


@pytest.mark.parametrize("space", [VECTOR, spaces.Dict(a=VECTOR, b=COUNTS)], ids=["array", "Dict"])
def test_where_the_last_observation_cannot_be_saved_from_the_reset_that_is_said(space):
    def learn(env):
        with closing(env):
            NPG("MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy", env, n_steps=32).learn(32)

    def reusing():
        return Reusing(Probe(space, ending="truncated"))

    with pytest.raises(ValueError, match=r"same array.*TransformObservation"):
        learn(VecMonitor(DummyVecEnv([reusing])))
    with pytest.warns(UserWarning, match=r"same array.*TransformObservation"):
        learn(SubprocVecEnv([reusing], "fork"))
    with warnings.catch_warnings(action="error"):
        learn(VecMonitor(DummyVecEnv([lambda: Continuing(space, ending="truncated")])))
        learn(VecMonitor(DummyVecEnv([lambda: gym.wrappers.TransformObservation(reusing(), copy.deepcopy, None)])))


@for_cases()
def test_a_reward_that_is_a_vector(case):
    def make():
        return case.env(reward=lambda *_: np.ones(2))

    for env in (make(), SubprocVecEnv([make], "fork")):
        with closing(env), pytest.raises(ValueError, match="reward must be one number, but the env gives 2"):
            case.model(env).learn(8)
    with pytest.raises((TypeError, ValueError), match="reward: that must be one number"):
        case.model(DummyVecEnv([make])).learn(8)


@with_networks
def test_an_env_that_edits_its_action(case):
    for space in filter(case.takes, (COUNTS, spaces.Box(-1, 1, (2,)))):
        env, seen = case.env(action_space=space), Recorder(lambda callback: callback.locals["clipped_actions"][0])
        edited = case.model(Editing(env)).learn(64, seen)
        assert same(weights(edited), weights(case.model(case.env(action_space=space)).learn(64)))
        assert same(seen.seen, env.actions)


@with_networks
@pytest.mark.parametrize("in_dict", [False, True], ids=["Box", "Dict"])
def test_booleans_under_vec_normalize_are_learned_from_as_floats_are(case, in_dict):
    def learned(dtype):
        def converted(bits):
            return {"bits": bits.astype(dtype)} if in_dict else bits.astype(dtype)

        box = spaces.Box(0, 1, (3,), dtype)
        space = spaces.Dict(bits=box) if in_dict else box
        env = gym.wrappers.TransformObservation(case.env(BITS, length=3, ending="truncated"), converted, space)
        model = case.model(VecNormalize(DummyVecEnv([lambda: env])), "MultiInputPolicy" if in_dict else None)
        return model.learn(64).policy.parameters_to_vector()

    np.testing.assert_allclose(learned(bool), learned(np.float64), atol=1e-4)


OUTSIDE = {
    "below": (spaces.Discrete(3), -1, "-1"),
    "above": (spaces.Discrete(3, start=-1), 2, "2"),
    "MultiDiscrete": (COUNTS, np.array([0, 3]), r"0,? 3"),
    "MultiBinary": (spaces.MultiBinary(2), np.array([2, 0]), r"2,? 0"),
    "Tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]), (0, -7), "-7"),
}


@for_cases()
@pytest.mark.parametrize("name", OUTSIDE)
def test_an_observation_outside_its_space(case, name):
    space, outside, shown = OUTSIDE[name]
    env = case.env(space, ending="truncated")
    probe, model = env.unwrapped, case.model(env)
    observe = probe.observe
    with pytest.raises(ValueError, match=shown):
        model.predict(outside)
    for time in (0, 2, 4):  # At a reset, within an episode, and at a time limit.
        probe.observe = lambda time=time: outside if probe.time == time else observe()
        probe.observation = None
        with pytest.raises(ValueError, match=shown):
            model.learn(64)
