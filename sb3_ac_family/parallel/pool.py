"""Runs A3C's workers as processes, and falls back to turns where processes could change the result."""

import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ac_family.adapters.base import innermost, layers_of, shares_envs
from sb3_ac_family.adapters.evaluations import EnvProxy, callbacks_in
from sb3_ac_family.adapters.vec_env import TransposedAdapter
from sb3_ac_family.core.diagnosis import Diagnosis
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.experience.locals import is_given
from sb3_ac_family.maths.robust import with_extremes
from sb3_ac_family.parallel.callbacks import unknown_callback
from sb3_ac_family.parallel.envs import STATEFUL, WorkerVecEnv, indivisible_part, single_env
from sb3_ac_family.parallel.playback import Playback
from sb3_ac_family.parallel.processes import MustTakeTurns, Processes, can_fork, pack
from sb3_ac_family.parallel.shared import SharedState
from sb3_ac_family.parallel.worker import Position, Report, Worker

HARMLESS = ("num_envs", "observation_space", "action_space", "render_mode")
"""The attributes of the training env that a callback may read while the workers step it."""


@contextmanager
def worker_pool(model: Model, callback: BaseCallback) -> Iterator["WorkerPool | None"]:
    """A pool that has begun to work, or None. No worker outlives the block."""
    pool = None
    if model.processes and model.n_envs > 1:
        try:
            _require_independent_workers(model, callback)
            pool = WorkerPool(model, callback)
        except MustTakeTurns as reason:
            _explain(str(reason))
    if pool is None:
        yield None
        return
    try:
        pool.start()
        yield pool
    except BaseException as error:
        # Killing a worker in mid-step would leave an unread reply in the user's `SubprocVecEnv`, so it is waited for.
        pool.stop(hurry=isinstance(error, KeyboardInterrupt) or isinstance(innermost(model.env), WorkerVecEnv))
        raise
    pool.finish()


def _explain(reason: str) -> None:
    warnings.warn(
        f"A3C's workers take turns in one process, because {reason}. It learns alike, on one core. "
        "Pass processes=False to choose that without this message.",
        stacklevel=2,
    )


def _require_independent_workers(model: Model, callback: BaseCallback) -> None:
    if not can_fork():
        raise MustTakeTurns("this process cannot fork others")
    if isinstance(part := indivisible_part(model.env), VecEnvWrapper):
        raise MustTakeTurns(f"{type(part).__name__} joins the envs")
    if part is not None:
        raise MustTakeTurns(
            "the envs live in this one, as a DummyVecEnv's do. For processes, give A3C an env id or a function "
            "that makes an env, with n_workers=, or give it a SubprocVecEnv"
        )
    if (part := _stateful_wrapper(model)) and not callback.locals["reset_num_timesteps"]:
        raise MustTakeTurns(f"processes cannot keep the episodes in a {type(part).__name__} going from call to call")
    if model.policy.device.type != "cpu":
        raise MustTakeTurns(f"the policy is on {model.policy.device}")
    if model.rollout_buffer_class:
        raise MustTakeTurns("rollout_buffer_class is given")
    if method := model._overridden_method():
        raise MustTakeTurns(f"{method} is overridden")
    evaluations = (own for own in callbacks_in(callback) if isinstance(own, EvalCallback))
    if any(shares_envs(own.eval_env, model.env) for own in evaluations):
        raise MustTakeTurns("an EvalCallback uses the training envs")
    if name := unknown_callback(callback):
        raise MustTakeTurns(
            f"the callback {name} may change what they read (if it does not, set only_watches = True on it)"
        )


def _stateful_wrapper(model: Model) -> Any:
    return next((layer for layer in layers_of(model.env) if isinstance(layer, STATEFUL)), None)


class WorkerPool:
    """The parent's side: it shows the workers' steps to the callbacks, and follows their weights."""

    def __init__(self, model: Model, callback: BaseCallback) -> None:
        self._model, self._collector, self._is_watched = model, model.collector, is_given(callback)
        try:
            self._shared = SharedState(model.policy, model.n_envs)
        except (RuntimeError, TypeError) as error:
            raise MustTakeTurns(f"the policy cannot be copied ({error})") from error
        self._processes = Processes()
        self._reports: deque[Report] = deque()
        self._first_update, self._first_progress = model._n_updates, model._current_progress_remaining
        self._settings = self._present_settings()
        self.is_working = self._has_news = self._has_shown = False

    def start(self) -> None:
        model, env, self.is_working = self._model, self._model.env, True
        seeds = model.rng.choice(2**31, model.n_envs, replace=False).tolist()
        worker, packed = Worker(model, seeds, self._shared, self._is_watched), None
        hosts: Any = env.venv if type(env) is TransposedAdapter else env
        if isinstance(hosts, WorkerVecEnv):
            with suppress(Exception):  # A model that cannot be pickled is forked, and steps its env through the pipe.
                packed = pack(worker.run)
        for index in range(model.n_envs):
            if packed:
                self._processes.send(packed, hosts.processes[index], hosts.remotes[index])
            else:
                self._processes.fork(worker.run, partial(single_env, env, index))

    def env_for_callbacks(self) -> Any:
        """The training env. A callback that reaches into it makes the workers stop first."""

        def source(name: str) -> Any:
            if name not in HARMLESS:
                self._switch_to_turns("a callback uses the envs")
            return self._model.env

        return EnvProxy(self._model.env, source)

    def has_rollouts(self) -> bool:
        """Wait until there is a rollout for each env. False once the workers have finished or stepped aside."""
        while self.is_working and len(self._reports) < self._model.n_envs:
            if not self._processes.are_running:
                self._pull()
                self._collector.locals["envs_handed_back"] = self.finish()
                break
            try:
                for reports, stats in self._processes.receive():
                    self._reports += reports
                    self._has_news = True
                    self._model._log_stats(stats)
            except MustTakeTurns as reason:
                self._switch_to_turns(str(reason))
        return self.is_working

    def show(self, callback: BaseCallback) -> bool:
        """Count the next rollouts, and play them to the callbacks. False means that one has stopped training."""
        model, self._has_shown = self._model, True
        reports = [self._reports.popleft() for _ in range(model.n_envs)]
        for report in reports:
            if report.masks:
                model.policy.note_masks(*report.masks)
        if self._is_watched:
            return Playback(reports, model).show(model, callback)
        endings = [info for report in reports for info in report.infos]
        model.num_timesteps += model.n_envs * model.n_steps
        model._count_episodes(len(endings), endings)
        return True

    def follow(self) -> bool:
        """After `show`, take over the shared weights. False if the last rollout was not the pool's."""
        has_shown, self._has_shown = self._has_shown, False
        if self.is_working and self._is_watched and self._present_settings() != self._settings:
            self._switch_to_turns("a callback changes a setting")
        if self.is_working and self._has_news:
            self._pull()
        return has_shown

    def _pull(self) -> None:
        model, self._has_news = self._model, False
        model._n_updates = self._first_update + self._shared.pull_everything()
        model._update_learning_rate(model.policy.optimizer)
        model._log_stats({})

    def _present_settings(self) -> tuple:
        """A schedule may read what a callback has found, such as the best score so far."""
        model = self._model
        rates = [rate(self._first_progress) for rate in (model.lr_schedule, model.ent_coef) if callable(rate)]
        return model._n_changes, rates

    def _switch_to_turns(self, reason: str) -> None:
        if self.is_working:
            self.stop()
            if self._model.processes:
                _explain(reason)

    def finish(self) -> bool:
        """End the workers, and leave the model where they were in their episodes. False if it must begin new ones."""
        model, positions = self._model, self.stop()
        if not positions or None in positions:
            return False
        if not any(position.has_masks for position in positions):
            model.policy.forget_masks()
        known = Counter(model._extreme_rewards)  # Each worker began with these, and they must count once.
        found = [reward for own in positions for reward in (Counter(own.extreme_rewards) - known).elements()]
        model._extreme_rewards = with_extremes(model._extreme_rewards, np.array(found))
        model._n_signals += sum(own.n_signals - model._n_signals for own in positions)
        model._diagnosis = Diagnosis.joined([own.diagnosis for own in positions])
        if _stateful_wrapper(model):
            return False
        Position.joined(positions).give_to(model)
        return True

    def stop(self, hurry: bool = False) -> list[Any]:
        """End the workers, each after the step that it is in unless there is a `hurry`. Returns their positions."""
        if not self.is_working:
            return []
        self.is_working = False
        self._collector.set_observations(None)
        return self._processes.end(hurry)
