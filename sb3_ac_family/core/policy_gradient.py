"""The base of the on-policy algorithms with networks: how they act, and the steps that their updates are made of."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import explained_variance, obs_as_tensor

from sb3_ac_family.checks import Flag, Fraction, Integer, Limit, NonNegative, Rate
from sb3_ac_family.core.algorithm import Stats, copy_dicts
from sb3_ac_family.core.sb3_bases import OnPolicy
from sb3_ac_family.declarations import setting, state, unused
from sb3_ac_family.experience.collector import Actor, Infos, Locals
from sb3_ac_family.experience.rollout import ESTIMATES, Rollout
from sb3_ac_family.maths.arrays import Array, like, map_arrays, merge_envs, take, to_numpy
from sb3_ac_family.maths.distributions import Gaussian
from sb3_ac_family.maths.returns import generalized_advantages, td_errors
from sb3_ac_family.nets.network import Linearization, Network
from sb3_ac_family.nets.units import ValueUnit
from sb3_ac_family.policies.actor_critic import CnnPolicy, MlpPolicy, MultiInputPolicy, extended
from sb3_ac_family.policies.agreement import require_one_function
from sb3_ac_family.spaces.actions import FIRST_LOG_STD, ActionCodec
from sb3_ac_family.spaces.observations import Observations


class Batch(NamedTuple):
    """A rollout with a row for each step of each env, in the networks' kind of array."""

    observations: Observations
    actions: Array
    advantages: Array
    returns: Array
    """The λ-returns: the advantages plus V."""


class PolicyGradientAlgorithm(OnPolicy):
    """Collects a rollout, and hands it to `update`, which a subclass writes."""

    policy_aliases: ClassVar = {"MlpPolicy": MlpPolicy, "CnnPolicy": CnnPolicy, "MultiInputPolicy": MultiInputPolicy}
    policy_extension: ClassVar[type[MlpPolicy]] = MlpPolicy

    learning_rate: Rate = setting(default=1e-3, doc="Of the actor and the critic.")  # type: ignore[assignment]
    gae_lambda: Fraction = setting(default=0.95, doc="λ of the advantage estimate.")
    ent_coef: Rate = setting(default=0.0, doc="Weight of the entropy bonus.")  # type: ignore[assignment]
    max_grad_norm: Limit | None = setting(default=None, doc="Clip the actor's gradient to this length.")  # type: ignore[assignment]
    rollout_buffer_class: type[RolloutBuffer] | None = setting(
        default=None, doc="A subclass of SB3's `RolloutBuffer`, to store the steps and estimate the advantages."
    )
    rollout_buffer_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Its arguments.")  # type: ignore[assignment]
    vf_coef: NonNegative = unused(1.0)
    use_sde: Flag = unused(False)
    sde_sample_freq: Integer = unused(-1)

    policy: MlpPolicy = state()
    trajectory: Rollout = state()
    policy_defaults: dict[str, Any] = state(saved=True)
    """The policy's arguments where `policy_kwargs` is silent. Saved, so a model keeps its shape in later releases."""
    _users_buffer: RolloutBuffer | None = state(None)

    # What a subclass writes, may change, and builds on

    def update(self, batch: Any) -> Stats | None:
        """Improve the policy from a `Batch`. What it returns is logged."""
        raise NotImplementedError(f"{type(self).__name__} must define update, or train as in SB3")

    def estimate_advantages(self, rollout: Rollout, values: np.ndarray, next_values: np.ndarray) -> np.ndarray:
        """GAE. Every array has the shape (steps, envs), and at a time limit s′ is the episode's last state."""
        δ = td_errors(rollout.rewards, values, next_values, rollout.terminated, self.gamma)
        return generalized_advantages(δ, rollout.dones, self.gamma, self.gae_lambda)

    def policy_gradient(self, actor: Linearization, actions: Array, weights: Array, restraint: float = 0.0) -> Array:
        """The mean of Ψ ∇log π(a|s) + ent_coef·∇H(π(·|s)), for the weights Ψ.

        A Gaussian's mean μ beyond the action bounds costs ½·restraint·(|μ| − 1)².
        """
        distribution, z = self.policy.distribution, actor.outputs
        ascent = like(weights, z).reshape(-1, 1) * distribution.score(z, like(actions, z))
        if ent_coef := self.value_of(self.ent_coef):
            ascent += ent_coef * distribution.entropy_gradient(z)
        if restraint:
            ascent -= restraint * distribution.excess(z)
        return actor.gradient(ascent / len(z))

    def ascend(self, observations: Observations, actions: Array, weights: Array, restraint: float = 0.0) -> None:
        """Take one step of the optimiser up that gradient."""
        networks = self.policy.networks()
        g = self.policy_gradient(networks.actor.linearize(observations), actions, weights, restraint)
        networks.descent(self.policy.optimizer, networks.actor).step(-g, max_norm=self.max_grad_norm)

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
            scaled = (targets / unit).reshape(-1, 1)
            for rows in self._batches(len(scaled), n_epochs, batch_size):
                V = critic.linearize(take(observations, rows))
                descent.step(V.gradient((V.outputs - scaled[rows]) * (2 / len(V.outputs))))

    def _batches(self, n_rows: int, n_epochs: int, batch_size: int | None) -> Iterable[Any]:
        for _ in range(n_epochs):
            if batch_size is None:
                yield slice(None)
            else:  # The batches are of nearly equal size.
                yield from np.array_split(self.rng.permutation(n_rows), -(-n_rows // batch_size))

    # Training

    def train(self) -> None:
        """Make one update from `rollout_buffer`, and log it."""
        batch = self._batch()
        stats = self._describe_rollout()
        self._start_update(batch.observations)
        self._record(stats | (self.update(batch) or {}))

    def _batch(self) -> Batch:
        rollout = self.trajectory
        if (buffer := self._users_buffer) is not None:
            for name in ESTIMATES:  # SB3's `get` leaves them flat, env by env.
                array = getattr(buffer, name)
                setattr(rollout, name, array.reshape(rollout.n_envs, -1).T if buffer.generator_ready else array)
        columns = merge_envs((rollout.observations, rollout.choices, rollout.advantages, rollout.returns))
        return Batch(*self.policy.networks().actor.own(columns))

    def _start_update(self, observations: Observations, count: int = 1) -> None:
        require_one_function(self.policy, self._last_obs)
        self._update_learning_rate(self.policy.optimizer)
        self.policy.update_batch_norm(observations)
        self._n_updates += count

    def _refuse_edited_estimates(self) -> None:
        if self.trajectory.estimates_were_edited:
            raise ValueError(
                f"{type(self).__name__} does not learn from the values, advantages or returns of rollout_buffer, so "
                "changing them would do nothing. Change the rewards."
            )

    def _describe_rollout(self) -> Stats:
        return self._describe_policy() | describe_critic(self.trajectory.values, self.trajectory.returns)

    def _describe_policy(self) -> Stats:
        distribution, outputs = self.policy.distribution, merge_envs(self.trajectory.notes["outputs"])
        entropy = float(distribution.entropy(outputs).mean())
        stats = {"entropy": entropy, "entropy_loss": -entropy}
        if isinstance(distribution, Gaussian):
            stats["std"] = float(np.exp(distribution.split(outputs)[1]).mean())
        return stats

    # Building

    def _choose_defaults(self) -> None:
        # gSDE sums its noise over the last hidden layer, so each term must be smaller.
        log_std = -2.5 if self.use_sde else FIRST_LOG_STD
        self.policy_defaults = {"share_features_extractor": False, "log_std_init": log_std, "even_bins": True}
        if "optimizer_class" not in (self.policy_kwargs or {}):
            self.policy_defaults["optimizer_kwargs"] = {"eps": 1e-5, "fused": True}

    def _build(self) -> None:
        arguments = copy_dicts(self.policy_defaults | (self.policy_kwargs or {}))
        if not arguments.pop("even_bins", False) and ActionCodec(self.action_space).has_bins:
            arguments["even_bins"] = False
        kind = extended(self.policy_class, self.policy_extension)
        policy = kind(self.observation_space, self.action_space, self.lr_schedule, use_sde=self.use_sde, **arguments)
        for parameter in policy.value_net.parameters() if isinstance(policy.value_net, th.nn.Linear) else ():
            th.nn.init.zeros_(parameter)  # V starts at 0, which is in proportion to rewards of any size.
        self.policy = policy.to(self.device)
        self._new_rollout()
        self._forget_episodes()

    def _forget_episodes(self) -> None:
        """Drop what is carried from one rollout to the next for the episodes under way."""

    def _new_rollout(self) -> None:
        self.trajectory = Rollout(self)
        self.trajectory.resize(self.n_steps)
        self._renew_users_buffer()

    def _renew_users_buffer(self) -> None:
        kind, buffer, rollout = self.rollout_buffer_class, self._users_buffer, self.trajectory
        if kind is None:
            self._users_buffer = None
        elif type(buffer) is kind and (buffer.buffer_size, buffer.n_envs) == rollout.dones.shape:
            buffer.reset()
        else:
            options = {"gamma": self.gamma, "gae_lambda": self.gae_lambda} | (self.rollout_buffer_kwargs or {})
            self._users_buffer = rollout.sb3_buffer(kind, **options)

    def _on_setting_changed(self, name: str) -> None:
        super()._on_setting_changed(name)
        if name in ("gamma", "gae_lambda") and self._users_buffer is not None:
            setattr(self._users_buffer, name, getattr(self, name))

    @property
    def rollout_buffer(self) -> Any:
        return self.trajectory if self._users_buffer is None else self._users_buffer

    @rollout_buffer.setter
    def rollout_buffer(self, buffer: RolloutBuffer) -> None:
        self.rollout_buffer_class, self._users_buffer = type(buffer), buffer

    # Collecting

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        self.policy.forget_networks()
        require_one_function(self.policy, self._last_obs)
        yield

    def _open_rollout(self, n_steps: int) -> Rollout:
        if self.trajectory.policy is not self.policy:
            self._new_rollout()
        rollout = super()._open_rollout(n_steps)
        if rollout.pos == 0 or self.rollout_buffer.buffer_size != rollout.buffer_size:
            self._renew_users_buffer()
        return rollout

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._forget_episodes()
        self.rollout_buffer.reset()

    def _actor(self) -> Actor:
        policy, rollout = self.policy, self.trajectory
        if rollout.pos == 0:
            rollout.first_starts = np.array(self._last_episode_starts)
        actor, sample, decode, first = policy.networks().actor, policy.distribution.sample, policy.decode, rollout.pos

        def act_with_sde(observations: Observations) -> tuple[np.ndarray, np.ndarray]:
            if rollout.pos == first or (self.sde_sample_freq > 0 and rollout.pos % self.sde_sample_freq == 0):
                with th.no_grad():
                    policy.reset_noise(rollout.n_envs)
            outputs, choices = policy.sample_with_sde(observations)
            rollout.note("outputs", outputs)
            return choices, decode(choices)

        if self.use_sde:
            return act_with_sde
        noise = policy.distribution.noise(self.rng, (rollout.buffer_size, rollout.n_envs))

        def act(observations: Observations) -> tuple[np.ndarray, np.ndarray]:
            outputs = to_numpy(actor.evaluate(observations))
            rollout.note("outputs", outputs)
            choices = sample(outputs, noise[rollout.pos])
            return choices, decode(choices)

        return act

    def _after_step(self, new_obs: Any, infos: Infos) -> None:
        if self._users_buffer is not None:
            self.trajectory.hand_steps_to(self._users_buffer)

    def _after_rollout(self) -> None:
        if self._users_buffer is not None:
            self.trajectory.hand_steps_to(self._users_buffer)
            self._users_buffer.compute_returns_and_advantage(self._present_values(), self.trajectory.dones[-1])

    def _present_values(self) -> th.Tensor:
        values = self.trajectory.evaluate(take(self.trajectory.all_observations, self.trajectory.pos))
        return th.as_tensor(values[:, None], dtype=th.float32, device=self.policy.device)

    def _locals_on_demand(self, seen: Locals) -> dict[str, Any]:
        """As in SB3, they are of the step under way, except that at a rollout's end `values` is V of what follows."""

        def step() -> int:
            return min(self.trajectory.pos, self.trajectory.buffer_size - 1)

        def log_probs() -> th.Tensor:
            log_probs = self.policy.log_probs(self.trajectory.notes["outputs"][step()], seen["buffer_actions"])
            return th.as_tensor(log_probs, dtype=th.float32, device=self.policy.device)

        def obs_tensor() -> Any:
            observations = map_arrays(np.copy, take(self.trajectory.all_observations, step()))
            return obs_as_tensor(observations, self.policy.device)

        def actions() -> np.ndarray:
            return self.policy.unclipped(seen["buffer_actions"]).reshape(seen["clipped_actions"].shape)

        unclipped = {"actions": actions} if self.policy.action_codec.is_box else {}
        return {"obs_tensor": obs_tensor, "values": self._present_values, "log_probs": log_probs} | unclipped


def describe_critic(values: Array, targets: Array) -> Stats:
    values, targets = to_numpy(values).ravel(), to_numpy(targets).ravel()
    return {
        "value_loss": float(np.mean((targets - values) ** 2)),
        "explained_variance": explained_variance(values, targets),
    }
