"""Dynamic programming on sparse matrices."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from sb3_ac_family.mdp.outcomes import Outcomes

#: An action replaces another only if it is better by this share of the largest value or reward. Without the margin,
#: rounding errors could make policy iteration cycle.
IMPROVEMENT = 1e-11
SWEEPS_PER_EVALUATION = 300
NEVER_ENDS = (
    "may never end an episode, so there is no undiscounted return. "
    "Use gamma < 1 or a horizon, or give the env a time limit."
)


class NeverEndsError(ValueError):
    """An undiscounted return was asked of episodes that may go on forever."""


class Solver:
    """Bellman's equations of one MDP. Policies are probabilities of shape (states, actions)."""

    def __init__(self, outcomes: Outcomes, initial: np.ndarray, n_actions: int) -> None:
        self.initial = initial
        self.shape = (len(initial), n_actions)
        pair = outcomes.state * n_actions + outcomes.action
        goes_on = ~outcomes.terminated
        #: Row s·A + a holds p(s′ | s, a) for the steps that do not end the episode, so it may sum to less than 1.
        self.transitions = sparse.csr_array(
            (outcomes.probability[goes_on], (pair[goes_on], outcomes.next_state[goes_on])),
            shape=(len(initial) * n_actions, len(initial)),
        )
        self.rewards = np.bincount(pair, outcomes.probability * outcomes.reward).reshape(self.shape)
        self.end_chance = np.bincount(pair, outcomes.probability * outcomes.terminated).reshape(self.shape)

    def backup(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """Q(s, a) = r(s, a) + γ Σ p(s′ | s, a) V(s′)."""
        return self.rewards + gamma * (self.transitions @ values).reshape(self.shape)

    def chain(self, policy: np.ndarray) -> sparse.csr_array:
        """The state-to-state transition matrix under a policy."""
        pairs = np.flatnonzero(policy)
        choice = (policy.ravel()[pairs], (pairs // self.shape[1], pairs))
        return sparse.csr_array(choice, shape=self.transitions.shape[::-1]) @ self.transitions

    def reachable(self, policy: np.ndarray) -> np.ndarray:
        """For each state, whether the policy can reach it before the episode ends."""
        return np.isfinite(_distances(self.chain(policy), self.initial > 0))

    def evaluate(self, policy: np.ndarray, gamma: float) -> np.ndarray:
        """Solve V = r + γPV. At γ = 1, V is NaN in states from which the policy may never end."""
        system, kept = self._system(policy, gamma)
        values = np.full(len(kept), np.nan)
        values[kept] = _solve(system, (policy * self.rewards).sum(axis=1)[kept])
        return values

    def visits(self, policy: np.ndarray, gamma: float, horizon: int | None = None) -> np.ndarray:
        """The expected discounted number of visits, which without a horizon solves d = d₀ + γPᵀd."""
        if horizon is not None:
            return sum(self.visits_by_step(policy, gamma, horizon), np.zeros(self.shape[0]))
        system, kept = self._system(policy, gamma)
        visits = np.zeros(len(kept))
        visits[kept] = _solve(system.T, self.initial[kept])
        return np.where(self.reachable(policy), visits.clip(min=0), 0.0)

    def visits_by_step(self, policy: np.ndarray, gamma: float, horizon: int) -> Iterator[np.ndarray]:
        """γᵗ Pr(Sₜ = s) for each step t."""
        forward, visits = gamma * self.chain(policy).T, self.initial
        for _ in range(horizon):
            yield visits
            visits = forward @ visits

    def optimise(self, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """Optimal actions and values by policy iteration. At γ = 1, the best among the policies that end."""
        actions = self._shortest_way_out(surely=gamma == 1)
        one_hot = np.eye(self.shape[1])
        seen = set()
        while True:
            seen.add(hash(actions.tobytes()))
            values = self.evaluate(one_hot[actions], gamma)
            improved = self._improve(actions, values, gamma)
            if gamma == 1:
                trapped = self._trapped(one_hot[improved]) & ~np.isnan(values)
                if (self.rewards[trapped, improved[trapped]] > 0).any():
                    raise NeverEndsError(f"The best policy collects rewards in a loop and {NEVER_ENDS}")
                improved[trapped] = actions[trapped]
            if hash(improved.tobytes()) in seen:
                return actions, values
            actions = improved

    def _improve(self, actions: np.ndarray, values: np.ndarray, gamma: float) -> np.ndarray:
        """Better actions, found by sweeps of value iteration.

        A single greedy step passes an improvement back by only one state. A sweep costs far less than an evaluation,
        so many sweeps between evaluations solve a large MDP sooner.
        """
        actions, values = actions.copy(), np.where(np.isnan(values), -np.inf, values)
        margin = IMPROVEMENT * max(np.abs(values[np.isfinite(values)]).max(), np.abs(self.rewards).max())
        for _ in range(SWEEPS_PER_EVALUATION):
            q_values = self.backup(values, gamma)
            best = np.maximum.reduce(list(q_values.T))  # Faster than max(axis=1) on rows this short.
            better = np.flatnonzero(best > values + margin)
            if not better.size:
                break
            values[better], actions[better] = best[better], q_values[better].argmax(axis=1)
        return actions

    def _shortest_way_out(self, surely: bool) -> np.ndarray:
        """The first policy of policy iteration: in each state, the action likeliest to move closer to an ending.

        With `surely`, it avoids every action that may lead to a state from which the episode might never end.
        """
        allowed = np.ones(self.shape, dtype=bool)
        while True:
            distance = _distances(self.chain(allowed * 1.0).T, (allowed * self.end_chance).sum(axis=1) > 0)
            risky = allowed & (self.transitions @ np.isinf(distance) > 0).reshape(self.shape)
            if not (surely and risky.any()):
                break
            allowed &= ~risky
        if surely and self.initial[np.isinf(distance)].any():
            raise NeverEndsError(f"Every policy {NEVER_ENDS}")
        steps = self.transitions.tocoo()
        closer = distance[steps.col] < distance[steps.row // self.shape[1]]
        progress = self.end_chance + np.bincount(steps.row, steps.data * closer, allowed.size).reshape(self.shape)
        return (allowed * progress).argmax(axis=1)

    def _trapped(self, policy: np.ndarray) -> np.ndarray:
        """For each state, whether the policy has no chance of ending an episode from it."""
        return np.isinf(_distances(self.chain(policy).T, (policy * self.end_chance).any(axis=1)))

    def _system(self, policy: np.ndarray, gamma: float) -> tuple[sparse.csr_array, np.ndarray]:
        """I − γP on the states that have a value, and which states those are."""
        chain = self.chain(policy)
        kept = np.ones(self.shape[0], dtype=bool)
        if gamma == 1:
            kept = np.isinf(_distances(chain.T, self._trapped(policy)))
            if self.initial[~kept].any():
                raise NeverEndsError(f"This policy {NEVER_ENDS}")
            chain = chain[kept][:, kept]
        return sparse.eye_array(chain.shape[0], format="csr") - gamma * chain, kept


def _distances(graph: sparse.sparray, sources: np.ndarray) -> np.ndarray:
    """The fewest edges from any source to each node; infinite where there is no path."""
    if not sources.any():
        return np.full(len(sources), np.inf)
    return csgraph.dijkstra(graph, indices=np.flatnonzero(sources), unweighted=True, min_only=True)


def _solve(matrix: sparse.sparray, target: np.ndarray) -> np.ndarray:
    """Solve matrix · x = target. A large system tries BiCGSTAB first, and falls back on LU if that converges slowly.

    Where any state soon leads to any other, BiCGSTAB needs few iterations, but the LU factors become dense. On a grid,
    BiCGSTAB needs many iterations, but the factors stay sparse.
    """
    scale = np.abs(target).max()
    if len(target) > 1000 and scale > 0:
        with np.errstate(all="ignore"):
            solution = np.zeros_like(target)
            residual = target
            for _ in range(8):
                size = np.abs(residual).max()
                solution += size * linalg.bicgstab(matrix, residual / size, rtol=1e-10, maxiter=100)[0]
                residual = target - matrix @ solution
                if np.abs(residual).max() <= 1e-14 * max(scale, np.abs(solution).max()) < np.inf:
                    return solution
                if not np.abs(residual).max() < size / 30:
                    break
    return linalg.splu(sparse.csc_array(matrix)).solve(target)
