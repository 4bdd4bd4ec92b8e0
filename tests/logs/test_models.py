"""A trained model wherever a policy is asked for."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ac_family import (
    NPG,
    FiniteMDP,
    MCControl,
    MCPrediction,
    OffPolicyMCPrediction,
    RecordLog,
    evaluate_logged,
    exact_return,
)
from sb3_ac_family.envs import FiniteMDPEnv
from sb3_ac_family.logs import cells
from tests.logs.coverage import Task, trial
from tests.logs.tasks import bandit_log, play, uniform
from tests.mdp.random_mdps import random_mdp, random_policy
from tests.probes import Probe, Recorder, set_table

MDP = random_mdp(0)
TABLE, LOG = random_policy(0, MDP), play(MDP, uniform(MDP), 200, 0)
GREEDY = np.eye(2)[TABLE.argmax(axis=1)]


def with_table(algorithm, mdp=MDP):
    """A model, and the probabilities that it has been given."""
    if algorithm is MCControl:
        model = MCControl("TabularPolicy", mdp)
        model.q_values[:], model.exploration_rate = TABLE, 0.2
    else:
        model = algorithm("MlpPolicy", FiniteMDPEnv(mdp), policy_kwargs={"net_arch": []})
    if algorithm is DQN:
        set_table(model.q_net.q_net[0], TABLE)
        model.exploration_rate = 0.2
    elif algorithm is not MCControl:
        set_table(model.policy.action_net, np.log(TABLE))
    return model, 0.1 + 0.8 * GREEDY if algorithm in (MCControl, DQN) else TABLE


@pytest.mark.parametrize("algorithm", [MCControl, NPG, PPO, DQN])
def test_a_model_counts_as_its_table(algorithm, tmp_path):
    model, table = with_table(algorithm)
    assert MDP.evaluate(model).expected_return == pytest.approx(MDP.evaluate(table).expected_return)
    np.testing.assert_allclose(MDP.visit_distribution(model), MDP.visit_distribution(table), rtol=1e-5)
    np.testing.assert_allclose(evaluate_logged(LOG, model), evaluate_logged(LOG, table), rtol=1e-4)
    np.testing.assert_allclose(evaluate_logged(LOG, model, deterministic=True), evaluate_logged(LOG, GREEDY))
    OffPolicyMCPrediction("TabularPolicy", MDP, target_policy=model, behavior_policy=model).save(tmp_path / "model")
    loaded = OffPolicyMCPrediction.load(tmp_path / "model")
    np.testing.assert_allclose([loaded.target_policy, loaded.behavior_policy], [table] * 2, rtol=1e-5)


def test_the_mdps_masks_hold_for_a_model():
    masked = replace(MDP, action_masks=np.array([[1, 0], [0, 1], [1, 1], [0, 0]]))
    model, table = with_table(NPG, masked)
    expected = MDP.evaluate([[1, 0], [0, 1], table[2], [1, 0]]).expected_return
    assert masked.evaluate(model).expected_return == pytest.approx(expected)


def test_a_model_of_flattened_observations():
    env = gym.wrappers.FlattenObservation(gym.make("Blackjack-v1"))
    model = PPO("MlpPolicy", env, seed=0)
    expected = exact_return(model, env, deterministic=False)
    assert FiniteMDP.from_env("Blackjack-v1").evaluate(model).expected_return == pytest.approx(expected)


def test_a_model_of_another_task_or_with_memory_is_refused():
    with pytest.raises(ValueError, match=r"target_policy is a model that observes Discrete\(16\)"):
        MCPrediction("TabularPolicy", MDP, target_policy=MCControl("TabularPolicy", "FrozenLake-v1"))
    for model, message in [
        (NPG("MlpPolicy", "CartPole-v1"), "do not fit the space"),
        (NPG("MlpPolicy", Probe(action_space=spaces.MultiBinary(2))), "only with Discrete or real actions"),
        (NPG("MlpLstmPolicy", FiniteMDPEnv(MDP)), "recurrent"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate_logged(LOG, model)


@pytest.mark.parametrize("algorithm", [NPG, PPO])
def test_real_vectors_reach_a_model_in_its_own_units(algorithm):
    """A model that has not changed since it wrote a log has all ratios 1 on it."""
    env = VecNormalize(make_vec_env("CartPole-v1", 2), training=False)
    env.obs_rms.var[:] = 1e-2
    model = algorithm("MlpPolicy", env, n_steps=512, seed=0)
    model.policy.action_net.weight.data.normal_(0, 0.2)
    model.learn(1000, [recorder := RecordLog(), Recorder(stop_at=400)])
    log = recorder.finished
    result = evaluate_logged(log, model)
    assert log["probability"].std() > 0.03
    assert result["value"].tolist()[:3] == pytest.approx([len(log) / log["episode"].nunique()] * 3, rel=1e-4)


def test_real_vectors_need_not_be_searched_for_repeats(monkeypatch):
    searched, _ = trial(task := Task(10, 0.2, 100, kind="real vectors"), 0)
    monkeypatch.setattr(cells, "SAMPLE_ROWS", 100)
    pd.testing.assert_frame_equal(trial(task, 0)[0], searched)


def test_q_is_fitted_on_real_vectors_too():
    result, exact = trial(Task(10, 0.2, kind="real vectors"), 0)
    assert ((result["low"] < exact) & (exact < result["high"])).all()
    widths = result["high"] - result["low"]
    assert widths["doubly_robust"] < 0.5 * widths["per_decision"]


def test_a_function_gets_whole_numbers_and_its_q_may_be_one():
    q = MDP.evaluate(TABLE).q_values
    result = evaluate_logged(LOG.astype(float), lambda state: TABLE[state], q_values=lambda state: q[state])
    pd.testing.assert_frame_equal(result, evaluate_logged(LOG, TABLE, q_values=q))


def test_a_pandas_table_is_read_by_its_labels():
    q, actions = MDP.evaluate(TABLE).q_values, np.array([0, 0, 1, 1])
    backward = [pd.DataFrame(table).iloc[::-1, ::-1] for table in (TABLE, q)]
    result = evaluate_logged(LOG, backward[0], q_values=backward[1])
    pd.testing.assert_frame_equal(result, evaluate_logged(LOG, TABLE, q_values=q))
    pd.testing.assert_frame_equal(evaluate_logged(LOG, pd.Series(actions)[::-1]), evaluate_logged(LOG, actions))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target_policy": lambda _: [0.5, 0.6]}, "Row 0 .* do not sum to 1"),
        ({"target_policy": lambda _: 0.5}, "no action and no probabilities"),
        ({"target_policy": lambda _, rng=np.random.default_rng(0): rng.integers(2)}, "not a sampled action"),  # noqa: B008
        ({"target_policy": [[0.5, 0.6]]}, "sum to 1"),
        ({"target_policy": np.ones((1, 1, 1))}, "an axis for each"),
        ({"target_policy": None}, "a table, a function"),
        ({"target_policy": [0], "gamma": 1.5}, "gamma must be"),
        ({"target_policy": [0], "q_values": [[1, 2, 3]]}, "each of 2 actions"),
        ({"target_policy": [0], "q_values": [[1, np.nan]]}, "q_values is not finite"),
    ],
)
def test_a_faulty_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate_logged(bandit_log([0, 1], 1, 0.5), **arguments)
