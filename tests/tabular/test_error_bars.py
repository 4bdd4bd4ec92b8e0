"""An error bar covers the truth about as often as it says, or is infinite."""

import numpy as np
import pytest

from sb3_ac_family import MCPrediction, OffPolicyMCPrediction
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.mdp import FiniteMDP
from tests.mdp.random_mdps import random_mdp
from tests.probes import Recorder
from tests.tabular.coverage import ESTIMATORS, TASKS, measure, one_a_step, short_or_long
from tests.tabular.tasks import PREDICTION, Script, build

pytestmark = pytest.mark.filterwarnings("ignore:No episode finished")
both = pytest.mark.parametrize("algorithm", PREDICTION)


def paying(algorithm, rewards, **options):
    """A model that has seen an episode of one step for each of these rewards."""
    env = Script([0, 0], rewards[:1])
    script = Recorder(lambda callback: setattr(env, "rewards", rewards[callback.n_calls :][:1]))
    return build(algorithm, env, **options).learn(len(rewards), script)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("task", ["random, 150 steps", "random, limit of 2"])
def test_bars_have_the_size_of_the_real_errors(task, estimator):
    coverage = measure(task, estimator, range(30))
    assert coverage.finite > 0.7
    assert coverage.missed < 0.12
    assert 0.8 < coverage.width < (1.6 if "limit" in task else 1.25)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "estimator"), [(name, kind) for name in TASKS for kind in TASKS[name].estimators])
def test_bars_seldom_miss(task, estimator):
    """They promise 5%. Few bars may miss more by chance, and from a few dozen episodes they reach 10%."""
    coverage = measure(task, estimator, range(200))
    assert coverage.missed < 0.1 + 0.6 / np.sqrt(coverage.n_finite + 1)


@pytest.mark.parametrize("estimator", list(ESTIMATORS)[1:])
def test_finite_bars_cover_where_the_weights_are_skewed(estimator):
    coverage = measure("leaning target, 300 steps", estimator, range(100))
    assert coverage.finite > 0.25
    assert coverage.missed < 0.08


def test_episodes_that_were_short_by_luck_give_no_finite_error():
    """The weights of these runs look mild, and their values are many times their spread from the truth."""
    assert measure("far target, 300 steps", "weighted", [346, 954]).n_finite == 0


@both
def test_short_calls_do_not_drop_the_long_episodes(algorithm):
    model = build(algorithm, FiniteMDPVecEnv(short_or_long(10), 32))
    for _ in range(30):
        model.learn(100)
    assert abs(model.state_values[0] - 0.5) < 3 * model.state_standard_errors[0] < 0.05


@both
def test_early_cuts_leave_no_trace(algorithm):
    model = build(algorithm, FiniteMDPVecEnv(one_a_step(), 64), every=4).learn(20_000)
    assert abs(model.state_values[0] - 10) < 3 * model.state_standard_errors[0] < 0.7


@both
@pytest.mark.parametrize(
    ("rewards", "error"),
    [
        ([0.1] * 100, np.inf),
        ([-1, 1] * 7, np.inf),
        ([-1, 1] * 8, 15**-0.5),
        ([1e6 - 1, 1e6 + 1] * 8, 15**-0.5),
        ([0] * 99 + [1], np.sqrt((0.99 + 2 * 0.98**2) / 9900)),
    ],
    ids=["all equal", "too few", "enough", "far from 0", "a rare reward"],
)
def test_the_error_of_given_returns(algorithm, rewards, error):
    model = paying(algorithm, rewards, every=7)
    assert (model.state_standard_errors[0], model.q_standard_errors[0, 0]) == pytest.approx((error, error))


@pytest.mark.parametrize(("n_episodes", "is_finite"), [(100, False), (800, True)])
def test_a_constant_step_must_first_forget_the_initial_value(n_episodes, is_finite):
    model = paying(MCPrediction, [9, 11] * (n_episodes // 2), learning_rate=0.01)
    assert np.isfinite(model.state_standard_errors[0]) == is_finite


@pytest.mark.parametrize(("n_envs", "is_finite"), [(2, True), (64, False)])
def test_a_step_that_forgets_favours_the_long_episodes_that_many_envs_end_with(n_envs, is_finite):
    model = build(MCPrediction, FiniteMDPVecEnv(one_a_step(None), n_envs), learning_rate=0.02).learn(4000)
    assert np.isfinite(model.state_standard_errors[0]) == is_finite


@both
def test_errors_read_during_learning_are_infinite_while_many_long_episodes_are_missing(algorithm):
    model = build(algorithm, FiniteMDPVecEnv(one_a_step(None), 500), every=2)
    seen = Recorder(lambda _: (model.state_visit_counts[0], model.state_standard_errors[0]))
    model.learn(3000, seen)
    assert seen.seen[-1][0] > 100
    assert all(error == np.inf for _, error in seen.seen)
    assert abs(model.state_values[0] - 10) < 3 * model.state_standard_errors[0] < 1.5


def test_long_episodes_that_resets_have_dropped_make_the_error_infinite():
    model = build(MCPrediction, FiniteMDPVecEnv(random_mdp(0), 16), bootstrap_truncated=False)
    for _ in range(20):
        model.learn(np.inf, Recorder(stop_at=3))
    assert model.learn(100).state_visit_counts[:-1].min() > 100
    assert np.isinf(model.state_standard_errors).all()


@pytest.mark.parametrize("estimator", list(ESTIMATORS)[1:])
def test_weights_with_a_heavy_tail_give_no_finite_error(estimator):
    mdp = FiniteMDP.from_arrays([[[0.6, 0.4]] * 2, [[0, 1]] * 2], [[1, 0], [0, 0]])
    options = ESTIMATORS[estimator][1] | {"target_policy": [[0.9, 0.1]] * 2}
    model = build(OffPolicyMCPrediction, FiniteMDPVecEnv(mdp, 500), **options).learn(3000)
    assert model.state_effective_sample_sizes[0] > 30
    assert model.state_standard_errors[0] == np.inf


def test_heavy_weights_elsewhere_leave_an_error_finite():
    transitions = [[[0.9, 0, 0.1]] * 2, [[0, 0, 1]] * 2, [[0, 0, 1]] * 2]
    mdp = FiniteMDP.from_arrays(transitions, [[1, 0], [1, 0], [0, 0]], initial=[0.5, 0.5, 0])
    model = build(OffPolicyMCPrediction, FiniteMDPVecEnv(mdp, 100), target_policy=[[0.9, 0.1]] * 3).learn(1000)
    assert np.isfinite(model.state_standard_errors[:2]).tolist() == [False, True]


def test_a_discount_keeps_per_decision_errors_finite_in_long_episodes():
    mdp = FiniteMDP.from_arrays([[[0.98, 0.02]] * 2, [[0, 1]] * 2], [[1, 0], [0, 0]])
    options = {"target_policy": [[0.9, 0.1]] * 2, "per_decision": True, "gamma": 0.5}
    model = build(OffPolicyMCPrediction, FiniteMDPVecEnv(mdp, 400), **options).learn(4000)
    assert abs(model.state_values[0] - 0.9 / (1 - 0.49)) < 3 * model.state_standard_errors[0] < 0.4


@pytest.mark.parametrize(("power", "gamma"), [(2, 1), (3, 1), (2, 0.5)])
def test_the_moments_of_the_weights_along_a_chain(power, gamma):
    model = build(OffPolicyMCPrediction, Script(range(4), [0] * 3, n_actions=2)).learn(60)
    moments = model.Q.transitions.weight_moments(np.eye(2)[[0] * 4], np.full((4, 2), 0.5), power, gamma)
    v = [1]
    for _ in range(3):
        v.insert(0, 2 ** (power - 1) * (1 + gamma**power * (v[0] - 1)))
    assert moments["v"] == pytest.approx(v)
    assert moments["q"][:6:2] == pytest.approx(np.array(v[:3]) / 2 ** (power - 1))
