"""A whole comparison: plan it, train what is missing, and report."""

import os
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
import torch as th
from tqdm.auto import tqdm

from sb3_ac_family.compare import store
from sb3_ac_family.compare.analysis.names import task_titles
from sb3_ac_family.compare.analysis.reference import ReferenceScores, bounds_of
from sb3_ac_family.compare.analysis.results import read_results, summarize
from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.experiments import Run, Variant
from sb3_ac_family.compare.reporting.drawing import check_clock
from sb3_ac_family.compare.reporting.report import reference_for, write_report
from sb3_ac_family.compare.running import local


class FailedRunsWarning(UserWarning):
    """Some runs of a comparison failed."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns.

    Attributes:
        results: Every evaluation in the output folder, as from `read_results`.
        summary: The text of `summary.md`.
        n_trained: How many runs this call trained and stored. The others were stored before, or failed.
        failures: The error of each run of this call that failed, by the run's description.
    """

    results: pd.DataFrame = field(repr=False)
    summary: str = field(repr=False)
    n_trained: int
    failures: dict[str, str]

    def _repr_html_(self) -> str:
        """For a notebook: the final scores, with a row for each task and algorithm."""
        scores = summarize(self.results)[["task", "algo", "seeds", "mean", "mean_low", "mean_high", "train_seconds"]]
        no_formulas = "tex2jax_ignore mathjax_ignore"  # A label may hold dollar signs.
        html = scores.to_html(index=False, na_rep="", float_format="{:.4g}".format, classes=no_formulas)
        if self.failures:
            html += f"<p>Failed runs, which are left out: {len(self.failures)}. See <code>failures</code>.</p>"
        return html


def compare(
    algos: str | Variant | Iterable[str | Variant],
    envs: str | Iterable[str],
    *,
    output: str | os.PathLike[str],
    seeds: int | Iterable[int] = 5,
    n_timesteps: float | None = None,
    evaluations: int = 10,
    eval_episodes: int = 20,
    eval_max_steps: int | None = None,
    stochastic: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: str | Iterable[str] = (),
    device: str = "cpu",
    jobs: int | None = None,
    scheduler: str | None = None,
    clock: str = "wall",
    reference_scores: ReferenceScores | None = None,
    progress_bar: bool = True,
) -> Comparison:
    """Train each algorithm on each env with each seed, unless `output` has that run already, and write the report.

    Args:
        algos: Zoo keys, such as `"npg"`, `"trpo"` or one that you gave `register_algorithm`, and variants.
        envs: Gymnasium ids.
        output: The folder for the runs and the report.
        seeds: How many seeds, counted from 0, or the seeds themselves.
        n_timesteps: The budget of every run. It may be left out if the entries for each env agree on one.
        evaluations: How many evenly spaced step counts are scored.
        eval_episodes: Episodes in each evaluation.
        eval_max_steps: Where evaluation episodes are cut. The default is the env's own limit; for an env that has
            none, 1,000 steps with `Discrete` observations and 10,000 with others.
        stochastic: Sample actions in evaluation, rather than take the greedy one.
        env_kwargs: Arguments of the envs, in training and evaluation.
        gym_packages: Modules to import so that they register their envs and algorithms.
        device: The torch device of every run.
        jobs: How many runs at a time. The default is one for each core, or for each thread of `scheduler`'s workers.
        scheduler: The address of a Dask scheduler whose workers train, in place of this machine.
        clock: `"wall"` or `"cpu"`, the seconds on the curves' time axis.
        reference_scores: For each env id, the returns that count as 0 and as 1 across tasks: a dict of pairs, or a CSV
            file. The default is the lowest and the highest evaluation on the task.
        progress_bar: Show progress over all runs.

    Raises:
        ComparisonError: The plan cannot run. Nothing has been trained.
    """
    from sb3_ac_family.compare.planning import plan
    from sb3_ac_family.compare.running import dry_run  # Only training needs the zoo.

    def optional(name: str, value: float | None) -> int | None:
        return None if value is None else plan.whole_number(name, value)

    output, jobs = Path(output), optional("jobs", jobs)
    check_clock(clock)
    if scheduler is not None and find_spec("distributed") is None:
        raise ComparisonError("A scheduler needs Dask. Install it with: pip install 'sb3-ac-family[cluster]'")
    try:
        th.device(device)
    except RuntimeError:
        raise ComparisonError(f"device must be a torch device, such as 'cpu' or 'cuda', not {device!r}.") from None
    if output.exists() and not output.is_dir():
        raise ComparisonError(f"The output {output} is a file. Give a folder.")
    reference = reference_for(output, reference_scores)
    options = plan.Options(
        n_timesteps=optional("n_timesteps", n_timesteps),
        evaluations=plan.whole_number("evaluations", evaluations),
        eval_episodes=plan.whole_number("eval_episodes", eval_episodes),
        eval_max_steps=optional("eval_max_steps", eval_max_steps),
        stochastic=stochastic,
        env_kwargs=env_kwargs or {},
        gym_packages=tuple(_listed(gym_packages)),
        device=device,
    )
    chosen_seeds = plan.plan_seeds(seeds)
    variants = [Variant(algo, algo) if isinstance(algo, str) else algo for algo in _listed(algos)]
    experiments = plan.plan_experiments(variants, list(dict.fromkeys(_listed(envs))), options)
    # A damaged folder or a task without reference scores is refused now, and not after hours of training.
    settings = [record["settings"] for record in store.read_records(output)] + [one.settings for one in experiments]
    if reference is not None:
        bounds_of(task_titles(one["task"] for one in settings).values(), reference)

    # Seed by seed, so that an interrupted comparison has about as many runs of each algorithm.
    runs = [Run(experiment, seed) for seed in chosen_seeds for experiment in experiments]
    unfinished = [one for one in experiments if not all(store.is_stored(output, Run(one, s)) for s in chosen_seeds)]
    dry_run.check_experiments_start(unfinished)
    with store.lock(output, unfinished):
        missing = [run for run in runs if not store.is_stored(output, run)]  # Another command may just have ended.
        store.mark_current(output, experiments)
        if progress_bar:
            print(f"Runs to train: {len(missing)}. Stored before: {len(runs) - len(missing)}.", file=sys.stderr)
        failures = _train(missing, output, scheduler, jobs, progress_bar) if missing else {}

    summary = write_report(output, clock=clock, reference_scores=reference)
    if failures:
        message = f"{len(failures)} of {len(runs)} runs failed. Their errors are in {output / 'report.html'}."
        warnings.warn(message, FailedRunsWarning, stacklevel=2)
    return Comparison(read_results(output), summary, len(missing) - len(failures), failures)


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Variant) else list(value)


def _train(runs: Sequence[Run], output: Path, scheduler: str | None, jobs: int | None, show: bool) -> dict[str, str]:
    """Train and store `runs`, and return the errors of those that failed."""
    failures: dict[str, str] = {}
    shares, lock = [0.0] * len(runs), threading.Lock()
    layout = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
    with tqdm(total=len(runs), desc=f"0/{len(runs)} runs", bar_format=layout, smoothing=0, disable=not show) as bar:

        def advance(index: int, share: float) -> None:
            with lock:
                shares[index] = max(shares[index], share)
                bar.update(sum(shares) - bar.n)

        if scheduler is None:
            outcomes = local.execute(runs, jobs, advance)
        else:
            from sb3_ac_family.compare.running import cluster  # Dask is an extra.

            outcomes = cluster.execute(runs, scheduler, jobs, advance)
        with closing(outcomes):
            for n_ended, (index, outcome) in enumerate(outcomes, start=1):
                store.save(output, runs[index], outcome)
                if error := outcome.record.get("error"):
                    failures[str(runs[index])] = error
                    if show:
                        bar.write(f"Failed: {runs[index]}: {error}", file=sys.stderr)
                advance(index, 1.0)
                bar.set_description_str(f"{n_ended}/{len(runs)} runs" + f", {len(failures)} failed" * bool(failures))
    return failures
