"""A copy or a pickle of a model goes on exactly as the original would."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from tests.contract.case import case_of, each_policy_class, for_cases
from tests.probes import Recorder, same, snapshot

VECTOR, TORQUE = spaces.Box(-1, 1, (2,)), spaces.Box(-2, 2, (1,))


def assert_copies_go_on_alike(model, steps=32):
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    before = snapshot(model)
    after = snapshot(model.learn(steps, reset_num_timesteps=False))
    assert not same(after, before)
    for other in copies:
        assert same(snapshot(other), before), "it shares weights with the original"
        assert same(snapshot(other.learn(steps, reset_num_timesteps=False)), after)
    assert same(snapshot(model), after)


@for_cases()
@pytest.mark.parametrize("moment", ["new", "after a stop"])
def test_a_copy_at_any_point_between_calls(case, moment):
    model = case.model(case.env(length=5, ending="truncated"), verbose=1)
    if moment == "after a stop":
        model.learn(64, Recorder(stop_at=43))
    assert_copies_go_on_alike(model)


@for_cases()
@pytest.mark.filterwarnings("ignore:.*(take turns|Monitor)")
def test_a_copy_keeps_the_wrappers_of_its_env(case):
    envs = case.envs(2, observation_space=VECTOR if case.has_networks else None, length=5)
    envs = VecNormalize(VecFrameStack(envs, 2) if case.has_networks else VecMonitor(envs), norm_obs=case.has_networks)
    assert_copies_go_on_alike(case.model(envs).learn(64))


@for_cases()
def test_a_copy_made_in_a_callback_acts_on_where_its_env_is(case):
    def copied(callback):
        return copy.deepcopy(callback.model) if callback.n_calls == 12 else None

    taker = Recorder(copied, stop_at=12)
    case.model(case.clock(ending="truncated")).learn(64, taker)
    moves = Recorder(lambda c: (int(c.model._last_obs[0]), int(c.locals["new_obs"][0])))
    taker.seen[-1].learn(16, moves, reset_num_timesteps=False)
    assert all(after == (before + 1) % 4 for before, after in moves.seen)


def test_envs_in_other_processes_are_refused_and_go_on_working():
    case = case_of("NPG")
    model = case.model(SubprocVecEnv([case.env], "fork"))
    with pytest.raises(TypeError, match="SubprocVecEnv"):
        copy.deepcopy(model)
    model.learn(32).get_env().close()


class Mirrored(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(-latent_pi)


@each_policy_class
def test_a_copy_with_a_users_policy_class(case):
    assert_copies_go_on_alike(case.model(case.env(VECTOR, TORQUE), Mirrored).learn(32))


@pytest.mark.parametrize("options", [{"use_sde": True}, {"rollout_buffer_class": RolloutBuffer}], ids=["sde", "buffer"])
def test_a_copy_in_the_middle_of_a_rollout(options):
    case = case_of("NPG")
    assert_copies_go_on_alike(case.model(case.env(VECTOR, TORQUE), **options).learn(64, Recorder(stop_at=43)))


class Goals(gym.Wrapper):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


def test_a_copy_with_hindsight_replay_and_correlated_noise():
    case, noise = case_of("PathwisePG"), OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
    env = Goals(case.env(spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR)))
    model = case.model(env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, action_noise=noise).learn(42)
    copy.deepcopy(model).train(1)
    assert_copies_go_on_alike(model, steps=16)
