"""Write docs/results.md, its pictures and results.csv from the runs of `benchmarks.results`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from sb3_ac_family.compare import aggregate, plot_aggregate, plot_curves, read_results, summarize

ROOT = Path(__file__).parents[1]
RUNS, DOCS, SCORES = "out/results", ROOT / "docs", "benchmarks/reference_scores.csv"
FIRST_SEED = 2000
INTRODUCTION = f"""# Results

`make results` trains these runs with [`sb3-ac compare`](comparing.md) and writes this page, in about {{hours:.0f}} CPU
hours. [results.csv](results.csv) holds every evaluation. The machine is a two-core AMD EPYC virtual machine, with one
thread a run and other work beside it, so times are CPU seconds and vary by about a quarter.

Each algorithm runs on its zoo entry for the task, or else on its `default` entry. Seeds are from {FIRST_SEED:,} up,
and nothing was tuned on them. A score is the mean greedy return at the end of the budget, never the best checkpoint.
CPU seconds differ by both code and settings; [Speed](speed.md) tells the two apart.

## Across tasks

The interquartile mean (IQM) of [normalised scores](comparing.md#across-tasks), with its 95% interval. On MuJoCo, 0 and
1 are the random and the expert scores of D4RL (Fu et al., 2020). On the others they are about a random policy's return,
and a good one's. `{SCORES}` lists them.
"""


@dataclass(frozen=True)
class Group:
    """One output folder. `shared`, `peers` and `ours` are arguments of `sb3-ac compare`."""

    name: str
    title: str
    shared: str
    peers: str
    ours: str
    first_seed: int = FIRST_SEED
    goal: float | None = None
    """Also report the time to the first evaluation with at least this return."""
    remark: str = ""

    def commands(self) -> list[str]:
        common = f"--first-seed {self.first_seed} --clock cpu -o {RUNS}/{self.name}"
        return [f"compare {algos} {self.shared} {common}" for algos in (self.peers, self.ours)]


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 10 else 2}f}".replace("-", "−")


def span(low: float, high: float) -> str:
    return "" if math.isnan(low) else f"{number(low)} to {number(high)}"


def table(rows: list[dict[str, str]]) -> str:
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    head, *body = (f"| {' | '.join(cells)} |" for cells in [names, *([row[name] for name in names] for row in rows)])
    return "\n".join([head, "|---|" + "--:|" * (len(names) - 1), *body])


def task_table(runs: pd.DataFrame, goal: float | None) -> str:
    rows = []
    for row in summarize(runs).itertuples():
        cells = {"Algorithm": row.algo, "Seeds": str(row.seeds), "Mean": number(row.mean)}
        cells |= {"Interval": span(row.mean_low, row.mean_high), "Range": span(row.min, row.max)}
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
    return table(rows)


def overview(group: Group, results: pd.DataFrame) -> list[str]:
    overall, rows = aggregate(results, reference_scores=ROOT / SCORES), []
    beaten = overall.improvement.query("algo == 'npg'").set_index("other")["value"]
    seconds = overall.curves.groupby("algo")["cpu_seconds"].max()
    for row in overall.scores.itertuples():
        cells = {"Algorithm": row.algo, "Runs": str(row.runs), "IQM": number(row.value)}
        cells["Interval"] = span(row.low, row.high)
        cells["Probability that `npg` beats it"] = number(beaten[row.algo]) if row.algo in beaten else ""
        rows.append(cells | {"CPU seconds a run": f"{seconds[row.algo]:,.0f}"})
    figures, pictures = plot_aggregate(overall, clock="cpu"), []
    for axis, words in (("steps", "steps"), ("time", "CPU seconds")):
        figures[axis].savefig(DOCS / (picture := f"img/results-{group.name}-{axis}.png"), dpi=110)
        pictures.append(f"![The IQM against {words}]({picture})")
    return [
        f"### {group.title}: {', '.join(results['env'].unique())}",
        table(rows),
        "\n".join(pictures),
        *overall.notes,
    ]


def section(group: Group, results: pd.DataFrame) -> list[str]:
    plot_curves(results, clock="cpu").savefig(DOCS / (picture := f"img/results-{group.name}.png"), dpi=80)
    blocks = [f"## {group.title}", group.remark]
    for task, runs in results.groupby("task"):
        blocks += [f"### {task}", task_table(runs, group.goal)]
    commands = "\n".join(f"sb3-ac {command}" for command in group.commands())
    return [*blocks, f"![Return against steps and CPU seconds]({picture})", f"```text\n{commands}\n```"]


def publish(groups: Sequence[Group]) -> None:
    stored = {group: read_results(ROOT / RUNS / group.name) for group in groups}
    current = {group: rows[~rows["algo"].str.contains("outdated code")] for group, rows in stored.items()}
    everything = pd.concat(current.values())
    hours = everything.groupby(["task", "algo", "seed"])["cpu_seconds"].max().sum() / 3600
    blocks = [INTRODUCTION.format(hours=hours).strip()]
    for group, results in current.items():
        blocks += overview(group, results) if results["task"].nunique() > 1 else []
    for group, results in current.items():
        blocks += section(group, results)
    (DOCS / "results.md").write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")
    columns = ["task", "algo", "seed", "timesteps", "mean_return", "cpu_seconds", "exact_return"]
    everything[columns].round(3).to_csv(DOCS / "results.csv", index=False)
