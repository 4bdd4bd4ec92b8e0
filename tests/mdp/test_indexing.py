"""`ObservationIndex` against a brute-force list of each space's observations."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sb3_ac_family.mdp.indexing import ObservationIndex
from tests.mdp.finite_spaces import (
    every_observation,
    finite_spaces,
    observation_of,
    ranges,
    spelled,
    stacked,
    table_shape,
)

PAIR = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])
NAMED = spaces.Dict([("b", spaces.Discrete(2)), ("a", spaces.Discrete(3, start=-1))])
MATRIX = spaces.MultiDiscrete([[2, 3, 1], [2, 1, 2]], start=[[0, -2, 5], [1, 0, 0]])
NESTED = spaces.Tuple([NAMED, spaces.Tuple([spaces.MultiBinary([1, 2]), spaces.Discrete(2, start=4)])])
PLAIN = spaces.Discrete(4)


def for_all_spaces(test):
    """Run on random spaces, and on one of each kind whatever is drawn."""
    for space in (PLAIN, spaces.Discrete(3, start=2, dtype=np.uint64), MATRIX, PAIR, NAMED, NESTED):
        test = example(space)(test)
    return settings(max_examples=50)(given(finite_spaces())(test))


def shuffled_cells(space):
    """Every cell, most of them twice, in no order."""
    size = len(every_observation(space))
    return np.random.default_rng(0).permutation(2 * size - 1) % size


@for_all_spaces
def test_single_observations_are_numbered_in_order(space):
    index, observations = ObservationIndex(space), every_observation(space)
    assert (index.shape, index.size) == (table_shape(space), len(observations))
    for cell, observation in enumerate(observations):
        assert space.contains(observation)
        assert index.cells(observation).tolist() == [cell]
        assert not index.is_batch(observation)


@for_all_spaces
def test_a_batch_gives_the_cell_of_each_row(space):
    index, observations, cells = ObservationIndex(space), every_observation(space), shuffled_cells(space)
    for chosen in (cells, cells[:1], cells[:0]):
        for dtype in (None, np.int64, np.float32):
            batch = stacked(space, [observations[cell] for cell in chosen], dtype)
            assert index.cells(batch).tolist() == chosen.tolist()
            assert index.is_batch(batch)


@for_all_spaces
def test_cells_give_back_their_observations(space):
    index, observations, cells = ObservationIndex(space), every_observation(space), shuffled_cells(space)
    for chosen in (cells, cells[:1], cells[:0]):
        expected = [observations[cell] for cell in chosen]
        assert list(map(spelled, index.each(chosen))) == list(map(spelled, expected))
        assert spelled(index.batch(chosen)) == spelled(stacked(space, expected))


@for_all_spaces
def test_any_number_outside_its_range_is_refused(space):
    index, lowest = ObservationIndex(space), [values[0] for values in ranges(space)]
    for position, values in enumerate(ranges(space)):
        for wrong in (values[0] - 1, values[-1] + 1, values[0] + 0.5, np.nan, np.inf):
            numbers, dtype = [*lowest[:position], wrong, *lowest[position + 1 :]], type(wrong)
            good, bad = (observation_of(space, one, dtype) for one in (lowest, numbers))
            for observations in (bad, stacked(space, [good, bad], dtype)):
                with pytest.raises(ValueError, match="is not in the space"):
                    index.cells(observations)


@given(st.lists(st.integers(1, 4), max_size=3), st.lists(st.integers(1, 3), min_size=1, max_size=2))
@example([3, 2], [2, 3])
@example([4], [2])
@example([2, 2], [4])
def test_an_array_is_read_only_if_its_last_axes_have_the_shape_of_the_space(given_shape, shape):
    index, zeros = ObservationIndex(spaces.MultiBinary(shape)), np.zeros(given_shape, dtype=int)
    if given_shape[-len(shape) :] == shape:
        assert index.cells(zeros).tolist() == [0 for _ in np.ndindex(*given_shape[: -len(shape)])]
    else:
        with pytest.raises(ValueError, match="is not in the space"):
            index.cells(zeros)


def test_several_batch_axes_are_read_in_order():
    assert ObservationIndex(PLAIN).cells(np.array([[3, 1], [0, 2]])).tolist() == [3, 1, 0, 2]
    assert ObservationIndex(PAIR).cells(([[0, 1], [1, 0]], [[2, 2], [0, 1]])).tolist() == [2, 5, 3, 1]


def test_lists_booleans_and_any_order_of_keys_are_read():
    assert ObservationIndex(PAIR).cells([True, 2]).tolist() == [5]
    assert ObservationIndex(spaces.MultiBinary(3)).cells([True, True, False]).tolist() == [6]
    assert ObservationIndex(NAMED).cells({"a": -1, "b": 1}).tolist() == [3]


@pytest.mark.parametrize("method", ["cells", "is_batch"])
@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (PAIR, 1),
        (PAIR, (1,)),
        (PAIR, (1, 1, 1)),
        (NAMED, (1, 1)),
        (NAMED, {"a": 1, "c": 1}),
        (NAMED, {"a": 1, "b": 1, "c": 1}),
        (NESTED, ({"a": 0, "b": 0}, ([[0, 0]], 4, 4))),
    ],
)
def test_missing_and_extra_parts_are_refused(method, space, observation):
    with pytest.raises(ValueError, match="is not in the space"):
        getattr(ObservationIndex(space), method)(observation)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (PAIR, (1, [0, 1, 2])),
        (PAIR, ([0, 1], [2])),
        (PLAIN, None),
        (PLAIN, "1"),
        (PLAIN, 2**70),
        (PLAIN, 1e30),
        (spaces.Discrete(2, start=-1), np.uint64(2**64 - 1)),
    ],
)
def test_uneven_batches_and_values_that_are_no_small_integers_are_refused(space, observation):
    with pytest.raises(ValueError, match="is not in the space"):
        ObservationIndex(space).cells(observation)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1), spaces.Tuple([]), spaces.Dict(a=spaces.Tuple([PLAIN, spaces.Box(0, 1)]))]
)
def test_spaces_that_cannot_index_a_table_are_refused(space):
    with pytest.raises(ValueError, match="cannot be indexed"):
        ObservationIndex(space)
