"""A schedule that is a user's function, as a table of its values."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from sb3_ac_family.declarations import PlainData

FIRST_POINTS, MOST_POINTS, TOLERANCE = 257, 4000, 1e-5


class TabulatedSchedule(PlainData):
    """Straight lines between the `values` at the points `progress`."""

    def __init__(self, progress: Iterable[float], values: Iterable[float]) -> None:
        self.progress, self.values = np.fromiter(progress, float), np.fromiter(values, float)

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self.progress, self.values))

    def __repr__(self) -> str:
        return f"TabulatedSchedule(from {self(1)} to {self(0)})"


def tabulate(schedule: Callable[[float], float], exact_at: Iterable[float] = ()) -> TabulatedSchedule:
    """The table has more points where the function bends or jumps, and the very values at the points `exact_at`."""

    def value(progress: float) -> float:
        try:
            return float(schedule(progress))
        except (ArithmeticError, ValueError):  # A run never gets to 0, so a schedule need have no value there.
            return math.nan

    table = {progress: value(progress) for progress in np.linspace(0, 1, FIRST_POINTS).tolist()}
    if not math.isfinite(table[0]):
        table[0] = float(schedule(1e-9))
    spans = list(zip(table, list(table)[1:], strict=False))
    while spans and len(table) < MOST_POINTS:
        low, high = spans.pop(0)
        found = value(middle := (low + high) / 2)
        if abs(found - (table[low] + table[high]) / 2) > TOLERANCE * abs(found) and high - low > 1e-12:
            table[middle] = found
            spans += [(low, middle), (middle, high)]
    table |= {progress: value(progress) for progress in exact_at}
    line = TabulatedSchedule([0, 1], [table[0], table[1]])
    if all(line(progress) == found for progress, found in table.items()):
        return line
    return TabulatedSchedule(*zip(*sorted(table.items()), strict=True))
