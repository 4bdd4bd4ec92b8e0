"""Tasks in the units that users bring. Importing this registers them with Gymnasium."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.special import ndtri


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


class HeatedTank(gym.Env):
    """Water flows through a stirred tank, whose heater must hold it at a set point. A step is 30 seconds.

    It observes the temperatures of the water, the heating element, the inflow and the set point in kelvin, and the flow
    in kg/s. The action is the heater's power in watts. The reward is minus the error, in tens of kelvin.
    """

    WATER, ELEMENT, TRANSFER, SPECIFIC_HEAT = 250e3, 40e3, 800.0, 4186.0  # In J/K, J/K, W/K and J/(kg·K).

    def __init__(self) -> None:
        self.observation_space = spaces.Box(np.float32([275, 275, 275, 310, 0]), np.float32([375, 450, 300, 340, 0.2]))
        self.action_space = spaces.Box(0, 50_000, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.water = self.element = self.np_random.uniform(300, 330)
        self.inflow, self.set_point, self.flow = self.np_random.uniform([280, 310, 0.06], [295, 340, 0.14])
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        for _ in range(30):
            heat = self.TRANSFER * (self.element - self.water)
            self.element += (float(action[0]) - heat) / self.ELEMENT
            self.water += (heat - self.flow * self.SPECIFIC_HEAT * (self.water - self.inflow)) / self.WATER
        reward = -abs(self.water - self.set_point) / 10
        self.flow = np.clip(self.flow + self.np_random.normal(0, 0.003), 0.05, 0.15)
        if self.np_random.random() < 0.02:
            self.set_point = self.np_random.uniform(310, 340)
        return self._observe(), reward, False, False, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.water, self.element, self.inflow, self.set_point, self.flow], np.float32)


class Sign(gym.Env):
    """x is uniform on (−1, 1), and an action that tells its sign pays 1. An episode has 10 steps.

    Args:
        real_actions: Whether an action is a number in [−1, 1], or else 0 or 1.
        seen: What is observed of x.
        dtype: The type of the observations.
        glitches: Rewards that take the place of the true ones, by the number of the step.
    """

    def __init__(
        self,
        real_actions: bool = False,
        seen: Callable[[float], float] = float,
        dtype: Any = np.float32,
        glitches: dict[int, float] | None = None,
    ) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), dtype)
        self.action_space = spaces.Box(-1, 1, (1,)) if real_actions else spaces.Discrete(2)
        self.seen, self.glitches, self.n_steps = seen, glitches or {}, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.time, self.n_steps = self.time + 1, self.n_steps + 1
        reward = self.glitches.get(self.n_steps, float((np.sum(action) > 0) == (self.x > 0)))
        return self._observe(), reward, self.time == 10, False, {}

    def _observe(self) -> np.ndarray:
        self.x = self.np_random.uniform(-1, 1)
        return np.array([self.seen(self.x)], self.observation_space.dtype)

    def accuracy(self, model: Any) -> float:
        """The share of x on which a model's greedy action pays."""
        points = np.linspace(-1, 1, 1002)[1:-1]
        observations = np.array([[self.seen(x)] for x in points], self.observation_space.dtype)
        return float(np.mean((model.predict(observations, deterministic=True)[0].ravel() > 0) == (points > 0)))


class WideBounds(gym.Env):
    """The best action is the observation, in (−1, 1)², but the bounds of the actions are placeholders of ±100."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Box(-100, 100, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.target, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.target, -float(np.square(action - self.target).sum()), True, False, {}


def lognormal(x: float) -> float:
    """Of σ = 4, if x is uniform on (−1, 1)."""
    return float(np.exp(4 * ndtri((x + 1) / 2)))


class Dropouts(gym.ObservationWrapper):
    """Each reading is −9999 with some chance."""

    def __init__(self, env: gym.Env, chance: float = 0.002) -> None:
        super().__init__(env)
        self.chance, self.observation_space = chance, spaces.Box(-np.inf, np.inf, env.observation_space.shape)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.where(self.np_random.random(observation.shape) < self.chance, np.float32(-9999), observation)


gym.register("WideBounds-v0", WideBounds)
gym.register("StockKeeping-v0", StockKeeping, max_episode_steps=56)
gym.register("HeatedTank-v0", HeatedTank, max_episode_steps=200)
