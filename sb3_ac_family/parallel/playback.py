"""Showing the workers' rollouts to the callbacks, through an ordinary collector.

They are played back `n_envs` at a time in the order of arrival, so a column is not always the same env.
"""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ac_family.adapters.step import Step, step_of
from sb3_ac_family.experience.collector import Collector, Model
from sb3_ac_family.maths.arrays import concatenate, map_arrays, take
from sb3_ac_family.parallel.worker import Report


class Playback(Collector):
    """It is its own adapter and its own actor, and both give what the workers recorded."""

    mask_layout, take_logs = None, dict

    def __init__(self, reports: list[Report], model: Model) -> None:
        super().__init__()
        self.num_envs, self.env_indices = len(reports), np.array([report.env for report in reports])
        self.adapter = self._env = self  # type: ignore[assignment]
        self.locals, self._rollout = model.collector.locals, model.trajectory
        self.observations, self.starts, *self._memory = concatenate(report.start for report in reports)
        steps: list[Any] = [report.steps for report in reports]
        # Only some may have had masks.
        notes = {name: np.zeros_like(note) for own in steps for name, note in own[0].items()}
        self._steps = map_arrays(lambda *own: np.stack(own, axis=1), *((notes | own[0], *own[1:]) for own in steps))
        self._infos = list(zip(*(report.infos for report in reports), strict=True))

    def show(self, model: Model, callback: BaseCallback) -> bool:
        """False means that a callback has stopped training."""
        rollout, n_steps = self._rollout, len(self._infos)
        rollout.forget()  # It may hold steps from an earlier call that a callback stopped.
        rollout.resize(n_steps)
        rollout.first_memory = self._memory[0] if self._memory else None
        rollout.first_starts = self.starts.copy()
        self.locals.update(rollout_buffer=rollout, n_rollout_steps=n_steps)
        own, model.collector = model.collector, self
        try:
            return self.collect(model, self.adapter, callback, lambda taken: taken == n_steps)
        finally:
            model.collector = own

    def act(self, observations: Any, masks: None) -> tuple[np.ndarray, np.ndarray]:
        notes, choices = take(self._steps[:2], self._rollout.pos)
        for name, values in notes.items():
            self._rollout.note(name, values)
        return choices, self._rollout.policy.decode(choices)

    def advance(self, actions: np.ndarray, read_masks: bool, on_host: bool) -> Step:
        row, (observations, rewards, dones) = self._rollout.pos, self._steps[2:]
        return step_of(take(observations, row), rewards[row], dones[row], list(self._infos[row]))

    # The envs are ahead of what is shown, so a model that is saved here must reset them.

    is_under_way = False

    def position(self) -> tuple[None, None, None]:
        return None, None, None
