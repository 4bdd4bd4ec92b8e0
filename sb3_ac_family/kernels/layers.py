"""Layers in sequence, read from a table: their outputs, Jᵀu and Jv.

`work` holds what `forward` leaves for the derivatives, as blocks with a row for each row of the batch. Only `LINEAR`
and `APPEND` write to a new block. The others change their input in place, and keep what they need in a block beside it.
"""

import math

import numba
import numpy as np

from sb3_ac_family.kernels.activations import activate
from sb3_ac_family.kernels.compiling import (
    ONE,
    ZERO,
    Given,
    Matrix,
    Vector,
    address_of,
    helper,
    kernel,
    matrix_at,
    summing_helper,
    vector_at,
)

LINEAR, APPEND, GAIN, NORMALIZE, SCALE = range(-5, 0)
"""The kinds that are no activation.

`APPEND` puts a parameter vector beside each row. `NORMALIZE` is LayerNorm without its parameters, and `GAIN` is those.
`SCALE` multiplies by a number that is no parameter.
"""
LAYER = np.dtype(
    [(name, np.int64) for name in ("kind", "n_in", "n_out", "weight", "bias", "offset", "input", "output", "kept")]
    + [("constant", np.float32)],
    align=True,
)
"""`weight` and `bias` are addresses, and `offset` is the weight's place in θ. The next three are columns of `work`."""
Table = numba.from_dtype(LAYER)[::1]


@helper
def _block(work: np.ndarray, first: int, width: int) -> np.ndarray:
    return matrix_at(address_of(work, len(work) * first), len(work), width)


@helper
def _flat(matrix: np.ndarray) -> np.ndarray:
    return vector_at(address_of(matrix, 0), matrix.size)


@helper
def _input(layer: np.record, x: np.ndarray, work: np.ndarray) -> np.ndarray:
    if layer.input < 0:
        return matrix_at(address_of(x, 0), len(x), layer.n_in)
    return _block(work, layer.input, layer.n_in)


@helper
def affine(x: np.ndarray, weight: int, bias: int, y: np.ndarray) -> None:
    """y = xWᵀ + b, from the addresses of W and b."""
    np.dot(x, matrix_at(weight, y.shape[1], x.shape[1]).T, y)
    biases = vector_at(bias, y.shape[1])
    for row in range(len(y)):
        for column in range(y.shape[1]):
            y[row, column] += biases[column]


@helper
def _join(x: np.ndarray, appended: int, y: np.ndarray) -> None:
    """Each row of y is that of x, and then the vector at an address."""
    vector = vector_at(appended, y.shape[1])
    for row in range(len(y)):
        for column in range(y.shape[1]):
            y[row, column] = x[row, column] if column < x.shape[1] else vector[column - x.shape[1]]


@summing_helper
def _normalize(y: np.ndarray, kept: np.ndarray, inverse_stds: np.ndarray, eps: float) -> None:
    share = ONE / np.float32(y.shape[1])
    for row in range(len(y)):
        mean = variance = ZERO
        for column in range(y.shape[1]):
            mean += y[row, column]
        mean *= share
        for column in range(y.shape[1]):
            deviation = y[row, column] - mean
            y[row, column] = deviation
            variance += deviation * deviation
        inverse_std = inverse_stds[row, 0] = ONE / math.sqrt(variance * share + eps)
        for column in range(y.shape[1]):
            kept[row, column] = y[row, column] = y[row, column] * inverse_std


@summing_helper
def _through(layer: np.record, work: np.ndarray, d: np.ndarray) -> None:
    """Multiply d by the Jacobian of a layer that works in place. That is symmetric, so it serves both directions."""
    kept, width = _block(work, layer.kept, layer.n_out), d.shape[1]
    if layer.kind == NORMALIZE:
        share, inverse_stds = ONE / np.float32(width), _block(work, layer.kept + width, 1)
        for row in range(len(d)):
            total = along = ZERO
            for column in range(width):
                total += d[row, column]
                along += d[row, column] * kept[row, column]
            total, along, inverse_std = total * share, along * share, inverse_stds[row, 0]
            for column in range(width):
                d[row, column] = (d[row, column] - total - along * kept[row, column]) * inverse_std
    elif layer.kind == GAIN or layer.kind == SCALE:
        factors = vector_at(layer.weight, width)
        for row in range(len(d)):
            for column in range(width):
                d[row, column] *= factors[column if layer.kind == GAIN else 0]
    else:
        flat, slopes = _flat(d), _flat(kept)
        for i in range(len(flat)):
            flat[i] *= slopes[i]


@helper
def run_layers(table: np.ndarray, x: np.ndarray, work: np.ndarray, outputs: np.ndarray) -> None:
    for layer in table:
        y, kept = _block(work, layer.output, layer.n_out), _block(work, layer.kept, layer.n_out)
        if layer.kind == LINEAR:
            affine(_input(layer, x, work), layer.weight, layer.bias, y)
        elif layer.kind == APPEND:
            _join(_input(layer, x, work), layer.weight, y)
        elif layer.kind == NORMALIZE:
            _normalize(y, kept, _block(work, layer.kept + layer.n_out, 1), layer.constant)
        elif layer.kind == GAIN:
            weights, biases = vector_at(layer.weight, layer.n_out), vector_at(layer.bias, layer.n_out)
            for row in range(len(y)):
                for column in range(layer.n_out):
                    kept[row, column] = y[row, column]
                    y[row, column] = y[row, column] * weights[column] + biases[column]
        elif layer.kind == SCALE:
            flat, factor = _flat(y), vector_at(layer.weight, 1)[0]
            for i in range(len(flat)):
                flat[i] *= factor
        else:
            activate(layer.kind, layer.constant, _flat(y), _flat(kept))
    _join(_block(work, table[-1].output, table[-1].n_out), 0, outputs)


@kernel(Table, Given, Matrix, Matrix)
def forward(table: np.ndarray, x: np.ndarray, work: np.ndarray, outputs: np.ndarray) -> None:
    run_layers(table, x, work, outputs)


@kernel(Given, Given)
def side_by_side(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """NumPy's `concatenate` is slow on short rows."""
    if len(left) != len(right):
        raise ValueError("There must be one action for each observation")
    joined = np.empty((len(left), left.shape[1] + right.shape[1]), np.float32)
    for row in range(len(left)):
        for column in range(left.shape[1]):
            joined[row, column] = left[row, column]
        for column in range(right.shape[1]):
            joined[row, left.shape[1] + column] = right[row, column]
    return joined


@helper
def _add_rows(dy: np.ndarray, first: int, gradients: np.ndarray, offset: int) -> None:
    """Write the columns of dy from `first` on at `offset`: summed, if `gradients` has one row."""
    width = dy.shape[1] - first
    for row in range(len(dy)):
        is_new = row < len(gradients)
        target = vector_at(address_of(gradients, row * is_new * gradients.shape[1] + offset), width)
        source = vector_at(address_of(dy, row * dy.shape[1] + first), width)
        for column in range(width):
            target[column] = source[column] if is_new else target[column] + source[column]


@helper
def _linear_gradients(x: np.ndarray, dy: np.ndarray, gradients: np.ndarray, offset: int) -> None:
    n_out, n_in = dy.shape[1], x.shape[1]
    if len(gradients) < len(x):
        np.dot(dy.T, x, matrix_at(address_of(gradients, offset), n_out, n_in))
    else:
        for row in range(len(x)):
            outer = matrix_at(address_of(gradients, row * gradients.shape[1] + offset), n_out, n_in)
            for i in range(n_out):
                factor = dy[row, i]
                for j in range(n_in):
                    outer[i, j] = factor * x[row, j]
    _add_rows(dy, 0, gradients, offset + n_out * n_in)


@kernel(Table, Given, Matrix, Given, Matrix, numba.boolean)
def backward(
    table: np.ndarray, x: np.ndarray, work: np.ndarray, u: np.ndarray, gradients: np.ndarray, to_input: bool
) -> np.ndarray:
    """Write Jᵀu into `gradients`, which has no row, one for the sum, or one for each row of x.

    With `to_input` it returns the gradient at x.
    """
    dy = u.copy()
    for index in range(len(table) - 1, -1, -1):
        layer = table[index]
        if layer.kind == LINEAR:
            if len(gradients):
                _linear_gradients(_input(layer, x, work), dy, gradients, layer.offset)
            if index or to_input:
                dx = np.empty((len(x), layer.n_in), np.float32)
                np.dot(dy, matrix_at(layer.weight, layer.n_out, layer.n_in), dx)
                dy = dx
        elif layer.kind == APPEND:
            if len(gradients):
                _add_rows(dy, layer.n_in, gradients, layer.offset)
            dx = np.empty((len(x), layer.n_in), np.float32)
            _join(dy, 0, dx)
            dy = dx
        else:
            if layer.kind == GAIN and len(gradients):
                products, kept = dy.copy(), _block(work, layer.kept, layer.n_out)
                for row in range(len(dy)):
                    for column in range(layer.n_out):
                        products[row, column] *= kept[row, column]
                _add_rows(products, 0, gradients, layer.offset)
                _add_rows(dy, 0, gradients, layer.offset + layer.n_out)
            _through(layer, work, dy)
    return dy


@kernel(Table, Given, Matrix, Vector.copy(readonly=True), Given)
def tangent(table: np.ndarray, x: np.ndarray, work: np.ndarray, v: np.ndarray, x_change: np.ndarray) -> np.ndarray:
    """Jv, as x also moves by `x_change`. If that has no rows, x stays."""
    dx = x_change.copy()
    for layer in table:
        change, bias_change = address_of(v, layer.offset), address_of(v, layer.offset + layer.n_out * layer.n_in)
        if layer.kind == LINEAR:
            dy = np.empty((len(x), layer.n_out), np.float32)
            affine(_input(layer, x, work), change, bias_change, dy)
            if len(dx):
                carried = np.empty_like(dy)
                np.dot(dx, matrix_at(layer.weight, layer.n_out, layer.n_in).T, carried)
                for row in range(len(dy)):
                    for column in range(layer.n_out):
                        dy[row, column] += carried[row, column]
            dx = dy
        elif layer.kind == APPEND:
            dy = np.empty((len(x), layer.n_out), np.float32)
            _join(dx if len(dx) else np.zeros((len(x), layer.n_in), np.float32), change, dy)
            dx = dy
        else:
            _through(layer, work, dx)
            if layer.kind == GAIN:
                kept, changes = _block(work, layer.kept, layer.n_out), matrix_at(change, 2, layer.n_out)
                for row in range(len(dx)):
                    for column in range(layer.n_out):
                        dx[row, column] += kept[row, column] * changes[0, column] + changes[1, column]
    return dx
