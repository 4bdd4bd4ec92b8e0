"""Reference scores: for each task, the return that counts as 0 and the one that counts as 1."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path

from sb3_ac_family.compare.errors import ComparisonError, nearest
from sb3_ac_family.zoo.values import DOTTED, WITH_COMMAS

Bounds = dict[str, tuple[float, float]]
ReferenceScores = Mapping[str, tuple[float, float]] | str | os.PathLike[str]
HEADINGS = [("env", "task", "game"), ("low", "min", "random"), ("high", "max", "human", "expert")]
LAYOUT = "Write a CSV file with the header env,low,high and rows such as CartPole-v1,22,500."


def read_reference(scores: ReferenceScores) -> Bounds:
    """The checked scores of a mapping or of a CSV file."""
    if isinstance(scores, Mapping):
        rows = [("reference_scores", *row) for row in scores.items()]
    elif isinstance(scores, str | os.PathLike):
        rows = list(_read(Path(scores)))
    else:
        raise ComparisonError("reference_scores must be a CSV file's path, or a dict as in {'CartPole-v1': (22, 500)}.")
    found: Bounds = {}
    for place, name, pair in rows:
        ends = tuple(pair) if isinstance(pair, Iterable) else ()
        if not isinstance(name, str) or not name:
            raise ComparisonError(f"{place}: {name!r} is no env id.")
        if len(ends) != 2 or not all(isinstance(end, Real) and math.isfinite(end) for end in ends):
            raise ComparisonError(f"{place}: {name} needs two finite numbers, low and high, not {pair!r}.")
        if ends[0] >= ends[1]:
            raise ComparisonError(f"{place}: the low score of {name}, {ends[0]:g}, must be below the high one.")
        if _folded(name) in map(_folded, found):
            raise ComparisonError(f"{place}: {name} appears twice. Keep one.")
        found[name] = (float(ends[0]), float(ends[1]))
    return found


def bounds_of(tasks: Iterable[str], reference: Bounds) -> Bounds:
    """Each task's scores, under the longest name that its title begins with: its env's id, or more of the title."""
    found, lacking = {}, []
    for task in tasks:
        names = [name for name in reference if re.match(re.escape(_folded(name)) + r"($|,|\()", _folded(task))]
        if names:
            found[task] = reference[max(names, key=lambda name: len(_folded(name)))]
        else:
            like = nearest(re.split(r"[ ,]", task)[0], reference, cutoff=0.6)
            lacking.append(f"The reference scores have no row for {task}." + f" The nearest is {like}." * bool(like))
    if lacking:  # One task on another scale would distort the whole aggregate.
        raise ComparisonError("\n".join([*lacking, "Give scores for every task, or for none."]))
    return found


def _folded(name: str) -> str:
    """A title quotes an env's arguments as Python does, but people type them as on the command line."""
    return re.sub(r"[\s'\"]", "", name.lower()).replace(":", "=")


def _read(path: Path) -> Iterator[tuple[str, str, tuple[float, float]]]:
    """For each row, where it is in the file, its name and its two scores."""
    lines = io.StringIO(_text(path).replace("−", "-"), newline=None).readlines()
    # A first line such as "sep=;" is meant for Excel.
    numbered = [(n, line) for n, line in enumerate(lines, 1) if line.strip() and not line.startswith(("#", "sep="))]
    delimiter = max(",;\t", key=numbered[0][1].count) if numbered else ","
    try:
        rows = [(n, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])) for n, line in numbered]
    except csv.Error as error:
        raise ComparisonError(f"{path} is no CSV file ({error}). {LAYOUT}") from error
    rows = [(n, [cell.strip() for cell in cells]) for n, cells in rows if "".join(cells).strip()]
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    columns = [[index for index, cell in enumerate(header) if cell in names] for names in HEADINGS]
    for names, matches in zip(HEADINGS, columns, strict=True):
        if len(matches) != 1:
            raise ComparisonError(f"{path} needs exactly one column named {' or '.join(names)}. {LAYOUT}")
    if len(rows) == 1:
        raise ComparisonError(f"{path} has no rows. {LAYOUT}")

    point_is_decimal = _has_decimal_points([cell for _, cells in rows[1:] for cell in cells], delimiter)
    for n, cells in rows[1:]:
        place = f"{path}, line {n}"
        if len(cells) <= max(map(max, columns)) or any(cells[len(header) :]):
            raise ComparisonError(
                f"{place} has {len(cells)} cells under {len(header)} headings. "
                "Write numbers without commas, and put a name that has one in quotes."
            )
        name, low, high = (cells[index] for (index,) in columns)
        ends = _number(low, point_is_decimal, place), _number(high, point_is_decimal, place)
        yield place, name.removeprefix("'"), ends  # The report's own CSV files put an apostrophe before some ids.


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ComparisonError(f"Cannot read the reference scores {path}: {error.strerror}.") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf")):
        raise ComparisonError(f"{path} is a workbook. Save it as CSV.")
    return content.decode(json.detect_encoding(content), errors="replace")


def _has_decimal_points(cells: list[str], delimiter: str) -> bool:
    """Whether the file shows that 12.135 is about twelve. Where decimals have commas, it may be twelve thousand."""
    if delimiter == ";" or any(re.fullmatch(WITH_COMMAS, cell) for cell in cells):
        return False
    decimals = [cell for cell in cells if re.fullmatch(r"[-+]?\d*\.\d+", cell)]
    return delimiter == "," or any(not re.fullmatch(DOTTED, cell) for cell in decimals)


def _number(text: str, point_is_decimal: bool, place: str) -> float:
    with_point = text.replace(",", ".")
    if re.fullmatch(DOTTED, with_point) and ("," in text or not point_is_decimal):
        whole = with_point.replace(".", "")
        raise ComparisonError(f"{place}: {text} may have a thousands separator. Write {whole} or {with_point}0.")
    try:
        return float(with_point)
    except ValueError:
        raise ComparisonError(f"{place}: {text!r} is not a plain number, such as -280.2 or 12135.") from None
