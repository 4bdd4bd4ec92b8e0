"""A policy or a Q in any of its forms, read at the observations of a log."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_ac_family.inputs.models import inputs_of
from sb3_ac_family.logs import cells
from sb3_ac_family.logs.reading import Log
from sb3_ac_family.maths.arrays import leaves, take
from sb3_ac_family.mdp import policies
from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.mdp.policies import MODEL_ROWS, REPEATED_CALLS, SUM_TOLERANCE

MODEL_NUMBERS = 2**22
"""A model gets at most so many numbers at once."""


def target_chances(
    policy: Any, log: Log, observation_space: spaces.Space | None, action_space: Any, deterministic: bool
) -> tuple[np.ndarray, spaces.Discrete]:
    """π(· | s) for each state of the log, among the actions that its mask allows, and the action space."""
    if not (action_space is None or isinstance(action_space, spaces.Discrete)):
        raise ValueError(f"A policy can be judged from a log only with Discrete or real actions, not {action_space}.")
    if policies.is_model(policy):
        chances = _of_model(policy, log, deterministic)
    elif callable(policy):
        chances, action_space = _of_function(policy, log, action_space)
    elif policy is None:
        raise ValueError("target_policy must be a table, a function of one observation or a trained model, got None.")
    else:
        chances, action_space = _of_table(policy, log, observation_space, action_space)
    log.choices(action_space)
    if log.masks is not None:
        chances = chances * log.masks
        log.refuse_states(~chances.any(axis=1), "for which target_policy has no action that the mask allows")
        chances /= chances.sum(axis=1, keepdims=True)
    return np.eye(chances.shape[1])[chances.argmax(axis=1)] if deterministic else chances, action_space


def given_q(q_values: Any, log: Log, observation_space: spaces.Space | None, n_actions: int) -> np.ndarray:
    """The user's Q(s, ·) for each state of the log."""
    if callable(q_values):
        rows = answers_of(q_values, log, "q_values")
    else:
        table = _as_table(q_values, "q_values")
        if table.ndim != _n_axes(log) + 1:
            raise ValueError(f"q_values has shape {table.shape}. It needs {_n_axes(log)} axes and then the actions'.")
        rows = table.reshape(-1, table.shape[-1])[_entries(log, table.shape[:-1], observation_space, "q_values")]
    if rows.shape[1] != n_actions:
        raise ValueError(f"q_values must give a value for each of {n_actions} actions, got {rows.shape[1]}.")
    log.refuse_states(~np.isfinite(rows).all(axis=1), "for which q_values is not finite")
    return rows


def model_batches(model: Any, log: Log) -> Iterator[tuple[slice, Any]]:
    """The log's states, as many at a time as a model can take, in the structure of its space."""
    batch = cells.shaped(log.observations, model.observation_space)
    if isinstance(model.observation_space, spaces.Discrete):
        log.entries(ObservationIndex(model.observation_space))  # SB3 would fail inside torch.
    size = max(1, min(MODEL_ROWS, MODEL_NUMBERS // max(_n_axes(log), getattr(model.policy, "features_dim", 0))))
    for first in range(0, log.n_states, size):
        yield (rows := slice(first, first + size)), take(batch, rows)


def _of_model(model: Any, log: Log, deterministic: bool) -> np.ndarray:
    inputs, found = inputs_of(model), []
    for rows, batch in model_batches(model, log):
        masks = None if log.masks is None else log.masks[rows]
        found.append(policies.model_probabilities(model, inputs.normalize(batch), deterministic, masks))
    return np.vstack(found)


def _of_function(policy: Callable, log: Log, space: spaces.Discrete | None) -> tuple[np.ndarray, spaces.Discrete]:
    answers = answers_of(policy, log, "target_policy")
    if answers.shape[1] == 1 and not (space and space.n == 1):
        actions = answers[:, 0]
        log.refuse_states(actions != np.rint(actions), "for which target_policy gives no action and no probabilities")
        space = space or _spanning(log, actions)
        chances = 1.0 * (answers == space.start + np.arange(space.n))
        log.refuse_states(~chances.any(axis=1), f"for which target_policy's action is not in {space}")
        return chances, space
    space = space or spaces.Discrete(answers.shape[1])
    if answers.shape[1] != space.n:
        raise ValueError(f"target_policy gives {answers.shape[1]} probabilities, but {space} needs {space.n}.")
    if space.n == 1:
        return np.ones(answers.shape), space
    sums = answers.sum(axis=1, keepdims=True)
    wrong = ~(np.abs(sums[:, 0] - 1) <= SUM_TOLERANCE) | (answers < 0).any(axis=1)
    log.refuse_states(wrong, "for which target_policy's probabilities are negative or do not sum to 1")
    return answers / sums, space


def answers_of(function: Callable, log: Log, name: str) -> np.ndarray:
    """A row for each state. The function is called once for each, and again for a few."""
    rows, n_repeats = np.zeros((log.n_states, 0)), max(1, REPEATED_CALLS // log.n_states)
    for state, observation in enumerate(cells.each(log.observations)):
        answer = policies.answer_of(function, observation, n_repeats if state < REPEATED_CALLS else 0, name).ravel()
        if not state:
            rows = np.zeros((log.n_states, len(answer)))
        if len(answer) != rows.shape[1]:
            why = f"for which {name} gives {len(answer)} numbers, and {rows.shape[1]} for others"
            log.refuse_states(np.arange(log.n_states) == state, why)
        rows[state] = answer
    return rows


def _of_table(
    policy: Any, log: Log, observation_space: spaces.Space | None, space: spaces.Discrete | None
) -> tuple[np.ndarray, spaces.Discrete]:
    table, n_axes = _as_table(policy, "target_policy"), _n_axes(log)
    if table.ndim not in (n_axes, n_axes + 1):
        raise ValueError(
            f"target_policy has shape {table.shape}, but an observation of the log has {n_axes} numbers. A table needs "
            "an axis for each, and one more if it holds probabilities."
        )
    space = space or (spaces.Discrete(table.shape[-1]) if table.ndim > n_axes else _spanning(log, table))
    shape = table.shape[:n_axes]
    entries = _entries(log, shape, observation_space, "target_policy")
    return policies.policy_table(table, ObservationIndex(_numbering(shape)), space, "target_policy")[entries], space


def _as_table(table: Any, name: str) -> np.ndarray:
    """In pandas, it is the labels that number the observations and the actions, in whatever order the rows are."""
    if isinstance(table, pd.Series | pd.DataFrame):
        for axis, labels in enumerate(table.axes):
            table = table.sort_index(axis=axis) if labels.dtype.kind in "iuf" else table
    return policies.as_numbers(table, name)


def _n_axes(log: Log) -> int:
    return sum(part[0].size for part in leaves(log.observations))


def _numbering(shape: tuple[int, ...]) -> spaces.Space:
    return spaces.Discrete(shape[0]) if len(shape) == 1 else spaces.MultiDiscrete(list(shape))


def _entries(log: Log, shape: tuple[int, ...], space: spaces.Space | None, name: str) -> np.ndarray:
    """Without a space, the numbers of an observation index the table as they are."""
    if space is None and isinstance(log.observations, dict):
        raise ValueError(
            f"To read {name} at observations that are dicts, pass observation_space=, which orders the keys."
        )
    index = ObservationIndex(_numbering(shape) if space is None else space)
    if index.shape != shape:
        raise ValueError(f"{name} is a table over {shape} observations, but {space} has {index.shape}.")
    return log.entries(index)


def _spanning(log: Log, actions: np.ndarray) -> spaces.Discrete:
    """The smallest space with 0, the log's actions and these."""
    actions = actions[np.isfinite(actions)]
    low = int(min(log.actions.min(), actions.min(initial=0)))
    high = int(max(log.actions.max(), actions.max(initial=0)))
    if log.masks is not None:
        return spaces.Discrete(log.masks.shape[1], start=low)
    if (high - low + 1) * log.n_states > max(10**8, 100 * log.n_states):
        raise ValueError(f"The actions run from {low} to {high}. Number them from 0, without gaps.")
    return spaces.Discrete(high - low + 1, start=low)
