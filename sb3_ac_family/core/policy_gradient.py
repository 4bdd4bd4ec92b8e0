"""The base of the on-policy algorithms with networks: the steps that their updates are made of."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ac_family.checks import Count, Flag, Fraction, FractionRate, Integer, Limit, NonNegative, Rate
from sb3_ac_family.core.construction import copy_dicts
from sb3_ac_family.core.diagnosis import describe_critic, describe_policy
from sb3_ac_family.core.exploration import note_signals, novelty_weight, with_novelty
from sb3_ac_family.core.imitating import ImitatingAlgorithm
from sb3_ac_family.core.learning import Stats
from sb3_ac_family.core.sb3_bases import OnPolicy
from sb3_ac_family.core.self_play import plays_itself
from sb3_ac_family.declarations import setting, state, unused
from sb3_ac_family.experience.acting import sampling_actor, sde_actor
from sb3_ac_family.experience.collector import ActFunction
from sb3_ac_family.experience.locals import Lazy
from sb3_ac_family.experience.reward_levels import centre_values, needs_centring, rewards_limited
from sb3_ac_family.experience.rollout import Rollout
from sb3_ac_family.experience.sb3_rollout import SB3Rollout
from sb3_ac_family.files.archive import Reader
from sb3_ac_family.imitation.steps import Steps
from sb3_ac_family.imitation.values import fit_values
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, like, n_rows, on_host, precise, take
from sb3_ac_family.maths.returns import generalized_advantages, td_errors
from sb3_ac_family.maths.robust import Extremes
from sb3_ac_family.maths.sequences import Sequences
from sb3_ac_family.nets.network import Linearization, Network
from sb3_ac_family.nets.threads import one_blas_thread
from sb3_ac_family.nets.value_units import ValueUnit
from sb3_ac_family.policies.actor_critic import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_ac_family.policies.agreement import require_one_function
from sb3_ac_family.policies.defaults import build_policy, default_arguments
from sb3_ac_family.policies.recurrent import WITH_MEMORY
from sb3_ac_family.policies.units import follow_observations, follow_returns
from sb3_ac_family.spaces.observations import Observations
from sb3_ac_family.spaces.structure import leaves_of

UNITS_STEPS, FIRST_BATCHES = 1024, 16
"""The standard units follow each of a policy's first batches, and after those one batch in so many steps."""
UNITS_KL = 1e-3
"""The KL divergence by which a move of the units may change the policy."""


class Batch(NamedTuple):
    """A rollout with a row for each transition, in the networks' kind of array."""

    observations: Observations
    """With masks or memory these are `PolicyInputs`, which the networks take as they take observations."""
    actions: Array
    advantages: Array
    returns: Array
    """The λ-returns: the advantages plus V."""


class PolicyGradientAlgorithm(ImitatingAlgorithm, OnPolicy):
    """Collects a rollout, and hands it to `update`, which a subclass writes."""

    policy_aliases: ClassVar = {kind.__name__: kind for kind in (MlpPolicy, CnnPolicy, MultiInputPolicy)} | WITH_MEMORY
    can_distribute: ClassVar[bool] = True
    policy_extension: ClassVar[type[MlpPolicy]] = MlpPolicy
    normalized_actors: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Box,)
    """The action spaces for which `layer_norm` covers the actor too. With discrete actions it can settle too early."""
    earlier_defaults: ClassVar[dict[str, Any]] = {
        "actor_rate_factor": 1.0, "entropy_floor": 0.0, "std_floor": 0.0, "novelty_coef": 0.0
    }  # fmt: skip
    after_imitation: ClassVar[dict[str, Any]] = {
        "actor_rate_factor": 0.03, "entropy_floor": 0.0, "std_floor": 0.0, "novelty_coef": 0.0
    }  # fmt: skip

    learning_rate: Rate = setting(default=1e-3, doc="Of the actor and the critic.")  # type: ignore[assignment]
    actor_rate_factor: NonNegative = setting(default=1.0, doc="The actor's rate, as a multiple of `learning_rate`.")
    ent_coef: Rate = setting(default=0.0, doc="Weight of the entropy bonus.")  # type: ignore[assignment]
    entropy_floor: FractionRate = setting(
        default=0.0, doc="Discrete actions are drawn back to this share of their highest entropy, in each state."
    )
    std_floor: FractionRate = setting(default=0.0, doc="Real actions' σ is drawn back to this share of the first.")
    novelty_coef: Rate = setting(default=0.0, doc="Weight of the bonus for rare states, while rewards are rare.")
    max_grad_norm: Limit | None = setting(default=None, doc="Clip the actor's gradient to this length.")  # type: ignore[assignment]
    gae_lambda: Fraction = setting(default=0.95, doc="λ of the advantage estimate.")
    rollout_buffer_class: type[RolloutBuffer] | None = setting(
        default=None, doc="A subclass of SB3's `RolloutBuffer`, to store the steps and estimate the advantages."
    )
    rollout_buffer_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Its arguments.")  # type: ignore[assignment]
    max_sequence_length: Count | None = setting(
        default=32, doc="With memory, the most steps that a gradient goes back through. None sets no limit."
    )
    vf_coef: NonNegative = unused(1.0)
    use_sde: Flag = unused(False)
    sde_sample_freq: Integer = unused(-1)

    policy: MlpPolicy = state()
    trajectory: SB3Rollout = state()
    policy_defaults: dict[str, Any] = state(saved=True)
    """The policy's arguments where `policy_kwargs` is silent. Saved, so a model keeps its shape in later releases."""
    _rows_since_units: int = state(0, saved=True)
    _extreme_rewards: Extremes = state((), saved=True)
    _n_signals: int = state(0, saved=True)
    """The steps so far whose rewards told something about the task."""

    # What a subclass writes, may change, and builds on

    def update(self, batch: Any) -> Stats | None:
        """Improve the policy from a `Batch`. What it returns is logged."""
        raise NotImplementedError(f"{type(self).__name__} must define update, or train as in SB3")

    def estimate_advantages(self, rollout: Rollout, values: Array, next_values: Array) -> Array:
        """GAE. Every array has the shape (steps, envs), and at a time limit s′ is the episode's last state."""
        δ = td_errors(rollout.rewards, values, next_values, rollout.terminated, self.gamma)
        return generalized_advantages(δ, rollout.dones, self.gamma, self.gae_lambda)

    def policy_gradient(self, actor: Linearization, actions: Array, weights: Array, restraint: float = 0.0) -> Array:
        """The mean of Ψ ∇log π(a|s) + ent_coef·∇H(π(·|s)), for the weights Ψ, and the pull of the two floors.

        A Gaussian's mean μ beyond the action bounds costs ½·restraint·(|μ| − 1)².
        """
        distribution, z = self.policy.distribution, actor.outputs
        ascent = like(weights, z).reshape(-1, 1) * distribution.score(z, like(actions, z))
        if ent_coef := self.value_of(self.ent_coef):
            ascent += ent_coef * distribution.entropy_gradient(z)
        share, std_share = self.value_of(self.entropy_floor), 0.0 if self.use_sde else self.value_of(self.std_floor)
        if share or std_share:
            least_std = std_share * math.exp(self.policy.log_std_init)
            ascent += ranks.root_mean_square(precise(weights)) * distribution.floor_gradient(z, share, least_std)
        if restraint:
            ascent -= restraint * distribution.excess(z)
        return actor.mean_gradient(ascent)

    def ascend(
        self,
        observations: Observations,
        actions: Array,
        weights: Array,
        restraint: float = 0.0,
        of_rewards: bool = False,
    ) -> None:
        """Take one step of the optimiser up that gradient, in standard units if the weights are rewards."""
        networks = self.policy.networks()
        g = self.policy_gradient(networks.actor.linearize(observations), actions, weights, restraint)
        descent = networks.descent(self.policy.optimizer, networks.actor)
        descent.step(
            g / (-self.value_unit if of_rewards else -1.0),
            max_norm=self.max_grad_norm,
            rate_factor=self.actor_rate_factor,
        )

    @property
    def value_unit(self) -> float:
        """The running size of the returns, or 1 if the policy does not standardise."""
        return float(getattr(self.policy.value_net, "unit", 1.0)) or 1.0

    def value_gradient(self, V: Linearization, targets: Array, unit: float | None = None) -> Array:
        """Of the mean of (V(s) − target)², in standard units."""
        return V.mean_gradient(V.outputs - like(targets, V.outputs)[:, None], 2 / (unit or self.value_unit) ** 2)

    def fit_values(
        self,
        observations: Observations,
        targets: Array,
        n_epochs: int,
        batch_size: int | None = None,
        critic: Network | None = None,
    ) -> None:
        """Step down the mean of (V(s) − target)², in shuffled batches or on all rows at once."""
        networks = self.policy.networks()
        critic = critic or networks.critic
        descent, targets = networks.descent(self.policy.optimizer, critic), critic.own(targets)
        with ValueUnit([self.policy.value_net]).suited_to(targets) as unit:
            # A head that keeps a unit of its own still outputs values. Any other now outputs them divided by `unit`.
            own_unit = self.value_unit
            scaled = targets * (own_unit / unit)
            for rows in self._batches(Sequences(observations), len(scaled), n_epochs, batch_size):
                descent.step(
                    self.value_gradient(critic.linearize(take(observations, rows)), take(scaled, rows), own_unit)
                )

    def _batches(self, sequences: Sequences, n_rows: int, n_epochs: int, batch_size: int | None) -> Iterable[Any]:
        n_batches = batch_size and min(-(-ranks.total(n_rows) // batch_size), *ranks.each(sequences.count))
        for _ in range(n_epochs):
            if n_batches is None:
                yield slice(None)
            else:  # The batches are of nearly equal size.
                yield from map(sequences.rows, np.array_split(self.rng.permutation(sequences.count), n_batches))

    # Training

    def _train_on_rollout(self) -> None:
        with one_blas_thread(self.policy.networks(checked=False).in_numpy):
            self.train()

    def train(self) -> None:
        """Make one update from `rollout_buffer`, and log it."""
        if self.trajectory.users_buffer is None and needs_centring(self):
            centre_values(self)
        batch = self._batch()
        if not all(ranks.each(len(batch.actions))):  # The simulator has done nothing but reset.
            return
        stats = self._describe_rollout()
        with self._updating(batch.observations, batch.returns):
            self._log_stats(stats | (self.update(batch) or {}))

    @contextmanager
    def _updating(self, observations: Observations, returns: Array) -> Iterator[None]:
        """What surrounds an update. The units move after it, so that it finds the policy that acted."""
        if is_new := self.policy.needs_first_units:
            self._adapt_units(observations, returns)
        elif self.policy.needs_value_unit:
            follow_returns(self.policy, returns)
        self._start_update(observations)
        yield
        if not is_new and self._units_are_due(n_rows(observations)):
            self._adapt_units(observations, returns)

    def _units_are_due(self, n_new_rows: int) -> bool:
        if not self.policy.standardize or self._is_frozen():
            return False
        self._rows_since_units += ranks.total(n_new_rows)
        return self._rows_since_units >= UNITS_STEPS or float(self.policy.n_unit_batches) < FIRST_BATCHES

    def _is_frozen(self) -> bool:
        """Whether a rate of 0 says that the policy is to stay as it is."""
        return self.value_of(self.lr_schedule) * self.actor_rate_factor == 0

    def _units_kl(self) -> tuple[float, float]:
        """The `drift_kl` and the `limit_kl` of `follow_observations`."""
        return UNITS_KL, math.inf

    def _adapt_units(self, observations: Observations, returns: Array) -> None:
        self._rows_since_units = 0
        follow_observations(self.policy, observations, *self._units_kl())
        follow_returns(self.policy, returns)

    def _batch(self) -> Batch:
        rollout = self.trajectory
        rollout.take_users_estimates()
        with rewards_limited(self):
            advantages, returns = rollout.advantages, rollout.returns
        note_signals(self)
        columns = rollout.rows((rollout.choices, with_novelty(self, advantages, rollout.observations), returns))
        columns = (rollout.input_rows(self.max_sequence_length), *columns)
        return Batch(*self.policy.networks().actor.own(columns))

    def _start_update(self, observations: Observations, count: int = 1) -> None:
        require_one_function(self.policy, self._last_obs)
        self._update_learning_rate(self.policy.optimizer)
        self.policy.update_batch_norm(observations)
        self._n_updates += count

    def _refuse_edited_estimates(self) -> None:
        if self.trajectory.edited:
            raise ValueError(
                f"{type(self).__name__} does not learn from the values, advantages or returns of rollout_buffer, so "
                "changing them would do nothing. Change the rewards."
            )

    def _describe_rollout(self) -> Stats:
        rollout = self.trajectory
        stats = describe_policy(rollout) | describe_critic(*rollout.rows((rollout.values, rollout.returns)))
        return stats | {"novelty_weight": novelty_weight(self)}

    # Imitating

    def _take_units(self, inputs: Any) -> None:
        if self.policy.standardize:
            follow_observations(self.policy, self.policy.networks().actor.own(inputs), 0.0, math.inf)

    def _take_spread(self, std: np.ndarray, outputs: np.ndarray) -> None:
        """With gSDE, σ follows from a matrix, which may have one column for all actions."""
        log_std = self.policy.log_std.detach()
        change = np.log(std) - outputs[:, -len(std) :].mean(0)
        log_std += like(change if log_std.shape[-1] == len(std) else change.mean(), log_std)

    def _start_from(self, steps: Steps, on_pass: Callable[[], Any]) -> None:
        if not np.isnan(steps.rewards[0]):
            fit_values(self.policy, steps, self.gamma, self.rng, on_pass)

    # Building

    def _choose_defaults(self) -> None:
        normalizes_actor = any(
            isinstance(leaf, self.normalized_actors) for leaf in leaves_of(getattr(self, "action_space", None)).values()
        )
        self.policy_defaults = default_arguments(
            self.policy_class, self.policy_kwargs or {}, self.use_sde, normalizes_actor, plays_itself(self)
        )

    def _build(self) -> None:
        arguments = copy_dicts(self.policy_defaults | (self.policy_kwargs or {})) | {"use_sde": self.use_sde}
        given = (self.observation_space, self.action_space, self.lr_schedule)
        self.policy = build_policy(self.policy_class, self.policy_extension, *given, arguments).to(self.device)
        self._new_rollout()
        self._forget_episodes()

    def _require_same_networks(self, file: Reader) -> None:
        if (self.policy.standardize or self.policy.layer_norm) and file.fields["format_version"] == 1:
            raise ValueError(
                f"{file.path} has format version 1, whose networks have no standard units and no LayerNorm. "
                "Use load, or build this model with policy_kwargs={'standardize': False, 'layer_norm': False}."
            )

    # Collecting

    @property
    def rollout_buffer(self) -> Any:
        return self.trajectory if self.trajectory.users_buffer is None else self.trajectory.users_buffer

    @rollout_buffer.setter
    def rollout_buffer(self, buffer: RolloutBuffer) -> None:
        self.rollout_buffer_class, self.trajectory.users_buffer = type(buffer), buffer

    def _on_setting_changed(self, name: str) -> None:
        super()._on_setting_changed(name)
        if name in ("gamma", "gae_lambda") and self.trajectory.users_buffer is not None:
            setattr(self.trajectory.users_buffer, name, getattr(self, name))

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        self.policy.forget_networks()
        require_one_function(self.policy, self._last_obs)
        yield

    def _new_rollout(self) -> None:
        self.trajectory = SB3Rollout(self)

    def _open_rollout(self, n_steps: int) -> SB3Rollout:
        self._match_env_device()
        if self.trajectory.policy is not self.policy:
            self._new_rollout()
        rollout = super()._open_rollout(n_steps)
        if rollout.pos == 0 or self.rollout_buffer.buffer_size != rollout.buffer_size:
            rollout.renew_users_buffer()
        return rollout

    def _can_keep_tensors(self) -> bool:
        return self.rollout_buffer_class is None

    def _match_env_device(self) -> None:
        device, policy = self.collector.adapter.tensor_device if self._can_keep_tensors() else None, self.policy
        if device is not None and device != policy.device and self._device_is_auto:
            vars(self)["device"] = device
            policy.to(device).optimizer.load_state_dict(policy.optimizer.state_dict())
        device = device if device == policy.device else None
        if device != self.trajectory.tensor_device:
            policy.keeps_tensors = device is not None
            policy.forget_networks()
            self._new_rollout()
            self._forget_episodes()

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._forget_episodes()

    def _forget_episodes(self) -> None:
        """Drop what is carried from one rollout to the next for the episodes under way."""

    def _actor(self) -> ActFunction:
        rollout = self.trajectory
        if rollout.pos == 0:
            rollout.first_starts = np.array(on_host(self.collector.starts))
        return sde_actor(rollout, self.sde_sample_freq) if self.use_sde else sampling_actor(rollout, self.rng)

    def _lazy_locals(self) -> Lazy:
        return self.trajectory.lazy_locals()
