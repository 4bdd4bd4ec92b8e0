"""Which tasks and algorithms an aggregate covers, on what scale, and its notes on what is left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from sb3_ac_family.compare.analysis.reference import Bounds, bounds_of
from sb3_ac_family.compare.analysis.results import final_scores
from sb3_ac_family.compare.store import RunRecord

OUTDATED = re.compile(r" \(outdated code \w+\)$")
BUDGET = re.compile(r", [\d,]+ steps\b.*")
MAX_LISTED = 4


@dataclass(frozen=True)
class Selection:
    """Every algorithm of `algos` has a finished run on every task of `bounds`. Either may be empty.

    Attributes:
        counts: For every algorithm, left out or not, its `runs`, `failed_runs` and `missing_runs` on those tasks.
        left_out: A row for each other `algo`, with its counts, and for each other `task`.
    """

    bounds: Bounds
    algos: list[str]
    counts: pd.DataFrame
    left_out: pd.DataFrame
    notes: list[str]


def select(results: pd.DataFrame, records: Sequence[RunRecord], reference: Bounds | None) -> Selection:
    """The tasks that at least two algorithms were run on, and the algorithms that finished a run on each of those."""
    final = final_scores(results)
    finished = Counter(zip(final["task"], final["algo"], strict=True))
    failed = Counter((record["task"], record["algo"]) for record in records if "error" in record)
    tried = finished + failed
    cells = {*tried, *zip(results["task"], results["algo"], strict=True)}
    every_task, every_algo = (sorted({cell[part] for cell in cells}) for part in (0, 1))

    reasons = {}
    for task in every_task:
        if OUTDATED.search(task):
            reasons[task] = "the env's code has changed since"
        elif not any(finished[task, algo] for algo in every_algo):
            reasons[task] = "every run failed"
        elif sum((task, algo) in cells for algo in every_algo) < min(2, len(every_algo)):
            reasons[task] = "only one algorithm was run"
    tasks = [task for task in every_task if task not in reasons]
    algos = [algo for algo in every_algo if tasks and all(finished[task, algo] for task in tasks)]

    if reference is not None:
        bounds = bounds_of(tasks, reference)
    else:
        returns = (results[results["algo"].isin(algos)] if algos else results).groupby("task")["mean_return"]
        lowest, highest = returns.min(), returns.max()
        bounds = {task: (float(lowest[task]), float(highest[task])) for task in tasks}
        for task in [task for task in tasks if lowest[task] == highest[task]]:
            reasons[task] = "all evaluations are equal, so only reference scores can give a scale"
            del bounds[task]

    most = {task: max(tried[task, algo] for algo in algos or every_algo) for task in bounds}
    missing = Counter({(task, algo): most[task] - tried[task, algo] for task in bounds for algo in every_algo})
    kinds = {"runs": finished, "failed_runs": failed, "missing_runs": +missing}
    counts = {name: [sum(kind[task, algo] for task in bounds) for algo in every_algo] for name, kind in kinds.items()}

    notes = [
        f"Left out, because {reason}: {_listed(task for task in reasons if reasons[task] == reason)}."
        for reason in dict.fromkeys(reasons.values())
    ]
    for algo in every_algo:
        failures, gaps = (
            _listed(f"{kind[task, algo]} on {task}" for task in bounds if kind[task, algo] > 0)
            for kind in (failed, missing)
        )
        if algo not in algos and (absent := _listed(task for task in tasks if not finished[task, algo])):
            notes.append(
                f"{algo} is left out: it has no finished run on {absent}." + f" Failed: {failures}." * bool(failures)
            )
            continue
        if failures:
            notes.append(f"{algo} has failed runs, which are not counted and may flatter it: {failures}.")
        if gaps:
            notes.append(f"{algo} lacks runs that another algorithm has: {gaps}.")
    if len(set(most.values())) > 1:
        notes.append(f"Tasks have from {min(most.values())} to {max(most.values())} seeds. Each weighs the same.")
    notes += _repeated_envs(bounds)
    notes += _mixed_code([record for record in records if record["task"] in bounds and record["algo"] in algos])
    table = pd.DataFrame(counts, pd.Index(every_algo, name="algo"))
    others = table.drop(algos).reset_index().to_dict("records") + [{"task": task} for task in reasons]
    return Selection(bounds, algos, table, pd.DataFrame(others, columns=["algo", "task", *counts]), notes)


def _listed(items: Iterable[str]) -> str:
    texts = list(items)
    rest = len(texts) - MAX_LISTED
    return "; ".join(texts if rest < 2 else [*texts[:MAX_LISTED], f"and {rest} more tasks"])


def _repeated_envs(tasks: Iterable[str]) -> Iterator[str]:
    """A trial with a small budget stays in its folder, and would count as another task beside the real runs."""
    by_env = defaultdict(list)
    for task in tasks:
        by_env[BUDGET.sub("", task)].append(task)
    for env, same in by_env.items():
        if len(same) > 1:
            yield (
                f"{env} counts as {len(same)} tasks: {_listed(same)}. "
                "To count it once, move the other runs out of the folder."
            )


def _mixed_code(records: Sequence[RunRecord]) -> Iterator[str]:
    """Names keep versions apart within a task. Across tasks, one name may still stand for several."""
    seen: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for record in records:
        for name, version in (record["used"]["algo"] | {"the zoo's key": record["settings"]["algo"]}).items():
            seen[record["algo"]][name].add(version)
    for algo, versions in seen.items():
        if differing := [name for name in versions if len(versions[name]) > 1]:
            yield f"{algo} did not run the same code on all tasks. These differ: {', '.join(differing)}."
