"""What the report says about each task, as plain text that the Markdown and the HTML both lay out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from sb3_ac_family.compare.analysis.results import pairwise
from sb3_ac_family.compare.analysis.statistics import CONFIDENCE, MIN_SEEDS
from sb3_ac_family.compare.reporting.formatting import Table, count, number, pair_table, with_interval
from sb3_ac_family.compare.store import RunRecord


@dataclass(frozen=True)
class Section:
    """The part of the report about one task."""

    title: str
    method: str
    verdict: str
    scores: Table
    pairs: Table
    notes: list[str]
    failures: list[RunRecord]
    experiments: list[RunRecord]  # One finished run of each, to show its settings.


def build_sections(records: list[RunRecord], results: pd.DataFrame, summary: pd.DataFrame) -> list[Section]:
    """A section for each task of `records`, which are sorted by task."""
    sections, all_pairs = [], pairwise(results)
    for title, group in groupby(records, key=lambda record: record["task"]):
        runs = list(group)
        finished = [run for run in runs if "error" not in run]
        failures = [run for run in runs if "error" in run]
        scores, pairs = summary[summary["task"] == title], all_pairs[all_pairs["task"] == title]
        sections.append(
            Section(
                title=title,
                method=_method(runs[0]),
                verdict=verdict(scores, pairs, len(failures)),
                scores=_score_table(scores),
                pairs=_pair_table(list(scores["algo"]), pairs),
                notes=list(_notes(finished)),
                failures=failures,
                experiments=[next(same) for _, same in groupby(finished, key=lambda run: run["algo"])],
            )
        )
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
    actions = "greedy" if task["deterministic"] else "sampled"
    method = f"A run's score is its mean return over {count(task['eval_episodes'], 'episode')}"
    method += f" with {actions} actions, at the end of the budget."
    return method if record["optimum"] is None else f"{method} Exact optimum: {number(record['optimum'])}."


def _estimate(row: Any, name: str) -> str:
    return with_interval(*(number(row[name + end]) for end in ("", "_low", "_high")))


def _score_table(scores: pd.DataFrame) -> Table:
    if scores.empty:
        return []
    interval = " (95% interval)" if scores["mean_low"].notna().any() else ""
    header = ["Algorithm", "Seeds", f"Mean{interval}", f"IQM{interval}", "Range", "Steps/s", "Steps/CPU s"]
    table = [header] + [
        [
            row["algo"],
            str(row["seeds"]),
            _estimate(row, "mean"),
            _estimate(row, "iqm"),
            f"{number(row['min'])} to {number(row['max'])}",
            f"{row['steps_per_second']:,.0f}",
            f"{row['steps_per_cpu_second']:,.0f}",
        ]
        for row in scores.to_dict("records")
    ]
    if scores["exact_mean"].notna().any():
        exact = ["Exact mean", *("" if np.isnan(value) else number(value) for value in scores["exact_mean"])]
        for row, cell in zip(table, exact, strict=True):
            row.insert(5, cell)
    return table


def _pair_table(algos: list[str], pairs: pd.DataFrame) -> Table:
    cells = {
        (row["algo"], row["other"]): f"{row['probability']:.2f}"
        + ("" if np.isnan(row["p_value"]) else f" (p = {row['p_value']:.2g})")
        for row in pairs.to_dict("records")
    }
    return pair_table(algos, cells)


def _notes(finished: list[RunRecord]) -> Iterator[str]:
    if finished and "task" in finished[0]["other_code"]:
        yield _other_code("env", finished[0]["other_code"]["task"])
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
        if unchanged := sum(not run["policy_changed"] for run in runs):
            notes.append(f"In {count(unchanged, 'run')} the policy never changed: is the budget below one update?")
        same_label = [
            other[0] for other in by_algo.values() if other[0]["settings"]["label"] == runs[0]["settings"]["label"]
        ]
        if len({other["settings_id"] for other in same_label}) > 1:
            differing = _differing_settings(runs[0], same_label)
            notes.append(f"Kept apart from runs with the same label and other settings. {differing}.")
        if "algo" in runs[0]["other_code"]:
            notes.append(_other_code("algorithm", runs[0]["other_code"]["algo"]))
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


def _other_code(subject: str, versions: dict[str, str]) -> str:
    here = ", ".join(f"{name} is {version}" for name, version in versions.items())
    return f"Kept apart from runs of another version of the {subject}'s code." + f" Here {here}." * bool(here)


def _episode_error(runs: list[RunRecord]) -> float | None:
    """The standard error that sampling the episodes adds to a score, if it exceeds that of the mean over seeds."""
    if len(runs) < MIN_SEEDS or all("evaluation_seed" in run for run in runs):
        return None
    means, deviations = ([run["evaluations"][name][-1] for run in runs] for name in ("mean_return", "std_return"))
    error = float(np.mean(deviations) / np.sqrt(runs[0]["settings"]["task"]["eval_episodes"]))
    return error if error > max(np.std(means, ddof=1) / np.sqrt(len(runs)), 1e-9) else None


def _differing_settings(record: RunRecord, same_label: list[RunRecord]) -> str:
    """The settings in which `record` differs from any run with the same label."""

    def flat(run: RunRecord) -> dict[str, Any]:
        settings = run["settings"]
        return {"algo": settings["algo"], "device": settings["device"], **settings["hyperparams"]}

    own, others = flat(record), [flat(other) for other in same_label]
    names = sorted({name for other in others for name in other})
    differing = [name for name in names if any(other.get(name, ...) != own.get(name, ...) for other in others)]
    return "Here " + ", ".join(f"{name} is {own.get(name, 'not set')}" for name in differing)
