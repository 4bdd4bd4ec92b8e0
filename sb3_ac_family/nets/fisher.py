"""The Fisher matrix F = E[∇log π ∇log πᵀ] of a policy on a batch of states, without forming it."""

from collections.abc import Callable

import numpy as np

from sb3_ac_family.kernels.layers import APPEND, LINEAR
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, dot, norm, precise, take
from sb3_ac_family.maths.conjugate_gradient import LinearMap
from sb3_ac_family.maths.distributions import Distribution, Metric
from sb3_ac_family.maths.sequences import Sequences
from sb3_ac_family.memory import require_memory
from sb3_ac_family.nets.network import Linearization, Network
from sb3_ac_family.spaces.observations import Observations


class Fisher:
    """F = mean of JᵀMJ over the states, exact in the actions. See `maths.distributions` for J and M."""

    def __init__(self, actor: Linearization, distribution: Distribution) -> None:
        self._actor, self._distribution, self._n_states = actor, distribution, len(actor.outputs)
        self._metrics: dict[int, Metric] = {}

    def _change(self, v: Array, rows: slice, chunk: Linearization) -> tuple[Array, Array]:
        """Jv and MJv on a chunk of states."""
        if rows.start not in self._metrics:
            self._metrics[rows.start] = self._distribution.fisher(chunk.outputs)
        change = chunk.tangent(v)
        return change, self._metrics[rows.start](change)

    def product(self, v: Array) -> Array:
        """Fv."""
        shares = self._actor.map_chunks(lambda rows, chunk: chunk.gradient(self._change(v, rows, chunk)[1]))
        return ranks.average(sum(shares) / self._n_states, self._n_states)

    def predicted_kl(self, step: Array) -> float:
        """½ sᵀFs, the KL divergence to second order after the step s."""
        size = float(abs(step).max())  # Taken out first, since float32 cannot hold the square of every size.
        if not size:
            return 0.0
        v = step / size
        total = sum(self._actor.map_chunks(lambda rows, chunk: dot(*map(precise, self._change(v, rows, chunk)))))
        return max(ranks.average(total * size**2 / (2 * self._n_states), self._n_states), 0.0)


class SampledFisher:
    """F on one state in `factor`, to solve with.

    A step is measured on another sample, twice as large, since F's own states understate it.
    """

    def __init__(
        self,
        actor: Network,
        states: Observations,
        π: Linearization,
        distribution: Distribution,
        damping: float,
        factor: int,
        rng: np.random.Generator,
    ) -> None:
        def sample(factor: int) -> tuple[Observations, Linearization]:
            if factor <= 1:
                return states, π
            sequences = Sequences(states)
            chosen = take(states, sequences.rows(rng.permutation(sequences.count)[::factor]))
            return chosen, actor.linearize(chosen)

        self._actor, self._distribution, self.damping = actor, distribution, damping
        self._states, self._measured = sample(factor // 2)
        self._F = Fisher(sample(factor)[1], distribution)

    def damped_product(self, v: Array) -> Array:
        return self._F.product(v) + self.damping * v

    def residual(self, x: Array, g: Array) -> float:
        """What x leaves of g in (F + damping) x = g, as a share of its length."""
        return norm(g - self.damped_product(x)) / (norm(precise(g)) or 1.0)

    def curvature(self, x: Array) -> float:
        """xᵀFx."""
        return 2 * Fisher(self._measured, self._distribution).predicted_kl(x)

    def measured_kl(self) -> float:
        """The mean KL divergence from the policy that F was made of to the actor as it is now."""
        with np.errstate(all="ignore"):
            old, new = self._measured.outputs, self._actor(self._states)
            return ranks.mean(self._distribution.kl(precise(old), precise(new)))


def kronecker_preconditioner(network: Network, actor: Linearization, scores: np.ndarray, damping: float) -> LinearMap:
    """K-FAC's approximation to v ↦ (F + damping)⁻¹v (Martens and Grosse, 2015), from the scores of sampled actions.

    Layers count as independent, and a linear layer's block as E[xxᵀ] ⊗ E[ggᵀ] for its input x and output gradient g.
    The network must be one that the kernels compute.
    """
    n_bytes = network.width * (48 * network.width + 16 * len(scores))
    require_memory(n_bytes, f"kfac=True on a layer with {network.width:,} inputs", "Use kfac=False.")
    blocks: list[tuple[int, Callable[..., tuple[np.ndarray, ...]]]] = []
    chunks = actor.map_chunks(lambda rows, chunk: chunk.backpropagate(scores[rows]))  # type: ignore[attr-defined]
    for steps in zip(*chunks, strict=True):
        layer, x, dy = steps[0][0], *(np.concatenate([step[part] for step in steps]) for part in (1, 2))
        if layer.kind == LINEAR:
            blocks.append((2, _linear_block(x, dy, damping)))
        elif layer.kind == APPEND:  # The Fisher matrix of log standard deviations is exactly 2I.
            blocks.append((1, _diagonal_block(2 + damping)))
        else:
            blocks += [(1, _diagonal_block(np.square(rows).mean(0) + damping)) for rows in (dy * x, dy)]

    def precondition(vector: np.ndarray) -> np.ndarray:
        pieces = iter(network.split(vector))
        solved = [part for count, solve in blocks for part in solve(*(next(pieces) for _ in range(count)))]
        return np.concatenate(solved, axis=None)

    return precondition


def _diagonal_block(curvatures: np.ndarray | float) -> Callable[..., tuple[np.ndarray, ...]]:
    return lambda v: (v / curvatures,)


def _linear_block(x: np.ndarray, dy: np.ndarray, damping: float) -> Callable[..., tuple[np.ndarray, ...]]:
    x = np.column_stack([x, np.ones(len(x), x.dtype)])  # The bias is the weight of a constant input.
    input_sizes, input_axes = np.linalg.eigh((x.T @ x).astype(np.float64) / len(x))
    output_sizes, output_axes = np.linalg.eigh((dy.T @ dy).astype(np.float64) / len(x))
    curvatures = np.outer(output_sizes.clip(0), input_sizes.clip(0)) + damping

    def solve(weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, ...]:
        rotated = output_axes.T @ np.column_stack([weight, bias]) @ input_axes
        solved = output_axes @ (rotated / curvatures) @ input_axes.T
        return solved[:, :-1], solved[:, -1]

    return solve
