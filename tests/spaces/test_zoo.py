"""The zoo's `default` entries on spaces that SB3 cannot hold."""

import argparse
import shlex

import pytest
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import StoreDict
from stable_baselines3.common.evaluation import evaluate_policy

import tests.spaces.tasks  # noqa: F401 (it registers the envs)
from sb3_ac_family import register
from sb3_ac_family.compare import compare, read_results

register()


@pytest.mark.parametrize("task", ["NestedHybrid-v0", "Hybrid-v0"])
def test_the_default_entry_trains_and_evaluates(task, tmp_path):
    manager = ExperimentManager(
        argparse.Namespace(), "npg", task, str(tmp_path), n_timesteps=100, eval_freq=50, log_interval=-1
    )
    manager.learn(model := manager.setup_experiment()[0])
    assert (tmp_path / "npg" / f"{task}_1" / "best_model.zip").exists()
    assert 0 <= evaluate_policy(model, manager.create_envs(1, eval_env=True))[0] <= 10


@pytest.mark.parametrize("task", ["NestedHybrid-v0", "Hybrid-v0"])
def test_the_error_of_the_zoos_own_ppo_names_options_with_which_it_starts(task, tmp_path):
    def start(**options):
        return ExperimentManager(argparse.Namespace(), "ppo", task, str(tmp_path), **options).setup_experiment()[0]

    with pytest.raises((NotImplementedError, AssertionError)) as failure:
        start()
    (parser := argparse.ArgumentParser()).add_argument("-params", nargs="+", action=StoreDict)
    options = parser.parse_args(shlex.split(failure.value.__notes__[0].partition("add: ")[2]))
    model = start(hyperparams=options.params)
    assert model.env.step(model.predict(model.env.reset())[0])[1].shape == (model.n_envs,)


def test_compare_runs_ours_beside_ppo(tmp_path, in_this_process):
    options = {"n_timesteps": 64, "evaluations": 1, "eval_episodes": 2, "seeds": 1, "jobs": 1, "progress_bar": False}
    result = compare(["npg", "ppo"], "NestedHybrid-v0", output=tmp_path, gym_packages="tests.spaces.tasks", **options)
    assert set(read_results(tmp_path)["algo"]) == {"npg", "ppo"}, result
