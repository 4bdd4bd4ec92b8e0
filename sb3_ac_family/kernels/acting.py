"""From observations to choices: standard units, and the one call that a step of collecting makes."""

import math

import numba
import numpy as np

from sb3_ac_family.kernels.compiling import ZERO, Matrix, address_of, helper, kernel, matrix_at, vector_at
from sb3_ac_family.kernels.layers import Table, run_layers

Raw = numba.float64[:, ::1].copy(readonly=True)
Integers, Options, Flags = numba.int64[::1], numba.int64[:, ::1], numba.boolean[:, ::1]
Steps = numba.float32[:, :, ::1]


@helper
def _standardize(units: np.ndarray, x: np.ndarray) -> np.ndarray:
    y, width = np.empty(x.shape, np.float32), x.shape[1]
    if not len(units):
        for row in range(len(x)):
            for column in range(width):
                y[row, column] = x[row, column]
        return y
    origin, mean, inverse_std = vector_at(units[0], width), vector_at(units[1], width), vector_at(units[2], width)
    knee, bound = vector_at(units[3], 2)[0], vector_at(units[3], 2)[1]
    compresses = vector_at(units[4], 1)[0] > ZERO
    for row in range(len(x)):
        for column in range(width):
            value = (np.float32(x[row, column] - origin[column]) - mean[column]) * inverse_std[column]
            if compresses and abs(value) > knee:
                value = math.copysign(min(knee + math.asinh(abs(value) - knee), bound), value)
            y[row, column] = value
    return y


@kernel(Integers, Raw)
def standardize(units: np.ndarray, x: np.ndarray) -> np.ndarray:
    """What `Standardize` gives. `units` has the addresses of its buffers; with none, x is only cast to float32."""
    return _standardize(units, x)


@kernel(Table, Integers, Raw, Matrix, Flags, Integers, Steps, Steps, numba.int64, numba.float64, Options, Matrix)
def act(
    table: np.ndarray,
    units: np.ndarray,
    x: np.ndarray,
    work: np.ndarray,
    forbidden: np.ndarray,
    edges: np.ndarray,
    all_noise: np.ndarray,
    all_outputs: np.ndarray,
    step: int,
    never: float,
    options: np.ndarray,
    reals: np.ndarray,
) -> None:
    """Standardise x, record the actor's outputs for this step, and sample with this step's noise.

    A categorical distribution has `edges` between its groups of logits, and fills `options`. `forbidden`, which
    may have no rows, marks those that become `never`. A Gaussian has no edges, and fills `reals`.
    """
    rows, width = len(x), all_outputs.shape[2]
    if step >= min(len(all_noise), len(all_outputs)) or rows != all_outputs.shape[1] or rows != all_noise.shape[1]:
        raise IndexError("The rollout has no room for this step")
    outputs, noise = matrix_at(address_of(all_outputs, step * rows * width), rows, width), all_noise[step]
    run_layers(table, _standardize(units, x), work, outputs)
    for row in range(len(forbidden)):
        for column in range(width):
            if forbidden[row, column]:
                outputs[row, column] = never
    for row in range(rows):
        for group in range(len(edges) - 1):
            best = edges[group]
            for column in range(best + 1, edges[group + 1]):
                if outputs[row, column] + noise[row, column] > outputs[row, best] + noise[row, best]:
                    best = column
            options[row, group] = best - edges[group]
        for column in range(reals.shape[1]):
            std = math.exp(outputs[row, width // 2 + column])
            reals[row, column] = outputs[row, column] + std * noise[row, column]
