"""GPU simulators that are no Gymnasium vector envs: Isaac Lab's and mjlab's, and those with rsl_rl's interface."""

from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from sb3_ac_family.maths.arrays import copied, map_arrays, on_host
from sb3_ac_family.spaces.flat import MAX_ENTITIES, FlatDict

CRITIC_GROUPS = ("critic", "privileged_state", "teacher")
KEPT_LOGS = 256


def is_simulator(env: Any) -> bool:
    return _is_rsl_rls(env) or getattr(getattr(env, "unwrapped", None), "is_vector_env", False) is True


def _is_rsl_rls(env: Any) -> bool:
    return not isinstance(env, VectorEnv) and hasattr(type(env), "get_observations") and hasattr(env, "num_actions")


class Simulator(VectorEnv):
    """One of those as a vector env in same-step mode. Its observations are a Dict with a part for each group.

    Where it gives no `final_obs`, the observation before an episode's last step stands in, as in rsl_rl.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs, self._is_rsl_rls = env, getattr(env, "unwrapped", env).num_envs, _is_rsl_rls(env)
        self.metadata, self.render_mode = {"autoreset_mode": AutoresetMode.SAME_STEP}, getattr(env, "render_mode", None)
        self.logs: deque[dict[str, Any]] = deque(maxlen=KEPT_LOGS)
        self.has_guessed: Any = False
        """Whether a time limit has come without its last observation."""
        declared = getattr(self.unwrapped, "single_action_space", None)
        self.single_action_space = _space(declared) if declared else spaces.Box(-np.inf, np.inf, (env.num_actions,))
        if self._is_rsl_rls:  # It declares no space.
            groups = _space(map_arrays(lambda part: on_host(part[0]), _as_dict(env.get_observations())))
        else:
            groups = _space(self.unwrapped.single_observation_space)
        self._whole = FlatDict.of(groups, MAX_ENTITIES)
        hidden = {key: part for key, part in self._whole.items() if key.partition("/")[0] in CRITIC_GROUPS}
        seen = spaces.Dict([(key, part) for key, part in groups.items() if key not in CRITIC_GROUPS])
        self.single_observation_space = FlatDict.of(seen, MAX_ENTITIES, hidden)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not self._is_rsl_rls:
            return self._latest_of(self.env.reset(seed=seed, options=options)[0]), {}
        # rsl_rl's interface has neither of these methods, but its wrappers mostly do.
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        if hasattr(self.env, "reset"):
            self.env.reset()
        return self._latest_of(self.env.get_observations()), {}

    def step(self, actions: th.Tensor) -> tuple:
        if self._is_rsl_rls:
            observations, rewards, dones, extras = self.env.step(actions)
            truncated = (dones != 0) & (extras.get("time_outs", 0 * dones) != 0)
            terminated = (dones != 0) & ~truncated
        else:
            observations, rewards, terminated, truncated, extras = self.env.step(actions)
            if getattr(getattr(self.unwrapped, "cfg", None), "is_finite_horizon", False):
                terminated = terminated | truncated
        self.logs.append(dict(extras.get("log", ())))
        if (last := extras.get("final_obs")) is None:
            self.has_guessed = self.has_guessed | (truncated & ~terminated).any()
        info = {key: value for key, value in extras.items() if key not in ("log", "observations")}
        info["final_obs"] = self._latest if last is None else self._whole.flattened(_as_dict(last))
        return self._latest_of(observations), rewards, terminated, truncated, info

    def _latest_of(self, observations: Any) -> dict[str, Any]:
        self._latest = copied(self._whole.flattened(_as_dict(observations)))  # The simulator may write over them.
        return self._latest

    def take_logs(self) -> dict[str, float]:
        """The mean of each entry of `log` over the steps since the last call."""
        entries = defaultdict(list)
        while self.logs:
            for key, value in self.logs.popleft().items():
                entries[key.strip("/")].append(th.as_tensor(value).float().mean())
        return {key: float(sum(values) / len(values)) for key, values in entries.items()}

    def render(self) -> Any:
        return [self.env.render()]

    def close_extras(self, **_: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _as_dict(groups: Any) -> Any:
    """rsl_rl's are a `TensorDict`, which is no dict."""
    return {key: _as_dict(part) for key, part in groups.items()} if hasattr(groups, "items") else groups


def _space(own: Any) -> Any:
    """Gymnasium's space for one of its own, for one of mjlab's, or for an example of a value."""
    if isinstance(parts := getattr(own, "spaces", own), dict):
        return spaces.Dict([(key, _space(part)) for key, part in parts.items()])
    if isinstance(own, spaces.Space):
        return own
    if getattr(own, "dtype", None) == np.uint8:
        return spaces.Box(0, 255, own.shape, np.uint8)
    low, high = (
        np.full(own.shape, getattr(own, name, sign * np.inf), "f4") for name, sign in (("low", -1), ("high", 1))
    )
    return spaces.Box(low, high)
