"""`evaluate_logged` against hand-worked cases and exact values."""

import numpy as np
import pandas as pd
import pytest

from sb3_ac_family import FiniteMDP, MCPrediction, OffPolicyMCPrediction, evaluate_logged
from sb3_ac_family.logs import reading
from tests.logs.coverage import Task, measure
from tests.logs.tasks import bandit_log, continuing, play, policies, uniform
from tests.mdp.random_mdps import random_mdp, random_policy

UNBIASED = ["ordinary", "per_decision", "doubly_robust"]


def widths(result):
    return result["high"] - result["low"]


def holds(result, exact):
    return ((result["low"] <= exact) & (exact <= result["high"])).all()


def test_two_episodes_by_hand():
    """The ratios are 1.6 and 1 in the first episode, and 0.8 in the second."""
    log = pd.DataFrame(
        {"episode": [0, 0, 1], "observation": [0, 1, 0], "action": [0, 1, 1], "reward": [1, 4, 2]}
        | {"probability": [0.5, 0.5, 0.25]}
    )
    result = evaluate_logged(log, [[0.8, 0.2], [0.5, 0.5]], gamma=0.5, q_values=[[1, 1], [0, 2]])
    assert list(result.columns) == ["value", "low", "high", "effective_sample_size"]
    first, second = 1 + 1.6 * (1 + 0.5 * (1 + (4 - 2)) - 1), 1 + 0.8 * (2 - 1)
    expected = {"ordinary": 3.2, "weighted": 6.4 / 2.4, "per_decision": 3.2, "doubly_robust": (first + second) / 2}
    assert result["value"].to_dict() == pytest.approx(expected)
    assert result["effective_sample_size"].tolist() == pytest.approx([2.4**2 / (1.6**2 + 0.8**2)] * 4)
    assert np.isinf(widths(result)).all()


def test_per_decision_keeps_the_rewards_before_the_target_parts_ways():
    log = pd.DataFrame({"episode": 0, "observation": 0, "action": [0, 1], "reward": [1, 4], "probability": 0.5})
    assert evaluate_logged(log, [0])["value"].tolist()[:3] == [0, 0, 2]


def test_the_unbiased_estimators_are_unbiased_on_tiny_logs():
    """With three episodes a log, a Q that had seen the episodes that it corrects would be far off."""
    mdp = random_mdp(0)
    target = 0.15 + 0.7 * mdp.solve().policy
    logs = play(mdp, uniform(mdp), 1500, 0, horizon=2)
    values = pd.DataFrame(
        evaluate_logged(log, target, 0.9, bootstrap_truncated=False)["value"]
        for _, log in logs.groupby(logs["episode"] // 3)
    )
    scores = (values.mean() - mdp.evaluate(target, gamma=0.9, horizon=2).expected_return) / values.sem()
    assert (scores[UNBIASED].abs() < 3).all()


def test_q_is_fitted_on_the_other_episodes():
    """Each episode's Q is the other's reward: 5 + 1.6 (1 − 5) and 1 + 0.4 (5 − 1). Its own would give 1 and 5."""
    result = evaluate_logged(bandit_log([0, 1], [1, 5], 0.5), [[0.8, 0.2]])
    assert result.loc["doubly_robust", "value"] == pytest.approx((-1.4 + 2.6) / 2)


@pytest.mark.parametrize("is_given", [True, False])
def test_doubly_robust_has_no_variance_with_an_exact_q_in_a_deterministic_task(is_given):
    mdp = continuing(1, deterministic=True)
    behavior, target = policies(1, mdp, 0.2)
    exact = mdp.evaluate(target, gamma=0.8)
    result = evaluate_logged(play(mdp, behavior, 500, 1, 6), target, 0.8, q_values=exact.q_values if is_given else None)
    assert result.loc["doubly_robust", "value"] == pytest.approx(exact.expected_return)
    assert 0 < widths(result)["doubly_robust"] < widths(result)[:3].min() / 2


def test_the_fitted_q_counts_the_steps_that_are_left():
    """Only a Q that does is exact under a time limit, and leaves no variance."""
    mdp = continuing(2, deterministic=True)
    behavior, target = policies(2, mdp, 0.1)
    result = evaluate_logged(play(mdp, behavior, 500, 2, 20), target, bootstrap_truncated=False)
    exact = mdp.evaluate(target, horizon=20).expected_return
    assert result.loc["doubly_robust", "value"] == pytest.approx(exact)


@pytest.mark.parametrize(
    ("task", "least_finite"),
    [
        (Task(5, 0.3, 300), 0.9),
        (Task(20, 0.1, 300), 0.9),
        (Task(100, 0.05, 150), 0.9),
        (Task(5, 0.6, 300), 0.1),
        (Task(20, 1.0, 300), 0),
        (Task(100, 0.3, 100), 0),
        (Task(3, 0.2, 300, gamma=0.9, completed=True), 0.9),
    ],
    ids=str,
)
def test_intervals_cover_and_are_of_use(task, least_finite):
    covered, finite, _, width = measure(task, range(30))
    assert (covered >= 0.9).all()
    assert (finite >= least_finite).all()
    assert least_finite < 0.9 or max(width) < 2.5


def test_on_its_own_log_a_policy_gets_students_interval():
    rewards = np.random.default_rng(0).normal(3, 2, 10_000)
    result = evaluate_logged(bandit_log(np.arange(10_000) % 2, rewards, 0.5), [[0.5, 0.5]])
    assert widths(result).tolist() == pytest.approx([2 * 1.96 * rewards.std() / 100] * 4, rel=0.01)
    assert result["effective_sample_size"].tolist() == pytest.approx([10_000] * 4)


@pytest.mark.parametrize(
    ("chances", "target", "has_vectors", "why"),
    [
        ([0.5, 0.5, 0], [0.5, 0.495, 0.005], False, "never shows"),
        ([0.5, 0.5, 0], [0.4, 0.4, 0.2], True, "never shows"),
        ([1, 0, 0], [0.995, 0.005, 0], True, "never shows"),
        ([0.5, 0.499999, 1e-6], [0.5, 0.49, 0.01], False, "never shows"),
        ([0.5, 0.5, 0], [0, 0, 1], True, "never shows"),
        ([0.5, 0.497, 0.003], [0.1, 0.1, 0.8], False, "dominate"),
    ],
)
def test_what_the_log_hardly_shows_leaves_no_finite_interval(chances, target, has_vectors, why):
    rng = np.random.default_rng(0)
    actions = rng.choice(3, 2000, p=chances)
    log = bandit_log(actions, rng.normal(size=2000), np.array(chances)[actions], rng.random(2000) * has_vectors)
    result = evaluate_logged(log, lambda _: target)
    assert np.isinf(widths(result)).all()
    assert np.isfinite(result["value"]).all()
    assert why in result.attrs["why_infinite"]["weighted"]


@pytest.mark.parametrize(
    ("chance", "target", "why"), [(0.625, [0.5, 0.5], "average 0.8"), (0.5, [1, 0], "none of the episodes")]
)
def test_weights_that_cannot_be_right_leave_no_finite_interval(chance, target, why):
    log = bandit_log(np.arange(4000) % 2, np.arange(4000) % 7, chance)
    log = log.assign(episode=log["episode"] // 2) if 0 in target else log
    assert why in evaluate_logged(log, [target]).attrs["why_infinite"]["weighted"]


def test_actions_that_are_missing_from_a_state_by_chance_do_no_harm():
    rng = np.random.default_rng(0)
    actions, contexts = rng.integers(10, size=5000), rng.integers(1000, size=5000)
    result = evaluate_logged(bandit_log(actions, rng.normal(actions), 0.1, contexts), np.full(1000, 7))
    assert holds(result, 7)
    assert widths(result)["weighted"] < 0.3


def test_a_reward_that_never_came_is_not_taken_for_impossible():
    assert np.isinf(widths(evaluate_logged(bandit_log(np.arange(200) % 2, 0, 0.5), [0]))).all()
    only_elsewhere = evaluate_logged(bandit_log(np.arange(200) % 2, np.arange(200) == 1, 0.5), [0])
    assert holds(only_elsewhere, 0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chance", [1e-3, 1.0])
def test_long_episodes_stay_in_range(chance):
    log = pd.DataFrame({"episode": np.arange(40_000) // 2000, "observation": 0, "action": 0, "probability": chance})
    result = evaluate_logged(log.assign(reward=log["episode"]), [[0.5, 0.5]])
    assert result.loc["weighted", "value"] == pytest.approx(9.5 * 2000)
    assert np.isinf(widths(result)).all()


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_units_of_reward_do_not_matter(scale):
    mdp = random_mdp(3)
    log, target = play(mdp, uniform(mdp), 500, 3), random_policy(3, mdp)
    plain, scaled = evaluate_logged(log, target), evaluate_logged(log.assign(reward=log["reward"] * scale), target)
    np.testing.assert_allclose(scaled.iloc[:3, :3] / scale, plain.iloc[:3, :3])
    assert holds(scaled / scale, mdp.evaluate(target).expected_return)


def test_the_size_of_the_blocks_does_not_matter(monkeypatch):
    mdp = random_mdp(4)
    log, target = play(mdp, uniform(mdp), 300, 4, horizon=3), random_policy(4, mdp)
    at_once = evaluate_logged(log, target, 0.9)
    monkeypatch.setattr(reading, "BLOCK_STEPS", 100)
    pd.testing.assert_frame_equal(evaluate_logged(log, target, 0.9), at_once)


@pytest.mark.parametrize("completed", [True, False])
def test_truncated_episodes_count_as_in_learn(completed):
    mdp = random_mdp(5)
    log, target = play(mdp, uniform(mdp), 5000, 5, horizon=2), random_policy(5, mdp)
    result = evaluate_logged(log, target, bootstrap_truncated=completed)
    assert holds(result, mdp.evaluate(target, horizon=None if completed else 2).expected_return)
    assert not holds(result, mdp.evaluate(target, horizon=2 if completed else None).expected_return)


def test_a_return_without_end_has_no_value_and_no_finite_interval():
    mdp = continuing(6)
    with pytest.warns(UserWarning, match="An estimate is NaN.*bootstrap_truncated=False"):
        result = evaluate_logged(play(mdp, uniform(mdp), 100, 6, 5), uniform(mdp))
    assert result["value"].isna().all()
    assert np.isinf(widths(result)).all()
    assert "bootstrap_truncated=False" in result.attrs["why_infinite"]["ordinary"]


def test_a_wrong_q_is_not_trusted_at_the_cuts():
    mdp = continuing(7)
    result = evaluate_logged(play(mdp, uniform(mdp), 500, 7, 3), uniform(mdp), 0.9, q_values=np.full((5, 3), 50))
    assert holds(result, mdp.evaluate(gamma=0.9).expected_return)


def test_where_each_episode_has_one_first_state_the_tables_agree():
    mdp = FiniteMDP.from_env("Blackjack-v1").starting_at(start := (13, 2, 1))
    log, target = play(mdp, uniform(mdp), 3000, 8), np.indices((32, 11, 2))[0] < 20
    log["observation"] = list(mdp.index.each(mdp.cells[log["observation"]]))
    result = evaluate_logged(log, target)
    for name, options in {
        "weighted": {},
        "ordinary": {"weighted": False},
        "per_decision": {"per_decision": True},
    }.items():
        model = OffPolicyMCPrediction("TabularPolicy", mdp, target_policy=target, **options).learn_from(log)
        assert model.state_values[start] == pytest.approx(result.loc[name, "value"])
    as_model = MCPrediction("TabularPolicy", mdp, target_policy=target)
    pd.testing.assert_frame_equal(evaluate_logged(log, as_model), result)
