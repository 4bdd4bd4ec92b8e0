"""Refusing the spaces that an algorithm cannot serve."""

from gymnasium import spaces

from sb3_ac_family.spaces.structure import leaves_of, name_of, original_of

Kinds = tuple[type[spaces.Space], ...]
SIMPLE_SPACES: Kinds = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_made_of(space: spaces.Space, kinds: Kinds) -> bool:
    return all(isinstance(leaf, kinds) for leaf in leaves_of(original_of(space)).values())


def require_actions(owner: str, space: spaces.Space, kinds: Kinds) -> None:
    """Raise `AssertionError`, as SB3 does for actions."""
    if not is_made_of(space, kinds):
        raise AssertionError(
            f"{owner} takes {_names(kinds)} actions, or a Dict or Tuple of these, not {original_of(space)}. "
            "gymnasium.wrappers.TransformAction can convert them."
        )


def require_observations(owner: str, whole: spaces.Space, kinds: Kinds) -> None:
    for path, space in leaves_of(whole).items():
        if not is_made_of(space.feature_space if isinstance(space, spaces.Sequence) else space, kinds):
            raise ValueError(
                f"{owner} takes {_names(kinds)} observations, a Sequence of these, and Dicts and Tuples of all those. "
                f"{f'The part {name_of(path)!r}' if path else 'The observation'} is a {type(space).__name__}: {space}. "
                "gymnasium.wrappers.FilterObservation can drop a part, and TransformObservation can convert it."
            )


def _names(kinds: Kinds) -> str:
    return ", ".join(kind.__name__ for kind in kinds)
