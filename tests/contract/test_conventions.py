"""SB3's conventions."""

import multiprocessing

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from tests.contract.case import for_cases
from tests.networks import DEVICE, needs_gpu
from tests.probes import Recorder, same, weights

VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}
COUNTABLE = {
    "MultiDiscrete": spaces.MultiDiscrete([2, 3], start=[-1, 4]),
    "MultiBinary": spaces.MultiBinary(3),
    "Tuple": spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiBinary(2)]),
    "Dict": spaces.Dict(a=spaces.Discrete(2, start=-3), b=spaces.MultiDiscrete([2, 2])),
}
with_networks = for_cases(lambda case: case.has_networks)


def learns_and_predicts(model):
    before = weights(model)
    model.learn(64)
    assert not same(weights(model), before)
    single, _ = model.predict(model.observation_space.sample())
    assert single.shape == model.action_space.shape
    assert model.action_space.contains(single)
    batch, state = model.predict(model.get_env().reset(), deterministic=True)
    assert batch.shape == (model.n_envs, *model.action_space.shape)
    assert state is None


@for_cases()
@pytest.mark.parametrize("name", COUNTABLE)
def test_countable_observations(case, name):
    policy = "MultiInputPolicy" if name == "Dict" and case.has_networks else None
    learns_and_predicts(case.model(case.envs(2, observation_space=COUNTABLE[name]), policy))


@with_networks
@pytest.mark.parametrize(
    ("policy", "space", "policy_kwargs"),
    [
        ("MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64), {}),
        ("CnnPolicy", IMAGE, SMALL_CNN),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, vector=VECTOR), {}),
        ("MultiInputPolicy", spaces.Tuple([IMAGE, VECTOR]), {}),
    ],
    ids=["matrix", "image", "Dict", "Tuple"],
)
def test_continuous_observations(case, policy, space, policy_kwargs):
    env = case.env(space, ending="truncated")
    learns_and_predicts(case.model(env, policy, policy_kwargs=policy_kwargs))


@with_networks
def test_every_action_space_that_the_class_lists(case):
    for space in (
        spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]]),
        spaces.MultiBinary([2, 2]),
        spaces.Box(np.array([[0.1, -7]]), np.array([[0.3, 900]]), dtype=np.float64),
    ):
        if case.takes(space):
            learns_and_predicts(case.model(case.envs(2, action_space=space)))


@with_networks
def test_frame_stacking_and_normalisation(case):
    env = VecFrameStack(case.envs(2, observation_space=VECTOR, ending="truncated"), 2)
    learns_and_predicts(case.model(env))
    try:
        model = case.model(VecNormalize(case.envs(2, observation_space=VECTOR, ending="truncated")))
    except ValueError as error:
        assert "VecNormalize" in str(error)  # noqa: PT017 (a refusal by name keeps the contract too)
    else:
        learns_and_predicts(model)
        assert model.get_vec_normalize_env().obs_rms.count > 64


@for_cases()
def test_deterministic_predictions_repeat(case):
    model = case.model().learn(64)
    observations = np.tile(np.arange(3), 20)
    assert same(model.predict(observations, deterministic=True), model.predict(observations, deterministic=True))


@for_cases()
def test_callbacks_see_every_step(case, tmp_path):
    names = ("new_obs", "actions", "rewards", "dones", "infos")
    recorder = Recorder(lambda callback: [len(callback.locals[name]) for name in names])
    evaluation = EvalCallback(case.envs(1), eval_freq=16, n_eval_episodes=2, verbose=0)
    model = case.model(case.envs(2)).learn(128, [recorder, evaluation, CheckpointCallback(32, str(tmp_path))])
    assert recorder.n_calls * 2 == model.num_timesteps
    assert recorder.seen == [[2] * 5] * recorder.n_calls
    assert np.isfinite(evaluation.last_mean_reward)
    checkpoint = case.algorithm.load(tmp_path / "rl_model_64_steps", case.envs(2))
    assert checkpoint.learn(64, reset_num_timesteps=False).num_timesteps >= 128


class Keys(KVWriter):
    def __init__(self):
        self.seen = {}

    def write(self, key_values, key_excluded, step=0):
        self.seen |= key_values


@for_cases()
def test_logger_keys(case):
    model, keys = case.model(), Keys()
    model.set_logger(Logger(None, [keys]))
    model.learn(2048 if not case.has_networks else 160, log_interval=1)
    assert {"rollout/ep_rew_mean", "time/fps", "time/total_timesteps"} <= keys.seen.keys()
    assert keys.seen["rollout/ep_len_mean"] == 4
    assert any(key.startswith("train/") for key in keys.seen | model.logger.name_to_value)


@for_cases()
def test_progress_bar_and_tensorboard(case, tmp_path, capsys):
    case.model(tensorboard_log=str(tmp_path)).learn(64, progress_bar=True)
    assert "100%" in "".join(capsys.readouterr())
    assert list((tmp_path / f"{case.algorithm.__name__}_1").glob("events.*"))


@for_cases()
def test_set_env(case):
    model = case.model().learn(32)
    model.set_env(case.env(reward=lambda *_: 7.0))
    recorder = Recorder(lambda callback: float(callback.locals["rewards"][0]))
    model.learn(32, recorder, reset_num_timesteps=False)
    assert set(recorder.seen) == {7.0}
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        model.set_env(case.env(spaces.Discrete(9)))


class NormalizingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))

    def forward(self, observations):
        return self.layers(observations)


@with_networks
def test_custom_extractor_with_batch_norm(case):
    model = case.model(case.env(VECTOR), policy_kwargs={"features_extractor_class": NormalizingExtractor})
    extractor = next(module for module in model.policy.modules() if isinstance(module, NormalizingExtractor))
    linear, norm = extractor.layers
    start = linear.weight.detach().clone()
    model.predict(VECTOR.sample())
    assert not norm.running_mean.any()
    while_acting = Recorder(lambda _: norm.training)
    model.learn(300 if "TD" in case.algorithm.__name__ else 96, while_acting)  # Its actor waits for one rollout.
    assert not any(while_acting.seen)
    assert norm.running_mean.any()
    assert not th.equal(linear.weight, start)


class Frozen(th.optim.Optimizer):
    """Changes no weight, and counts its steps where other processes see them."""

    steps = multiprocessing.RawValue("i")

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        assert any(parameter.grad is not None for group in self.param_groups for parameter in group["params"])
        self.steps.value += 1


@with_networks
def test_custom_optimizer(case):
    Frozen.steps.value = 0
    case.model(policy_kwargs={"optimizer_class": Frozen}).learn(64)
    assert Frozen.steps.value > 0


@with_networks
@needs_gpu
def test_cuda(case, tmp_path):
    assert case.model().device.type == "cpu", "small networks are faster on the CPU"
    model = case.model(case.env(IMAGE), "CnnPolicy", device=DEVICE, policy_kwargs=SMALL_CNN)
    learns_and_predicts(model)
    assert model.policy.device.type == DEVICE
    model.save(tmp_path / "model")
    assert same(weights(case.algorithm.load(tmp_path / "model", device="cpu")), weights(model))
