"""Statistics that a few wild values do not move."""

import math

import numpy as np

from sb3_ac_family.maths.arrays import Array, namespace, precise, root_mean_square

OUTLIER_DEVIATIONS = 8
"""A value is an outlier beyond so many median deviations from the median: for a Gaussian, 5.4 standard deviations."""
RECURRENCES, REWARD_RANGES = 3, 10
"""A reward counts in full once its like has come so often. Until then it lies within so many ranges of the others."""
FEWEST_ROWS = 16
"""A smaller batch does not tell that the rewards are at a new level."""
MOST_OPTIMISM = 8
"""Values may start at 0 if the mean reward is at most so many standard deviations below that."""
LONGEST_DISCOUNT = 0.9999
"""Beyond it, float32 could not tell values apart at the level of an infinite horizon."""
Extremes = tuple[float, ...]
"""The lowest and the highest `RECURRENCES` of all rewards so far, in order."""


def in_order(x: Array) -> Array:
    """Sorted along the first axis."""
    return np.sort(x, 0) if isinstance(x, np.ndarray) else x.sort(0).values


def typical_deviation(deviations: Array) -> Array:
    """For each column, the median size of the deviations that are not 0, so that a rare input is no outlier."""
    xp, sizes = namespace(deviations), in_order(abs(deviations))
    middle = ((sizes == 0).sum(0) + len(sizes) - 1) // 2
    return sizes[middle, xp.arange(sizes.shape[1], device=sizes.device)]


def sparse_spread(x: Array) -> Array:
    """For each column, the least spread that it should count as having. That is 0 unless a third of it is one value.

    Divided by their own small spreads, many such inputs would drown the others. These give them a size of 2 together.
    """
    ordered, third = in_order(x), max(len(x) // 3, 1)
    is_sparse = (ordered[third:] == ordered[:-third]).any(0)
    return is_sparse * typical_deviation(ordered - ordered[len(x) // 2]) * math.sqrt(is_sparse.sum()) / 2


def with_extremes(known: Extremes, rewards: Array) -> Extremes:
    """`known`, after a flat batch of rewards."""
    if len(known) == 2 * RECURRENCES:
        rewards = rewards[(rewards < known[RECURRENCES - 1]) | (rewards > known[RECURRENCES])]
    if not len(rewards):
        return known
    ordered = in_order(rewards)
    merged = sorted([*known, *ordered[:RECURRENCES].tolist(), *ordered[RECURRENCES:][-RECURRENCES:].tolist()])
    return (*merged[:RECURRENCES], *merged[RECURRENCES:][-RECURRENCES:])


def reward_range(extremes: Extremes) -> tuple[float, float]:
    """From the lowest to the highest reward that has recurred."""
    if len(extremes) < 2 * RECURRENCES:
        return -math.inf, math.inf
    return extremes[RECURRENCES - 1], extremes[RECURRENCES]


def recurred(extremes: Extremes) -> Extremes:
    """Without the lone rewards, so that a buffer can be gone through again and they still count once."""
    low, high = reward_range(extremes)
    return (low,) * RECURRENCES + (high,) * RECURRENCES if high < math.inf else ()


def is_new_level(extremes: Extremes, rewards: Array) -> bool:
    """Whether nearly all of a batch lies well to one side of all rewards before it, as when the task has changed."""
    low, high = reward_range(extremes)
    n_beyond = max(int((rewards < low - (high - low)).sum()), int((rewards > high + (high - low)).sum()))
    return n_beyond >= max(0.9 * len(rewards), FEWEST_ROWS)


def mean_and_spread(rewards: Array) -> tuple[float, float]:
    """Of a flat batch, with a lone huge reward clipped."""
    rewards = precise(rewards).clip(*reward_bounds(with_extremes((), rewards)))
    changes = rewards - rewards[0]  # Equal rewards then have a spread of exactly 0.
    return float(rewards.mean()), root_mean_square(changes - changes.mean())


def is_off_centre(rewards: Array) -> bool:
    """Whether values that start at 0 are a poor guess for these rewards.

    Somewhat too high is a good one: values stay high where nothing has been learned, which draws the policy there.
    Where every step costs the same, nothing else would lead it to an end.
    """
    mean, spread = mean_and_spread(rewards)
    return mean > spread or mean < -MOST_OPTIMISM * spread < 0


def has_free_level(terminated: Array, gamma: float) -> bool:
    """Whether a constant in the values changes nothing. Where episodes terminate, it says what an end is worth."""
    return len(terminated) > 0 and not terminated.any() and gamma <= LONGEST_DISCOUNT


def reward_bounds(extremes: Extremes) -> tuple[float, float]:
    """What rewards are clipped to. Any that keeps coming moves the bounds past itself, which keeps the objective."""
    low, high = reward_range(extremes)
    margin = REWARD_RANGES * (high - low or abs(high) or math.inf)
    return low - margin, high + margin
