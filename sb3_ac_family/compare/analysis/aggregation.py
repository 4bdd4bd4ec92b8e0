"""Normalised scores, aggregated over tasks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from sb3_ac_family.compare.analysis import stratified
from sb3_ac_family.compare.analysis.reference import Bounds, ReferenceScores, read_reference
from sb3_ac_family.compare.analysis.results import load, to_frame
from sb3_ac_family.compare.analysis.selection import select
from sb3_ac_family.compare.analysis.stratified import Strata
from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.store import RunRecord

N_THRESHOLDS = 101
ESTIMATE = ["value", "low", "high"]
COUNTS = ["runs", "failed_runs", "missing_runs"]
POINT = ["budget_share", "timesteps", "train_seconds", "cpu_seconds"]
COLUMNS = ["statistic", "algo", "other", "task", *ESTIMATE, *COUNTS, "threshold", *POINT]
SCALE = "A normalised score is (score − low) / (high − low), where low and high are "
BY_REFERENCE = SCALE + "the reference scores given for the task."
BY_RANGE = SCALE + "the lowest and the highest evaluation of these algorithms' runs on the task, at any step."


class NoAggregateError(ComparisonError):
    """Fewer than two tasks have runs that can be compared."""


@dataclass(frozen=True)
class Aggregate:
    """What `aggregate` returns. A `value` comes with its 95% interval, from `low` to `high`.

    Attributes:
        scores: The interquartile mean (IQM) of each `algo`, the highest first, with its `runs`, `failed_runs` and
            `missing_runs`.
        profiles: The share of an `algo`'s runs that score above each `threshold`.
        improvement: For each ordered pair, the probability that a run of `algo` beats one of `other`.
        curves: The IQM at each `budget_share`, with the mean `timesteps`, `train_seconds` and `cpu_seconds` of a run.
        tasks: The `low` and the `high` return of each `task`, which count as 0 and as 1, and its `timesteps`.
        left_out: A row for each `algo` or `task` that is not covered.
        normalisation: How scores were normalised, in a sentence.
        notes: What is left out, failed or missing, in sentences.
    """

    scores: pd.DataFrame
    profiles: pd.DataFrame = field(repr=False)
    improvement: pd.DataFrame = field(repr=False)
    curves: pd.DataFrame = field(repr=False)
    tasks: pd.DataFrame = field(repr=False)
    left_out: pd.DataFrame = field(repr=False)
    normalisation: str
    notes: list[str]

    def to_frame(self) -> pd.DataFrame:
        """All the tables in one, as in `aggregate.csv`. The column `statistic` tells them apart."""
        counts = self.scores[["algo", *COUNTS]]
        parts = {
            "iqm": self.scores,
            "left_out": self.left_out,
            "reference_scores" if self.normalisation == BY_REFERENCE else "observed_range": self.tasks,
            "improvement": self.improvement.merge(counts),
            "curve": self.curves.merge(counts),
            "profile": self.profiles.merge(counts),
        }
        rows = [{"statistic": name, **row} for name, part in parts.items() for row in part.to_dict("records")]
        return pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COUNTS, "Int64"))


def aggregate(
    *sources: str | os.PathLike[str] | pd.DataFrame, reference_scores: ReferenceScores | None = None
) -> Aggregate:
    """Aggregate normalised scores over two or more tasks.

    Args:
        sources: Output folders, or some rows of what `read_results` returns. Those hold no failed runs, which then
            count as missing where another algorithm has more.
        reference_scores: For each env id, the returns that count as 0 and as 1: a dict of pairs, or a CSV file. The
            default is the lowest and the highest evaluation on the task.

    Raises:
        ComparisonError: No algorithm has runs on two tasks that can be compared, or a task has no reference scores.
    """
    reference = None if reference_scores is None else read_reference(reference_scores)
    folders = [source for source in sources if not isinstance(source, pd.DataFrame)]
    if len(sources) == 1 and isinstance(sources[0], pd.DataFrame):
        return aggregate_runs(sources[0], [], reference)
    if len(folders) < len(sources):
        raise ComparisonError("Give aggregate either output folders or one DataFrame of results.")
    records = load(*folders)
    return aggregate_runs(to_frame(records), records, reference)


def aggregate_runs(results: pd.DataFrame, records: Sequence[RunRecord], reference: Bounds | None) -> Aggregate:
    """The aggregate of `results`. The `records` add the failed runs."""
    if not np.isfinite(results["mean_return"].to_numpy(float)).all():
        raise ComparisonError("Some results have no finite mean_return. Drop those runs, and they count as missing.")
    chosen = select(results, records, reference)
    if len(chosen.bounds) < 2 or not chosen.algos:
        need = "it needs an algorithm with finished runs on two or more tasks, and on all of them."
        raise NoAggregateError("\n".join([f"There is no aggregate: {need}", *chosen.notes]))

    runs = results[results["task"].isin(chosen.bounds) & results["algo"].isin(chosen.algos)]
    shares, steps = _common_points(runs)
    finals, strata, curves = {}, {}, []
    for seed, algo in enumerate(chosen.algos):
        by_task, points = _points(runs[runs["algo"] == algo], steps, chosen.bounds)
        strata[algo], scores = Strata([len(one) for one in by_task], seed), np.vstack(by_task)
        finals[algo] = scores[:, -1]
        iqm = stratified.interquartile_mean(scores, strata[algo])
        curves.append(pd.DataFrame({"algo": algo, "budget_share": shares, **points, **iqm._asdict()}))
    table = pd.concat([curve[-1:] for curve in curves])[["algo", *ESTIMATE]].join(chosen.counts, on="algo")
    table = table.sort_values("value", ascending=False, kind="stable", ignore_index=True)

    everything = np.concatenate([[0, 1], *finals.values()])
    thresholds = np.linspace(everything.min(), everything.max(), N_THRESHOLDS).round(12)
    profiles = [
        {"algo": algo, "threshold": thresholds, **stratified.profile(finals[algo], thresholds, strata[algo])._asdict()}
        for algo in table["algo"]
    ]
    pairs: list[list[Any]] = []
    for algo, other in combinations(table["algo"], 2):
        chance = stratified.probability_of_improvement(finals[algo], finals[other], strata[algo], strata[other])
        pairs += [[algo, other, *chance], [other, algo, 1 - chance.value, 1 - chance.high, 1 - chance.low]]

    scales = [[task, *ends, steps[task][-1]] for task, ends in chosen.bounds.items()]
    notes = list(chosen.notes)
    if few := [algo for algo in chosen.algos if strata[algo].sizes.min() < stratified.MIN_RUNS]:
        notes.append(f"{', '.join(few)}: no interval, which needs {stratified.MIN_RUNS} runs on every task.")
    return Aggregate(
        scores=table,
        profiles=pd.concat(map(pd.DataFrame, profiles), ignore_index=True),
        improvement=pd.DataFrame(pairs, columns=["algo", "other", *ESTIMATE]),
        curves=pd.concat(curves, ignore_index=True),
        tasks=pd.DataFrame(scales, columns=["task", "low", "high", "timesteps"]),
        left_out=chosen.left_out,
        normalisation=BY_RANGE if reference is None else BY_REFERENCE,
        notes=notes,
    )


def _common_points(runs: pd.DataFrame) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Shares of the budget, and each task's last evaluation within each. No score is interpolated."""
    grids = {str(task): np.unique(steps) for task, steps in runs.groupby("task")["timesteps"]}
    coarsest = min(grids.values(), key=len)
    # A comparison's grid is evenly spaced but for its rounding to whole steps, which differs between budgets.
    evenly = np.arange(1, len(coarsest) + 1)
    is_even = np.array_equal(coarsest, coarsest[-1] * evenly // len(coarsest))
    shares = evenly / len(coarsest) if is_even else coarsest / coarsest[-1]
    last = {task: np.searchsorted(grid / grid[-1], shares + 1e-12, side="right") - 1 for task, grid in grids.items()}
    shared = np.all([indices >= 0 for indices in last.values()], axis=0)
    return shares[shared], {task: grids[task][indices[shared]] for task, indices in last.items()}


def _points(
    runs: pd.DataFrame, steps: dict[str, np.ndarray], bounds: Bounds
) -> tuple[list[np.ndarray], dict[str, Any]]:
    """One algorithm's normalised scores on each task, as (runs, points), and the mean cost of each point."""
    scores, costs = [], []
    names = [name for name in POINT[2:] if name in runs]
    for task, (low, high) in bounds.items():
        wide = runs[runs["task"] == task].pivot(index="seed", columns="timesteps", values=["mean_return", *names])
        returns = wide["mean_return"].reindex(columns=steps[task]).to_numpy()
        if np.isnan(returns).any():
            raise ComparisonError(
                f"A run of {runs['algo'].iloc[0]} on {task} lacks evaluations. Keep or drop whole runs."
            )
        scores.append((returns - low) / (high - low))
        costs.append([steps[task], *(wide[name][steps[task]].mean().to_numpy() for name in names)])
    return scores, dict(zip(["timesteps", *names], np.mean(costs, axis=0), strict=True))
