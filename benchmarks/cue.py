"""A task that needs both memory and masks."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """Shows one of two cues, and `delay` steps later pays 1 for naming it. Until then only waiting is allowed.

    It observes a blank, the first cue, the second cue or the question. The actions name a cue, or are two ways to wait.
    """

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def __init__(self, delay: int = 10) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return 1 + self.cue, {}

    def action_masks(self) -> np.ndarray:
        return np.array([True, True, False, False]) == (self.time == self.delay)

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if not self.action_masks()[action]:
            raise ValueError(f"The action {action} is forbidden")
        self.time += 1
        return 3 * (self.time == self.delay), float(action == self.cue), self.time > self.delay, False, {}
