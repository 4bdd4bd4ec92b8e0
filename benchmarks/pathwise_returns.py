"""PathwisePG's final returns for a budget of env steps, SAC's beside them, and the ablation.

python -m benchmarks.pathwise_returns PART ... [--seeds 1200 1201] [--tasks Pendulum-v1]

The parts are small, sac, updates and ablation. `benchmarks.results` has the MuJoCo tasks at the defaults.
"""

import argparse
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn

import benchmarks.tasks  # noqa: F401
from benchmarks.measure import EVALUATION_SEED, cpu_seconds
from sb3_ac_family import PathwisePG

SMALL = {"Pendulum-v1": 5000, "HeatedTank-v0": 4000, "LunarLanderContinuous-v3": 50_000}
SHORT = {"HalfCheetah-v5": 20_000, "HeatedTank-v0": 4000}
ABLATIONS: dict[str, dict[str, Any]] = {
    "the defaults": {},
    "uniform replay": {"recent_fraction": 1},
    "one-step returns": {"n_steps": 1},
    "a deterministic actor": {"stochastic_actor": False},
    "the lowest critic": {"pessimism": 1},
    "LayerNorm": {"policy_kwargs": {"layer_norm": True, "actor_layer_norm": True}},
    "ReLU": {"policy_kwargs": {"activation_fn": nn.ReLU}},
}
EPISODES = 20


def scaled(env: gym.Env) -> gym.Env:
    """The bounds of the observations become −1 and 1."""
    return gym.wrappers.RescaleObservation(env, np.float32(-1), np.float32(1))


def run(algorithm: Any, task: str, steps: int, seed: int, **settings: Any) -> tuple[float, float]:
    """The final policy's mean greedy return, and the CPU seconds of its training."""
    # The other tasks' observations are of about that size as they come.
    make = partial(make_vec_env, task, wrapper_class=scaled if algorithm is SAC and task == "HeatedTank-v0" else None)
    model = algorithm("MlpPolicy", make(), seed=seed, device="cpu", **settings)
    seconds = cpu_seconds(partial(model.learn, steps))
    return float(evaluate_policy(model, make(EPISODES, seed=EVALUATION_SEED), EPISODES)[0]), seconds


def report(name: str, algorithm: Any, tasks: dict[str, int], **settings: Any) -> None:
    for task, steps in tasks.items():
        if task in (args.tasks or tasks):
            returns, seconds = np.transpose([run(algorithm, task, steps, seed, **settings) for seed in args.seeds])
            each = ", ".join(f"{value:,.1f}" for value in returns)
            print(
                f"| {name} | {task} | {steps:,} | {returns.mean():,.1f} | {each} | {seconds.mean():.0f} |", flush=True
            )


PARTS = {
    "small": lambda: report("PathwisePG", PathwisePG, SMALL | {"MountainCarContinuous-v0": 30_000}),
    "updates": lambda: report("gradient_steps=4", PathwisePG, SHORT, gradient_steps=4),
    "ablation": lambda: [report(name, PathwisePG, SHORT, **settings) for name, settings in ABLATIONS.items()],
    "sac": lambda: report("SAC", SAC, SMALL),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Final returns of PathwisePG and SAC.")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1200, 1201, 1202])
    parser.add_argument("--tasks", nargs="+", help="only these")
    args = parser.parse_args()
    print("| | Task | Steps | Mean return | Each seed | CPU seconds a run |\n|---|---|--:|--:|---|--:|")
    for part in args.parts:
        PARTS[part]()
