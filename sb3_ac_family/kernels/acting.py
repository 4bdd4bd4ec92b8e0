"""From observations to choices: standard units, and the one call that a step of collecting makes."""

import math

import numba
import numpy as np

from sb3_ac_family.kernels.compiling import ZERO, Matrix, address_of, helper, kernel, matrix_at, vector_at
from sb3_ac_family.kernels.layers import Table, run_layers

Raw = numba.float64[:, ::1].copy(readonly=True)
Integers, Options, Flags = numba.int64[::1], numba.int64[:, ::1], numba.boolean[:, ::1]
Steps, Units = numba.float32[:, :, ::1], numba.int64[:, ::1]


@helper
def _standardize(units: np.ndarray, x: np.ndarray) -> np.ndarray:
    y = np.empty(x.shape, np.float32)
    if len(units) != 1 or units[0, 1] < x.shape[1]:
        for row in range(len(x)):
            for column in range(x.shape[1]):
                y[row, column] = x[row, column]
    for part in units:
        first, width = part[0], part[1]
        origin, mean, inverse_std = vector_at(part[2], width), vector_at(part[3], width), vector_at(part[4], width)
        knee, bound = vector_at(part[5], 2)[0], vector_at(part[5], 2)[1]
        compresses = vector_at(part[6], 1)[0] > ZERO
        for row in range(len(x)):
            for column in range(width):
                value = (np.float32(x[row, first + column] - origin[column]) - mean[column]) * inverse_std[column]
                if compresses and abs(value) > knee:
                    value = math.copysign(min(knee + math.asinh(abs(value) - knee), bound), value)
                y[row, first + column] = value
    return y


@kernel(Units, Raw)
def standardize(units: np.ndarray, x: np.ndarray) -> np.ndarray:
    """What a `Standardize` gives on each of the parts in `Columns.units`. The other columns are only cast."""
    return _standardize(units, x)


@kernel(Table, Units, Raw, Matrix, Flags, Integers, Steps, Steps, numba.int64, numba.float64, Options, Matrix)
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

    Logits come first, with `edges` between their groups, and `forbidden` marks those that become `never`. It may have
    no rows. A Gaussian's outputs follow. Without one the choices go into `options`, and otherwise all into `reals`.
    """
    rows, width = len(x), all_outputs.shape[2]
    if step >= min(len(all_noise), len(all_outputs)) or rows != all_outputs.shape[1] or rows != all_noise.shape[1]:
        raise IndexError("The rollout has no room for this step")
    outputs, noise = matrix_at(address_of(all_outputs, step * rows * width), rows, width), all_noise[step]
    run_layers(table, _standardize(units, x), work, outputs)
    n_groups, n_logits = len(edges) - 1, edges[-1]
    n_reals = (width - n_logits) // 2
    for row in range(len(forbidden)):
        for column in range(n_logits):
            if forbidden[row, column]:
                outputs[row, column] = never
    for row in range(rows):
        for group in range(n_groups):
            best = edges[group]
            for column in range(best + 1, edges[group + 1]):
                if outputs[row, column] + noise[row, column] > outputs[row, best] + noise[row, best]:
                    best = column
            if n_reals:
                reals[row, group] = best - edges[group]
            else:
                options[row, group] = best - edges[group]
        for column in range(n_logits, n_logits + n_reals):
            std = math.exp(outputs[row, column + n_reals])
            reals[row, n_groups + column - n_logits] = outputs[row, column] + std * noise[row, column]
