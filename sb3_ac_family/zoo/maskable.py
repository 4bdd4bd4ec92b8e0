"""sb3-contrib's `MaskablePPO`, given its masks in loops that know of none."""

from typing import Any

import numpy as np
import sb3_contrib
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ac_family.experience.masks import attached_masks, with_masks
from sb3_ac_family.spaces.masks import MaskLayout


class MasksByMethod(VecEnvWrapper):
    """Answers `action_masks()` with the env's masks of either kind. Where there are none, everything is allowed."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(with_masks(venv))
        self.latest_observations: Any = None

    def reset(self) -> VecEnvObs:
        self.latest_observations = self.venv.reset()
        return self.latest_observations

    def step_wait(self) -> VecEnvStepReturn:
        step = self.venv.step_wait()
        self.latest_observations = step[0]
        return step

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == "action_masks" or self.venv.has_attr(attr_name)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name != "action_masks":
            return self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        layout = MaskLayout(self.action_space)
        if (masks := attached_masks(self.latest_observations)) is None:
            masks = np.ones((self.num_envs, layout.width), bool)
        # With no action allowed, sb3-contrib would draw among the forbidden ones.
        layout.require_options(masks, lambda env: f"in env {env}")
        return [masks[index] for index in self._get_indices(indices)]


class MaskablePPO(sb3_contrib.MaskablePPO):
    """It learns as sb3-contrib's class does, and that class loads its files."""

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = sb3_contrib.MaskablePPO._wrap_env(env, verbose, monitor_wrapper)
        return env if isinstance(env, MasksByMethod) else MasksByMethod(env)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if isinstance(self.env, MasksByMethod) and self.env.latest_observations is None:
            self._last_obs = None  # Its masks are unknown, so SB3 is made to reset the env.
        return super()._setup_learn(*args, **kwargs)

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
