"""How scores are worded, wherever the report shows them."""

from collections.abc import Mapping
from typing import Any

Table = list[list[str]]  # The first row is the header.


def number(value: float) -> str:
    """Four significant digits, and no exponent for a large return."""
    return f"{value:,.0f}" if abs(value) >= 999.95 else f"{value:.4g}"


def count(n: int, noun: str) -> str:
    """Such as "1 run" or "1,000 runs"."""
    return f"{n:,} {noun}{'s' * (n != 1)}"


def with_interval(value: str, low: str, high: str) -> str:
    """With too few seeds the ends are NaN, and are left out."""
    return value if low == "nan" else f"{value} ({low} to {high})"


def absent_runs(scores: Mapping[Any, Any]) -> list[str]:
    """Such as "2 failed", for a row of `Aggregate.scores`."""
    return [f"{scores[f'{kind}_runs']} {kind}" for kind in ("failed", "missing") if scores[f"{kind}_runs"]]


def pair_table(algos: list[str], cells: Mapping[tuple[str, str], str]) -> Table:
    """A row and a column for each algorithm."""
    rows = [[algo, *(cells.get((algo, other), "") for other in algos)] for algo in algos]
    return [["Beats", *algos], *rows] if cells else []
