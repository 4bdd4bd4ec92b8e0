"""The adapter for Gymnasium's single envs."""

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.util import dict_to_obs

from sb3_ac_family.adapters.base import Adapter
from sb3_ac_family.adapters.monitor import BoundedMonitor
from sb3_ac_family.adapters.step import Step, step_of

IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


class GymEnvAdapter(Adapter, DummyVecEnv):
    """The `DummyVecEnv` that a model puts around an env that it is given, or those that it makes."""

    def __init__(self, *envs: gym.Env) -> None:
        DummyVecEnv.__init__(self, [lambda env=env: env for env in envs])  # type: ignore[misc]
        self._in_turn = InTurn(self)

    def _begin(self) -> Any:
        return DummyVecEnv.reset(self)

    def _advance(self, actions: np.ndarray) -> Step:
        return self._in_turn.step(actions)

    def state(self) -> dict[str, Any]:
        return {"monitors": [env.totals() if isinstance(env, BoundedMonitor) else (0.0, 0) for env in self.envs]}

    def restore(self, state: dict[str, Any]) -> None:
        for env, totals in zip(self.envs, state.get("monitors", [(0.0, 0)] * self.num_envs), strict=True):
            if isinstance(env, BoundedMonitor) and env.needs_reset:
                env.go_on_from(*totals)


class InTurn:
    """Steps the envs of a `DummyVecEnv` and gives what that would, with fewer copies.

    An episode's last observation is copied before the reset, since an env may write each one into the same array.
    """

    def __init__(self, venv: DummyVecEnv) -> None:
        self._venv, self._example = venv, venv.buf_obs.get(None)  # type: ignore[call-overload]

    def step(self, actions: np.ndarray) -> Step:
        venv, example, n_envs, actions = self._venv, self._example, self._venv.num_envs, np.asarray(actions)
        if example is None:  # The observations have parts.
            batch: Any = OrderedDict((key, np.empty_like(part)) for key, part in venv.buf_obs.items())
        else:
            batch = np.empty(example.shape, example.dtype)
        rewards, dones, infos, has_ends = np.empty(n_envs, np.float32), np.zeros(n_envs, bool), [], False
        for index, env in enumerate(venv.envs):
            action = actions[index] if actions.ndim == 1 else actions[index].copy()  # An env may edit it in place.
            observation, rewards[index], terminated, truncated, info = env.step(action)
            info = info.copy() if not info or IMMUTABLE.issuperset(map(type, info.values())) else deepcopy(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                info["terminal_observation"], dones[index], has_ends = deepcopy(observation), True, True
                observation, venv.reset_infos[index] = env.reset()
            if example is None:
                for key, part in batch.items():
                    part[index] = observation[key]
            else:
                batch[index] = observation
            infos.append(info)
        observations: Any = dict_to_obs(venv.observation_space, batch) if example is None else batch
        return step_of(observations, rewards, dones, infos, has_ends)
