"""PathwisePG's steps per CPU second beside the DDPG of SB3 and of SBX, and beside SAC.

    python -m benchmarks.pathwise_speed

Beside DDPG, all have 64×64 ReLU networks, batches of 128 and one update a step, on Pendulum-v1. SBX is left out unless
`sbx-rl` is installed. Beside SAC, each is at its defaults, on HalfCheetah-v5. They take turns in short rounds, so that
a change in the machine's load falls on all alike.
"""

import argparse
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3 import DDPG, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from torch import nn

from benchmarks.measure import cpu_seconds
from sb3_ac_family import PathwisePG

ENV_ID = "Pendulum-v1"
AS_DDPG = {"stochastic_actor": False, "policy_delay": 1, "n_steps": 1, "recent_fraction": 1, "saturation_penalty": 0}


def stepper(algorithm: Any, policy_kwargs: dict[str, Any] | None = None, **settings: Any) -> Callable[[int], Any]:
    """A function that trains for more steps, on a model that is past its warm-up and any compilation."""
    model = algorithm(
        "MlpPolicy", ENV_ID, batch_size=128, learning_starts=200, train_freq=1, gradient_steps=1, seed=0,
        policy_kwargs={"net_arch": [64, 64]} | (policy_kwargs or {}), **settings,
    )  # fmt: skip
    return partial(model.learn(300).learn, reset_num_timesteps=False)


def bare_env() -> Callable[[int], None]:
    env, actions = make_vec_env(ENV_ID, seed=0), np.zeros((1, 1), np.float32)
    env.reset()

    def run(n_steps: int) -> None:
        for _ in range(n_steps):
            env.step(actions)

    return run


def beside_ddpg() -> dict[str, Callable[[int], Any]]:
    ddpg = {"tau": 0.005, "action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))}
    runs = {"SB3 DDPG": stepper(DDPG, device="cpu", **ddpg)}
    if importlib.util.find_spec("sbx"):
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
        runs["SBX DDPG"] = stepper(importlib.import_module("sbx").DDPG, **ddpg)
    return runs | {
        "PathwisePG, DDPG's networks and update": stepper(
            PathwisePG,
            {"standardize": False, "n_critics": 1, "activation_fn": nn.ReLU},
            **AS_DDPG,
            **ddpg,
        ),
        "The bare VecEnv": bare_env(),
    }


def beside_sac() -> dict[str, Callable[[int], Any]]:
    models = {
        kind.__name__: kind("MlpPolicy", "HalfCheetah-v5", learning_starts=200, device="cpu")
        for kind in (SAC, PathwisePG)
    }
    return {name: partial(model.learn(300).learn, reset_num_timesteps=False) for name, model in models.items()}


def report(runs: dict[str, Callable[[int], Any]], rounds: int, steps: int) -> None:
    seconds = np.array([[cpu_seconds(partial(run, steps)) for run in runs.values()] for _ in range(rounds)])
    print(f"| | Steps a second | Times {next(iter(runs))} (quartiles over rounds) |\n|---|---|---|")
    for name, own in zip(runs, seconds.T, strict=True):
        low, middle, high = np.quantile(seconds[:, 0] / own, [0.25, 0.5, 0.75])
        print(f"| {name} | {steps / np.median(own):,.0f} | {middle:.1f} ({low:.1f} to {high:.1f}) |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Steps per CPU second of PathwisePG, DDPG and SAC.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=300, help="in each round")
    args = parser.parse_args()
    for contenders in (beside_ddpg, beside_sac):
        report(contenders(), args.rounds, args.steps)
