"""A run that is saved, loaded and finished has the weights of the run that was never interrupted, bit for bit."""

import copy
import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ac_family import A3C, NPG, REINFORCE, PathwisePG, QActorCritic
from sb3_ac_family.adapters.copies import EnvParts
from sb3_ac_family.envs import TorchCartPole
from tests.batched.simulators import simulator
from tests.contract.case import case_of, for_cases
from tests.masks.tasks import Masked
from tests.networks import VECTOR
from tests.probes import Probe, Recorder, same, snapshot

BOX = spaces.Box(-1, 1, (2,))


class Checkpoints(BaseCallback):
    """Saves at these calls, and at the second rollout's start and end."""

    def __init__(self, calls, bare):
        super().__init__()
        self.calls, self.bare, self.files, self.n_rollouts = calls, bare, [], 0

    def save(self):
        model, buffer = io.BytesIO(), None
        self.model.save(model)
        if isinstance(self.model, PathwisePG):
            self.model.save_replay_buffer(buffer := io.BytesIO())
        env = copy.deepcopy(self.bare) if self.bare else copy.deepcopy(EnvParts.of(self.training_env)).assembled()
        self.files.append((model, buffer, env))

    def _on_step(self):
        if self.n_calls in self.calls:
            self.save()
        return True

    def _on_rollout_start(self):
        self.n_rollouts += 1
        if self.n_rollouts == 2:
            self.save()

    def _on_rollout_end(self):
        if self.n_rollouts == 2:
            self.save()


def assert_resumes(model, budget, calls, bare=None):
    checkpoints = Checkpoints(calls, bare)
    expected = snapshot(model.learn(budget, checkpoints))
    assert len(checkpoints.files) >= len(calls)
    for number, (file, buffer, env) in enumerate(checkpoints.files):
        set_random_seed(number)
        file.seek(0)
        if number % 2 or isinstance(model, PathwisePG):
            loaded = type(model).load(file, env, force_reset=False)
        else:
            (loaded := type(model).load(file)).set_env(env, force_reset=False)
        if buffer:
            buffer.seek(0)
            loaded.load_replay_buffer(buffer)
        if loaded.num_timesteps <= budget:
            loaded.learn(budget - loaded.num_timesteps, reset_num_timesteps=False)
            assert same(snapshot(loaded), expected), f"from checkpoint {number}"
            assert [(e["r"], e["l"]) for e in loaded.ep_info_buffer] == [
                pytest.approx((e["r"], e["l"])) for e in model.ep_info_buffer
            ]


def task(case):
    return case.env(VECTOR if case.has_networks else None, length=5, ending="truncated")


@for_cases()
@pytest.mark.parametrize("seed", [0, None])
def test_from_any_moment(case, seed):
    env, budget = task(case), 600 if case.algorithm.__name__ == "TDLambdaActorCritic" else 100
    assert_resumes(case.model(env, seed=seed), budget, {1, 15, 32, 43, budget - 21, budget}, bare=env)


@for_cases(lambda case: case.algorithm.__name__ not in ("A3C", "MCExploringStarts"))
def test_on_a_simulator_that_spends_steps_on_resets(case):
    env = simulator([lambda n=n: case.env(length=n, ending="truncated") for n in (2, 3)])
    assert_resumes(case.model(env), 120, {2, 3, 29, 32}, bare=env)


@for_cases()
def test_between_calls(case):
    model = case.model(task(case)).learn(37)
    saver = Checkpoints((), None)
    saver.init_callback(model)
    saver.save()
    file, buffer, env = saver.files[0]
    loaded = case.algorithm.load(io.BytesIO(file.getvalue()), env, force_reset=False)
    if buffer:
        loaded.load_replay_buffer(io.BytesIO(buffer.getvalue()))
    assert same(*(snapshot(one.learn(50, reset_num_timesteps=False)) for one in (model, loaded)))


@pytest.mark.parametrize("kind", [NPG, REINFORCE, QActorCritic, A3C])
def test_with_memory_masks_and_a_schedule_that_is_a_function(kind):
    env = Masked(Probe(VECTOR, spaces.Discrete(3), length=7, ending="truncated"))
    model = kind("MlpLstmPolicy", env, n_steps=10, learning_rate=lambda p: 0.01 * np.sin(p + 0.1), seed=0)
    assert_resumes(model, 50, {7, 13, 30})


@pytest.mark.parametrize(
    "options", [{"use_sde": True, "sde_sample_freq": 4}, {"rollout_buffer_class": RolloutBuffer}], ids=str
)
def test_npgs_options(options):
    assert_resumes(NPG("MlpPolicy", make_vec_env(partial(Probe, VECTOR, BOX), 2), n_steps=10, **options), 60, {3, 14})


@pytest.mark.parametrize("kind", [NPG, REINFORCE])
def test_on_tensors(kind):
    env = TorchCartPole(3)
    assert_resumes(kind("MlpLstmPolicy", env, n_steps=12, seed=0), 150, {5, 30}, bare=env)


@pytest.mark.parametrize("variant", ["n-step", "HER", "VecNormalize", "episodes"])
def test_replay_with_noise(variant):
    case, env = case_of("PathwisePG"), Probe(VECTOR, BOX, length=7, ending="truncated")
    options = {"n-step": {"n_steps": 3}, "episodes": {"train_freq": (2, "episode")}}.get(variant, {})
    if variant == "HER":
        env = gym.wrappers.TimeLimit(BitFlippingEnv(2, continuous=True, max_steps=4), 4)
        options = {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}
    env = VecNormalize(make_vec_env(lambda: env)) if variant == "VecNormalize" else env
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
    assert_resumes(case.model(env, action_noise=noise, **options), 70, {10, 35, 38})


def test_with_the_file_of_a_vec_normalize(tmp_path):
    inner = []
    copies = Recorder(lambda callback: callback.n_calls == 13 and inner.append(copy.deepcopy(env.venv)))
    env, checkpoints = (
        VecNormalize(make_vec_env(partial(Probe, VECTOR, length=9))),
        CheckpointCallback(13, tmp_path, save_vecnormalize=True),
    )
    model = NPG("MlpPolicy", env, n_steps=16, seed=0).learn(48, [checkpoints, copies])
    env = VecNormalize.load(tmp_path / "rl_model_vecnormalize_13_steps.pkl", inner[0])
    loaded = NPG.load(tmp_path / "rl_model_13_steps", env, force_reset=False).learn(35, reset_num_timesteps=False)
    assert same(snapshot(loaded), snapshot(model))


def test_a_rollout_is_stored_only_while_it_is_under_way():
    checkpoints, file = Checkpoints({1000}, None), io.BytesIO()
    model = NPG("MlpPolicy", Probe(spaces.Box(0, 1, (100,))), n_steps=1024, policy_kwargs={"net_arch": []})
    model.learn(1, checkpoints).save(file)
    assert len(file.getvalue()) < 40_000 < 400_000 < len(checkpoints.files[0][0].getvalue())


@for_cases()
def test_a_fresh_env_begins_new_episodes(case):
    checkpoints = Checkpoints({2}, None)
    case.model(case.clock()).learn(8, checkpoints)
    loaded = case.algorithm.load(io.BytesIO(checkpoints.files[0][0].getvalue()), case.clock())
    assert {info["l"] for info in loaded.learn(40, reset_num_timesteps=False).ep_info_buffer} == {4}
