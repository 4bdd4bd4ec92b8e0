"""Dict and Tuple spaces, nested to any depth, and the paths that lead to their innermost parts."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

Path = tuple[Any, ...]
"""Keys and positions, from the outside in."""


def parts_of(space: spaces.Space) -> dict[Any, spaces.Space]:
    """The members of a Dict or Tuple space by key or position; any other space has none."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {}


def keyed_parts(space: spaces.Space) -> dict[Any, Any]:
    """A Dict's parts by key. Any other space is one part, under the key None."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def leaves_of(space: Any) -> dict[Path, Any]:
    """The innermost parts, depth first. A space that has no parts is its own, at the empty path."""
    if not (parts := parts_of(space)):
        return {(): space}
    return {(key, *path): leaf for key, part in parts.items() for path, leaf in leaves_of(part).items()}


def part_at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def given_at(value: Any, path: Path) -> Any:
    """None if there is no such part."""
    try:
        return part_at(value, path)
    except (LookupError, TypeError):
        return None


def nested(space: spaces.Space, leaves: Iterator[Any]) -> Any:
    """A value for each of the innermost parts, in the structure of `space`."""
    parts = {key: nested(part, leaves) for key, part in parts_of(space).items()}
    if not parts:
        return next(leaves)
    return tuple(parts.values()) if isinstance(space, spaces.Tuple) else parts


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def original_of(space: spaces.Space) -> spaces.Space:
    """The env's own space, if `space` is what `FlattenSpaces` has made of one."""
    return getattr(space, "original", space)
