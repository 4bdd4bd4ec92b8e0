"""Telling which callbacks can do their work while other processes step the envs."""

from typing import Any

from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common import callbacks as sb3

from sb3_ac_family.adapters.evaluations import callbacks_in

WATCHERS: set[type] = {
    sb3.CallbackList, sb3.CheckpointCallback, sb3.EvalCallback, sb3.EveryNTimesteps, sb3.LogEveryNTimesteps,
    sb3.ProgressBarCallback, sb3.StopTrainingOnMaxEpisodes, sb3.StopTrainingOnNoModelImprovement,
    sb3.StopTrainingOnRewardThreshold, MaskableEvalCallback,
}  # fmt: skip
"""These classes, but not their subclasses, change nothing that workers read, and do not take column i for env i."""


def unknown_callback(callback: Any) -> str | None:
    """The name of a callback or function within `callback` that might do anything, if there is one."""
    for own in callbacks_in(callback):
        if type(own) is sb3.ConvertCallback or getattr(own, "only_watches", False):
            continue
        if type(getattr(own, "__self__", None)) is sb3.LogEveryNTimesteps:  # It is called through its own method.
            continue
        if type(own) not in WATCHERS or any(callable(getattr(type(own), name, None)) for name in vars(own)):
            return getattr(own, "__name__", type(own).__name__)
    return None
