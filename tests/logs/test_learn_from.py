"""`learn_from` makes the updates of `learn`."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule

from sb3_ac_family import MCPrediction, OffPolicyMCControl, OffPolicyMCPrediction, RecordLog, evaluate_logged
from sb3_ac_family.core import from_logs
from tests.logs.tasks import bandit_log, play, uniform
from tests.mdp.random_mdps import random_mdp, random_policy

MDP = random_mdp(0, n_actions=3, time_limit=4)
MASKED = replace(MDP, action_masks=np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 1, 1]], np.int8))
TARGET = random_policy(0, MDP)
SPACES = {"observation_space": MDP.observation_space, "action_space": MDP.action_space}


def without_env(algorithm, **options):
    return algorithm("TabularPolicy", None, **SPACES, **options)


@pytest.mark.parametrize("mdp", [MDP, MASKED], ids=["plain", "masked"])
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (MCPrediction, {}),
        (MCPrediction, {"learning_rate": 0.1, "first_visit": False, "bootstrap_truncated": False}),
        (OffPolicyMCPrediction, {}),
        (OffPolicyMCPrediction, {"weighted": False, "step_exponent": 0.8, "max_episode_steps": 3}),
        (OffPolicyMCPrediction, {"per_decision": True, "gamma": 0.9}),
        (OffPolicyMCPrediction, {"discounting_aware": True, "gamma": 0.5}),
        (OffPolicyMCControl, {}),
        (OffPolicyMCControl, {"reread_greedy": True, "train_freq": 7}),
        (OffPolicyMCControl, {"train_freq": (3, "episode")}),
        (OffPolicyMCControl, {"weighted": False, "max_episode_steps": 2, "bootstrap_truncated": False}),
    ],
)
def test_the_same_episodes_give_the_same_tables(algorithm, options, mdp, monkeypatch):
    monkeypatch.setattr(from_logs, "BLOCK_STEPS", 101)
    options = options | ({} if algorithm is OffPolicyMCControl else {"target_policy": TARGET})
    played = algorithm("TabularPolicy", mdp, seed=0, **options)
    played.learn(500, recorder := RecordLog())
    log = recorder.finished
    if "max_episode_steps" in options:  # `learn` has had the first pieces of an episode that is still under way.
        played = algorithm("TabularPolicy", mdp, seed=0, **options).learn(len(log), recorder := RecordLog())
        log = recorder.log
    read = without_env(algorithm, **options).learn_from(log)
    assert played.visit_counts.sum() > 100
    for name in ("q_values", "visit_counts", "state_values"):
        np.testing.assert_allclose(getattr(read, name), getattr(played, name), rtol=1e-9, atol=1e-12)
    if algorithm is not OffPolicyMCControl:
        np.testing.assert_allclose(read.q_standard_errors, played.q_standard_errors, rtol=1e-6)
    assert (read.num_timesteps, read.n_episodes) == (len(log), log["episode"].nunique())


@pytest.mark.parametrize("algorithm", [MCPrediction, OffPolicyMCPrediction])
def test_it_goes_on_with_more_after_saving(algorithm, tmp_path):
    log = play(MDP, TARGET, 400, 1, horizon=4)
    whole = without_env(algorithm, target_policy=TARGET).learn_from(log)
    without_env(algorithm, target_policy=TARGET).learn_from(log[log["episode"] < 300]).save(tmp_path / "model")
    model = copy.deepcopy(algorithm.load(tmp_path / "model")).learn_from(log[log["episode"] >= 300])
    np.testing.assert_allclose(model.q_values, whole.q_values)
    np.testing.assert_allclose(model.state_standard_errors, whole.state_standard_errors)
    assert np.isfinite(model.state_standard_errors[:3]).all()
    with pytest.raises(ValueError, match="no env"):
        model.learn(10)
    model.set_env(MDP)
    assert model.learn(100).visit_counts.sum() > whole.visit_counts.sum()


def test_control_finds_the_best_policy_in_a_log():
    model = without_env(OffPolicyMCControl, gamma=0.9).learn_from(play(MDP, uniform(MDP), 5000, 2))
    best = MDP.solve(gamma=0.9).expected_return
    assert MDP.evaluate(model, gamma=0.9).expected_return > best - 0.05 > MDP.evaluate(gamma=0.9).expected_return + 0.2


def test_standard_errors_go_by_the_logs_behavior_not_the_setting(tmp_path):
    """The third action never comes. Under the default, uniform behaviour, that could only be bad luck."""
    log = bandit_log(np.arange(400) % 2, np.arange(400) % 7, 0.5)
    without_env(OffPolicyMCPrediction).learn_from(log).save(tmp_path / "model")
    assert OffPolicyMCPrediction.load(tmp_path / "model").state_standard_errors[0] == np.inf
    covered = without_env(OffPolicyMCPrediction, target_policy=lambda _: [0.4, 0.6, 0]).learn_from(log)
    assert covered.state_standard_errors[0] == pytest.approx(0.1, rel=0.1)


def test_a_schedule_runs_over_the_log():
    model = without_env(MCPrediction, learning_rate=LinearSchedule(1, 0, 1), n_steps=1)
    assert model.learn_from(bandit_log([0, 0], [4, 8], 1 / 3)).state_values[0] == pytest.approx(4 + 0.5 * (8 - 4))


def test_on_policy_prediction_refuses_another_policys_log():
    model, log = without_env(MCPrediction, target_policy=lambda _: [0.2, 0.8, 0]), bandit_log([0, 1], 1, [0.2, 0.5])
    with pytest.raises(ValueError, match=r"Row 1 .* probability 0\.5.*OffPolicyMCPrediction"):
        model.learn_from(log)
    with pytest.raises(ValueError, match=r"Row 0 .* action 2, which target_policy never takes"):
        model.learn_from(bandit_log([2], 1, 0.5))
    assert model.learn_from(log.drop(columns="probability")).state_visit_counts[0] == 2


def test_spaces_that_start_off_zero():
    given = {"observation_space": spaces.Discrete(2, start=5), "action_space": spaces.Discrete(2, start=-1)}
    log, target = bandit_log([-1, 0], [3, 1], 0.5, [6, 6]), [[0.5, 0.5], [0.75, 0.25]]
    model = OffPolicyMCPrediction("TabularPolicy", None, target_policy=target, **given).learn_from(log)
    assert model.q_values.tolist() == [[0, 0], [3, 1]]
    assert evaluate_logged(log, target, **given).loc["weighted", "value"] == model.state_values[1] == pytest.approx(2.5)
    assert evaluate_logged(log, lambda _: -1).loc["weighted", "value"] == 3


@pytest.mark.parametrize(
    "arguments", [{"env": None}, {"env": None, "action_space": MDP.action_space}, {"env": MDP} | SPACES]
)
def test_it_takes_an_env_or_both_spaces(arguments):
    with pytest.raises(ValueError, match="observation_space= and action_space="):
        MCPrediction("TabularPolicy", **arguments)


def test_an_action_that_its_mask_forbids_is_named():
    log = pd.concat([bandit_log([0, 1], 1, 0.5), pd.Series([[1, 0, 1]] * 2, name="action_mask")], axis=1)
    with pytest.raises(ValueError, match=r"Row 1 .* action_mask forbids"):
        without_env(OffPolicyMCControl).learn_from(log)
    assert without_env(OffPolicyMCControl, use_action_mask=False).learn_from(log).n_episodes == 2
