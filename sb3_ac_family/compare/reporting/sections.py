"""What the report says across tasks and about each one, as plain text that the Markdown and the HTML both lay out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from sb3_ac_family.compare.analysis.aggregation import ESTIMATE, Aggregate
from sb3_ac_family.compare.analysis.results import pairwise
from sb3_ac_family.compare.analysis.statistics import CONFIDENCE, MIN_SEEDS
from sb3_ac_family.compare.reporting.formatting import count, number
from sb3_ac_family.compare.store import RunRecord
from sb3_ac_family.compare.zoo_runs import TRAINING

Table = list[list[str]]  # The first row is the header.


@dataclass(frozen=True)
class Section:
    """The part of the report about one task, or about all of them. What is empty is not shown."""

    title: str
    method: str
    notes: list[str]
    verdict: str = ""  # Each task has one, and the section across tasks has none.
    scores: Table = field(default_factory=list)
    pairs: Table = field(default_factory=list)
    scales: Table = field(default_factory=list)
    failures: list[RunRecord] = field(default_factory=list)
    experiments: list[RunRecord] = field(default_factory=list)  # One finished run of each, to show its settings.


def build_overview(aggregate: Aggregate) -> Section:
    """The section across tasks, with a column for failed or missing runs only if there are any."""

    def estimate(row: Any, digits: int) -> str:
        return _with_interval(*(f"{row[name]:z.{digits}f}" for name in ESTIMATE))

    interval = " (95% interval)" if aggregate.scores["low"].notna().any() else ""
    absent = [kind for kind in ("failed", "missing") if aggregate.scores[f"{kind}_runs"].any()]
    scores = [
        [row["algo"], estimate(row, 3), str(row["runs"]), *(str(row[f"{kind}_runs"]) for kind in absent)]
        for row in aggregate.scores.to_dict("records")
    ]
    cells = {(row["algo"], row["other"]): estimate(row, 2) for row in aggregate.improvement.to_dict("records")}
    scales = [[row["task"], number(row["low"]), number(row["high"])] for row in aggregate.tasks.to_dict("records")]
    return Section(
        title=f"Across {len(aggregate.tasks)} tasks",
        method=f"{aggregate.normalisation} IQM is the mean of the middle half of all runs' normalised final scores.",
        notes=aggregate.notes,
        scores=[["Algorithm", f"IQM{interval}", "Runs", *map(str.title, absent)], *scores],
        pairs=_pair_table(list(aggregate.scores["algo"]), cells),
        scales=[["Task", "Low (0)", "High (1)"], *scales],
    )


def build_sections(records: list[RunRecord], results: pd.DataFrame, summary: pd.DataFrame) -> list[Section]:
    """A section for each task of `records`, which are sorted by task."""
    sections, all_pairs = [], pairwise(results)
    for title, group in groupby(records, key=lambda record: record["task"]):
        runs = list(group)
        finished = [run for run in runs if "error" not in run]
        failures = [run for run in runs if "error" in run]
        scores, pairs = summary[summary["task"] == title], all_pairs[all_pairs["task"] == title]
        cells = {(row["algo"], row["other"]): _probability(row) for row in pairs.to_dict("records")}
        section = Section(
            title=title,
            method=_method((finished or runs)[0]),
            notes=list(_notes(finished)),
            verdict=verdict(scores, pairs, len(failures)),
            scores=_score_table(scores) if finished else [],
            pairs=_pair_table(list(scores["algo"]), cells),
            failures=failures,
            experiments=[next(same) for _, same in groupby(finished, key=lambda run: run["algo"])],
        )
        sections.append(section)
    return sections


def verdict(scores: pd.DataFrame, pairs: pd.DataFrame, n_failures: int) -> str:
    """Name a winner only if it beats every other algorithm by more than chance would."""
    if n_failures:
        return f"No winner is claimed: {count(n_failures, 'run')} failed, and the others may be the lucky ones."
    if (fewest := scores["seeds"].min()) < MIN_SEEDS:
        return f"Too few seeds ({fewest}): intervals and tests need {MIN_SEEDS}, so no winner is claimed."
    if len(scores) == 1:
        return "Only one algorithm ran."
    wins = ((pairs["probability"] > 0.5) & (pairs["p_value"] < 1 - CONFIDENCE)).groupby(pairs["algo"]).all()
    if not wins.any():
        return "No clear winner: no algorithm beats every other at p < 0.05."
    exact = scores.set_index("algo")["exact_mean"]
    if exact[wins.idxmax()] < exact.max():
        return f"No clear winner: {wins.idxmax()} scored best on these episodes, but its exact mean is not the highest."
    return f"Winner: {wins.idxmax()} beats every other algorithm (each p < 0.05)."


def _method(record: RunRecord) -> str:
    task = record["settings"]["task"]
    if "curve" in task:
        last = f", at {record['evaluations']['timesteps'][-1]:,} steps" if "evaluations" in record else ""
        episodes = "training episodes of its last tenth" if task["curve"] == TRAINING else f"last evaluation{last}"
        return f"A run's score is its mean return in the {episodes}. Times are the monitor's, and include evaluation."
    actions = "greedy" if task["deterministic"] else "sampled"
    method = f"A run's score is its mean return over {count(task['eval_episodes'], 'episode')}"
    method += f" with {actions} actions, at the end of the budget."
    return method if record["optimum"] is None else f"{method} Exact optimum: {number(record['optimum'])}."


def _with_interval(value: str, low: str, high: str) -> str:
    """With too few seeds the ends are NaN, and are left out."""
    return value if low == "nan" else f"{value} ({low} to {high})"


def _score_table(scores: pd.DataFrame) -> Table:
    def estimate(name: str) -> map:
        return map(_with_interval, *(scores[name + end].map(number) for end in ("", "_low", "_high")))

    interval = " (95% interval)" if scores["mean_low"].notna().any() else ""
    columns: dict[str, Any] = {
        "Algorithm": scores["algo"],
        "Seeds": scores["seeds"].map(str),
        f"Mean{interval}": estimate("mean"),
        f"IQM{interval}": estimate("iqm"),
        "Range": scores["min"].map(number) + " to " + scores["max"].map(number),
        "Exact mean": scores["exact_mean"].map(number),
        "Steps/s": scores["steps_per_second"].map("{:,.0f}".format),
        "Steps/CPU s": scores["steps_per_cpu_second"].map("{:,.0f}".format),
    }
    columns = {name: ["" if cell == "nan" else cell for cell in cells] for name, cells in columns.items()}
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _probability(pair: Mapping[Any, Any]) -> str:
    return f"{pair['probability']:.2f}" + ("" if np.isnan(pair["p_value"]) else f" (p = {pair['p_value']:.2g})")


def _pair_table(algos: list[str], cells: Mapping[tuple[str, str], str]) -> Table:
    """A row and a column for each algorithm."""
    rows = [[algo, *(cells.get((algo, other), "") for other in algos)] for algo in algos]
    return [["Beats", *algos], *rows] if cells else []


def _notes(finished: list[RunRecord]) -> Iterator[str]:
    by_algo = {algo: list(runs) for algo, runs in groupby(finished, key=lambda run: run["algo"])}
    algos_by_note = defaultdict(list)
    for algo, runs in by_algo.items():
        notes = list(dict.fromkeys(note for run in runs for note in run["notes"]))
        if any(run.get("ignores_masks") for run in runs):
            notes.append("The env has action masks, which were ignored. ppo_mask is a baseline that keeps to them.")
        task = runs[0]["settings"]["task"]
        if cut := sum(run["evaluations"]["cut_episodes"][-1] for run in runs):
            notes.append(
                f"{cut:,} of {task['eval_episodes'] * len(runs):,} final episodes were cut "
                f"at the evaluation limit of {task['eval_max_steps']:,} steps."
            )
        if unchanged := sum(not run.get("policy_changed", True) for run in runs):
            notes.append(f"In {count(unchanged, 'run')} the policy never changed: is the budget below one update?")
        for note in notes:
            algos_by_note[note].append(algo)
    for note, algos in algos_by_note.items():
        yield f"{', '.join(algos)}: {note}"

    # Runs without an `evaluation_seed` all played the same episodes, so the luck of that draw does not average out.
    if errors := [error for runs in by_algo.values() if (error := _episode_error(runs)) is not None]:
        yield (
            f"The choice of evaluation episodes adds a standard error of up to {max(errors):.2g}, "
            "which the intervals leave out. More --eval-episodes lower it."
        )

    versions = defaultdict(set)
    for run in finished:
        for package, version in run["versions"].items():
            versions[package].add(version)
    if mixed := [f"{package} {' and '.join(sorted(used))}" for package, used in versions.items() if len(used) > 1]:
        yield f"These runs were made with different package versions: {'; '.join(mixed)}."


def _episode_error(runs: list[RunRecord]) -> float | None:
    """The standard error that sampling the episodes adds to a score, if it exceeds that of the mean over seeds."""
    if len(runs) < MIN_SEEDS or all("evaluation_seed" in run or "exp_id" in run for run in runs):
        return None
    means, deviations = ([run["evaluations"][name][-1] for run in runs] for name in ("mean_return", "std_return"))
    error = float(np.mean(deviations) / np.sqrt(runs[0]["settings"]["task"]["eval_episodes"]))
    return error if error > max(np.std(means, ddof=1) / np.sqrt(len(runs)), 1e-9) else None
