"""What the report says across tasks, as plain text that the Markdown and the HTML both lay out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_ac_family.compare.aggregation import Aggregate
from sb3_ac_family.compare.sections import Table, number


@dataclass(frozen=True)
class Overview:
    """The opening of a report on several tasks. Without an aggregate, it only says why there is none."""

    title: str
    method: str
    notes: list[str]
    scores: Table = field(default_factory=list)
    pairs: Table = field(default_factory=list)
    scales: Table = field(default_factory=list)


def build_overview(aggregate: Aggregate) -> Overview:
    """The tables of `aggregate`, with a column for failed or missing runs only if there are any."""
    algos = list(aggregate.scores["algo"])
    interval = " (95% interval)" if aggregate.scores["low"].notna().any() else ""
    absent = [kind for kind in ("failed", "missing") if aggregate.scores[f"{kind}_runs"].any()]
    scores = [["Algorithm", f"IQM{interval}", "Runs", *map(str.title, absent)]] + [
        [row["algo"], _with_interval(row, 3), str(row["runs"]), *(str(row[f"{kind}_runs"]) for kind in absent)]
        for row in aggregate.scores.to_dict("records")
    ]
    cells = {(row["algo"], row["other"]): _with_interval(row, 2) for row in aggregate.improvement.to_dict("records")}
    pairs = [["Beats", *algos], *([algo, *(cells.get((algo, other), "") for other in algos)] for algo in algos)]
    scales = [[row["task"], number(row["low"]), number(row["high"])] for row in aggregate.tasks.to_dict("records")]
    return Overview(
        title=f"Across {len(aggregate.tasks)} tasks",
        method=f"{aggregate.normalisation} IQM is the mean of the middle half of all runs' normalised final scores.",
        notes=aggregate.notes,
        scores=scores,
        pairs=pairs if cells else [],
        scales=[["Task", "Low (0)", "High (1)"], *scales],
    )


def _with_interval(row: Any, digits: int) -> str:
    value, low, high = (f"{row[name]:z.{digits}f}" for name in ("value", "low", "high"))
    return value if np.isnan(row["low"]) else f"{value} ({low} to {high})"
