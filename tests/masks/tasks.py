"""Envs with action masks, which fail on a forbidden action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker


def group_sizes(space):
    if isinstance(space, spaces.MultiBinary):
        return [2] * space.n
    return [space.n] if isinstance(space, spaces.Discrete) else list(space.nvec)


class Masked(gym.Wrapper):
    """Forbids a random option of each group, and after an episode's end everything."""

    def __init__(self, env, in_info=True):
        super().__init__(env)
        self.in_info, self.n_steps = in_info, 0

    def draw(self, is_over=False):
        sizes = group_sizes(self.action_space)
        self.groups = [(np.arange(size) != self.np_random.integers(size)) & (not is_over) for size in sizes]
        if not self.in_info:
            return {}
        is_tuple = isinstance(self.action_space, spaces.MultiDiscrete)
        return {"action_mask": tuple(self.groups) if is_tuple else np.concatenate(self.groups).astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options=options)[0], self.draw()

    def step(self, action):
        choices = np.ravel(action) - getattr(self.action_space, "start", 0)
        assert all(group[choice] for group, choice in zip(self.groups, choices, strict=True)), "a forbidden action"
        self.n_steps += 1
        *answer, _ = self.env.step(action)
        return *answer, self.draw(answer[2] or answer[3])


def by_info(env):
    return Masked(env)


def by_method(env):
    return ActionMasker(Masked(env, in_info=False), lambda inner: np.concatenate(inner.groups).tolist())
