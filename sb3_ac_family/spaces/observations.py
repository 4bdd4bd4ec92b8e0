"""An env's observations, laid out as SB3's networks and buffers take them.

Their values stay the env's. A Tuple becomes a Dict keyed by position, images put their channels first, and a
MultiDiscrete is flat. A model keeps the env's own space and translates at the policy's edge, so no wrapper is needed.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first, maybe_transpose

from sb3_ac_family.maths.arrays import like
from sb3_ac_family.spaces.flat import FlatDict, in_form_of, with_parts
from sb3_ac_family.spaces.structure import parts_of

Observations = Any
"""A batch of observations in that layout: an array, or a dict of arrays."""
COUNTABLE = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def laid_out(space: spaces.Space) -> spaces.Space:
    if parts := parts_of(space):
        return with_parts(space, {str(key): laid_out(part) for key, part in parts.items()})
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
        return spaces.MultiDiscrete(space.nvec.ravel(), start=space.start.ravel())
    if isinstance(space, spaces.Box) and not space.shape:
        return spaces.Box(space.low[None], space.high[None], dtype=space.dtype)
    # SB3 transposes the images of other spaces with a wrapper, but not those inside a Tuple.
    if isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space):
        height, width, channels = space.shape
        return spaces.Box(0, 255, (channels, height, width), np.uint8)
    return space


def zeros(space: spaces.Space, *shape: int) -> Observations:
    """Room for `shape` observations of a laid-out space. Discrete parts hold their first value."""
    if isinstance(space, spaces.Dict):
        return {key: zeros(part, *shape) for key, part in space.spaces.items()}
    return np.full((*shape, *(space.shape or ())), getattr(space, "start", 0), space.dtype)


def from_zero(observations: Observations, space: spaces.Space) -> Observations:
    """Count the discrete parts of a batch from zero, as SB3's one-hot coding assumes."""
    if isinstance(space, spaces.Dict):
        return {key: from_zero(observations[key], part) for key, part in space.spaces.items() if key in observations}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and space.start.any():
        return observations - like(np.asarray(space.start), observations)
    return observations


def _as_batch(values: Any, space: spaces.Space) -> tuple[np.ndarray, bool] | None:
    if not (isinstance(values, np.ndarray) and values.size and values.dtype.kind in "fiub"):
        return None
    if values.shape == space.shape:
        return values[None], False
    return (values, True) if values.ndim and values.shape[1:] == space.shape else None


class ObservationCodec:
    """Lays out an env's observations, single or batched, and refuses discrete ones that are outside their space.

    The `optional` parts may be missing or None.
    """

    def __init__(self, env_space: spaces.Space, optional: Collection[str] = ()) -> None:
        self.env_space, self.space, self.optional = env_space, laid_out(env_space), optional
        self._parts = {key: ObservationCodec(part) for key, part in parts_of(env_space).items()}
        self._passes = isinstance(env_space, spaces.Box) and self.space is env_space
        if isinstance(env_space, COUNTABLE):
            self._low = np.asarray(getattr(env_space, "start", 0), np.int64)
            sizes = env_space.n if isinstance(env_space, spaces.Discrete) else getattr(env_space, "nvec", 2)
            self._high = self._low + sizes - 1
            self._range = range(int(self._low.max()), int(self._high.min()) + 1)

    def encode(self, observation: Any) -> Observations:
        if self._passes:
            return observation
        if self._parts:
            is_whole = not self.optional and type(observation) is dict and observation.keys() == self._parts.keys()
            return self._encode_parts(observation if is_whole else self._parts_in(observation))
        if isinstance(self.env_space, spaces.Box):
            values = np.asarray(observation)
            return maybe_transpose(values, self.space) if self.env_space.shape else values[..., None]
        return self._encode_countable(observation)

    def as_batch(self, observation: Any) -> tuple[Observations, bool] | None:
        """An encoded batch, and whether it came as one. None unless each part has just its shape, or a batch's."""
        encoded, space = self.encode(in_form_of(self.env_space, observation)), self.space
        if not self._parts:
            return _as_batch(encoded, space)
        parts: Any = {key: _as_batch(part, space[key]) for key, part in encoded.items()}  # type: ignore[index]
        if None in parts.values() or len({(len(batch), is_batch) for batch, is_batch in parts.values()}) > 1:
            return None
        return {key: batch for key, (batch, _) in parts.items()}, next(iter(parts.values()))[1]

    def encode_tensors(self, batch: Any) -> Observations:
        """The same for a batch of tensors, which stay on their device. Their values are not looked at."""
        if self._parts:
            return {str(key): self._parts[key].encode_tensors(part) for key, part in self._parts_in(batch).items()}
        if self.space is self.env_space:
            return batch
        if isinstance(self.env_space, spaces.Box):
            return batch.permute(0, 3, 1, 2) if self.env_space.shape else batch[:, None]
        return batch.flatten(1)

    def _encode_countable(self, observation: Any) -> np.ndarray:
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise self._misfit(observation)
        values, shape = np.asarray(observation), self.env_space.shape or ()
        if values.dtype.kind == "i" and values.shape == (1, *shape) and self.space is self.env_space:
            numbers = values.ravel().tolist()  # One env's, which come at every step.
            if min(numbers) in self._range and max(numbers) in self._range:
                return values
        batch_shape = values.shape[: values.ndim - len(shape)]
        if values.shape != batch_shape + shape:
            raise self._misfit(observation)
        outside = (values < self._low) | (values > self._high)
        if values.dtype.kind == "f":
            outside |= values != np.floor(values)
        if np.count_nonzero(outside):
            first = values.reshape(-1, *shape)[outside.reshape(-1, int(np.prod(shape))).any(axis=1)][0]
            raise ValueError(f"The observation {first.tolist()} is not in the space {self.env_space}.")
        return values if self.space is self.env_space else values.reshape(*batch_shape, -1)

    def _encode_parts(self, parts: dict[Any, Any]) -> dict[str, np.ndarray]:
        return {str(key): np.asarray(self._parts[key].encode(part)) for key, part in parts.items()}

    def _parts_in(self, observation: Any) -> dict[Any, Any]:
        given = observation
        if isinstance(self.env_space, spaces.Tuple):
            fits = isinstance(observation, tuple | list | np.ndarray) and len(observation) == len(self._parts)
            given = dict(enumerate(observation)) if fits and not isinstance(observation[-1], dict) else None
        if not isinstance(given, dict):
            raise self._misfit(observation)
        parts = {key: given[key] for key in self._parts if given.get(key) is not None}
        if any(key not in parts and str(key) not in self.optional for key in self._parts):
            raise self._misfit(observation)
        return parts

    def _misfit(self, observation: Any) -> ValueError:
        return ValueError(
            f"Expected an observation of {self.env_space}, got {observation!r}. "
            "Gymnasium's reset() returns (observation, info): pass the observation alone."
        )


def refuse_info(observation: Any, space: spaces.Space) -> None:
    """A pair that ends in a dict is what `reset` returns, unless the env's observations are such pairs."""
    is_pair = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
    if is_pair and not (isinstance(space, FlatDict) and isinstance(space.original, spaces.Tuple | spaces.Sequence)):
        raise ValueError("Gymnasium's reset() returns (observation, info): pass the observation alone.")
