"""Learning from episodes that were played elsewhere."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ac_family.core.tabular import TabularAlgorithm
from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.logs.reading import BLOCK_STEPS, Log, read_log
from sb3_ac_family.tables.estimates import TOLERATED_BIAS


class LearnsFromLogs(TabularAlgorithm):
    """Hands a log's episodes to the same `update` as `learn` does."""

    is_off_policy: ClassVar[bool] = True

    def learn_from(self, log: Any) -> Self:
        """Learn from logged episodes, as `learn` does from those that it plays. Call it again with more.

        The whole log is checked first, so a faulty one leaves the model as it was. A schedule runs over each call.

        Args:
            log: A DataFrame with a row for each step, or a Minari dataset, as for `evaluate_logged`.
        """
        needs = ("reward", "probability") if self.is_off_policy else ("reward",)
        steps = read_log(log, self.bootstrap_truncated, needs, self.use_action_mask)
        entries, choices = steps.entries(self.index), steps.choices(self.action_space)
        self._check_log(steps, entries, choices)
        n_episodes, n_steps, progress = len(steps.ends), len(choices), self._current_progress_remaining
        if steps.is_open.sum() > max(TOLERATED_BIAS * math.sqrt(n_episodes), 1):
            raise ValueError(f"In the log, {steps.open_episodes()}.")
        self._note_log(steps, entries, choices)
        steps = _cut(steps, self._longest_return(), self.bootstrap_truncated)
        π, n_seen, n_learned, first = np.zeros(n_steps), 0, 0, 0
        try:
            for stop in self._rollout_ends(steps):
                # As in `learn`, a step is judged by the target policy as it stands when the step is taken.
                rollout, self._current_progress_remaining = slice(n_seen, stop), 1 - n_seen / n_steps
                states = entries[steps.states[rollout]]
                masks = None if steps.masks is None else steps.masks[steps.states[rollout]]
                if masks is not None:
                    self.policy.note_masks(states, masks)
                π[rollout] = self._target_chances(states, masks)[np.arange(len(states)), choices[rollout]]
                n_seen, n_ended = stop, int(steps.ends.searchsorted(stop))
                if n_ended > n_learned:
                    rows = slice(first, steps.ends[n_ended - 1] + 1)
                    notes = {"π": π[rows], "b": (π if steps.probabilities is None else steps.probabilities)[rows]}
                    episodes = steps.episodes(slice(n_learned, n_ended), rows, choices[rows], notes)
                    episodes.observations = entries[episodes.observations]
                    episodes.cut_at = None if episodes.cut_at is None else entries[episodes.cut_at]
                    is_open = steps.is_open[n_learned:n_ended]
                    if ended := episodes.select(~is_open[episodes.number]) if is_open.any() else episodes:
                        self._learn_logged(ended)
                    n_learned, first = n_ended, rows.stop
        finally:
            self._current_progress_remaining = progress
        self.num_timesteps += n_steps
        self._episode_num += n_episodes
        return self

    @abstractmethod
    def _target_chances(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """π(· | s) of the policy that is learned about."""

    def _check_log(self, log: Log, entries: np.ndarray, choices: np.ndarray) -> None:
        """Refuse a log that this model cannot learn from. `entries` has each state's place in the tables."""

    def _note_log(self, log: Log, entries: np.ndarray, choices: np.ndarray) -> None:
        """Keep what the standard errors need to know of a log as a whole."""

    def _learn_logged(self, episodes: Episodes) -> None:
        self._update_tables(episodes)

    def _updates_commute(self) -> bool:
        """Whether one update on many episodes gives the same tables as several updates in turn."""
        return False

    def _rollout_ends(self, log: Log) -> Iterator[int]:
        """The number of steps that have been seen at each update."""
        n_steps = len(log.states)
        every: Any = TrainFreq(BLOCK_STEPS, TrainFrequencyUnit.STEP)
        if not self._updates_commute():
            every = getattr(self, "train_freq", None) or every._replace(frequency=self.n_steps)  # type: ignore[attr-defined]
        if every.unit is TrainFrequencyUnit.EPISODE:
            yield from (log.ends[:-1][every.frequency - 1 :: every.frequency] + 1).tolist()
        else:
            yield from range(every.frequency * self.n_envs, n_steps, every.frequency * self.n_envs)
        yield n_steps


def _cut(log: Log, longest: int, is_completed: bool) -> Log:
    """The log with each episode in pieces of at most `longest` steps."""
    starts = log.starts
    if not (n_cuts := (log.ends - starts) // longest).any():
        return log
    owners = np.repeat(np.arange(len(starts)), n_cuts + 1)
    firsts = np.cumsum(n_cuts + 1) - n_cuts - 1
    ends = np.minimum(starts[owners] + (np.arange(len(owners)) - firsts[owners] + 1) * longest - 1, log.ends[owners])
    cut_at, is_inner = log.cut_at[owners], ends < log.ends[owners]
    cut_at[is_inner] = log.states[ends[is_inner] + 1] if is_completed else -1
    return replace(log, ends=ends, cut_at=cut_at, is_open=log.is_open[owners] & ~is_inner)
