"""Agents that act at once."""

import copy
import runpy
import sys

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

from sb3_ac_family import (
    A3C,
    NPG,
    REINFORCE,
    MCPrediction,
    PathwisePG,
    PettingZooVecEnv,
    QActorCritic,
    TDLambdaActorCritic,
    register,
)
from sb3_ac_family.compare import compare, read_results
from sb3_ac_family.maths.arrays import to_numpy
from tests.agents.tasks import VALUES, Shifts
from tests.probes import same, weights


def values(model, states):
    return to_numpy(model.policy.predict_values(model.policy.obs_to_tensor(states)[0])).ravel()


@pytest.mark.parametrize("n_copies", [1, 3])
def test_a_table_finds_the_exact_values_as_agents_come_and_go(n_copies):
    envs = [Shifts(masked=True) for _ in range(n_copies)]
    model = MCPrediction("TabularPolicy", envs, gamma=0.5, learning_rate=0.5, seed=0).learn(3000)
    np.testing.assert_allclose(model.state_values[:5], VALUES, atol=1e-3)
    assert not model.state_visit_counts[5]
    assert {(info["r"], info["l"]) for info in model.ep_info_buffer} == {(4, 4), (2, 2), (20, 2)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(NPG, {"n_steps": 40}), (QActorCritic, {"n_steps": 8}), (TDLambdaActorCritic, {}), (REINFORCE, {"n_steps": 8})],
)
def test_networks_find_them_too(kind, settings):
    model = kind("MlpPolicy", Shifts(masked=True), gamma=0.5, seed=0, **settings).learn(6000)
    np.testing.assert_allclose(values(model, np.arange(5)), VALUES, atol=0.3)


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_a_time_limit_bootstraps_from_the_agents_last_observation(wrap):
    class Moving(Shifts):
        def _seen(self, agents):
            observations, infos = super()._seen(agents)
            return observations | {"always": self.time}, infos

    model = NPG("MlpPolicy", wrap(PettingZooVecEnv(Moving())), n_steps=8).learn(1)
    assert model.trajectory.cut_observations().tolist() == [4, 4]
    assert model.trajectory.notes["idle"][:4].tolist() == [[0, 0, 1]] * 2 + [[0, 1, 0]] * 2


def test_absent_agents_are_idle_also_where_images_are_transposed():
    class Seeing(Shifts):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (8, 8, 3), np.uint8)

        def _seen(self, agents):
            states, infos = super()._seen(agents)
            return {agent: np.full((8, 8, 3), state, np.uint8) for agent, state in states.items()}, infos

    model = NPG("CnnPolicy", Seeing(masked=True), n_steps=8).learn(1)
    assert model.trajectory.notes["idle"][:4].tolist() == [[0, 0, 1]] * 2 + [[0, 1, 0]] * 2


def test_memory_begins_empty_when_an_agent_joins():
    model = NPG("MlpLstmPolicy", Shifts(), n_steps=8, seed=0).learn(1)
    begins = [[not model.trajectory.memory_before(step)[row].any() for step in range(2, 7)] for row in (0, 2)]
    assert begins == [[0, 0, 1, 0, 0], [1, 0, 1, 1, 1]]


def test_a_seed_repeats_a_run_and_gives_each_copy_its_own():
    def run():
        return weights(NPG("MlpPolicy", simple_spread_v4.parallel_env(max_cycles=5), n_steps=12, seed=3).learn(36))

    assert same(run(), run())
    NPG("MlpPolicy", envs := [Shifts(), Shifts()], n_steps=4, seed=3).learn(1)
    assert [env.seeds for env in envs] == [[3, None], [6, None]]


@pytest.mark.parametrize("normalized", [False, True])
def test_the_state_is_for_the_critic_alone(normalized, tmp_path):
    env = PettingZooVecEnv(Shifts(), with_state=True)
    env = VecNormalize(env, norm_obs_keys=["global_state"]) if normalized else env
    model = NPG("MlpPolicy", env, n_steps=16, seed=0).learn(200)
    states = {"observation": np.zeros(2, int), "global_state": np.float32([[0], [1]])}
    assert np.ptp(values(model, states)) > 1e-4
    model.save(tmp_path / "model")
    np.testing.assert_allclose(
        model.action_probabilities(states), [NPG.load(tmp_path / "model").action_probabilities(0)] * 2
    )


def test_a_run_goes_on_exactly_from_a_file(tmp_path):
    model = NPG("MlpPolicy", env := Shifts(masked=True), n_steps=7, seed=0).learn(21)
    model.save(tmp_path / "model")
    loaded = NPG.load(tmp_path / "model", copy.deepcopy(env), force_reset=False)
    assert same(*(weights(own.learn(42, reset_num_timesteps=False)) for own in (model, loaded)))


def test_sb3s_tools_run_on_the_adapter_and_report_each_agents_return():
    watcher = EvalCallback(PettingZooVecEnv(Shifts(masked=True)), eval_freq=4, n_eval_episodes=3, verbose=0)
    NPG("MlpPolicy", Shifts(masked=True), n_steps=8).learn(24, watcher)
    assert watcher.last_mean_reward == pytest.approx(26 / 3)
    model = PPO("MlpPolicy", PettingZooVecEnv(Shifts()), n_steps=8, batch_size=24).learn(24)
    returns, lengths = evaluate_policy(model, PettingZooVecEnv(Shifts()), 6, return_episode_rewards=True)
    assert sorted(zip(returns, lengths, strict=True)) == [(2, 2)] * 2 + [(4, 4)] * 2 + [(20, 2)] * 2


def test_pathwise_stores_only_real_transitions():
    class Real(Shifts):
        def action_space(self, agent):
            return spaces.Box(-1, 1, (1,))

    buffer = PathwisePG("MlpPolicy", Real(), seed=0).learn(120).replay_buffer
    stored = zip(
        *(own[: buffer.pos].ravel() for own in (buffer.observations, buffer.rewards, buffer.next_observations)),
        strict=True,
    )
    assert set(stored) == {(0, 1, 0), (1, 1, 2), (2, 1, 5), (3, 10, 4), (4, 10, 5)}


def test_what_cannot_be_served_is_named():
    with pytest.raises(ValueError, match=r"observations of 'speaker_0' are Box.*those of 'listener_0' are Box"):
        NPG("MlpPolicy", simple_speaker_listener_v4.parallel_env())
    with pytest.raises(ValueError, match="same env twice"):
        NPG("MlpPolicy", [Shifts()] * 2)
    with pytest.raises(TypeError, match="TurnBasedEnv"):
        PettingZooVecEnv(simple_spread_v4.env())
    with pytest.raises(ValueError, match="A3C takes no"):
        A3C("MlpPolicy", Shifts())


@pytest.mark.parametrize("algo", ["npg", "ppo"])
def test_the_zoos_commands_train_and_enjoy(algo, tmp_path, monkeypatch, capsys):
    register()
    options = ["--algo", algo, "--env", "Shifts-v0", "-f", str(tmp_path)]
    training = ["-n", "60", "--eval-freq", "8", "-params", "n_steps:8", "n_envs:2", "batch_size:48"]
    for module, own in (("train", training), ("enjoy", ["-n", "8", "--no-render"])):
        monkeypatch.setattr(sys, "argv", [module, *options, *own])
        runpy.run_module(f"rl_zoo3.{module}", run_name="__main__")
    assert "2 Episodes\nMean reward: 4.00" in capsys.readouterr().out
    assert {"0.monitor.csv", "evaluations.npz"} <= {path.name for path in (tmp_path / algo / "Shifts-v0_1").iterdir()}


def test_compare_scores_the_agents(tmp_path, in_this_process):
    options = {"n_timesteps": 64, "evaluations": 1, "eval_episodes": 6, "seeds": 1, "jobs": 1, "progress_bar": False}
    compare("npg", "Shifts-v0", output=tmp_path, gym_packages="tests.agents.tasks", **options)
    assert read_results(tmp_path)["mean_return"].tolist() == pytest.approx([26 / 3])


def test_the_state_stays_the_critics_under_stacked_frames():
    class Vectors(Shifts):
        def observation_space(self, agent):
            return spaces.Box(0, 5, (1,))

    model = NPG("MlpPolicy", VecFrameStack(PettingZooVecEnv(Vectors(), with_state=True), 2), n_steps=16).learn(96)
    states = {"observation": np.zeros((2, 2), np.float32), "global_state": np.float32([[0, 0], [2, 3]])}
    np.testing.assert_array_equal(*model.action_probabilities(states))


def test_an_absent_agents_empty_mask_stops_no_evaluation_and_no_teacher():
    class MaskInObservation(Shifts):
        def observation_space(self, agent):
            return spaces.Dict(state=spaces.Discrete(6), action_mask=spaces.MultiBinary(2))

        def _seen(self, agents):
            states, infos = super()._seen(agents)
            return {agent: infos[agent] | {"state": states[agent]} for agent in agents}, {}

    model = NPG("MlpPolicy", MaskInObservation(masked=True), n_steps=8)
    for _ in range(2):
        assert evaluate_policy(model, PettingZooVecEnv(MaskInObservation(masked=True)), 3)[0] == pytest.approx(26 / 3)
        model.imitate(lambda one: one["action_mask"].nonzero()[0][0], 100)
