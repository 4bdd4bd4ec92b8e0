"""Dict and Tuple actions, and Boxes without bounds."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import ClipAction
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ac_family import (
    A3C,
    NPG,
    REINFORCE,
    FlattenSpaces,
    MCControl,
    OffPolicyMCControl,
    PathwisePG,
    QActorCritic,
    TDLambdaActorCritic,
)
from tests.networks import both_paths, on_path, randomize
from tests.probes import same, weights
from tests.spaces.tasks import HYBRID, MIXED, VECTOR, Sampled, best_hybrid

ON_POLICY = [NPG, REINFORCE, QActorCritic, TDLambdaActorCritic, A3C]
OPTIONS = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Dict(way=spaces.Discrete(3, start=-1))])
BOXES = spaces.Dict(left=spaces.Box(10, 20, (1,)), right=spaces.Box(-3, -1, (1, 2), np.float64))


def short(kind, env, policy="MlpPolicy", **settings):
    return kind(policy, env, seed=0, **({"n_steps": 16} if kind in (NPG, QActorCritic) else {}) | settings)


@pytest.mark.parametrize("kind", ON_POLICY)
def test_every_class_learns_the_mode_and_the_power(kind):
    model = kind("MlpPolicy", Sampled(reward=best_hybrid), seed=0, gamma=0).learn(12_000)
    actions, _ = model.predict(np.float32([[0.7, 0], [-0.7, 0]]), deterministic=True)
    assert actions["mode"].tolist() == [2, 0]
    np.testing.assert_allclose(actions["power"].ravel(), [35, 15], atol=6)


@pytest.mark.parametrize("space", [MIXED, OPTIONS, BOXES])
@both_paths
def test_predict_gives_the_envs_own_structure(space, path, tmp_path):
    model = on_path(path, short(NPG, Sampled(action_space=space))).learn(32)
    assert model.action_space == space
    batch = np.float32([[0.1, 0.2], [0.9, -0.5], [0, 0]])
    assert all(space.contains(action) for action in [*model.predict(batch)[0], model.predict(batch[0])[0]])
    assert gym.vector.utils.batch_space(space, 3).contains(model.predict(batch)[0].parts)
    model.save(tmp_path / "model")
    first, second = (own.predict(batch, deterministic=True)[0] for own in (model, NPG.load(tmp_path / "model")))
    np.testing.assert_allclose(*([spaces.flatten(space, one) for one in own] for own in (first, second)), rtol=1e-5)


def test_the_kernel_samples_what_torch_does():
    envs = [Sampled(action_space=MIXED) for _ in range(2)]
    for path, env in zip(("NumPy", "torch"), envs, strict=True):
        model = on_path(path, short(NPG, env))
        randomize(model.policy)
        model.learn(16)
    np.testing.assert_allclose(*([spaces.flatten(MIXED, one) for one in env.actions] for env in envs), rtol=1e-4)


def test_a_new_policy_tries_each_option_and_whole_number_alike():
    NPG("MlpPolicy", env := Sampled(action_space=MIXED), seed=0, n_steps=3000).learn(1)
    for values, count in (([one["mode"] for one in env.actions], 3), ([one["notch"][0] for one in env.actions], 5)):
        np.testing.assert_allclose(
            np.unique(values, return_counts=True)[1] / 3000, np.full(count, 1 / count), atol=0.03
        )


@pytest.mark.parametrize("space", [HYBRID, OPTIONS])
def test_each_way_to_give_the_env_learns_the_same_weights(space):
    def make():
        return Sampled(action_space=space)

    envs = [make(), FlattenSpaces(make()), make_vec_env(make), gym.vector.SyncVectorEnv([make])]
    envs += [gym.vector.SyncVectorEnv([lambda: FlattenSpaces(make())])]
    models = [short(NPG, env).learn(32) for env in envs]
    assert all(same(weights(models[0]), weights(model)) for model in models[1:])
    models[0].set_env(FlattenSpaces(make()))
    models[1].set_env(make())


def test_sb3s_evaluations_take_the_actions_with_and_without_the_wrapper():
    def make():
        return Sampled(action_space=OPTIONS, reward=lambda _, action: action[0])

    model = short(NPG, make()).learn(32, EvalCallback(Monitor(make()), eval_freq=16, verbose=0))
    wanted = evaluate_policy(model, make_vec_env(make, 2, seed=0), 4)
    assert evaluate_policy(model, make_vec_env(make, 2, seed=0, wrapper_class=FlattenSpaces), 4) == wanted
    apart = make_vec_env(make, 2, seed=0, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    assert evaluate_policy(model, apart, 4) == wanted
    apart.close()


@pytest.mark.parametrize("space", [MIXED, OPTIONS, BOXES])
def test_ppo_acts_through_the_wrapper(space):
    PPO("MlpPolicy", FlattenSpaces(env := Sampled(action_space=space)), n_steps=64, n_epochs=1, seed=0).learn(64)
    assert np.ptp([spaces.flatten(space, action) for action in env.actions], axis=0).all()


def test_memory_workers_and_copies_go_on_with_mixed_actions():
    model = short(NPG, Sampled(action_space=MIXED), "MlpLstmPolicy").learn(32)
    twin = copy.deepcopy(model)
    assert same(*(weights(own.learn(32, reset_num_timesteps=False)) for own in (model, twin)))
    watcher = EvalCallback(Monitor(Sampled()), eval_freq=50, verbose=0)
    assert A3C("MlpPolicy", Sampled, n_workers=2, seed=0).learn(200, watcher)._n_updates > 0


@pytest.mark.parametrize("kind", [MCControl, OffPolicyMCControl])
def test_a_table_learns_the_best_combination(kind):
    def reward(observation, action):
        return action[0] == 5 + observation and action[1]["way"] == 1 - 2 * observation

    env = Sampled(spaces.Discrete(2), OPTIONS, reward)
    model = kind("TabularPolicy", env, seed=0, gamma=0).learn(1500)
    assert list(model.predict(np.array([0, 1]), deterministic=True)[0]) == [(5, {"way": 1}), (6, {"way": -1})]
    assert model.q_values.shape == (2, 6)
    assert model.predict(0, deterministic=True, action_masks=([0, 1], None))[0][0] == 6


def test_pathwise_learns_each_box():
    env = Sampled(VECTOR, BOXES, lambda _, action: -abs(action["left"][0] - 18) / 5 - abs(action["right"][0, 1] + 2.5))
    model = PathwisePG("MlpPolicy", env, seed=0, gamma=0, learning_starts=200, batch_size=32).learn(1000)
    action, _ = model.predict(np.zeros(2, np.float32), deterministic=True)
    assert (action["left"][0] / 5, action["right"][0, 1]) == pytest.approx((18 / 5, -2.5), abs=0.25)


@pytest.mark.parametrize("kind", [NPG, QActorCritic])
def test_actions_without_bounds_are_learned_on_a_scale_of_1(kind):
    env = ClipAction(Sampled(VECTOR, spaces.Box(-5, 5, (1,)), lambda _, action: -abs(action[0] - 1.6)))
    model = kind("MlpPolicy", env, seed=0, gamma=0, n_steps=100).learn(20_000)
    assert np.std(env.unwrapped.actions[:100]) == pytest.approx(0.6, abs=0.15)
    assert model.predict(np.zeros(2, np.float32), deterministic=True)[0] == pytest.approx(1.6, abs=0.3)


@pytest.mark.parametrize("high", [np.inf, np.finfo(np.float32).max])
def test_a_box_with_one_bound_keeps_to_it(high):
    NPG("MlpPolicy", env := Sampled(VECTOR, spaces.Box(3, high, (1,))), seed=0, n_steps=500).learn(1)
    assert min(env.actions) == 3
    assert np.median(env.actions) == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize(
    ("kind", "space", "settings", "message"),
    [
        (NPG, spaces.Dict(word=spaces.Text(3)), {}, "Text"),
        (MCControl, HYBRID, {}, "Discrete actions, or a Dict or Tuple of these"),
        (PathwisePG, HYBRID, {}, "Box of floats"),
        (PathwisePG, spaces.Box(-np.inf, np.inf, (1,)), {}, "finite"),
        (NPG, HYBRID, {"use_sde": True}, "use_sde"),
    ],
)
def test_what_cannot_be_served_is_named(kind, space, settings, message):
    with pytest.raises((AssertionError, ValueError), match=message):
        kind(next(iter(kind.policy_aliases)), Sampled(spaces.Discrete(2), space), **settings)
