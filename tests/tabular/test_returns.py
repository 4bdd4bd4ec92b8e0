"""What counts as a return, on episodes whose answers are known."""

import pickle
import warnings

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ac_family import MCControl, MCPrediction, OffPolicyMCControl, OffPolicyMCPrediction
from tests.probes import Recorder
from tests.tabular.tasks import CONTROL, PREDICTION, Script, build, with_actions

every_algorithm = pytest.mark.parametrize("algorithm", CONTROL + PREDICTION)


@every_algorithm
@pytest.mark.parametrize(("first_visit", "value", "count"), [(True, 3, 1), (False, 2, 3)])
def test_first_and_every_visit(algorithm, first_visit, value, count):
    model = build(algorithm, Script([0] * 4, [1] * 3), gamma=1, step_exponent=1, first_visit=first_visit).learn(3)
    assert (model.state_values[0], model.q_values[0, 0]) == pytest.approx((value, value))
    assert model.visit_counts[0, 0] == model.state_visit_counts[0] == count


def test_a_first_visit_is_per_state_for_v_and_per_action_for_q():
    env = Script([0] * 9, [1] * 8, n_actions=2)
    model = build(MCPrediction, env).learn(8)
    assert model.state_values[0] == 8
    assert model.q_values[0].tolist() == [8 - env.actions.index(action) for action in (0, 1)]


@every_algorithm
def test_an_episode_is_carried_across_rollouts_in_each_env(algorithm):
    envs = DummyVecEnv([lambda: Script(range(8), [1] * 7), lambda: Script([7, 7, 7], [5, 5])])
    model = build(algorithm, envs, every=3, gamma=0.5).learn(14)
    assert model.state_values == pytest.approx([2 - 2 * 0.5**left for left in range(7, 0, -1)] + [7.5])


@every_algorithm
@pytest.mark.parametrize(("terminated", "bootstrap", "target"), [(False, True, 10), (True, True, 1), (False, False, 1)])
def test_a_time_limit(algorithm, terminated, bootstrap, target):
    env = Script([0, 1], [1], terminated=terminated, truncated=True)
    model = build(algorithm, env, gamma=0.9, bootstrap_truncated=bootstrap)
    model.q_values[1] = model.state_values[1] = 10
    assert model.learn(1).q_values[0, 0] == pytest.approx(target)


@pytest.mark.parametrize(("algorithm", "target"), [(MCControl, 0.9 * 7.5), (OffPolicyMCControl, 0.9 * 10)])
def test_control_bootstraps_with_the_policy_that_it_evaluates(algorithm, target):
    env = Script([0, 1], [0], n_actions=2, terminated=False, truncated=True)
    model = build(algorithm, env, gamma=0.9, exploration_initial_eps=0.5, exploration_final_eps=0.5)
    model.q_values[1] = (10, 0)
    assert model.learn(1).q_values[0].max() == pytest.approx(target)


@every_algorithm
def test_a_long_episode_is_cut_at_max_episode_steps(algorithm):
    model = build(algorithm, Script(range(9), [1] * 8), gamma=1, max_episode_steps=2)
    model.q_values[2] = model.state_values[2] = 10
    model.learn(3)
    assert model.q_values[:2, 0].tolist() == [12, 11]


@every_algorithm
def test_no_return_crosses_a_reset_but_a_resumed_run_goes_on(algorithm):
    model = build(algorithm, Script(range(4), [1, 2, 4]), gamma=1).learn(100, Recorder(stop_at=5))
    model.learn(100, Recorder(stop_at=2)).learn(1, reset_num_timesteps=False)
    assert model.q_values[:3, 0] == pytest.approx([7, 6, 4], rel=1e-14)
    # At a stop, prediction completes the episode under way with the value of its last state, and so drops none.
    assert model.visit_counts[:3, 0].tolist() == ([3, 3, 2] if algorithm in PREDICTION else [2, 2, 2])


@pytest.mark.parametrize(("algorithm", "count"), [(MCControl, 0), (MCPrediction, 3)])
def test_only_prediction_updates_after_a_callback_stops_it(algorithm, count):
    assert build(algorithm, Script([0, 0], [1])).learn(100, Recorder(stop_at=3)).visit_counts.sum() == count


@every_algorithm
def test_values_are_in_raw_reward_units(algorithm):
    env = VecNormalize(make_vec_env(lambda: Script([0, 0], [50])), norm_obs=False)
    assert build(algorithm, env).learn(5).q_values[0, 0] == 50


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, 6),
        ({"step_exponent": 0.5}, 4 + 4 * 2**-0.5),
        ({"learning_rate": 0.5}, 5),
        ({"learning_rate": lambda remaining: remaining / 2}, 3.5),
        ({"learning_rate": 0}, 0),
    ],
)
def test_step_sizes(options, value):
    env = Script([0, 0], [4])
    model = build(MCPrediction, env, every=1, **options).learn(2, Recorder(lambda _: setattr(env, "rewards", [8])))
    assert model.state_values[0] == pytest.approx(value)


def test_an_episode_is_averaged_backward_as_in_the_book():
    model = build(MCPrediction, Script([0] * 4, [1] * 3), first_visit=False, learning_rate=0.5).learn(3)
    assert model.state_values[0] == 3 / 2 + 2 / 4 + 1 / 8


@pytest.mark.parametrize(
    ("options", "q", "v"),
    [({"weighted": False}, [2, 1], [4, 2]), ({}, [1, 1], [1, 1]), ({"per_decision": True}, [2, 1], [4, 2])],
)
def test_the_ratio_of_q_starts_one_step_later_than_that_of_v(options, q, v, monkeypatch):
    with_actions(monkeypatch, [0, 0])
    model = build(OffPolicyMCPrediction, Script([0, 1, 1], [0, 1], 2), target_policy=[0, 0], **options).learn(2)
    assert model.q_values[:, 0] == pytest.approx(q)
    assert model.state_values == pytest.approx(v)
    assert model.cumulative_weights[:, 0] == pytest.approx([2, 1])


@pytest.mark.parametrize(
    ("options", "value", "count"), [({"weighted": False}, 0, 1), ({}, 0, 0), ({"per_decision": True}, 6, 1)]
)
def test_an_action_that_the_target_never_takes(options, value, count, monkeypatch):
    with_actions(monkeypatch, [0, 1])
    model = build(OffPolicyMCPrediction, Script([0, 1, 1], [3, 1], 2), target_policy=[0, 0], **options).learn(2)
    assert (model.state_values[0], model.state_visit_counts[0]) == (value, count)
    assert model.q_values[1, 1] == 1


@pytest.mark.parametrize("reread_greedy", [False, True])
@pytest.mark.parametrize(("weighted", "q"), [(True, 1), (False, 4)])
def test_off_policy_control_weighs_by_the_greedy_policy(reread_greedy, weighted, q, monkeypatch):
    with_actions(monkeypatch, [1, 0, 1, 1])
    options = {"weighted": weighted, "reread_greedy": reread_greedy, "skip_untried": False, "step_exponent": 1}
    env = Script([0, 1, 1], [0, 1], 2)
    model = build(OffPolicyMCControl, env, behavior_policy=[[0.25, 0.75]] * 2, gamma=1, **options)
    model.q_values[1, 0] = 0.5
    assert model.learn(2).q_values[0, 1] == pytest.approx(q)
    assert model.cumulative_weights[0, 1] == pytest.approx(4 if weighted else 1)
    # The second episode leaves the greedy policy, which only the ordinary estimate counts.
    assert model.learn(2).q_values[0, 1] == pytest.approx(1 if weighted else 2)


@pytest.mark.parametrize(("reread_greedy", "count"), [(False, 1), (True, 0)])
def test_the_book_stops_where_an_update_changes_the_greedy_action(reread_greedy, count, monkeypatch):
    with_actions(monkeypatch, [0, 0])
    env = Script([0, 1, 1], [0, -1], 2)
    model = build(OffPolicyMCControl, env, reread_greedy=reread_greedy, skip_untried=False).learn(2)
    assert model.visit_counts[0, 0] == count


@pytest.mark.parametrize("options", [{}, {"weighted": False}, {"per_decision": True}])
def test_ratios_over_a_thousand_steps_stay_finite(options):
    env = Script([0] * 1001, [1] * 1000, n_actions=2)
    model = build(OffPolicyMCPrediction, env, target_policy=[[0.999, 0.001]], **options)
    with warnings.catch_warnings(action="error"):
        model.learn(3000)
    assert np.isfinite([model.state_values[0], *model.q_values[0]]).all()
    assert model.state_effective_sample_sizes[0] == pytest.approx(1, abs=0.1)
    if "per_decision" not in options:
        assert model.state_values[0] == (0 if options else 1000)
        assert model.state_standard_errors[0] == np.inf


def test_an_endless_episode_returns_at_the_budget_in_bounded_memory():
    model = build(MCPrediction, "CliffWalking-v1", target_policy=np.full(48, 3), max_episode_steps=300)
    sizes = Recorder(lambda callback: callback.n_calls % 50 or len(pickle.dumps((model.trajectory, model._assembler))))
    with pytest.warns(UserWarning, match="No episode finished in 200 steps") as caught:
        model.learn(200)
    assert caught[0].filename == __file__
    model.learn(4000, sizes)
    assert model.num_timesteps == 4000
    assert max(sizes.seen[2000:]) < 1.2 * max(sizes.seen[:1000])
