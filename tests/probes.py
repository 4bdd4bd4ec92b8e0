"""Tiny envs and helpers whose right answers are known."""

import copy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback


def sum_of_action(observation, action):
    return float(np.sum(action))


class Probe(gym.Env):
    """Episodes of `length` steps with random observations. It fails on an illegal action, and records the others."""

    def __init__(self, observation_space=None, action_space=None, reward=None, length=4, ending="terminated"):
        self.observation_space = copy.deepcopy(spaces.Discrete(3) if observation_space is None else observation_space)
        self.action_space = copy.deepcopy(spaces.Discrete(2) if action_space is None else action_space)
        self.reward = reward or sum_of_action
        self.length, self.ending = length, ending
        self.actions, self.observations = [], []

    def observe(self):
        self.observation = self.sampler.sample()
        self.observations.append(self.observation)
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None or not hasattr(self, "sampler"):
            self.sampler = copy.deepcopy(self.observation_space)
            self.sampler.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"illegal action {action!r}"
        self.actions.append(np.array(action))
        self.time += 1
        reward, over = self.reward(self.observation, action), self.time == self.length
        return self.observe(), reward, over and self.ending != "truncated", over and self.ending != "terminated", {}


class Clock(Probe):
    """The observation is the number of steps since the reset, and each step pays 1."""

    def __init__(self, action_space=None, length=4, ending="terminated", reward=None):
        super().__init__(spaces.Discrete(length + 1), action_space, reward or (lambda *_: 1), length, ending)

    def observe(self):
        self.observation = self.time
        return self.time


class Recorder(BaseCallback):
    """Keeps `read(self)` from every step, and stops training at call number `stop_at`."""

    def __init__(self, read=lambda callback: None, stop_at=None):
        super().__init__()
        self.read, self.stop_at, self.seen = read, stop_at, []

    def _on_step(self):
        self.seen.append(self.read(self))
        return self.n_calls != self.stop_at


def leaves(tree, prefix=""):
    if isinstance(tree, dict | list | tuple):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(branch, f"{prefix}/{key}")
    else:
        yield prefix, tree.cpu().numpy().copy() if isinstance(tree, th.Tensor) else tree


def snapshot(model):
    """Every number in `get_parameters()`, optimiser state included."""
    return dict(leaves(model.get_parameters()))


def weights(model):
    return dict(leaves(model.policy.state_dict()))


def same(first, second):
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        return False
    return True


def set_table(layer, table):
    """Make a linear layer on one-hot states output the rows of `table`."""
    with th.no_grad():
        layer.weight[:] = th.tensor(np.asarray(table, np.float32).reshape(len(table), -1).T)
        layer.bias.zero_()
