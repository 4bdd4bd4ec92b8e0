"""Telling which callbacks can do their work while other processes step the envs."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

KNOWN_PACKAGES = ("stable_baselines3", "sb3_contrib", "rl_zoo3", "sb3_ac_family")
"""Their callbacks change nothing that a worker reads, and do not take a column of the steps for an env."""
CHILDREN = ("callback", "callback_on_new_best")


def unknown_callback(callback: Any) -> str | None:
    """The name of a callback or function within `callback` that might do anything, if there is one."""
    if callback is None or getattr(callback, "only_watches", False):
        return None
    code = type(callback) if isinstance(callback, BaseCallback) else callback
    if str(getattr(code, "__module__", "")).partition(".")[0] not in KNOWN_PACKAGES:
        return getattr(code, "__name__", type(code).__name__)
    if not isinstance(callback, BaseCallback):
        return None
    replaced_methods = [value for name, value in vars(callback).items() if callable(getattr(code, name, None))]
    children = [*getattr(callback, "callbacks", ()), *(getattr(callback, name, None) for name in CHILDREN)]
    return next(filter(None, map(unknown_callback, children + replaced_methods)), None)
