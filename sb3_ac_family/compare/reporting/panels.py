"""The five figures of an aggregate, each as wide as a paper's column."""

from textwrap import fill
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from sb3_ac_family.compare.analysis.aggregation import ESTIMATE, Aggregate
from sb3_ac_family.compare.reporting import drawing
from sb3_ac_family.compare.reporting.drawing import Styles, draw_band
from sb3_ac_family.compare.reporting.formatting import absent_runs

MAX_PAIRS = 10
IQM = "IQM of normalised scores"
DESCRIPTIONS = {
    "iqm": "The interquartile mean of each algorithm's normalised scores",
    "profiles": "The share of runs above each normalised score",
    "improvement": "The probability that one algorithm beats another",
    "steps": "The interquartile mean against steps",
    "time": "The interquartile mean against training time",
}


def plot_aggregate(aggregate: Aggregate, clock: str = "wall") -> dict[str, Figure]:
    """The pages of `aggregate.pdf`, under the names `iqm`, `profiles`, `improvement`, `steps` and `time`.

    Args:
        aggregate: What `aggregate` returns.
        clock: `"wall"` or `"cpu"`, the seconds on the time axis.
    """
    return draw_panels(aggregate, clock, drawing.styles_of(aggregate.scores["algo"]))


@mpl.rc_context(drawing.PRINT)
def draw_panels(aggregate: Aggregate, clock: str, styles: Styles) -> dict[str, Figure]:
    """With the styles that the algorithms have in the other figures of a report."""
    drawing.check_clock(clock)
    labels, over = _labels(aggregate), f"over {len(aggregate.tasks)} tasks"
    legend = [(Line2D([], [], **styles[algo]), label) for algo, label in labels.items()]
    figures = {}

    def panel(name: str, title: str, **names: Any) -> Axes:
        figures[name] = drawing.column_page(1.9, f"{title} {over}", legend)
        drawing.style_axes(axes := figures[name].subplots())
        axes.set(**names)
        return axes

    names = [fill(label, 24) for label in labels.values()]
    figures["iqm"] = _intervals(aggregate.scores, names, styles, f"Interquartile mean {over}")
    figures["iqm"].axes[0].set_xlabel("Normalised score")

    axes = panel("profiles", "Performance profiles", xlabel="Normalised score τ", ylabel="Share of runs above τ")
    for index, (algo, rows) in enumerate(aggregate.profiles.groupby("algo", sort=False)):
        # Profiles often coincide for a stretch, so their markers are staggered.
        every = (index * 12 // len(labels), 12)
        draw_band(
            axes, rows["threshold"], rows[ESTIMATE].T.to_numpy(), styles[algo], markevery=every, drawstyle="steps-post"
        )

    figures["improvement"] = _improvement(aggregate, labels, styles, f"Probability of improvement {over}")

    same_budget = aggregate.tasks["timesteps"].nunique() == 1
    steps, steps_label = ("timesteps", "Steps") if same_budget else ("budget_share", "Share of each task's steps")
    seconds, seconds_label = drawing.CLOCKS[clock]
    by_steps = panel("steps", "Learning by steps,", xlabel=steps_label, ylabel=IQM)
    by_time = panel("time", "Learning by time,", xlabel=seconds_label.replace("Training", "Mean training"), ylabel=IQM)
    curves = aggregate.curves.groupby("algo", sort=False)
    for algo, rows in curves:
        draw_band(by_steps, rows[steps], rows[ESTIMATE].T.to_numpy(), styles[algo])
        draw_band(by_time, rows[seconds], rows[ESTIMATE].T.to_numpy(), styles[algo])
    by_steps.set_xlim(left=0)
    by_steps.xaxis.set_major_formatter(EngFormatter(sep="") if same_budget else PercentFormatter(1))
    drawing.scale_time(by_time, [rows[seconds].to_numpy() for _, rows in curves])
    return figures


def _labels(aggregate: Aggregate) -> dict[str, str]:
    """A figure goes into a paper without the report's notes, so it says itself where runs are absent."""
    absent = {row["algo"]: ", ".join(absent_runs(row)) for row in aggregate.scores.to_dict("records")}
    return {algo: f"{algo} ({text})" if text else algo for algo, text in absent.items()}


def _intervals(rows: pd.DataFrame, names: list[str], styles: Styles, title: str) -> Figure:
    lines = max((name.count("\n") + 1 for name in names), default=1)
    figure = drawing.column_page(0.6 + len(rows) * (0.07 + 0.115 * lines), title)
    drawing.style_axes(axes := figure.subplots())
    for place, row in enumerate(rows.to_dict("records")):
        style = styles[row["algo"]]
        axes.plot([row["low"], row["high"]], [place, place], color=style["color"], marker="|", linewidth=1.4)
        axes.plot(row["value"], place, markersize=4, **style)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5)
    return figure


def _improvement(aggregate: Aggregate, labels: dict[str, str], styles: Styles, title: str) -> Figure:
    """Each pair once, the higher IQM first. Of many pairs, those of the highest."""
    pairs, ranks = aggregate.improvement, {algo: rank for rank, algo in enumerate(labels)}
    pairs = pairs[pairs["algo"].map(ranks) < pairs["other"].map(ranks)]
    if len(pairs) > MAX_PAIRS:
        pairs = pairs[pairs["algo"] == next(iter(labels))]
    names = [
        fill(f"{labels[algo]} > {labels[other]}", 26) for algo, other in zip(pairs["algo"], pairs["other"], strict=True)
    ]
    figure = _intervals(pairs, names, styles, title if names else "Only one algorithm, so no pairs")
    figure.axes[0].axvline(0.5, color="black", linestyle=":", linewidth=0.8)
    figure.axes[0].set(xlim=(-0.04, 1.04), xticks=[0, 0.25, 0.5, 0.75, 1], xlabel="Probability")
    figure.axes[0].xaxis.set_major_formatter("{x:g}")
    return figure
