"""The `VecEnv` that a model puts around a single env."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


class QuickVecEnv(DummyVecEnv):
    """SB3's `DummyVecEnv`, with cheaper copies.

    It deep-copies its observations and infos at every step, which otherwise takes as long as a small env's own step.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__([lambda: env])
        self.buf_infos = Infos(self.buf_infos)

    def _obs_from_buf(self) -> Any:
        key = self.keys[0]  # None, unless the observations have parts.
        return self.buf_obs[key].copy() if key is None else super()._obs_from_buf()


class Infos(list):
    def __deepcopy__(self, memo: dict[int, Any]) -> list[dict[str, Any]]:
        return [
            info.copy() if IMMUTABLE.issuperset(map(type, info.values())) else deepcopy(info, memo) for info in self
        ]
