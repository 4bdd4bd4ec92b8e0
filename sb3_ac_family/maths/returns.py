"""Returns and advantages along time, the first axis. Every array has the shape (steps,) or (steps, envs)."""

from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, namespace, precise


def discounted_sum(terms: Array, discounts: Array) -> Array:
    """Solve x[t] = terms[t] + discounts[t] · x[t+1] backward from x[T] = 0.

    Each pass doubles the span that an entry covers, so T steps take log₂ T array operations and no loop over time.
    """
    sums, discounts = precise(terms), precise(discounts)
    span = 1
    while span < len(sums):
        sums[:-span] += discounts[:-span] * sums[span:]
        discounts[:-span] = discounts[:-span] * discounts[span:]
        span *= 2
    return sums


def td_errors(rewards: Array, values: Array, next_values: Array, terminated: Array, gamma: float) -> Array:
    """δ = r + γ V(s′) − V(s), where V(s′) counts as 0 if the episode terminated, but not at a time limit."""
    return rewards + gamma * namespace(values).where(terminated, 0.0, next_values) - values


def generalized_advantages(errors: Array, dones: Array, gamma: float, gae_lambda: float) -> Array:
    """A[t] = Σₖ (γλ)ᵏ δ[t+k] up to the episode's end (Schulman et al., 2016). A + V is the λ-return."""
    return discounted_sum(errors, gamma * gae_lambda * precise(~dones))


def standardize(values: Array) -> Array:
    """Shift and scale to mean 0 and deviation 1, alike at every scale. One value is left its sign."""
    xp, values = namespace(values), precise(values)
    if len(values.ravel()) * ranks.size() == 1:
        return xp.sign(values)
    centred = values - (mean := ranks.mean(values))
    spread = ranks.root_mean_square(centred)
    # A spread this far below the values themselves is the rounding error of equal values.
    return centred / spread if spread > 1e-12 * abs(mean) else xp.zeros_like(centred)
