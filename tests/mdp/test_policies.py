"""`policy_table` against tables filled in one observation and one action at a time."""

from itertools import count

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.mdp.policies import policy_table
from tests.mdp.finite_spaces import every_observation, finite_spaces, spelled, table_shape
from tests.mdp.random_mdps import seeds

small_spaces = finite_spaces(max_size=40)
action_spaces = st.builds(spaces.Discrete, st.sampled_from([3, 2, 1, 4]), start=st.integers(-3, 3))


def listed(actions):
    return list(range(int(actions.start), int(actions.start + actions.n)))


def random_chances(seed, space, actions):
    """A row of probabilities for each observation."""
    return np.random.default_rng(seed).dirichlet(np.ones(actions.n), len(every_observation(space)))


def as_table(space, answers):
    """A table with an axis for each number of an observation, filled entry by entry."""
    table = np.zeros(table_shape(space) + np.shape(answers[0]), np.asarray(answers).dtype)
    for position, answer in zip(np.ndindex(table_shape(space)), answers, strict=True):
        table[position] = answer
    return table


def as_function(space, answers):
    """A function that knows an observation only in the form that an env gives it. It has no answer for a None."""
    pairs = zip(every_observation(space), answers, strict=True)
    chart = {spelled(observation): answer for observation, answer in pairs if answer is not None}
    return lambda observation: chart[spelled(observation)]


def every_form(space, answers):
    table = as_table(space, answers)
    return [table, table.tolist(), np.asfortranarray(table), as_function(space, answers)]


@given(small_spaces, action_spaces)
def test_no_policy_is_the_uniform_one(space, actions):
    expected = [[1 / len(listed(actions)) for _ in listed(actions)] for _ in every_observation(space)]
    assert policy_table(None, ObservationIndex(space), actions).tolist() == expected


@given(small_spaces, action_spaces, seeds)
def test_probabilities_land_in_the_row_of_their_observation(space, actions, seed):
    chances = random_chances(seed, space, actions)
    for policy in every_form(space, chances):
        assert policy_table(policy, ObservationIndex(space), actions) == pytest.approx(chances, abs=1e-12)


@given(small_spaces, action_spaces, seeds)
def test_actions_land_in_their_row_and_column(space, actions, seed):
    chosen = np.random.default_rng(seed).choice(listed(actions), len(every_observation(space))).tolist()
    expected = [[float(action == choice) for action in listed(actions)] for choice in chosen]
    in_arrays = as_function(space, [np.array([choice]) for choice in chosen])
    for policy in [*every_form(space, chosen), in_arrays]:
        assert policy_table(policy, ObservationIndex(space), actions).tolist() == expected


@given(small_spaces, action_spaces, seeds)
def test_a_function_may_mix_actions_probabilities_and_no_answer(space, actions, seed):
    rng, answers, expected = np.random.default_rng(seed), [], []
    for row in random_chances(seed, space, actions):
        choice = rng.choice(listed(actions))
        forms = [(row, row), (choice, [action == choice for action in listed(actions)]), (None, 0 * row)]
        answer, meaning = forms[rng.integers(3)]
        answers.append(answer)
        expected.append(meaning)
    table = policy_table(as_function(space, answers), ObservationIndex(space), actions)
    assert table == pytest.approx(np.array(expected, dtype=float), abs=1e-12)


@given(small_spaces, action_spaces, seeds)
def test_rounding_is_taken_out_of_the_sums_and_the_given_table_is_left_alone(space, actions, seed):
    chances = random_chances(seed, space, actions)
    rounded = chances * (1 + 2e-6)
    for policy in every_form(space, rounded):
        assert policy_table(policy, ObservationIndex(space), actions) == pytest.approx(chances, abs=1e-12)
        assert callable(policy) or np.array_equal(policy, as_table(space, chances * (1 + 2e-6)))


@given(small_spaces, st.integers(-3, 3), seeds)
def test_one_bad_row_is_refused_and_its_observation_named(space, start, seed):
    actions, observations = spaces.Discrete(2, start=start), every_observation(space)
    cell = seed % len(observations)
    for row in ([0.5, 0.499], [0.5, 0.501], [1.5, -0.5], [np.nan, 1], [0, 0]):
        chances = random_chances(seed, space, actions)
        chances[cell] = row
        for policy in (as_table(space, chances), as_function(space, chances)):
            with pytest.raises(ValueError, match=r"(?s)^target .*sum to 1") as refusal:
                policy_table(policy, ObservationIndex(space), actions, "target")
            assert f"observation {observations[cell]!r}." in str(refusal.value)


@given(small_spaces, action_spaces, seeds)
def test_one_action_outside_the_space_is_refused(space, actions, seed):
    legal = listed(actions)
    for wrong in (legal[0] - 1, legal[-1] + 1, legal[0] + 0.5, np.nan):
        chosen = [legal[0] for _ in every_observation(space)]
        chosen[seed % len(chosen)] = wrong
        for policy in (as_table(space, chosen), as_function(space, chosen)):
            with pytest.raises(ValueError, match=f"takes the action {wrong:g},"):
                policy_table(policy, ObservationIndex(space), actions)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (np.zeros((3, 2)), "has shape"),
        (np.zeros(6), "has shape"),
        (np.full((6, 4), 0.25), "has shape"),
        (np.full((4, 2, 3), 0.25), "has shape"),
        ("left", "as numbers"),
        (lambda observation: "left", "as numbers"),
        (lambda observation: [0.5, 0.5], "one action or 4 probabilities"),
    ],
)
def test_other_layouts_are_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        policy_table(policy, ObservationIndex(spaces.MultiDiscrete([2, 3])), spaces.Discrete(4))


@pytest.mark.parametrize("n_observations", [1, 1000])
@pytest.mark.parametrize("reuses_its_array", [False, True])
def test_a_function_that_samples_its_action_is_refused(n_observations, reuses_its_array):
    calls, action = count(), np.zeros(1)

    def alternate(observation):
        action[0] = next(calls) % 2
        return action if reuses_its_array else action.copy()

    with pytest.raises(ValueError, match="different answers"):
        policy_table(alternate, ObservationIndex(spaces.Discrete(n_observations)), spaces.Discrete(2))
