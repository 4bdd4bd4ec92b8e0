"""Gymnasium's CartPole-v1 and Pendulum-v1 as vector envs of torch tensors. No step waits for the host."""

import math
from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_ac_family import checks


class TensorTask(VectorEnv, ABC):
    """`state` has a row for each env. An env whose episode ends starts the next one in the same step.

    Args:
        num_envs: The number of copies.
        device: Where the tensors are.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012 (Gymnasium's own declaration)
    like: str
    """The id of Gymnasium's env, which gives the spaces and the time limit."""
    start_range: tuple[float, ...]
    """Each component of a first state is uniform between this and its negative."""

    def __init__(self, num_envs: int, device: th.device | str = "cpu") -> None:
        self.num_envs, self.device = checks.positive_int("num_envs", num_envs), th.device(device)
        original = gym.make(self.like)
        self.single_observation_space, self.single_action_space = original.observation_space, original.action_space
        self.observation_space = batch_space(original.observation_space, self.num_envs)
        self.action_space = batch_space(original.action_space, self.num_envs)
        self.max_episode_steps: Any = gym.spec(self.like).max_episode_steps
        self._range = th.tensor(self.start_range, device=self.device)
        self._generator = th.Generator(self.device)
        self._generator.seed()

    @abstractmethod
    def move(self, state: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """The next state, the rewards, and which episodes terminate."""

    def observe(self, state: th.Tensor) -> th.Tensor:
        return state

    def _first_states(self) -> th.Tensor:
        draws = th.rand((self.num_envs, len(self._range)), generator=self._generator, device=self.device)
        return (2 * draws - 1) * self._range

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[th.Tensor, dict[str, Any]]:
        if seed is not None:
            self._generator.manual_seed(seed)
        self.state, self.ages = self._first_states(), th.zeros(self.num_envs, dtype=th.int64, device=self.device)
        return self.observe(self.state), {}

    def step(self, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor, th.Tensor, dict[str, Any]]:
        state, rewards, terminated = self.move(self.state, actions)
        truncated = self.ages + 1 == self.max_episode_steps
        ends = terminated | truncated
        self.state, self.ages = th.where(ends[:, None], self._first_states(), state), (self.ages + 1) * ~ends
        info = {"final_obs": self.observe(state), "_final_obs": ends}
        return self.observe(self.state), rewards, terminated, truncated, info


class TorchCartPole(TensorTask):
    """The cart and pole of Barto, Sutton and Anderson (1983), with the constants of CartPole-v1."""

    like, start_range = "CartPole-v1", (0.05,) * 4
    GRAVITY, MASS, POLE_MASS, HALF_LENGTH, FORCE, SECONDS = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
    TRACK, TILT = 2.4, math.radians(12)

    def move(self, state: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        _, speed, angle, spin = state.unbind(1)
        sin, cos, lever = angle.sin(), angle.cos(), self.POLE_MASS * self.HALF_LENGTH / self.MASS
        push = (2 * actions - 1) * (self.FORCE / self.MASS) + lever * spin**2 * sin
        turning = (self.GRAVITY * sin - push * cos) / (4 / 3 * self.HALF_LENGTH - lever * cos**2)
        state = state + self.SECONDS * th.stack([speed, push - lever * turning * cos, spin, turning], dim=1)
        return state, th.ones_like(speed), (state[:, 0].abs() > self.TRACK) | (state[:, 2].abs() > self.TILT)


class TorchPendulum(TensorTask):
    """A rod of unit mass and length, to be swung up and held, with the constants of Pendulum-v1."""

    like, start_range = "Pendulum-v1", (math.pi, 1.0)
    GRAVITY, TORQUE, TOP_SPEED, SECONDS = 10.0, 2.0, 8.0, 0.05

    def move(self, state: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        (angle, spin), torque = state.unbind(1), actions[:, 0].clamp(-self.TORQUE, self.TORQUE)
        from_top = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_top**2 + spin**2 / 10 + torque**2 / 1000
        spin = spin + self.SECONDS * 3 * (self.GRAVITY / 2 * angle.sin() + torque)
        spin = spin.clamp(-self.TOP_SPEED, self.TOP_SPEED)
        return th.stack([from_top + self.SECONDS * spin, spin], dim=1), -cost, th.zeros_like(cost, dtype=th.bool)

    def observe(self, state: th.Tensor) -> th.Tensor:
        return th.stack([state[:, 0].cos(), state[:, 0].sin(), state[:, 1]], dim=1)
