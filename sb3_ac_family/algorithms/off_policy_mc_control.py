"""Off-policy Monte Carlo control (Sutton and Barto, §5.7)."""

import numpy as np

from sb3_ac_family.checks import Count, Flag, Frequency
from sb3_ac_family.core.control import TabularControl
from sb3_ac_family.core.from_logs import LearnsFromLogs
from sb3_ac_family.core.learning import Stats
from sb3_ac_family.core.sb3_bases import OffPolicy
from sb3_ac_family.core.tabular import Chooser
from sb3_ac_family.declarations import setting, shared_among_envs
from sb3_ac_family.experience.episodes import Episodes, Visits
from sb3_ac_family.maths.importance import following, log_ratio_products
from sb3_ac_family.mdp.policies import PolicyLike
from sb3_ac_family.policies.tabular import softened


class OffPolicyMCControl(TabularControl, LearnsFromLogs, OffPolicy):
    """Act by a soft behaviour policy, and learn Q of the greedy policy by importance sampling. `predict` is greedy."""

    default_log_interval = 2000

    behavior_policy: PolicyLike = setting(
        default=None,
        fixed=True,
        doc="A table, function or model that gives every action some probability, in place of ε-greedy.",
    )
    weighted: Flag = setting(default=True, fixed=True, doc="Divide by the sum of the weights, not by their number.")
    reread_greedy: Flag = setting(
        default=False, doc="As in the book, judge each action by Q as just updated, not as it was when it was taken."
    )
    max_episode_steps: Count | None = setting(  # type: ignore[assignment]
        default=None, doc="Cut the return of a longer episode here. None means 50 if cut returns are completed."
    )
    skip_untried: Flag = True
    train_freq: Frequency = shared_among_envs(2048, least=8, most=64)

    def chooser(self) -> Chooser:
        def choose(states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
            π = self.policy.greedy(states, masks)
            if self.behavior_policy is None:
                return self.draw_off_policy(softened(π, masks, self.exploration_rate), π)
            b = self.policy.rows(self._given_tables["behavior_policy"], states, masks, "behavior_policy")
            return self.draw_off_policy(b, π)

        return choose

    def update(self, episodes: Episodes) -> Stats:
        G = self.returns(episodes)
        if self.reread_greedy:
            self._update_step_by_step(episodes, G)
            return {}
        # W = ρ[t+1] ⋯ ρ[T−1], which is 0 unless every later action was greedy.
        log_W = following(log_ratio_products(episodes.ratios, episodes.last), episodes.last)
        self.Q.move_toward(self.pair_visits(episodes), G, self.step_size, log_W)  # C ← C + W; Q ← Q + (W/C)(G − Q)
        return {"usable_fraction": float(np.mean(log_W > -np.inf))}

    def _update_step_by_step(self, episodes: Episodes, G: np.ndarray) -> None:
        """The book's backward loop, where each update may change the greedy action that decides whether to go on."""
        S, A, b, pairs = episodes.observations, episodes.choices, episodes.notes["b"], self.pairs(episodes)
        counted, masks = set(self.pair_visits(episodes).steps.tolist()), self.policy.last_masks.numpy()
        log_W = np.zeros(len(G))
        for start, end in zip(episodes.starts, episodes.ends, strict=True):
            for t in range(end, start - 1, -1):
                now = np.array([t])
                if t in counted:
                    self.Q.move_toward(Visits(now, pairs[now], episodes.number[now]), G, self.step_size, log_W)
                is_greedy = self.policy.greedy(S[now], masks[S[now]]).argmax() == A[t]
                if t == start or (self.weighted and not is_greedy):
                    break
                log_W[t - 1] = log_W[t] - np.log(b[t]) if is_greedy else -np.inf  # W ← W / b(A|S), or 0

    def _target_chances(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        return self.policy.greedy(states, masks)

    def _longest_return(self) -> int:
        """Only an episode's greedy tail is learned from, so the early steps of a long one would never count."""
        return self.max_episode_steps or (50 if self.bootstrap_truncated else 10_000)

    def _build(self) -> None:
        super()._build()
        if self.behavior_policy is not None or self._given_tables:
            # The greedy policy may come to take any action.
            self.policy.require_coverage(np.ones((1, self.n_actions)), self._given_policy("behavior_policy"))

    @property
    def cumulative_weights(self) -> np.ndarray:
        """The book's C(s, a): what each entry of `q_values` is divided by."""
        return self._by_action(self.Q.cumulative_weights())
