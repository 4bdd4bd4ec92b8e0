"""The base of an algorithm that learns from a replay buffer: how steps get into it, and out of it."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import checks
from sb3_ac_family.adapters.step import Step, with_last
from sb3_ac_family.checks import Count, CountOrAll, CountOrZero, Flag, Frequency, PositiveFraction
from sb3_ac_family.core import replay_files, warm_up
from sb3_ac_family.core.imitating import ImitatingAlgorithm
from sb3_ac_family.core.sb3_bases import OffPolicy
from sb3_ac_family.declarations import auto, setting, state, unused
from sb3_ac_family.experience import replay
from sb3_ac_family.experience.collector import ActFunction
from sb3_ac_family.experience.locals import Lazy
from sb3_ac_family.experience.normalization import Normalization
from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.experience.transition_queues import TransitionQueues
from sb3_ac_family.files import archive
from sb3_ac_family.files.atomic import File
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import map_arrays, select, take
from sb3_ac_family.nets.threads import one_blas_thread
from sb3_ac_family.policies.pathwise import MlpPolicy
from sb3_ac_family.spaces.actions import is_bounded
from sb3_ac_family.spaces.observations import Observations, zeros
from sb3_ac_family.spaces.structure import leaves_of

BATCHES_IN_A_DRAW = 10
LONGEST_TRAJECTORY = 1024
EVERY_STEP = checks.frequency("train_freq", 1)
MANY_ENVS = 16
ROLLOUT_STEPS = 8
RECENT_FRACTION = 0.15


def _train_freq(model: Any) -> int:
    """Updates cost less in a row. A `gradient_steps` that the user gives counts for each step, as it does in SB3."""
    return max(ROLLOUT_STEPS // model.total_envs, 1) if "gradient_steps" in model._automatic else 1


def _gradient_steps(model: Any) -> int:
    if model.total_envs <= MANY_ENVS:
        return -1
    return MANY_ENVS * checks.frequency("train_freq", model.train_freq).frequency


def _n_steps(model: Any) -> int:
    """The noise of each later action adds to a return, so returns are shorter where there are many.

    A single action is learned so fast that the actions after a stored one are soon those of another policy.
    """
    size = spaces.flatdim(model.action_space)
    if model.replay_buffer_class or model.optimize_memory_usage or size == 1:
        return 1
    return min(max(round(16 / size), 1), 5)


class ReplayAlgorithm(ImitatingAlgorithm, OffPolicy):
    """The buffer holds raw observations and rewards, and actions in [−1, 1], as in SB3."""

    default_log_interval = 4
    action_spaces = (spaces.Box,)
    keeps_raw_rewards: ClassVar = True
    can_distribute: ClassVar = True

    batch_size: Count = setting(
        default=auto("128, or 256 for many envs", lambda model: 128 if model.total_envs <= MANY_ENVS else 256),
        doc="Transitions in one gradient step.",
    )
    learning_starts: CountOrZero = setting(
        default=auto("5,000, or an eighth of a smaller budget", lambda _: 5000),
        doc="Transitions before training starts. A new model draws their actions at random.",
    )
    train_freq: Frequency = auto("8 / n_envs, or 1 if gradient_steps is given", _train_freq)
    gradient_steps: CountOrAll = setting(
        default=auto("-1, or 16 a step for more than 16 envs", _gradient_steps),
        doc="After each rollout. -1 means one for each transition collected.",
    )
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
    use_action_mask: Flag = unused(False)
    action_noise: ActionNoise | None = setting(default=None, doc="SB3 noise, on a scale of −1 to 1, to explore with.")

    policy: MlpPolicy = state()
    _normalization: Normalization | None = state(None, copied=False)
    _terminates: bool = state(False, saved=True)
    """Whether the buffer has been seen to hold an episode that terminated."""
    _held_draws: np.ndarray | None = state(None, resumed=True)
    _queues: TransitionQueues | None = state(None, resumed=True)

    @abstractmethod
    def explore(self, observations: Observations) -> np.ndarray:
        """Actions to try, on a scale of −1 to 1, before `action_noise` and clipping."""

    @classmethod
    def check_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        for part in leaves_of(action_space).values():
            if not (isinstance(part, spaces.Box) and np.issubdtype(part.dtype, np.floating)):
                raise AssertionError(
                    f"{cls.__name__} differentiates in the action, so it takes a Box of floats, or a Dict or Tuple of "
                    f"those, not {action_space}. NPG and QActorCritic take discrete actions."
                )
            if not is_bounded(part) or np.any(part.low >= part.high):
                raise AssertionError(
                    f"{cls.__name__} needs finite bounds with low < high in every dimension of the actions, not "
                    f"{action_space}. gymnasium.wrappers.TransformAction can set them, or fill in a fixed action."
                )
        super().check_spaces(observation_space, action_space)

    def _check_combination(self) -> None:
        if self.train_freq.unit is TrainFrequencyUnit.EPISODE and self.total_envs > 1:  # type: ignore[union-attr]
            raise ValueError(f"train_freq in episodes needs one env, got {self.total_envs}. Count it in steps.")
        if self.n_steps > 1 and (self.replay_buffer_class or self.optimize_memory_usage):
            raise ValueError(
                f"n_steps={self.n_steps} needs the default buffer, with no replay_buffer_class or "
                "optimize_memory_usage. Use n_steps=1."
            )
        noise = self.action_noise
        if not (noise is None or isinstance(noise, ActionNoise)):
            raise ValueError(f"action_noise must be an SB3 ActionNoise, got {noise!r}. A number goes in noise_std.")
        if isinstance(noise, VectorizedActionNoise) and noise.n_envs != self.n_envs:
            noise = noise.base_noise
        if noise is not None and self.n_envs > 1 and not isinstance(noise, VectorizedActionNoise):
            noise = VectorizedActionNoise(noise, self.n_envs)
        vars(self)["action_noise"] = noise

    def _build(self) -> None:
        self._choose_train_freq()  # `load` may have been given `gradient_steps`.
        choices = np.zeros((self.n_envs, spaces.flatdim(self.action_space)))
        self.trajectory = Trajectory(zeros(self.policy.observation_space, self.n_envs), choices)
        if not hasattr(self, "format_version"):  # A new model needs the buffer, so wrong arguments may show at once.
            self._check_combination()
            self.replay_buffer.size()

    def _choose_train_freq(self) -> None:
        if "train_freq" in self._automatic:
            vars(self)["train_freq"] = checks.frequency("train_freq", _train_freq(self))

    # The buffer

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
        self._choose_train_freq()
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

    # Collecting

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        self.policy.forget_networks()
        if isinstance(self.replay_buffer, HerReplayBuffer):
            self.replay_buffer.env = self.env  # set_env may have replaced it.
        yield

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._last_original_obs = None
        replay.end_episodes(self.replay_buffer)
        if self._queues:
            self._queues.end_episodes()

    def _rows_per_update(self) -> int:
        return self.batch_size

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._normalization = self._normalizer()
        return super()._setup_learn(*args, **kwargs)

    def _reads_infos(self) -> bool:
        return replay.reads_infos(self.replay_buffer)

    def _train_on_rollout(self) -> None:
        n_updates = self.gradient_steps if self.gradient_steps >= 0 else self.trajectory.n_steps * self.total_envs
        if n_updates and all(ranks.each(warm_up.has_enough_to_train(self) and replay.can_sample(self.replay_buffer))):
            with one_blas_thread(self.policy.networks(checked=False).in_numpy):
                self.train(gradient_steps=n_updates, batch_size=self.batch_size)

    def _lazy_locals(self) -> Lazy:
        names = ("replay_buffer", "action_noise", "learning_starts", "train_freq")
        return {name: partial(getattr, self, name) for name in names}

    def _actor(self) -> ActFunction:
        # Where `train` runs after every step, it checks the networks itself.
        self.policy.networks(checked=not (self._n_updates and self.gradient_steps and self.train_freq == EVERY_STEP))
        self._normalization, learning_starts = self._normalizer(), int(warm_up.length(self))

        def act(observations: Observations, masks: None) -> tuple[np.ndarray, np.ndarray]:
            if self._normalization and self._last_original_obs is None:
                self._last_original_obs = self._normalization.latest_raw(self._last_obs)
            return self._sample_action(learning_starts, self.action_noise, self.n_envs)[::-1]

        return act

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the env, and the same in [−1, 1]. They are random until there is something to act on."""
        if self.imitation is None and warm_up.acts_at_random(self, learning_starts):
            actions = warm_up.random_actions(self, n_envs)
        else:
            actions = self.explore(self.policy.encode(self._last_obs))
        if action_noise is not None:
            noise = action_noise()
            actions = actions + (noise.reshape(n_envs, -1) if noise.size == actions.size else noise)
        actions = np.minimum(np.maximum(actions, -1), 1)
        return self.policy.action_codec.decode(actions), actions

    def held(self, draws: np.ndarray, chance: float) -> np.ndarray:
        """Random numbers for a step, each of which is the last step's by that chance."""
        if chance > 0 and self._held_draws is not None and self._held_draws.shape == draws.shape:
            draws = np.where(self.rng.random(draws.shape) < chance, self._held_draws, draws)
        self._held_draws = draws
        return draws

    def _after_step(self, step: Step) -> None:
        steps, row, buffer = self.trajectory, self.trajectory.pos - 1, self.replay_buffer
        infos, new_obs = replay.transition_infos(step, whole=replay.reads_infos(buffer)), step.observations
        self._store_transition(buffer, steps.choices[row], new_obs, steps.rewards[row], steps.dones[row], infos)
        self._on_step()
        if steps.pos == LONGEST_TRAJECTORY:
            steps.drop_steps()

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Any,
    ) -> None:
        """Store the step in the env's raw units, and an episode's last observation in place of the next one's first."""
        seen, row, scaling = self.trajectory.all_observations, self.trajectory.pos - 1, self._normalization
        start, end = take(seen, row), take(seen, row + 1)
        if scaling and scaling.scales_observations:
            start, latest = self._last_original_obs, scaling.latest_raw(new_obs)
            checks.require_finite("observation", latest)
            end = scaling.following(start, latest)
            self._last_original_obs = map_arrays(lambda on, new: np.where(dones, new.T, on.T).T, end, latest)
        else:
            self._last_original_obs = None
        if np.count_nonzero(dones):
            last = self.policy.encode(with_last(new_obs, dones.nonzero()[0].tolist(), infos))
            checks.require_finite("observation", last)
            if scaling and scaling.scales_observations:
                last = scaling.following(start, scaling.raw(last))
            end = select(dones, last, end)
        transitions: Any = (start, end, buffer_action, reward, dones, infos)
        if "idle" in self.trajectory.notes:
            self._queues = self._queues or TransitionQueues(self.n_envs)
            transitions = self._queues.exchange(transitions, ~self.trajectory.notes["idle"][row])
        if transitions:
            replay.make_room(replay_buffer, transitions[0])
            replay_buffer.add(*transitions)

    def _on_episodes_ended(self, ends: np.ndarray) -> None:
        super()._on_episodes_ended(ends)
        if isinstance(self.action_noise, VectorizedActionNoise):
            self.action_noise.reset(np.flatnonzero(ends).tolist())
        elif self.action_noise is not None:
            self.action_noise.reset()
