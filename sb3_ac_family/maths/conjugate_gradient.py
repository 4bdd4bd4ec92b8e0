"""Solving Ax = b from products with A alone."""

import math
from collections.abc import Callable

from sb3_ac_family.maths.arrays import Array, dot, namespace, norm, precise

LinearMap = Callable[[Array], Array]


def conjugate_gradient(
    product: LinearMap,
    b: Array,
    max_steps: int,
    precondition: LinearMap | None = None,
    tolerance: float = 1e-5,
    slack: float = 0.0,
) -> Array:
    """Solve Ax = b for a symmetric positive semi-definite A (Hestenes and Stiefel, 1952).

    It stops when ‖b − Ax‖ ≤ `tolerance` ‖b‖, or when A has no curvature left along the search direction. Both tests
    are relative, so the direction of x does not depend on the size of b. `precondition` approximates v ↦ A⁻¹v.

    It also stops when ‖b − Ax‖ ≤ `slack` ‖x‖. If no eigenvalue of A is below λ, the relative error of x is then at most
    `slack` / λ.
    """
    xp, b = namespace(b), precise(b)
    x, scale = xp.zeros_like(b), norm(b)
    if not 0 < scale < math.inf:
        return x
    residual, direction = b / scale, xp.zeros_like(b)
    alignment, steepest, squared = 1.0, 0.0, dot(residual, residual)
    for _ in range(max_steps):
        guess = residual if precondition is None else precondition(residual)
        alignment, previous = squared if precondition is None else dot(residual, guess), alignment
        direction = guess + alignment / previous * direction
        image = precise(product(direction))
        curvature, length = dot(direction, image), dot(direction, direction)
        if not curvature > 1e-9 * steepest * length:  # Flat, up to rounding: dividing by it would only add noise.
            break
        steepest = max(steepest, curvature / length)
        x += alignment / curvature * direction
        residual = residual - alignment / curvature * image
        if math.sqrt(squared := dot(residual, residual)) <= max(tolerance, slack * norm(x)):
            break
    return x * scale
