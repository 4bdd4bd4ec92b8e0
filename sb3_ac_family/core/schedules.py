"""The default schedules, which fall over a whole run, however many calls of `learn` it is made of.

SB3 counts progress toward the end of the present call. In a loop of short calls that holds a schedule at its last
value, or with `reset_num_timesteps` restarts it each time. A schedule that the user gives keeps that meaning.
"""

import math
from dataclasses import dataclass

from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_ac_family.declarations import PlainData

GROWTH = 1.5
"""A run that is continued is expected to reach this multiple of its steps so far."""


class DefaultSchedule(LinearSchedule):
    """A straight line over the run, where any other schedule goes by SB3's progress."""


def is_default(schedule: object) -> bool:
    return isinstance(schedule.value_schedule if isinstance(schedule, FloatSchedule) else schedule, DefaultSchedule)


@dataclass(frozen=True)
class Horizon(PlainData):
    """The calls of `learn` that share the default schedules. The first is taken for the only one."""

    earlier_steps: int = 0
    """The steps that `reset_num_timesteps` has taken off `num_timesteps`."""
    least_length: float = 0.0

    def continued(self, steps: int, last_end: float, budget: float, resets: bool, default_budget: int) -> "Horizon":
        """The run once `learn(budget)` is called with `num_timesteps` at `steps`, after a call to reach `last_end`."""
        if not resets and steps + budget == last_end:  # The rest of a budget, as after loading a checkpoint.
            return self
        so_far = self.earlier_steps + steps
        if not so_far or (resets and budget >= default_budget):
            return Horizon()
        return Horizon(so_far if resets else self.earlier_steps, max(default_budget, GROWTH * so_far))

    def length(self, end: float) -> float:
        """Its expected steps, if the present call ends with `num_timesteps` at `end`."""
        return max(self.earlier_steps + end, self.least_length)

    def remaining(self, progress_remaining: float, end: float) -> float:
        """The share of it that is left, from SB3's share of `end`."""
        if end == math.inf or self.length(end) == end:
            return progress_remaining
        return 1 - (self.earlier_steps + (1 - progress_remaining) * end) / self.length(end)

    def remaining_without_end(self, steps: int, default_budget: int) -> float:
        """The same under an infinite budget, where SB3's share stays at 1. It is that of a loop of short calls."""
        so_far = self.earlier_steps + steps
        return 1 - so_far / max(default_budget, GROWTH * so_far)
