"""Running A3C's workers as processes. That is a fast path: it steps aside whenever it could change a result.

The parent plays the workers' rollouts back through the ordinary collector, `n_envs` at a time in the order of arrival,
so a column is not always the same env. Only callbacks that are known to merely watch are served this way.
"""

import multiprocessing
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ac_family.core.policy_gradient import PolicyGradientAlgorithm
from sb3_ac_family.experience.locals import is_real
from sb3_ac_family.maths.arrays import concatenate, map_arrays, take
from sb3_ac_family.parallel.belongings import Belongings
from sb3_ac_family.parallel.callbacks import unknown_callback
from sb3_ac_family.parallel.envs import Tripwire, indivisible_part
from sb3_ac_family.parallel.places import Place
from sb3_ac_family.parallel.processes import CannotFork, Line, Processes
from sb3_ac_family.parallel.shared import SharedState
from sb3_ac_family.parallel.worker import Record, Worker


@contextmanager
def team_for(model: Any, callback: BaseCallback, work: Callable[[Worker], None]) -> Iterator["Team | None"]:
    """A team that has begun to work, or None. No process outlives the block."""
    team = None
    if model.processes and model.n_envs > 1:
        try:
            team = Team(model, callback, work)
        except CannotFork as reason:
            _explain(str(reason))
    try:
        if team:
            team.start()
        yield team
    except BaseException as error:
        if team:
            team.dismiss(hurry=isinstance(error, KeyboardInterrupt) or bool(team.belongings))
        raise
    if team:
        team.finish()


def _explain(reason: str) -> None:
    warnings.warn(
        f"A3C's workers take turns in one process, because {reason}. It learns alike, on one core. "
        "Pass processes=False to choose that without this message.",
        stacklevel=2,
    )


class Team:
    def __init__(self, model: Any, callback: BaseCallback, work: Callable[[Worker], None]) -> None:
        self._model, self._callback, self._work = model, callback, work
        self._is_watched = is_real(callback)
        self._simulator: Any = model.env and model.env.unwrapped
        self.belongings = self._check(callback)
        try:
            self._shared = SharedState(model.policy, model.n_envs)
        except (RuntimeError, TypeError) as error:
            raise CannotFork(f"the policy cannot be copied ({error})") from error
        self._seeds = model.rng.choice(2**31, model.n_envs, replace=False).tolist()
        self._processes = Processes(self._run_worker, self._farewell)
        self._place: Place | None = None
        self._records: deque[Record] = deque()
        self._first_update, self._has_news, self._has_shown, self.is_working = model._n_updates, False, False, False
        self._first_progress = model._current_progress_remaining
        self._lent = "envs" if self.belongings else "remotes"
        self._members = getattr(self._simulator, self._lent)

    def _check(self, callback: BaseCallback) -> list[Belongings]:
        """Raise `CannotFork`, or return what each env in this process is made of."""
        model, env = self._model, self._model.env
        if "fork" not in multiprocessing.get_all_start_methods() or multiprocessing.current_process().daemon:
            raise CannotFork("this process cannot fork others")
        if model.policy.device.type != "cpu":
            raise CannotFork(f"the policy is on {model.policy.device}")
        if model.rollout_buffer_class:
            raise CannotFork("rollout_buffer_class is given")
        for method in ("train", "update", "collect_rollouts"):
            if not getattr(getattr(model, method), "__module__", "").startswith("sb3_ac_family."):
                raise CannotFork(f"{method} is overridden")
        if name := unknown_callback(callback):
            raise CannotFork(
                f"the callback {name} may change what they read (if it does not, set only_watches = True on it)"
            )
        if env and (part := indivisible_part(env)):
            raise CannotFork(f"{type(part).__name__} joins the envs")
        members = self._simulator.envs if isinstance(self._simulator, DummyVecEnv) else []
        belongings = [Belongings(member) for member in members]
        apart = [model, env, self._simulator, callback.globals, model.observation_space, model.action_space]
        claimed = set(Belongings(callback, apart).containers) if members else set()
        for own in belongings:
            if own.opaque:
                raise CannotFork(f"an env's {own.opaque[0]} (SubprocVecEnv would serve)")
            if any(isinstance(item, Monitor) and not item.allow_early_resets for item in own.objects.values()):
                raise CannotFork("a Monitor allows no early reset")
            if not claimed.isdisjoint(own.containers):
                raise CannotFork("an env shares an object with another env or with a callback")
            claimed.update(own.containers)
        would_cut = model._cut_short_in is self._simulator or not all(own.is_whole for own in belongings)
        if would_cut and not callback.locals["reset_num_timesteps"]:
            advice = " (SubprocVecEnv may serve)" if members else ""
            raise CannotFork(f"processes cannot keep these envs' episodes going from call to call{advice}")
        return belongings

    def start(self) -> None:
        self.is_working = True
        self._processes.start(self._model.n_envs)
        setattr(
            self._simulator, self._lent, Tripwire(self._members, lambda: self._step_aside("a callback uses the envs"))
        )
        self._fingerprint = self._take_fingerprint()

    def _run_worker(self, index: int, line: Line) -> None:
        self._work(Worker(self._model, index, self._seeds[index], self._shared, line, self._is_watched))
        self._place = Place.of(self._model)

    def _farewell(self, index: int) -> tuple[bytes, Place | None]:
        """In a worker: the state of its env, and its place in the episode if that state is all there is."""
        if not self.belongings:
            return b"", self._place
        packed = self.belongings[index].pack()
        return packed, self._place if self.belongings[index].is_whole else None

    def has_rollouts(self) -> bool:
        """Wait until there is a rollout for each env. False once the workers have finished or stepped aside."""
        while self.is_working and len(self._records) < self._model.n_envs:
            if not self._processes.are_running:
                self._pull()
                self._callback.update_locals({"envs_handed_back": self.finish()})
                break
            try:
                for records, stats in self._processes.receive():
                    self._records += records
                    self._has_news = True
                    self._model._record(stats)
            except CannotFork as reason:
                self._step_aside(str(reason))
            if any(map(self._is_stuck, range(self._model.n_envs))):
                self._step_aside("an env does not step in a forked process")
        return self.is_working

    def _is_stuck(self, index: int) -> bool:
        """The envs of a `SubprocVecEnv` have not been forked, so they are only slow."""
        return bool(self.belongings) and self._processes.is_stuck(index)

    def show(self, callback: BaseCallback) -> bool:
        """Play the next rollouts to the callbacks. False means that one has stopped training."""
        model, self._has_shown = self._model, True
        records = [self._records.popleft() for _ in range(model.n_envs)]
        for record in records:
            if record.masks:
                model.policy.note_masks(*record.masks)
        if not self._is_watched:
            endings = [info for record in records for info in record.infos]
            model.num_timesteps += model.n_envs * model.n_steps
            model._episode_num += len(endings)
            model._update_info_buffer(endings, np.ones(len(endings), bool))
            return True
        model.trajectory.forget()  # It may hold steps from an earlier call that a callback stopped.
        rollout = model._open_rollout(len(records[0].infos))
        playback = Playback(records, model)
        model._last_obs, model._last_episode_starts, *memory = concatenate(record.start for record in records)
        rollout.first_memory = memory[0] if memory else None
        model._left_at, rollout.first_starts = model._last_obs, np.array(model._last_episode_starts)
        indices = np.array([record.env for record in records])
        callback.update_locals({"env_indices": indices, "rollout_buffer": rollout, "n_rollout_steps": playback.n_steps})
        go_on = model._collect(playback, callback, lambda taken: taken == playback.n_steps, lambda: playback.act)
        callback.locals.pop("env_indices")
        if not go_on:
            self._has_shown, model._last_obs = False, None
        return go_on

    def follow(self) -> bool:
        """After `show`, take over the shared weights. False if the last rollout was not the team's."""
        has_shown, self._has_shown = self._has_shown, False
        if self.is_working and self._is_watched and self._take_fingerprint() != self._fingerprint:
            self._step_aside("a callback changes a setting")
        if self.is_working and self._has_news:
            self._pull()
        elif has_shown and not self.is_working:
            self._model._last_obs = None  # What was shown is not where the envs are.
        return has_shown

    def _pull(self) -> None:
        model, self._has_news = self._model, False
        model._n_updates = self._first_update + self._shared.pull_everything()
        model._update_learning_rate(model.policy.optimizer)
        model._record({})

    def _take_fingerprint(self) -> tuple:
        """A schedule may read what a callback has found, such as the best score so far."""
        model = self._model
        rates = [rate(self._first_progress) for rate in (model.lr_schedule, model.ent_coef) if callable(rate)]
        return model._n_changes, rates

    def _step_aside(self, reason: str) -> None:
        if self.is_working:
            self.dismiss()
            self._model._cut_short_in = self._simulator
            if self._model.processes:
                _explain(reason)

    def finish(self) -> bool:
        """End the processes, and leave the model where they were in their episodes. False if that cannot be done."""
        if not self.is_working:
            return False
        places = self.dismiss()
        if is_whole := len(places) == self._model.n_envs:
            Place.joined(places).give_to(self._model)
        self._model._cut_short_in = None if is_whole else self._simulator
        return is_whole

    def dismiss(self, hurry: bool = False) -> list[Place]:
        """End the processes, each after the step that it is in unless there is a `hurry`, and take the envs back."""
        if not self.is_working:
            return []
        self.is_working = False
        if not self._has_shown:  # Otherwise the callbacks are still looking, and `follow` does this.
            self._model._last_obs = None
        setattr(self._simulator, self._lent, self._members)
        farewells = self._processes.end(lambda index: not (hurry or self._is_stuck(index)))
        for index, (packed, _) in farewells.items():
            if self.belongings:
                self.belongings[index].unpack(packed)
        return [place for _, place in farewells.values() if place]


class Playback:
    """Stands in for the env and the actor, and gives the collector what the workers recorded, side by side."""

    def __init__(self, records: list[Record], model: PolicyGradientAlgorithm) -> None:
        self.num_envs, self.n_steps, self._rollout = len(records), len(records[0].infos), model.trajectory
        self.unwrapped = self
        steps: list[Any] = [record.steps for record in records]
        notes = {
            name: np.zeros_like(note) for own in steps for name, note in own[0].items()
        }  # Only some may have had masks.
        self._steps = map_arrays(
            lambda *columns: np.stack(columns, axis=1), *((notes | own[0], *own[1:]) for own in steps)
        )
        self._infos = list(zip(*(record.infos for record in records), strict=True))

    def act(self, observations: Any, masks: None) -> tuple[np.ndarray, np.ndarray]:
        notes, choices, actions = take(self._steps[:3], self._rollout.pos)
        for name, values in notes.items():
            self._rollout.note(name, values)
        return choices, actions

    def step(self, actions: np.ndarray) -> tuple:
        row, (new_obs, rewards, dones) = self._rollout.pos, self._steps[3:]
        return take(new_obs, row), rewards[row], dones[row], list(self._infos[row])
