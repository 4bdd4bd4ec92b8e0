"""The pathwise derivative policy gradient (Silver et al., 2014; Heess et al., 2015)."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any, ClassVar

import numpy as np
from gymnasium.spaces import flatdim
from torch import nn

from sb3_ac_family.checks import Count, Flag, Fraction, NonNegative, PositiveFraction, Rate, number
from sb3_ac_family.core.construction import copy_dicts
from sb3_ac_family.core.learning import FALLING_RATE, Stats
from sb3_ac_family.core.replay import ReplayAlgorithm
from sb3_ac_family.declarations import auto, setting, state
from sb3_ac_family.experience import replay
from sb3_ac_family.experience.replay import Transitions
from sb3_ac_family.imitation.replay import add_episodes
from sb3_ac_family.imitation.steps import Steps
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, dot, like, precise, root_mean_square, to_numpy
from sb3_ac_family.maths.pathwise import Actions, critic_weights, gaussian_entropy
from sb3_ac_family.maths.robust import (
    MOST_OPTIMISM,
    Extremes,
    has_free_level,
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
TEMPERATURE_RATE, LOG_TEMPERATURES = 0.01, (-9.0, 2.0)
"""The step of the temperature's logarithm for each nat that an action's entropy is off, and its range."""
CRITIC_UPDATES = 2000
"""Those that the critics have to themselves after `imitate`."""
Entropy = Annotated[float, number("a finite number", math.isfinite)]


def _tau(model: Any) -> float:
    is_left_open = "target_update_interval" in model._automatic
    return 0.02 if is_left_open or model.target_update_interval in (None, 1) else 1.0


def _target_interval(model: Any) -> int:
    return 100 if "tau" not in model._automatic and model.tau == 1 else 1


def _target_entropy(model: Any) -> float:
    return flatdim(model.action_space) * gaussian_entropy(0.15)


class PathwisePG(ReplayAlgorithm):
    """DQN for continuous actions: an actor takes the place of the argmax, and climbs the critic's gradient ∂Q/∂a.

    Beside SB3's `policy_kwargs`, its policies take those of `sb3_ac_family.policies.pathwise.MlpPolicy`.
    """

    bytes_per_weight: ClassVar = 14  # Half of the weights are targets, which no optimiser steps.
    policy_aliases: ClassVar = {"MlpPolicy": MlpPolicy, "CnnPolicy": CnnPolicy, "MultiInputPolicy": MultiInputPolicy}
    earlier_defaults: ClassVar = {
        "target_entropy": None, "pessimism": 1.0, "policy_delay": 1, "recent_fraction": 1.0, "noise_persistence": 0.0,
    }  # fmt: skip
    after_imitation: ClassVar = {
        "learning_starts": 256, "learning_rate": 3e-4, "actor_tau": 1e-3, "proximal_coef": 10.0, "target_entropy": None,
        "noise_persistence": 0.0,
    }  # fmt: skip
    default_timesteps = 50_000
    default_steps_per_env = 1000

    learning_rate: Rate = setting(default=FALLING_RATE, doc="Of the actor and the critics.")  # type: ignore[assignment]
    policy_delay: Count = setting(default=2, doc="Steps of the critics for each step of the actor.")
    target_update_interval: Count | None = setting(
        default=auto("1, or 100 if tau is 1", _target_interval), doc="Gradient steps between updates of the targets."
    )
    tau: PositiveFraction = setting(
        default=auto("0.02, or 1 if target_update_interval is above 1", _tau),
        doc="The share of the way that the targets move. 1 copies.",
    )
    actor_tau: PositiveFraction | None = setting(default=None, doc="The same for the actor's target. None means `tau`.")
    proximal_coef: NonNegative = setting(
        default=0.0, doc="How hard the actor's outputs are pulled to its target's, relative to the size of ∂Q/∂a."
    )
    pessimism: NonNegative | None = setting(
        default=None,
        doc="The value that counts is the critics' mean at 0, their lowest at 1, and lower still beyond that. "
        "None means 0.5, or once an episode has terminated a sixth for each action, from 0.5 to 1.5.",
    )
    stochastic_actor: Flag = setting(
        default=True, fixed=True, doc="Train a Gaussian actor through its reparametrised sample, which is SVG(0)."
    )
    target_entropy: Entropy | None = setting(
        default=auto("that of σ = 0.15 in each action", _target_entropy),
        doc="What a stochastic actor's entropy is held at, on a scale of −1 to 1. None gives it no bonus.",
    )
    noise_persistence: Fraction = setting(
        default=auto("0.8, or 0 with over 3 actions", lambda model: 0.8 if flatdim(model.action_space) <= 3 else 0.0),
        doc="While a stochastic actor explores, the chance that an action keeps its ε for another step.",
    )
    noise_std: Rate = setting(
        default=auto("0, or 0.1 for a deterministic actor", lambda model: 0.0 if model.stochastic_actor else 0.1),
        doc="Added exploration noise without `action_noise`, as a share of half of each action's range.",
    )
    saturation_penalty: NonNegative = setting(
        default=0.1, doc="How hard an action at a bound is pulled back, relative to the size of ∂Q/∂a."
    )

    policy_defaults: dict[str, Any] = state(saved=True)
    """The policy's arguments where `policy_kwargs` is silent. Saved, so a model keeps its shape in later releases."""

    _log_temperature: float = state(math.log(0.1), saved=True)
    _extreme_rewards: Extremes = state((), saved=True)
    _observed_steps: int = state(0, saved=True)
    _actor_starts: int = state(0, saved=True)

    # SB3's short names for the policy's parts.
    actor: ClassVar[Any] = property(attrgetter("policy.actor"))  # type: ignore[misc]
    critic: ClassVar[Any] = property(attrgetter("policy.critic"))
    actor_target: ClassVar[Any] = property(attrgetter("policy.actor_target"))
    critic_target: ClassVar[Any] = property(attrgetter("policy.critic_target"))

    def explore(self, observations: Observations) -> np.ndarray:
        outputs, noise = to_numpy(self.policy.networks(checked=False).actor.evaluate(observations)), None
        if self.stochastic_actor:
            noise = self.held(self._noise(outputs), self.noise_persistence)
        actions = Actions(outputs, noise).values
        if self.action_noise is not None or not (std := self.value_of(self.noise_std)):
            return actions
        return actions + self.rng.normal(0, std, actions.shape)

    def update(self, networks: Networks, batch: Transitions) -> Stats:
        """One step of the critics, and one of the actor if it is due. Both losses are in the critic's unit."""
        S, n, unit = batch.observations, len(batch.actions), float(self.critic.unit)

        # Each critic steps down the mean of (Q(s, a) − y)².
        y, Q = self._targets(networks, batch), networks.learning_critic.linearize((S, batch.actions))
        δ = Q.outputs - y
        networks.descent(self.critic.optimizer, networks.learning_critic).step(Q.mean_gradient(δ, 2 / unit**2))
        stats = {"critic_loss": root_mean_square(δ) ** 2}
        if self._n_updates % self.policy_delay or self._n_updates < self._actor_starts:
            return stats

        # The actor steps up the mean of Q(s, π(s)) + α·entropy, with the critics held fixed.
        π = networks.learning_actor.linearize(S)
        a = self._actions(π.outputs)
        Q = networks.critic.linearize((S, a.values))
        weights = self._critic_weights(Q.outputs)
        dQ_da = Q.action_gradient(weights)
        steepness, α = ranks.root_mean_square(dQ_da), 0.0
        if self.stochastic_actor:
            α = steepness * self._temperature(a, stats)
        ascent = a.pull_back(dQ_da, self.saturation_penalty * steepness, α)
        if self.proximal_coef:  # The target lags, so the actor can leave a good policy only slowly.
            ascent = ascent - self.proximal_coef * steepness * (π.outputs - networks.actor_target(S))
        networks.descent(self.actor.optimizer, networks.learning_actor).step(π.mean_gradient(ascent, -1 / unit))

        q_mean = dot(weights, Q.outputs) / n
        stats["saturated_share"] = a.saturated_share()
        return stats | {"q_mean": q_mean, "actor_loss": -q_mean, "dq_da": steepness}

    def _targets(self, networks: Networks, batch: Transitions) -> Array:
        """y = r + γ·Q̂(s′, π̂(s′)). Of several critics, the lower count for more."""
        next_actions = self._actions(networks.actor_target(batch.next_observations))
        next_Q = networks.critic_target((batch.next_observations, next_actions.values))
        if next_Q.shape[1] > 1:
            next_Q = (self._critic_weights(next_Q) * next_Q).sum(1)[:, None]
        return batch.rewards + batch.discounts * next_Q

    def _critic_weights(self, Q: Array) -> Array:
        if self.pessimism is not None:
            return critic_weights(Q, self.pessimism)
        # An error costs most where it can end an episode, and each action is another direction in which to find one.
        size = self.policy.action_codec.low.size
        return critic_weights(Q, min(max(size / 6, 0.5), 1.5) if self._terminates else 0.5)

    def _temperature(self, actions: Actions, stats: Stats) -> float:
        """α over the size of ∂Q/∂a, so that it suits rewards of any scale. It rises while the entropy is too low."""
        size = actions.values.shape[1]
        stats["std"], stats["entropy"] = math.exp(actions.log_std.mean()), size * ranks.average(actions.entropy(), 1)
        if self.target_entropy is None:
            return 0.0
        temperature, (low, high) = math.exp(self._log_temperature), LOG_TEMPERATURES
        change = TEMPERATURE_RATE * (self.target_entropy - stats["entropy"]) / size
        self._log_temperature, stats["temperature"] = min(max(self._log_temperature + change, low), high), temperature
        return temperature

    def _actions(self, outputs: Array) -> Actions:
        return Actions(outputs, like(self._noise(outputs), outputs) if self.stochastic_actor else None)

    def _noise(self, outputs: Array) -> np.ndarray:
        return self.rng.standard_normal((len(outputs), outputs.shape[1] // 2), np.float32)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        self._update_learning_rate([self.actor.optimizer, self.critic.optimizer])
        self._log_stats(self._updates(gradient_steps, batch_size or self.batch_size))

    def _updates(self, count: int, batch_size: int) -> Stats:
        networks, interval = self.policy.networks(), self.target_update_interval or _target_interval(self)
        stats: Stats = {}
        if self._n_updates == 0:
            self._follow_data(networks)
        for batch in self.batches(count, batch_size):
            stats |= self.update(networks, batch)
            self._n_updates += 1
            if self._n_updates % interval == 0:
                networks.follow(self.policy.critic_pairs, self.tau)  # Q̂ ← Q
                networks.follow(self.policy.actor_pairs, self.actor_tau or self.tau)  # π̂ ← π
                if self._n_updates % UNITS_INTERVAL < interval:
                    self._follow_data(networks)
        return stats

    def _follow_data(self, networks: Networks) -> None:
        self._terminates = self._terminates or any(ranks.each(replay.holds_termination(self.replay_buffer)))
        if self.policy.standardize and (self._n_updates == 0 or self.value_of(self.lr_schedule) > 0):
            self._follow_observations(networks)
            self._follow_values(networks)

    def _follow_observations(self, networks: Networks) -> None:
        """From the newest transitions, since a sample of the buffer would hide that the task has changed."""
        buffer, normalizer = self.replay_buffer, self._normalizer()
        steps = self._horizon.earlier_steps + self.num_timesteps
        if steps < self._observed_steps:  # A new run has reset the count.
            self._observed_steps = 0
        count = MOST_ROWS if self._n_updates == 0 else min(steps - self._observed_steps, MOST_ROWS)
        if count >= min(max(self._observed_steps, 1), UNITS_ROWS):
            self._observed_steps, observations = steps, replay.newest(buffer, buffer.observations, ranks.share(count))
            observations = normalizer.normalize_obs(observations) if normalizer else observations
            observations = networks.actor.own(ranks.joined(observations))
            self.policy.follow_observations(observations, keeps_actor=self.imitation is not None)

    def _follow_values(self, networks: Networks) -> None:
        """Q is centred only if the first rewards lie very far from 0. Starting high draws the actor to its errors."""
        buffer = self.replay_buffer
        own = with_extremes(recurred(self._extreme_rewards), buffer.rewards[: buffer.size()].ravel())
        self._extreme_rewards = with_extremes((), ranks.joined(np.array(own)))
        batch, shift = self.sample(ranks.share(4 * self.batch_size)), 0.0
        y, Q = self._targets(networks, batch), networks.critic((batch.observations, batch.actions))
        y, Q, rewards, discounts = ranks.joined((y, Q, batch.rewards, precise(batch.discounts)))
        if not self.critic.n_batches and has_free_level(np.array([self._terminates]), self.gamma):
            # Only sums of one length can be compared.
            level, spread = mean_and_spread(rewards[discounts == discounts.min()])
            if level > MOST_OPTIMISM * spread or level < -MOST_OPTIMISM * spread < 0:
                shift = float((y - Q).mean()) / (1 - float(discounts.mean()))
        y, Q = precise(y) + shift * discounts, precise(Q) + shift
        size = math.hypot(root_mean_square(y - y.mean()), root_mean_square(y - Q), 1e-5 * shift)
        for critic in (self.critic, self.critic_target):
            critic.follow_size(size, shift)

    def _reward_bounds(self) -> tuple[float, float]:
        """A lone huge reward would swamp the critic each time that it is drawn. `VecNormalize` clips them itself."""
        return reward_bounds(() if getattr(self._vec_normalize_env, "norm_reward", False) else self._extreme_rewards)

    def _take_units(self, inputs: Any) -> None:
        if len(self.policy.actor_parameters()) < len(list(self.actor.parameters())):
            raise ValueError(
                "imitate needs share_features_extractor=False here, since the critics would move the actor"
            )
        self.policy.follow_observations(self.policy.networks().actor.own(inputs))

    def _take_spread(self, std: np.ndarray, outputs: np.ndarray) -> None:
        self.actor.set_std(std)

    def _start_from(self, steps: Steps, on_pass: Callable[[], Any]) -> None:
        """Without rewards, or the infos that the buffer wants, the critics have their updates when `learn` starts."""
        self.policy.networks().follow(self.policy.actor_pairs, 1.0)
        self._actor_starts = self._n_updates + CRITIC_UPDATES
        if not (np.isnan(steps.rewards[0]) or self._reads_infos()):
            add_episodes(self.replay_buffer, steps)
            while self._n_updates < self._actor_starts and replay.can_sample(self.replay_buffer):
                self._updates(UNITS_INTERVAL, self.batch_size)
                on_pass()

    def _get_policy_from_name(self, policy_name: str) -> Any:
        if policy_name in WITH_MEMORY:
            raise ValueError(
                f"PathwisePG cannot train {policy_name}: it replays single transitions, without the history that "
                "memory needs. NPG, REINFORCE, QActorCritic and A3C can."
            )
        return super()._get_policy_from_name(policy_name)

    def _choose_defaults(self) -> None:
        self.policy_defaults = {
            "net_arch": [128, 128], "activation_fn": nn.SiLU, "n_critics": 2, "layer_norm": False,
            "state_dependent_std": True, "standardize": True, "damp_sparse": True,
        }  # fmt: skip
        if "optimizer_class" not in (self.policy_kwargs or {}):
            self.policy_defaults["optimizer_kwargs"] = {"fused": True}

    def _build(self) -> None:
        if not (isinstance(self.policy_class, type) and issubclass(self.policy_class, MlpPolicy)):
            raise ValueError(f"policy must be a name or a subclass of PathwisePG's MlpPolicy, got {self.policy_class}")
        arguments = copy_dicts(self.policy_defaults | (self.policy_kwargs or {}))
        self.policy = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, stochastic=self.stochastic_actor, **arguments
        ).to(self.device)
        super()._build()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []
