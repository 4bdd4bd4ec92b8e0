"""Time and peak memory of `sb3-ac report` over many stored runs, whose scores are made up."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

from sb3_ac_family.compare import store
from sb3_ac_family.compare.experiments import Experiment, Outcome, Run, Task


def fill(folder, n_algos, n_envs, n_seeds, n_points):
    rng = np.random.default_rng(0)
    for algo, env, seed in product(range(n_algos), range(n_envs), range(n_seeds)):
        task = Task(f"Task{env}-v0", {}, 100_000, n_points, 20, None, True)
        experiment = Experiment(f"algo {algo}", "npg", {"gamma": 0.99}, "cpu", task, None, (), (), None)
        seconds = np.linspace(1, 10 + algo, n_points).tolist()
        evaluations = {
            "timesteps": task.grid,
            "mean_return": rng.normal(np.linspace(0, 100 + 10 * algo, n_points), 10).tolist(),
            "std_return": [1.0] * n_points,
            "cut_episodes": [0] * n_points,
            "train_seconds": seconds,
            "cpu_seconds": seconds,
        }
        record = {"versions": {}, "policy_changed": True, "exact_return": None, "evaluations": evaluations}
        store.save(folder, Run(experiment, seed), Outcome(record, {}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("algos", "envs", "seeds", "evaluations"):
        parser.add_argument(f"--{name}", type=int, default=10)
    sizes = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder), sizes.algos, sizes.envs, sizes.seeds, sizes.evaluations)
        start = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("sb3-ac"), "report", folder], check=True, capture_output=True)
        wall = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{sizes.algos * sizes.envs * sizes.seeds:,} runs: {wall:.1f} s of wall time, "
        f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, peak memory {peak_bytes / 1e6:,.0f} MB"
    )


if __name__ == "__main__":
    main()
