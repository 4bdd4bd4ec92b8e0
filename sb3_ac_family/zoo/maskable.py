"""sb3-contrib's `MaskablePPO`, given its masks in loops that know of none."""

from typing import Any

import numpy as np
import sb3_contrib
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ac_family.experience.masks import MaskReader, attached_masks, evaluations_masked
from sb3_ac_family.experience.steps import Step


class MasksByMethod(VecEnvWrapper):
    """Answers `action_masks()` with the masks, of either kind, of an env that has just been reset.

    Where there is none, everything is allowed.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._reader = MaskReader(venv)
        self._from_infos = self._reader.after_reset()

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self._from_infos = self._reader.after_reset()
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        answer: Any = self.venv.step_wait()
        self._from_infos = self._reader.after(Step(*answer))
        return answer

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == "action_masks" or self.venv.has_attr(attr_name)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name != "action_masks":
            return self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        if (masks := self._reader.present(self._from_infos)) is None:
            masks = np.ones((self.num_envs, self._reader.layout.width), bool)
        # sb3-contrib would draw among the forbidden actions.
        self._reader.layout.require_options(masks, lambda env: f"in env {env}")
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
            self._masked_env = MasksByMethod(self.env)
        return answer

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> bool:
        return super().collect_rollouts(self._masked_env or env, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_masked_env"]

    def learn(self, total_timesteps: int, callback: Any = None, *args: Any, **kwargs: Any) -> "MaskablePPO":
        with evaluations_masked(CallbackList(callback) if isinstance(callback, list) else callback):
            return super().learn(total_timesteps, callback, *args, **kwargs)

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
