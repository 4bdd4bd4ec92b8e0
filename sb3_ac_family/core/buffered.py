"""A model's replay buffer: its kind, its files, and the batches that are drawn from it."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.checks import Count, Flag, PositiveFraction
from sb3_ac_family.core import replay_files
from sb3_ac_family.core.imitating import ImitatingAlgorithm
from sb3_ac_family.core.sb3_bases import OffPolicy
from sb3_ac_family.declarations import auto, setting, state
from sb3_ac_family.experience import replay
from sb3_ac_family.experience.normalization import Normalization
from sb3_ac_family.files import archive
from sb3_ac_family.files.atomic import File
from sb3_ac_family.maths import ranks
from sb3_ac_family.policies.pathwise import MlpPolicy

BATCHES_IN_A_DRAW = 10
RECENT_FRACTION = 0.15


def _n_steps(model: Any) -> int:
    """The noise of each later action adds to a return, so returns are shorter where there are many.

    A single action is learned so fast that the actions after a stored one are soon those of another policy.
    """
    size = spaces.flatdim(model.action_space)
    if model.replay_buffer_class or model.optimize_memory_usage or size == 1:
        return 1
    return min(max(round(16 / size), 1), 5)


class BufferedAlgorithm(ImitatingAlgorithm, OffPolicy):
    """The buffer holds raw observations and rewards, and actions in [−1, 1], as in SB3."""

    n_steps: Count = setting(
        default=auto("1 for one action, else 16 / their number, from 1 to 5", _n_steps),
        fixed=True,
        doc="Rewards summed before the target of a recent transition bootstraps.",
    )
    recent_fraction: PositiveFraction | None = setting(
        default=None,
        doc="The newest share of the buffer, which gives half of each batch. With 1, all count alike. "
        "None means 0.15, or 1 once an episode has terminated.",
    )
    buffer_size: Count = setting(default=1_000_000, fixed=True, doc="Transitions kept.")
    replay_buffer_class: type[ReplayBuffer] | None = setting(
        default=None, fixed=True, doc="Such as SB3's `HerReplayBuffer`."
    )
    replay_buffer_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Its arguments.")  # type: ignore[assignment]
    optimize_memory_usage: Flag = setting(default=False, fixed=True, doc="SB3's option to store each observation once.")

    policy: MlpPolicy = state()
    _terminates: bool = state(False, saved=True)
    """Whether the buffer has been seen to hold an episode that terminated."""

    def _check_combination(self) -> None:
        if self.n_steps > 1 and (self.replay_buffer_class or self.optimize_memory_usage):
            raise ValueError(
                f"n_steps={self.n_steps} needs the default buffer, with no replay_buffer_class or "
                "optimize_memory_usage. Use n_steps=1."
            )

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
        if self.n_steps > 1 and kind is ReplayBuffer:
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
        if self.rank == 0:
            replay_files.save_buffer(self, path)

    def load_replay_buffer(
        self, path: File, truncate_last_traj: bool = True, *, custom_objects: Any = None, trusted: bool = False
    ) -> None:
        """Load a buffer as SB3 does, but run no code from the file unless it is `trusted`.

        One of another kind or number of envs is copied into this model's kind. Its last episodes are marked as cut
        short, unless this model goes on with those very episodes.
        """
        with archive.read(path, "pkl", trusted, custom_objects) as file:
            replay_files.load_buffer(self, file, truncate_last_traj)

    def sample(self, batch_size: int) -> replay.Transitions:
        """Transitions from the buffer, in the networks' kind of array."""
        buffer, normalizer, bounds = self.replay_buffer, self._normalizer(), self._reward_bounds()
        if not replay.can_sample(buffer):
            raise ValueError("The replay buffer has nothing to train on yet: call learn or load_replay_buffer first")
        if replay.is_indexed_here(buffer, self.recent_fraction):
            # Where a policy can fall, one-step targets on old data let Q climb far above any real return.
            recent_fraction = self.recent_fraction or (1.0 if self._terminates else RECENT_FRACTION)
            batch = replay.draw(
                buffer, batch_size, self.rng, gamma=self.gamma, n_steps=getattr(buffer, "n_steps", self.n_steps),
                recent_fraction=recent_fraction, normalizer=normalizer, bounds=bounds,
            )  # fmt: skip
        else:
            batch = replay.sample(buffer, batch_size, self.gamma, normalizer, bounds)
        networks = self.policy.networks(checked=False)
        return batch if networks.in_numpy else replay.Transitions(*networks.actor.own(tuple(batch)))

    @abstractmethod
    def _reward_bounds(self) -> tuple[float, float]:
        """What rewards are clipped to as they are sampled."""

    def batches(self, count: int, batch_size: int) -> Iterator[replay.Transitions]:
        """Several are drawn at once, since a draw costs much the same whatever its size."""
        for done in range(0, count, BATCHES_IN_A_DRAW):
            n_batches = min(count - done, BATCHES_IN_A_DRAW)
            yield from replay.deal(self.sample(n_batches * ranks.share(batch_size)), n_batches)

    def _normalizer(self) -> Normalization | None:
        env, normalizer = self.env, self._vec_normalize_env
        return None if env is None or normalizer is None else Normalization(env, normalizer)
