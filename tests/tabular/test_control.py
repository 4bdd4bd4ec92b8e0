"""Control against exact optima; exploration, ties and masks."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.measure import ZooRun
from sb3_ac_family import MCControl, MCExploringStarts, OffPolicyMCControl, TabularPolicy
from sb3_ac_family.envs import FiniteMDPVecEnv, ensure_time_limit
from sb3_ac_family.mdp import exact_return
from tests.mdp.random_mdps import random_mdp, seeds
from tests.probes import Probe, Recorder
from tests.tabular.tasks import CONTROL, Script, build

every_algorithm = pytest.mark.parametrize("algorithm", CONTROL)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (MCExploringStarts, {}),
        (OffPolicyMCControl, {"exploration_final_eps": 0.4}),
        (OffPolicyMCControl, {"exploration_final_eps": 0.4, "weighted": False}),
        # Over whole episodes, this policy's importance ratios would have an infinite variance.
        (OffPolicyMCControl, {"behavior_policy": [[0.4, 0.6]] * 4, "max_episode_steps": 3}),
    ],
)
@settings(max_examples=5)
@given(seed=seeds)
def test_q_approaches_the_optimum(algorithm, options, seed):
    mdp = random_mdp(seed)
    model = build(algorithm, FiniteMDPVecEnv(mdp, 256), every=8, gamma=0.8, step_exponent=0.9, seed=seed, **options)
    assert model.learn(100_000).q_values == pytest.approx(mdp.solve(gamma=0.8).q_values, abs=0.15)


@settings(max_examples=5)
@given(seeds)
def test_on_policy_control_learns_q_of_its_own_soft_policy(seed):
    mdp = random_mdp(seed)
    options = {"gamma": 0.8, "step_exponent": 0.9, "exploration_final_eps": 0.5, "exploration_fraction": 0}
    model = build(MCControl, FiniteMDPVecEnv(mdp, 256), every=8, seed=seed, **options).learn(100_000)
    exact = mdp.evaluate(0.25 + 0.5 * np.eye(2)[model.greedy_actions], gamma=0.8)
    assert model.q_values == pytest.approx(exact.q_values, abs=0.12)
    assert model.state_values == pytest.approx(exact.q_values.max(axis=1), abs=0.12)


@pytest.mark.parametrize("algorithm", [MCControl, OffPolicyMCControl])
def test_epsilon_falls_in_a_line_and_is_saved(algorithm, tmp_path):
    rates = Recorder(lambda callback: callback.model.exploration_rate, stop_at=5)
    options = {"exploration_initial_eps": 0.9, "exploration_final_eps": 0.1, "exploration_fraction": 0.4}
    model = build(algorithm, Script([0, 0], [1], 2), every=2, **options).learn(20, rates)
    assert rates.seen == pytest.approx([0.9, 0.9, 0.7, 0.7, 0.5])
    model.save(tmp_path / "model")
    assert algorithm.load(tmp_path / "model").exploration_rate == model.exploration_rate
    assert model.learn(20).exploration_rate == 0.1


def test_without_a_budget_epsilon_falls_as_over_the_default_one(monkeypatch):
    monkeypatch.setattr(MCControl, "_default_budget", lambda self: 20)
    rates = Recorder(lambda callback: callback.model.exploration_rate, stop_at=12)
    options = {"exploration_initial_eps": 0.9, "exploration_final_eps": 0.1, "exploration_fraction": 0.4}
    build(MCControl, Script([0, 0], [1], 2), every=2, **options).learn(np.inf, rates)
    assert rates.seen[::2] == pytest.approx([0.9, 0.7, 0.5, 0.3, 0.1, 0.1])


@pytest.mark.parametrize("algorithm", [MCControl, OffPolicyMCControl])
@pytest.mark.parametrize(
    ("mask", "use_action_mask", "expected"),
    [(None, True, [0.8, 0.1, 0.1]), ((0, 1, 1), True, [0, 0.5, 0.5]), ((0, 1, 1), False, [0.8, 0.1, 0.1])],
)
def test_how_often_each_action_is_taken(algorithm, mask, use_action_mask, expected):
    env = Script([0, 0], [0], 3, mask=mask)
    options = {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3, "use_action_mask": use_action_mask}
    model = build(algorithm, env, learning_rate=0, **options)
    model.q_values[0] = (2, 1, 1)
    model.learn(2000)
    assert np.bincount(env.actions) / 2000 == pytest.approx(expected, abs=0.035)
    assert model.predict(0, deterministic=True)[0] == np.argmax(expected)
    assert model.action_probabilities(0, action_masks=(0, 1, 1)) == pytest.approx([0, 0.5, 0.5])


@every_algorithm
def test_ties_are_random_while_learning_and_repeatable_in_predict(algorithm):
    env = Script([0, 1, 1], [0, 0], 3)
    options = {} if algorithm is MCExploringStarts else {"exploration_initial_eps": 0, "exploration_final_eps": 0}
    model = build(algorithm, env, skip_untried=False, **options).learn(1200)
    assert np.bincount(env.actions[1::2]) / 600 == pytest.approx([1 / 3] * 3, abs=0.07)
    assert not model.predict(np.ones(50, dtype=int), deterministic=True)[0].any()


@every_algorithm
@pytest.mark.parametrize("simulate", [make_vec_env, FiniteMDPVecEnv])
def test_taxis_mask_is_honoured_from_each_episodes_first_step(algorithm, simulate):
    model = build(algorithm, simulate("Taxi-v4", 4)).learn(2000)
    allowed = np.array([*map(gym.make("Taxi-v4").unwrapped.action_mask, range(500))], dtype=bool)
    visited = np.flatnonzero(model.state_visit_counts)
    assert len(visited) > 10
    assert not model.visit_counts[~allowed].any()
    assert allowed[visited, model.predict(visited, deterministic=True)[0]].all()


@pytest.mark.parametrize(("skip_untried", "action"), [(True, 2), (False, 0)])
def test_an_untried_action_does_not_pass_for_the_best(skip_untried, action):
    model = build(OffPolicyMCControl, Script([0, 0], [0], 3), skip_untried=skip_untried)
    model.q_values[0], model.visit_counts[0] = (0, -5, -3), (0, 1, 1)
    assert model.predict(0)[0] == model.greedy_actions[0] == action


def test_off_policy_control_does_not_stall_on_negative_rewards():
    env = ensure_time_limit(gym.make("CliffWalking-v1"))
    model = build(OffPolicyMCControl, FiniteMDPVecEnv(env, 128), every=8, gamma=0.9, exploration_final_eps=0.2)
    assert exact_return(model.learn(300_000), env) >= -17


def test_updates_can_be_counted_in_episodes():
    counts = Recorder(lambda callback: callback.model.visit_counts[0, 0])
    build(OffPolicyMCControl, Script([0, 1, 1], [0, 0]), train_freq=(2, "episode")).learn(9, counts)
    assert counts.seen == [0] * 4 + [2] * 4 + [4]


def test_the_policy_saves_and_loads_by_itself(tmp_path):
    model = build(MCControl, "Blackjack-v1").learn(300)
    model.policy.save(tmp_path / "policy")
    hands = model.index.batch(np.arange(704))
    actions, _ = TabularPolicy.load(tmp_path / "policy").predict(hands, deterministic=True)
    assert actions.any()
    assert actions.tolist() == model.greedy_actions.ravel().tolist()


def test_a_box_is_refused_with_a_wrapper_that_serves():
    with pytest.raises(ValueError, match="DiscretizeObservation"):
        build(MCControl, "MountainCar-v0")
    env = gym.wrappers.DiscretizeObservation(gym.make("MountainCar-v0"), bins=10)
    assert build(MCControl, env).learn(200).state_visit_counts.any()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: build(MCControl, Probe(spaces.MultiBinary(80))), "the limit is 20,000,000"),
        (lambda: MCControl("MlpPolicy", "FrozenLake-v1"), "TabularPolicy"),
        (lambda: build(MCControl, Probe(), step_exponent=0), "step_exponent"),
        (lambda: build(OffPolicyMCControl, Probe(), train_freq=(1, "hour")), "train_freq.*hour"),
        (lambda: build(OffPolicyMCControl, Probe(), behavior_policy=[0, 0, 0]), "never takes the action 1"),
        (lambda: build(MCControl, Script([0, 0], [0], 2, mask=(0, 0))).learn(1), "allows no action"),
        (lambda: build(MCControl, Script([0, 0], [0], 2, mask=(1,))).learn(1), "needs 2 entries"),
        (lambda: build(MCControl, Probe()).predict(-1), "-1 is not in the space"),
        (lambda: build(MCControl, Probe()).predict(np.array([np.nan])), "nan.* is not in the space"),
        (lambda: build(MCControl, Probe()).predict((0, {})), "pass the observation alone"),
        (lambda: build(MCControl, "Blackjack-v1").predict((20, 11, 0)), "is not in the space"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_there_is_no_replay_buffer_to_save():
    with pytest.raises(AttributeError, match="no replay buffer"):
        build(OffPolicyMCControl, Probe()).save_replay_buffer("buffer")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env_id", "target"),
    [
        ("mc", "FrozenLake-v1", 0.72),
        ("mc", "Taxi-v4", 7.6),
        ("mc_es", "FrozenLake8x8-v1", 0.85),
        ("mc_es", "CliffWalking-v1", -13),
        ("mc_off_policy", "FrozenLake-v1", 0.70),
        *((algo, "Blackjack-v1", -0.048) for algo in ("mc", "mc_es", "mc_off_policy")),
    ],
)
def test_zoo_entries_reach_their_targets(algo, env_id, target):
    runs = [ZooRun(algo, env_id, seed) for seed in (100, 101, 102)]
    for run in runs:
        run.learn()
    assert np.median([exact_return(run.model, run.model.get_env()) for run in runs]) >= target
