"""A `FiniteMDP` as a `VecEnv` that steps all its envs in a few NumPy calls."""

import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_ac_family.envs.sampling import Sampler
from sb3_ac_family.mdp import FiniteMDP


class FiniteMDPVecEnv(VecEnv):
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
        self._returns = np.zeros(n_envs)
        self._lengths = np.zeros(n_envs, dtype=np.int64)
        self._sampler = Sampler(self.mdp)
        self._observations = list(self.mdp.index.each(self.mdp.cells))
        self._rng = np.random.default_rng(seed)
        self._start_time = time.time()

    def reset(self) -> Any:
        if self._seeds[0] is not None:
            # A model may get the same seed. The second number keeps the env's draws independent of the model's.
            self._rng = np.random.default_rng([self._seeds[0], self.num_envs])
        states = self._sampler.start(self._rng.random(self.num_envs))
        states[:] = [options.get("start_state", state) for options, state in zip(self._options, states, strict=True)]
        self.restart(np.arange(self.num_envs), states)
        self._reset_seeds()
        self._reset_options()
        return self._observe()

    def restart(self, envs: np.ndarray, states: np.ndarray) -> None:
        """Begin new episodes in these envs, from these states."""
        self.states[envs], self._returns[envs], self._lengths[envs] = states, 0.0, 0
        if self.mdp.action_masks is not None:
            for env, mask in zip(envs.tolist(), self.mdp.action_masks[states], strict=True):
                self.reset_infos[env] = {"action_mask": mask}

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.reshape(actions, self.num_envs) - self.mdp.action_space.start
        if self._actions.min() < 0 or self._actions.max() >= self.mdp.n_actions:
            raise ValueError(f"The actions {actions} are not all in {self.action_space}.")

    def step_wait(self) -> VecEnvStepReturn:
        outcomes = self.mdp.outcomes
        drawn = self._sampler.outcome(self.states, self._actions, self._rng.random(self.num_envs))
        self.states, rewards, terminated = (
            outcomes.next_state[drawn],
            outcomes.reward[drawn],
            outcomes.terminated[drawn],
        )
        self._returns += rewards
        self._lengths += 1
        dones = terminated | (self._lengths == (self.mdp.time_limit or -1))

        infos: list[dict[str, Any]]
        if self.mdp.action_masks is None:
            infos = [{} for _ in range(self.num_envs)]
        else:
            infos = [{"action_mask": mask} for mask in self.mdp.action_masks[self.states]]
        ended = np.flatnonzero(dones)
        elapsed = round(time.time() - self._start_time, 6)
        columns = (ended, self.states[ended], ~terminated[ended], self._returns[ended], self._lengths[ended])
        for env, state, truncated, total, length in zip(*(column.tolist() for column in columns), strict=True):
            info = infos[env]
            info["terminal_observation"] = self._observations[state]
            info["TimeLimit.truncated"] = truncated
            info["episode"] = {"r": total, "l": length, "t": elapsed}
        self.restart(ended, self._sampler.start(self._rng.random(len(ended))))
        return self._observe(), rewards, dones, infos

    def _observe(self) -> Any:
        return self.mdp.index.batch(self.mdp.cells[self.states])

    def close(self) -> None:
        """There is nothing to release."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError("The copies share one FiniteMDP. Build a new FiniteMDPVecEnv to change the task.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise NotImplementedError(f"There are no single envs to call {method_name} on. Use FiniteMDPEnv for that.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # SB3 asks this to learn whether infos carry an "episode" entry.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[None]:
        return [None] * self.num_envs
