"""Saving and loading a model's replay buffer."""

import zlib
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ac_family.experience import replay
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.files import archive
from sb3_ac_family.files.archive import Reader
from sb3_ac_family.files.atomic import File
from sb3_ac_family.maths.arrays import leaves


def save_buffer(model: Model, path: File) -> None:
    archive.write(path, "pkl", {"buffer": model.replay_buffer, "position": _moment(model)})


def load_buffer(model: Model, file: Reader, truncate_last_traj: bool) -> None:
    if file.archive and "buffer" not in file.fields:
        raise ValueError(f"{file.path} is not what save_replay_buffer writes")
    saved, own = file.value("buffer") if file.archive else file.pickled(), model.replay_buffer
    file.require_version(getattr(saved, "format_version", 1))
    if not isinstance(saved, ReplayBuffer):
        raise ValueError(f"{file.path} holds a {type(saved).__name__}, not what save_replay_buffer writes")
    if (saved.obs_shape, saved.action_dim) != (own.obs_shape, own.action_dim):
        raise ValueError(
            f"{file.path} holds observations of shape {saved.obs_shape} and {saved.action_dim} actions, "
            f"but this model has {own.obs_shape} and {own.action_dim}"
        )
    replay.count_as(saved, own.observation_space)
    if all(getattr(saved, key, 0) == getattr(own, key, 0) for key in ("__class__", "n_envs", "n_steps", "gamma")):
        saved.device, model.replay_buffer = own.device, saved
        if isinstance(saved, HerReplayBuffer):
            saved.set_env(model._env_for_goals())
        if truncate_last_traj and file.fields.get("position") != _moment(model):
            replay.end_episodes(saved)
    elif saved.optimize_memory_usage or own.optimize_memory_usage:
        raise ValueError(f"With optimize_memory_usage, {file.path} must be loaded with the settings and n_envs it had")
    else:
        model.replay_buffer = own = None
        replay.refill(model.replay_buffer, saved)


def _moment(model: Model) -> list[Any]:
    """What tells whether a model and a buffer were saved at the same moment."""
    observations = model.collector.position()[0]
    parts = [] if observations is None else leaves(observations)
    return [model.num_timesteps, model._n_updates, *(zlib.crc32(np.asarray(part).tobytes()) for part in parts)]
