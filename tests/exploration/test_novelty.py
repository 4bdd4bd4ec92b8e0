"""The novelty bonus: what it prefers, when it is on, and that it stays out of everything else."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ac_family import A3C, NPG, REINFORCE, exact_return
from sb3_ac_family.maths.novelty import count_signals, novelty_advantages
from tests.probes import Probe, same, weights

CLASSES = pytest.mark.parametrize("algorithm", [NPG, REINFORCE, A3C])


def test_a_step_to_a_rare_state_has_the_higher_advantage_in_any_units():
    rng = np.random.default_rng(0)
    visited = rng.choice(3, (1000, 4), p=[0.8, 0.17, 0.03])
    bonus = novelty_advantages(np.eye(3)[visited], np.random.default_rng(1))
    common, between, rare = (bonus[:-1][visited[1:] == state].mean() for state in range(3))
    # Novelty is 1/√visits, so the gaps between the three stand in a known ratio.
    exact = np.bincount(visited.ravel()) ** -0.5
    assert (between - common) / (rare - common) == pytest.approx((exact[1] - exact[0]) / np.ptp(exact), abs=0.05)
    assert rare > common + 1
    assert all(abs(bonus[visited == state].mean()) < 0.02 for state in range(3)), "each state has its own baseline"
    scaled = np.eye(3)[visited] * [1e-4, 1, 1e4] + [7, -5e6, 0]
    np.testing.assert_allclose(novelty_advantages(scaled, np.random.default_rng(1)), bonus, atol=1e-6)
    np.testing.assert_allclose(novelty_advantages(th.tensor(scaled), np.random.default_rng(1)), bonus, atol=1e-6)
    assert not novelty_advantages(np.ones((100, 2, 3)), rng).any()


def test_what_counts_as_a_signal():
    efforts, never = np.random.default_rng(0).random(100), np.zeros(100, bool)
    two = np.isin(np.arange(100), (30, 60))
    assert count_signals(0 * efforts - 1, never, 0 * efforts) == 0
    assert count_signals(0 * efforts, two, 0 * efforts) == 0, "an end costs nothing where rewards are 0"
    assert count_signals(0 * efforts + 1, two, 0 * efforts) == 2
    assert count_signals(1e-6 * two, never, 0 * efforts) == 2
    assert count_signals(-0.1 * efforts, never, efforts) == 0
    assert count_signals(100 * two - 0.1 * efforts, never, efforts) == 2
    assert count_signals(efforts, never, 0 * efforts) > 40


@CLASSES
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_dense_rewards_get_no_bonus(algorithm, task):
    default, without = (algorithm("MlpPolicy", task, seed=0, **own).learn(600) for own in ({}, {"novelty_coef": 0}))
    assert same(weights(default), weights(without))


def test_the_bonus_is_in_no_reward_value_or_return_and_fades(tmp_path):
    model = NPG("MlpPolicy", Probe(spaces.Box(0, 1, (2,)), reward=lambda *_: 0.0), n_steps=128, seed=0).learn(128)
    assert model.logger.name_to_value["train/novelty_weight"] == 2
    assert model.logger.name_to_value["train/step_skipped"] == 0
    assert not any(getattr(model.rollout_buffer, name).any() for name in ("rewards", "returns", "advantages"))
    assert not model.policy.networks().critic(np.eye(2)).any()
    assert {info["r"] for info in model.ep_info_buffer} == {0}
    model = NPG("MlpPolicy", Probe(reward=lambda *_: 0.0), n_steps=128, seed=0).learn(512)
    assert model.logger.name_to_value["train/novelty_weight"] == 0


def test_a_file_remembers_that_the_rewards_were_found(tmp_path):
    NPG("MlpPolicy", "CartPole-v1", n_steps=256, seed=0).learn(256).save(tmp_path / "model")
    balanced = gym.wrappers.TimeLimit(gym.make("CartPole-v1"), 4)
    assert NPG.load(tmp_path / "model", balanced).learn(256).logger.name_to_value["train/novelty_weight"] == 0


def test_a_vector_envs_resets_are_no_signals():
    model = NPG("MlpPolicy", gym.make_vec("MountainCar-v0", 40), n_steps=210, n_critic_updates=0, seed=0).learn(1)
    assert model.logger.name_to_value["train/novelty_weight"] == 2


@pytest.mark.parametrize(
    ("space", "policy"),
    [
        (spaces.Dict(a=spaces.Discrete(3, start=2), b=spaces.Sequence(spaces.Box(0, 1, (2,)))), "MultiInputPolicy"),
        (spaces.Box(0, 1, (5, 5, 2), bool), "CnnPolicy"),
        (spaces.Box(0, 1, (2,)), "MlpLstmPolicy"),
    ],
)
@CLASSES
def test_any_observation_gets_it(algorithm, space, policy):
    model = algorithm(policy, Probe(space, reward=lambda *_: 0.0), n_steps=80, seed=0).learn(80)
    assert model.policy.action_net.weight.any()


def test_it_finds_the_flag_where_the_only_other_reward_is_a_cost_of_acting():
    def score(**options):
        model = NPG("MlpPolicy", make_vec_env("MountainCarContinuous-v0", 8, seed=0), seed=0, **options)
        return evaluate_policy(model.learn(20_000), make_vec_env("MountainCarContinuous-v0", 4, seed=1000), 4)[0]

    assert score(novelty_coef=0) < 1
    assert score() > 85


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("task", "steps", "least"),
    [("FrozenLake-v1", 100_000, 0.7), ("FrozenLake8x8-v1", 500_000, 0.5), ("Taxi-v4", 300_000, 7.85)],
)
def test_the_defaults_solve_tasks_with_rare_rewards(task, steps, least, seed):
    assert exact_return(NPG("MlpPolicy", task, seed=seed).learn(steps), task) > least
