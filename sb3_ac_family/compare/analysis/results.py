"""Stored runs as tables: every evaluation, the final scores of each algorithm, and each pair of algorithms."""

import os
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from sb3_ac_family.compare.analysis import statistics
from sb3_ac_family.compare.analysis.names import name_records
from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.store import RunRecord, read_records
from sb3_ac_family.compare.zoo_runs import read_zoo_runs, zoo_folders

RESULT_COLUMNS = [
    *["algo", "env", "seed", "timesteps", "mean_return", "std_return", "train_seconds", "cpu_seconds"],
    *["cut_episodes", "task", "n_timesteps", "exact_return", "optimum", "zoo_algo", "folder"],
]
SUMMARY_COLUMNS = [
    *["task", "env", "algo", "seeds", "mean", "mean_low", "mean_high", "iqm", "iqm_low", "iqm_high", "min", "max"],
    *["train_seconds", "cpu_seconds", "steps_per_second", "steps_per_cpu_second", "exact_mean", "optimum"],
]
PAIR_COLUMNS = ["task", "algo", "other", "probability", "p_value"]


def read_results(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """The finished runs in `compare`'s or the zoo's folders, with a row for each evaluation, as in `results.csv`."""
    return to_frame(load(*folders))


def summarize(results: pd.DataFrame) -> pd.DataFrame:
    """The final scores over seeds: a row for each task and algorithm, the highest mean first.

    Args:
        results: What `read_results` returns, or some of its rows.
    """
    rows = []
    for (task, algo), final in final_scores(results).groupby(["task", "algo"], sort=False):
        scores, first = final["mean_return"].to_numpy(), final.iloc[0]
        mean, iqm = statistics.estimate(scores), statistics.estimate(scores, statistics.interquartile_mean)
        seconds = final[["train_seconds", "cpu_seconds"]].mean()
        numbers = [*mean, *iqm, scores.min(), scores.max(), *seconds, *(first["timesteps"] / seconds)]
        numbers += [final["exact_return"].mean(skipna=False), first["optimum"]]
        rows.append([task, first["env"], algo, len(scores), *map(float, numbers)])
    summary = pd.DataFrame(rows, columns=SUMMARY_COLUMNS)
    return summary.sort_values(["task", "mean"], ascending=[True, False], kind="stable", ignore_index=True)


def pairwise(results: pd.DataFrame) -> pd.DataFrame:
    """For each ordered pair on a task, the `probability` that a run of `algo` beats one of `other`, and its `p_value`.

    Args:
        results: What `read_results` returns, or some of its rows.
    """
    rows = []
    for task, final in final_scores(results).groupby("task", sort=False):
        scores = {algo: runs.to_numpy() for algo, runs in final.groupby("algo", sort=False)["mean_return"]}
        for algo, other in combinations(scores, 2):
            probability = statistics.probability_of_improvement(scores[algo], scores[other])
            p_value = statistics.p_value(scores[algo], scores[other])
            rows += [[task, algo, other, probability, p_value], [task, other, algo, 1 - probability, p_value]]
    return pd.DataFrame(rows, columns=PAIR_COLUMNS)


def final_scores(results: pd.DataFrame) -> pd.DataFrame:
    """The rows at each task's last step count."""
    if results.duplicated(["task", "algo", "seed", "timesteps"]).any():
        raise ComparisonError("A run appears twice in the results. Read several folders with one read_results(a, b).")
    return results[results["timesteps"] == results.groupby("task")["timesteps"].transform("max")]


def load(*folders: str | os.PathLike[str]) -> list[RunRecord]:
    """The records of the folders, each run once, with the names under which its `task` and its `algo` are shown."""
    if not folders:
        raise ComparisonError("Give at least one output folder of a comparison.")
    found: list[RunRecord] = []
    of_the_zoo: list[Path] = []
    for folder in map(Path, folders):
        if stored := read_records(folder):
            found += stored
        elif runs := zoo_folders(folder):
            of_the_zoo += runs
        else:
            raise ComparisonError(f"{folder} holds no runs. Give the zoo's log folder, or that of `sb3-ac compare`.")
    found += read_zoo_runs(of_the_zoo)
    return sorted(name_records(found), key=lambda record: (record["task"], record["algo"], record["seed"]))


def to_frame(records: list[RunRecord]) -> pd.DataFrame:
    """A row for each evaluation of the finished runs among `records`."""
    columns: dict[str, list[Any]] = {name: [] for name in RESULT_COLUMNS}
    for record in records:
        if "error" in record:
            continue
        task, n_points = record["settings"]["task"], len(record["evaluations"]["timesteps"])
        evaluations = record["evaluations"] | {"exact_return": [None] * (n_points - 1) + [record["exact_return"]]}
        constants = {name: record[name] for name in ("algo", "seed", "task", "optimum", "folder")}
        constants |= {"env": task["env"], "n_timesteps": task["n_timesteps"], "zoo_algo": record["settings"]["algo"]}
        for name, column in columns.items():
            column += [constants[name]] * n_points if name in constants else evaluations[name]
    return pd.DataFrame(columns).astype({"exact_return": float, "optimum": float})
