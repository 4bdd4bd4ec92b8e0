"""The pathwise derivative: from the actor's outputs to its actions, and back from ∂Q/∂a."""

from sb3_ac_family.maths.arrays import Array, namespace

FREE_RANGE = 2.5
"""μ(s) is pulled back only beyond this size, where its action is within 0.7% of the range from a bound."""
SATURATED = 0.99
"""An action in [−1, 1] counts as saturated beyond this size."""


class Actions:
    """a = tanh(μ + σ·ε). `outputs` holds μ and log σ side by side, or μ alone if there is no `noise` ε."""

    def __init__(self, outputs: Array, noise: Array | None) -> None:
        xp, self.means, self._offsets = namespace(outputs), outputs, None
        if noise is not None:
            self.means, log_std = outputs[:, : noise.shape[1]], outputs[:, noise.shape[1] :]
            self._offsets = xp.exp(log_std) * noise
        self.values = xp.tanh(self.means if self._offsets is None else self.means + self._offsets)

    def pull_back(self, slopes: Array, restraint: float = 0.0) -> Array:
        """The gradient of Q − ½·restraint·(|μ| − FREE_RANGE)₊² in the outputs, from `slopes` = ∂Q/∂a.

        The tanh passes almost no gradient far from 0, so without the second term an action that got there would stay.
        """
        inner = slopes * (1 - self.values * self.values)
        at_means = inner - restraint * (self.means - self.means.clip(-FREE_RANGE, FREE_RANGE))
        if self._offsets is None:
            return at_means
        return namespace(slopes).concatenate([at_means, inner * self._offsets], axis=1)

    def saturated_share(self) -> float:
        values = self.values.ravel()
        return int(namespace(values).count_nonzero(abs(values) > SATURATED)) / len(values)
