"""Making, saving and loading a replay buffer."""

import zlib
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.checks import Count, Flag
from sb3_ac_family.core.sb3_bases import OffPolicy
from sb3_ac_family.declarations import setting
from sb3_ac_family.experience import replay
from sb3_ac_family.files import archive
from sb3_ac_family.files.atomic import File
from sb3_ac_family.maths.arrays import leaves


class KeepsReplay(OffPolicy):
    """Has one of SB3's replay buffers."""

    n_steps: Count = setting(default=1, fixed=True, doc="Rewards summed before the target bootstraps.")
    buffer_size: Count = setting(default=1_000_000, fixed=True, doc="Transitions kept.")
    replay_buffer_class: type[ReplayBuffer] | None = setting(
        default=None, fixed=True, doc="Such as SB3's `HerReplayBuffer`."
    )
    replay_buffer_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Its arguments.")  # type: ignore[assignment]
    optimize_memory_usage: Flag = setting(default=False, fixed=True, doc="SB3's option to store each observation once.")

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """Allocated at its first use, so a model that is loaded only to act has none."""
        if vars(self).get("replay_buffer") is None:
            self.replay_buffer = self._new_buffer()
        return vars(self)["replay_buffer"]

    @replay_buffer.setter
    def replay_buffer(self, buffer: ReplayBuffer | None) -> None:
        vars(self)["replay_buffer"] = buffer

    def _new_buffer(self) -> ReplayBuffer:
        space, options = self.policy.observation_space, dict(self.replay_buffer_kwargs or {})
        kind = self.replay_buffer_class or (DictReplayBuffer if isinstance(space, spaces.Dict) else ReplayBuffer)
        if self.n_steps > 1:
            kind, options = NStepReplayBuffer, options | {"n_steps": self.n_steps}
        if issubclass(kind, NStepReplayBuffer):
            options.setdefault("gamma", self.gamma)
        if issubclass(kind, HerReplayBuffer):
            options["env"] = self._env_for_goals()
        return kind(
            self.buffer_size, space, self.policy.action_codec.choice_space, device="cpu", n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage, **options,
        )  # fmt: skip

    def _env_for_goals(self) -> VecEnv:
        if self.env is None:
            raise ValueError("HerReplayBuffer needs an env to compute rewards: pass env= to load, or call set_env")
        return self.env

    def _on_setting_changed(self, name: str) -> None:
        super()._on_setting_changed(name)
        if name == "gamma" and isinstance(buffer := vars(self).get("replay_buffer"), NStepReplayBuffer):
            buffer.gamma = self.gamma

    def __setstate__(self, kept: dict[str, Any]) -> None:
        super().__setstate__(kept)
        if isinstance(buffer := kept.get("replay_buffer"), HerReplayBuffer):
            buffer.env = self.env  # A copy of that buffer has none.

    def save_replay_buffer(self, path: File) -> None:
        """Save the buffer as JSON and arrays. An existing file is replaced only once the new one is whole."""
        archive.write(path, "pkl", {"buffer": self.replay_buffer, "position": self._position()})

    def _position(self) -> list[Any]:
        """What tells whether a model and a buffer were saved at the same moment."""
        observations = self._step_under_way.new_obs if self._step_under_way else self._last_obs
        parts = [] if observations is None else leaves(observations)
        return [self.num_timesteps, self._n_updates, *(zlib.crc32(np.asarray(part).tobytes()) for part in parts)]

    def load_replay_buffer(
        self, path: File, truncate_last_traj: bool = True, *, custom_objects: Any = None, trusted: bool = False
    ) -> None:
        """Load a buffer as SB3 does, but run no code from the file unless it is `trusted`.

        One of another kind or number of envs is copied into this model's kind. Its last episodes are marked as cut
        short, unless this model goes on with those very episodes.
        """
        with archive.read(path, "pkl", trusted, custom_objects) as file:
            if file.archive and "buffer" not in file.fields:
                raise ValueError(f"{path} is not what save_replay_buffer writes")
            saved, own = file.value("buffer") if file.archive else file.pickled(), self.replay_buffer
            file.require_version(getattr(saved, "format_version", 1))
            goes_on = file.fields.get("position") == self._position()
        if not isinstance(saved, ReplayBuffer):
            raise ValueError(f"{path} holds a {type(saved).__name__}, not what save_replay_buffer writes")
        if (saved.obs_shape, saved.action_dim) != (own.obs_shape, own.action_dim):
            raise ValueError(
                f"{path} holds observations of shape {saved.obs_shape} and {saved.action_dim} actions, "
                f"but this model has {own.obs_shape} and {own.action_dim}"
            )
        replay.count_as(saved, own.observation_space)
        if all(getattr(saved, key, 0) == getattr(own, key, 0) for key in ("__class__", "n_envs", "n_steps", "gamma")):
            saved.device, self.replay_buffer = own.device, saved
            if isinstance(saved, HerReplayBuffer):
                saved.set_env(self._env_for_goals())
            if truncate_last_traj and not goes_on:
                replay.end_episodes(saved)
        elif saved.optimize_memory_usage or own.optimize_memory_usage:
            raise ValueError(f"With optimize_memory_usage, {path} must be loaded with the settings and n_envs it had")
        else:
            self.replay_buffer = own = None  # type: ignore[assignment]
            replay.refill(self.replay_buffer, saved)
