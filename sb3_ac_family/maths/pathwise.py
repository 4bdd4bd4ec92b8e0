"""The pathwise derivative: from the actor's outputs to its actions, and back from ∂Q/∂a."""

import math
from functools import lru_cache

import numpy as np

from sb3_ac_family.maths.arrays import Array, like, namespace, take

FREE_RANGE = 2.5
"""μ(s) is pulled back only beyond this size, where its action is within 0.7% of the range from a bound."""
SATURATED = 0.99
"""An action in [−1, 1] counts as saturated beyond this size."""
LOG_STD_RANGE = (-20, 2)


def gaussian_entropy(std: float) -> float:
    return math.log(std * math.sqrt(2 * math.pi * math.e))


def critic_weights(Q: Array, pessimism: float) -> Array:
    """The weights with which each row of Q sums to its mean, less `pessimism` times the way down to its lowest."""
    return take(like(_weights_by_lowest(Q.shape[1], pessimism), Q), Q.argmin(1))


@lru_cache(8)
def _weights_by_lowest(n_critics: int, pessimism: float) -> np.ndarray:
    return (pessimism * np.eye(n_critics) + (1 - pessimism) / n_critics).astype(np.float32)


class Actions:
    """a = tanh(μ + σ·ε). `outputs` holds μ and log σ side by side, or μ alone if there is no `noise` ε."""

    def __init__(self, outputs: Array, noise: Array | None) -> None:
        xp, self.means, self._offsets = namespace(outputs), outputs, None
        if noise is not None:
            self.means, self.log_std = outputs[:, : noise.shape[1]], outputs[:, noise.shape[1] :].clip(*LOG_STD_RANGE)
            self._offsets = xp.exp(self.log_std) * noise
        self.values = xp.tanh(self.means if self._offsets is None else self.means + self._offsets)

    def entropy(self) -> float:
        """An estimate for each dimension of a: the Gaussian's, and the mean logarithm of the tanh's slope."""
        slopes = 1 + 1e-6 - self.values * self.values
        return gaussian_entropy(1.0) + float((self.log_std + namespace(slopes).log(slopes)).mean())

    def pull_back(self, slopes: Array, restraint: float = 0.0, temperature: float = 0.0) -> Array:
        """The gradient in the outputs of Q + temperature·entropy − ½·restraint·(|μ| − FREE_RANGE)₊², from ∂Q/∂a.

        The tanh passes almost no gradient far from 0, so without the last term an action that got there would stay.
        """
        at_means = inner = slopes * (1 - self.values * self.values)
        if temperature:
            inner -= 2 * temperature * self.values
        if restraint:
            at_means = inner - restraint * (self.means - self.means.clip(-FREE_RANGE, FREE_RANGE))
        if self._offsets is None:
            return at_means
        return namespace(slopes).concatenate([at_means, inner * self._offsets + temperature], axis=1)

    def saturated_share(self) -> float:
        values = self.values.ravel()
        return int(namespace(values).count_nonzero(abs(values) > SATURATED)) / len(values)
