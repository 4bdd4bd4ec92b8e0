"""What the three control algorithms share: a policy that is greedy in Q, and a schedule of ε."""

from typing import Any

import numpy as np

from sb3_ac_family.checks import Flag, Fraction, PositiveFraction
from sb3_ac_family.core.schedules import Horizon
from sb3_ac_family.core.tabular import TabularAlgorithm
from sb3_ac_family.declarations import auto, setting, state
from sb3_ac_family.experience.episodes import Episodes


class TabularControl(TabularAlgorithm):
    """Policy improvement needs no code of its own: the policy reads Q whenever it acts."""

    step_exponent: PositiveFraction = 0.7
    exploration_initial_eps: Fraction = setting(default=1.0, doc="ε at the start.")
    exploration_final_eps: Fraction = setting(default=0.05, doc="ε once it has fallen.")
    exploration_fraction: Fraction = setting(
        default=auto("0.2 of all calls so far", lambda _: 0.2), doc="The share of the budget over which ε falls."
    )
    skip_untried: Flag = setting(
        default=False, fixed=True, doc="Let the greedy choice pass over actions that have no return yet."
    )

    exploration_rate: float = state(saved=True)
    """The present ε."""

    def returns(self, episodes: Episodes) -> np.ndarray:
        """G, which the present value of the last state completes where an episode was cut short."""
        if not self.bootstrap_truncated or episodes.cut_at is None:
            return episodes.returns(self.gamma)
        states = episodes.cut_at
        chances = self.policy.probabilities(states, self.policy.last_masks.numpy()[states])
        return episodes.returns(self.gamma, (chances * self.Q["value"].reshape(-1, self.n_actions)[states]).sum(axis=1))

    def _update_progress(self) -> None:
        super()._update_progress()
        if getattr(self, "behavior_policy", None) is None:
            self.exploration_rate = self._scheduled_epsilon()
            self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _scheduled_epsilon(self) -> float:
        """ε falls in a straight line over the first `exploration_fraction` of the budget, as in SB3's DQN."""
        # By default a short call that resets the count does not raise ε again, which would spoil Q.
        horizon = Horizon(self._horizon.earlier_steps if "exploration_fraction" in self._automatic else 0)
        spent = 1 - horizon.remaining(self._current_progress_remaining, self._total_timesteps)
        if self._total_timesteps == np.inf:  # Otherwise ε would never fall.
            spent = self.num_timesteps / self._default_budget()
        if spent >= self.exploration_fraction:
            return self.exploration_final_eps
        fall = self.exploration_initial_eps - self.exploration_final_eps
        return self.exploration_initial_eps - fall * spent / self.exploration_fraction

    def _build(self) -> None:
        super()._build()
        self.exploration_rate = self._scheduled_epsilon()

    def _policy_arguments(self) -> dict[str, Any]:
        q_table = {"size": self.index.size * self.n_actions, "weighted": getattr(self, "weighted", False)}
        return {"tables": {"q": q_table}, "skip_untried": self.skip_untried}

    @property
    def q_values(self) -> np.ndarray:
        """Q, of shape `(*state_shape, n_actions)`. It is 0 where `visit_counts` is 0. Writing to it sets the table."""
        return self._by_action(self.Q["value"])

    @property
    def greedy_actions(self) -> np.ndarray:
        """What `predict(deterministic=True)` does at each observation, of shape `state_shape`."""
        greedy = self.policy.greedy(np.arange(self.index.size), self.policy.last_masks.numpy())
        return greedy.argmax(axis=1).reshape(self.index.shape) + self.policy.action_space.start

    @property
    def state_values(self) -> np.ndarray:
        """Q of the greedy action, of shape `state_shape`."""
        choices = self.greedy_actions - self.policy.action_space.start
        return np.take_along_axis(self.q_values, choices[..., None], axis=-1)[..., 0]

    @property
    def state_visit_counts(self) -> np.ndarray:
        """The number of returns behind each state's Q values. It is 0 where `state_values` is no estimate."""
        return self.visit_counts.sum(axis=-1)
