"""PathwisePG's steps per CPU second beside the DDPG of SB3 and of SBX, on Pendulum-v1.

    python -m benchmarks.pathwise_speed

All have 64×64 ReLU networks, batches of 128 and one update a step. They take turns in short rounds, so that a change
in the machine's load falls on all alike. SBX is left out unless `sbx-rl` is installed.
"""

import argparse
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3 import DDPG
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.measure import cpu_seconds
from sb3_ac_family import PathwisePG

ENV_ID = "Pendulum-v1"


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


def contenders() -> dict[str, Callable[[int], Any]]:
    ddpg = {"tau": 0.005, "action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))}
    runs = {"SB3 DDPG": stepper(DDPG, device="cpu", **ddpg)}
    if importlib.util.find_spec("sbx"):
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
        runs["SBX DDPG"] = stepper(importlib.import_module("sbx").DDPG, **ddpg)
    return runs | {
        "PathwisePG, DDPG's networks and update": stepper(
            PathwisePG, {"layer_norm": False, "standardize": False, "n_critics": 1}, **ddpg
        ),
        "PathwisePG, with two critics, LayerNorm and standard units": stepper(PathwisePG),
        "The bare VecEnv": bare_env(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Steps per CPU second of PathwisePG and DDPG.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=300, help="in each round")
    args = parser.parse_args()
    runs = contenders()
    seconds = np.array([[cpu_seconds(partial(run, args.steps)) for run in runs.values()] for _ in range(args.rounds)])
    print("| | Steps a second | Times SB3's DDPG (quartiles over rounds) | Share of the bare VecEnv's rate |")
    print("|---|---|---|---|")
    for name, own in zip(runs, seconds.T, strict=True):
        low, middle, high = np.quantile(seconds[:, 0] / own, [0.25, 0.5, 0.75])
        share = np.median(seconds[:, -1] / own)
        print(f"| {name} | {args.steps / np.median(own):,.0f} | {middle:.1f} ({low:.1f} to {high:.1f}) | {share:.1%} |")
