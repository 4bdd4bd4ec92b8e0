"""Steps from each env, as they happened."""

from typing import Any

import torch as th

from sb3_ac_family.maths.arrays import (
    Array,
    blank,
    concatenate,
    copied,
    map_arrays,
    namespace,
    on_device,
    on_host,
    precise,
    select,
    take,
    written,
)
from sb3_ac_family.spaces.observations import Observations

COLUMNS = ("all_observations", "choices", "rewards", "dones", "notes")


class Trajectory:
    """Arrays of shape (steps, envs, ...), of which the first `pos` rows are filled.

    `choices` are what the policy drew, before any clipping. `rewards` stay as the env gave them, also at a time limit.
    `dones` marks where no return runs on: at an episode's end, where one is cut, and where the note "idle" is set.

    Args:
        observations: A batch like those to come, with a row for each env. If it has tensors, so has the trajectory.
        choices: The same for the choices.
    """

    def __init__(self, observations: Observations, choices: Array) -> None:
        self.n_envs, self.buffer_size, self.pos = len(choices), 0, 0
        self._n_forgotten = 0
        """The steps of this rollout that `drop_steps` has taken out of the arrays."""
        self.tensor_device = choices.device if isinstance(choices, th.Tensor) else None
        # One more row holds the observation that follows the last step.
        self.all_observations = copied(take(observations, None))
        self.choices = blank((0, *choices.shape), choices)
        self.dones = blank((0, self.n_envs), choices) != 0
        self.rewards = precise(self.dones)
        self.notes: dict[str, Array] = {}
        """What else is recorded at each step, by name."""
        self.cut_off: dict[int, tuple[Array, Observations]] = {}
        """By step, the envs whose episode was cut short there, and a batch with their last observations."""
        self.closed = False
        """Whether it has been handed over for an update. Until then it is saved, and can be filled further."""

    @property
    def n_steps(self) -> int:
        """The steps of each env since the last `reset`."""
        return self._n_forgotten + self.pos

    @property
    def observations(self) -> Observations:
        return take(self.all_observations, slice(-1))

    @property
    def inputs(self) -> Any:
        """What the policy acted on."""
        return self.observations

    def input_at(self, step: int) -> Any:
        """What the critic is given for one step."""
        return take(self.all_observations, step)

    @property
    def truncated(self) -> Array:
        flags = namespace(self.dones).zeros_like(self.dones)
        for step, (envs, _) in self.cut_off.items():
            flags[step] = envs
        return flags & self.dones

    @property
    def terminated(self) -> Array:
        return self.dones & ~self.truncated

    def cut_observations(self) -> Observations:
        """The last observations of the episodes that were cut short, by step and then by env."""
        cuts = [self.cut_off[step] for step in sorted(self.cut_off) if step < self.pos]
        if self.tensor_device is None:
            return concatenate([take(last, envs) for envs, last in cuts])
        envs, last = concatenate(cuts)  # To index by flags waits for the device, so it is done once.
        return take(last, envs)

    def own(self, batch: Any) -> Any:
        """A batch as the trajectory's kind of array. None stays None."""
        if (device := self.tensor_device) is None:
            return on_host(batch)
        return map_arrays(lambda part: None if part is None else on_device(part, device), batch)

    def reset(self) -> None:
        self.pos, self.closed, self.cut_off, self._n_forgotten = 0, False, {}, 0

    def forget(self) -> None:
        """Begin again, with nothing carried over."""
        self.reset()
        self.notes = {}

    def drop_steps(self) -> None:
        """Forget the steps so far, and go on from the observations that they led to."""
        following, n_steps = take(self.all_observations, self.pos), self.n_steps
        self.reset()
        self._n_forgotten = n_steps
        self.observe(following)

    def state(self) -> dict[str, Any]:
        """What `restore` needs. That includes the row of a step that has begun."""
        if self.closed:
            return {}
        columns = {name: getattr(self, name) for name in COLUMNS}
        counts = {name: getattr(self, name) for name in ("pos", "_n_forgotten", "buffer_size", "cut_off")}
        return take(columns, slice(self.pos + 1)) | counts

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "rewards" in state:
            vars(self).update(self.own({name: state[name] for name in (*COLUMNS, "cut_off")}))
            self.resize(self.buffer_size, even_if_as_long=True)

    def resize(self, n_steps: int, even_if_as_long: bool = False) -> None:
        """Make the arrays this long, keeping the rows that fit."""

        def resized(array: Array, length: int = n_steps) -> Array:
            new = blank((length, *array.shape[1:]), array)
            new[: len(array)] = array[:length]
            return new

        if n_steps != len(self.rewards) or even_if_as_long:  # A script for SB3 may have set `buffer_size` already.
            self.all_observations = map_arrays(lambda part: resized(part, n_steps + 1), self.all_observations)
            columns = map_arrays(resized, (self.choices, self.rewards, self.dones, self.notes))
            self.choices, self.rewards, self.dones, self.notes = columns
        self.buffer_size = n_steps

    def trim(self) -> None:
        """No more steps are to come."""
        self.resize(self.pos)
        self.cut_off.pop(self.pos, None)  # An error may have left a step half recorded.

    def close(self) -> None:
        self.closed = True

    def observe(self, observations: Observations) -> None:
        """Record the observations that the next step starts from."""
        stored = self.all_observations
        if type(stored) is not dict:
            self.all_observations = written(stored, self.pos, observations)
            return
        for key, part in stored.items():
            stored[key] = written(part, self.pos, observations[key])

    def note(self, name: str, values: Array, step: int | slice | None = None) -> None:
        """Record something about a step, by default the one under way."""
        if name not in self.notes:
            self.notes[name] = blank((self.buffer_size, *values.shape), values)
        self.notes[name][self.pos if step is None else step] = values

    def cut(self, envs: Array, last: Observations, step: int | None = None) -> None:
        """A step ends the episodes of the marked envs at these rows of `last`, although the task would go on."""
        step = self.pos if step is None else step
        if step in self.cut_off:
            earlier_envs, earlier = self.cut_off[step]
            envs, last = envs | earlier_envs, select(envs, last, earlier)
        self.cut_off[step] = (envs, last)

    def begin_step(self, choices: Array, ends: Array, idle: Array | None) -> None:
        """Record the part of a step that no callback can change."""
        self.choices[self.pos], self.dones[self.pos] = choices, ends if idle is None else ends | idle
        if idle is not None:
            self.note("idle", idle)

    def finish_step(self, rewards: Array, following: Observations) -> None:
        self.rewards[self.pos] = rewards
        self.pos += 1
        self.observe(following)

    def successors(self, step: int) -> Observations:
        """Where a step led each env. At a time limit that is the episode's last observation, not the next's first."""
        following = take(self.all_observations, step + 1)
        return select(*self.cut_off[step], following) if step in self.cut_off else following
