"""SB3's `Monitor`, in memory that does not grow with the length of a run or of an episode."""

from typing import Any, SupportsFloat

from stable_baselines3.common.monitor import Monitor

KEPT_EPISODES = 100_000
KEPT_REWARDS = 10_000


class BoundedMonitor(Monitor):
    """Remembers at least the last `KEPT_EPISODES` episodes, and sums a long episode's rewards as it goes."""

    _summed_steps = 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._summed_steps = 0
        if len(self.episode_returns) >= 2 * KEPT_EPISODES:
            for history in (self.episode_returns, self.episode_lengths, self.episode_times):
                del history[:-KEPT_EPISODES]
        return super().reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if len(self.rewards) >= KEPT_REWARDS:
            self._summed_steps += len(self.rewards) - 1
            self.rewards = [sum(self.rewards)]
        result = Monitor.step(self, action)
        if self.needs_reset:
            self.episode_lengths[-1] += self._summed_steps
            result[4]["episode"]["l"] += self._summed_steps
        return result
