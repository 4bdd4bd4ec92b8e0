"""How unlikely an actor finds a teacher's choices."""

import math

import numpy as np

from sb3_ac_family.maths.distributions import Distribution

FITTING_STD = 0.2
"""σ is held here while the means are fitted, since a teacher that has no noise would drive it to 0."""
BEYOND_BOUND = 0.5
"""An action at a bound is explained by a mean up to so far beyond it."""
LEAST_DOUBT = 0.1


class Likelihood:
    """For an actor whose real outputs are a Gaussian's means, which pass through tanh if it `squashes`."""

    def __init__(self, distribution: Distribution, squashes: bool) -> None:
        self._distribution, self._squashes = distribution, squashes
        self._n_reals = len(distribution.real.low) if distribution.real else 0
        self.n_logits = len(distribution.noise(np.random.default_rng(0), ())) - self._n_reals

    def __call__(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean of −log π(label), less its least value, and each row's gradient at the outputs."""
        z, labels = self._compared(outputs, labels)
        slopes, means = np.zeros(outputs.shape), slice(self.n_logits, self.n_logits + self._n_reals)
        slopes[:, : means.stop] = -self._distribution.score(z, labels)[:, : means.stop]
        if self._squashes:  # The exact slope would vanish wherever tanh has saturated at the wrong end.
            slopes[:, means] *= np.maximum(1 - z[:, means] ** 2, 0.1)
        least = self._n_reals * math.log(FITTING_STD * math.sqrt(2 * math.pi))
        return -float(self._distribution.log_prob(z, labels).mean()) - least, slopes

    def errors(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[float | None, np.ndarray]:
        """The share of discrete choices in which the greedy policy differs, and each real action's typical error."""
        z, labels = self._compared(outputs, labels)
        misses = self._distribution.sample(z, 0.0) - labels
        options, reals = np.hsplit(misses, [misses.shape[1] - self._n_reals])
        count = np.count_nonzero(reals, axis=0).clip(1)  # An action that a bound explains says nothing of σ.
        return float(np.mean(options != 0)) if options.size else None, np.sqrt((reals**2).sum(0) / count)

    def softening(self, outputs: np.ndarray) -> float:
        """The factor on the logits with which a share `LEAST_DOUBT` of the sampled choices is not the greedy one."""
        options, logits = getattr(self._distribution, "discrete", self._distribution), outputs[:, : self.n_logits]
        greedy, factor = options.sample(logits, 0.0), 1.0
        while (
            factor > 1e-3
            and np.exp(options.log_prob(factor * logits, greedy) / greedy.shape[1]).mean() > 1 - LEAST_DOUBT
        ):
            factor *= 0.8
        return factor

    def _compared(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not (real := self._distribution.real):
            return outputs, labels.astype(int)
        logits, means = outputs[:, : self.n_logits], outputs[:, self.n_logits : self.n_logits + self._n_reals]
        options, reals = labels[:, : -self._n_reals], labels[:, -self._n_reals :]
        if self._squashes:
            means, reals = np.tanh(means), reals.clip(-0.99, 0.99)
        else:
            at_low, at_high = reals <= real.low + 1e-6, reals >= real.high - 1e-6
            reals = means.clip(reals - BEYOND_BOUND * at_low, reals + BEYOND_BOUND * at_high)
        z = np.hstack([logits, means, np.full_like(means, math.log(FITTING_STD))])
        return z, np.hstack([options, reals])
