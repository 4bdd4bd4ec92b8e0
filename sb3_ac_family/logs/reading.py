"""A user's DataFrame, checked and laid out as whole episodes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.logs import cells
from sb3_ac_family.logs.cells import Column, refuse
from sb3_ac_family.logs.minari import from_minari
from sb3_ac_family.logs.order import refuse_gaps
from sb3_ac_family.maths.arrays import n_rows, take
from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.spaces.flat import FlatDict, in_form_of

REQUIRED, NUMBERS = ("episode", "observation", "action"), ("reward", "probability")
OPTIONAL = ("terminated", "truncated", "unfinished", "next_observation", "action_mask")
BLOCK_STEPS = 32_768
"""Whole episodes are worked on in blocks of about this size, which stay in the cache."""


@dataclass
class Log:
    """Episodes laid end to end. A state is a number for a distinct observation, with its mask if there are masks."""

    columns: dict[str, pd.Series]
    order: np.ndarray | slice
    """The DataFrame's row for each step."""
    states: np.ndarray
    given_actions: Column
    rewards: np.ndarray
    """NaN if the log has none."""
    probabilities: np.ndarray | None
    ends: np.ndarray
    terminated: np.ndarray
    cut_at: np.ndarray
    """For each episode, the state whose value is to complete its return, or −1."""
    is_open: np.ndarray
    """For each episode, whether it stops before its end with nothing to complete its return."""
    observations: Column
    masks: np.ndarray | None
    """These two have a row for each state."""

    @property
    def n_states(self) -> int:
        return n_rows(self.observations)

    @property
    def starts(self) -> np.ndarray:
        return np.append(0, self.ends[:-1] + 1)

    @cached_property
    def actions(self) -> np.ndarray:
        """For actions that are one whole number each."""
        actions = cells.flat(self.given_actions)
        several = np.arange(len(actions)) < (actions.shape[1] > 1)
        self.refuse("action", several, "but an action must be one number. numpy.ravel_multi_index makes one of several")
        if actions.dtype.kind == "f":
            is_wrong = (actions != np.rint(actions)) | (np.abs(actions) >= 2**53)
            self.refuse(
                "action", is_wrong[:, 0], "which is not a whole number. For real actions, give a Box as action_space"
            )
        return np.asarray(actions[:, 0], np.int64)

    def actions_in(self, space: spaces.Space) -> Column:
        return cells.shaped(self.given_actions, space, "actions")

    def refuse(self, name: str, wrong_steps: np.ndarray, why: str) -> None:
        if wrong_steps.any():
            refuse(self.columns[name].iloc[self.order], wrong_steps, why)

    def refuse_states(self, wrong: np.ndarray, why: str) -> None:
        if wrong.any():
            self.refuse("observation", wrong[self.states], why)
            steps = np.zeros(len(self.states), bool)
            steps[self.ends] = (self.cut_at >= 0) & wrong[self.cut_at]
            self.refuse("next_observation", steps, why)

    def open_episodes(self) -> str:
        """Names the open episodes, and the way out."""
        row = self.columns["episode"].index[self.order][self.ends[self.is_open][:1]].tolist()[0]
        return (
            f"{self.is_open.sum():,} of {len(self.ends):,} episodes stop before their end, the first at row {row!r}, "
            "which is unfinished, or neither terminated nor truncated. Use RecordLog.finished, or restore their last "
            "rows. If they were cut whatever came next, as by a time limit, mark them as truncated"
        )

    def entries(self, index: ObservationIndex) -> np.ndarray:
        """Where each state is in a table."""
        batch = cells.shaped(self.observations, index.space)
        try:
            return index.cells(batch)
        except ValueError:
            self.refuse_states(np.array([not _has(index, one) for one in cells.each(batch)]), f"not in {index.space}")
            raise

    def choices(self, space: spaces.Discrete) -> np.ndarray:
        """The actions, counted from 0."""
        if self.probabilities is not None:
            self.refuse("probability", self.probabilities > 1, "but it must be above 0 and at most 1")
        choices = self.actions - space.start if space.start else self.actions
        self.refuse("action", (choices < 0) | (choices >= space.n), f"which is not in {space}")
        if self.masks is not None:
            if self.masks.shape[1] != space.n:
                raise ValueError(
                    f"The log's action_mask has {self.masks.shape[1]} entries, but {space} needs {space.n}."
                )
            self.refuse("action", ~self.masks[self.states, choices], "which its action_mask forbids")
        return choices

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        """The episodes and the steps of each block."""
        edges = np.searchsorted(self.ends, np.arange(0, len(self.states), BLOCK_STEPS))
        for first, stop in pairwise(np.unique(np.append(edges, len(self.ends))).tolist()):
            yield slice(first, stop), slice(self.ends[first - 1] + 1 if first else 0, self.ends[stop - 1] + 1)

    def episodes(self, which: slice, steps: slice, choices: np.ndarray, notes: dict[str, np.ndarray]) -> Episodes:
        """Consecutive episodes as the algorithms take them. `choices` and `notes` have a row for each of `steps`."""
        ends, cut_at = self.ends[which] - steps.start, self.cut_at[which]
        last, cut = np.zeros((2, len(choices)), bool)
        last[ends], cut[ends] = True, cut_at >= 0
        rows = {"observations": self.states[steps], "choices": choices, "rewards": self.rewards[steps]}
        rows |= {"last": last, "cut": cut, "envs": np.zeros(len(last), np.uint8)}
        return Episodes(rows | {"notes": notes}, cut_at[cut_at >= 0] if cut.any() else None)


def _has(index: ObservationIndex, observation: Any) -> bool:
    try:
        return len(index.cells(observation)) == 1
    except ValueError:
        return False


def read_log(
    log: Any,
    bootstrap_truncated: bool | None,
    needs: tuple[str, ...] = NUMBERS,
    use_masks: bool = True,
    space: spaces.Space | None = None,
) -> Log:
    """Check a DataFrame or a Minari dataset, and lay it out. The caller's data is left as it is.

    A `bootstrap_truncated` of None means wherever the log allows it. Nested observations are made flat if `space` is.
    """
    if hasattr(log, "iterate_episodes"):
        log = from_minari(log, "probability" if "probability" in needs else None)
    columns = _columns(log, REQUIRED + needs)
    if isinstance(space, FlatDict):
        for name in columns.keys() & {"observation", "next_observation"}:
            columns[name] = cells.converted(columns[name], partial(in_form_of, space))
    bootstrap_truncated = "next_observation" in columns if bootstrap_truncated is None else bootstrap_truncated
    order, ends = _episodes(columns["episode"])
    actions, n_steps = take(cells.batch_of(columns["action"]), order), len(columns["action"])
    numbers = {name: np.asarray(cells.numbers(columns[name]), float) for name in NUMBERS if name in columns}
    if "probability" in numbers:
        refuse(
            columns["probability"], numbers["probability"] <= 0, "but it must be above 0 and at most 1, or a density"
        )

    terminated, truncated, unfinished = (_endings(columns.get(name), order, ends) for name in OPTIONAL[:3])
    is_cut = truncated & ~terminated & bootstrap_truncated  # Gymnasium sets both where a task ends at its time limit.
    # An episode without a flag may have lost its last step, so no value can stand in for the rest.
    lengths = np.diff(ends, prepend=-1)
    is_at_limit = truncated | ((lengths == lengths.max()) & (not bootstrap_truncated))
    is_open = ~terminated & ~is_cut & (unfinished | (~is_at_limit & ("terminated" in columns)))
    seen = columns["observation"].iloc[order]
    if is_cut.any():
        seen = _with_last_observations(seen, columns, ends[is_cut] if isinstance(order, slice) else order[ends[is_cut]])
    batch = cells.batch_of(seen)
    if "next_observation" in columns:
        refuse_gaps(columns, np.arange(n_steps) if isinstance(order, slice) else order, ends)
    states, examples = cells.factorize_rows(cells.flat(batch))
    masks = None
    if use_masks and "action_mask" in columns:
        masks = cells.flat(cells.batch_of(columns["action_mask"]))[order] != 0
        latest = np.ones((len(examples), masks.shape[1]), bool)
        latest[states[: len(masks)]] = masks  # A log has no mask for a last state, so the latest seen there holds.
        masks = np.vstack([masks, latest[states[len(masks) :]]])
        states, examples = cells.factorize_rows(np.column_stack([states, cells.factorize_rows(masks)[0]]))
        masks = masks[examples]
    cut_at = np.full(len(ends), -1)
    cut_at[is_cut] = states[n_steps:]
    return Log(
        columns=columns, order=order, states=states[:n_steps], given_actions=actions,
        rewards=numbers.get("reward", np.full(n_steps, np.nan))[order],
        probabilities=numbers["probability"][order] if "probability" in numbers else None,
        ends=ends, terminated=terminated if "terminated" in columns else ~(truncated | unfinished), cut_at=cut_at,
        is_open=is_open, observations=take(batch, examples), masks=masks,
    )  # fmt: skip


def _columns(log: Any, required: tuple[str, ...]) -> dict[str, pd.Series]:
    if not isinstance(log, pd.DataFrame):
        raise TypeError(
            f"A log is a pandas DataFrame or a Minari dataset, got {type(log).__name__}. "
            "Read a file with pandas, as in pandas.read_csv(path)."
        )
    if any(name is not None and name not in log.columns for name in log.index.names):
        levels = log.index.to_frame()  # As after set_index("episode").
        log = log.assign(**{str(name): levels[name].array for name in log.index.names if name not in (None, *log)})
    by_letters, columns = {name.replace("_", ""): name for name in REQUIRED + NUMBERS + OPTIONAL}, {}
    for position, given in enumerate(log.columns):
        if name := by_letters.get(re.sub(r"[\W_]", "", str(given)).lower()):
            if name in columns:
                raise ValueError(f"The log has two columns for {name!r} among {list(log.columns)}. Drop one.")
            columns[name] = log.iloc[:, position].rename(name)
    if not len(log):
        raise ValueError("The log has no rows.")
    if missing := [name for name in required if name not in columns]:
        raise ValueError(
            f"The log has no column {' and no '.join(map(repr, missing))}. It needs {', '.join(required)}, "
            f"and its columns are {list(log.columns)!r:.300}. If they look wrong, give pandas.read_csv "
            "the file's sep=, decimal= or skiprows=."
        )
    if columns["episode"].hasnans:  # A spreadsheet leaves rows with nothing in them.
        filled = log.notna().any(axis=1).to_numpy()
        columns = {name: column[filled] for name, column in columns.items()} if filled.any() else columns
    return columns


def _episodes(column: pd.Series) -> tuple[np.ndarray | slice, np.ndarray]:
    """The rows, episode by episode, and the position of each episode's last one."""
    codes, ids = pd.factorize(column)
    refuse(column, codes < 0, "")
    if ids.dtype.kind not in "iufb":
        same, ids = pd.factorize(ids.astype(str).str.strip())
        codes = same[codes]
        refuse(column, (ids == "")[codes], "")
    ends = np.flatnonzero(np.append(codes[1:] != codes[:-1], True))
    if len(ends) == len(ids):
        return slice(None), ends
    # Where rows are interleaved they do not tell which episode came first, but a number in the ids does.
    if ids.dtype.kind not in "iufb":
        split = ids.str.extract(r"^(.*?)(\d+)$")
        ids = split[1].astype(float) if split[0].nunique(dropna=False) == 1 else np.zeros(len(ids))
    ranks = np.argsort(np.argsort(np.asarray(ids), kind="stable"))[codes]
    return np.argsort(ranks, kind="stable"), np.cumsum(np.bincount(ranks)) - 1


def _endings(column: pd.Series | None, order: np.ndarray | slice, ends: np.ndarray) -> np.ndarray:
    """The flag of each episode's last step. Its other steps may have it too, but only up to the end."""
    if column is None:
        return np.zeros(len(ends), bool)
    marked = cells.flags(column)[order]
    goes_on = marked & ~np.append(marked[1:], True)
    goes_on[ends] = False
    refuse(
        column.iloc[order], goes_on, "but its episode goes on. Each needs an id of its own, and its rows oldest first"
    )
    return marked[ends]


def _with_last_observations(seen: pd.Series, columns: dict[str, pd.Series], rows: np.ndarray) -> pd.Series:
    """The observations, followed by those at which the truncated episodes stopped."""
    if "next_observation" not in columns:
        refuse(
            columns["truncated"].iloc[rows[:1]],
            [True],
            "but there is no column 'next_observation', whose value would complete the return. Add it, or pass "
            "bootstrap_truncated=False to end returns where their episodes were cut",
        )
    last = columns["next_observation"].iloc[rows]
    cells.batch_of(last)  # So that a fault is named with this column.
    return pd.concat([seen, last]).rename(seen.name)
