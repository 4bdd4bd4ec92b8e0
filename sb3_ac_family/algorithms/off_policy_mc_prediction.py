"""Off-policy Monte Carlo prediction by importance sampling (Sutton and Barto, §5.5, §5.6, §5.8 and §5.9)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sb3_ac_family.checks import Flag, Frequency
from sb3_ac_family.core.learning import Stats
from sb3_ac_family.core.prediction import TabularPrediction
from sb3_ac_family.core.sb3_bases import OffPolicy
from sb3_ac_family.core.tabular import Chooser
from sb3_ac_family.declarations import setting, shared_among_envs
from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.logs.reading import Log
from sb3_ac_family.logs.weights import misweighted
from sb3_ac_family.maths.importance import (
    discounting_aware_discounts,
    following,
    log_discounting_aware_weights,
    log_ratio_products,
    per_decision_returns,
)
from sb3_ac_family.maths.returns import discounted_sum
from sb3_ac_family.mdp.policies import PolicyLike
from sb3_ac_family.tables.averages import Averages
from sb3_ac_family.tables.estimates import FEWEST_EPISODES

UNLUCKY_STEPS, FEWEST_IF_UNLUCKY = 6, 10
"""If the episodes were unusually short, the weights' variance is underestimated. So it is computed again with so many
more steps from each pair, and a finite error needs this effective sample size even then."""
MILD_TAIL, WIDENING = 2, 40
"""Where the plain episodes are fewer than the effective ones by more than this factor, the spread that has come is
too small, and the error is widened."""
UNWEIGHTED_DOUBT = 8
"""Long episodes have both the largest weights and the largest returns, so WG is more skewed than either. An average
of it over n episodes has its variance raised by this many parts in n. These five numbers were chosen with
`tests.tabular.coverage`."""


class OffPolicyMCPrediction(TabularPrediction, OffPolicy):
    """Follow one policy, and estimate V and Q of another by weighting each return by how much likelier it is there."""

    default_log_interval = 2000

    behavior_policy: PolicyLike = setting(
        default=None, fixed=True, doc="The policy to follow, in the forms of `target_policy`. It must cover the target."
    )
    weighted: Flag | None = setting(
        default=None, fixed=True, doc="Divide by the sum of the weights, not their number. True unless `per_decision`."
    )
    per_decision: Flag = setting(default=False, fixed=True, doc="Weight each reward only by the actions before it.")
    discounting_aware: Flag = setting(
        default=False, fixed=True, doc="Let a ratio count only as far as the discount lets the later rewards count."
    )
    train_freq: Frequency = shared_among_envs(4096, least=8, most=128)

    def chooser(self) -> Chooser:
        def choose(states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
            b = self.policy.rows(self._given_tables["behavior_policy"], states, masks, "behavior_policy")
            return self.draw_off_policy(b, self.policy.probabilities(states, masks))

        return choose

    def update(self, episodes: Episodes) -> None:
        if self.per_decision:
            return self._update_per_decision(episodes)
        log_W, q_log_W, returns_of = self._weighting(episodes)
        G, tail = returns_of(episodes.rewards), self.tail(episodes, returns_of)
        # Weighted: C ← C + W and V ← V + (W/C)(G − V). Ordinary: V ← V + α(WG − V).
        self.V.move_toward(self.state_visits(episodes), G, self.step_size, log_W, tail)
        self.Q.move_toward(self.pair_visits(episodes), G, self.step_size, q_log_W, tail)
        return None

    def _weighting(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """log W for V, the same for Q, whose first action is given and has no ratio, and how rewards make returns."""
        ρ, last = episodes.ratios, episodes.last
        if self.discounting_aware:
            log_W, q_log_W = log_discounting_aware_weights(ρ, last, self.gamma)
            discounts = discounting_aware_discounts(q_log_W, last, self.gamma)
        else:
            log_W = log_ratio_products(ρ, last)  # W = ρ[t] ρ[t+1] ⋯ ρ[T−1]
            q_log_W, discounts = following(log_W, last), self.gamma * ~last
        return log_W, q_log_W, partial(discounted_sum, discounts=discounts)

    def _update_per_decision(self, episodes: Episodes) -> None:
        def for_v(R: np.ndarray) -> np.ndarray:
            return per_decision_returns(R, episodes.ratios, episodes.last, self.gamma)  # G[t] = ρ[t](R[t] + γG[t+1])

        def for_q(R: np.ndarray) -> np.ndarray:
            return R + self.gamma * following(for_v(R), episodes.last)

        R, α = episodes.rewards, self.step_size
        self.V.move_toward(self.state_visits(episodes), for_v(R), α, tail=self.tail(episodes, for_v))
        self.Q.move_toward(self.pair_visits(episodes), for_q(R), α, tail=self.tail(episodes, for_q))

    def _update_diagnostics(self, episodes: Episodes, log_weights: np.ndarray | None = None) -> Stats:
        self.Q.transitions.add(self.pairs(episodes), episodes)
        log_W, q_log_W, returns_of = self._weighting(episodes)
        if not self.weighted:
            G = returns_of(episodes.rewards)
            self._weights("v").move_toward(self.state_visits(episodes), G, self.step_size, log_W)
            self._weights("q").move_toward(self.pair_visits(episodes), G, self.step_size, q_log_W)
        return super()._update_diagnostics(episodes, log_W) | {"usable_fraction": float(np.mean(q_log_W > -np.inf))}

    def _note_log(self, log: Log, entries: np.ndarray, choices: np.ndarray) -> None:
        """An action whose weights are wrong counts as one that the behaviour never takes."""
        super()._note_log(log, entries, choices)
        chances = self._chances_in(log, entries)
        states, actions = misweighted(log, choices, chances).nonzero()
        self.Q.transitions.note_behavior(entries[states] * chances.shape[1] + actions, np.full(len(states), 1e-12))

    def _learn_logged(self, episodes: Episodes) -> None:
        self.Q.transitions.note_behavior(self.pairs(episodes), episodes.notes["b"])
        super()._learn_logged(episodes)

    def _policy_arguments(self) -> dict[str, Any]:
        if self.discounting_aware and self.per_decision:
            raise ValueError(
                "discounting_aware=True and per_decision=True are two ways to weight a return. Choose one."
            )
        self.weighted = not self.per_decision if self.weighted is None else self.weighted
        if self.weighted and self.per_decision:
            raise ValueError(
                "weighted=True and per_decision=True have no meaning together: a per-decision return has no single "
                "weight to divide by. Set one of them to False."
            )
        arguments = super()._policy_arguments()
        tables = arguments["tables"]
        tables["bootstrapped"]["weighted"] = True
        if not self.weighted:  # The effective sample sizes come from a weighted table, so one is kept beside each.
            tables |= {f"{name}_weights": tables[name] | {"weighted": True} for name in "qv"}
        return arguments

    def _build(self) -> None:
        super()._build()
        self.policy.require_coverage(self._given_tables["target_policy"], self._given_policy("behavior_policy"))

    def _weights(self, table: str) -> Averages:
        return self.policy.tables[table if self.weighted else f"{table}_weights"]

    def _widening(self) -> dict[str, np.ndarray]:
        """Skewed weights make an average less near to normal than its effective sample size suggests."""
        allowed = (
            self._given_tables[name] * self.policy.last_masks.numpy() for name in ("target_policy", "behavior_policy")
        )
        π, b = [table / table.sum(axis=1, keepdims=True).clip(1e-300) for table in allowed]
        if (logged := self.Q.transitions.logged_behavior(self.policy.last_masks.numpy())) is not None:
            b = np.minimum(b, logged) if self._n_learn_calls else logged
        γ = self.gamma if self.per_decision or self.discounting_aware else 1
        as_seen, unlucky = (
            [self.Q.transitions.weight_moments(π, b, power, γ, n_unlucky) for power in (2, 3)]
            for n_unlucky in (0, UNLUCKY_STEPS)
        )
        widening = super()._widening()
        for name in widening:
            table = self.policy.tables[name]
            counts = table["count"].clip(1)
            # A step size α remembers about 2/α returns.
            n = table.cumulative_weights() / np.maximum(1, self.step_size(counts) * counts / 2)
            plain, fewest = (_plain_episodes(n, W2[name], W3[name]) for W2, W3 in (as_seen, unlucky))
            size = n / as_seen[0][name] if self.per_decision else self._weights(name).effective_sample_sizes()
            enough = (np.minimum(plain, size) > FEWEST_EPISODES) & (fewest > FEWEST_IF_UNLUCKY)
            excess = 1 / fewest.clip(1) - MILD_TAIL / size.clip(1)
            doubt = 0 if self.weighted else UNWEIGHTED_DOUBT / size.clip(1)
            widening[name] *= np.where(enough, np.sqrt(1 + WIDENING * excess.clip(0) + doubt), np.inf)
        return widening

    @property
    def state_effective_sample_sizes(self) -> np.ndarray:
        """(ΣW)² / ΣW² over episodes: how many episodes of the target policy each of `state_values` is worth."""
        return self._weights("v").effective_sample_sizes().reshape(self.index.shape)

    @property
    def q_effective_sample_sizes(self) -> np.ndarray:
        """The same for `q_values`."""
        return self._by_action(self._weights("q").effective_sample_sizes())

    @property
    def cumulative_weights(self) -> np.ndarray:
        """The book's C(s, a): the sum of the importance weights of each entry of `q_values`."""
        return self._by_action(self._weights("q").cumulative_weights())


def _plain_episodes(n: np.ndarray, W2: np.ndarray, W3: np.ndarray) -> np.ndarray:
    """An average of n weighted returns is about as near to normal as one of n E[W²]³ / E[W³]² plain ones."""
    return n * np.minimum(W2 * (W2 / W3) ** 2, 1 / W2)
