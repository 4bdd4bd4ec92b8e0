"""On-policy Monte Carlo control for ε-soft policies (Sutton and Barto, §5.4)."""

import numpy as np

from sb3_ac_family.checks import Count, PositiveFraction
from sb3_ac_family.core.control import TabularControl
from sb3_ac_family.core.sb3_bases import OnPolicy
from sb3_ac_family.core.tabular import Chooser
from sb3_ac_family.declarations import shared_among_envs, state
from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.policies.tabular import EXPLORE

SMALL_TABLE = 1024


class MCControl(TabularControl, OnPolicy):  # type: ignore[misc]
    """Act ε-greedily in Q, and after each episode move Q(S, A) toward the return that followed."""

    default_log_interval = 200

    n_steps: Count = shared_among_envs(4096, least=8, most=128)
    step_exponent: PositiveFraction = 0.55

    _noise: np.ndarray = state(np.zeros(0), resumed=True)

    def chooser(self) -> Chooser:
        ε = self.exploration_rate
        size, pick = self.index.size, self.policy.pick
        # Q stays as it is during a rollout, so in a small table the best actions are found once.
        best = self.policy.best(np.arange(size), None) if size <= SMALL_TABLE else None
        return lambda states, masks: pick(states, masks, self._next_noise(ε), best if masks is None else None)

    def update(self, episodes: Episodes) -> None:
        G = self.returns(episodes)
        self.Q.move_toward(self.pair_visits(episodes), G, self.step_size)  # Q ← Q + α(G − Q)

    def _next_noise(self, ε: float) -> np.ndarray:
        """Noise that explores with probability ε. Drawing it for many steps at once is much cheaper."""
        if self.trajectory.pos == 0 or not len(self._noise):
            shape = (min(self.n_steps, 1 + 4096 // self.n_envs), self.n_envs)
            scale = np.where(self.rng.random((*shape, 1)) < ε, EXPLORE, 1.0)
            self._noise = scale * self.rng.random((*shape, self.n_actions))
        noise, self._noise = self._noise[0], self._noise[1:]
        return noise

    @property  # type: ignore[misc]
    def exploration_rate(self) -> float:
        """The present ε, which `predict` uses too unless it is `deterministic`."""
        return self.policy.epsilon.item()

    @exploration_rate.setter
    def exploration_rate(self, ε: float) -> None:
        self.policy.epsilon.fill_(ε)
