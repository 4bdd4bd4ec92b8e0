"""sb3-contrib's `MaskablePPO`, given its masks in loops that know of none."""

from typing import Any

import numpy as np
import sb3_contrib
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ac_family.adapters.choice import adapter_for
from sb3_ac_family.adapters.evaluations import evaluations_adapted
from sb3_ac_family.adapters.masks import attached_masks


class MasksByMethod(VecEnvWrapper):
    """Answers `action_masks()` with the masks, of any kind, of an env that has just been reset.

    Where there is none, everything is allowed.
    """

    def __init__(self, venv: VecEnv, observations: Any) -> None:
        super().__init__(venv)
        self._adapter = adapter_for(venv)
        self._observations, self._from_infos = observations, self._adapter.first_masks()

    def reset(self) -> VecEnvObs:
        self._observations = self.venv.reset()
        self._from_infos = self._adapter.first_masks()
        return self._observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        step: Any = self._adapter.advance(self._actions, read_masks=True)
        self._observations, self._from_infos = step.observations, step.masks
        return step.observations, step.rewards, step.starts, step.infos()

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == "action_masks" or self.venv.has_attr(attr_name)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name != "action_masks":
            return self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        layout: Any = self._adapter.mask_layout
        if (masks := self._adapter.present_masks(self._observations, self._from_infos)) is None:
            masks = np.ones((self.num_envs, layout.width), bool)
        # sb3-contrib would draw among the forbidden actions.
        layout.require_options(masks, lambda env: f"in env {env}")
        return [masks[index] for index in self._get_indices(indices)]


class MaskablePPO(sb3_contrib.MaskablePPO):
    """It learns as sb3-contrib's class does, and that class loads its files."""

    # Beside `env` and not around it, since `EvalCallback` needs the same wrappers on its env as on that one.
    _masked_env: MasksByMethod | None = None

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        if reset_num_timesteps or self._masked_env is None or self._masked_env.venv is not self.env:
            self._last_obs = None  # Its masks are unknown, so SB3 is made to reset the env.
        resets = self._last_obs is None
        answer = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if resets:
            self._masked_env = MasksByMethod(self.env, self._last_obs)
        return answer

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> bool:
        with evaluations_adapted(callback, env):
            return super().collect_rollouts(self._masked_env or env, callback, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_masked_env"]

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        masks = attached_masks(observation) if action_masks is None else action_masks
        return super().predict(observation, state, episode_start, deterministic, action_masks=masks)
