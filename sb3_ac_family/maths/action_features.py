"""Features ψ(a) of an action, for values of the form Q(s, a) = w(s)·ψ(a), and their exact means under a policy.

They span the policy's score, so a least-squares fit of Q leaves the policy gradient unbiased, as compatible features
do (Sutton et al., 2000). For a Gaussian that holds as far as its samples stay inside the bounds.
"""

import math

from sb3_ac_family.maths.arrays import Array, namespace, normal_cdf, precise, sigmoid
from sb3_ac_family.maths.distributions import Categorical, Distribution, Gaussian


def action_features(distribution: Distribution, actions: Array) -> Array:
    """One-hot choices; or 1 and the bits; or 1, a and a² of the action as executed, on a scale of −1 to 1."""
    if isinstance(distribution, Categorical):
        return distribution.one_hot(actions)
    if isinstance(distribution, Gaussian):
        executed = (actions / distribution.bound).clip(-1, 1)
        return _with_constant(executed, executed**2)
    return _with_constant(actions)


def mean_action_features(distribution: Distribution, outputs: Array) -> Array:
    """E_π ψ(a)."""
    if isinstance(distribution, Categorical):
        return distribution.probabilities(outputs)
    if not isinstance(distribution, Gaussian):
        return _with_constant(sigmoid(outputs))
    xp, (mean, log_std) = namespace(outputs), distribution.split(precise(outputs))
    mean, std = mean / distribution.bound, xp.exp(log_std) / distribution.bound
    low, high = (-1 - mean) / std, (1 - mean) / std
    below, above = normal_cdf(low), normal_cdf(-high)
    inside = 1 - below - above
    at_low, at_high = (std * xp.exp(-(bound**2) / 2) / math.sqrt(2 * math.pi) for bound in (low, high))
    first = above - below + mean * inside + at_low - at_high
    second = above + below + (mean**2 + std**2) * inside + (mean - 1) * at_low - (mean + 1) * at_high
    return _with_constant(first, second)


def _with_constant(*columns: Array) -> Array:
    xp = namespace(columns[0])
    return precise(xp.concatenate([xp.ones_like(columns[0][:, :1]), *columns], axis=1))
