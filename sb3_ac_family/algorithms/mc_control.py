"""On-policy Monte Carlo control for ε-soft policies (Sutton and Barto, §5.4)."""

from collections.abc import Iterator

import numpy as np

from sb3_ac_family.core.control import TabularControl
from sb3_ac_family.core.sb3_bases import OnPolicy
from sb3_ac_family.core.tabular import Chooser
from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.policies.tabular import EXPLORE


class MCControl(TabularControl, OnPolicy):  # type: ignore[misc]
    """Act ε-greedily in Q, and after each episode move Q(S, A) toward the return that followed."""

    default_log_interval = 200

    def chooser(self) -> Chooser:
        noise = self._noise(self.exploration_rate)
        return lambda states, masks: self.policy.pick(states, masks, next(noise))

    def update(self, episodes: Episodes) -> None:
        G = self.returns(episodes)
        self.Q.move_toward(self.pair_visits(episodes), G, self.step_size)  # Q ← Q + α(G − Q)

    def _noise(self, ε: float) -> Iterator[np.ndarray]:
        """For each step, noise that explores with probability ε. Drawing many steps at once is much cheaper."""
        shape = (min(self.n_steps, 1 + 4096 // self.n_envs), self.n_envs)
        while True:
            scale = np.where(self.rng.random((*shape, 1)) < ε, EXPLORE, 1.0)
            yield from scale * self.rng.random((*shape, self.n_actions))

    @property  # type: ignore[misc]
    def exploration_rate(self) -> float:
        """The present ε, which `predict` uses too unless it is `deterministic`."""
        return self.policy.epsilon.item()

    @exploration_rate.setter
    def exploration_rate(self, ε: float) -> None:
        self.policy.epsilon.fill_(ε)
