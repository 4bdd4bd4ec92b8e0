"""Adam's step (Kingma and Ba, 2015), as torch takes it, and the step of a target network."""

import math

import numba
import numpy as np

from sb3_ac_family.kernels.compiling import Vector, address_of, kernel, vector_at


@kernel(numba.int64[:, ::1], Vector.copy(readonly=True), Vector, Vector, Vector, *[numba.float64] * 6, numba.int64)
def adam_step(
    weights: np.ndarray,
    gradient: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    gradient_factor: float,
    rate_factor: float,
    n_scaled: int,
) -> None:
    """`weights` has each parameter's address and size. The first `n_scaled` weights move `rate_factor` times as far."""
    for index in range(len(counts)):
        counts[index] += 1
    correction = math.sqrt(1 - beta2 ** float(counts[0]))
    rate *= correction / (1 - beta1 ** float(counts[0]))
    share1, share2, floor = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(eps * correction)
    first, factor = 0, np.float32(gradient_factor)
    for index in range(len(weights)):
        size, length = weights[index, 1], np.float32(rate * rate_factor if first < n_scaled else rate)
        θ, g = vector_at(weights[index, 0], size), vector_at(address_of(gradient, first), size)
        m, v = vector_at(address_of(means, first), size), vector_at(address_of(squares, first), size)
        for i in range(size):
            slope = factor * g[i]
            mean, square = m[i] + share1 * (slope - m[i]), v[i] + share2 * (slope * slope - v[i])
            m[i], v[i] = mean, square
            θ[i] -= length * mean / (math.sqrt(square) + floor)
        first += size


@kernel(numba.int64[:, ::1], numba.float32)
def follow(pairs: np.ndarray, tau: float) -> None:
    """A row has the addresses of a target and a live tensor, their size, and 1 to move by `tau` or 0 to copy."""
    for index in range(len(pairs)):
        size = pairs[index, 2]
        target, live = vector_at(pairs[index, 0], size), vector_at(pairs[index, 1], size)
        if pairs[index, 3] and tau < 1:
            for i in range(size):
                target[i] += tau * (live[i] - target[i])
        else:
            for i in range(size):
                target[i] = live[i]
