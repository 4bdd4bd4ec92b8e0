"""Right results."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv

import sb3_ac_family
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from tests.contract.case import all_cases, for_cases
from tests.probes import Clock, Recorder, same, snapshot, weights

DISCRETE, BOX = spaces.Discrete(3, start=-1), spaces.Box(10, 20, (1,))
ForkedEnvs = partial(SubprocVecEnv, start_method="fork")


def test_every_public_algorithm_has_a_case():
    public = [getattr(sb3_ac_family, name) for name in sb3_ac_family.__all__]
    algorithms = {item for item in public if isinstance(item, type) and issubclass(item, FamilyAlgorithm)}
    assert algorithms <= {case.algorithm for case in all_cases()}
    assert all(issubclass(algorithm, OnPolicyAlgorithm | OffPolicyAlgorithm) for algorithm in algorithms)


@for_cases(lambda case: case.takes(DISCRETE) and case.bandit_steps)
def test_discrete_spaces_that_start_off_zero(case):
    def reward(observation, action):
        return float(action == (-1 if observation == 5 else 1))

    model = case.model(case.env(spaces.Discrete(2, start=5), DISCRETE, reward=reward, length=1))
    model.learn(case.bandit_steps)
    assert model.predict(np.array([5, 6]), deterministic=True)[0].tolist() == [-1, 1]
    assert model.policy.predict(5, deterministic=True)[0] == -1
    assert set(model.predict(np.full(50, 5))[0]) <= {-1, 0, 1}


@for_cases(lambda case: case.takes(BOX))
def test_box_actions_far_from_zero(case):
    env = case.env(spaces.Discrete(1), BOX, reward=lambda _, action: -(((action[0] - 17) / 5) ** 2), length=1)
    recorder = Recorder(lambda callback: float(callback.locals["actions"][0, 0]))
    model = case.model(env).learn(case.bandit_steps, recorder)
    assert min(recorder.seen[:100]) < 12
    assert max(recorder.seen[:100]) > 18
    assert model.predict(0, deterministic=True)[0] == pytest.approx([17], abs=1)


@for_cases(lambda case: case.takes(DISCRETE))
def test_blackjack_as_it_comes(case):
    evaluation = EvalCallback(gym.make("Blackjack-v1"), eval_freq=50, n_eval_episodes=3, warn=False, verbose=0)
    model = case.model("Blackjack-v1").learn(128, evaluation)
    action, _ = model.predict((20, 10, 0))
    assert action.shape == ()
    assert action in (0, 1)
    assert -1 <= evaluation.last_mean_reward <= 1
    for env in (gym.make("Blackjack-v1"), model.get_env()):
        assert -1 <= evaluate_policy(model, env, 3, warn=False)[0] <= 1


@for_cases()
def test_integer_rewards_through_subprocesses(case):
    def trained(vec_env_cls):
        env = case.envs(1, vec_env_cls, kind=Clock, ending="truncated")
        model = case.model(env, gamma=0.9).learn(96)
        env.close()
        return weights(model)

    assert same(trained(None), trained(ForkedEnvs))


@for_cases(lambda case: case.has_networks)
def test_a_falling_rate_stays_above_zero(case):
    asked = []
    model = case.model(learning_rate=lambda remaining: asked.append(remaining) or 1e-3 * remaining)
    model.learn(101)
    assert all(0 <= remaining <= 1 for remaining in asked)
    assert 0 < model.logger.name_to_value["train/learning_rate"] < 1e-3


@for_cases()
def test_a_stopped_run_resumes_where_it_was(case):
    model = case.model(case.env(kind=Clock, length=50))
    model.learn(1000, Recorder(stop_at=7))
    assert model.num_timesteps == 7
    recorder = Recorder(lambda callback: int(callback.locals["new_obs"][0]), stop_at=2)
    model.learn(1000, recorder, reset_num_timesteps=False)
    assert model.num_timesteps == 9
    assert recorder.seen == [8, 9]


@for_cases()
def test_same_seed_same_parameters_whatever_is_built_in_between(case):
    alone = case.model(seed=3).learn(96)
    disturbed = case.model(seed=3)
    A2C("MlpPolicy", "CartPole-v1", seed=9, device="cpu")
    case.model(seed=4).learn(32)
    disturbed.learn(96)
    assert same(snapshot(alone), snapshot(disturbed))
    assert not same(snapshot(alone), snapshot(case.model(seed=4).learn(96)))


@for_cases(lambda case: case.has_networks)
def test_policy_kwargs_are_left_unchanged(case):
    policy_kwargs = {"net_arch": [8], "optimizer_kwargs": {"weight_decay": 0.0}, "features_extractor_kwargs": {}}
    original = copy.deepcopy(policy_kwargs)
    case.model(policy_kwargs=policy_kwargs).learn(64)
    assert policy_kwargs == original
