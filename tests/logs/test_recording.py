"""`RecordLog` writes down what happened, and the chances with which it did."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from sb3_contrib import QRDQN, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ac_family import (
    A3C,
    NPG,
    REINFORCE,
    MCControl,
    MCExploringStarts,
    MCPrediction,
    OffPolicyMCControl,
    OffPolicyMCPrediction,
    PathwisePG,
    QActorCritic,
    RecordLog,
    TDLambdaActorCritic,
)
from sb3_ac_family.envs import TorchCartPole
from sb3_ac_family.parallel.envs import make_envs
from tests.probes import Probe, Recorder

TABULAR = [MCPrediction, MCControl, MCExploringStarts, OffPolicyMCControl, OffPolicyMCPrediction]


class Counter(gym.Env):
    """Shows the time, and pays 10·time + action. Action 2 ends the episode, and the fourth step truncates it."""

    exploring_start_states = (0,)

    def __init__(self, masked=False):
        self.observation_space, self.action_space, self.masked = spaces.Discrete(5), spaces.Discrete(3), masked

    def allowed(self):
        return np.array([not self.masked or self.time % 2, 1, 1], np.int8)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {"action_mask": self.allowed()} if self.masked else {}

    def step(self, action):
        self.time += 1
        info = {"action_mask": self.allowed()} if self.masked else {}
        return self.time, 10.0 * (self.time - 1) + action, bool(action == 2), self.time == 4, info


def check(log, masked=False):
    """Each episode is one of `Counter`, from its start. Whatever the policy, E[1/b] is the number of its options."""
    last = log["episode"] != log["episode"].shift(-1)
    assert (log["observation"] == log.groupby("episode").cumcount()).all()
    assert (log["next_observation"] == log["observation"] + 1).all()
    assert (log["reward"] == 10 * log["observation"] + log["action"]).all()
    assert (log["truncated"] == (last & (log["action"] != 2))).all()
    assert ("action_mask" in log) == masked
    options = np.full(len(log), 3)
    if masked:
        assert log["action_mask"].tolist() == [[time % 2, 1, 1] for time in log["observation"]]
        options = 2 + log["observation"] % 2
    return 1 / log["probability"] - options


def build(algorithm, env, **options):
    options |= {"n_steps": 32} if algorithm in (NPG, PPO, MaskablePPO, A3C, QActorCritic) else {}
    options |= {"n_epochs": 1, "batch_size": 32} if algorithm in (PPO, MaskablePPO) else {}
    options |= {"exploration_final_eps": 0.4} if algorithm in (DQN, QRDQN, MCControl, OffPolicyMCControl) else {}
    options |= {"train_freq": 64} if algorithm in (DQN, QRDQN) else {}
    return algorithm("TabularPolicy" if algorithm in TABULAR else "MlpPolicy", env, seed=0, **options)


@pytest.mark.parametrize(
    ("algorithm", "masked"),
    [(kind, masked) for kind in (*TABULAR, NPG, REINFORCE, TDLambdaActorCritic, A3C) for masked in (False, True)]
    + [(kind, False) for kind in (QActorCritic, PPO, A2C, DQN, QRDQN)],
)
def test_every_step_of_a_run_is_recorded(algorithm, masked):
    model = build(algorithm, (make_envs if algorithm is A3C else DummyVecEnv)([lambda: Counter(masked)] * 3))
    model.learn(600, recorder := RecordLog())
    excess = check(log := recorder.log, masked)
    assert len(log) == model.num_timesteps
    assert len(log) - 20 <= len(finished := recorder.finished)
    assert (finished[finished["truncated"]]["observation"] == 3).all()
    if algorithm is MCExploringStarts:
        assert np.allclose(excess[log["observation"] == 0], 0)
        assert (log["probability"] == 1).any()
    else:
        assert abs(excess.mean()) <= 4 * excess.sem() + 1e-6


@pytest.mark.parametrize("algorithm", [NPG, PPO, DQN, MCControl])
def test_the_probabilities_are_those_of_the_policy_at_each_step(algorithm):
    def chances(callback):
        model, state = callback.model, callback.model._last_obs
        if algorithm is PPO:
            return model.policy.get_distribution(model.policy.obs_to_tensor(state)[0]).distribution.probs[0].tolist()
        if algorithm is DQN:
            ε = 1 if model.num_timesteps <= 100 else model.exploration_rate
            return ε / 3 + (1 - ε) * np.eye(3)[model.q_net(model.policy.obs_to_tensor(state)[0]).argmax().item()]
        return model.action_probabilities(state)[0]

    build(algorithm, Counter()).learn(192, [recorder := RecordLog(), witness := Recorder(chances)])
    log = recorder.log
    np.testing.assert_allclose(log["probability"], np.array(witness.seen)[np.arange(192), log["action"]], rtol=1e-5)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("algorithm", [NPG, MCControl, OffPolicyMCPrediction])
def test_a_vector_envs_resets_are_no_steps(algorithm, mode):
    model = build(algorithm, VectorWrapper(SyncVectorEnv([lambda: Counter(True)] * 3, autoreset_mode=mode)))
    model.learn(300, recorder := RecordLog())
    check(recorder.log, masked=True)
    assert recorder.log["episode"].nunique() - recorder.log["unfinished"].sum() == model._episode_num
    assert (len(recorder.log) < model.num_timesteps) == (mode is AutoresetMode.NEXT_STEP)


@pytest.mark.parametrize("algorithm", [MCControl, NPG, A2C, DQN])
def test_no_episode_runs_across_a_reset_or_a_gap(algorithm):
    model, recorder = build(algorithm, DummyVecEnv([Counter] * 8)), RecordLog()
    assert recorder.log.empty
    model.learn(40, recorder).learn(40, recorder, reset_num_timesteps=False)
    assert len(recorder.log) == model.num_timesteps
    model.learn(40, reset_num_timesteps=False).learn(40, recorder, reset_num_timesteps=False).learn(40, recorder)
    check(recorder.log)


@pytest.mark.parametrize(
    ("algorithm", "n_envs", "n_calls", "mode"),
    [
        (MCControl, 400, 1, AutoresetMode.SAME_STEP),
        (MCControl, 400, 1, AutoresetMode.NEXT_STEP),
        (MCControl, 1, 400, AutoresetMode.SAME_STEP),
        (MCPrediction, 2, 200, AutoresetMode.SAME_STEP),
    ],
)
def test_finished_episodes_are_a_fair_sample_however_short_the_runs(algorithm, n_envs, n_calls, mode):
    """Under random actions, an episode has 65/27 steps. Those that end within five steps have 2.1 or fewer."""
    options = {"exploration_final_eps": 1.0, "exploration_initial_eps": 1.0} if algorithm is MCControl else {}
    env = VectorWrapper(SyncVectorEnv([Counter] * n_envs, autoreset_mode=mode))
    model, recorder = algorithm("TabularPolicy", env, n_steps=5, seed=0, **options), RecordLog()
    for _ in range(n_calls):
        model.learn(5 * n_envs, recorder)
    lengths = recorder.finished.groupby("episode").size()
    assert len(lengths) >= 400
    assert lengths.mean() == pytest.approx(65 / 27, abs=3 * lengths.sem())


def test_no_episode_is_finished_while_only_the_short_ones_have_ended():
    NPG("MlpPolicy", TorchCartPole(64), n_steps=16, seed=0).learn(1, recorder := RecordLog())
    assert not recorder.log.groupby("episode")["unfinished"].any().all()
    with pytest.warns(UserWarning, match="Record more steps in each env"):
        assert recorder.finished.empty


def test_an_episode_that_exploring_starts_cut_is_truncated():
    build(MCExploringStarts, Counter(), max_episode_steps=2).learn(200, recorder := RecordLog())
    check(recorder.log)
    assert recorder.log["observation"].max() == 1


def test_sb3_contribs_masks():
    class WithMethod(Counter):
        action_masks = Counter.allowed

    build(MaskablePPO, DummyVecEnv([lambda: WithMethod(True)] * 2)).learn(64, recorder := RecordLog())
    assert np.abs(check(recorder.log, masked=True)).max() < 0.1


@pytest.mark.parametrize("algorithm", [NPG, PPO])
def test_what_vec_normalize_changes_is_recorded_raw(algorithm):
    probe = Probe(spaces.Box(5, 9, (2,)), spaces.MultiDiscrete([2, 3]), ending="truncated")
    build(algorithm, VecNormalize(DummyVecEnv([lambda: probe]))).learn(64, recorder := RecordLog())
    log, seen = recorder.log, np.reshape(probe.observations[:80], (16, 5, 2))
    np.testing.assert_allclose(log["observation"].tolist(), seen[:, :4].reshape(-1, 2))
    np.testing.assert_allclose(log["next_observation"].tolist(), seen[:, 1:].reshape(-1, 2), rtol=1e-5)
    np.testing.assert_array_equal(log["action"].tolist(), probe.actions)
    np.testing.assert_allclose(log["reward"], np.sum(probe.actions, axis=1))
    np.testing.assert_allclose(log["probability"][:32], 1 / 6, rtol=0.1)


def test_a_simulator_of_tensors():
    model = NPG("MlpPolicy", TorchCartPole(4), n_steps=64, seed=0).learn(256, recorder := RecordLog())
    log = recorder.log.groupby("episode").filter(lambda episode: not episode["unfinished"].any())
    assert log.groupby("episode")["reward"].sum().tolist() == [episode["r"] for episode in model.ep_info_buffer]


def test_unknown_probabilities_are_refused_by_name():
    class Boltzmann(DQN):
        def predict(self, *arguments, **keywords):
            return super().predict(*arguments, **keywords)

    with pytest.raises(ValueError, match="with which Boltzmann acts"):
        Boltzmann("MlpPolicy", Counter()).learn(1, RecordLog())
    with pytest.raises(ValueError, match="from a Gaussian of its own"):
        PathwisePG("MlpPolicy", "Pendulum-v1").learn(1, RecordLog())
