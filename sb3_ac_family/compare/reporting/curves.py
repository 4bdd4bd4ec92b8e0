"""Learning curves: the mean return over seeds against steps and against training time."""

from collections.abc import Iterator, Mapping, Sequence
from textwrap import fill
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from sb3_ac_family.compare.analysis import statistics
from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.reporting import drawing
from sb3_ac_family.compare.reporting.formatting import count

WIDTH, ROW_HEIGHT, DPI = 12.0, 3.8, 100
OPTIMUM: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}


class Curve(NamedTuple):
    """One algorithm on one task."""

    label: str
    style: dict
    steps: np.ndarray
    seconds: np.ndarray
    returns: statistics.Estimate


class TaskCurves(NamedTuple):
    """All that a task's figure shows."""

    title: str
    curves: list[Curve]
    optimum: float
    seconds_label: str


def plot_curves(results: pd.DataFrame, clock: str = "wall") -> Figure:
    """Draw a row for each task, and return the figure.

    A band is the 95% interval of the mean or, with fewer than five seeds, their range.

    Args:
        results: What `read_results` returns, or some of its rows.
        clock: `"wall"` or `"cpu"`, the seconds on the time axis.
    """
    if results.empty:
        raise ComparisonError("There is nothing to plot: results has no rows.")
    return draw_rows(list(curves_by_task(results, clock, drawing.styles_of(results["algo"]), {})))


def curves_by_task(
    results: pd.DataFrame, clock: str, styles: drawing.Styles, failures: Mapping[tuple[str, str], int]
) -> Iterator[TaskCurves]:
    """The curves of each task. `failures` counts the failed runs by task and algorithm."""
    drawing.check_clock(clock)
    seconds_column, seconds_label = drawing.CLOCKS[clock]
    for task, rows in results.groupby("task", sort=False):
        curves = []
        for algo, runs in rows.groupby("algo", sort=False):
            returns = runs.pivot(index="seed", columns="timesteps", values="mean_return")
            mean = statistics.estimate(returns.to_numpy())
            if len(returns) < statistics.MIN_SEEDS:
                mean = mean._replace(low=returns.min().to_numpy(), high=returns.max().to_numpy())
            failed = failures.get((str(task), str(algo)), 0)
            label = f"{algo} ({count(len(returns), 'seed')}{f', {failed} failed' * bool(failed)})"
            seconds = runs.groupby("timesteps")[seconds_column].mean().to_numpy()
            curves.append(Curve(label, styles[str(algo)], returns.columns.to_numpy(), seconds, mean))
        yield TaskCurves(str(task), curves, rows["optimum"].iloc[0], seconds_label)


@mpl.rc_context(drawing.PLAIN_TEXT)
def draw_rows(tasks: Sequence[TaskCurves]) -> Figure:
    """For a screen."""
    figure = Figure(figsize=(WIDTH, ROW_HEIGHT * len(tasks)), dpi=DPI)
    # Fixed margins: a layout engine doubles the time of a large report, and its rows would not line up.
    top, bottom = 1 - 0.12 / len(tasks), 0.15 / len(tasks)
    figure.subplots_adjust(left=0.08, right=0.79, top=top, bottom=bottom, wspace=0.07, hspace=0.37)
    rows = figure.subplots(len(tasks), 2, sharey="row", squeeze=False)
    for (by_steps, by_time), task in zip(rows, tasks, strict=True):
        _draw_task(by_steps, by_time, task)
        by_time.set_xlim(left=0)
        by_steps.set_title(fill(task.title, 110), loc="left", y=1, fontsize=11, fontweight="bold")
        legend = [(line, fill(label, 26)) for line, label in _legend(task)]
        by_time.legend(
            *zip(*legend, strict=True),
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            frameon=False,
            fontsize=min(10, 140 / len(legend)),
        )
    return figure


@mpl.rc_context(drawing.PRINT)
def draw_page(task: TaskCurves) -> Figure:
    """For a paper's column."""
    figure = drawing.column_page(3.5, task.title, _legend(task))
    by_steps, by_time = figure.subplots(2, 1, sharey=True)
    _draw_task(by_steps, by_time, task)
    by_time.set_ylabel(by_steps.get_ylabel())
    drawing.scale_time(by_time, [curve.seconds for curve in task.curves])
    return figure


def _legend(task: TaskCurves) -> list[tuple]:
    optimum = [(Line2D([], [], **OPTIMUM), "exact optimum")] if np.isfinite(task.optimum) else []
    return [(Line2D([], [], **curve.style), curve.label) for curve in task.curves] + optimum


def _draw_task(by_steps: Axes, by_time: Axes, task: TaskCurves) -> None:
    for curve in task.curves:
        drawing.draw_band(by_steps, curve.steps, curve.returns, curve.style)
        drawing.draw_band(by_time, curve.seconds, curve.returns, curve.style)
    for axes in (by_steps, by_time):
        drawing.style_axes(axes)
        if np.isfinite(task.optimum):
            axes.axhline(task.optimum, **OPTIMUM)
            axes.autoscale(axis="y")
    by_steps.set_xlim(left=0)
    by_steps.set(xlabel="Steps", ylabel="Mean return")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set_xlabel(task.seconds_label)
