"""Shortcuts that the tests of `compare` share."""

import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil

from sb3_ac_family.compare import Variant, store
from sb3_ac_family.compare.experiments import Experiment, Outcome, Run, Task
from sb3_ac_family.compare.planning.plan import Options, plan_experiments

ROOT = Path(__file__).parents[2]
PACKAGE = "tests.compare.envs"
PROBE = "lab/Probe-v2"
SMALL = ["-n", "40", "--evaluations", "2", "--eval-episodes", "2", "--gym-packages", PACKAGE, "--no-progress"]


def script(name):
    return str(Path(sys.executable).with_name(name))


def plan(*algos, env=PROBE, **changes):
    """The experiments of some algorithms on one env."""
    options = {"n_timesteps": 40, "evaluations": 2, "eval_episodes": 2, "eval_max_steps": None, "stochastic": False}
    options |= {"env_kwargs": {}, "gym_packages": (PACKAGE,), "device": "cpu"}
    variants = [Variant(algo, algo) if isinstance(algo, str) else algo for algo in algos]
    return plan_experiments(variants, [env], Options(**options | changes))


def store_scores(output, label, scores, *, env="Toy-v0", budget=100, hyperparams=None, episodes=4, code=None, **record):
    """Store a made-up run for each final score. Each peaked at 1,000 halfway; None is a failed run."""
    task = Task(env, {}, budget, 2, episodes, None, True)
    experiment = Experiment(label, "a2c", hyperparams or {}, "cpu", task, None, (), (), None)
    experiment = replace(experiment, code=experiment.code | (code or {}))
    for seed, score in enumerate(scores):
        evaluations = {"timesteps": task.grid, "mean_return": [1000, score], "std_return": [0, record.get("std", 0)]}
        evaluations |= {"cut_episodes": [0, 0], "train_seconds": [2, 4], "cpu_seconds": [1, 2]}
        measured = {
            "versions": {"torch": "2"},
            "policy_changed": True,
            "exact_return": None,
            "evaluations": evaluations,
        }
        outcome = {"error": "Boom <i>", "details": "Traceback"} if score is None else measured | record
        store.save(output, Run(experiment, seed), Outcome(outcome, {}))
    return experiment


def wait_until(condition, seconds=180):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "Waited in vain"
        time.sleep(0.05)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
