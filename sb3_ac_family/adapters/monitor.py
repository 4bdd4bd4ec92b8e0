"""SB3's `Monitor`, in memory that does not grow with the length of a run or of an episode."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_ac_family.adapters.step import require_one_reward

KEPT_EPISODES = 100_000
KEPT_REWARDS = 10_000


class BoundedMonitor(Monitor):
    """Remembers at least the last `KEPT_EPISODES` episodes, and sums a long episode's rewards as it goes."""

    _summed_steps = 0

    def __init__(self, env: gym.Env) -> None:
        super().__init__(OwnTotals(env))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._summed_steps = 0
        if len(self.episode_returns) >= 2 * KEPT_EPISODES:
            for history in (self.episode_returns, self.episode_lengths, self.episode_times):
                del history[:-KEPT_EPISODES]
        return super().reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if len(self.rewards) >= KEPT_REWARDS:
            self.go_on_from(*self.totals())
        result = Monitor.step(self, action)
        if self.needs_reset:
            self.episode_lengths[-1] += self._summed_steps
            result[4]["episode"]["l"] += self._summed_steps
            if (score := self.env.score) is not None:  # type: ignore[attr-defined]
                result[4]["episode"]["r"] = self.episode_returns[-1] = score
        return result

    def totals(self) -> tuple[float, int]:
        """The return and the length of the episode so far."""
        return float(sum(self.rewards)), len(self.rewards) + self._summed_steps

    def go_on_from(self, total: float, length: int) -> None:
        self.needs_reset, self.rewards, self._summed_steps = False, [total], length - 1


class OwnTotals(gym.Wrapper):
    """Refuses a reward that is no number, and notes the score that `RecordEpisodeStatistics` has counted beneath it."""

    score: float | None = None

    def reset(self, **options: Any) -> tuple:
        return self.env.reset(**options)  # Gymnasium's wrapper would add `options`, which SB3 lets an env leave out.

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if type(reward) is not float:
            reward = require_one_reward(np.asarray(reward), 1).item()
        if terminated or truncated:
            own = info.get("episode")
            self.score = float(own["r"]) if isinstance(own, dict) and "r" in own else None
        return observation, reward, terminated, truncated, info
