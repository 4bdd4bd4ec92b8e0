"""Train the algorithms beside their peers with `sb3-ac compare`, and rewrite those parts of docs/results.md.

    python -m benchmarks.results [GROUP ...] [--algos npg ...] [--seeds N] [--only-publish]

docs/results.csv holds every evaluation. New runs replace those of the same algorithm and task, and the others stay.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.results_page import ROOT, publish, store
from sb3_ac_family.compare import read_results

RUNS = ROOT / "out" / "results"
MUJOCO = "--envs HalfCheetah-v5 Hopper-v5 Walker2d-v5 Ant-v5 --seeds 3 --evaluations 5 --eval-episodes 10"
GROUPS = {
    "mujoco": ("npg trpo ppo", f"{MUJOCO} -n 1000000"),
    "replay": ("pathwise_pg", f"{MUJOCO} -n 100000"),
    "sac": ("sac", f"{MUJOCO} -n 30000"),
    "long": ("pathwise_pg", "--envs HalfCheetah-v5 -n 1000000 --seeds 1 --evaluations 10 --eval-episodes 5"),
    "classic": (
        "npg reinforce qac ac_lambda a3c a2c trpo ppo",
        "--envs CartPole-v1 Acrobot-v1 Pendulum-v1 -n 100000 --seeds 5 --evaluations 5 --eval-episodes 10",
    ),
    "tables": (
        "mc mc_es mc_off_policy a2c trpo ppo",
        "--envs FrozenLake-v1 -n 100000 --seeds 5 --evaluations 5 --eval-episodes 100",
    ),
}
"""The algorithms, and the other arguments of `sb3-ac compare`."""


def train(group: str, chosen: list[str] | None, jobs: str, seeds: str | None) -> None:
    algos, arguments = GROUPS[group]
    if algos := [algo for algo in algos.split() if algo in (chosen or [algo])]:
        command = [Path(sys.executable).with_name("sb3-ac"), "compare", "--algos", *algos, *arguments.split()]
        first_seed = "2200" if algos == ["pathwise_pg"] else "2100"
        options = ["--first-seed", first_seed, "--clock", "cpu", "--jobs", jobs, "-o", RUNS / group]
        options += ["--seeds", seeds] if seeds else []
        if group == "mujoco" and "npg" in algos:
            options += ["--conf", "npg", "benchmarks/npg_defaults.yml"]
        subprocess.run([*command, *options], check=True, cwd=ROOT)
        results = read_results(RUNS / group)
        store(group, results[results["algo"].isin(algos)])  # Runs of outdated code have longer labels.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the published comparisons and rewrite their tables.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"train only these of: {', '.join(GROUPS)}")
    parser.add_argument("--algos", nargs="+", help="train only these")
    parser.add_argument("--seeds", help="so many, in place of each group's own number")
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--only-publish", action="store_true", help="train nothing")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown groups {sorted(unknown)}: choose from {list(GROUPS)}")
    for group in () if options.only_publish else options.groups or GROUPS:
        train(group, options.algos, options.jobs, options.seeds)
    publish()
