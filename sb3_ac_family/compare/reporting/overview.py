"""What the report says across tasks, as plain text that the Markdown and the HTML both lay out."""

from dataclasses import dataclass, field
from typing import Any

from sb3_ac_family.compare.analysis.aggregation import ESTIMATE, Aggregate
from sb3_ac_family.compare.reporting.formatting import Table, number, pair_table, with_interval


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
        [row["algo"], _estimate(row, 3), str(row["runs"]), *(str(row[f"{kind}_runs"]) for kind in absent)]
        for row in aggregate.scores.to_dict("records")
    ]
    cells = {(row["algo"], row["other"]): _estimate(row, 2) for row in aggregate.improvement.to_dict("records")}
    scales = [[row["task"], number(row["low"]), number(row["high"])] for row in aggregate.tasks.to_dict("records")]
    return Overview(
        title=f"Across {len(aggregate.tasks)} tasks",
        method=f"{aggregate.normalisation} IQM is the mean of the middle half of all runs' normalised final scores.",
        notes=aggregate.notes,
        scores=scores,
        pairs=pair_table(algos, cells),
        scales=[["Task", "Low (0)", "High (1)"], *scales],
    )


def _estimate(row: Any, digits: int) -> str:
    return with_interval(*(f"{row[name]:z.{digits}f}" for name in ESTIMATE))
