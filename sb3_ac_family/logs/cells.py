"""From the cells of a column to arrays, and back. A fault is named with its row's label in the DataFrame."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_ac_family.maths.arrays import leaves
from sb3_ac_family.spaces.flat import FlatDict

Column = Any
"""An array with a row for each cell, or a tuple or dict of such arrays."""
SAMPLE_ROWS = 50_000
TRUTH = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}


def refuse(column: pd.Series, wrong: Any, why: str) -> None:
    """Raise `ValueError` for the first cell that is marked as `wrong`, if there is one."""
    if (rows := np.flatnonzero(wrong)).size:
        cell, label = column.iloc[rows[:1]].tolist()[0], column.index[rows[:1]].tolist()[0]
        others = f" The same goes for {len(rows) - 1:,} more." if len(rows) > 1 else ""
        if _is_empty(cell):
            raise ValueError(f"Row {label!r} of the log has an empty cell in the column {column.name!r}.{others}")
        raise ValueError(f"Row {label!r} of the log has the {column.name} {cell!r:.80}, {why}.{others}")


def _is_empty(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.api.types.is_scalar(cell) and pd.isna(cell)


def numbers(column: pd.Series) -> np.ndarray:
    """The finite number in each cell. Integers stay integers."""
    found = column if column.dtype.kind in "iufb" else pd.to_numeric(column.astype(object), errors="coerce")
    values = found.to_numpy(np.int64) if found.dtype.kind in "iub" and not found.hasnans else found.to_numpy(float)
    refuse(column, ~np.isfinite(values), "which is not a finite number")
    return values


def flags(column: pd.Series) -> np.ndarray:
    if column.dtype == bool:
        return column.to_numpy()
    codes, distinct = pd.factorize(column)
    truths = np.array([*(TRUTH.get(str(cell).strip().lower(), -1) for cell in distinct), -1], np.int8)[codes]
    refuse(column, truths < 0, "which is neither True nor False")
    return truths > 0


def batch_of(column: pd.Series) -> Column:
    """Cells that hold numbers, arrays, or tuples or dicts of these, or the text that `to_csv` makes of them."""
    if column.dtype.kind in "iufb":
        return _as_integers(numbers(column))
    refuse(column, column.isna(), "")
    cells = column.tolist()
    if texts := {cell for cell in cells if isinstance(cell, str)}:
        read = {text: _literal(text) for text in texts}
        cells = [read[cell] if isinstance(cell, str) else cell for cell in cells]
    try:
        return _stacked(cells)
    except (ValueError, TypeError, LookupError):
        forms = [_form(cell) for cell in cells]
    shortened = [isinstance(cell, str) and "..." in cell for cell in column]
    refuse(column, shortened, "which was shortened when it was saved as text. Save large arrays with to_pickle")
    refuse(column, [form is None for form in forms], "which is not a finite number, or a list, tuple or dict of such")
    refuse(column, [form != forms[0] for form in forms], "which has another shape than that of the first row")
    raise ValueError(f"The log's column {column.name!r} holds different kinds of cell.")


def _literal(text: str) -> Any:
    text = text.strip()
    try:  # Without brackets, 1,5 would pass for a pair.
        return ast.literal_eval(_without_numpy(text)) if text.startswith(("(", "[", "{")) else float(text)
    except (ValueError, SyntaxError, TypeError):
        return None


def _without_numpy(text: str) -> str:
    """NumPy prints an array without commas, and inside a tuple or a dict, with the name of its type."""
    if text.startswith("[") and "," not in text:
        text = re.sub(r"(?<=[^\s\[])\s+(?=[^\s\]])", ",", text)
    if "array(" in text or "np." in text:
        text = re.sub(r"np\.(True|False)_|(?:array|np\.\w+)(?=\()|,\s*dtype=\w+|,\s*shape=\(.*?\)", r"\1", text)
    return text


def _stacked(cells: list[Any]) -> Column:
    first = cells[0]
    if isinstance(first, dict):
        return {key: _stacked([cell[key] for cell in cells]) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and len(set(map(_form, first))) > 1):
        if set(map(len, cells)) != {len(first)}:
            raise ValueError("different lengths")
        return tuple(_stacked([cell[part] for cell in cells]) for part in range(len(first)))
    values = np.array(cells)
    if values.dtype.kind not in "iufb" or not np.isfinite(values).all():
        raise ValueError("not finite numbers")
    return _as_integers(values)


def _form(cell: Any) -> tuple | None:
    try:
        return tuple(part.shape for part in leaves(_stacked([cell])))
    except (ValueError, TypeError, LookupError):
        return None


def _as_integers(values: np.ndarray) -> np.ndarray:
    """Whole numbers as integers, so that they can index a table."""
    if values.dtype.kind == "f" and not ((values == np.rint(values)) & (np.abs(values) < np.float64(2**53))).all():
        return values
    return values.astype(np.int64) if values.dtype.kind in "fb" else values


def flat(batch: Column) -> np.ndarray:
    """A matrix with all the numbers of a cell in its row."""
    matrices = [part.reshape(len(part), -1) for part in leaves(batch)]
    return matrices[0] if len(matrices) == 1 else np.hstack(matrices)


def some_columns(matrix: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the columns, evenly spaced."""
    return matrix[:, :: -(-matrix.shape[1] // most)]


def each(batch: Column, as_lists: bool = False) -> Iterator[Any]:
    """The cells of a batch. With `as_lists`, vectors are lists, which `to_csv` writes with all their digits."""
    if isinstance(batch, dict):
        return (dict(zip(batch, cell, strict=True)) for cell in each(tuple(batch.values()), as_lists))
    if isinstance(batch, tuple):
        return zip(*(each(part, as_lists) for part in batch), strict=True)
    batch = np.asarray(batch)
    return iter(batch.tolist() if batch.ndim <= 1 + as_lists else batch.copy())


def converted(column: pd.Series, function: Any) -> pd.Series:
    """`function` of what each cell holds. A cell that holds nothing that can be read stays, to be refused later."""

    def convert(cell: Any) -> Any:
        value = _literal(cell) if isinstance(cell, str) else cell
        return cell if value is None or _is_empty(value) else function(value)

    return column.map(convert)


def shaped(batch: Column, space: spaces.Space, name: str = "observations") -> Column:
    """The batch, nested as `space` is. A file does not keep a tuple and a vector apart."""
    if isinstance(space, FlatDict) and not (isinstance(batch, dict) and batch.keys() >= space.spaces.keys()):
        return space.flattened(shaped(batch, space.original, name))
    if isinstance(space, spaces.Dict):
        if not (isinstance(batch, dict) and batch.keys() >= space.spaces.keys()):
            raise ValueError(f"The log's {name} must be dicts with the keys of {space}.")
        return {key: shaped(batch[key], part, name) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        members = tuple(batch.swapaxes(0, 1)) if isinstance(batch, np.ndarray) and batch.ndim > 1 else batch
        if isinstance(members, tuple) and len(members) == len(space):
            return tuple(shaped(member, part, name) for member, part in zip(members, space.spaces, strict=True))
    elif not isinstance(batch, dict):
        if isinstance(batch, np.ndarray) and batch.ndim == 4 and sorted(batch.shape[1:]) == sorted(space.shape or ()):
            return batch  # A policy takes an image with its channels at either end.
        if (matrix := flat(batch)).shape[1] == np.prod(space.shape or ()):
            return matrix.reshape(len(matrix), *(space.shape or ()))
    raise ValueError(f"The log's {name}, such as {next(each(batch))!r:.80}, do not fit the space {space}.")


def factorize_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row, which only equal rows share, and for each number a row that has it."""
    some = matrix[:: max(1, len(matrix) // SAMPLE_ROWS), 0]
    if matrix.dtype.kind == "f" and len(some) >= SAMPLE_ROWS and len(pd.unique(some)) == len(some):
        return np.arange(len(matrix)), np.arange(len(matrix))  # Too few repeat to be worth a hash table of all.
    codes, distinct = pd.factorize(matrix[:, 0])
    for column in matrix.T[1:]:
        if len(distinct) == len(matrix):
            break
        own, values = pd.factorize(column)
        codes, distinct = pd.factorize(codes * len(values) + own)
    examples = np.zeros(len(distinct), np.int64)
    examples[codes[::-1]] = np.arange(len(codes))[::-1]
    return codes, examples
