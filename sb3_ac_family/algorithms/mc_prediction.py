"""Monte Carlo prediction (Sutton and Barto, §5.1 and §5.2)."""

import numpy as np

from sb3_ac_family.checks import Count
from sb3_ac_family.core.prediction import TabularPrediction
from sb3_ac_family.core.sb3_bases import OnPolicy
from sb3_ac_family.core.tabular import Chooser
from sb3_ac_family.declarations import shared_among_envs
from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.logs.reading import Log
from sb3_ac_family.logs.weights import misweighted
from sb3_ac_family.policies.tabular import draw

ROUNDING = 0.0051
"""A logged probability may have only two decimals."""


class MCPrediction(TabularPrediction, OnPolicy):  # type: ignore[misc]
    """Follow a given policy, and average the returns that follow each state into V, and each action into Q."""

    default_log_interval = 200
    is_off_policy = False

    n_steps: Count = shared_among_envs(4096, least=8, most=128)

    def chooser(self) -> Chooser:
        return lambda states, masks: draw(self.policy.probabilities(states, masks), self.rng)

    def update(self, episodes: Episodes) -> None:
        G, tail = episodes.returns(self.gamma), self.tail(episodes)
        self.V.move_toward(self.state_visits(episodes), G, self.step_size, tail=tail)  # V ← V + α(G − V)
        self.Q.move_toward(self.pair_visits(episodes), G, self.step_size, tail=tail)  # Q ← Q + α(G − Q)

    def _check_log(self, log: Log, entries: np.ndarray, choices: np.ndarray) -> None:
        super()._check_log(log, entries, choices)
        chances = self._chances_in(log, entries)
        π = chances[log.states, choices]
        advice = "MCPrediction needs a log of target_policy itself. For another policy's, use OffPolicyMCPrediction"
        log.refuse("action", π == 0, f"which target_policy never takes there. {advice}")
        if log.probabilities is not None:
            log.refuse("probability", np.abs(log.probabilities - π) > ROUNDING, f"not target_policy's. {advice}")
        else:
            is_odd = misweighted(log, choices, chances).sum(axis=1) > 0
            log.refuse_states(is_odd, f"at which the actions do not come as often as target_policy's. {advice}")
