"""The base of an algorithm that learns from a replay buffer: how it acts, and how steps get into the buffer."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_ac_family import checks
from sb3_ac_family.adapters.step import Step, with_last
from sb3_ac_family.checks import Count, CountOrAll, CountOrZero, Flag, Frequency
from sb3_ac_family.core import warm_up
from sb3_ac_family.core.buffered import BufferedAlgorithm
from sb3_ac_family.declarations import auto, setting, state, unused
from sb3_ac_family.experience import replay
from sb3_ac_family.experience.collector import ActFunction
from sb3_ac_family.experience.locals import Lazy
from sb3_ac_family.experience.normalization import Normalization
from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.experience.transition_queues import TransitionQueues
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import map_arrays, select, take
from sb3_ac_family.nets.threads import one_blas_thread
from sb3_ac_family.spaces.actions import is_bounded
from sb3_ac_family.spaces.observations import Observations, zeros
from sb3_ac_family.spaces.structure import leaves_of

LONGEST_TRAJECTORY = 1024
EVERY_STEP = checks.frequency("train_freq", 1)
MANY_ENVS = 16
ROLLOUT_STEPS = 8


def _train_freq(model: Any) -> int:
    """Updates cost less in a row. A `gradient_steps` that the user gives counts for each step, as it does in SB3."""
    return max(ROLLOUT_STEPS // model.total_envs, 1) if "gradient_steps" in model._automatic else 1


def _gradient_steps(model: Any) -> int:
    if model.total_envs <= MANY_ENVS:
        return -1
    return MANY_ENVS * checks.frequency("train_freq", model.train_freq).frequency


class ReplayAlgorithm(BufferedAlgorithm):
    """Explores with actions in [−1, 1], stores each step, and trains between rollouts."""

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
    train_freq: Frequency = auto("8 / n_envs, or 1 if gradient_steps is given", _train_freq)  # type: ignore[assignment]
    gradient_steps: CountOrAll = setting(
        default=auto("-1, or 16 a step for more than 16 envs", _gradient_steps),
        doc="After each rollout. -1 means one for each transition collected.",
    )
    use_action_mask: Flag = unused(False)
    action_noise: ActionNoise | None = setting(default=None, doc="SB3 noise, on a scale of −1 to 1, to explore with.")

    _normalization: Normalization | None = state(None, copied=False)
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
        super()._check_combination()
        if self.train_freq.unit is TrainFrequencyUnit.EPISODE and self.total_envs > 1:  # type: ignore[union-attr]
            raise ValueError(f"train_freq in episodes needs one env, got {self.total_envs}. Count it in steps.")
        noise = self.action_noise
        if not (noise is None or isinstance(noise, ActionNoise)):
            raise ValueError(f"action_noise must be an SB3 ActionNoise, got {noise!r}. A number goes in noise_std.")
        if isinstance(noise, VectorizedActionNoise) and noise.n_envs != self.n_envs:
            noise = noise.base_noise
        if noise is not None and self.n_envs > 1 and not isinstance(noise, VectorizedActionNoise):
            noise = VectorizedActionNoise(noise, self.n_envs)
        vars(self)["action_noise"] = noise

    def _build(self) -> None:
        choices = np.zeros((self.n_envs, spaces.flatdim(self.action_space)))
        self.trajectory = Trajectory(zeros(self.policy.observation_space, self.n_envs), choices)
        if not hasattr(self, "format_version"):  # A new model needs the buffer, so wrong arguments may show at once.
            self._check_combination()
            self.replay_buffer.size()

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
