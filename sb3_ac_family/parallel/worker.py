"""What a worker process does around its updates: it takes on rollouts, and tells its parent about them."""

import time
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback

from sb3_ac_family.core.policy_gradient import Batch, PolicyGradientAlgorithm
from sb3_ac_family.maths.arrays import concatenate, copied, map_arrays, take
from sb3_ac_family.parallel.envs import single_env
from sb3_ac_family.parallel.places import Place
from sb3_ac_family.parallel.processes import Line
from sb3_ac_family.parallel.shared import SharedState

# A message costs as much as many steps, so a worker reports once it has this many, or after this long.
REPORT_STEPS, REPORT_SECONDS = 256, 0.05


class Record(NamedTuple):
    """One rollout of one worker. Only the infos that end episodes are sent unless callbacks wait for the rest."""

    env: int
    infos: list[dict[str, Any]]
    start: tuple | None = None
    """`_last_obs`, `_last_episode_starts` and any hidden state before it."""
    steps: tuple | None = None
    """The rollout's notes, the choices, the actions, `new_obs`, the rewards and the dones, a row for each step."""
    masks: tuple | None = None
    """Observations and their masks, for the parent's policy to take note of."""


class Worker(BaseCallback):
    """Cuts the process's copy of `model` down to env number `index`, and is its only callback."""

    model: PolicyGradientAlgorithm
    # Of the rollout under way.
    _start: tuple
    _steps: list[tuple]
    _infos: list[dict[str, Any]]
    _batch: Batch

    def __init__(
        self, model: PolicyGradientAlgorithm, index: int, seed: int, shared: SharedState, line: Line, is_watched: bool
    ) -> None:
        super().__init__()
        self._index, self._shared, self._line, self._is_watched = index, shared, line, is_watched
        self.shared_policy, self.copy_shared_weights = shared.policy, shared.pull_weights
        self._first_step, self._n_workers, self._round = model.num_timesteps, model.n_envs, model.n_envs * model.n_steps
        self._records: list[Record] = []
        self._sent_at = time.monotonic()
        place = Place.of(model).row(index)
        model.env, model.n_envs = single_env(model.env, index), 1
        model._new_rollout()
        model.set_random_seed(seed)
        place.give_to(model)
        model.logger.name_to_value.clear()
        self.init_callback(model)

    def has_work(self) -> bool:
        """Take on a rollout, unless the budget is spent. It is spent `n_workers` rollouts at a time, as in SB3."""
        model, n_started = self.model, self._shared.n_started
        with n_started.get_lock():
            model.num_timesteps = self._first_step + n_started.value // self._n_workers * self._round
            has_work = model.num_timesteps < model._total_timesteps
            n_started.value += has_work
        if not has_work and self._records:
            self._send()
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        return has_work and not self._line.stopping

    def collect(self) -> Batch | None:
        """None if the parent has said stop."""
        model = self.model
        assert model.env is not None
        self._start, self._steps, self._infos = (model._last_obs, model._last_episode_starts), [], []
        if not model.collect_rollouts(model.env, self, model.rollout_buffer, model.n_steps):
            return None
        model._update_learning_rate(self.shared_policy.optimizer)
        if model._needs_centring():
            with self._shared.n_started.get_lock(), self._shared.publishing():
                model._centre_values()
        self._batch = model._batch()
        if self._lacks_units():
            self._adapt_units(only_first=True)
        return self._batch

    def _lacks_units(self) -> bool:
        policy = self.model.policy
        return policy.needs_first_units or (policy.needs_value_unit and bool(self._batch.returns.any()))

    def _adapt_units(self, only_first: bool = False) -> None:
        """Move the shared policy's units, with no other worker doing so meanwhile."""
        model = self.model
        with self._shared.n_started.get_lock(), self._shared.publishing():
            if self._lacks_units() or not only_first:
                model._adapt_units(self._batch.observations, self._batch.returns)

    def _on_step(self) -> bool:
        seen = self.locals
        self._line.n_steps += 1
        if self._is_watched:
            self._steps.append(
                (seen["clipped_actions"], map_arrays(lambda part: part.copy(), seen["new_obs"]), seen["rewards"])
            )
        if self._is_watched or seen["dones"][0]:
            self._infos += seen["infos"]
        return not self._line.stopping

    def report(self) -> None:
        """Count the update that has just been applied, and pass its rollout on."""
        rollout, record = self.model.trajectory, Record(self._index, self._infos)
        self._shared.updates[self._index] += 1
        self.shared_policy.update_batch_norm(self._batch.observations)
        if self.model._units_are_due(rollout.pos):
            self._adapt_units()
        if self._is_watched:
            notes, choices, dones = copied(take((rollout.notes, rollout.choices, rollout.dones), (slice(None), 0)))
            start = (*self._start, *([] if rollout.first_memory is None else [rollout.first_memory]))
            record = record._replace(start=start, steps=(notes, choices, *concatenate(self._steps), dones))
        if (seen := self.model.policy.seen_masks) and "forbidden" in rollout.notes:
            steps = copied(rollout.rows((rollout.observations, ~rollout.notes["forbidden"])))
            record = record._replace(masks=steps if len(seen.table) else (None, None))
        self._records.append(record)
        if len(self._records) * rollout.pos >= REPORT_STEPS or time.monotonic() - self._sent_at > REPORT_SECONDS:
            self._send()

    def _send(self) -> None:
        stats = {"learning_rate": self.shared_policy.optimizer.param_groups[0]["lr"]}
        self._line.send((self._records, stats | self.model._describe_rollout()))
        self._records, self._sent_at = [], time.monotonic()
