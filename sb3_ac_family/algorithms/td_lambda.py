"""Actor-critic with eligibility traces, as in section 13.6 of Sutton and Barto."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ac_family.checks import Count, Flag, Fraction, FractionRate, Limit, NonNegative, Rate
from sb3_ac_family.core.diagnosis import describe_critic, describe_policy
from sb3_ac_family.core.policy_gradient import PolicyGradientAlgorithm
from sb3_ac_family.core.schedules import DefaultSchedule
from sb3_ac_family.declarations import PlainData, setting, state, unused
from sb3_ac_family.experience.reward_levels import centre_values, needs_centring, rewards_limited
from sb3_ac_family.maths.arrays import Array, PolicyInputs, like, n_rows, namespace, take, to_numpy, weighted_sum
from sb3_ac_family.maths.robust import reward_bounds, reward_range, with_extremes
from sb3_ac_family.nets.backend import Networks
from sb3_ac_family.nets.network import Network
from sb3_ac_family.policies.recurrent import has_memory
from sb3_ac_family.policies.units import follow_returns
from sb3_ac_family.spaces.observations import Observations


class Transition(NamedTuple):
    """One step of every env."""

    observations: Observations
    actions: Array
    rewards: Array
    next_observations: Observations
    discounts: Array
    """γ, or 0 where the episode terminated."""
    shares: Array | None = None
    """Each env's weight in the average, where some were only reset."""


@dataclass
class Traces(PlainData):
    """A row for each env."""

    critic: Array
    actor: Array
    discounts: Array
    """The book's I."""
    ones: Array
    """The gradient at V itself, kept to save an allocation at each step."""


class TDLambdaActorCritic(PolicyGradientAlgorithm):
    """Ψ = δ, the TD error, applied at every step to traces of the past gradients.

    Each env has its own traces, and their updates are averaged.
    """

    default_timesteps = 200_000
    default_steps_per_env = 2000
    can_distribute = False
    default_log_interval = 10
    stops_at_budget = True
    after_imitation: ClassVar = PolicyGradientAlgorithm.after_imitation | {"learning_rate": 3e-6}

    gae_lambda: Fraction = setting(default=0.8, doc="λ, the decay of both traces. 0 is the one-step actor-critic.")
    learning_rate: Rate = setting(default=DefaultSchedule(2e-4, 1e-5, 1.0), doc="Of the actor.")
    critic_learning_rate: Rate = setting(default=DefaultSchedule(1e-3, 1e-4, 1.0), doc="Of the critic.")
    discount_weights: Flag = setting(default=False, doc="Keep the book's factor I = γᵗ in the actor's trace.")
    max_grad_norm: Limit | None = setting(default=None, doc="Clip each step's two update directions to this length.")
    n_steps: Count = unused(256)  # The steps that a line of the log covers.
    actor_rate_factor: NonNegative = unused(1.0)
    entropy_floor: FractionRate = unused(0.0)
    std_floor: FractionRate = unused(0.0)
    novelty_coef: Rate = unused(0.0)
    max_sequence_length: Count | None = unused(None)
    rollout_buffer_class: Any = unused(None)
    rollout_buffer_kwargs: Any = unused(None)

    _traces: Traces | None = state(None, resumed=True)
    _is_first_rollout: bool = state(False, resumed=True)

    def update(self, step: Transition, moves_actor: bool = True) -> tuple[Array, Array]:  # type: ignore[override]
        """Returns V(s) and δ."""
        networks, distribution = self.policy.networks(checked=False), self.policy.distribution
        π, V = networks.actor.linearize(step.observations), networks.critic.linearize(step.observations)
        δ = step.rewards + step.discounts * networks.critic.evaluate(step.next_observations)[:, 0] - V.outputs[:, 0]

        z = self._present_traces(networks, V.outputs)
        z.critic *= self.gamma * self.gae_lambda
        z.critic += V.row_gradients(z.ones)  # zʷ ← γλ zʷ + ∇V(s)
        z.actor *= self.gamma * self.gae_lambda
        z.actor += π.row_gradients(z.discounts * distribution.score(π.outputs, step.actions))  # zᶿ ← γλ zᶿ + I ∇log π
        if self.discount_weights:
            z.discounts *= self.gamma

        unit = self.value_unit  # Both steps count in standard units of value.
        mean_δ = δ / (len(δ) * unit) if step.shares is None else δ * step.shares / unit
        δz_critic, δz_actor = weighted_sum(mean_δ / unit, z.critic), weighted_sum(mean_δ, z.actor)
        if ent_coef := self.value_of(self.ent_coef):
            shares = 1 / len(δ) if step.shares is None else step.shares[:, None]
            δz_actor += π.gradient(ent_coef / unit * shares * distribution.entropy_gradient(π.outputs))
        self._move(networks, networks.critic, self.critic_learning_rate, δz_critic)  # w ← w + αʷ δ zʷ
        if moves_actor:
            self._move(networks, networks.actor, self.lr_schedule, δz_actor)  # θ ← θ + αᶿ δ zᶿ
        return V.outputs[:, 0], δ

    def _move(self, networks: Networks, network: Network, rate: Any, direction: Array) -> None:
        for group in self.policy.optimizer.param_groups:
            group["lr"] = self.value_of(rate)
        networks.descent(self.policy.optimizer, network).step(-direction, max_norm=self.max_grad_norm)

    def _present_traces(self, networks: Networks, values: Array) -> Traces:
        """They start afresh if the networks have changed in size or in kind, as when a layer is frozen."""
        z, sizes = self._traces, (networks.critic.size, networks.actor.size)
        if z is None or (z.critic.shape[1], z.actor.shape[1]) != sizes or z.actor.device != values.device:
            critic, actor = (like(np.zeros((self.n_envs, size), np.float32), values) for size in sizes)
            z = self._traces = Traces(critic, actor, *(namespace(values).ones_like(values) for _ in range(2)))
        return z

    def _after_step(self, step: Any) -> None:
        rollout, row = self.trajectory, self.trajectory.pos - 1
        rollout.note("R", rollout.rewards[row], row)
        if row == 0:
            self._is_first_rollout = self.policy.needs_first_units
        if not self._is_first_rollout:
            self._update_at(row)

    def _collect_rollout(self, callback: BaseCallback) -> bool:
        assert self.env is not None
        n_steps = math.ceil(self.n_steps / self.n_envs) if self.policy.needs_first_units else self.n_steps
        return self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=n_steps)

    def _update_at(self, row: int, moves_actor: bool = True) -> None:
        rollout = self.trajectory
        real = ~rollout.notes["idle"][row] if "idle" in rollout.notes else None
        if real is not None and not real.any():
            return
        if self.policy.needs_value_unit and rollout.rewards[row].any():
            follow_returns(self.policy, rollout.rewards[row])
        ended, observations = rollout.dones[row].nonzero()[0].tolist(), take(rollout.all_observations, row)
        discounts = np.full(self.n_envs, self.gamma, np.float32)
        if ended:
            discounts[ended] *= rollout.cut_off[row][0][ended] if row in rollout.cut_off else 0
        if "forbidden" in rollout.notes:
            observations = PolicyInputs(observations=observations, forbidden=rollout.notes["forbidden"][row])
        rewards, successors = self._limited(rollout.rewards[row]).astype(np.float32), rollout.successors(row)
        step: tuple = (observations, rollout.choices[row], rewards, successors, discounts)
        step += () if real is None else (np.float32(real / real.sum()),)
        networks = self.policy.networks(checked=self.collector.is_watched)  # A callback may have changed them.

        self._update_current_progress_remaining(self.num_timesteps - self.n_envs, self._total_timesteps)
        values, δ = self.update(Transition(*(step if networks.in_numpy else networks.actor.own(step))), moves_actor)
        self._n_updates += 1
        rollout.note("V", to_numpy(values), row)
        rollout.note("δ", to_numpy(δ), row)
        if ended and (z := self._traces):
            z.critic[ended], z.actor[ended], z.discounts[ended] = 0, 0, 1

    def _limited(self, rewards: np.ndarray) -> np.ndarray:
        """One step's rewards, with a lone huge one clipped. They join the extremes only at the rollout's end."""
        low, high = reward_range(self._extreme_rewards)
        if low <= min(listed := rewards.tolist()) and max(listed) <= high:
            return rewards
        so_far = self.trajectory.rewards[: self.trajectory.pos].ravel()
        return rewards.clip(*reward_bounds(with_extremes(self._extreme_rewards, so_far)))

    def train(self) -> None:
        """The updates were made as the steps came, but a new policy's first rollout gives it its units first."""
        rollout, notes = self.trajectory, self.trajectory.notes
        observations, is_new = rollout.input_rows(None), self._is_first_rollout
        self._refuse_edited_estimates()
        if not n_rows(observations):
            return
        if needs_centring(self):
            centre_values(self)
        with rewards_limited(self):
            if is_new:
                self._adapt_units(observations, rollout.rows(rollout.returns))
        if is_new:
            self._is_first_rollout = False
            for row in range(rollout.pos):  # An actor that moved would no longer be the one that took these steps.
                self._update_at(row, moves_actor=False)
        if not np.array_equal(notes["R"], rollout.rewards):
            raise ValueError(
                "TDLambdaActorCritic learns from each step as it comes, so a later change to rollout_buffer.rewards "
                "cannot count. Change locals['rewards'] in the callback's _on_step."
            )
        self._update_current_progress_remaining(self.num_timesteps - self.n_envs, self._total_timesteps)
        self._start_update(observations, count=0)
        V, δ = rollout.rows((notes["V"], notes["δ"]))
        self._log_stats(describe_policy(self.trajectory) | describe_critic(V, V + δ))
        if not is_new and self._units_are_due(rollout.rewards.size):
            self._adapt_units(observations, V + δ)

    def _build(self) -> None:
        if has_memory(self.policy_class):
            raise ValueError(
                f"TDLambdaActorCritic cannot train {self.policy_class.__name__}: a trace of one step's gradients "
                "does not reach back through memory. NPG, REINFORCE, QActorCritic and A3C can."
            )
        super()._build()

    def _rows_per_update(self) -> int:
        return self.n_envs

    def _steps_between_updates(self) -> int:
        return self.n_envs

    def _can_keep_tensors(self) -> bool:
        return False  # Each step is an update, which must be known to be finite before it is applied.

    def _on_stop(self) -> None:
        if self._is_first_rollout:
            self.trajectory.trim()
            self.trajectory.close()
            self.train()

    def _is_frozen(self) -> bool:
        return super()._is_frozen() or self.value_of(self.critic_learning_rate) == 0

    def _forget_episodes(self) -> None:
        self._traces = None
