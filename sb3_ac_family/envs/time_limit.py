"""Time limits, so that an evaluation ends even if the policy loops."""

import time
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor

ANY_TIME_LIMIT = next(kind for kind in TimeLimit.__mro__ if kind.__name__ == "TimeLimit")
"""Importing rl_zoo3 puts a subclass in the place of Gymnasium's class, and an env may have either."""


def ensure_time_limit(env: gym.Env, max_episode_steps: int = 1000) -> gym.Env:
    """Add a time limit to an env that has none, so that an evaluation ends even if the policy loops.

    The limit goes beneath the env's `Monitor`. A `TimeLimit` outside it would hang `evaluate_policy`, which counts only
    the episodes that the `Monitor` sees end.
    """
    if is_wrapped(env, ANY_TIME_LIMIT):
        return env
    monitor = unwrap_wrapper(env, Monitor)
    if monitor is None:
        return TimeLimit(env, max_episode_steps)
    monitor.env = TimeLimit(monitor.env, max_episode_steps)
    return env


def evaluation_steps(env: gym.Env) -> int:
    """Where an evaluation cuts the episodes of an env that has no limit of its own."""
    return 1_000 if isinstance(env.observation_space, gym.spaces.Discrete) else 10_000


def limited_for_evaluation(env: gym.Env) -> gym.Env:
    """An env with a `Monitor`, and with a time limit at which `evaluate_policy` counts an episode."""
    limit = unwrap_wrapper(env, ANY_TIME_LIMIT)
    if limit is not None and is_wrapped(limit, Monitor):
        return ReportsCutEpisodes(env)
    return ensure_time_limit(env, evaluation_steps(unwrap_wrapper(env, Monitor) or env))


class ReportsCutEpisodes(gym.Wrapper):
    """Gives the `Monitor`'s totals for the episodes that a `TimeLimit` outside it has cut."""

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and "episode" not in info:
            monitor: Any = unwrap_wrapper(self.env, Monitor)
            totals = {"r": sum(monitor.rewards), "l": len(monitor.rewards), "t": time.time() - monitor.t_start}
            info = info | {"episode": totals}
        return observation, reward, terminated, truncated, info
