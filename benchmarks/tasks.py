"""Tasks in the units that users bring. Importing this registers them with Gymnasium."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class StockKeeping(gym.Env):
    """A shop orders one product each day. An order arrives two days later, and demand that finds no stock is lost.

    It observes the units in stock, the two orders on their way, the weekday, and the day's purchase price. The reward
    is the day's profit in cents.
    """

    DEMAND = (300, 280, 320, 380, 560, 820, 140)
    SALE_PRICE, HOLDING_COST, SHELF = 450, 30, 5000

    def __init__(self) -> None:
        high = np.array([self.SHELF, 2000, 2000, 6, 400], np.float32)
        self.observation_space, self.action_space = spaces.Box(0, high), spaces.Box(0, 2000, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock, self.orders, self.day = self.np_random.uniform(0, 1000), [400.0, 400.0], self.np_random.integers(7)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        order = float(action[0])
        sold = min(self.stock, self.np_random.gamma(16, self.DEMAND[self.day] / 16))
        profit = self.SALE_PRICE * sold - self.price * order - self.HOLDING_COST * (self.stock - sold)
        self.stock = min(self.stock - sold + self.orders[0], self.SHELF)
        self.orders, self.day = [self.orders[1], order], (self.day + 1) % 7
        return self._observe(), profit, False, False, {}

    def _observe(self) -> np.ndarray:
        self.price = self.np_random.uniform(220, 280)
        return np.array([self.stock, *self.orders, self.day, self.price], np.float32)


def in_other_units(env_id: str) -> gym.Env:
    """The task with its observations scaled and shifted, and its rewards times 1,000."""
    env = gym.make(env_id)
    size = env.observation_space.shape[0]
    scale, shift = np.float32([500, 0.01, 30, 2000][:size]), np.float32([1000, 0, -300, 50][:size])
    env = gym.wrappers.TransformObservation(env, lambda x: x * scale + shift, spaces.Box(-np.inf, np.inf, (size,)))
    return gym.wrappers.TransformReward(env, lambda reward: 1000 * reward)


gym.register("StockKeeping-v0", StockKeeping, max_episode_steps=56)
for name, task in (("CartPoleInOtherUnits-v1", "CartPole-v1"), ("PendulumInOtherUnits-v1", "Pendulum-v1")):
    gym.register(name, lambda task=task: in_other_units(task))
