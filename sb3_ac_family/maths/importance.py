"""Importance sampling over episodes laid end to end. `last` marks each episode's final step.

ρ[t] = π(A[t] | S[t]) / b(A[t] | S[t]) compares the target policy with the behaviour policy (Sutton and Barto, §5.5).
"""

import numpy as np

from sb3_ac_family.maths.returns import discounted_sum


def following(values: np.ndarray, last: np.ndarray) -> np.ndarray:
    """values[t+1], or 0 at an episode's final step."""
    return np.where(last, 0.0, np.append(values[1:], 0.0))


def log_ratio_products(ratios: np.ndarray, last: np.ndarray) -> np.ndarray:
    """log(ρ[t] ρ[t+1] ⋯ ρ[T−1]), which is −∞ where a factor is 0. A product itself would leave float64's range."""
    impossible = ratios == 0
    sums = discounted_sum(np.log(np.where(impossible, 1.0, ratios)), ~last)
    stops = np.flatnonzero(impossible | last)  # Each step looks ahead to the first of these.
    sums[impossible[stops].repeat(np.diff(stops, prepend=-1))] = -np.inf
    return sums


def per_decision_returns(rewards: np.ndarray, ratios: np.ndarray, last: np.ndarray, gamma: float) -> np.ndarray:
    """G[t] = ρ[t] (r[t] + γ G[t+1]): each reward is weighted only by the actions before it (Precup et al., 2000)."""
    return discounted_sum(ratios * rewards, gamma * ratios * ~last)


def log_ratios_so_far(ratios: np.ndarray, last: np.ndarray) -> np.ndarray:
    """log(ρ[0] ρ[1] ⋯ ρ[t])."""
    return log_ratio_products(ratios[::-1].copy(), np.roll(last, 1)[::-1].copy())[::-1]


def log_discounting_aware_weights(ratios: np.ndarray, last: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """The logarithms of U[t] = ρ[t] U′[t], for V, and of U′[t] = 1 − γ + γ U[t+1], for Q. At an episode's end, U′ is 1.

    §5.8 reads γ as the chance of going on, and weights each flat partial return only by the ratios up to its horizon.
    U is the sum of those weights. Their weighted mean is the return with the discounts γ U[t+1] / U′[t].
    """
    with np.errstate(divide="ignore"):
        log_ratios = np.log(ratios)
        sums = np.log(np.where(last, 1.0, 1.0 - gamma))
        factors = np.log(gamma * ~last) + following(log_ratios, last)
    span = 1
    while span < len(sums) and factors.max() > -np.inf:  # `discounted_sum`, in logarithms.
        sums[:-span] = np.logaddexp(sums[:-span], factors[:-span] + sums[span:])
        factors[:-span] = factors[:-span] + factors[span:]
        span *= 2
    return log_ratios + sums, sums


def discounting_aware_discounts(log_q_weights: np.ndarray, last: np.ndarray, gamma: float) -> np.ndarray:
    """γ U[t+1] / U′[t], which is 1 − (1 − γ) / U′[t], and 0 at an episode's end."""
    if gamma == 1:
        return 1.0 * ~last
    return -np.expm1(np.log(1.0 - gamma) - log_q_weights) * ~last
