"""Nested observations and sets as a Dict of arrays, which is what SB3's `VecEnv`s and networks can hold."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from sb3_ac_family.maths.arrays import n_rows
from sb3_ac_family.spaces.structure import Path, given_at, leaves_of, name_of, nested, parts_of

MAX_ENTITIES = 64
PRESENT = "/present"
"""After a set's key, it names the part that says which rows hold an entity."""


def needs_flattening(space: spaces.Space) -> bool:
    return any(len(path) > 1 or isinstance(leaf, spaces.Sequence) for path, leaf in leaves_of(space).items())


class FlatDict(spaces.Dict):
    """It has a key for each innermost part of `original`, such as "robot/joints".

    A Sequence is a set of entities. It becomes a row for each, padded with zeros to `max_entities`, and `PRESENT`.
    Any further part is for the critic alone.
    """

    def __init__(self, parts: Iterable[tuple[str, spaces.Space]], original: spaces.Space, max_entities: int) -> None:
        super().__init__(list(parts))
        self.original, self.max_entities = original, max_entities
        leaves = {_key(path, leaf): (path, leaf) for path, leaf in leaves_of(original).items()}
        self._paths = {key: path for key, (path, _) in leaves.items() if key in self.spaces}
        self.sets = {key: leaves[key][1] for key in self._paths if isinstance(leaves[key][1], spaces.Sequence)}
        self.critic_only = self.spaces.keys() - self._paths.keys() - {key + PRESENT for key in self.sets}

    @classmethod
    def of(cls, original: spaces.Space, max_entities: int, critic_only: dict[str, Any] | None = None) -> "FlatDict":
        parts: list[tuple[str, spaces.Space]] = []
        for path, leaf in leaves_of(original).items():
            key = _key(path, leaf)
            if isinstance(leaf, spaces.Sequence):
                entity: Any = spaces.flatten_space(leaf.feature_space)
                rows = spaces.Box(-np.inf, np.inf, (max_entities, *entity.shape), np.result_type(entity.dtype, "f4"))
                parts += [(key, rows), (key + PRESENT, spaces.MultiBinary(max_entities))]
            else:
                parts.append((key, leaf))
        parts += (critic_only or {}).items()
        if len(dict(parts)) < len(parts):
            raise ValueError(f"Two parts of {original} have the same name once their keys are joined by '/'.")
        return cls(parts, original, max_entities)

    def flattened(self, observation: Any, is_batch: bool = False) -> dict[str, Any]:
        """One observation in the env's own form, or a batch as Gymnasium's vector envs give it.

        A part that is missing or None is left out.
        """
        flat = {}
        for key, path in self._paths.items():
            if (value := given_at(observation, path)) is None:
                continue
            if key not in self.sets:
                flat[key] = value
            elif is_batch:
                padded = [self._padded(key, self._rows(key, entities)) for entities in value]
                flat[key], flat[key + PRESENT] = map(np.stack, zip(*padded, strict=True))
            else:
                flat[key], flat[key + PRESENT] = self._padded(key, self._rows(key, value))
        return flat

    def unflattened(self, flat: dict[str, Any]) -> Any:
        """One observation in the env's own form."""
        return nested(
            self.original, (self._entities(key, flat) if key in self.sets else flat[key] for key in self._paths)
        )

    def _entities(self, key: str, flat: dict[str, Any]) -> Any:
        rows = flat[key][flat[key + PRESENT] != 0]
        if (space := self.sets[key]).stack and not len(rows):  # Gymnasium converts no empty stack, in either direction.
            return create_empty_array(space.feature_space, 0)
        return spaces.unflatten(space, rows if space.stack else tuple(rows))

    def from_any_form(self, observation: Any) -> Any:
        """For `predict`: it may be flat already, even with sets that are padded to another length."""
        is_flat = isinstance(observation, dict) and not observation.keys().isdisjoint(self._flat_only)
        if not is_flat:
            further = {
                key: observation[key] for key in self.critic_only if type(observation) is dict and key in observation
            }
            return self.flattened(observation, self._is_batch(observation)) | further
        for key in self.sets:
            if key in observation and np.shape(observation[key + PRESENT])[-1] != self.max_entities:
                observation = observation | self._repadded(
                    key, np.asarray(observation[key]), np.not_equal(observation[key + PRESENT], 0)
                )
        return observation

    @property
    def _flat_only(self) -> set[str]:
        return self.spaces.keys() - parts_of(self.original).keys() - self.critic_only

    def _is_batch(self, observation: Any) -> bool:
        """Only a part of a fixed shape can tell. Without one, it is a single observation."""
        for key, path in self._paths.items() if self.sets else ():
            value = given_at(observation, path) if isinstance(observation, dict | tuple) else None
            if key not in self.sets and value is not None:
                return np.ndim(value) > len(self[key].shape or ())
        return False

    def _rows(self, key: str, entities: Any) -> np.ndarray:
        space, width = self.sets[key], self[key].shape[1]  # type: ignore[index]
        try:
            if isinstance(space.feature_space, spaces.Box):  # Gymnasium would take microseconds for each entity.
                return np.asarray(entities).reshape(len(entities), width)
            if space.stack and not n_rows(entities):
                return np.zeros((0, width))
            return np.reshape(spaces.flatten(space, entities), (-1, width))  # type: ignore[arg-type]
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(f"The observation's part {key!r} is no set of {space.feature_space}: {error}") from error

    def _padded(self, key: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(rows) > self.max_entities:
            raise ValueError(
                f"The observation's part {key!r} has {len(rows)} entities, and the limit is {self.max_entities}. Wrap "
                "the env in sb3_ac_family.FlattenSpaces(env, max_entities=...), for the constructor or for load."
            )
        padded, present = np.zeros(self[key].shape or (), self[key].dtype), np.zeros(self.max_entities, np.int8)
        padded[: len(rows)], present[: len(rows)] = rows, 1
        return padded, present

    def _repadded(self, key: str, rows: np.ndarray, present: np.ndarray) -> dict[str, np.ndarray]:
        if present.ndim == 1:
            return dict(zip((key, key + PRESENT), self._padded(key, rows[present]), strict=True))
        each = [self._repadded(key, *own) for own in zip(rows, present, strict=True)]
        return {name: np.stack([own[name] for own in each]) for name in each[0]}


def _key(path: Path, leaf: spaces.Space) -> str:
    return name_of(path) or ("entities" if isinstance(leaf, spaces.Sequence) else "observation")


def in_form_of(space: spaces.Space, observation: Any) -> Any:
    """A model takes an env's observations with and without `FlattenSpaces`, whichever it has learned on."""
    if type(space) is FlatDict:
        return space.from_any_form(observation)
    if (
        type(space) is spaces.Tuple
        and isinstance(observation, dict)
        and list(observation) == list(map(str, parts_of(space)))
    ):
        return tuple(observation.values())
    return observation


def with_parts(space: spaces.Space, parts: dict[str, spaces.Space]) -> spaces.Dict:
    """A Dict of these parts, which knows the `original` if `space` does."""
    if isinstance(space, FlatDict):
        return FlatDict(parts.items(), space.original, space.max_entities)
    return spaces.Dict(list(parts.items()))


def sets_of(space: spaces.Space) -> list[str]:
    return list(space.sets) if isinstance(space, FlatDict) else []


def keys_under(space: spaces.Space, names: Iterable[Any], setting: str) -> frozenset[str]:
    """The keys of the parts that have one of these names, or lie inside a part that has."""
    keys, found = list(map(str, parts_of(space))), set()
    for name in map(str, [names] if isinstance(names, str) else names):
        if not (own := {key for key in keys if key == name or key.startswith(name + "/")}):
            raise ValueError(f"{setting} names {name!r}, but the observations have the parts {keys}.")
        found |= own
    return frozenset(found)
