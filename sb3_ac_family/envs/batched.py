"""A `FiniteMDP` as a `VecEnv` that steps all its envs in a few NumPy calls."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ac_family.adapters.batched import BatchedVecEnv, Info, VectorInfos
from sb3_ac_family.adapters.step import Step
from sb3_ac_family.envs.sampling import Sampler
from sb3_ac_family.mdp import FiniteMDP


class FiniteMDPVecEnv(BatchedVecEnv):
    """Simulates many copies of a task at once. It reports finished episodes itself, as `Monitor` does.

    Args:
        mdp: A `FiniteMDP`, or an env or env id that `FiniteMDP.from_env` accepts.
        n_envs: The number of copies.
        seed: Seeds the draws of all copies. A model's `seed` replaces it.
    """

    render_mode = None

    def __init__(self, mdp: FiniteMDP | gym.Env | str, n_envs: int = 256, *, seed: int | None = None) -> None:
        if not (isinstance(n_envs, int | np.integer) and n_envs >= 1):
            raise ValueError(f"n_envs must be a positive integer, got {n_envs!r}.")
        self.mdp = mdp if isinstance(mdp, FiniteMDP) else FiniteMDP.from_env(mdp)
        super().__init__(int(n_envs), *deepcopy((self.mdp.observation_space, self.mdp.action_space)))
        self.exploring_start_states = np.flatnonzero(~self.mdp.terminal | (self.mdp.initial > 0))
        self.states = np.zeros(n_envs, dtype=np.int64)
        self._sampler = Sampler(self.mdp)
        self._rng = np.random.default_rng(seed)
        self._returns, self._lengths = np.zeros(n_envs), np.zeros(n_envs, np.int64)

    def _reset_all(self) -> tuple[Any, Info]:
        if self._seeds[0] is not None:
            # A model may get the same seed. The second number keeps the env's draws independent of the model's.
            self._rng = np.random.default_rng([self._seeds[0], self.num_envs])
        states = self._sampler.start(self._rng.random(self.num_envs))
        states[:] = [options.get("start_state", state) for options, state in zip(self._options, states, strict=True)]
        self.states, self._returns, self._lengths = states, np.zeros(len(states)), np.zeros(len(states), np.int64)
        return self._observe(states)

    def restart(self, envs: np.ndarray, states: np.ndarray) -> Info:
        """Begin new episodes in these envs, from these states. Returns their info."""
        self.states[envs], self._returns[envs], self._lengths[envs] = states, 0.0, 0
        return self._observe(states)[1]

    def _simulate(self, actions: np.ndarray) -> tuple[Step, VectorInfos]:
        choices, outcomes = np.reshape(actions, self.num_envs) - self.mdp.action_space.start, self.mdp.outcomes
        if choices.min() < 0 or choices.max() >= self.mdp.n_actions:
            raise ValueError(f"The actions {actions} are not all in {self.action_space}.")
        drawn = self._sampler.outcome(self.states, choices, self._rng.random(self.num_envs))
        self.states, terminated = outcomes.next_state[drawn], outcomes.terminated[drawn]
        ends = terminated | (self._lengths + 1 == (self.mdp.time_limit or -1))
        last, final_info = self._observe(self.states)
        self.states[ends] = self._sampler.start(self._rng.random(np.count_nonzero(ends)))
        observations, info = self._observe(self.states)
        step = Step(observations, outcomes.reward[drawn], ends, ends & ~terminated, ends, last)
        return step, VectorInfos(info, final_info, info)

    def _observe(self, states: np.ndarray) -> tuple[Any, Info]:
        masks = self.mdp.action_masks
        return self.mdp.index.batch(self.mdp.cells[states]), {} if masks is None else {"action_mask": masks[states]}

    def close(self) -> None:
        """There is nothing to release."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError("The copies share one FiniteMDP. Build a new FiniteMDPVecEnv to change the task.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise NotImplementedError(f"There are no single envs to call {method_name} on. Use FiniteMDPEnv for that.")

    def get_images(self) -> Sequence[None]:
        return [None] * self.num_envs
