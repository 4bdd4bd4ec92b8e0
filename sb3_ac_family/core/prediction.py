"""What the two prediction algorithms share: tables of V and Q for a given policy, with their standard errors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ac_family.checks import Fraction
from sb3_ac_family.core.from_logs import LearnsFromLogs
from sb3_ac_family.core.learning import Stats
from sb3_ac_family.declarations import setting, state
from sb3_ac_family.experience.episodes import Episodes, Visits
from sb3_ac_family.logs.reading import Log
from sb3_ac_family.maths.returns import discounted_sum
from sb3_ac_family.mdp.policies import PolicyLike
from sb3_ac_family.policies.tabular import require_room_for_errors
from sb3_ac_family.tables.averages import Averages
from sb3_ac_family.tables.estimates import FEWEST_EPISODES, Estimate, estimate
from sb3_ac_family.tables.tails import Tail


class TabularPrediction(LearnsFromLogs):
    """V has a table of its own, because its first visits are per state and its importance ratio has one more factor."""

    target_policy: PolicyLike = setting(
        default=None,
        fixed=True,
        doc="The policy to evaluate, which `predict` follows: a table of probabilities, a table of actions, a "
        "function of one observation that returns either, or a trained model as it is now. The default is uniform.",
    )
    gamma: Fraction = 1.0

    _episodes_end: bool = state(False, saved=True)
    """Whether the env has ever been seen to end an episode."""
    _solved: tuple[Any, dict[str, Estimate]] | None = state(None, copied=False)

    @property
    def V(self) -> Averages:
        return self.policy.tables["v"]

    def state_visits(self, episodes: Episodes) -> Visits:
        return episodes.visits(episodes.observations, self.first_visit)

    def tail(self, episodes: Episodes, returns_of: Callable[[np.ndarray], np.ndarray] | None = None) -> Tail | None:
        """How the returns of cut episodes go on: as if the last reward were followed by γ V(last state).

        `returns_of` turns rewards into returns, if that is not by plain discounting.
        """
        if not self.bootstrap_truncated or episodes.cut_at is None:
            return None
        states, weights = np.zeros(len(episodes.cut), np.int64), self.gamma * episodes.cut
        states[episodes.cut] = episodes.cut_at
        discounts = returns_of(weights) if returns_of else discounted_sum(weights, self.gamma * ~episodes.last)
        return Tail(discounts, states[episodes.ends][episodes.number])

    def _update_diagnostics(self, episodes: Episodes, log_weights: np.ndarray | None = None) -> Stats:
        """Average the weight of the tails into `bootstrapped_shares`, and count the episodes."""
        tail, shares = self.tail(episodes), self.policy.tables["bootstrapped"]
        discounts = np.zeros(len(episodes.cut)) if tail is None else tail.discounts
        shares.move_toward(self.state_visits(episodes), discounts, self.step_size, log_weights)
        self.V.note(n_learned=self.V.censoring.n_learned + len(episodes.ends), n_late=self._n_under_way(), rate=0)
        return {}

    def _policy_arguments(self) -> dict[str, Any]:
        if (saved := self._given_tables.get("target_policy")) is None:
            require_room_for_errors(self.index.size, self.n_actions)
        target = self._given_policy("target_policy")
        if saved is not None and self._n_updates and not np.allclose(saved, target):
            raise ValueError("target_policy differs from the one whose values were saved. Build a new model for it.")
        weighted = getattr(self, "weighted", False)
        tables = {
            "q": {"size": target.size, "weighted": weighted, "with_errors": True},
            "v": {"size": self.index.size, "weighted": weighted, "with_errors": True},
            "bootstrapped": {"size": self.index.size, "weighted": weighted},
        }
        return {"tables": tables, "given": target}

    def _target_chances(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        return self.policy.probabilities(states, masks)

    def _chances_in(self, log: Log, entries: np.ndarray) -> np.ndarray:
        """π(· | s) for each state of a log, or 0 where its mask allows none of the target's actions."""
        allowed = self._given_tables["target_policy"][entries] * (1 if log.masks is None else log.masks)
        return allowed / allowed.sum(axis=1, keepdims=True).clip(1e-300)

    def _check_log(self, log: Log, entries: np.ndarray, choices: np.ndarray) -> None:
        is_stuck = self._chances_in(log, entries).sum(axis=1) == 0
        log.refuse("observation", is_stuck[log.states], "for which target_policy has no allowed action")

    def _note_log(self, log: Log, entries: np.ndarray, choices: np.ndarray) -> None:
        self.V.note(n_lost=self.V.censoring.n_lost + log.is_open.sum())

    def _updates_commute(self) -> bool:
        return not callable(self.learning_rate)

    # The episodes under way when `learn` ends are the longer ones, so leaving them out would bias every value.

    def _n_under_way(self) -> int:
        """The envs in mid-episode. It is 0 if no episode has ever ended, since waiting might then never finish."""
        self._episodes_end |= self._episode_num > 0
        return int(np.count_nonzero(self._clock.ages())) * self._episodes_end

    def _on_budget_spent(self, callback: BaseCallback) -> None:
        """Step on until each env has ended its episode, and learn from just those."""
        n_late, began, steps = self._n_under_way(), self._clock.now, self.trajectory
        waiting = np.ones(self.n_envs, bool)

        def all_have_ended(taken: int) -> bool:
            if taken:
                ends, idle = steps.dones[steps.pos - 1], steps.notes.get("idle")
                waiting[ends if idle is None else ends & ~idle[steps.pos - 1]] = False
            return not waiting.any()

        if not n_late:
            return
        if not self.collector.collect(self, self.env, callback, all_have_ended):
            self._cut_every_episode()
        # Episodes that began during the wait are dropped. To keep them would bias the sample by episode length.
        self._clock.restart(np.flatnonzero(self._clock.ages() < self._clock.now - began))
        episodes = self._ended_episodes()
        self._learn_last(episodes and episodes.select(episodes.opens_env), n_late)
        if self.n_envs > 1:
            self._last_obs = None

    def _on_stop(self) -> None:
        n_late = self._n_under_way()
        self._cut_every_episode()
        self._learn_last(self._ended_episodes(), n_late)

    def _learn_last(self, episodes: Episodes | None, n_late: int) -> None:
        """Make a call's last update, and note the step size that the episodes under way have got."""
        self._update_tables(episodes)
        if not self._n_under_way():
            rate, exponent = (1, self.step_exponent) if self.lr_schedule is None else (self._fixed_step(), 0)
            self.V.note(n_late=n_late, rate=rate, exponent=exponent)

    def _on_env_reset(self) -> None:
        if n_lost := self._n_under_way():
            self.V.note(n_lost=self.V.censoring.n_lost + n_lost)
        super()._on_env_reset()

    def _cut_every_episode(self) -> None:
        """No more steps may be taken, so the values of the present states complete the returns, as at a time limit."""
        steps, envs = self.trajectory, np.flatnonzero(self._clock.ages())
        if self.bootstrap_truncated:
            steps.dones[steps.pos - 1, envs] = True
            steps.cut(self._clock.ages() > 0, steps.all_observations[steps.pos].copy(), steps.pos - 1)
            self._clock.restart(envs)

    # Results

    def _widening(self) -> dict[str, np.ndarray]:
        """For "v" and "q", a factor for each error. It is infinite where too few episodes show their spread."""
        sizes = {name: self.policy.tables[name].effective_sample_sizes() for name in "vq"}
        return {name: np.where(size > FEWEST_EPISODES, 1, np.inf) for name, size in sizes.items()}

    def _estimate(self, table: str) -> Estimate:
        version = (self.V, self.V.n_changes, self.Q.n_changes)
        if self._solved is None or self._solved[0] != version:
            self._solved = version, estimate(self.V, self.Q, self._widening())
        return self._solved[1][table]

    @property
    def state_values(self) -> np.ndarray:
        """V, of shape `state_shape`. It is 0 where `state_visit_counts` is 0, and read-only once a return was cut."""
        return self._estimate("v").values.reshape(self.index.shape)

    @property
    def q_values(self) -> np.ndarray:
        """Q, of shape `(*state_shape, n_actions)`. It is 0 where `visit_counts` is 0, and read-only as V is."""
        return self._by_action(self._estimate("q").values)

    @property
    def state_visit_counts(self) -> np.ndarray:
        """The number of returns averaged into each entry of `state_values`."""
        return self.V["count"].reshape(self.index.shape)

    @property
    def state_standard_errors(self) -> np.ndarray:
        """The standard error of each of `state_values`, over episodes. It is infinite where they cannot tell."""
        return self._estimate("v").standard_errors.reshape(self.index.shape)

    @property
    def q_standard_errors(self) -> np.ndarray:
        """The same for `q_values`."""
        return self._by_action(self._estimate("q").standard_errors)

    @property
    def bootstrapped_shares(self) -> np.ndarray:
        """For each state, from 0 to 1, how much of its value rests on the values at the ends of cut episodes."""
        return self.policy.tables["bootstrapped"]["value"].reshape(self.index.shape)
