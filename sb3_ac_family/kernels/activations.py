"""Activation functions. Each works in place and notes its slopes, which are all that a derivative needs of it.

The C library's `exp` and `tanh` take one value at a time, so these are built on an exponential that vectorises.
"""

import math
from typing import Any

import numpy as np

from sb3_ac_family.kernels.compiling import HALF, ONE, TWO, ZERO, helper

TANH, RELU, ELU, SILU, GELU, TANH_GELU, MISH = range(7)
"""`RELU` covers the leaky kind too."""

LOWEST, HIGHEST = np.array([-80, 40], np.float32)
"""Exponents are clipped to these, so that the square of a power is still finite."""
LOG2_E, LN2_HIGH, LN2_LOW = np.array([1 / math.log(2), 355 / 512, math.log(2) - 355 / 512], np.float32)
ROUNDER = np.float32(1.5 * 2**23 + 127)
"""Added to a number, it rounds that, and leaves it in the last bits as float32 writes an exponent."""
TAYLOR = tuple(np.float32(1 / math.factorial(n)) for n in range(7, 0, -1))
ERFC = tuple(np.array([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592], np.float32) / 2)
ERFC_SCALE = np.float32(0.3275911 / math.sqrt(2))
"""With `ERFC`, formula 7.1.26 of Abramowitz and Stegun, for the normal distribution's tail."""
DENSITY, GELU_LINEAR, GELU_CUBIC = np.array([(2 * math.pi) ** -0.5, (8 / math.pi) ** 0.5, 0.044715], np.float32)


@helper
def _exp_parts(x: float) -> tuple[Any, Any]:
    """2ᵏ and eʳ − 1, such that x = k ln 2 + r."""
    x = LOWEST if x < LOWEST else x
    x = HIGHEST if x > HIGHEST else x
    rounded = np.float32(x * LOG2_E + ROUNDER)
    k = rounded - ROUNDER
    r = x - k * LN2_HIGH - k * LN2_LOW
    series = ZERO
    for coefficient in TAYLOR:
        series = (series + coefficient) * r
    return np.int32(rounded.view(np.int32) << 23).view(np.float32), series


@helper
def exp(x: float) -> float:
    power, rest = _exp_parts(x)
    return power * rest + power


@helper
def expm1(x: float) -> float:
    power, rest = _exp_parts(x)
    return power * rest + (power - ONE)


@helper
def tanh(x: float) -> float:
    e = expm1(TWO * x)
    return e / (e + TWO)


@helper
def sigmoid(x: float) -> float:
    e = exp(x)
    return e / (e + ONE)


@helper
def activate(kind: int, constant: float, y: np.ndarray, slopes: np.ndarray) -> None:
    """`constant` is a leaky ReLU's slope, or an ELU's α."""
    if kind == TANH:
        for i in range(len(y)):
            value = tanh(y[i])
            y[i], slopes[i] = value, ONE - value * value
    elif kind == RELU:
        for i in range(len(y)):
            slope = ONE if y[i] > ZERO else constant
            y[i], slopes[i] = slope * y[i], slope
    elif kind == ELU:
        for i in range(len(y)):
            x, below = y[i], constant * expm1(y[i])
            y[i], slopes[i] = (x if x > ZERO else below), (ONE if x > ZERO else below + constant)
    elif kind == SILU:
        for i in range(len(y)):
            x, gate = y[i], sigmoid(y[i])
            y[i], slopes[i] = x * gate, gate + x * gate * (ONE - gate)
    elif kind == GELU:
        for i in range(len(y)):
            x, bell = y[i], exp(-HALF * y[i] * y[i])
            t, tail = ONE / (ONE + ERFC_SCALE * abs(x)), ZERO
            for coefficient in ERFC:
                tail = (tail + coefficient) * t
            gate = ONE - tail * bell if x > ZERO else tail * bell
            y[i], slopes[i] = x * gate, gate + x * DENSITY * bell
    elif kind == TANH_GELU:
        for i in range(len(y)):
            x, cubic = y[i], GELU_CUBIC * y[i] * y[i]
            gate = sigmoid(GELU_LINEAR * x * (ONE + cubic))
            y[i], slopes[i] = x * gate, gate + x * gate * (ONE - gate) * GELU_LINEAR * (ONE + (ONE + TWO) * cubic)
    else:
        for i in range(len(y)):
            x, e = y[i], exp(y[i])
            gate = e * (e + TWO) / (e * (e + TWO) + TWO)  # tanh(softplus(x))
            y[i], slopes[i] = x * gate, gate + x * (ONE - gate * gate) * e / (e + ONE)
