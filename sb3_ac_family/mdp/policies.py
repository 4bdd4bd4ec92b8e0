"""Turning the ways to write a policy into one table of probabilities."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ac_family.inputs.models import inputs_of, observes
from sb3_ac_family.mdp.indexing import ObservationIndex

#: A table of probabilities or of actions, a function of one observation, a model, or None for the uniform policy.
PolicyLike = ArrayLike | Callable[[Any], Any] | BaseAlgorithm | None

#: How far from 1 probabilities may sum. It is loose enough for those that were computed in float32.
SUM_TOLERANCE = 1e-5
#: A model gets at most so many observations at once.
MODEL_ROWS = 4096
#: About so many extra calls check that a function does not sample its action.
REPEATED_CALLS = 500


def policy_table(
    policy: PolicyLike, index: ObservationIndex, actions: spaces.Discrete, name: str = "policy"
) -> np.ndarray:
    """Probabilities of shape (observations, actions). A row is zero where a function raises `LookupError`."""
    n_actions = int(actions.n)
    if policy is None:
        return np.full((index.size, n_actions), 1 / n_actions)
    if is_model(policy):
        return model_table(policy, index, np.arange(index.size), actions, _known_masks(policy, index), name=name)
    if callable(policy):
        return _tabulate(policy, index, actions, name)
    table = as_numbers(policy, name)
    if table.shape == (*index.shape, n_actions):
        return _normalised(table.reshape(index.size, n_actions), index, name)
    if table.shape == index.shape:
        return _one_hot(table.ravel(), actions, name)
    raise ValueError(
        f"{name} has shape {table.shape}. Give probabilities of shape {(*index.shape, n_actions)}, "
        f"actions of shape {index.shape}, or a function of one observation."
    )


def _known_masks(model: Any, index: ObservationIndex) -> np.ndarray | None:
    """The masks that a model has met. Elsewhere nothing is forbidden yet, and the env's masks rescale the table."""
    seen = getattr(model.policy, "seen_masks", None)
    if seen is None or seen.varies.any():
        return None
    return seen.table if len(seen.table) == index.size else np.ones((index.size, seen.table.shape[1]), bool)


def is_model(policy: Any) -> bool:
    return hasattr(policy, "predict") and hasattr(policy, "policy")


def model_table(
    model: Any,
    index: ObservationIndex,
    cells: np.ndarray,
    actions: spaces.Discrete,
    masks: np.ndarray | None = None,
    deterministic: bool = False,
    name: str = "policy",
) -> np.ndarray:
    """A model's probabilities at these cells. It may have been trained behind `FlattenObservation`."""
    is_flat = not observes(model, index.space)
    if model.action_space != actions or (is_flat and not observes(model, spaces.flatten_space(index.space))):
        raise ValueError(
            f"{name} is a model that observes {model.observation_space} and acts in {model.action_space}, "
            f"but the task has {index.space} and {actions}."
        )
    blocks, inputs = [], inputs_of(model)
    for first in range(0, len(cells), MODEL_ROWS):
        rows = slice(first, first + MODEL_ROWS)
        if is_flat:
            observations = np.array([spaces.flatten(index.space, one) for one in index.each(cells[rows])])
        else:
            observations = index.batch(cells[rows])
        allowed = None if masks is None else (masks[rows] != 0) | ~np.any(masks[rows], axis=1, keepdims=True)
        blocks.append(model_probabilities(model, inputs.normalize(observations), deterministic, allowed))
    return np.vstack(blocks)


def takes_masks(model: Any) -> bool:
    """True for this package's models, unless they were told to ignore masks, and for sb3-contrib's `MaskablePPO`."""
    return getattr(model, "use_action_mask", "action_masks" in inspect.signature(model.predict).parameters)


def model_probabilities(model: Any, observations: Any, deterministic: bool, masks: np.ndarray | None) -> np.ndarray:
    """The chance that `model.predict` picks each action, for a batch of observations and their masks."""
    actions, policy = model.action_space, model.policy
    given = {"action_masks": masks} if masks is not None and takes_masks(model) else {}
    if hasattr(policy, "lstm_actor"):
        raise ValueError("A recurrent policy depends on its history, not on one observation. Use evaluate_policy.")
    if not deterministic and hasattr(model, "action_probabilities"):
        return np.asarray(model.action_probabilities(observations, **given), dtype=float)
    if not deterministic and hasattr(policy, "get_distribution"):
        # SB3's models count actions from 0 whatever the start of the space, so some may lie outside it.
        _one_hot(np.array([0, actions.n - 1]), actions, "The model")
        policy.set_training_mode(False)
        with th.no_grad():
            distribution = policy.get_distribution(policy.obs_to_tensor(observations)[0], **given)
        return distribution.distribution.logits.double().softmax(dim=1).cpu().numpy()
    greedy = _one_hot(np.ravel(model.predict(observations, deterministic=True, **given)[0]), actions, "The model")
    epsilon = 0.0 if deterministic else getattr(model, "exploration_rate", 0.0)  # DQN and QR-DQN
    return (1 - epsilon) * greedy + epsilon / int(actions.n)


def answer_of(function: Callable[[Any], Any], observation: Any, n_repeats: int, name: str) -> np.ndarray:
    """What the function returns. Called only once, one that samples its action would look deterministic."""
    # A function may change its argument in place, so each of several calls gets a copy.
    answer = as_numbers(function(deepcopy(observation) if n_repeats else observation), name)
    for _ in range(n_repeats):
        if not np.array_equal(answer, as_numbers(function(deepcopy(observation)), name), equal_nan=True):
            raise ValueError(
                f"{name} gave different answers for the observation {observation!r}. "
                "A random policy must return its probabilities, not a sampled action."
            )
    return answer


def _tabulate(policy: Callable[[Any], Any], index: ObservationIndex, actions: spaces.Discrete, name: str) -> np.ndarray:
    table = np.zeros((index.size, int(actions.n)))
    for cell, observation in enumerate(index.each(np.arange(index.size))):
        try:
            answer = answer_of(policy, observation, max(1, REPEATED_CALLS // index.size), name)
        except LookupError:  # A function may leave out observations that never occur, such as a Blackjack total of 0.
            continue
        # With only one action, an array of one number is a probability if it is 1, and otherwise the action.
        if answer.shape == table.shape[1:] and (actions.n > 1 or abs(answer[0] - 1) <= SUM_TOLERANCE):
            table[cell] = _normalised(answer[None], index, name, first_cell=cell)[0]
        elif answer.size == 1:
            table[cell] = _one_hot(answer.ravel(), actions, name)[0]
        else:
            raise ValueError(
                f"{name} returned {answer} for the observation {observation!r}. "
                f"It must return one action or {actions.n} probabilities."
            )
    return table


def as_numbers(value: Any, name: str) -> np.ndarray:
    try:
        return np.array(value, dtype=float)  # A copy, because a function may reuse the array that it returns.
    except (TypeError, ValueError):
        raise ValueError(f"{name} must give actions or probabilities as numbers, got {value!r}.") from None


def _normalised(rows: np.ndarray, index: ObservationIndex, name: str, first_cell: int = 0) -> np.ndarray:
    sums = rows.sum(axis=1)
    wrong = np.flatnonzero(~(np.abs(sums - 1) <= SUM_TOLERANCE) | (rows < 0).any(axis=1))
    if wrong.size:
        raise ValueError(
            f"{name} has the probabilities {rows[wrong[0]]} for the observation "
            f"{next(index.each(wrong[:1] + first_cell))!r}. They must be non-negative and sum to 1."
        )
    return rows / sums[:, None]


def _one_hot(chosen: np.ndarray, actions: spaces.Discrete, name: str) -> np.ndarray:
    rows = chosen[:, None] == actions.start + np.arange(actions.n)
    legal = rows.any(axis=1)
    if not legal.all():
        raise ValueError(f"{name} takes the action {chosen[~legal][0]:g}, which is not in {actions}.")
    return rows.astype(float)
