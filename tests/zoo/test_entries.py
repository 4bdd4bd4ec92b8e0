import argparse
import runpy
import sys

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch as th
import yaml
from gymnasium import spaces
from rl_zoo3 import exp_manager, utils
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS

from sb3_ac_family import register
from sb3_ac_family.zoo import ALGORITHMS, wrappers
from sb3_ac_family.zoo.entries import hyperparams_path
from tests.masks.tasks import Masked
from tests.probes import Probe

register()
ENTRIES = [(key, name) for key in ALGORITHMS for name in yaml.safe_load(hyperparams_path(key).read_bytes())]
VECTOR = spaces.Box(-1, 1, (2,))


def build(folder, key, env_id, **options):
    manager = exp_manager.ExperimentManager(argparse.Namespace(), key, env_id, str(folder), eval_freq=-1, **options)
    return manager.setup_experiment()[0]


def task_for(key):
    return "Pendulum-v1" if spaces.Box in ALGOS[key].action_spaces else "FrozenLake-v1"


@pytest.mark.parametrize(("key", "name"), [entry for entry in ENTRIES if entry[1] not in ("default", "atari")])
def test_every_entry_builds(key, name, tmp_path):
    try:
        model = build(tmp_path, key, name)
    except gym.error.DependencyNotInstalled:
        pytest.skip("needs an extra")
    assert isinstance(model, ALGORITHMS[key].algorithm)


@pytest.mark.parametrize("key", ALGORITHMS)
def test_search_spaces_give_what_the_constructor_takes(key, tmp_path):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(3):
        trial = study.ask()
        sampled = HYPERPARAMS_SAMPLER[key](trial, 1, 1, {})
        assert sampled
        assert HYPERPARAMS_CONVERTER[key](trial.params) == sampled
        assert build(tmp_path, key, task_for(key), hyperparams=sampled).gamma == sampled["gamma"]


@pytest.mark.parametrize("key", ["npg", "reinforce", "qac", "ac_lambda", "a3c"])
@pytest.mark.parametrize(
    "space",
    [
        VECTOR,
        spaces.Discrete(3),
        spaces.Tuple([spaces.Discrete(3), VECTOR]),
        spaces.Dict(cell=spaces.Discrete(3), position=VECTOR),
        spaces.Box(0, 255, (36, 36, 1), np.uint8),
    ],
    ids=["vector", "Discrete", "Tuple", "Dict", "image"],
)
def test_the_default_entry_fits_any_observations(key, space, tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Own-v0", lambda: Probe(space))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    model = build(tmp_path, key, spec.id, hyperparams={"n_envs": 2})
    assert model.predict(model.env.reset())[0].shape == (2,)
    model.env.step(np.zeros(2, int))


@pytest.mark.parametrize("key", ["npg", "reinforce", "qac", "ac_lambda", "a3c"])
@pytest.mark.parametrize(
    ("task", "shape"), [("ALE/Pong-v5", (4, 84, 84)), ("MiniGrid-Empty-5x5-v0", (3, 7, 7)), ("Minatar-v0", (10, 10, 4))]
)
@pytest.mark.filterwarnings("ignore:No episode finished")
def test_the_entries_run_games_and_grids(key, task, shape, tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Minatar-v0", "minatar.gym:BaseEnv", kwargs={"game": "breakout"})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    model = build(tmp_path, key, task, hyperparams={"n_envs": 1} | ({} if key == "ac_lambda" else {"n_steps": 4}))
    assert model.observation_space.shape == shape
    assert any(isinstance(part, th.nn.Conv2d) for part in model.learn(4).policy.modules())


def test_training_and_enjoying_keep_to_masks_and_trust_the_run_folder(tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Own-v0", lambda: Masked(Probe(VECTOR, spaces.Discrete(3))))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    monkeypatch.chdir(tmp_path)
    entry = (
        "policy: MlpLstmPolicy, n_timesteps: 64, n_steps: 32, policy_kwargs: 'dict(activation_fn=lambda: nn.ELU(2))'"
    )
    (tmp_path / "own.yml").write_text(f"Own-v0: {{{entry}}}")
    for command in (
        "train -conf own.yml --eval-freq 32 --save-freq 40",
        "enjoy -f logs -n 40 --no-render --stochastic --load-last-checkpoint",
        "train -conf own.yml -i logs/npg/Own-v0_1/Own-v0.zip",
    ):
        module, *words = command.split()
        monkeypatch.setattr(sys, "argv", [module, "--algo", "npg", "--env", spec.id, *words])
        runpy.run_module(f"rl_zoo3.{module}", run_name="__main__")
    assert (tmp_path / "logs" / "npg" / "Own-v0_2" / "Own-v0.zip").exists()

    _, path, _ = utils.get_model_path(1, "logs", "npg", exp_manager.EnvironmentName(spec.id))
    for given, options in [(str(path), {}), (path, {"trusted": False})]:
        with pytest.raises(ValueError, match="trusted=True"):
            ALGOS["npg"].load(given, **options)


def test_conf_and_params_win(tmp_path):
    (tmp_path / "npg.yml").write_text("CartPole-v1: {policy: MlpPolicy, n_timesteps: 1, gamma: 0.5, cg_max_steps: 3}")
    model = build(tmp_path, "npg", "CartPole-v1", config=str(tmp_path / "npg.yml"), hyperparams={"gamma": 0.25})
    assert (model.gamma, model.cg_max_steps, model.n_envs) == (0.25, 3, 1)
    with pytest.raises(FileNotFoundError):
        build(tmp_path, "npg", "CartPole-v1", config="hyperparams/missing/npg.yml")


@pytest.mark.parametrize("key", ["a2c", "trpo", "ddpg"])
def test_the_zoos_own_algorithms_read_what_they_did(key, tmp_path):
    patched = exp_manager.ExperimentManager.read_hyperparameters
    managers = [
        exp_manager.ExperimentManager(argparse.Namespace(), key, "Pendulum-v1", str(tmp_path)) for _ in range(2)
    ]
    assert patched(managers[0]) == patched.__wrapped__(managers[1])
    assert not hasattr(patched.__wrapped__, "__wrapped__"), "registering again patched again"
    assert not ALGOS[key].__module__.startswith("sb3_ac_family")


def test_moved_internals_are_named(monkeypatch):
    monkeypatch.delattr(exp_manager.ExperimentManager, "read_hyperparameters")
    monkeypatch.setattr(wrappers, "install", wrappers.install.__wrapped__)
    with pytest.raises(RuntimeError, match=r"internals.*read_hyperparameters"):
        register()


def from_lines(folder, lines, env_id="CartPole-v1"):
    (folder / "mine.yml").write_text(f"default:\n  policy: MlpPolicy\n  n_timesteps: 9\n  {lines}\n")
    return build(folder, "npg", env_id, config=str(folder / "mine.yml"))


def test_a_file_is_read_as_it_was_meant(tmp_path):
    lines = "normalize: None\n  learning_rate: 1e-2\n  env_kwargs: {is_slippery: 'no'}"
    model = from_lines(tmp_path, lines, "FrozenLake-v1")
    assert (model.get_vec_normalize_env(), model.lr_schedule(1)) == (None, 0.01)
    assert len(model.get_env().get_attr("P")[0][0][0]) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("n_timesteps: 20.000", r"mine\.yml: n_timesteps is 20\.000"),
        ("policy_kwargs: dict(activation_fn=nn.Relu)", r"mine\.yml: policy_kwargs is .*'Relu'"),
        ("policy_kwargs: dict(net_arc=[8])", r"(?s)'net_arc'.*mine\.yml.*policy_kwargs"),
    ],
)
def test_an_error_names_the_file_and_the_key(tmp_path, line, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_lines(tmp_path, line)


def test_a_part_of_the_observation_that_is_no_array_is_named(tmp_path, monkeypatch):
    space = spaces.Dict(view=VECTOR, mission=spaces.Text(9))
    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", lambda: Probe(space)))
    with pytest.raises(ValueError, match=r"part 'mission' is a Text.*env_wrapper"):
        build(tmp_path, "npg", "Own-v0")
