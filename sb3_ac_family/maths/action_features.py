"""Features ψ(a) of an action, for values of the form Q(s, a) = w(s)·ψ(a), and their exact means under a policy.

They span the policy's score, so a least-squares fit of Q leaves the policy gradient unbiased, as compatible features
do (Sutton et al., 2000). For a Gaussian that holds as far as its samples stay inside the bounds.
"""

import math

from sb3_ac_family.maths.arrays import Array, like, namespace, normal_cdf, precise, sigmoid
from sb3_ac_family.maths.distributions import Categorical, Distribution, Gaussian, Mixed


def action_features(distribution: Distribution, actions: Array) -> Array:
    """One-hot choices; or 1 and the bits; or 1, a and a² of the action as executed, on a scale of −1 to 1."""
    if isinstance(distribution, Mixed):
        options, reals = distribution.split_actions(actions)
        return _joined(action_features(distribution.discrete, options), action_features(distribution.real, reals))
    if isinstance(distribution, Categorical):
        return distribution.one_hot(actions)
    if isinstance(distribution, Gaussian):
        executed = distribution.executed(actions) / distribution.bound
        return _with_constant(executed, executed**2)
    return _with_constant(actions)


def mean_action_features(distribution: Distribution, outputs: Array) -> Array:
    """E_π ψ(a)."""
    if isinstance(distribution, Mixed):
        return _joined(
            *map(mean_action_features, (distribution.discrete, distribution.real), distribution.split(outputs))
        )
    if isinstance(distribution, Categorical):
        return distribution.probabilities(outputs)
    if not isinstance(distribution, Gaussian):
        return _with_constant(sigmoid(outputs))
    xp, (mean, log_std) = namespace(outputs), distribution.split(precise(outputs))
    mean, std = mean / distribution.bound, xp.exp(log_std) / distribution.bound
    least, most = (precise(like(limit, mean)) / distribution.bound for limit in (distribution.low, distribution.high))
    low, high = (least - mean) / std, (most - mean) / std
    below, above = normal_cdf(low), normal_cdf(-high)
    inside = 1 - below - above
    at_low, at_high = (std * xp.exp(-(bound**2) / 2) / math.sqrt(2 * math.pi) for bound in (low, high))
    first = most * above + least * below + mean * inside + at_low - at_high
    second = most**2 * above + least**2 * below + (mean**2 + std**2) * inside
    second += (mean + least) * at_low - (mean + most) * at_high
    return _with_constant(first, second)


def _with_constant(*columns: Array) -> Array:
    return _joined(namespace(columns[0]).ones_like(columns[0][:, :1]), *columns)


def _joined(*columns: Array) -> Array:
    return namespace(columns[0]).concatenate([precise(column) for column in columns], axis=1)
