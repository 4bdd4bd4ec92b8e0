"""Every search space against every entry."""

import argparse
import dataclasses
import inspect

import gymnasium as gym
import optuna
import pytest
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_ac_family import register
from sb3_ac_family.zoo import ALGORITHMS
from sb3_ac_family.zoo.entries import hyperparams_path

register()
FILES = {key: yaml.safe_load(hyperparams_path(key).read_bytes()) for key in ALGORITHMS}
ENTRIES = [(key, name) for key, entries in FILES.items() for name in entries if name != "atari"]


def behaviour(model, names):
    """What decides how a model trains. The zoo makes a schedule of a number."""
    found = {name: getattr(model, name) for name in names if name != "noise_std" or model.action_noise is None}
    found = {name: value(1.0) if callable(value) else value for name, value in found.items()}
    normalizer = model.get_vec_normalize_env()
    return found | {
        "noise": repr(getattr(model, "action_noise", None)),
        "reward_gamma": normalizer and normalizer.gamma,
    }


@pytest.fixture
def tune(tmp_path, monkeypatch, request):
    """Gives the values, the model that ran and the model that `--trial-id` builds, for each of two trials."""

    def tune(key, env_id, **options):
        models = []

        def stop(model, *_, **__):
            models.append(model)
            raise optuna.TrialPruned

        def manager(**more):
            stored = {"storage": path, "study_name": "study", "eval_freq": -1, "verbose": 0}
            return ExperimentManager(argparse.Namespace(), key, env_id, str(tmp_path), **stored, **options, **more)

        monkeypatch.setattr(ALGORITHMS[key].algorithm, "learn", stop)
        path = str(tmp_path / "study.log")
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(path))
        study = optuna.create_study(storage=storage, study_name="study", sampler=optuna.samplers.RandomSampler(0))
        tuner = manager(optimize_hyperparameters=True)
        tuner.setup_experiment()
        study.optimize(tuner.objective, n_trials=2)
        rebuilt = [manager(trial_id=trial.number).setup_experiment()[0] for trial in study.trials]
        for model in rebuilt:
            request.addfinalizer(model.env.close)
        return list(zip(study.trials, models, rebuilt, strict=True))

    return tune


@pytest.mark.parametrize(("key", "name"), ENTRIES)
def test_a_trial_runs_its_values_and_trial_id_trains_the_same(key, name, tune, monkeypatch):
    # A small task stands in for the entry's own, which may need an extra.
    env_id = "Untuned-v0" if name == "default" else name
    stand_in = gym.spec("FrozenLake-v1" if key.startswith("mc") else "Pendulum-v1")
    monkeypatch.setitem(gym.registry, env_id, dataclasses.replace(stand_in, id=env_id))
    for trial, tried, trained in tune(key, env_id):
        assert trial.params.keys() <= inspect.signature(type(tried)).parameters.keys()
        ran = behaviour(tried, trial.params)
        assert ran == behaviour(trained, trial.params)
        assert ran["reward_gamma"] in (None, trial.params["gamma"])
        if "noise_type" in FILES[key][name]:
            ran["noise_std"] = tried.action_noise._sigma.item()
        assert trial.params.items() <= ran.items()

    for parameter, space in trial.distributions.items():
        if parameter in FILES[key][name] and hasattr(space, "low"):
            assert space.low <= float(str(FILES[key][name][parameter]).removeprefix("lin_")) <= space.high, parameter


def test_what_params_fixes_is_not_sampled(tune):
    for trial, tried, trained in tune("npg", "Acrobot-v1", hyperparams={"gamma": 0.5, "normalize": True}):
        assert "gamma" not in trial.params
        assert tried.gamma == trained.gamma == tried.get_vec_normalize_env().gamma == 0.5
