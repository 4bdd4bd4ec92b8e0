"""Refusing the spaces that an algorithm cannot serve."""

from gymnasium import spaces

from sb3_ac_family.spaces.observations import parts_of

Kinds = tuple[type[spaces.Space], ...]
SIMPLE_SPACES: Kinds = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def require_actions(owner: str, space: spaces.Space, kinds: Kinds) -> None:
    """Raise `AssertionError`, as SB3 does for actions."""
    if not isinstance(space, kinds):
        raise AssertionError(
            f"{owner} takes {_names(kinds)} actions, not {space}. gymnasium.wrappers.TransformAction can convert them."
        )
    if isinstance(space, spaces.Box) and not space.is_bounded():
        raise AssertionError(
            f"{owner} needs finite action bounds, not {space}. gymnasium.wrappers.TransformAction can set them."
        )


def require_observations(owner: str, whole: spaces.Space, kinds: Kinds) -> None:
    for space in parts_of(whole).values() or [whole]:
        if not isinstance(space, kinds):
            raise ValueError(
                f"{owner} takes {_names(kinds)} observations, or a Dict or Tuple of these, "
                f"not {space}. gymnasium.wrappers.TransformObservation can convert them."
            )


def _names(kinds: Kinds) -> str:
    return ", ".join(kind.__name__ for kind in kinds)
