"""A bonus for actions that lead to rare states, and the test of whether a task's rewards need one."""

import math

import numpy as np

from sb3_ac_family.maths.arrays import Array, blank, like, namespace, precise
from sb3_ac_family.maths.returns import discounted_sum, standardize

N_FEATURES = 64
DISCOUNT = 0.95


def novelty_advantages(states: Array, rng: np.random.Generator) -> Array:
    """How much rarer than expected the states after each step were, standardised. `states` is (steps, envs, width).

    A state's novelty is √(φᵀC⁻¹φ), for random Fourier features φ (Rahimi and Recht, 2007) and C = I + Σφφᵀ over the
    batch. For a state that is far from the others and comes n times, that is about 1/√n. Its discounted sum runs on
    through an episode's end, which leads to the common first states. The baseline is a ridge regression on φ.
    """
    xp, shape, x = namespace(states), states.shape[:2], precise(states.reshape(-1, states.shape[2]))
    x = x[:, xp.amin(x, 0) < xp.amax(x, 0)]
    if not x.shape[1] or len(x) <= N_FEATURES:  # In so small a batch every state is rare.
        return blank(shape, x)
    x = x - x.mean(0)
    x = x / xp.sqrt((x**2).mean(0) * x.shape[1])
    frequencies, phases = rng.standard_normal((x.shape[1], N_FEATURES)), rng.uniform(0, 2 * math.pi, N_FEATURES)
    φ = xp.cos(x @ like(frequencies, x) + like(phases, x))
    whitened = φ @ xp.linalg.inv(xp.linalg.cholesky(φ.T @ φ + like(np.eye(N_FEATURES), x))).T
    novelty = xp.sqrt((whitened**2).sum(1)).reshape(shape)
    following = xp.concatenate([novelty[1:] - novelty.mean(), xp.zeros_like(novelty[:1])])
    returns = discounted_sum(following, xp.full_like(following, DISCOUNT)).ravel()
    return standardize(returns - whitened @ (whitened.T @ returns)).reshape(shape)


def count_signals(rewards: Array, terminated: Array, efforts: Array) -> int:
    """About how many of these steps tell something about the task: a reward that stands out, or an end that matters.

    A cost that only grows with an action's size, its effort, tells nothing. So the rewards are put in the order of the
    efforts, and each rise counts. An end matters unless the usual reward is 0.
    """
    xp = namespace(rewards)
    rises = xp.diff(rewards[xp.argsort(efforts, stable=True)]) > 1e-5 * (rewards.max() - rewards.min())
    return int(rises.sum() + terminated.sum() * (2 * (rewards != 0).sum() >= len(rewards)))
