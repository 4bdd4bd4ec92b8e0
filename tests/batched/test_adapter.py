"""`GymVecEnv` as SB3 meets it, and the defaults that follow the number of envs."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics, TransformReward
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_ac_family import A3C, NPG, GymVecEnv, MCControl, MCExploringStarts, PathwisePG, QActorCritic
from sb3_ac_family.adapters import batched
from sb3_ac_family.core import construction
from sb3_ac_family.envs import FiniteMDPVecEnv, TorchCartPole, TorchPendulum
from tests.batched.simulators import Tensors, each_mode, simulator
from tests.contract.case import for_cases
from tests.probes import Clock, Probe, Recorder, same, snapshot

IMAGE = spaces.Box(0, 255, (6, 6, 3), np.uint8)


class Succeeds(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return (
            observation,
            reward,
            terminated,
            truncated,
            {"time": self.env.time} | ({"is_success": True} if truncated else {}),
        )


@each_mode
@pytest.mark.parametrize("tensors", [False, True])
def test_evaluation_and_callbacks_see_true_episodes(mode, tensors):
    def make():
        env = simulator([lambda: Succeeds(Clock(length=3, ending="truncated"))] * 2, mode)
        return Tensors(env) if tensors else env

    model = NPG("MlpPolicy", make(), n_steps=8)
    evaluation = EvalCallback(GymVecEnv(make()), eval_freq=8, verbose=0)
    steps = Recorder(lambda callback: (callback.locals["dones"][1], callback.locals["infos"][1]))
    model.learn(32, [evaluation, steps, StopTrainingOnMaxEpisodes(99)])
    assert (evaluation.last_mean_reward, set(evaluation._is_success_buffer)) == (3, {True})
    assert {(info["r"], info["l"]) for info in model.ep_info_buffer} == {(3, 3)}
    assert set(model.ep_success_buffer) == {True}
    endings = [info for done, info in steps.seen if done]
    assert {(info["time"], info["terminal_observation"], info["TimeLimit.truncated"]) for info in endings} == {
        (3, 3, True)
    }
    assert sum("episode" in info for _, info in steps.seen) == len(endings) == model._episode_num / 2
    assert evaluate_policy(model, model.get_env(), 6, return_episode_rewards=True) == ([3] * 6, [3] * 6)


@pytest.mark.parametrize("make", [partial(gym.make_vec, "CartPole-v1", 16), partial(FiniteMDPVecEnv, "Taxi-v4", 16)])
def test_no_dict_is_made_for_an_env_unless_a_callback_reads_it(make, monkeypatch):
    model, calls = NPG("MlpPolicy", make(), n_steps=8).learn(1), []
    monkeypatch.setattr(batched, "rows_of", lambda *arguments: calls.append(arguments))
    model.learn(4000, Recorder(lambda callback: callback.locals["rewards"]), reset_num_timesteps=False)
    assert model._episode_num > 0
    assert not calls


@pytest.mark.parametrize("make", [partial(gym.make_vec, "CartPole-v1", 4), partial(TorchPendulum, 4)])
def test_ppo_runs_on_it(make):
    model = PPO("MlpPolicy", GymVecEnv(make()), n_steps=256, batch_size=1024, n_epochs=1, device="cpu").learn(1)
    assert len(model.ep_info_buffer) >= 4


@for_cases(lambda case: case.algorithm not in (A3C, MCExploringStarts))
def test_load_set_env_copies_and_seeds(case, tmp_path):
    def make(n_envs=2):
        return simulator([case.env] * n_envs)

    first, second = (case.model(make()).learn(70) for _ in range(2))
    assert same(snapshot(first), snapshot(second))
    twin = copy.deepcopy(first)
    assert same(*(snapshot(model.learn(70, reset_num_timesteps=False)) for model in (first, twin)))
    first.set_env(make())
    first.save(tmp_path / "model")
    assert case.algorithm.load(tmp_path / "model", make(3)).learn(70).n_envs == 3


@each_mode
@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize(
    "space",
    [spaces.Dict(cell=spaces.Discrete(3, start=1), view=IMAGE), spaces.Tuple([spaces.MultiDiscrete([[2, 3]]), IMAGE])],
    ids=["Dict", "Tuple"],
)
def test_observations_with_parts(space, mode, tensors):
    env = simulator([partial(Probe, space, length=2, ending="truncated")] * 2, mode)
    model = NPG("MultiInputPolicy", Tensors(env) if tensors else env, n_steps=2, n_critic_updates=1).learn(1)
    key = "view" if isinstance(space, spaces.Dict) else 1
    last = [member.observations[2][key].transpose(2, 0, 1) for member in env.unwrapped.envs]
    np.testing.assert_array_equal(model.trajectory.cut_observations()[str(key)], last)


def test_an_async_vector_env():
    env = gym.make_vec("Taxi-v4", 2, "async", max_episode_steps=5)
    model = MCControl("TabularPolicy", env, seed=0).learn(100)
    assert model.n_episodes == 20
    assert model.get_env().get_attr("s", 1) == [model._last_obs[1]]
    env.close()


def test_refusals():
    with pytest.raises(ValueError, match="A3C takes no Gymnasium vector env"):
        A3C("MlpPolicy", gym.make_vec("CartPole-v1", 2))
    with pytest.raises(ValueError, match="only a bare SyncVectorEnv"):
        MCExploringStarts("TabularPolicy", simulator([partial(gym.make, "FrozenLake-v1")]))
    silent = TorchCartPole(8)
    silent.metadata = {}
    with pytest.raises(ValueError, match="states no autoreset mode"):
        NPG("MlpPolicy", silent).learn(8)


@pytest.mark.parametrize("kind", [NPG, PathwisePG])
def test_a_time_limit_without_its_last_observation_is_refused(kind):
    class Forgetful(TorchPendulum):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    with pytest.raises(ValueError, match="final_obs"):
        kind("MlpPolicy", Forgetful(2)).learn(500)


def test_the_mode_that_another_env_left_in_the_shared_metadata_is_not_believed(monkeypatch):
    monkeypatch.setitem(gym.vector.VectorEnv.metadata, "autoreset_mode", AutoresetMode.SAME_STEP)
    env = gym.make_vec("CartPole-v1", 2)
    env.metadata = gym.vector.VectorEnv.metadata
    assert NPG("MlpPolicy", env, n_steps=99).learn(1).trajectory.notes["idle"].any()


def test_the_defaults_follow_the_envs_and_given_values_stay(tmp_path):
    def sizes(model):
        return model.n_steps, model.sub_sampling_factor, model.n_critic_updates, model.batch_size

    many = gym.make_vec("CartPole-v1", 1024)
    assert sizes(NPG("MlpPolicy", "CartPole-v1")) == (2048, 2, 5, 256)
    assert sizes(NPG("MlpPolicy", many)) == (32, 32, 1, 512)
    model = NPG("MlpPolicy", "CartPole-v1", batch_size=99)
    model.n_critic_updates = 3
    model.save(tmp_path / "model")
    assert sizes(NPG.load(tmp_path / "model", many)) == (32, 32, 3, 99)
    assert sizes(NPG.load(tmp_path / "model", many, n_steps=4)) == (4, 4, 3, 99)
    pathwise = PathwisePG("MlpPolicy", TorchPendulum(4096)).learn(3 * 4096)
    assert pathwise._n_updates == 3 * 16


@pytest.mark.parametrize(("width", "n_envs", "wants_gpu"), [(64, 1, False), (512, 1, True), (64, 1024, True)])
def test_auto_chooses_the_device_by_the_work(width, n_envs, wants_gpu, monkeypatch):
    asked = []
    monkeypatch.setattr(construction, "get_device", lambda name: asked.append(name) or th.device("cpu"))
    NPG("MlpPolicy", gym.make_vec("CartPole-v1", n_envs), policy_kwargs={"net_arch": [width, width]})
    assert bool(asked) == wants_gpu


@pytest.mark.parametrize("kind", [NPG, QActorCritic])
def test_the_one_liner_learns_on_many_envs(kind):
    model = kind("MlpPolicy", gym.make_vec("CartPole-v1", 256), seed=0).learn()
    assert evaluate_policy(model, GymVecEnv(gym.make_vec("CartPole-v1", 8)), 8)[0] > 400


@each_mode
@pytest.mark.parametrize("tensors", [False, True])
def test_episodes_that_gymnasium_counts_are_logged_in_its_units(mode, tensors):
    env = RecordEpisodeStatistics(
        simulator([partial(Clock, length=5), partial(Probe, spaces.Discrete(6), length=7, reward=lambda *_: 1)], mode)
    )
    env = env if mode is AutoresetMode.DISABLED else TransformReward(env, lambda rewards: rewards / 10)
    model = NPG("MlpPolicy", Tensors(env, with_infos=False) if tensors else env, n_steps=32).learn(1)
    assert {(info["r"], info["l"]) for info in model.ep_info_buffer} == {(5, 5), (7, 7)}


def test_the_end_of_a_life_is_no_episode():
    class Lives(gym.Wrapper):
        def reset(self, **options):
            return (self.unwrapped.time, {}) if getattr(self.unwrapped, "time", 0) % 6 else self.env.reset(**options)

        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, observation % 2 == 0, truncated, info

    model = NPG("MlpPolicy", gym.vector.SyncVectorEnv([lambda: Lives(Monitor(Clock(length=6)))]), n_steps=12).learn(1)
    assert [(info["r"], info["l"]) for info in model.ep_info_buffer] == [(6, 6)] * 2
    assert evaluate_policy(model, model.get_env(), 2) == (6, 0)


def test_an_info_that_is_not_by_env_goes_to_each():
    class Summary(TorchCartPole):
        def step(self, actions):
            *answer, info = super().step(actions)
            return *answer, info | {"mean": answer[0].mean(0)}

    steps = Recorder(lambda callback: dict(callback.locals)["infos"][7]["mean"].shape)
    NPG("MlpPolicy", Summary(8), n_steps=2).learn(1, steps)
    assert steps.seen == [(4,)] * 2
