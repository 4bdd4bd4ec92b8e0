"""Small models and tasks for the tests of PathwisePG."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ac_family import PathwisePG
from tests.probes import Probe

STATES, ACTIONS = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))


def probe(**options):
    return Probe(**{"observation_space": STATES, "action_space": ACTIONS} | options)


def small(env=None, policy="MlpPolicy", **settings):
    defaults = {"seed": 0, "learning_starts": 16, "batch_size": 16, "buffer_size": 500, "learning_rate": 1e-3}
    defaults |= {"train_freq": 1, "gradient_steps": -1, "n_steps": 1, "policy_delay": 1}
    settings["policy_kwargs"] = {"net_arch": [16, 16]} | settings.get("policy_kwargs", {})
    return PathwisePG(policy, probe() if env is None else env, **defaults | settings)


class Counter(gym.Env):
    """Observes (label, episode, time), and pays `reward` at every step."""

    observation_space, action_space = spaces.Box(0, 1000, (3,)), spaces.Box(-1, 1, (1,))

    def __init__(self, label=0, length=5, ending="truncated", reward=1.0):
        self.label, self.length, self.ending, self.reward, self.episode = label, length, ending, reward, -1

    def observe(self):
        return np.array([self.label, self.episode, self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return (
            self.observe(),
            self.reward,
            over and self.ending != "truncated",
            over and self.ending != "terminated",
            {},
        )


def counters(n_envs, first_label=0, **options):
    return DummyVecEnv([partial(Counter, first_label + index, **options) for index in range(n_envs)])
