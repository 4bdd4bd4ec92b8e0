"""Whether a log's rows follow each other, as far as `next_observation` shows it."""

import numpy as np
import pandas as pd

from sb3_ac_family.logs import cells

COMPARED_STEPS, COMPARED_COORDINATES = 20_000, 64
"""Of a larger log, only a sample of whole episodes is compared."""
NOISE_MEDIANS, NOISE_OUTLIERS = 10, 0.01
"""A noisy copy may be off by so many times its median error, and this share of its cells by more."""


def refuse_gaps(columns: dict[str, pd.Series], order: np.ndarray, ends: np.ndarray) -> None:
    """Refuse lost rows, rows out of order and ids that were used twice: their steps do not lead to the next row."""
    lengths = np.diff(ends, prepend=-1)
    chosen = (lengths > 1) & (np.random.default_rng(0).random(len(ends)) * len(order) < COMPARED_STEPS)
    chosen[lengths.argmax()] = True
    rows, episodes = order[np.repeat(chosen, lengths)], np.repeat(np.flatnonzero(chosen), lengths[chosen])
    is_inner = np.append(episodes[1:] == episodes[:-1], False)
    found = columns["observation"].iloc[rows]
    seen = cells.flat(cells.batch_of(found))
    if (led_to := _read(columns["next_observation"].iloc[rows], is_inner, seen.shape[1])) is None:
        return
    seen = cells.some_columns(seen, COMPARED_COORDINATES).astype(float)
    steps, is_known = np.flatnonzero(is_inner), ~np.isnan(led_to[:, 0])
    forward, backward = np.abs(led_to[steps] - seen[steps + 1]), np.abs(led_to[steps + 1] - seen[steps])

    # Where a row is lost, next_observation is off by about one step's change. Rounding makes it differ far less.
    moves = np.sqrt(np.mean((seen[steps + 1] - seen[steps]) ** 2, axis=0))
    tolerance, allowed = moves / 4 + 1e-6 * np.abs(seen).max(axis=0), 1.0
    if not _has_exact_copies(led_to[is_known], episodes[is_known], seen, episodes):
        errors = [np.nanmedian(distances, axis=0) for distances in (forward, backward) if not np.isnan(distances).all()]
        tolerance, allowed = tolerance + NOISE_MEDIANS * np.min(errors, axis=0), 1 + NOISE_OUTLIERS * len(steps)
    gaps = (forward > tolerance).any(axis=1)
    if gaps.sum() <= allowed:  # A single one may be a faulty cell, which has its own message.
        return
    changes = (np.abs(led_to[steps + 1] - led_to[steps]) > 0).any(axis=1)
    is_reversed = changes.any() and not (backward > tolerance).any()
    is_one_for_each_episode = not (changes & is_inner[steps + 1]).any()
    is_the_observation = not (np.abs(led_to[steps] - seen[steps]) > tolerance).any()
    if is_reversed or not (is_one_for_each_episode or is_the_observation):
        cells.refuse(
            found.iloc[steps + 1],
            gaps & (gaps.cumsum() == 1),
            f"but the step before it in its episode led elsewhere, as did {gaps.mean():.1%} of the steps compared. "
            "Put each episode's rows oldest first, restore those that were lost, and give each episode an id of its "
            "own, also where logs are joined. If next_observation is only right at the cuts, leave it empty elsewhere",
        )


def _read(column: pd.Series, is_inner: np.ndarray, width: int) -> np.ndarray | None:
    """A row for each cell, of NaN where it is empty. Away from the cuts, a cell may hold a filler such as "-"."""
    is_filled = column.notna().to_numpy()
    for known in (is_filled, is_filled & is_inner):
        try:
            values = cells.flat(cells.batch_of(column[known])) if (known & is_inner).any() else None
        except ValueError:
            continue
        if values is not None and values.shape[1] == width:
            values = cells.some_columns(values, COMPARED_COORDINATES)
            matrix = np.full((len(column), values.shape[1]), np.nan)
            matrix[known] = values
            return matrix
    return None


def _has_exact_copies(led_to: np.ndarray, owners: np.ndarray, seen: np.ndarray, episodes: np.ndarray) -> bool:
    """Whether many next observations are among those of their own episode, in any order."""
    with np.errstate(over="ignore"):
        both = np.vstack([led_to, seen]).astype(np.float32)
    codes = cells.factorize_rows(np.column_stack([np.append(owners, episodes), both]))[0]
    return bool(np.isin(codes[: len(owners)], codes[len(owners) :]).mean() > 0.25)
