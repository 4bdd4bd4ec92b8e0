"""The exact return of the greedy policy that each tabular zoo entry learns.

python -m benchmarks.tabular_returns                                  # every entry, seeds 2000 to 2002
python -m benchmarks.tabular_returns --algos mc --envs Racetrack-v0   # an env without an entry uses `default`
"""

import argparse

import gymnasium as gym
import numpy as np
import yaml

from benchmarks.measure import ZooRun
from sb3_ac_family.envs import ensure_time_limit
from sb3_ac_family.mdp import exact_return, optimal_return
from sb3_ac_family.zoo.entries import hyperparams_path


def report(algo: str, env_id: str, seeds: list[int]) -> None:
    env = ensure_time_limit(gym.make(env_id))
    returns, seconds = [], []
    for seed in seeds:
        run = ZooRun(algo, env_id, seed)
        seconds.append(run.learn())
        returns.append(exact_return(run.model, env))
    each = ", ".join(f"{value:.4g}" for value in returns)
    print(
        f"{algo} {env_id} {run.manager.n_timesteps} steps: median {np.median(returns):.4g} ({each}), "
        f"optimum {optimal_return(env):.4g}, {np.mean(seconds):.0f} CPU s a run",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Exact returns of the tabular zoo entries.")
    parser.add_argument("--algos", nargs="+", default=["mc", "mc_es", "mc_off_policy"])
    parser.add_argument("--envs", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[2000, 2001, 2002])
    args = parser.parse_args()
    for algo in args.algos:
        entries = yaml.safe_load(hyperparams_path(algo).read_text(encoding="utf-8"))
        for env_id in args.envs or [name for name in entries if name != "default"]:
            report(algo, env_id, args.seeds)
