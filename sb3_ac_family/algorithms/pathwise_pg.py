"""The pathwise derivative policy gradient (Silver et al., 2014; Heess et al., 2015)."""

import math
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

from sb3_ac_family.checks import Count, Flag, NonNegative, PositiveFraction, Rate
from sb3_ac_family.core.algorithm import FALLING_RATE, Stats
from sb3_ac_family.core.construction import copy_dicts
from sb3_ac_family.core.replay import ReplayAlgorithm
from sb3_ac_family.declarations import setting, state
from sb3_ac_family.experience import replay
from sb3_ac_family.experience.replay import Transitions
from sb3_ac_family.maths.arrays import Array, like, namespace, precise, root_mean_square, to_numpy
from sb3_ac_family.maths.pathwise import Actions
from sb3_ac_family.maths.robust import (
    Extremes,
    has_free_level,
    is_off_centre,
    mean_and_spread,
    recurred,
    reward_bounds,
    with_extremes,
)
from sb3_ac_family.nets.backend import Networks
from sb3_ac_family.policies.pathwise import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_ac_family.policies.recurrent import WITH_MEMORY
from sb3_ac_family.spaces.observations import Observations

UNITS_INTERVAL = 100
"""The standard units follow the data only at a target update, and at most once in each span of so many steps."""
UNITS_ROWS, MOST_ROWS = 1024, 16_384
"""The statistics of the observations take in new transitions once there are so many, and at most so many."""


class PathwisePG(ReplayAlgorithm):
    """DQN for continuous actions: an actor takes the place of the argmax, and climbs the critic's gradient ∂Q/∂a.

    Beside SB3's `policy_kwargs`, its policies take `n_critics`, `layer_norm`, `standardize` and `log_std_init`.
    """

    bytes_per_weight: ClassVar = 14  # Half of the weights are targets, which no optimiser steps.
    policy_aliases: ClassVar = {"MlpPolicy": MlpPolicy, "CnnPolicy": CnnPolicy, "MultiInputPolicy": MultiInputPolicy}
    default_timesteps = 50_000
    default_steps_per_env = 1000

    learning_rate: Rate = setting(default=FALLING_RATE, doc="Of the actor and the critics.")  # type: ignore[assignment]
    target_update_interval: Count | None = setting(
        default=None, doc="Gradient steps between updates of the targets. None means 100, or 1 if `tau` is below 1."
    )
    tau: PositiveFraction = setting(default=1.0, doc="The share of the way that the targets move. 1 copies.")
    stochastic_actor: Flag = setting(
        default=False, fixed=True, doc="Train a Gaussian actor through its reparametrised sample, which is SVG(0)."
    )
    noise_std: Rate = setting(
        default=0.1, doc="Exploration noise without `action_noise`, as a share of half of each action's range."
    )
    saturation_penalty: NonNegative = setting(
        default=0.1, doc="How hard an action at a bound is pulled back, relative to the size of ∂Q/∂a."
    )

    policy_defaults: dict[str, Any] = state(saved=True)
    """The policy's arguments where `policy_kwargs` is silent. Saved, so a model keeps its shape in later releases."""

    _extreme_rewards: Extremes = state((), saved=True)
    _observed_steps: int = state(0, saved=True)

    # SB3's short names for the policy's parts.
    actor: ClassVar[Any] = property(attrgetter("policy.actor"))  # type: ignore[misc]
    critic: ClassVar[Any] = property(attrgetter("policy.critic"))
    actor_target: ClassVar[Any] = property(attrgetter("policy.actor_target"))
    critic_target: ClassVar[Any] = property(attrgetter("policy.critic_target"))

    def explore(self, observations: Observations) -> np.ndarray:
        actions = to_numpy(self._actions(self.policy.networks(checked=False).actor.evaluate(observations)).values)
        if self.action_noise is not None:
            return actions
        return actions + self.rng.normal(0, self.value_of(self.noise_std), actions.shape)

    def update(self, networks: Networks, batch: Transitions) -> Stats:
        """One step of the critics, and one of the actor. Both losses are in the critic's unit."""
        S, n, unit = batch.observations, len(batch.actions), float(self.critic.unit)

        # Each critic steps down the mean of (Q(s, a) − y)².
        y, Q = self._targets(networks, batch), networks.learning_critic.linearize((S, batch.actions))
        δ = Q.outputs - y
        networks.descent(self.critic.optimizer, networks.learning_critic).step(Q.gradient(δ * (2 / n / unit**2)))

        # The actor steps up the mean of min Q(s, π(s)), with the critics held fixed.
        π = networks.learning_actor.linearize(S)
        a = self._actions(π.outputs)
        Q = networks.critic.linearize((S, a.values))
        lowest = Q.outputs.argmin(1)[:, None] == like(np.arange(Q.outputs.shape[1]), y)
        dQ_da = Q.action_gradient(lowest)
        steepness = root_mean_square(dQ_da)
        ascent = a.pull_back(dQ_da, self.saturation_penalty * steepness)
        networks.descent(self.actor.optimizer, networks.learning_actor).step(π.gradient(ascent * (-1 / n / unit)))

        q_mean = float(Q.outputs[lowest].sum()) / n
        return {
            "critic_loss": root_mean_square(δ) ** 2, "q_mean": q_mean, "actor_loss": -q_mean, "dq_da": steepness,
            "saturated_share": a.saturated_share(),
        }  # fmt: skip

    def _targets(self, networks: Networks, batch: Transitions) -> Array:
        """y = r + γ·min Q̂(s′, π̂(s′))."""
        next_actions = self._actions(networks.actor_target(batch.next_observations))
        next_Q = networks.critic_target((batch.next_observations, next_actions.values))
        return batch.rewards + batch.discounts * namespace(next_Q).amin(next_Q, 1)[:, None]

    def _actions(self, outputs: Array) -> Actions:
        if not self.stochastic_actor:
            return Actions(outputs, None)
        return Actions(
            outputs, like(self.rng.standard_normal((len(outputs), outputs.shape[1] // 2), np.float32), outputs)
        )

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        networks, stats = self.policy.networks(), {}
        interval = self._target_interval()
        self._update_learning_rate([self.actor.optimizer, self.critic.optimizer])
        if self._n_updates == 0:
            self._adapt_units(networks)
        for batch in self.batches(gradient_steps, batch_size or self.batch_size):
            stats = self.update(networks, batch)
            self._n_updates += 1
            if self._n_updates % interval == 0:
                networks.follow(self.policy.target_pairs, self.tau)  # Q̂ ← Q and π̂ ← π
                if self._n_updates % UNITS_INTERVAL < interval:
                    self._adapt_units(networks)
        if self.stochastic_actor:
            stats["std"] = float(self.actor.log_std.detach().exp().mean())
        self._log_stats(stats)

    def _target_interval(self) -> int:
        return self.target_update_interval or (100 if self.tau == 1 else 1)

    def _adapt_units(self, networks: Networks) -> None:
        if self.policy.standardize and (self._n_updates == 0 or self.value_of(self.lr_schedule) > 0):
            self._follow_observations(networks)
            self._follow_values(networks)

    def _follow_observations(self, networks: Networks) -> None:
        """From the newest transitions, since a sample of the buffer would hide that the task has changed."""
        buffer, normalizer, steps = (
            self.replay_buffer,
            self._normalizer(),
            self._horizon.earlier_steps + self.num_timesteps,
        )
        count = MOST_ROWS if self._n_updates == 0 else min(steps - self._observed_steps, MOST_ROWS)
        if count >= min(max(self._observed_steps, 1), UNITS_ROWS):
            self._observed_steps, observations = steps, replay.newest(buffer, buffer.observations, count)
            observations = normalizer.normalize_obs(observations) if normalizer else observations
            self.policy.follow_observations(networks.actor.own(observations))

    def _follow_values(self, networks: Networks) -> None:
        """If the first rewards lie far from 0, Q is also centred, a little on the high side."""
        stored = self.replay_buffer.rewards[: self.replay_buffer.size()]
        self._extreme_rewards = with_extremes(recurred(self._extreme_rewards), stored.ravel())
        batch, shift = self.sample(4 * self.batch_size), 0.0
        y, Q = self._targets(networks, batch), networks.critic((batch.observations, batch.actions))
        rewards, discounts = batch.rewards.ravel(), precise(batch.discounts)
        if not self.critic.n_batches and has_free_level(discounts == 0, self.gamma) and is_off_centre(rewards):
            shift = (float((y - Q).mean()) + mean_and_spread(rewards)[1]) / (1 - float(discounts.mean()))
        y, Q = precise(y) + shift * discounts, precise(Q) + shift
        size = math.hypot(root_mean_square(y - y.mean()), root_mean_square(y - Q), 1e-5 * shift)
        for critic in (self.critic, self.critic_target):
            critic.follow_size(size, shift)

    def sample(self, batch_size: int) -> Transitions:
        """A lone huge reward is clipped, since it would swamp the critic each time that it is drawn."""
        batch, (low, high) = super().sample(batch_size), reward_bounds(self._extreme_rewards)
        if getattr(self._vec_normalize_env, "norm_reward", False):  # That clips them itself.
            return batch
        return batch._replace(rewards=batch.rewards.clip(min(low, self.n_steps * low), max(high, self.n_steps * high)))

    def _get_policy_from_name(self, policy_name: str) -> Any:
        if policy_name in WITH_MEMORY:
            raise ValueError(
                f"PathwisePG cannot train {policy_name}: it replays single transitions, without the history that "
                "memory needs. NPG, REINFORCE, QActorCritic and A3C can."
            )
        return super()._get_policy_from_name(policy_name)

    def _choose_defaults(self) -> None:
        self.policy_defaults = {"net_arch": [64, 64], "n_critics": 2, "layer_norm": True, "standardize": True}
        if "optimizer_class" not in (self.policy_kwargs or {}):
            self.policy_defaults["optimizer_kwargs"] = {"fused": True}

    def _build(self) -> None:
        if not (isinstance(self.policy_class, type) and issubclass(self.policy_class, MlpPolicy)):
            raise ValueError(f"policy must be a name or a subclass of PathwisePG's MlpPolicy, got {self.policy_class}")
        self.target_update_interval = self._target_interval()
        arguments = copy_dicts(self.policy_defaults | (self.policy_kwargs or {}))
        self.policy = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, stochastic=self.stochastic_actor, **arguments
        ).to(self.device)
        super()._build()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []
