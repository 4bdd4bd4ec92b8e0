"""Action distributions as functions of a network's outputs z, one row for each state.

The derivatives are with respect to z. A network carries them on to its parameters by the chain rule: with J = ∂z/∂θ,
∇θ log π = Jᵀ score, and the Fisher matrix is E[Jᵀ M J] for the distribution's own Fisher matrix M.
Everything is of the joint distribution: summed over the action's dimensions, never averaged.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_ac_family.maths.arrays import Array, cast, like, log_sigmoid, namespace, sigmoid

Metric = Callable[[Array], Array]
NEVER = -1e9
"""The logit of what a mask forbids. Its probability is exactly 0, and since it is finite, so is 0 · log 0."""
ENTROPY_PULL, STD_PULL = 0.2, 0.4
"""How hard the floors pull, beside a policy gradient whose weights have a root mean square of 1."""


class Distribution(ABC):
    """A family of distributions. Actions have the shape (rows, dimensions)."""

    real: "Gaussian | None" = None
    """The distribution of the real-valued actions, if there are any. Its outputs come last."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Random numbers for `shape` actions, which can be drawn ahead, in one call."""

    @abstractmethod
    def sample(self, outputs: Array, noise: Array) -> Array:
        """The actions that this noise selects."""

    @abstractmethod
    def log_prob(self, outputs: Array, actions: Array) -> Array:
        """log π(a)."""

    @abstractmethod
    def score(self, outputs: Array, actions: Array) -> Array:
        """∂ log π(a) / ∂z."""

    @abstractmethod
    def entropy(self, outputs: Array) -> Array:
        """H = −E log π."""

    @abstractmethod
    def entropy_gradient(self, outputs: Array) -> Array:
        """∂H / ∂z."""

    @abstractmethod
    def kl(self, outputs: Array, other: Array) -> Array:
        """KL(π ‖ π_other)."""

    @abstractmethod
    def fisher(self, outputs: Array) -> Metric:
        """The map v ↦ Mv, row by row, where M = E[score scoreᵀ]."""

    def floor_gradient(self, outputs: Array, share: float, least_std: float) -> Array:
        """The pull on z in each state that has too little entropy, and 0 in any other.

        For discrete actions the floor is a `share` of the highest entropy that the mask allows. Below it, the pull is
        the gradient of floor·log H − H. Unlike ∂H/∂z, that does not vanish as the policy becomes deterministic.
        """
        floor = share * self.entropy(outputs * (abs(outputs) >= -NEVER))
        shortfall = (floor / self.entropy(outputs).clip(1e-6) - 1).clip(0)
        return ENTROPY_PULL * shortfall[:, None] * self.entropy_gradient(outputs)

    def probabilities(self, outputs: Array) -> Array:
        """Of each option of the discrete actions, laid out like a mask."""
        raise NotImplementedError("Only discrete actions have options")

    def restricted(self, outputs: Array, forbidden: Array) -> Array:
        """The outputs of the distribution among the allowed actions. Every formula here then holds for that one."""
        raise NotImplementedError("Only discrete actions have masks")

    def excess(self, outputs: Array) -> Array:
        """How far each output lies beyond the range in which it still changes the action, with its sign."""
        return namespace(outputs).zeros_like(outputs)


class Categorical(Distribution):
    """Independent choices among `sizes[i]` options each. z holds their logits side by side."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.edges = edges = np.cumsum([0, *sizes], dtype=np.int64)
        self._starts, self._width = edges[:-1], int(edges[-1])
        self._groups = [slice(start, stop) for start, stop in pairwise(edges.tolist())]
        self._options = np.arange(self._width)
        self._group_of = np.repeat(np.arange(len(sizes)), sizes)
        self._members = (self._group_of[:, None] == np.arange(len(sizes))).astype(np.float32)

    def _group_sums(self, values: Array) -> Array:
        """For each option, the sum over its group. A matrix product is faster than a sum along a short axis."""
        sums = values @ like(self._members, values)
        return sums if len(self._groups) == 1 else sums[:, self._group_of]

    def log_probabilities(self, outputs: Array) -> Array:
        if not isinstance(outputs, np.ndarray):
            return namespace(outputs).cat([outputs[:, group].log_softmax(1) for group in self._groups], 1)
        if len(self._groups) == 1:  # NumPy is far faster along a short axis when that comes first.
            columns = np.array(outputs.T, order="C")
            columns -= columns.max(0)
            return (columns - np.log(np.exp(columns).sum(0))).T
        shifted = outputs - np.maximum.reduceat(outputs, self._starts, axis=1)[:, self._group_of]
        return shifted - np.log(self._group_sums(np.exp(shifted)))

    def probabilities(self, outputs: Array) -> Array:
        if isinstance(outputs, np.ndarray) and len(outputs) == len(self._groups) == 1:  # An online update's one row.
            weights = np.exp(outputs - max(outputs.tolist()[0]))
            return weights / sum(weights.tolist()[0])
        return namespace(outputs).exp(self.log_probabilities(outputs))

    def restricted(self, outputs: Array, forbidden: Array) -> Array:
        return namespace(outputs).where(forbidden, NEVER, outputs)

    def one_hot(self, actions: Array) -> Array:
        if isinstance(actions, np.ndarray) and len(self._groups) == 1:
            return (actions == self._options).astype(np.float32)
        xp, device = namespace(actions), actions.device
        chosen = xp.zeros((len(actions), self._width), dtype=xp.float32, device=device)
        chosen[xp.arange(len(actions), device=device)[:, None], actions + like(self._starts, actions)] = 1
        return chosen

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=(*shape, self._width)).astype(np.float32)

    def sample(self, outputs: Array, noise: Array) -> Array:
        perturbed = outputs + noise  # The largest logit after Gumbel noise is a draw from the softmax.
        if len(self._groups) == 1:
            return perturbed.argmax(1)[:, None]
        return namespace(outputs).stack([perturbed[:, group].argmax(1) for group in self._groups], axis=1)

    def log_prob(self, outputs: Array, actions: Array) -> Array:
        return (self.one_hot(actions) * self.log_probabilities(outputs)).sum(1)

    def score(self, outputs: Array, actions: Array) -> Array:
        return self.one_hot(actions) - self.probabilities(outputs)

    def entropy(self, outputs: Array) -> Array:
        log_p = self.log_probabilities(outputs)
        return -(namespace(outputs).exp(log_p) * log_p).sum(1)

    def entropy_gradient(self, outputs: Array) -> Array:
        log_p = self.log_probabilities(outputs)
        p = namespace(outputs).exp(log_p)
        return p * (self._group_sums(p * log_p) - log_p)

    def kl(self, outputs: Array, other: Array) -> Array:
        log_p = self.log_probabilities(outputs)
        return (namespace(outputs).exp(log_p) * (log_p - self.log_probabilities(other))).sum(1)

    def fisher(self, outputs: Array) -> Metric:
        p = self.probabilities(outputs)
        return lambda v: p * (v - self._group_sums(p * v))


class Bernoulli(Distribution):
    """Independent bits. z holds their logits."""

    def __init__(self, size: int) -> None:
        self._size = size

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.logistic(size=(*shape, self._size)).astype(np.float32)

    def sample(self, outputs: Array, noise: Array) -> Array:
        xp = namespace(outputs)
        return xp.asarray(outputs > noise, dtype=xp.int8)

    def probabilities(self, outputs: Array) -> Array:
        return sigmoid(namespace(outputs).stack([-outputs, outputs], axis=2)).reshape(-1, 2 * self._size)

    def restricted(self, outputs: Array, forbidden: Array) -> Array:
        """`forbidden` has two columns for each bit, for its values 0 and 1."""
        xp = namespace(outputs)
        return xp.where(forbidden[:, 1::2], NEVER, xp.where(forbidden[:, ::2], -NEVER, outputs))

    def log_prob(self, outputs: Array, actions: Array) -> Array:
        return log_sigmoid((2 * actions - 1) * outputs).sum(1)

    def score(self, outputs: Array, actions: Array) -> Array:
        return actions - sigmoid(outputs)

    def entropy(self, outputs: Array) -> Array:
        return -(sigmoid(outputs) * log_sigmoid(outputs) + sigmoid(-outputs) * log_sigmoid(-outputs)).sum(1)

    def entropy_gradient(self, outputs: Array) -> Array:
        return -outputs * sigmoid(outputs) * sigmoid(-outputs)

    def kl(self, outputs: Array, other: Array) -> Array:
        ones = sigmoid(outputs) * (log_sigmoid(outputs) - log_sigmoid(other))
        zeros = sigmoid(-outputs) * (log_sigmoid(-outputs) - log_sigmoid(-other))
        return (ones + zeros).sum(1)

    def fisher(self, outputs: Array) -> Metric:
        variance = sigmoid(outputs) * sigmoid(-outputs)
        return lambda v: variance * v


class Gaussian(Distribution):
    """Independent normal variables. z holds their means, then their log standard deviations.

    All samples above `high` lead to the same action in the env, and so do all below `low`. Those are ±`bound`, unless
    they are given for each variable.
    """

    def __init__(self, size: int, bound: float = 1.0, low: Array = None, high: Array = None) -> None:
        self._size, self.bound, self.real = size, bound, self
        self.low = np.full(size, -bound if low is None else low, np.float32)
        self.high = np.full(size, bound if high is None else high, np.float32)

    @classmethod
    def joined(cls, parts: Sequence["Gaussian"]) -> "Gaussian":
        low, high = np.concatenate([part.low for part in parts]), np.concatenate([part.high for part in parts])
        return cls(len(low), max(part.bound for part in parts), low, high)

    def split(self, outputs: Array) -> tuple[Array, Array]:
        return outputs[:, -2 * self._size : -self._size], outputs[:, -self._size :]

    def executed(self, actions: Array) -> Array:
        return actions.clip(like(self.low, actions), like(self.high, actions))

    def excess(self, outputs: Array) -> Array:
        xp, (mean, log_std) = namespace(outputs), self.split(outputs)
        return xp.concatenate([mean - self.executed(mean), xp.zeros_like(log_std)], axis=1)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((*shape, self._size), dtype=np.float32)

    def sample(self, outputs: Array, noise: Array) -> Array:
        mean, log_std = self.split(outputs)
        return mean + namespace(outputs).exp(log_std) * noise

    def log_prob(self, outputs: Array, actions: Array) -> Array:
        mean, log_std = self.split(outputs)
        deviation = (actions - mean) * namespace(outputs).exp(-log_std)
        return -(deviation**2 / 2 + log_std + math.log(2 * math.pi) / 2).sum(1)

    def score(self, outputs: Array, actions: Array) -> Array:
        xp, (mean, log_std) = namespace(outputs), self.split(outputs)
        precision = xp.exp(-log_std)
        deviation = (actions - mean) * precision
        return xp.concatenate([deviation * precision, deviation**2 - 1], axis=1)

    def entropy(self, outputs: Array) -> Array:
        return self.split(outputs)[1].sum(1) + self._size / 2 * math.log(2 * math.pi * math.e)

    def entropy_gradient(self, outputs: Array) -> Array:
        gradient = namespace(outputs).zeros_like(outputs)
        gradient[:, self._size :] = 1
        return gradient

    def floor_gradient(self, outputs: Array, share: float, least_std: float) -> Array:
        """The pull on log σ is at its full a quarter below `least_std`. It yields where noise is most of the cost."""
        xp, (mean, log_std) = namespace(outputs), self.split(outputs)
        shortfall = 1 - xp.exp(log_std) / max(least_std, 1e-30)
        return _beside(xp.zeros_like(mean), STD_PULL * (4 * shortfall.clip(0, 0.25)))

    def kl(self, outputs: Array, other: Array) -> Array:
        xp, (shift, log_ratio) = namespace(outputs), self.split(outputs - other)
        distance = shift * xp.exp(-self.split(other)[1])
        return (xp.expm1(2 * log_ratio) / 2 - log_ratio + distance**2 / 2).sum(1)

    def fisher(self, outputs: Array) -> Metric:
        xp, log_std = namespace(outputs), self.split(outputs)[1]
        diagonal = xp.concatenate([xp.exp(-2 * log_std), xp.full_like(log_std, 2)], axis=1)
        return lambda v: diagonal * v


class Mixed(Distribution):
    """Discrete choices and real numbers, independent given the state. z and the actions hold the discrete part first.

    The log of a product is a sum, so every quantity is the sum of the parts', or the parts' side by side.
    """

    real: Gaussian

    def __init__(self, discrete: Categorical, real: Gaussian) -> None:
        self.discrete, self.real = discrete, real
        self._n_logits, self._n_choices = int(discrete.edges[-1]), len(discrete.edges) - 1

    def split(self, outputs: Array) -> tuple[Array, Array]:
        return outputs[:, : self._n_logits], outputs[:, self._n_logits :]

    def split_actions(self, actions: Array) -> tuple[Array, Array]:
        options = actions[:, : self._n_choices]
        return cast(options, namespace(actions).int64), actions[:, self._n_choices :]

    def _each(self, method: str, *arguments: tuple[Array, Array]) -> list[Any]:
        parts = zip((self.discrete, self.real), *arguments, strict=True)
        return [getattr(part, method)(*own) for part, *own in parts]

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return np.concatenate([self.discrete.noise(rng, shape), self.real.noise(rng, shape)], axis=-1)

    def sample(self, outputs: Array, noise: Array) -> Array:
        noises = (noise, noise) if isinstance(noise, float) else self.split(noise)
        options, reals = self._each("sample", self.split(outputs), noises)
        return _beside(cast(options, reals.dtype), reals)

    def log_prob(self, outputs: Array, actions: Array) -> Array:
        return sum(self._each("log_prob", self.split(outputs), self.split_actions(actions)))

    def score(self, outputs: Array, actions: Array) -> Array:
        return _beside(*self._each("score", self.split(outputs), self.split_actions(actions)))

    def entropy(self, outputs: Array) -> Array:
        return sum(self._each("entropy", self.split(outputs)))

    def entropy_gradient(self, outputs: Array) -> Array:
        return _beside(*self._each("entropy_gradient", self.split(outputs)))

    def floor_gradient(self, outputs: Array, share: float, least_std: float) -> Array:
        return _beside(*self._each("floor_gradient", self.split(outputs), (share,) * 2, (least_std,) * 2))

    def kl(self, outputs: Array, other: Array) -> Array:
        return sum(self._each("kl", self.split(outputs), self.split(other)))

    def fisher(self, outputs: Array) -> Metric:
        blocks = self._each("fisher", self.split(outputs))
        return lambda v: _beside(*(block(own) for block, own in zip(blocks, self.split(v), strict=True)))

    def probabilities(self, outputs: Array) -> Array:
        return self.discrete.probabilities(self.split(outputs)[0])

    def restricted(self, outputs: Array, forbidden: Array) -> Array:
        logits, rest = self.split(outputs)
        return _beside(self.discrete.restricted(logits, forbidden), rest)

    def excess(self, outputs: Array) -> Array:
        return _beside(*self._each("excess", self.split(outputs)))


def _beside(first: Array, second: Array) -> Array:
    return namespace(first).concatenate([first, second], axis=1)
