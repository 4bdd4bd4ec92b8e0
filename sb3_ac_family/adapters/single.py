"""The adapter for Gymnasium's single envs."""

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

    def _begin(self) -> Any:
        return DummyVecEnv.reset(self)

    def _advance(self, actions: np.ndarray) -> Step:
        return step_in_turn(self, actions)

    def state(self) -> dict[str, Any]:
        return {"monitors": [env.totals() if isinstance(env, BoundedMonitor) else (0.0, 0) for env in self.envs]}

    def restore(self, state: dict[str, Any]) -> None:
        for env, totals in zip(self.envs, state.get("monitors", [(0.0, 0)] * self.num_envs), strict=True):
            if isinstance(env, BoundedMonitor) and env.needs_reset:
                env.go_on_from(*totals)


def step_in_turn(venv: DummyVecEnv, actions: np.ndarray) -> Step:
    """Step the envs of `venv`, fill its buffers and give what it would, with cheaper copies.

    An episode's last observation is copied before the reset, since an env may write each one into the same array.
    """
    has_ends = False
    for index, env in enumerate(venv.envs):
        if type(action := actions[index]) is np.ndarray:
            action = action.copy()  # An env may edit it in place.
        observation, venv.buf_rews[index], terminated, truncated, info = env.step(action)
        info = {key: _deep_copy(value) for key, value in info.items()} if info else {}
        info["TimeLimit.truncated"] = truncated and not terminated
        venv.buf_infos[index], venv.buf_dones[index] = info, terminated or truncated
        if terminated or truncated:
            info["terminal_observation"], has_ends = _deep_copy(observation), True
            observation, venv.reset_infos[index] = env.reset()
        venv._save_obs(index, observation)
    observations: Any
    if venv.keys[0] is None:  # They have no parts.
        observations = venv.buf_obs[venv.keys[0]].copy()
    else:
        observations = {key: part.copy() for key, part in venv.buf_obs.items()}
        observations = (
            observations if isinstance(venv.keys[0], str) else dict_to_obs(venv.observation_space, observations)
        )
    return step_of(observations, venv.buf_rews.copy(), venv.buf_dones.copy(), venv.buf_infos.copy(), has_ends)


def _deep_copy(value: Any) -> Any:
    """`deepcopy` takes as long as a small env's step, so it is spared numbers, arrays and flat dicts."""
    if (kind := type(value)) in IMMUTABLE:
        return value
    if kind is dict and IMMUTABLE.issuperset(map(type, value.values())):
        return value.copy()
    return value.copy("K") if kind is np.ndarray and not value.dtype.hasobject else deepcopy(value)
