"""A small A3C with two envs, and ways to tell how its workers ran."""

import os
from contextlib import contextmanager

import gymnasium as gym
import pytest
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_ac_family import A3C
from tests.probes import Probe, Recorder

either_way = pytest.mark.parametrize("processes", [True, False], ids=["in processes", "in turn"])


class Watcher(Recorder):
    only_watches = True


def a3c(env=Probe, policy="MlpPolicy", **settings):
    settings = settings if isinstance(env, VecEnv) else {"n_workers": 2} | settings
    return A3C(policy, env, **{"seed": 0, "n_steps": 8, "device": "cpu", "policy_kwargs": {"net_arch": [8]}} | settings)


def subprocesses(*makers):
    return SubprocVecEnv(list(makers), "fork")


@contextmanager
def in_turn(reason):
    """Expects exactly one warning that the workers take turns, which gives this reason."""
    with pytest.warns(UserWarning, match=f"take turns.*{reason}") as caught:
        yield
    assert sum("take turns" in str(warning.message) for warning in caught) == 1


class Signed(gym.Wrapper):
    """Says in each info which process took the step."""

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"pid": os.getpid()}


def stepped_here(model, budget=64):
    """For each step of `Signed` envs in a call of `learn`, whether this process took it."""
    recorder = Watcher(lambda callback: [info["pid"] == os.getpid() for info in callback.locals["infos"]])
    model.learn(budget, recorder)
    return [here for call in recorder.seen for here in call]


def at_call(number, change, kind=Recorder):
    """A callback that calls `change(callback)` once."""
    return kind(lambda callback: change(callback) if callback.n_calls == number else None)
