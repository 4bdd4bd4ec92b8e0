"""Shared by the benchmarks: training a zoo entry in this process, evaluating, and timing on one thread.

As a script it prints the final greedy return of zoo entries over seeds:

    python -m benchmarks.measure npg Acrobot-v1 Pendulum-v1 --seeds 2000 2001 2002 [-n STEPS] [--params gamma:0.9]
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import StoreDict
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import sync_envs_normalization

from sb3_ac_family import register

th.set_num_threads(1)
register()
EVALUATION_SEED = 1_000_000


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


class ZooRun:
    """The model and envs that the zoo builds from an algorithm's entry, with `params` written over it."""

    def __init__(self, algo: str, env_id: str, seed: int, n_timesteps: int = 0, **params: Any) -> None:
        self._folder = tempfile.TemporaryDirectory()
        # The zoo seeds env i with seed + i, so neighbouring seeds would share envs.
        self.manager = ExperimentManager(
            argparse.Namespace(), algo, env_id, self._folder.name, n_timesteps=n_timesteps, eval_freq=-1,
            hyperparams=params, seed=1000 * seed, verbose=0, device="cpu",
        )  # fmt: skip
        with contextlib.redirect_stdout(io.StringIO()):
            experiment = self.manager.setup_experiment()
        assert experiment is not None
        self.model: BaseAlgorithm = experiment[0]

    def learn(self, callback: Any = None) -> float:
        """Train for the entry's budget, and return the CPU seconds that it took."""
        return cpu_seconds(lambda: self.model.learn(self.manager.n_timesteps, callback=callback))

    def evaluate(self, episodes: int = 20) -> float:
        """The mean greedy return on env seeds that training never uses."""
        env = self.manager.create_envs(min(episodes, 20), eval_env=True)
        env.seed(EVALUATION_SEED)
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.model.env, env)
        return float(evaluate_policy(self.model, env, episodes)[0])


def report_returns(
    algo: str, env_id: str, seeds: list[int], n_timesteps: int = 0, episodes: int = 20, **params: Any
) -> None:
    returns, seconds = [], []
    for seed in seeds:
        run = ZooRun(algo, env_id, seed, n_timesteps, **params)
        seconds.append(run.learn())
        returns.append(run.evaluate(episodes))
    each = ", ".join(f"{value:.5g}" for value in returns)
    print(
        f"{algo} {env_id} {run.manager.n_timesteps} steps {params or ''}: mean {np.mean(returns):.5g} ({each}), "
        f"{np.mean(seconds):.1f} CPU s a run",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Final greedy return of zoo entries.")
    parser.add_argument("algo")
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[2000, 2001, 2002])
    parser.add_argument("-n", "--n-timesteps", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--params", nargs="+", action=StoreDict, default={})
    args = parser.parse_args()
    for env_id in args.envs:
        report_returns(args.algo, env_id, args.seeds, args.n_timesteps, args.episodes, **args.params)
