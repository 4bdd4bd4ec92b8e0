"""A model gets its inputs in the units that it learned in, or there is a refusal."""

import argparse
import json
import zipfile
from contextlib import closing

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

import sb3_ac_family as family
from sb3_ac_family import NPG, evaluate_logged, exact_return, restore_normalization
from sb3_ac_family.inputs.models import inputs_of
from tests.networks import randomize


class Far(gym.Env):
    """Readings of about 100 ± 5."""

    action_space = spaces.Discrete(2)

    def __init__(self, bound=np.inf):
        self.observation_space = spaces.Box(-bound, bound, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(100, 5, 2).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.2, False, {}


def single():
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(Far()))


def pool(make=Far):
    return SyncVectorEnv([make] * 2)


ENVS = {
    "VecNormalize": lambda: VecNormalize(DummyVecEnv([Far] * 2)),
    "vector": lambda: wrappers.vector.RecordEpisodeStatistics(wrappers.vector.NormalizeObservation(pool())),
    "single": single,
    "dummy": lambda: DummyVecEnv([single] * 2),
    "subproc": lambda: SubprocVecEnv([single] * 2, "fork"),
    "sync": lambda: pool(single),
    "async": lambda: AsyncVectorEnv([single] * 2, context="fork"),
}
RAW = np.random.default_rng(0).normal(100, 5, (200, 2)).astype(np.float32)
LOG = pd.DataFrame(
    {"episode": range(200), "observation": list(RAW), "action": np.arange(200) % 2, "probability": 0.5, "reward": 1.0}
).assign(terminated=True)


def trained(env, kind=NPG):
    model = kind("MlpPolicy", env, seed=0, **{} if kind is DQN else {"n_steps": 256}).learn(256)
    randomize(model.policy, 0.3)
    return model


def value(policy):
    return evaluate_logged(LOG, policy)["value"].iloc[0]


def assert_learned_statistics(model):
    mean, std, _ = inputs_of(model).normalized[None]
    assert (mean, std) == (pytest.approx(100, abs=1), pytest.approx(5, abs=1))


@pytest.mark.parametrize("name", ENVS)
def test_the_statistics_go_wherever_the_model_does(name, tmp_path):
    path = tmp_path / "model"
    with closing(ENVS[name]()) as env:
        model = trained(env)
    model.save(path)  # After the env has closed.
    loaded = NPG.load(path)
    assert_learned_statistics(loaded)
    mean, std, _ = inputs_of(loaded).normalized[None]

    expected = model.predict((RAW - mean) / std, deterministic=True)[0]
    assert (expected != model.predict(RAW, deterministic=True)[0]).any()
    loaded.export(tmp_path / "policy.pt2")
    assert th.export.load(tmp_path / "policy.pt2").module()(th.as_tensor(RAW)).tolist() == expected.tolist()
    by_hand = value(lambda one: model.action_probabilities((one - mean) / std))
    assert [value(model), value(loaded)] == pytest.approx([by_hand] * 2)

    with closing(ENVS[name]()) as new:
        for env in (DummyVecEnv([Far] * model.n_envs), new):
            other = NPG("MlpPolicy", env)
            for move, arguments in [(NPG.load, (path, env)), (loaded.set_env, [env]), (other.set_parameters, [path])]:
                with pytest.raises(ValueError, match=r"learned under .*Normalize.*restore_normalization"):
                    move(*arguments)
        again = NPG.load(path, restore_normalization(loaded, new))
        assert value(again) == pytest.approx(by_hand)
        assert_learned_statistics(again.learn(8))


def test_a_normaliser_cannot_be_added_after_learning(tmp_path):
    NPG("MlpPolicy", DummyVecEnv([Far] * 2)).set_env(ENVS["VecNormalize"]())
    model = trained(DummyVecEnv([Far] * 2))
    model.save(tmp_path / "model")
    for name in ("VecNormalize", "vector", "dummy"):
        with pytest.raises(ValueError, match="learned on observations as they are"):
            model.set_env(ENVS[name]())
        with pytest.raises(ValueError, match="learned on observations as they are"):
            NPG.load(tmp_path / "model", ENVS[name]())


def test_a_model_without_an_env_takes_the_statistics_with_the_weights(tmp_path):
    trained(Far()).save(tmp_path / "plain")
    trained(single()).save(tmp_path / "normalised")
    model = NPG.load(tmp_path / "plain")
    model.set_parameters(tmp_path / "normalised")
    assert_learned_statistics(model)


def test_stacked_frames_are_restored_from_one():
    model = trained(VecFrameStack(ENVS["VecNormalize"](), 3))
    env = restore_normalization(model, VecFrameStack(ENVS["VecNormalize"](), 3))
    assert env.venv.obs_rms.var == pytest.approx(model.get_vec_normalize_env().obs_rms.var)


def test_a_file_from_before_gymnasiums_normalisers_were_read(tmp_path):
    def as_released(source):
        trained(source).save(tmp_path / "new")
        with zipfile.ZipFile(tmp_path / "new.zip") as new, zipfile.ZipFile(tmp_path / "old.zip", "w") as old:
            data = json.loads(new.read("data"))
            data["_raw_inputs"]["class"]["module"] = "sb3_ac_family.export.inputs"
            for name in ("normalizer", "is_new", "steps"):
                del data["_raw_inputs"]["attributes"][name]
            for name in new.namelist():
                old.writestr(name, json.dumps(data) if name == "data" else new.read(name))
        return tmp_path / "old.zip"

    assert_learned_statistics(NPG.load(as_released(ENVS["VecNormalize"]())))
    assert_learned_statistics(NPG.load(as_released(Far()), single()).learn(256))


@pytest.mark.parametrize("kind", [PPO, DQN])
def test_sb3s_files_have_no_statistics(kind, tmp_path):
    def plain():
        return DummyVecEnv([lambda: Far(1000)])

    path, model = tmp_path / "model", trained(env := VecNormalize(plain()), kind)
    model.save(path)
    env.save(tmp_path / "statistics")
    assert value(kind.load(path, VecNormalize.load(tmp_path / "statistics", plain()))) == value(model)
    for env in [None, VecNormalize(plain())] + [plain()] * (kind is PPO):
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            value(kind.load(path, env))

    (model := trained(plain(), kind)).save(path)
    assert value(kind.load(path, plain() if kind is DQN else None)) == value(model)

    (model := trained(single(), kind)).save(path)
    assert_learned_statistics(model)
    with pytest.raises(ValueError, match="NormalizeObservation"):
        value(kind.load(path))


@pytest.mark.parametrize(
    "wrap", [wrappers.NormalizeObservation, lambda env: VecNormalize(DummyVecEnv([lambda: env]), clip_obs=np.inf)]
)
def test_exact_answers_of_a_loaded_model(wrap, tmp_path):
    def lake():
        return wrappers.FlattenObservation(gym.make("FrozenLake-v1"))

    model = trained(env := wrap(lake()))
    model.save(tmp_path / "model")
    loaded, mdp = NPG.load(tmp_path / "model"), family.FiniteMDP.from_env("FrozenLake-v1")
    table = model.action_probabilities((np.eye(16) - env.obs_rms.mean) / np.sqrt(env.obs_rms.var + 1e-8))
    assert np.abs(table - model.action_probabilities(np.eye(16))).max() > 0.01
    assert exact_return(loaded, lake(), deterministic=False) == pytest.approx(
        mdp.evaluate(table, horizon=100).expected_return, rel=1e-4
    )
    tabular = family.MCPrediction("TabularPolicy", "FrozenLake-v1", target_policy=loaded)
    assert tabular.target_policy == pytest.approx(table, abs=1e-5)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: wrappers.TransformObservation(single(), np.tanh, None), "TransformObservation outside"),
        (lambda: wrappers.vector.TransformObservation(ENVS["vector"](), np.tanh), "TransformObservation outside"),
        (lambda: wrappers.FrameStackObservation(single(), 2), "FrameStackObservation outside"),
        (lambda: VecNormalize(ENVS["dummy"]()), "second normaliser"),
        (lambda: wrappers.NormalizeObservation(single()), "second normaliser"),
        (lambda: DummyVecEnv([single, Far]), "only some"),
    ],
)
def test_what_cannot_be_followed_is_refused(make, name, tmp_path):
    trained(make()).save(tmp_path / "model")
    with pytest.raises(ValueError, match=name):
        NPG.load(tmp_path / "model").export(tmp_path / "policy.pt2")


def test_gymnasiums_normaliser_is_refused_where_only_vec_normalize_can_be_followed(tmp_path):
    with pytest.raises(ValueError, match="no raw observations for RecordLog"):
        NPG("MlpPolicy", single()).learn(8, family.RecordLog())
    family.register()
    entry = {"env_wrapper": "gymnasium.wrappers.NormalizeObservation"}
    manager = ExperimentManager(argparse.Namespace(), "npg", "CartPole-v1", str(tmp_path), hyperparams=entry, verbose=0)
    with pytest.raises(ValueError, match="normalize: true"):
        manager.setup_experiment()


def test_the_epsilon_is_that_of_the_observations_normaliser():
    inner = wrappers.NormalizeObservation(Far(), epsilon=50)
    _, std, _ = inputs_of(trained(wrappers.NormalizeReward(inner))).normalized[None]
    np.testing.assert_allclose(std, np.sqrt(inner.obs_rms.var + 50), rtol=1e-5)
