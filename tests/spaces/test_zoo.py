"""The zoo's `default` entries on spaces that SB3 cannot hold."""

import argparse

import pytest
from rl_zoo3.exp_manager import ExperimentManager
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


def test_compare_runs_ours_beside_ppo(tmp_path):
    options = {"n_timesteps": 64, "evaluations": 1, "eval_episodes": 2, "seeds": 1, "jobs": 1, "progress_bar": False}
    result = compare(["npg", "ppo"], "NestedHybrid-v0", output=tmp_path, gym_packages="tests.spaces.tasks", **options)
    assert set(read_results(tmp_path)["algo"]) == {"npg", "ppo"}, result
