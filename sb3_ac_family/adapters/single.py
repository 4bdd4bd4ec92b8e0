"""The adapter for Gymnasium's single envs."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ac_family.adapters.base import Adapter
from sb3_ac_family.adapters.monitor import BoundedMonitor
from sb3_ac_family.adapters.step import Step, step_of

IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


class GymEnvAdapter(Adapter, DummyVecEnv):
    """The `DummyVecEnv` that a model puts around an env that it is given, or those that it makes."""

    def __init__(self, *envs: gym.Env) -> None:
        DummyVecEnv.__init__(self, [lambda env=env: env for env in envs])  # type: ignore[misc]
        self.buf_infos = QuickInfos(self.buf_infos)
        self._stepped = CopyingSteps(self)

    def _begin(self) -> Any:
        return DummyVecEnv.reset(self)

    def _advance(self, actions: np.ndarray) -> Step:
        return step_of(*self._stepped.step(np.array(actions)))  # An env may edit its action in place.

    def state(self) -> dict[str, Any]:
        return {"monitors": [env.totals() if isinstance(env, BoundedMonitor) else (0.0, 0) for env in self.envs]}

    def restore(self, state: dict[str, Any]) -> None:
        for env, totals in zip(self.envs, state.get("monitors", [(0.0, 0)] * self.num_envs), strict=True):
            if isinstance(env, BoundedMonitor) and env.needs_reset:
                env.go_on_from(*totals)


class CopyingSteps(DummyVecEnv):
    """Steps the envs of a `DummyVecEnv` into its buffers, and copies an episode's last observation before the reset.

    SB3 copies it afterwards, which is too late for an env that writes each observation into the same array.
    """

    def __init__(self, venv: DummyVecEnv) -> None:
        vars(self).update(vars(venv))
        self.envs = [CopiesLast(venv, index) for index in range(venv.num_envs)]  # type: ignore[misc]

    def _obs_from_buf(self) -> Any:
        key = self.keys[0]  # None, unless the observations have parts.
        return self.buf_obs[key].copy() if key is None else super()._obs_from_buf()


class CopiesLast:
    def __init__(self, venv: DummyVecEnv, index: int) -> None:
        self._venv, self._index = venv, index

    def reset(self) -> tuple:
        return self._venv.envs[self._index].reset()

    def step(self, action: Any) -> tuple:
        answer = self._venv.envs[self._index].step(action)
        return (deepcopy(answer[0]), *answer[1:]) if answer[2] or answer[3] else answer


class QuickInfos(list):
    """SB3 deep-copies the infos at every step, which otherwise takes as long as a small env's own step."""

    def __deepcopy__(self, memo: dict[int, Any]) -> list[dict[str, Any]]:
        return [
            info.copy() if IMMUTABLE.issuperset(map(type, info.values())) else deepcopy(info, memo) for info in self
        ]
