"""What a worker does around its updates: it takes on rollouts, and tells its parent about them."""

import time
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.core.policy_gradient import Batch
from sb3_ac_family.experience.collector import Collector, Model
from sb3_ac_family.experience.reward_levels import centre_values, needs_centring
from sb3_ac_family.maths.arrays import concatenate, copied, take
from sb3_ac_family.nets.threads import one_blas_thread
from sb3_ac_family.parallel.processes import Channel
from sb3_ac_family.parallel.shared import SharedState

# A message costs as much as many steps, so a worker reports once it has this many, or after this long.
REPORT_STEPS, REPORT_SECONDS = 256, 0.05


class Position(NamedTuple):
    """Where a model is in its episodes, so that they outlast a call of `learn`. Each array has a row for each env."""

    observations: Any
    starts: np.ndarray
    masks: np.ndarray | None
    memory: np.ndarray | None
    has_masks: bool = False
    """Whether the policy still remembers any."""
    extreme_rewards: tuple[float, ...] = ()
    n_signals: int = 0
    diagnosis: Any = None

    @classmethod
    def of(cls, model: Model) -> "Position":
        memory = model.trajectory.memory_before(model.trajectory.pos)
        observations, starts, masks = model.collector.position()
        found = model.policy.seen_masks is not None, model._extreme_rewards, model._n_signals, model._diagnosis
        return cls(observations, starts, masks, memory, *found)

    @classmethod
    def joined(cls, positions: list["Position"]) -> "Position":
        if given := [own.masks for own in positions if own.masks is not None]:  # No mask allows everything.
            positions = [own._replace(masks=np.ones_like(given[0])) if own.masks is None else own for own in positions]
        columns = zip(*(own[:4] for own in positions), strict=True)
        return cls(*(None if parts[0] is None else concatenate(parts) for parts in columns))  # type: ignore[arg-type]

    def row(self, env: int) -> "Position":
        return Position(*(None if part is None else copied(take(part, slice(env, env + 1))) for part in self[:4]))  # type: ignore[arg-type]

    def give_to(self, model: Model) -> None:
        model.collector.go_on_from(self.observations, self.starts, self.masks)
        model.trajectory.forget()
        model.trajectory.first_memory = self.memory


class Report(NamedTuple):
    """One rollout of one worker. Only the infos that end episodes are sent unless callbacks wait for the rest."""

    env: int
    infos: list[dict[str, Any]]
    start: tuple | None = None
    """The observations, the starts and any hidden state before it."""
    steps: tuple | None = None
    """The rollout's notes, the choices, `new_obs`, the rewards and the dones, a row for each step."""
    masks: tuple | None = None
    """Observations and their masks, for the parent's policy to take note of."""


class Worker(BaseCallback):
    """Each process gets a copy, which has its own `model` with one env, and is that model's only callback."""

    model: Model
    # Of the rollout under way.
    _start: tuple
    _steps: list[tuple]
    _infos: list[dict[str, Any]]
    _batch: Batch

    def __init__(self, model: Model, seeds: list[int], shared: SharedState, is_watched: bool) -> None:
        super().__init__()
        self._seeds, self._shared, self._is_watched, self._position = seeds, shared, is_watched, Position.of(model)
        self._first_step, self._n_workers = model.num_timesteps, model.n_envs
        self._reports: list[Report] = []
        self.model = object.__new__(type(model))
        own = {"env": None, "n_envs": 1, "collector": Collector(), "trajectory": None, "_logger": Logger(None, [])}
        self.model.__dict__.update(vars(model) | own)

    def run(self, channel: Channel, env: VecEnv, lock: Any) -> Position:
        model, self._channel, self._lock, self._sent_at = self.model, channel, lock, time.monotonic()
        self.shared_policy, self.copy_shared_weights = self._shared.policy, self._shared.pull_weights
        model.env = env
        model.collector.attach(env)
        model._new_rollout()
        model.set_random_seed(self._seeds[channel.index])
        self._position.row(channel.index).give_to(model)
        self.locals = model.collector.locals
        with one_blas_thread():
            model.work(self)
        return Position.of(model)

    def has_work(self) -> bool:
        """Take on a rollout, unless the budget is spent. It is spent `n_workers` rollouts at a time, as in SB3."""
        model, n_started, n_workers = self.model, self._shared.n_started.numpy(), self._n_workers
        with self._lock:
            model.num_timesteps = self._first_step + n_started.item() // n_workers * n_workers * model.n_steps
            has_work = model.num_timesteps < model._total_timesteps
            n_started += has_work
        if not has_work and self._reports:
            self._send()
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        return has_work and not self._channel.stopping

    def collect(self) -> Batch | None:
        """None if the parent has said stop."""
        model = self.model
        self._start, self._steps, self._infos = (model._last_obs, model._last_episode_starts), [], []
        if not model.collect_rollouts(model.env, self, model.rollout_buffer, model.n_steps):
            return None
        model._diagnosis.observe(model)
        model._update_learning_rate(self.shared_policy.optimizer)
        if needs_centring(model):
            with self._lock, self._shared.publishing():
                centre_values(model)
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
        with self._lock, self._shared.publishing():
            if self._lacks_units() or not only_first:
                model._adapt_units(self._batch.observations, self._batch.returns)

    def _on_step(self) -> bool:
        seen = self.locals
        if self._is_watched:
            self._steps.append((copied(seen["new_obs"]), seen["rewards"]))
        if self._is_watched or seen["dones"][0]:
            self._infos += seen["infos"]
        return not self._channel.stopping

    def report(self) -> None:
        """Count the update that has just been applied, and pass its rollout on."""
        rollout, report = self.model.trajectory, Report(self._channel.index, self._infos)
        self._shared.n_updates.numpy()[report.env] += 1
        self.shared_policy.update_batch_norm(self._batch.observations)
        if self.model._units_are_due(rollout.pos):
            self._adapt_units()
        if self._is_watched:
            notes, choices, dones = copied(take((rollout.notes, rollout.choices, rollout.dones), (slice(None), 0)))
            start = (*self._start, *([] if rollout.first_memory is None else [rollout.first_memory]))
            report = report._replace(start=start, steps=(notes, choices, *concatenate(self._steps), dones))
        if (seen := self.model.policy.seen_masks) and "forbidden" in rollout.notes:
            steps = copied(rollout.rows((rollout.observations, ~rollout.notes["forbidden"])))
            report = report._replace(masks=steps if len(seen.table) else (None, None))
        self._reports.append(report)
        if len(self._reports) * rollout.pos >= REPORT_STEPS or time.monotonic() - self._sent_at > REPORT_SECONDS:
            self._send()

    def _send(self) -> None:
        stats = {"learning_rate": self.shared_policy.optimizer.param_groups[0]["lr"]}
        self._channel.send((self._reports, stats | self.model._describe_rollout()))
        self._reports, self._sent_at = [], time.monotonic()
