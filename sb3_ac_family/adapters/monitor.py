"""SB3's `Monitor`, in memory that does not grow with the length of a run or of an episode."""

import time
from typing import Any, SupportsFloat

import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_ac_family.adapters.step import require_one_reward

KEPT_EPISODES = 100_000
KEPT_REWARDS = 10_000
NUMBERS = (float, int, np.float32)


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
        if self.needs_reset:
            raise RuntimeError("The env must be reset before its next step")
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not isinstance(reward, NUMBERS):
            reward = require_one_reward(np.asarray(reward), 1).item()
        if len(self.rewards) >= KEPT_REWARDS:
            self.go_on_from(*self.totals())
        self.rewards.append(float(reward))
        self.total_steps += 1
        if terminated or truncated:
            info["episode"] = self._finish(info.get("episode"))
        return observation, reward, terminated, truncated, info

    def _finish(self, counted: Any) -> dict[str, float]:
        """The return is the task's own score, if a `RecordEpisodeStatistics` beneath has `counted` it."""
        (total, length), elapsed, self.needs_reset = self.totals(), time.time() - self.t_start, True
        total = float(counted["r"]) if isinstance(counted, dict) and "r" in counted else total
        self.episode_returns.append(total)
        self.episode_lengths.append(length)
        self.episode_times.append(elapsed)
        return {"r": round(total, 6), "l": length, "t": round(elapsed, 6)}

    def totals(self) -> tuple[float, int]:
        """The return and the length of the episode so far."""
        return float(sum(self.rewards)), len(self.rewards) + self._summed_steps

    def go_on_from(self, total: float, length: int) -> None:
        self.needs_reset, self.rewards, self._summed_steps = False, [total], length - 1
