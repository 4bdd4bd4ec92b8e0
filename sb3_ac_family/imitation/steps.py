"""The steps that a policy is fitted to, and reading them from a log."""

from typing import Any, NamedTuple

import numpy as np

from sb3_ac_family.logs import cells
from sb3_ac_family.logs.reading import Log, read_log
from sb3_ac_family.maths.arrays import PolicyInputs, concatenate, map_arrays, take
from sb3_ac_family.maths.sequences import in_sequences
from sb3_ac_family.spaces.flat import FlatDict
from sb3_ac_family.spaces.masks import mask_part, option_counts
from sb3_ac_family.spaces.observations import Observations

HELD_OUT = 0.15


class Steps(NamedTuple):
    """Episodes laid end to end, with a row for each step."""

    observations: Observations
    following: Observations
    labels: np.ndarray
    """The teacher's choices."""
    choices: np.ndarray
    """Those that were executed."""
    rewards: np.ndarray
    """NaN if there are none."""
    last: np.ndarray
    terminated: np.ndarray
    forbidden: np.ndarray
    """It has no columns if there are no masks."""

    @classmethod
    def joined(cls, parts: list["Steps"]) -> "Steps":
        width = max(part.forbidden.shape[1] for part in parts)
        filled = [part._replace(forbidden=np.resize(part.forbidden, (len(part.last), width))) for part in parts]
        return cls(*concatenate(map(tuple, filled)))

    def select(self, rows: Any) -> "Steps":
        return Steps(*take(tuple(self), rows))

    def inputs(self, memory_size: int) -> Any:
        """As the networks take them. With memory, each episode is one sequence."""
        inputs = PolicyInputs(observations=self.observations)
        if self.forbidden.size:
            inputs["forbidden"] = self.forbidden
        if memory_size:
            inputs["memory"] = np.zeros((len(self.last), memory_size), np.float32)
            return in_sequences(inputs, np.append(True, self.last[:-1]), None)
        return inputs if self.forbidden.size else self.observations

    def held_out(self, rng: np.random.Generator) -> np.ndarray:
        """Marks some whole episodes. If those are few, it marks the last steps of each."""
        episodes = np.cumsum(self.last) - self.last
        if (count := episodes[-1] + 1) >= 1 / HELD_OUT:
            return np.isin(episodes, rng.permutation(count)[: round(HELD_OUT * count)])
        ends, lengths = np.flatnonzero(self.last), np.bincount(episodes)
        return ends[episodes] - np.arange(len(episodes)) < HELD_OUT * lengths[episodes]


def from_log(model: Any, log: Any) -> Steps:
    """Every fault in the log is found here, before the model is touched."""
    space, codec = model.observation_space, model.policy.action_codec
    uses_masks = model.use_action_mask and bool(option_counts(codec.space))
    flatten = space.from_any_form if isinstance(space, FlatDict) else None
    read = read_log(log, None, needs_probability=False, use_masks=uses_masks, needs_reward=False, flatten=flatten)
    states = _encoded(model, read)
    choices = codec.encode(read.actions_in(codec.space))
    read.refuse("action", codec.misfits(choices), f"which is not in {codec.space}. If the env clips it, clip it too")
    choices = codec.clipped(choices)

    following, last, terminated = np.roll(read.states, -1), *np.zeros((2, len(read.states)), bool)
    last[read.ends], terminated[read.ends] = True, read.terminated
    # Where the log does not say what an episode's last step led to, its own state stands in.
    following[read.ends] = np.where(read.cut_at >= 0, read.cut_at, read.states[read.ends])
    masks = [] if read.masks is None else [codec.mask_layout.rows(read.masks, read.n_states)]
    if uses_masks and (name := mask_part(space)):
        masks.append(codec.mask_layout.in_observations(states, name))
    forbidden = ~np.logical_and.reduce(masks)[read.states] if masks else np.zeros((len(last), 0), bool)
    read.refuse("action", codec.takes_forbidden(choices, forbidden), "which its action_mask forbids")
    seen, following = take(states, read.states), take(states, following)
    return Steps(seen, following, choices, choices, read.rewards, last, terminated, forbidden)


def _encoded(model: Any, read: Log) -> Observations:
    """The log's distinct observations, in the types of the policy's space."""
    encoded = model.policy.encode(cells.shaped(read.observations, model.observation_space))
    wanted = model.policy.observation_space
    return map_arrays(_in_type, encoded, dict(wanted.spaces) if isinstance(encoded, dict) else wanted)


def _in_type(values: np.ndarray, space: Any) -> np.ndarray:
    """A log does not keep types. Numbers that the space's type would change stay as they are."""
    cast = values.astype(space.dtype)
    return cast if cast.dtype.kind == "f" or np.array_equal(cast, values) else values
