"""A time limit that the zoo's `env_wrapper` can apply."""

import gymnasium as gym
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor


def ensure_time_limit(env: gym.Env, max_episode_steps: int = 1000) -> gym.Env:
    """Add a time limit to an env that has none, so that an evaluation ends even if the policy loops.

    The limit goes beneath the env's `Monitor`. A `TimeLimit` outside it would hang `evaluate_policy`, which counts only
    the episodes that the `Monitor` sees end.
    """
    if is_wrapped(env, TimeLimit):
        return env
    monitor = unwrap_wrapper(env, Monitor)
    if monitor is None:
        return TimeLimit(env, max_episode_steps)
    monitor.env = TimeLimit(monitor.env, max_episode_steps)
    return env
