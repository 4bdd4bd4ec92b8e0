"""Train every algorithm beside its SB3 peers with `sb3-ac compare`, and write docs/results.md with its pictures.

    python -m benchmarks.results [GROUP ...]

Runs are kept in out/results, so a second call trains only what is missing. Delete them after changing an algorithm.
"""

import argparse
import math
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from sb3_ac_family.compare import plot_curves, read_results, summarize

ROOT = Path(__file__).parents[1]
RUNS, DOCS = ROOT / "out" / "results", ROOT / "docs"
COMMON = "--first-seed 100 --clock cpu"
INTRODUCTION = """# Results

`make results` trains these runs with [`sb3-ac compare`](comparing.md) and writes this page, in two to three CPU hours.
[results.csv](results.csv) holds every evaluation. The machine is a two-core AMD EPYC (Zen 5) virtual machine, with one
thread a run and other work beside it, so times are CPU seconds and vary by about a quarter.

Each algorithm runs on its zoo entry for the task, or else on its `default` entry. Seeds start at 100; tuning used lower
ones. A score is the mean greedy return at the end of the budget, never the best checkpoint. An interval is a 95%
bootstrap interval over seeds; with fewer than five seeds there is only the range. One budget serves all algorithms on a
task, and is often shorter than an entry's own.
"""


@dataclass(frozen=True)
class Group:
    title: str
    shared: str
    parts: tuple[str, ...]
    """Each is the rest of one command."""
    goal: float | None = None
    """Also report the time to the first evaluation with at least this return."""
    remark: str = ""

    def commands(self) -> list[str]:
        return [f"compare {part} {self.shared} {COMMON}" for part in self.parts]


WITH_KFAC = "--variant 'npg with K-FAC' npg kfac:True cg_max_steps:2 cg_damping:0.02"
GROUPS = {
    "mujoco": Group(
        "MuJoCo",
        "-n 1000000 --eval-episodes 10 --evaluations 8",
        (
            "--algos npg --envs Hopper-v5 Walker2d-v5 --seeds 3",
            f"--algos npg {WITH_KFAC} --envs HalfCheetah-v5 --seeds 5",
            f"{WITH_KFAC} --envs Walker2d-v5 --seeds 3",
            "--algos trpo --envs Hopper-v5 HalfCheetah-v5 Walker2d-v5 --seeds 1",
        ),
        remark="TRPO runs on the zoo's entries for v4.",
    ),
    "discrete": Group(
        "Discrete actions",
        "--envs CartPole-v1 Acrobot-v1 -n 100000 --eval-episodes 10",
        ("--algos a2c trpo", "--algos npg reinforce qac ac_lambda a3c"),
    ),
    "continuous": Group(
        "Continuous actions, on-policy",
        "--envs Pendulum-v1 -n 200000",
        ("--algos a2c trpo", "--algos npg reinforce qac a3c"),
    ),
    "replay": Group(
        "Continuous actions, from replay",
        "--envs Pendulum-v1 -n 14000 --evaluations 28",
        ("--algos ddpg", "--algos pathwise_pg"),
        goal=-200,
        remark="DDPG's entry acts at random for 10,000 steps, and then trains networks of 400×300.",
    ),
    "tables": Group(
        "Finite states",
        "--envs FrozenLake-v1 -n 100000 --eval-episodes 100",
        ("--algos a2c trpo", "--algos mc mc_es mc_off_policy npg"),
    ),
}


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 10 else 3}f}".replace("-", "−")


def table(runs: pd.DataFrame, goal: float | None) -> Iterator[str]:
    rows = []
    for row in summarize(runs).itertuples():
        cells = {"Algorithm": row.algo, "Seeds": str(row.seeds), "Mean": number(row.mean)}
        cells["Interval"] = "" if math.isnan(row.mean_low) else f"{number(row.mean_low)} to {number(row.mean_high)}"
        cells["Range"] = f"{number(row.min)} to {number(row.max)}" if row.seeds > 1 else ""
        if not math.isnan(row.exact_mean):
            cells[f"Exact mean, of {number(row.optimum)}"] = number(row.exact_mean)
        cells["CPU seconds"] = f"{row.cpu_seconds:,.1f}"
        if goal is not None:
            reached = runs[(runs["algo"] == row.algo) & (runs["mean_return"] >= goal)]
            times = reached.groupby("seed")["cpu_seconds"].min()
            cells[f"CPU seconds to {number(goal)}"] = (
                f"{times.mean():.1f}, in {len(times)} of {row.seeds}" if len(times) else "not reached"
            )
        rows.append(cells)
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    yield f"| {' | '.join(names)} |"
    yield "|---|" + "--:|" * (len(names) - 1)
    yield from (f"| {' | '.join(row[name] for name in names)} |" for row in rows)


def publish() -> None:
    lines, frames = [INTRODUCTION], []
    for name, group in GROUPS.items():
        if not (RUNS / name / "results.csv").exists():
            print(f"No runs of {name} yet, so it is left off the page")
            continue
        frames.append(results := read_results(RUNS / name))
        plot_curves(results, clock="cpu").savefig(DOCS / "img" / f"results-{name}.png", dpi=80)
        lines += [f"## {group.title}\n\n{group.remark}".strip() + "\n"]
        for task, runs in results.groupby("task"):
            lines += [f"### {task}\n", *table(runs, group.goal), ""]
        lines += [f"![Return against steps and CPU seconds](img/results-{name}.png)\n"]
        lines += ["```text", *(f"sb3-ac {command} -o out/results/{name}" for command in group.commands()), "```\n"]
    (DOCS / "results.md").write_text("\n".join(lines), encoding="utf-8")
    columns = ["task", "algo", "seed", "timesteps", "mean_return", "cpu_seconds", "exact_return"]
    pd.concat(frames)[columns].round(3).to_csv(DOCS / "results.csv", index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the published comparisons and write the results page.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"train only these of: {', '.join(GROUPS)}")
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--no-training", action="store_true", help="write the page from the stored runs")
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"unknown groups {sorted(unknown)}: choose from {list(GROUPS)}")
    for name in [] if options.no_training else options.groups or GROUPS:
        for command in GROUPS[name].commands():
            arguments = [*shlex.split(command), "--jobs", options.jobs, "-o", str(RUNS / name)]
            subprocess.run([Path(sys.executable).with_name("sb3-ac"), *arguments], check=True)
    publish()
