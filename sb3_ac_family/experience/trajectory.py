"""Steps from each env, as they happened."""

from typing import Any

import numpy as np

from sb3_ac_family.maths.arrays import concatenate, map_arrays, take
from sb3_ac_family.spaces.observations import Observations


class Trajectory:
    """Arrays of shape (steps, envs, ...), of which the first `pos` rows are filled.

    `choices` are what the policy drew, before any clipping. `rewards` stay as the env gave them, also at a time limit.

    Args:
        observations: A batch like those to come, with a row for each env.
        choices: The same for the choices.
    """

    def __init__(self, observations: Observations, choices: np.ndarray) -> None:
        self.n_envs, self.buffer_size, self.pos = len(choices), 0, 0
        # One more row holds the observation that follows the last step.
        self.all_observations = map_arrays(lambda part: part[None].copy(), observations)
        self.choices = np.zeros((0, *choices.shape), choices.dtype)
        self.rewards, self.dones = np.zeros((0, self.n_envs)), np.zeros((0, self.n_envs), bool)
        self.notes: dict[str, np.ndarray] = {}
        """What else an algorithm records at each step, by name."""
        self.cut_off: dict[tuple[int, int], Observations] = {}
        """By step and env, the observation at which an episode was cut short, as a batch of one."""
        self.closed = False
        """Whether it has been handed over for an update. One that a callback interrupted is filled further."""

    @property
    def observations(self) -> Observations:
        return take(self.all_observations, slice(-1))

    @property
    def terminated(self) -> np.ndarray:
        terminated = self.dones.copy()
        for place in self.cut_off:
            terminated[place] = False
        return terminated

    def reset(self) -> None:
        self.pos, self.closed, self.cut_off = 0, False, {}

    def restart(self) -> None:
        """Forget the steps so far, and go on from the observations that they led to."""
        following = take(self.all_observations, self.pos)
        self.reset()
        self.observe(following)

    def resize(self, n_steps: int) -> None:
        """Make the arrays this long, keeping the rows that fit."""

        def resized(array: np.ndarray, length: int = n_steps) -> np.ndarray:
            new = np.zeros((length, *array.shape[1:]), array.dtype)
            new[: len(array)] = array[:length]
            return new

        if n_steps != len(self.rewards):  # A script for SB3 may have set `buffer_size` already.
            self.all_observations = map_arrays(lambda part: resized(part, n_steps + 1), self.all_observations)
            columns = map_arrays(resized, (self.choices, self.rewards, self.dones, self.notes))
            self.choices, self.rewards, self.dones, self.notes = columns
        self.buffer_size = n_steps

    def close(self) -> None:
        self.resize(self.pos)
        for env in range(self.n_envs if self.cut_off else 0):  # An error may have left a step half recorded.
            self.cut_off.pop((self.pos, env), None)
        self.closed = True

    def observe(self, observations: Observations) -> None:
        """Record the observations that the next step starts from."""
        stored = self.all_observations
        if isinstance(observations, np.ndarray) and observations.dtype is stored.dtype:
            stored[self.pos] = observations
        else:
            self.all_observations = map_arrays(lambda part, rows: written(part, self.pos, rows), stored, observations)

    def note(self, name: str, values: np.ndarray, step: int | None = None) -> None:
        """Record something about a step, by default the one under way."""
        if name not in self.notes:
            self.notes[name] = np.zeros((self.buffer_size, *values.shape), values.dtype)
        self.notes[name][self.pos if step is None else step] = values

    def cut(self, env: int, last: Observations) -> None:
        """The step under way ends the episode of `env` at `last`, a batch of one, although the task would go on."""
        self.cut_off[self.pos, env] = last

    def add(self, choices: np.ndarray, rewards: np.ndarray, dones: np.ndarray, following: Observations) -> None:
        step = self.pos
        self.choices[step], self.rewards[step], self.dones[step] = choices, rewards, dones
        self.pos = step + 1
        self.observe(following)

    def successors(self, step: int) -> Observations:
        """Where a step led each env. At a time limit that is the episode's last observation, not the next's first."""
        following = take(self.all_observations, step + 1)
        for env in self.dones[step].nonzero()[0].tolist():
            if (step, env) in self.cut_off:
                rows = [take(following, slice(env)), self.cut_off[step, env], take(following, slice(env + 1, None))]
                following = concatenate(rows)
        return following


def written(stored: np.ndarray, index: Any, values: np.ndarray) -> np.ndarray:
    """`stored` with `values` at `index`, in a wider type if they need one.

    A wrapper can give observations of another type than its space says, as `VecNormalize` does with booleans.
    """
    if not np.can_cast(values.dtype, stored.dtype) and not (stored.dtype.kind == values.dtype.kind == "f"):
        stored = stored.astype(np.result_type(stored, values))
    stored[index] = values.reshape(stored[index].shape)
    return stored
