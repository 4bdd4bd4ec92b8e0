"""`FiniteMDP`: a task whose dynamics are known, so that every quantity an algorithm estimates can be computed."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from scipy import sparse, special

from sb3_ac_family import checks
from sb3_ac_family.mdp.gymnasium_models import mdp_fields
from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.mdp.outcomes import Outcomes, outcomes_of_arrays
from sb3_ac_family.mdp.policies import SUM_TOLERANCE, PolicyLike, is_model, model_table, policy_table
from sb3_ac_family.mdp.solver import Solver


@dataclass(eq=False, repr=False)
class FiniteMDP:
    """A finite Markov decision process. Build one with `from_arrays` or `from_env`.

    Policies and results are indexed by observation, like the tables of a tabular model. A policy is a table of
    probabilities, a table of actions, a function of one observation, a trained model, or None for the uniform policy.
    A model counts with the chances that its `predict` has by default, so with its exploration.

    Args:
        outcomes: Everything that can follow each action in each state. States and actions count from 0.
        initial: The chance of starting in each state.
        action_space: A `Discrete` space.
        observation_space: A finite space. By default, the state's number.
        cells: For each state, the flat index of its observation. States may share one.
        time_limit: The steps after which simulators truncate an episode. The methods here use only `horizon`.
        action_masks: Of shape (states, actions). Simulators report it as `info["action_mask"]`.
    """

    outcomes: Outcomes
    initial: np.ndarray
    action_space: spaces.Discrete
    observation_space: spaces.Space = None  # type: ignore[assignment]
    cells: np.ndarray = None  # type: ignore[assignment]
    time_limit: int | None = None
    action_masks: np.ndarray | None = None

    def __post_init__(self) -> None:
        initial = np.asarray(self.initial, dtype=float)
        if initial.ndim != 1 or (initial < 0).any() or not abs(initial.sum() - 1) <= SUM_TOLERANCE:
            raise ValueError(f"initial must hold a probability for each state and sum to 1, got {initial}.")
        self.time_limit = checks.optional(checks.positive_int)("time_limit", self.time_limit)
        self.initial = initial / initial.sum()
        self.n_states, self.n_actions = len(initial), int(self.action_space.n)
        self.outcomes = self.outcomes.checked(self.n_states, self.n_actions)
        if self.observation_space is None:
            self.observation_space = spaces.Discrete(self.n_states)
        self.index = ObservationIndex(self.observation_space)
        self.cells = np.arange(self.n_states) if self.cells is None else np.asarray(self.cells)
        if self.cells.shape != initial.shape or self.cells.min() < 0 or self.cells.max() >= self.index.size:
            raise ValueError(f"cells must give each of {self.n_states} states an index into {self.observation_space}.")
        self.solver = Solver(self.outcomes, self.initial, self.n_actions)

    def __repr__(self) -> str:
        return f"FiniteMDP({self.n_states} states, {self.n_actions} actions, time_limit={self.time_limit})"

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: ArrayLike,
        *,
        initial: ArrayLike = 0,
        terminal: ArrayLike | None = None,
        time_limit: int | None = None,
    ) -> "FiniteMDP":
        """Build an MDP from its tables.

        Args:
            transitions: p(s′ | s, a) of shape (S, A, S), or a SciPy sparse matrix whose row s·A + a holds it.
            rewards: Of shape (S, A) or (S, A, S).
            initial: The start state, or the chance of starting in each.
            terminal: The states that end an episode. By default, those that only lead to themselves and pay 0.
            time_limit: The steps after which simulators truncate an episode.
        """
        outcomes, n_states = outcomes_of_arrays(transitions, rewards, terminal)
        chances = np.arange(n_states) == initial if np.ndim(initial) == 0 else np.asarray(initial)
        if chances.shape != (n_states,) or not chances.any():
            raise ValueError(f"initial must be a state below {n_states} or {n_states} probabilities, got {initial!r}.")
        return cls(outcomes, chances, spaces.Discrete(np.shape(rewards)[1]), time_limit=time_limit)

    @classmethod
    def from_env(cls, env: Any) -> "FiniteMDP":
        """The model of an env or env id: Blackjack, one that lists its transitions in `P`, or a simulated MDP.

        Raises:
            NoExactModelError: For any other env, and where a wrapper may change the task.
        """
        return cls(**mdp_fields(env))

    def starting_at(self, observation: Any) -> "FiniteMDP":
        """The same MDP, with every episode starting in the first state that shows this observation."""
        matches = np.flatnonzero(self.cells == self.index.cells(observation)[0])
        if not matches.size or self.terminal[matches[0]]:
            raise ValueError(f"No episode can start at the observation {observation!r}.")
        return replace(self, initial=np.arange(self.n_states) == matches[0])

    @cached_property
    def terminal(self) -> np.ndarray:
        """For each state, whether it is terminal: every action stays in it, pays 0 and ends the episode."""
        outcomes = self.outcomes
        idle = outcomes.terminated & (outcomes.reward == 0) & (outcomes.next_state == outcomes.state)
        return np.bincount(outcomes.state, ~idle) == 0

    @cached_property
    def reachable(self) -> np.ndarray:
        """For each state, whether some policy can reach it before the episode ends."""
        return self.solver.reachable(np.ones(self.solver.shape))

    def evaluate(self, policy: PolicyLike = None, *, gamma: float = 1.0, horizon: int | None = None) -> "Solution":
        """The values of a policy, with `horizon` steps left if that is given.

        Raises:
            NeverEndsError: If γ = 1, there is no horizon, and an episode may go on forever.
        """
        gamma, horizon = _checked(gamma, horizon)
        chances = self._by_state(policy)
        if horizon is None:
            values = self.solver.evaluate(chances, gamma)
            return Solution(self, chances, values, self.solver.backup(values, gamma), gamma, horizon)
        values = np.zeros(self.n_states)
        for _ in range(horizon):
            q_values = self.solver.backup(values, gamma)
            values = np.einsum("sa,sa->s", chances, q_values)
        return Solution(self, chances, values, q_values, gamma, horizon)

    def solve(self, *, gamma: float = 1.0, horizon: int | None = None) -> "Solution":
        """The optimal values and a policy that reaches them, for an agent that sees the state.

        At γ = 1 without a horizon, this is the best of the policies that end their episodes.

        Raises:
            NeverEndsError: If in that case no policy is sure to end, or a loop pays without bound.
        """
        gamma, horizon = _checked(gamma, horizon)
        one_hot = np.eye(self.n_actions)
        if horizon is None:
            actions, values = self.solver.optimise(gamma)
            return Solution(self, one_hot[actions], values, self.solver.backup(values, gamma), gamma, horizon)
        values = np.zeros(self.n_states)
        plan = np.zeros((horizon, self.n_states), dtype=np.min_scalar_type(self.n_actions))
        for step in reversed(range(horizon)):
            q_values = self.solver.backup(values, gamma)
            plan[step] = q_values.argmax(axis=1)
            values = q_values[np.arange(self.n_states), plan[step]]
        return Solution(self, one_hot[plan[0]], values, q_values, gamma, horizon, plan)

    def visit_distribution(
        self, policy: PolicyLike = None, *, gamma: float = 1.0, horizon: int | None = None
    ) -> np.ndarray:
        """The share of steps taken at each observation, where step t has the weight γᵗ."""
        gamma, horizon = _checked(gamma, horizon)
        visits = self.sum_by_observation(self.solver.visits(self._by_state(policy), gamma, horizon))
        return visits / visits.sum()

    def policy_gradient(self, logits: ArrayLike, *, gamma: float = 1.0, horizon: int | None = None) -> np.ndarray:
        """∂J/∂logits of the policy softmax(logits): Σₜ γᵗ Pr(Sₜ = s) π(a | s) (Q(s, a) − V(s))."""
        gamma, horizon = _checked(gamma, horizon)
        policy = self._softmax(logits)
        if horizon is None:
            exact = self.evaluate(policy, gamma=gamma)
            # Values are NaN only in states that the policy never visits, which add nothing to the gradient.
            advantages = np.nan_to_num(exact.q - exact.v[:, None])
            visits = self.solver.visits(exact.policy, gamma)
            return self.sum_by_observation(visits[:, None] * exact.policy * advantages)
        chances = self._by_state(policy)
        gradient, values = np.zeros_like(chances), np.zeros(self.n_states)
        for visits in reversed(list(self.solver.visits_by_step(chances, gamma, horizon))):
            q_values = self.solver.backup(values, gamma)
            values = (chances * q_values).sum(axis=1)
            gradient += visits[:, None] * chances * (q_values - values[:, None])
        return self.sum_by_observation(gradient)

    def fisher(self, logits: ArrayLike, *, gamma: float = 1.0, horizon: int | None = None) -> sparse.csr_array:
        """E[∇log π ∇log πᵀ] of softmax(logits) under its visit distribution, sparse, over the flattened logits."""
        policy = self._softmax(logits)
        visits = self.visit_distribution(policy, gamma=gamma, horizon=horizon).reshape(-1, 1, 1)
        column = policy.reshape(-1, self.n_actions, 1)
        blocks = visits * column * (np.eye(self.n_actions) - column.mT)
        return sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1))).tocsr()

    def sum_by_observation(self, by_state: np.ndarray) -> np.ndarray:
        """Turn an array by state into a table by observation, adding up the states that share an observation."""
        table = np.zeros((self.index.size, *by_state.shape[1:]))
        np.add.at(table, self.cells, by_state)
        return table.reshape(*self.index.shape, *by_state.shape[1:])

    def model_chances(self, model: Any, deterministic: bool = False) -> np.ndarray:
        """The chance that `model.predict` picks each action, by state."""
        return model_table(model, self.index, self.cells, self.action_space, self.action_masks, deterministic)

    def _by_state(self, policy: PolicyLike) -> np.ndarray:
        """The policy's probabilities by state. It may leave out only observations that it never reaches."""
        if is_model(policy):
            return self.model_chances(policy)
        chances = policy_table(policy, self.index, self.action_space)[self.cells]
        unanswered = ~chances.any(axis=1)
        chances[unanswered] = 1 / self.n_actions
        if unanswered.any():
            for observation in self.index.each(self.cells[unanswered & self.solver.reachable(chances)]):
                raise ValueError(f"policy has no answer for the observation {observation!r}, which it can reach.")
        return chances

    def _softmax(self, logits: ArrayLike) -> np.ndarray:
        shape = (*self.index.shape, self.n_actions)
        if np.shape(logits) != shape:
            raise ValueError(f"logits has shape {np.shape(logits)}, but this MDP needs {shape}.")
        return special.softmax(np.asarray(logits, dtype=float), axis=-1)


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

    mdp: FiniteMDP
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


def _checked(gamma: float, horizon: int | None) -> tuple[float, int | None]:
    return checks.fraction("gamma", gamma), checks.optional(checks.positive_int)("horizon", horizon)
