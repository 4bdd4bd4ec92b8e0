"""One layer of an LSTM through time: its states, backpropagation through them, and its transpose.

Rows are in the order of `Sequences.by_time`, and `edges` are where each time begins. z holds the inputs of the four
gates, in torch's order: input, forget, candidate, output.
"""

import numba
import numpy as np

from sb3_ac_family.kernels.activations import sigmoid, tanh
from sb3_ac_family.kernels.compiling import ONE, Given, Matrix, address_of, helper, kernel, matrix_at, vector_at

Edges = Addresses = numba.int64[::1]
Slopes = numba.float32[:, :, ::1]
"""For each row: ∂c/∂z of the first three gates, ∂h/∂z of the last, ∂h/∂c, and ∂c/∂(c before)."""
N_SLOPES = 6


@helper
def _rows(matrix: np.ndarray, first: int, count: int) -> np.ndarray:
    return matrix_at(address_of(matrix, first * matrix.shape[1]), count, matrix.shape[1])


@kernel(Addresses, Given, Edges, Matrix)
def unroll(addresses: np.ndarray, x: np.ndarray, edges: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each h, the h before it, and the slopes. The `addresses` are those of the layer's weights, in torch's order.

    `state` comes as each sequence's first [h, c], and is left as its last.
    """
    n = state.shape[1] // 2
    reading, weights = matrix_at(addresses[0], 4 * n, x.shape[1]), matrix_at(addresses[1], 4 * n, n)
    bias, second_bias = vector_at(addresses[2], 4 * n), vector_at(addresses[3], 4 * n)
    z = np.empty((len(x), 4 * n), np.float32)
    np.dot(_rows(x, 0, len(x)), reading.T, _rows(z, 0, len(z)))
    all_h, all_h_before = np.empty((len(z), n), np.float32), np.empty((len(z), n), np.float32)
    slopes = np.empty((len(z), N_SLOPES, n), np.float32)
    buffer = np.empty((len(state), 4 * n), np.float32)
    for time in range(len(edges) - 1):
        first, count = edges[time], edges[time + 1] - edges[time]
        for rank in range(count):
            for j in range(n):
                all_h_before[first + rank, j] = state[rank, j]
        np.dot(_rows(all_h_before, first, count), weights.T, _rows(buffer, 0, count))
        for rank in range(count):
            row, gates, c = first + rank, buffer[rank], vector_at(address_of(state, (2 * rank + 1) * n), n)
            for j in range(4 * n):
                gates[j] += z[row, j] + (bias[j] + second_bias[j])
            for j in range(n):
                gates[j], gates[n + j] = sigmoid(gates[j]), sigmoid(gates[n + j])
                gates[2 * n + j], gates[3 * n + j] = tanh(gates[2 * n + j]), sigmoid(gates[3 * n + j])
            for j in range(n):
                i, f, g = gates[j], gates[n + j], gates[2 * n + j]
                slopes[row, 0, j], slopes[row, 1, j] = g * i * (ONE - i), c[j] * f * (ONE - f)
                slopes[row, 2, j], slopes[row, 5, j] = i * (ONE - g * g), f
            for j in range(n):
                c[j] = gates[n + j] * c[j] + gates[j] * gates[2 * n + j]
            for j in range(n):
                o, squashed = gates[3 * n + j], tanh(c[j])
                slopes[row, 3, j], slopes[row, 4, j] = squashed * o * (ONE - o), o * (ONE - squashed * squashed)
                all_h[row, j] = state[rank, j] = o * squashed
    return all_h, all_h_before, slopes


@kernel(Given, Given, Edges, Slopes)
def unroll_backward(dh: np.ndarray, recurrent: np.ndarray, edges: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """The gradient at z, from that at each h."""
    n, weights = dh.shape[1], _rows(recurrent, 0, len(recurrent))
    dz = np.empty((len(dh), 4 * n), np.float32)
    later_h, later_c = np.zeros((edges[1], n), np.float32), np.zeros((edges[1], n), np.float32)
    for time in range(len(edges) - 2, -1, -1):
        first, count = edges[time], edges[time + 1] - edges[time]
        for rank in range(count):
            row = first + rank
            for j in range(n):
                h = dh[row, j] + later_h[rank, j]
                later_c[rank, j] += slopes[row, 4, j] * h
                dz[row, 3 * n + j] = slopes[row, 3, j] * h
            for gate in range(3):
                for j in range(n):
                    dz[row, gate * n + j] = slopes[row, gate, j] * later_c[rank, j]
            for j in range(n):
                later_c[rank, j] *= slopes[row, 5, j]
        np.dot(_rows(dz, first, count), weights, _rows(later_h, 0, count))
    return dz


@kernel(Given, Given, Edges, Slopes)
def unroll_tangent(dz: np.ndarray, recurrent: np.ndarray, edges: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """The change in each h, from a change in z."""
    n, weights = slopes.shape[2], _rows(recurrent, 0, len(recurrent))
    dh = np.empty((len(dz), n), np.float32)
    carried, c = np.zeros((edges[1], 4 * n), np.float32), np.zeros((edges[1], n), np.float32)
    for time in range(len(edges) - 1):
        first, count = edges[time], edges[time + 1] - edges[time]
        if time:
            np.dot(_rows(dh, edges[time - 1], count), weights.T, _rows(carried, 0, count))
        for rank in range(count):
            row = first + rank
            for j in range(n):
                c[rank, j] *= slopes[row, 5, j]
            for gate in range(3):
                for j in range(n):
                    c[rank, j] += slopes[row, gate, j] * (dz[row, gate * n + j] + carried[rank, gate * n + j])
            for j in range(n):
                opening = dz[row, 3 * n + j] + carried[rank, 3 * n + j]
                dh[row, j] = slopes[row, 3, j] * opening + slopes[row, 4, j] * c[rank, j]
    return dh
