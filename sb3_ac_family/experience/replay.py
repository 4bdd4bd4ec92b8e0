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


def sample(buffer: ReplayBuffer, size: int, gamma: float, normalizer: Any, rng: np.random.Generator) -> Transitions:
    """Draw a batch. The buffer holds raw observations and rewards, which `normalizer` scales as it does now."""
    plain = type(buffer) is ReplayBuffer and not buffer.optimize_memory_usage and "sample" not in vars(buffer)
    if plain and normalizer is None:  # Straight from its arrays, which is several times faster than through tensors.
        rows = (rng.random(size) * (buffer.size() * buffer.n_envs)).astype(np.intp)
        observations, actions, next_observations = (
            array.reshape(-1, *array.shape[2:]).take(rows, axis=0)
            for array in (buffer.observations, buffer.actions, buffer.next_observations)
        )
        rows = rows[:, None]
        terminated = buffer.dones.take(rows) > buffer.timeouts.take(rows)
        return Transitions(
            observations, actions, buffer.rewards.take(rows), np.float32(gamma) * ~terminated, next_observations
        )

    def read(tensors: Any) -> Any:
        return map_arrays(lambda tensor: tensor.cpu().numpy(), tensors)

    drawn = buffer.sample(size, env=normalizer)
    discounts = (gamma if drawn.discounts is None else read(drawn.discounts)) * (1 - read(drawn.dones))
    return Transitions(
        read(drawn.observations), read(drawn.actions), read(drawn.rewards), discounts, read(drawn.next_observations)
    )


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
