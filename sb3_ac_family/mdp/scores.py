"""The exact return of a trained model on an env, and the best that any policy can do."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize

from sb3_ac_family.mdp.finite import FiniteMDP
from sb3_ac_family.mdp.gymnasium_models import NoExactModelError
from sb3_ac_family.mdp.solver import NeverEndsError


def exact_return(model: Any, env: Any, *, deterministic: bool = True) -> float:
    """The expected undiscounted return of a model within the env's time limit: `evaluate_policy` without noise.

    Args:
        model: Any trained model without memory, from this package or from SB3.
        env: An env, an env id or a `FiniteMDP`.
        deterministic: As in `model.predict`.

    Raises:
        NoExactModelError: If the env's dynamics are not known exactly.
        NeverEndsError: If the env has no time limit and the policy may never end an episode.
    """
    mdp = FiniteMDP.from_env(env)
    by_state = mdp.model_chances(model, deterministic)
    return replace(mdp, observation_space=None, cells=None).evaluate(by_state, horizon=mdp.time_limit).expected_return  # type: ignore[arg-type]


def optimal_return(env: Any) -> float | None:
    """The best expected undiscounted return of an env or env id within its time limit.

    None where no exact answer is known: the env has no exact model, a wrapper may change the task, or the return has
    no bound. Where states share an observation, as in the short corridor, it is the best return of a policy without
    memory.
    """
    try:
        mdp = FiniteMDP.from_env(env)
        best = mdp.solve(horizon=mdp.time_limit)
    except (NoExactModelError, NeverEndsError):
        return None
    visible = mdp.cells[mdp.reachable]
    if len(np.unique(visible)) == len(visible):
        return best.expected_return
    if np.isclose(_score(mdp, best.actions), best.expected_return, rtol=1e-9, atol=0):
        # A policy that sees only the observation does as well as one that sees the state, as in Blackjack.
        return best.expected_return
    return _best_random_return(mdp) if (mdp.index.size, mdp.n_actions) == (1, 2) else None


def _score(mdp: FiniteMDP, policy: Any) -> float:
    try:
        return mdp.evaluate(policy, horizon=mdp.time_limit).expected_return
    except NeverEndsError:
        return -np.inf


def _best_random_return(mdp: FiniteMDP) -> float:
    """The best return with one observation and two actions, found by a search over the second action's chance."""

    def loss(chance: float) -> float:
        return -_score(mdp, np.reshape([1 - chance, chance], (*mdp.index.shape, 2)))

    coarse = min(np.linspace(0, 1, 21), key=loss)
    fine = optimize.minimize_scalar(loss, bounds=(max(coarse - 0.05, 0), min(coarse + 0.05, 1)))
    return -float(min(fine.fun, loss(coarse)))
