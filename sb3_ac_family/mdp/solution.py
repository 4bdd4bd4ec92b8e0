"""What `FiniteMDP.evaluate` and `FiniteMDP.solve` return."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from gymnasium import spaces

from sb3_ac_family.mdp.solver import Solver


class SolvedMDP(Protocol):
    """The members of a `FiniteMDP` that are needed to report its values by observation."""

    initial: np.ndarray
    cells: np.ndarray
    action_space: spaces.Discrete
    solver: Solver

    @property
    def terminal(self) -> np.ndarray:
        """For each state, whether it is terminal."""

    def sum_by_observation(self, by_state: np.ndarray) -> np.ndarray:
        """Turn an array by state into a table by observation."""


@dataclass(eq=False)
class Solution:
    """A policy and its exact values.

    `state_values`, `q_values` and `actions` are indexed by observation, like the tables of a tabular model. States
    that share an observation are averaged, each weighted by how often the policy visits it. At γ = 1, a value is NaN
    where an episode that started there might never end.

    Attributes:
        mdp: The `FiniteMDP` that was solved.
        policy: The probabilities of the actions, by state.
        v: V by state.
        q: Q by state and action.
        plan: From `solve` with a horizon, the index of the best action by step and state. `policy` is its first step.
    """

    mdp: SolvedMDP
    policy: np.ndarray = field(repr=False)
    v: np.ndarray = field(repr=False)
    q: np.ndarray = field(repr=False)
    gamma: float
    horizon: int | None
    plan: np.ndarray | None = field(default=None, repr=False)

    @property
    def expected_return(self) -> float:
        """The expected return of an episode from the MDP's start distribution."""
        starts = self.mdp.initial > 0
        return float(self.mdp.initial[starts] @ self.v[starts])

    @cached_property
    def state_values(self) -> np.ndarray:
        """V, of shape `state_shape`."""
        return self._average(self.v[:, None])[..., 0]

    @cached_property
    def q_values(self) -> np.ndarray:
        """Q, of shape `(*state_shape, n_actions)`."""
        return self._average(self.q)

    @cached_property
    def actions(self) -> np.ndarray:
        """The policy's likeliest action, of shape `state_shape`."""
        return self._average(self.policy).argmax(axis=-1) + self.mdp.action_space.start

    def _average(self, by_state: np.ndarray) -> np.ndarray:
        shares = self._shares[:, None]
        return self.mdp.sum_by_observation(np.where(shares > 0, shares * by_state, 0.0))

    @cached_property
    def _shares(self) -> np.ndarray:
        """Each state's share of the visits to its observation. An unvisited observation's states get equal shares."""
        cells = self.mdp.cells
        n_alike = np.bincount(cells)[cells]
        if n_alike.max() == 1:
            return np.ones(len(cells))
        visits = self.mdp.solver.visits(self.policy, self.gamma, self.horizon)
        totals = np.bincount(cells, visits)[cells]
        return np.divide(visits, totals, out=1 / n_alike, where=totals > 0)
