"""SB3's replay buffers, as PathwisePG reads them and keeps their episodes apart."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_ac_family.adapters.step import Infos, Step
from sb3_ac_family.maths.arrays import Array, map_arrays, merge_envs, take, written
from sb3_ac_family.spaces.observations import Observations

FEWEST_RECENT = 500
"""At least so many transitions count as recent."""


class Transitions(NamedTuple):
    observations: Observations
    actions: Array
    rewards: Array
    """A column: the reward, or the discounted sum of n of them."""
    discounts: Array
    """A column: the weight of the next observation's value, which is 0 where the episode terminated."""
    next_observations: Observations


def make_room(buffer: ReplayBuffer, observations: Observations) -> None:
    """Widen the buffer's type if it could not hold these observations."""
    if isinstance(observations, np.ndarray) and observations.dtype is buffer.observations.dtype:
        return
    for name in ("observations", "next_observations")[: 1 if buffer.optimize_memory_usage else 2]:
        widened = map_arrays(
            lambda stored, part: written(stored, slice(0), part[:0]), getattr(buffer, name), observations
        )
        setattr(buffer, name, widened)


def is_indexed_here(buffer: ReplayBuffer, recent_fraction: float | None) -> bool:
    """Whether `draw` takes the place of the buffer's own `sample`, which knows no recent steps and is slower."""
    kinds = (ReplayBuffer, DictReplayBuffer, *[NStepReplayBuffer] * (recent_fraction != 1))
    return type(buffer) in kinds and not buffer.optimize_memory_usage and "sample" not in vars(buffer)


def draw(
    buffer: ReplayBuffer,
    size: int,
    rng: np.random.Generator,
    *,
    gamma: float,
    n_steps: int,
    recent_fraction: float,
    normalizer: Any,
    bounds: tuple[float, float],
) -> Transitions:
    """A batch with about half of its rows from the newest `recent_fraction` of the buffer, and the rest from all of it.

    A recent transition sums up to `n_steps` rewards. An older one has its own alone, since the actions that followed
    it are not those that the policy would take now. `normalizer` scales what the buffer holds raw, as it does now.
    Each reward is then clipped to the `bounds`.
    """
    n_envs, count = buffer.n_envs, buffer.size() * buffer.n_envs
    n_recent = min(max(int(recent_fraction * count), FEWEST_RECENT, n_steps * n_envs), count)
    spans = count if n_recent == count else np.where(rng.random(size) < 0.5, n_recent, count)
    ages = (rng.random(size) * spans).astype(np.intp)
    first = last = buffer.pos * n_envs - 1 - ages  # A negative index counts from the end of a buffer that is full.

    def rewards(rows: np.ndarray) -> np.ndarray:
        raw = buffer.rewards.take(rows)
        scaled = normalizer.normalize_reward(raw).astype(np.float32) if normalizer else raw
        return np.minimum(np.maximum(scaled, bounds[0]), bounds[1])

    def rows_of(stored: Any, rows: np.ndarray) -> Any:
        return map_arrays(lambda part: part.reshape(-1, *part.shape[2:]).take(rows, axis=0), stored)

    returns, discounts = rewards(first), np.full(size, gamma, np.float32)
    for step in range(1, n_steps):
        goes_on = (ages < n_recent) & (ages >= step * n_envs) & (buffer.dones.take(last) == 0)
        last = last + n_envs * goes_on
        returns += goes_on * discounts * rewards(last)
        discounts = np.where(goes_on, discounts * np.float32(gamma), discounts)
    discounts *= buffer.dones.take(last) <= buffer.timeouts.take(last)
    starts, ends = rows_of(buffer.observations, first), rows_of(buffer.next_observations, last)
    if normalizer:
        starts, ends = normalizer.normalize_obs(starts), normalizer.normalize_obs(ends)
    return Transitions(starts, rows_of(buffer.actions, first), returns[:, None], discounts[:, None], ends)


def sample(buffer: ReplayBuffer, size: int, gamma: float, normalizer: Any, bounds: tuple[float, float]) -> Transitions:
    """A batch from the buffer's own `sample`. That has summed its rewards already, so only the sums can be clipped."""

    def read(tensors: Any) -> Any:
        return map_arrays(lambda tensor: tensor.cpu().numpy(), tensors)

    drawn = buffer.sample(size, env=normalizer)
    discounts = (gamma if drawn.discounts is None else read(drawn.discounts)) * (1 - read(drawn.dones))
    (low, high), n_steps = bounds, getattr(buffer, "n_steps", 1)
    returns = read(drawn.rewards).clip(min(low, n_steps * low), max(high, n_steps * high))
    return Transitions(read(drawn.observations), read(drawn.actions), returns, discounts, read(drawn.next_observations))


def newest(buffer: ReplayBuffer, stored: Any, count: int) -> Any:
    """About `count` of the last rows that went into one of the buffer's arrays."""
    steps = buffer.pos - 1 - np.arange(min(-(-count // buffer.n_envs), buffer.size()))
    return merge_envs(take(stored, steps))


def deal(batch: Transitions, n_batches: int) -> list[Transitions]:
    """Split a batch row by row in turn, so that each part has its share of HER's relabelled rows, which come last."""
    if n_batches == 1:
        return [batch]
    return [Transitions(*(take(part, slice(first, None, n_batches)) for part in batch)) for first in range(n_batches)]


def count_as(buffer: ReplayBuffer, space: spaces.Space) -> None:
    """Make discrete observations start where `space` does. Some files hold them counted from zero."""

    def parts(whole: spaces.Space) -> Any:
        return dict(whole.spaces) if isinstance(whole, spaces.Dict) else whole

    def shift(stored: np.ndarray, old: spaces.Space, new: spaces.Space) -> None:
        if np.any(offset := getattr(new, "start", 0) - getattr(old, "start", 0)):
            stored += offset

    for stored in (buffer.observations, *([] if buffer.optimize_memory_usage else [buffer.next_observations])):
        map_arrays(shift, stored, parts(buffer.observation_space), parts(space))
    buffer.observation_space = space


def reads_infos(buffer: ReplayBuffer) -> bool:
    """Whether it may want more of a step's infos than how episodes ended."""
    known = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, HerReplayBuffer)
    return type(buffer) not in known or getattr(buffer, "copy_info_dict", False)


def transition_infos(step: Step, whole: bool) -> Infos:
    """Infos for a buffer's `add`. Unless they are wanted `whole`, they say only how episodes ended."""
    infos = list(step.infos()) if whole else [{}] * len(step.ends)
    for env in step.ends.nonzero()[0].tolist():
        infos[env] = infos[env] | {"TimeLimit.truncated": bool(step.truncated[env])}
        if step.last is not None:
            infos[env]["terminal_observation"] = take(step.last, env)
    return infos


def holds_termination(buffer: ReplayBuffer) -> bool:
    return bool((buffer.dones[: buffer.size()] > buffer.timeouts[: buffer.size()]).any())


def can_sample(buffer: ReplayBuffer) -> bool:
    # HER draws its goals from finished episodes.
    return bool(buffer.ep_length.any() if isinstance(buffer, HerReplayBuffer) else buffer.size())


def end_episodes(buffer: ReplayBuffer) -> None:
    """Mark each env's unfinished episode as cut off, as a time limit is marked, so that no return runs on from it."""
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings(action="ignore"):  # Its warning is for a user who may not have meant to.
            buffer.truncate_last_trajectory()
    elif buffer.size():
        last = buffer.pos - 1
        if buffer.handle_timeout_termination:
            buffer.timeouts[last, buffer.dones[last] == 0] = 1
        buffer.dones[last] = 1


def refill(buffer: ReplayBuffer, source: ReplayBuffer) -> None:
    """Add the transitions of `source`, which may have another number of envs, in unbroken runs of time.

    Fewer than `buffer.n_envs` of them are left over, since a buffer is filled a whole row at a time.
    """
    end_episodes(source)
    times = (np.arange(source.size()) + (source.pos if source.full else 0)) % source.buffer_size
    places = np.stack([np.tile(times, source.n_envs), np.arange(source.n_envs).repeat(len(times))])
    columns = places[:, places.shape[1] % buffer.n_envs :].reshape(2, buffer.n_envs, -1)
    for row in columns.transpose(2, 0, 1):
        index = tuple(row)
        infos = source.infos[index] if isinstance(source, HerReplayBuffer) else [{}] * buffer.n_envs
        make_room(buffer, take(source.observations, index))
        buffer.add(
            take(source.observations, index), take(source.next_observations, index),
            source.actions[index], source.rewards[index], source.dones[index],
            [info | {"TimeLimit.truncated": cut} for info, cut in zip(infos, source.timeouts[index], strict=True)],
        )  # fmt: skip
    end_episodes(buffer)
