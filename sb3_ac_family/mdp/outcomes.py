"""The dynamics p(s′, r | s, a) of a finite MDP, as a list of everything that can happen."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ac_family.mdp.policies import SUM_TOLERANCE


class Outcomes(NamedTuple):
    """Six arrays of one length, with an entry for each thing that can follow an action in a state."""

    state: np.ndarray
    action: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray

    @classmethod
    def from_rows(cls, rows: Any) -> "Outcomes":
        """Read tuples of (state, action, probability, next state, reward, terminated)."""
        return cls(*map(np.array, zip(*rows, strict=True)))

    def select(self, which: np.ndarray) -> "Outcomes":
        """The outcomes at these positions."""
        return Outcomes(*(column[which] for column in self))

    def checked(self, n_states: int, n_actions: int) -> "Outcomes":
        """Validate the outcomes, drop those of probability 0, sort by state and action, and renormalise."""
        for name, size in (("state", n_states), ("action", n_actions), ("next_state", n_states)):
            column = np.asarray(getattr(self, name))
            wrong = ~np.isin(column, np.arange(size))
            if wrong.any():
                raise ValueError(f"An outcome has {name}={column[wrong][0]}. It must be an integer in [0, {size}).")
        types = (np.int64, np.int64, float, np.int64, float, bool)
        outcomes = Outcomes(*(np.asarray(column, dtype) for column, dtype in zip(self, types, strict=True)))
        if not np.isfinite(outcomes.reward).all():
            raise ValueError("rewards must be finite, but one is NaN or infinite.")
        if (outcomes.probability < 0).any():
            raise ValueError(f"Transition probabilities must be non-negative, got {outcomes.probability.min()}.")
        pair = outcomes.state * n_actions + outcomes.action
        sums = np.bincount(pair, outcomes.probability, n_states * n_actions)
        for wrong_pair in np.flatnonzero(~(np.abs(sums - 1) <= SUM_TOLERANCE))[:1]:
            state, action = divmod(wrong_pair, n_actions)
            raise ValueError(
                f"The transition probabilities of state {state} and action {action} sum to {sums[wrong_pair]}, not 1."
            )
        order = np.argsort(pair, kind="stable")
        outcomes = outcomes._replace(probability=outcomes.probability / sums[pair])
        return outcomes.select(order[outcomes.probability[order] > 0])


def outcomes_of_arrays(transitions: Any, rewards: ArrayLike, terminal: ArrayLike | None) -> tuple[Outcomes, int]:
    """The outcomes and the number of states. See `FiniteMDP.from_arrays`."""
    rewards = np.asarray(rewards, dtype=float)
    if rewards.ndim not in (2, 3) or rewards.size == 0 or rewards.shape[2:] not in ((), rewards.shape[:1]):
        raise ValueError(f"rewards has shape {rewards.shape}. Give (states, actions) or (states, actions, states).")
    n_states, n_actions = rewards.shape[:2]
    shapes = [(n_states, n_actions, n_states), (n_states * n_actions, n_states)]
    table = sparse.coo_array(transitions if sparse.issparse(transitions) else np.asarray(transitions, dtype=float))
    if table.shape not in shapes:
        raise ValueError(f"transitions has shape {table.shape}. With these rewards, give {shapes[0]} or {shapes[1]}.")
    table = table.reshape(shapes[1])
    state, action = np.divmod(table.row.astype(np.int64), n_actions)
    reward = rewards[state, action] if rewards.ndim == 2 else rewards[state, action, table.col]
    ends = np.zeros(n_states, dtype=bool)
    if terminal is None:
        ends[:] = True
        ends[state[(table.data != 0) & ((table.col != state) | (reward != 0))]] = False
    elif np.size(terminal):
        try:
            ends[np.asarray(terminal)] = True
        except IndexError:
            raise ValueError(f"terminal must list states below {n_states} or mask them, got {terminal!r}.") from None
    live = Outcomes(state, action, table.data, table.col, reward, ends[table.col]).select(~ends[state])
    state, action = np.nonzero(np.broadcast_to(ends[:, None], (n_states, n_actions)))
    final = Outcomes(state, action, np.ones(len(state)), state, np.zeros(len(state)), np.ones(len(state), dtype=bool))
    return Outcomes(*map(np.concatenate, zip(live, final, strict=True))), n_states
