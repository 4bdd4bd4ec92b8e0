"""Starting from a log, a function or a model."""

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ac_family import A3C, NPG, REINFORCE, FlattenSpaces, PathwisePG, QActorCritic, TDLambdaActorCritic
from sb3_ac_family.algorithms import pathwise_pg
from sb3_ac_family.imitation import fitting
from sb3_ac_family.maths.arrays import n_rows, to_numpy
from tests.agents.tasks import VALUES, Shifts
from tests.networks import on_path, randomize
from tests.probes import same, snapshot
from tests.spaces.tasks import HYBRID, MIXED, NESTED, MaskInObservation, Sampled

KELVIN, WATTS = spaces.Box(280, 340, (2,)), spaces.Box(0, 50_000, (1,))
WITH_NETWORKS = [NPG, REINFORCE, QActorCritic, TDLambdaActorCritic, A3C, PathwisePG]


@pytest.fixture(autouse=True)
def few_passes(monkeypatch):
    monkeypatch.setattr(fitting, "MOST_PASSES", 6)
    monkeypatch.setattr(pathwise_pg, "CRITIC_UPDATES", 200)


def controller(observation):
    """It asks for more than the heater has, and for less than nothing."""
    return 20_000 + 1000 * (observation[:1] - observation[1:])


def plant(reward=lambda observation, action: 1):
    return Sampled(KELVIN, WATTS, reward)


def played(env, act, n_episodes=40):
    rows = []
    for episode in range(n_episodes):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            following, reward, terminated, truncated, _ = env.step(action := act(observation))
            rows.append((episode, observation, action, reward, terminated, truncated, following))
            observation, ended = following, terminated or truncated
    return pd.DataFrame(
        rows, columns=["episode", "observation", "action", "reward", "terminated", "truncated", "next_observation"]
    )


def plant_log(noise=0.0):
    rng = np.random.default_rng(0)
    return played(plant(), lambda one: np.float32(controller(one) + rng.normal(0, noise)).clip(0, 50_000), 100)


def assert_follows_the_controller(model, watts=1500):
    readings = np.array(plant()._pool)
    wanted = np.array([controller(one) for one in readings]).clip(0, 50_000)
    assert np.abs(model.predict(readings, deterministic=True)[0] - wanted).mean() < watts


@pytest.mark.parametrize("kind", WITH_NETWORKS)
def test_every_class_clones_a_log_and_keeps_the_clone_through_saving_and_learning(kind, tmp_path):
    model = kind("MlpPolicy", plant(), seed=0)
    assert model.imitate(plant_log()) is model
    assert_follows_the_controller(model)
    assert (model.imitation.n_steps, model.imitation.env_steps, model.num_timesteps) == (500, 0, 0)
    assert model.imitation.error < 0.1
    model.save(tmp_path / "model")
    noisy = plant(lambda _, action: np.sin(1e3 * action[0]))
    assert_follows_the_controller(kind.load(tmp_path / "model", noisy).learn(300), 2500)


def test_the_gentler_defaults_replace_only_what_the_user_left_alone():
    log = plant_log()
    assert NPG("MlpPolicy", plant()).imitate(log).target_kl(1.0) == 0.005
    assert NPG("MlpPolicy", plant(), target_kl=0.02).imitate(log).target_kl == 0.02
    (model := NPG("MlpPolicy", plant())).target_kl = 0.03
    assert model.imitate(log).target_kl == 0.03


@pytest.mark.parametrize("options", [{}, {"use_sde": True}])
@pytest.mark.parametrize(("noise", "std"), [(0, 25_000 / 4), (9000, 9000)])
def test_the_spread_suits_the_data(options, noise, std):
    model = NPG("MlpPolicy", plant(), seed=0, **options).imitate(plant_log(noise))
    normal = model.policy.get_distribution(th.as_tensor(np.array(plant()._pool))).distribution
    assert np.exp(np.log(to_numpy(normal.scale)).mean()) == pytest.approx(std, rel=0.2)


def test_the_critic_learns_where_there_are_rewards_and_only_there():
    log, readings = plant_log(), th.as_tensor(np.array(plant()._pool))
    model = NPG("MlpPolicy", plant(), gamma=0.9, seed=0).imitate(log)
    np.testing.assert_allclose(to_numpy(model.policy.predict_values(readings)), 10, atol=0.1)
    model = NPG("MlpPolicy", plant(), seed=0).imitate(log[["episode", "observation", "action"]])
    assert_follows_the_controller(model)
    assert not model.policy.predict_values(readings).any()
    np.testing.assert_allclose(to_numpy(model.learn(2048).policy.predict_values(readings)), 200, rtol=0.01)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_the_replay_buffer_gets_the_teachers_steps(n_envs):
    log = plant_log()
    model = PathwisePG("MlpPolicy", make_vec_env(plant, n_envs), gamma=0.5, seed=0).imitate(log)
    buffer, rows = model.replay_buffer, slice(500 // n_envs)
    assert buffer.size() * n_envs == 500
    for stored, name in ((buffer.observations, "observation"), (buffer.next_observations, "next_observation")):
        np.testing.assert_array_equal(stored[rows].swapaxes(0, 1).reshape(500, 2), np.stack(log[name]))
    np.testing.assert_allclose(25_000 * (buffer.actions[rows, :, 0].T.ravel() + 1), np.hstack(log["action"]), atol=0.1)
    np.testing.assert_array_equal(buffer.timeouts[rows].T.ravel(), log["truncated"])
    values = model.critic(th.as_tensor(buffer.observations[rows, 0]), th.as_tensor(buffer.actions[rows, 0]))
    np.testing.assert_allclose(to_numpy(values[0]), 2, atol=0.15)


def test_without_rewards_pathwise_takes_no_random_step_and_its_critics_learn_first():
    log, env = plant_log()[["episode", "observation", "action"]], plant(lambda _, action: action[0])
    model = PathwisePG("MlpPolicy", env, learning_starts=100, seed=0).imitate(log)
    before = model.actor.mu[-1].weight.clone()
    assert th.equal(model.learn(280).actor.mu[-1].weight, before)
    wanted = [controller(one).clip(0, 50_000) for one in model.replay_buffer.observations[:100, 0]]
    assert np.abs(np.subtract(env.actions[:100], wanted)).mean() < 4000
    assert not th.equal(model.learn(100, reset_num_timesteps=False).actor.mu[-1].weight, before)


def test_pathwise_comes_to_read_an_input_that_the_log_held_still():
    log = plant_log()[["episode", "observation"]]
    log["observation"] = [np.float32([one[0], 310]) for one in log["observation"]]
    log["action"] = [controller(one).clip(0, 50_000) for one in log["observation"]]
    model = PathwisePG("MlpPolicy", plant(lambda one, _: one[1] - 310), gamma=0.0, seed=0).imitate(log)
    before = model.predict(readings := np.float32([[300, 290], [300, 330]]), deterministic=True)[0]
    np.testing.assert_allclose(model.learn(440).predict(readings, deterministic=True)[0], before, atol=300)
    assert np.diff(to_numpy(model.critic(th.as_tensor(readings), th.zeros(2, 1))[0]).ravel()) > 20


def test_pathwise_refuses_an_extractor_that_its_critics_would_move():
    options = {"share_features_extractor": True}
    model = PathwisePG(
        "MultiInputPolicy", Sampled(spaces.Dict(jobs=spaces.Sequence(KELVIN)), WATTS), policy_kwargs=options
    )
    with pytest.raises(ValueError, match="share_features_extractor=False"):
        model.imitate(lambda _: [0], 100)


def test_values_are_exact_with_ends_cuts_and_absent_agents():
    model = NPG("MlpPolicy", Shifts(), gamma=0.5, seed=0).imitate(lambda _: 1, env_steps=600)
    np.testing.assert_allclose(to_numpy(model.policy.predict_values(th.arange(5))).ravel(), VALUES, atol=0.4)
    assert model.imitation.n_steps < model.imitation.env_steps == 600


@pytest.mark.parametrize("kind", [NPG, PathwisePG])
def test_a_function_is_played_and_then_labels_the_learners_states(kind):
    asked = []
    model = kind("MlpPolicy", env := plant(), seed=0).imitate(lambda one: asked.append(one) or controller(one), 400)
    assert_follows_the_controller(model)
    assert model.imitation.env_steps == len(env.actions) == len(asked) == 400
    differences = np.abs(np.array([controller(one) for one in asked]).clip(0, 50_000) - env.actions).ravel()
    assert differences[:200].max() < 0.01 < 100 < differences[200:].mean()


def test_dagger_recovers_where_cloning_has_seen_nothing():
    env = gym.make("CartPole-v1")
    model = NPG("MlpPolicy", env, seed=0).imitate(
        lambda one: int(one[2] + 0.5 * one[3] + 0.02 * one[0] + 0.1 * one[1] > 0)
    )
    assert evaluate_policy(model, model.get_env(), 3)[0] == 500
    assert model.imitation.wrong_share < 0.1


@pytest.mark.parametrize("kind", [NPG, PPO])
def test_a_model_teaches_mixed_actions(kind):
    teacher = kind("MlpPolicy", FlattenSpaces(env := Sampled()), seed=0)
    randomize(teacher.policy, 0.2)
    model = NPG("MlpPolicy", Sampled(), seed=0).imitate(teacher, 600)
    wrapped = FlattenSpaces(env)
    for one in env._pool:
        wrapped.reset()
        wrapped.step(teacher.predict(one, deterministic=True)[0])
    actions, _ = model.predict(np.array(env._pool), deterministic=True)
    assert np.mean(actions["mode"] == [one["mode"] for one in env.actions]) > 0.9
    assert np.abs(actions["power"] - [one["power"] for one in env.actions]).mean() < 2


def fixed(observation):
    gear = int(observation["robot"]["joints"][0, 0] > 100)
    arm = (np.float32([12, 12 + 4 * (len(observation["jobs"]) > 2)]), np.int8([1, 0]))
    return {"arm": arm, "gears": np.array([1 + gear, 0]), "mode": -1, "notch": np.array([4 * gear])}


@pytest.mark.parametrize("source", ["function", "log", "text"])
def test_nested_sets_and_every_kind_of_action(source, tmp_path):
    env, teacher = Sampled(NESTED, MIXED), fixed
    if source != "function":
        teacher = played(env, fixed, 80).drop(columns="next_observation")
    if source == "text":
        teacher.to_csv(tmp_path / "log.csv")
        teacher = pd.read_csv(tmp_path / "log.csv")
    model = NPG("MultiInputPolicy", env, seed=0).imitate(teacher, 400)
    found, wanted = (
        [spaces.flatten(MIXED, act(one)) for one in env._pool]
        for act in (lambda one: model.predict(one, deterministic=True)[0], fixed)
    )
    assert np.mean(np.abs(np.subtract(found, wanted)) < 0.9) > 0.98


def test_masks_hold_and_a_teacher_that_breaks_them_is_refused():
    env = MaskInObservation(HYBRID, spaces.MultiBinary(3), mode=lambda action: action["mode"])
    model = NPG("MultiInputPolicy", env, seed=0)
    model.imitate(lambda one: {"mode": one["action_mask"].argmax(), "power": [5]}, 200)
    assert model.imitation.wrong_share == 0
    with pytest.raises(ValueError, match="mask forbids"):
        model.imitate(lambda _: {"mode": 0, "power": [5]})


@pytest.mark.parametrize("path", ["NumPy", "torch"])
def test_memory_learns_what_one_observation_does_not_tell(path):
    cues = np.random.default_rng(0).integers(2, size=200).repeat(4)
    times = np.arange(800) % 4
    log = pd.DataFrame({"episode": np.arange(800) // 4, "observation": np.where(times, 2, cues), "action": cues})
    given = {"observation_space": spaces.Discrete(3), "action_space": spaces.Discrete(2)}
    assert on_path(path, NPG("MlpLstmPolicy", None, seed=0, **given)).imitate(log).imitation.wrong_share == 0
    assert NPG("MlpPolicy", None, seed=0, **given).imitate(log).imitation.wrong_share > 0.2


@pytest.mark.parametrize("kind", [NPG, PathwisePG])
def test_without_an_env_the_policy_can_be_saved_and_exported(kind, tmp_path):
    model = kind("MlpPolicy", None, observation_space=KELVIN, action_space=WATTS, seed=0).imitate(plant_log())
    model.save(tmp_path / "model")
    assert_follows_the_controller(kind.load(tmp_path / "model"))
    model.export(tmp_path / "policy.pt2")
    readings = np.float32([[300, 310]] * 2)
    exported = th.export.load(tmp_path / "policy.pt2").module()(th.as_tensor(readings))
    np.testing.assert_allclose(to_numpy(exported), model.predict(readings, deterministic=True)[0], rtol=1e-4)
    with pytest.raises(ValueError, match="needs an env"):
        model.imitate(controller)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_dataset_of_minaris_data_collector(tmp_path, monkeypatch):
    pytest.importorskip("jax", reason="Minari's DataCollector needs it")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    played(collector := minari.DataCollector(gym.make("Pendulum-v1", max_episode_steps=20)), lambda one: one[1:2], 20)
    model = NPG("MlpPolicy", "Pendulum-v1", seed=0).imitate(collector.create_dataset("swing-v0"))
    assert model.predict(np.float32([0.8, 0.6, 0]), deterministic=True)[0] == pytest.approx(0.6, abs=0.15)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda log: log.assign(action=log["action"] * 2), r"Row \d+ .*which is not in Box"),
        (lambda log: log.assign(action=[[1, 2]] * len(log)), "The log's actions, such as"),
        (lambda log: log.assign(reward=log["reward"].where(log.index != 7)), "Row 7 .* 'reward'"),
        (lambda log: log.assign(observation=1, next_observation=1), "The log's observations, such as"),
        (lambda log: log.drop(columns="action"), "no column 'action'"),
        (lambda log: log[:10], "at least 20 steps"),
        (lambda log: "log.csv", "Read a file with pandas"),
        (lambda log: lambda one: [1, 2], "must return one action"),
        (lambda log: lambda one: [np.nan], "NaN"),
        (lambda log: NPG("MlpPolicy", "CartPole-v1"), "The teacher acts in Discrete"),
    ],
)
def test_a_faulty_teacher_is_refused_before_anything_changes(spoil, message):
    before = snapshot(model := NPG("MlpPolicy", plant()))
    with pytest.raises((ValueError, TypeError), match=message):
        model.imitate(spoil(plant_log()))
    assert same(before, snapshot(model))
    assert model.imitation is None


def test_a_normaliser_is_refused():
    with pytest.raises(ValueError, match="no VecNormalize"):
        NPG("MlpPolicy", VecNormalize(make_vec_env(plant))).imitate(controller)


def test_discrete_choices_are_still_explored():
    model = NPG("MlpPolicy", "CartPole-v1", seed=0).imitate(lambda one: int(one[2] > 0), 1000)
    states = np.random.default_rng(0).normal(0, 0.1, (500, 4)).astype(np.float32)
    assert np.mean(model.predict(states, deterministic=True)[0] == (states[:, 2] > 0)) > 0.9
    assert 0.03 < model.action_probabilities(states).min(1).mean() < 0.2


@pytest.mark.parametrize("has_env", [True, False])
def test_images_with_their_channels_last(has_env):
    env = Sampled(spaces.Box(0, 255, (5, 6, 3), np.uint8), spaces.Discrete(2))
    log = played(env, lambda image: int(image[0, 1, 2] > 127), 80)
    given = {"env": env} if has_env else {"observation_space": env.observation_space, "action_space": env.action_space}
    model = NPG("MlpPolicy", seed=0, **given).imitate(log)
    model.set_env(env)
    assert np.mean(model.predict(np.stack(log["observation"]), deterministic=True)[0] == log["action"]) > 0.95


@pytest.mark.parametrize("mask", [{"valve": [0, 1], "gear": [1, 0]}, {"valve": [0, 1]}])
def test_a_logs_masks_go_by_their_keys(mask):
    space = spaces.Dict(gear=spaces.Discrete(2), valve=spaces.Discrete(2))
    log = played(env := Sampled(KELVIN, space), lambda _: {"gear": 0, "valve": 1}, 10)
    NPG("MlpPolicy", env).imitate(log := log.assign(action_mask=[mask] * len(log)))
    with pytest.raises(ValueError, match="which its action_mask forbids"):
        NPG("MlpPolicy", env).imitate(log.assign(action=[{"gear": 1, "valve": 0}] * len(log)))


@pytest.mark.parametrize("entity", [KELVIN, spaces.Dict(size=KELVIN)])
def test_empty_stacks_and_a_log_without_the_critics_part(entity, tmp_path):
    env = Sampled(spaces.Dict(jobs=spaces.Sequence(entity, stack=True), truth=KELVIN), spaces.Discrete(2))
    for observation in env._pool[::2]:
        observation["jobs"] = gym.vector.utils.create_empty_array(entity, 0)
    options = {"seed": 0, "policy_kwargs": {"critic_only": ["truth"]}}

    def teacher(observation):
        return int(n_rows(observation["jobs"]) > 0)

    log = played(env, teacher)[["episode", "observation", "action", "reward"]]
    log.assign(observation=[{"jobs": one["jobs"]} for one in log["observation"]]).to_csv(tmp_path / "log.csv")
    for source in (teacher, pd.read_csv(tmp_path / "log.csv")):
        assert NPG("MlpPolicy", env, **options).imitate(source, 200).imitation.wrong_share == 0


def test_large_actions_without_bounds_are_refused():
    with pytest.raises(ValueError, match="Give the space bounds"):
        NPG("MlpPolicy", Sampled(KELVIN, spaces.Box(0, np.inf, (1,)))).imitate(controller)


def test_no_step_is_held_out_after_it_was_fitted_to(monkeypatch):
    splits = []

    def recording(network, inputs, targets, held_out, *rest):
        splits.append(held_out)
        return fitting.fit(network, inputs, targets, held_out, *rest)

    monkeypatch.setattr("sb3_ac_family.core.imitating.fit", recording)
    NPG("MlpPolicy", plant(), seed=0).imitate(controller, env_steps=400)
    assert len(splits) > 1
    for split in splits:
        np.testing.assert_array_equal(split, splits[-1][: len(split)])
