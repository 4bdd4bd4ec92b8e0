"""Random finite spaces, and their observations listed by brute force.

The solver and the tabular estimators share `ObservationIndex`, so a fault in it could cancel between them. This listing
is the independent reference: it uses nothing from the package, and no index arithmetic.
"""

from itertools import product

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

SHAPES = [(1,), (2,), (3,), (1, 2), (2, 1), (2, 2), (2, 1, 2)]
DTYPES = [np.int64, np.int8, np.uint8, np.uint64]


def members(space):
    """The (key, space) pairs of a Tuple or Dict, or None for any other space."""
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return list(space.spaces.items()) if isinstance(space, spaces.Dict) else None


def assemble(space, values):
    return tuple(values) if isinstance(space, spaces.Tuple) else dict(zip(space.spaces, values, strict=True))


def ranges(space):
    """The values that each number of an observation can take, in reading order."""
    if members(space):
        return [values for _, member in members(space) for values in ranges(member)]
    if isinstance(space, spaces.Discrete):
        return [range(int(space.start), int(space.start) + int(space.n))]
    if isinstance(space, spaces.MultiBinary):
        return [range(2) for _ in np.ndindex(space.shape)]
    return [range(int(space.start[at]), int(space.start[at]) + int(space.nvec[at])) for at in np.ndindex(space.shape)]


def observation_of(space, numbers, dtype=None):
    """The observation made of these numbers, which need not lie in the space."""
    numbers = iter(numbers)
    if members(space):
        return assemble(space, [observation_of(member, numbers, dtype) for _, member in members(space)])
    value = np.zeros(space.shape, dtype or space.dtype)
    for at in np.ndindex(space.shape):
        value[at] = next(numbers)
    return value.item() if isinstance(space, spaces.Discrete) else value


def every_observation(space, dtype=None):
    """All the observations, with the last number changing fastest."""
    return [observation_of(space, numbers, dtype) for numbers in product(*ranges(space))]


def table_shape(space):
    return tuple(len(values) for values in ranges(space))


def stacked(space, observations, dtype=None):
    """A batch as a `VecEnv` lays it out: each part is an array with a row for each observation."""
    if members(space):
        parts = [stacked(member, [one[key] for one in observations], dtype) for key, member in members(space)]
        return assemble(space, parts)
    return np.array(observations, dtype or space.dtype).reshape(len(observations), *space.shape)


def spelled(observation):
    """A text that differs between observations whose layout, types or values differ."""
    if isinstance(observation, dict):
        return "{" + ", ".join(f"{key}: {spelled(observation[key])}" for key in sorted(observation)) + "}"
    if isinstance(observation, tuple):
        return "(" + ", ".join(map(spelled, observation)) + ")"
    if isinstance(observation, np.ndarray):
        return f"{observation.dtype}{observation.shape}{observation.tolist()}"
    return repr(observation)


@st.composite
def simple_spaces(draw):
    kind = draw(st.sampled_from([spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary]))
    if kind is spaces.MultiBinary:
        return kind(draw(st.sampled_from([1, 2, *SHAPES])))
    dtype = draw(st.sampled_from(DTYPES))
    starts = st.integers(-3 if np.issubdtype(dtype, np.signedinteger) else 0, 3)
    if kind is spaces.Discrete:
        return kind(draw(st.integers(1, 4)), start=draw(starts), dtype=dtype)
    shape = draw(st.sampled_from([*SHAPES, ()]))
    sizes, first = (
        np.reshape([draw(numbers) for _ in np.ndindex(shape)], shape) for numbers in (st.integers(1, 3), starts)
    )
    return kind(sizes, start=first, dtype=dtype)


@st.composite
def containers(draw, parts):
    chosen = draw(st.lists(parts, min_size=1, max_size=3))
    if draw(st.booleans()):
        return spaces.Tuple(chosen)
    # Given as pairs, the keys keep this order, which need not be the alphabet's.
    return spaces.Dict(list(zip(draw(st.permutations("abc")), chosen, strict=False)))


def finite_spaces(max_size=150):
    simple = simple_spaces()
    nested = containers(st.one_of(containers(simple), simple))
    return st.one_of(simple, containers(simple), nested).filter(
        lambda space: np.prod(table_shape(space), dtype=float) <= max_size
    )
