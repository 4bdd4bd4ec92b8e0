"""A log that lacks something gives an interval that covers, an infinite one, or a refusal."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_ac_family import MCControl, MCPrediction, OffPolicyMCControl, OffPolicyMCPrediction, RecordLog, evaluate_logged
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.logs import order
from tests.logs.tasks import bandit_log, play, uniform
from tests.logs.test_estimators import holds, widths
from tests.mdp.random_mdps import random_mdp
from tests.tabular.coverage import one_a_step

N, EVEN = 400, [0.5, 0.5]


def five_steps():
    """The observation is the time, and each step pays 1 on average."""
    rng, times = np.random.default_rng(0), np.tile(np.arange(5), N)
    log = bandit_log(rng.integers(2, size=5 * N), rng.normal(1, 0.3, 5 * N), 0.5, times)
    return log.assign(episode=log["episode"] // 5, terminated=times == 4, truncated=False, next_observation=times + 1)


LOG = five_steps()


def judged(log, **options):
    return evaluate_logged(log, lambda _: EVEN, **options)


def learned(log, algorithm=OffPolicyMCPrediction, n_actions=2, **options):
    given = {"observation_space": spaces.Discrete(6), "action_space": spaces.Discrete(n_actions)}
    return algorithm("TabularPolicy", None, **given, **options).learn_from(log)


def stopping_early(n_episodes):
    return LOG[(LOG["episode"] >= n_episodes) | (LOG["observation"] < 3)]


@pytest.mark.parametrize("completed", [True, False])
@pytest.mark.parametrize("dropped", [[], ["truncated"], ["next_observation"]], ids=str)
def test_many_episodes_without_an_end_give_no_value(dropped, completed):
    log, why = stopping_early(120).drop(columns=dropped), "120 of 400 episodes stop before .* row 2, .* as truncated"
    with pytest.warns(UserWarning, match=why):
        result = judged(log, bootstrap_truncated=completed)
    assert result["value"].isna().all()
    assert np.isinf(widths(result)).all()
    for algorithm in (MCPrediction, OffPolicyMCPrediction, OffPolicyMCControl):
        with pytest.raises(ValueError, match=why):
            learned(log, algorithm, bootstrap_truncated=completed)


def test_a_few_episodes_without_an_end_widen_the_interval_and_teach_nothing():
    result, whole = judged(log := stopping_early(8)), judged(LOG)
    assert ((result["low"] < whole["low"]) & (whole["high"] < result["high"]) & (widths(result) < 0.6)).all()
    np.testing.assert_allclose(learned(log).state_values, learned(LOG[LOG["episode"] >= 8]).state_values)


def test_episodes_without_an_end_add_up_over_many_logs():
    model = learned(log := stopping_early(1).iloc[:18])
    for _ in range(30):
        model.learn_from(log)
    assert model.state_standard_errors[0] == np.inf


def test_the_longest_episodes_need_no_flag_where_the_return_within_a_limit_is_asked_for():
    log = LOG.assign(terminated=False)
    pd.testing.assert_frame_equal(judged(log, bootstrap_truncated=False), judged(LOG))
    with pytest.warns(UserWarning, match="400 of 400 episodes stop"):
        judged(log)


def test_the_episodes_under_way_in_a_recorded_log_are_no_time_limit():
    """Each step pays 1 and ends the episode with chance 0.1. Many envs have had too few steps to show that."""
    model = MCControl("TabularPolicy", FiniteMDPVecEnv(one_a_step(None), 200), n_steps=80, seed=0)
    model.learn(200 * 80, recorder := RecordLog())
    assert holds(evaluate_logged(recorder.log, [0, 0]), 10)
    assert holds(evaluate_logged(recorder.finished, [0, 0], bootstrap_truncated=False), 10)
    with pytest.warns(UserWarning, match="RecordLog.finished"):
        assert evaluate_logged(recorder.log, [0, 0], bootstrap_truncated=False)["value"].isna().all()


def as_vectors(log, copy=lambda points: points):
    """A random walk in place of the time."""
    walks = np.random.default_rng(1).normal(size=(N, 6, 3)).cumsum(axis=1)
    seen, led_to = (walks[log["episode"], log[name]] for name in ("observation", "next_observation"))
    return log.assign(observation=list(seen), next_observation=list(copy(led_to)))


def noisy(size):
    return lambda points: points + np.random.default_rng(2).laplace(0, size, points.shape)


UNFLAGGED = LOG.drop(columns=["terminated", "truncated"])
DAMAGED = {
    "lost rows": UNFLAGGED.sample(frac=0.9, random_state=0).sort_index(),
    "two lost rows": UNFLAGGED.drop(index=[2, 1002]),
    "the same row lost in each": UNFLAGGED[UNFLAGGED["observation"] != 2],
    "newest first": UNFLAGGED[::-1],
    "newest first in two steps": UNFLAGGED[UNFLAGGED["observation"] < 2][::-1],
    "shuffled": UNFLAGGED.sample(frac=1, random_state=0),
    "rows twice": UNFLAGGED.loc[np.sort(np.r_[: 5 * N, : 5 * N : 20])],
    "ids twice": UNFLAGGED.assign(episode=UNFLAGGED["episode"] // 2),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_rows_that_do_not_follow_each_other_are_refused(damage):
    log = DAMAGED[damage]
    for read in (judged, learned, lambda log: judged(as_vectors(log, np.float32))):
        with pytest.raises(ValueError, match=r"Row \d+ .* led elsewhere.* oldest first, restore those that were lost"):
            read(log)


@pytest.mark.parametrize("copy", [noisy(0.05), lambda points: points.round(1)], ids=["noisy", "rounded"])
@pytest.mark.parametrize("damage", ["lost rows", "newest first"])
def test_an_inexact_copy_shows_it_too(damage, copy):
    with pytest.raises(ValueError, match="led elsewhere"):
        judged(as_vectors(DAMAGED[damage], copy))


def test_a_sample_of_a_large_log_shows_it(monkeypatch):
    monkeypatch.setattr(order, "COMPARED_STEPS", 300)
    with pytest.raises(ValueError, match="led elsewhere"):
        judged(DAMAGED["lost rows"].query("episode > 100"))


@pytest.mark.parametrize("copy", [*map(noisy, (0.01, 0.3, 30)), np.round, np.float16, np.zeros_like])
def test_an_inexact_copy_is_no_fault(copy):
    assert holds(judged(as_vectors(LOG, copy)), 5)


@pytest.mark.parametrize("filler", [0, 3, -1, np.nan, "", LOG["observation"], LOG["episode"] % 5])
def test_a_filler_is_no_fault(filler):
    log = LOG.assign(next_observation=LOG["next_observation"].astype(object).where(LOG["terminated"], filler))
    pd.testing.assert_frame_equal(judged(log), judged(LOG))


def test_lost_rows_show_among_few_states():
    mdp = random_mdp(0)
    log = play(mdp, uniform(mdp), 500, 0).sample(frac=0.95, random_state=0).sort_index()
    with pytest.raises(ValueError, match="led elsewhere"):
        evaluate_logged(log, uniform(mdp))


def test_rewards_that_q_explains_exactly_may_still_have_a_rare_other():
    """The action is its own reward. A loss of 1 in one episode of 200 need not have come."""
    log = bandit_log(actions := np.arange(200) % 2, actions, 0.5)
    result = evaluate_logged(log, [[0.2, 0.8]])
    assert holds(result, 0.8 - 1 / 200)
    assert widths(result)["doubly_robust"] < 0.05


def test_lengths_that_q_explains_exactly_may_still_have_a_rare_other():
    """Each step pays 1. The second action leads to one more step, and the first ends the episode."""
    first = bandit_log(np.arange(200) % 2, 1, 0.5)
    log = pd.concat([first, first[1::2].assign(observation=1, action=0, probability=1.0)])
    assert holds(evaluate_logged(log, [EVEN, [1, 0]]), 1.5 + 1 / 200)


def test_returns_that_differ_only_at_a_slight_weight_give_no_narrow_error():
    log = bandit_log(actions := np.arange(200) % 2, actions, 0.5)
    assert 0.005 < learned(log, target_policy=[[1e-6, 1 - 1e-6]] * 6).state_standard_errors[0] < 0.05


def test_an_entry_that_has_hardly_varied_may_hold_a_return_like_those_of_others():
    rng, states = np.random.default_rng(0), np.arange(100) % 5
    log = bandit_log(states * 0, rng.normal(0, np.where(states, 1, 1e-6)), 1.0, states)
    errors = learned(log, MCPrediction, n_actions=1).state_standard_errors
    assert 0.1 < errors[0] < np.median(errors[1:5])


def with_a_third_action(n, b, seed=0):
    """Real vectors, and actions by the chances `b(points)`."""
    rng = np.random.default_rng(seed)
    chances = b(points := rng.random((n, 4)))
    actions = (chances.cumsum(axis=1) > rng.random((n, 1))).argmax(axis=1)
    return bandit_log(actions, rng.normal(1, 0.1, n), chances[np.arange(n), actions], list(points))


@pytest.mark.parametrize(
    "behavior",
    [
        lambda x: np.tile([0.5, 0.5, 0], (len(x), 1)),
        lambda x: np.column_stack([0.3 + 0.4 * x[:, 1], 0.7 - 0.4 * x[:, 1], 0 * x[:, 1]]),
    ],
    ids=["constant", "varying"],
)
@pytest.mark.parametrize(
    "target",
    [lambda x: [0, 0, 1] if x[0] > 0.99 else [1, 0, 0], lambda _: [0.5, 0.49, 0.01]],
    ids=["there", "anywhere"],
)
def test_a_rare_action_that_was_never_logged_leaves_no_finite_interval(behavior, target):
    result = evaluate_logged(with_a_third_action(500, behavior), target)
    assert np.isinf(widths(result)).all()
    assert "never shows" in result.attrs["why_infinite"]["doubly_robust"]


@pytest.mark.parametrize("edge", [0.99, 1.0])
def test_an_action_that_is_logged_only_elsewhere(edge):
    log = with_a_third_action(6000, lambda x: np.where(x[:, 2:3] > edge, [0.5, 0.5, 0], [0.25, 0.25, 0.5]))
    result = evaluate_logged(log, lambda _: 2)
    assert (np.isinf(widths(result)) == (edge < 1)).all()


def test_actions_that_are_missing_from_the_whole_log_by_chance_do_no_harm():
    rng = np.random.default_rng(0)
    log = bandit_log(rng.integers(300, size=600), rng.normal(size=600), 1 / 300, rng.random(600))
    assert log["action"].nunique() < 280
    assert np.isfinite(widths(evaluate_logged(log, lambda _: np.full(300, 1 / 300)))).all()


def test_what_rounded_probabilities_leave_is_no_chance_of_another_action():
    log, target = bandit_log(np.arange(1500) % 3, np.arange(1500) % 7, 0.33), [[0.33, 0.33, 0.33, 0.01]] * 6
    assert np.isinf(widths(evaluate_logged(log, target))).all()
    assert learned(log, n_actions=4, target_policy=target).state_standard_errors[0] == np.inf


def test_a_behavior_that_stops_exploring_leaves_no_finite_error():
    """Weighted by these probabilities, the first action would count twice as much as the second."""
    actions, is_late = np.append(np.arange(500) % 2, np.zeros(500, int)), np.arange(1000) >= 500
    log = bandit_log(actions, actions + np.arange(1000) % 5 / 10, np.where(is_late, 1, 0.5))
    assert np.isinf(widths(judged(log))).all()
    model = learned(log)
    assert model.state_standard_errors[0] == np.inf
    assert np.isfinite(model.q_standard_errors[0]).all()
    assert np.isfinite(learned(log, target_policy=[0] * 6).state_standard_errors[0])


def test_another_policys_log_shows_without_its_probabilities():
    with pytest.raises(ValueError, match=r"Row 0 .* do not come as often .* OffPolicyMCPrediction"):
        learned(LOG.drop(columns="probability"), MCPrediction, target_policy=[[0.2, 0.8]] * 6)
    assert learned(LOG.drop(columns="probability"), MCPrediction).state_values[0] == pytest.approx(5, abs=0.1)
