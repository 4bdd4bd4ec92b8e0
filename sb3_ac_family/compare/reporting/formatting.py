"""How scores are worded, wherever the report shows them."""

from collections.abc import Mapping
from typing import Any


def number(value: float) -> str:
    """Four significant digits, and no exponent for a large return."""
    return f"{value:,.0f}" if abs(value) >= 999.95 else f"{value:.4g}"


def count(n: int, noun: str) -> str:
    """Such as "1 run" or "1,000 runs"."""
    return f"{n:,} {noun}{'s' * (n != 1)}"


def absent_runs(scores: Mapping[Any, Any]) -> list[str]:
    """Such as "2 failed", for a row of `Aggregate.scores`."""
    return [f"{scores[f'{kind}_runs']} {kind}" for kind in ("failed", "missing") if scores[f"{kind}_runs"]]
