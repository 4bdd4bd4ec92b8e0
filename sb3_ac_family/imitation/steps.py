"""The steps that a policy is fitted to, and reading them from a log."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_ac_family.logs import cells
from sb3_ac_family.logs.reading import Log, read_log
from sb3_ac_family.maths.arrays import PolicyInputs, concatenate, map_arrays, take
from sb3_ac_family.maths.sequences import in_sequences
from sb3_ac_family.spaces.masks import mask_part, option_counts
from sb3_ac_family.spaces.observations import Observations, zeros

HELD_OUT, LARGEST_FREE_ACTION = 0.15, 30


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
        steps = cls(*concatenate(map(tuple, parts)))
        return steps if steps.forbidden.any() else steps._replace(forbidden=steps.forbidden[:, :0])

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
    read = read_log(log, None, needs=(), use_masks=False, space=space)
    states, is_whole = _encoded(model, read)
    require_scale(codec, choices := codec.encode(read.actions_in(codec.space)))
    read.refuse("action", codec.misfits(choices), f"which is not in {codec.space}. If the env clips it, clip it too")
    choices, seen = codec.clipped(choices), take(states, read.states)

    masks = []
    if model.use_action_mask and option_counts(codec.space):
        if "action_mask" in read.columns:
            masks.append(
                codec.mask_layout.rows(take(cells.batch_of(read.columns["action_mask"]), read.order), len(choices))
            )
        if name := mask_part(space):
            masks.append(codec.mask_layout.in_observations(seen, name))
    forbidden = ~np.logical_and.reduce(masks) if masks else np.zeros((len(choices), 0), bool)
    read.refuse("action", codec.takes_forbidden(choices, forbidden), "which its action_mask forbids")

    following, last, terminated = np.roll(read.states, -1), *np.zeros((2, len(choices)), bool)
    last[read.ends], terminated[read.ends] = True, read.terminated
    # Where the log does not say what an episode's last step led to, its own state stands in.
    following[read.ends] = np.where(read.cut_at >= 0, read.cut_at, read.states[read.ends])
    rewards = read.rewards if is_whole else np.full(len(choices), np.nan)
    return Steps(seen, take(states, following), choices, choices, rewards, last, terminated, forbidden)


def require_scale(codec: Any, choices: np.ndarray) -> None:
    if real := codec.distribution.real:
        sizes = np.abs(real.executed(choices[:, -len(real.low) :]))
        if (sizes > LARGEST_FREE_ACTION).any():
            raise ValueError(
                f"Where {codec.space} has no bound, actions are learned on a scale of 1, and the teacher's are beyond "
                f"{LARGEST_FREE_ACTION}. Give the space bounds that hold them."
            )


def _encoded(model: Any, read: Log) -> tuple[Observations, bool]:
    """The log's distinct observations, and whether they had the parts for the critic alone. Else those are zeros."""
    given, wanted = read.observations, model.policy.observation_space
    missing = model.policy.observation_codec.optional - given.keys() if isinstance(given, dict) else ()
    given = given | {key: zeros(model.observation_space[key], read.n_states) for key in missing} if missing else given
    encoded = model.policy.encode(cells.shaped(given, model.observation_space))
    return map_arrays(_as_held, encoded, dict(wanted.spaces) if isinstance(encoded, dict) else wanted), not missing


def _as_held(values: np.ndarray, space: Any) -> np.ndarray:
    """A log keeps no types, and its images may have their channels last. Numbers that a type would change stay."""
    cast = (values := maybe_transpose(values, space)).astype(space.dtype)
    return cast if cast.dtype.kind == "f" or np.array_equal(cast, values) else values
