"""REINFORCE (Williams, 1992), as in sections 13.3 and 13.4 of Sutton and Barto."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_ac_family.checks import Count, Flag, Fraction, FractionRate, NonNegative, Rate
from sb3_ac_family.core.diagnosis import describe_critic, describe_policy
from sb3_ac_family.core.exploration import FADING_NOVELTY, FALLING_FLOOR, note_signals, novelty_weight, with_novelty
from sb3_ac_family.core.learning import FALLING_RATE, Stats
from sb3_ac_family.core.policy_gradient import PolicyGradientAlgorithm
from sb3_ac_family.declarations import setting, shared_among_envs, state, unused
from sb3_ac_family.experience.episodes import EpisodeAssembler, Episodes, expecting_episodes
from sb3_ac_family.experience.reward_levels import centre_values, needs_centring, rewards_limited
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, like, observations_of, take
from sb3_ac_family.maths.returns import standardize

BASELINE_BATCH_SIZE, BASELINE_BATCHES = 128, 64
"""A pass of the baseline has batches of this size, or larger ones if there would be more than so many."""
MEAN_RETURN_RATE = 0.2
HORIZONS, SHORTEST_CUT, LONGEST_CUT = 20, 2000, 100_000
"""An episode is cut after so many times 1 / (1 − γ) steps, within these bounds. A task may have no end."""


class REINFORCE(PolicyGradientAlgorithm):
    """Ψ = G − b: a sampled return less a baseline, from whole episodes."""

    default_timesteps = 300_000
    default_steps_per_env = 6400
    default_log_interval = 10
    stops_at_budget = True

    return_to_go: Flag = setting(default=True, doc="G is the return from the step onward, not the episode's total.")
    baseline: Flag = setting(default=True, doc="Subtract a baseline.")
    learned_baseline: Flag = setting(default=True, doc="The baseline is a learned V(s), not the running mean of G.")
    discount_weights: Flag = setting(default=False, doc="Keep the book's factor γᵗ on step t of an episode.")
    bootstrap_truncated: Flag | None = setting(
        default=None, doc="At a time limit, add V(last state). By default it is added where V is learned."
    )
    normalize_advantage: Flag = setting(default=False, doc="Standardise the weights of each update.")
    n_steps: Count = setting(
        default=shared_among_envs(128, least=64),
        doc="Steps from each env between updates, which use the episodes that ended.",
    )
    max_sequence_length: Count | None = None
    n_critic_updates: Count = setting(default=2, doc="Passes of the learned baseline over each update's episodes.")
    learning_rate: Rate = FALLING_RATE
    actor_rate_factor: NonNegative = 0.5
    entropy_floor: FractionRate = FALLING_FLOOR
    novelty_coef: Rate = FADING_NOVELTY
    gae_lambda: Fraction = unused(1.0)
    rollout_buffer_class: Any = unused(None)
    rollout_buffer_kwargs: Any = unused(None)

    mean_return: float | None = state(None, saved=True)
    _assembler: EpisodeAssembler = state(resumed=True)

    def update(self, episodes: Episodes) -> Stats:
        S, A, V = episodes.inputs(self.max_sequence_length), episodes.choices, self.trajectory.evaluate
        G = self._returns(episodes)
        if not self.return_to_go:
            G = G[episodes.starts][episodes.number]

        # The baseline is as it stood before these episodes, so that it adds no bias. Then it learns from them.
        b: Any = 0.0
        n_rows = ranks.total(len(G))
        if self.baseline and self.learned_baseline:
            b = V(S)
            self.fit_values(S, G, self.n_critic_updates, max(BASELINE_BATCH_SIZE, n_rows // BASELINE_BATCHES))
        elif self.baseline:
            b = ranks.mean(G) if self.mean_return is None else self.mean_return
            self.mean_return = b + MEAN_RETURN_RATE * (ranks.mean(G) - b)

        Ψ = with_novelty(self, (G - b)[:, None], take(observations_of(S), (slice(None), None)))[:, 0]
        Ψ = standardize(Ψ) if self.normalize_advantage else Ψ
        if self.discount_weights:
            Ψ *= like(self.gamma**episodes.times, Ψ)
        # A sum over steps, divided by a constant: a mean over them would favour short episodes.
        self.ascend(S, A, Ψ * (n_rows / self._rows_per_update()), of_rewards=not self.normalize_advantage)
        return describe_critic(b, G) if self.baseline and self.learned_baseline else {}

    def train(self) -> None:
        self._refuse_edited_estimates()
        longest = max(HORIZONS / max(1 - self.gamma, HORIZONS / LONGEST_CUT), SHORTEST_CUT)
        if self._bootstraps and needs_centring(self):
            centre_values(self)
        note_signals(self)
        with rewards_limited(self):
            episodes = self._assembler.add(self.trajectory, longest=longest)
        if ranks.total(episodes is not None):
            with ranks.pooling(ranks.size() > 1, counts=episodes is not None):
                # A rank on which none has ended goes through the update with its steps so far, which do not count.
                self._learn_from(episodes or EpisodeAssembler(self.n_envs).add(self.trajectory, longest=0))

    def _learn_from(self, episodes: Any) -> None:
        with self._updating(episodes.inputs(self.max_sequence_length), self._returns(episodes)):
            stats = describe_policy(self.trajectory) | {"novelty_weight": novelty_weight(self)}
            self._log_stats(stats | self.update(episodes))

    def _returns(self, episodes: Episodes) -> Array:
        bootstraps = self._bootstraps and episodes.cut.any()
        return episodes.returns(self.gamma, self.trajectory.evaluate(episodes.cut_at) if bootstraps else 0.0)

    @property
    def _bootstraps(self) -> bool:
        return self._learns_values and self.bootstrap_truncated is not False

    @property
    def _learns_values(self) -> bool:
        return self.baseline and self.learned_baseline and self.return_to_go

    def _check_combination(self) -> None:
        if self.bootstrap_truncated and not self._learns_values:
            raise ValueError("bootstrap_truncated=True needs a V: set baseline, learned_baseline and return_to_go")
        if self.discount_weights and not self.return_to_go:
            raise ValueError("discount_weights=True needs return_to_go=True: the total return already holds γᵗ")

    def _forget_episodes(self) -> None:
        self._assembler = EpisodeAssembler(self.n_envs)

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        with super()._learning(callback), expecting_episodes(self):
            yield
