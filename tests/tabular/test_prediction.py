"""Estimates against exact values, and the policies that prediction takes."""

import threading
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_ac_family import MCPrediction, OffPolicyMCPrediction
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.mdp import FiniteMDP
from tests.mdp.random_mdps import random_mdp, random_policy, seeds
from tests.tabular.tasks import PREDICTION, Script, build

ESTIMATORS = pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (MCPrediction, {}),
        (OffPolicyMCPrediction, {}),
        (OffPolicyMCPrediction, {"weighted": False}),
        (OffPolicyMCPrediction, {"per_decision": True}),
    ],
    ids=["on-policy", "weighted", "ordinary", "per-decision"],
)


def errors_in_standard_errors(model, exact):
    """Of V and Q in the states that are not terminal."""
    v = (model.state_values - exact.state_values) / model.state_standard_errors
    return np.append(v[:-1], ((model.q_values - exact.q_values) / model.q_standard_errors)[:-1])


@ESTIMATORS
@pytest.mark.parametrize("first_visit", [True, False])
@settings(max_examples=3)
@given(seed=seeds, gamma=st.sampled_from([0.7, 1.0]), time_limit=st.sampled_from([None, 4]))
def test_estimates_agree_with_exact_values(algorithm, options, first_visit, seed, gamma, time_limit):
    mdp = random_mdp(seed, time_limit=time_limit)
    policy = random_policy(seed, mdp)
    options = options | {"target_policy": policy, "gamma": gamma, "first_visit": first_visit, "seed": seed}
    model = build(algorithm, FiniteMDPVecEnv(mdp, 512), every=8, **options).learn(40_000)
    assert np.abs(errors_in_standard_errors(model, mdp.evaluate(policy, gamma=gamma))).max() < 4.5
    assert model.state_standard_errors[:-1].max() < 0.15


@pytest.mark.parametrize("algorithm", PREDICTION)
def test_episodes_under_way_at_the_budget_do_not_bias_the_values(algorithm):
    mdp = random_mdp(0)
    model = build(algorithm, FiniteMDPVecEnv(mdp, 4096))
    for _ in range(3):
        model.learn(20_000, reset_num_timesteps=False)
        assert np.abs(errors_in_standard_errors(model, mdp.evaluate())).max() < 4
        assert np.isfinite(model.q_standard_errors[:-1]).all()


def test_gymnasiums_own_blackjack_agrees_with_the_exact_model():
    def hit_below_18(hand):
        return int(hand[0] < 18)

    model = build(MCPrediction, "Blackjack-v1", target_policy=hit_below_18).learn(15_000)
    exact = FiniteMDP.from_env("Blackjack-v1").evaluate(hit_below_18)
    often = (model.state_visit_counts >= 50) & np.isfinite(model.state_standard_errors)
    errors = (model.state_values - exact.state_values)[often] / model.state_standard_errors[often]
    assert (model.state_values.shape, model.q_values.shape) == ((32, 11, 2), (32, 11, 2, 2))
    assert often.sum() > 50
    assert np.sqrt(np.mean(errors**2)) < 1.3


def test_example_5_5_is_exact_when_weighted():
    model = build(OffPolicyMCPrediction, "InfiniteVariance-v0", target_policy=[0]).learn(500)
    assert model.state_values[0] == 1
    assert 1 <= model.state_effective_sample_sizes[0] < model.state_visit_counts[0]


@pytest.mark.parametrize("algorithm", PREDICTION)
def test_an_unvisited_state_differs_from_a_value_of_zero(algorithm):
    model = build(algorithm, Script([0, 1], [0])).learn(5)
    assert model.state_values.tolist() == [0, 0]
    assert model.state_visit_counts.tolist() == [5, 0]


@pytest.mark.parametrize("algorithm", PREDICTION)
def test_values_that_rest_on_bootstrapping_are_exact_and_flagged(algorithm):
    task = replace(FiniteMDP.from_env("KakadeTwoState-v0"), time_limit=2)
    with warnings.catch_warnings(action="error"):
        model = build(algorithm, task, gamma=0.9, target_policy=[0, 0]).learn(500)
    # Two steps leave γ². Only a behaviour policy also enters a state after one step, which leaves γ.
    most = 0.81 if algorithm is MCPrediction else 0.9
    assert all(0.81 - 1e-9 < share < most + 1e-9 for share in model.bootstrapped_shares)
    assert model.state_values == pytest.approx([10, 20])


@pytest.mark.parametrize("algorithm", PREDICTION)
@pytest.mark.parametrize(
    "policy", [[1, 0], [[0, 1], [1, 0]], lambda state: 1 - state, lambda state: [state, 1 - state], {0: 1, 1: 0}.get]
)
def test_every_form_of_a_policy(algorithm, policy):
    model = build(algorithm, Script([0, 1], [0], 2), target_policy=policy)
    assert model.predict(np.arange(2))[0].tolist() == [1, 0]


@pytest.mark.parametrize("name", ["target_policy", "behavior_policy"])
@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([[0.5, 0.6], [1, 0]], "sum to 1"),
        ([[-1, 2], [1, 0]], "non-negative"),
        ([[np.nan, 1], [1, 0]], "nan"),
        ([0, 0, 0], r"shape \(3,\)"),
        ([0, 2], "action 2"),
        ([0, 0.5], "action 0.5"),
        ("uniform", "numbers"),
        (lambda state: [1, 0, 0], "one action or 2 probabilities"),
        (lambda state, rng=np.random.default_rng(0): rng.integers(2), "not a sampled action"),  # noqa: B008
    ],
)
def test_a_bad_policy_is_named(name, policy, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        build(OffPolicyMCPrediction, Script([0, 1], [0], 2), **{name: policy})


def test_a_chart_may_leave_out_only_the_states_that_never_occur():
    chart = {0: 1}.__getitem__
    assert build(MCPrediction, Script([0, 1], [3], 2), target_policy=chart).learn(1).q_values[0, 1] == 3
    with pytest.raises(ValueError, match=r"target_policy.*observation 1"):
        build(MCPrediction, Script([0, 1, 1], [0, 0], 2), target_policy=chart).learn(2)


def test_given_policies_are_saved_as_tables_and_checked_at_load(tmp_path):
    lock, env = threading.Lock(), Script([0, 1], [1], 2)
    options = {"target_policy": lambda state: int(not lock.locked()), "behavior_policy": [[0.2, 0.8]] * 2}
    model = build(OffPolicyMCPrediction, env, weighted=False, **options).learn(20)
    model.save(tmp_path / "model")
    loaded = OffPolicyMCPrediction.load(tmp_path / "model", env)
    for name in (*options, "cumulative_weights", "q_standard_errors", "state_effective_sample_sizes"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name))
    for change, message in [
        ({"behavior_policy": [0, 0]}, "behavior_policy never takes the action 1 for the observation 0"),
        ({"target_policy": [0, 0]}, "target_policy differs"),
        ({"weighted": True, "per_decision": True}, "no meaning together"),
        ({"weighted": True}, "weighted"),
    ]:
        with pytest.raises(ValueError, match=message):
            OffPolicyMCPrediction.load(tmp_path / "model", **change)
