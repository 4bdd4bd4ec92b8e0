"""What the on-policy algorithms with networks do between updates: build a policy, act by it, and store the steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ac_family.checks import Count, Flag, Fraction, Integer
from sb3_ac_family.core.construction import copy_dicts
from sb3_ac_family.core.sb3_bases import OnPolicy
from sb3_ac_family.declarations import setting, state, unused
from sb3_ac_family.experience.collector import Actor
from sb3_ac_family.experience.locals import Locals
from sb3_ac_family.experience.rollout import Rollout
from sb3_ac_family.experience.steps import Step, is_bare
from sb3_ac_family.files.archive import Reader
from sb3_ac_family.maths.arrays import Array, copied, like, on_device, on_host, take, to_numpy
from sb3_ac_family.policies.actor_critic import CnnPolicy, MlpPolicy, MultiInputPolicy, is_users
from sb3_ac_family.policies.agreement import require_one_function
from sb3_ac_family.policies.recurrent import WITH_MEMORY, adapted, has_memory
from sb3_ac_family.spaces.actions import FIRST_LOG_STD, ActionCodec
from sb3_ac_family.spaces.observations import Observations


class ActorCriticAlgorithm(OnPolicy):
    """Fills a `Rollout` by an actor-critic policy."""

    policy_aliases: ClassVar = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        **WITH_MEMORY,
    }
    policy_extension: ClassVar[type[MlpPolicy]] = MlpPolicy
    normalized_actors: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Box,)
    """The action spaces for which `layer_norm` covers the actor too. With discrete actions it can settle too early."""

    gae_lambda: Fraction = setting(default=0.95, doc="λ of the advantage estimate.")
    rollout_buffer_class: type[RolloutBuffer] | None = setting(
        default=None, doc="A subclass of SB3's `RolloutBuffer`, to store the steps and estimate the advantages."
    )
    rollout_buffer_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Its arguments.")  # type: ignore[assignment]
    max_sequence_length: Count | None = setting(
        default=32, doc="With memory, the most steps that a gradient goes back through. None sets no limit."
    )
    use_sde: Flag = unused(False)
    sde_sample_freq: Integer = unused(-1)

    policy: MlpPolicy = state()
    trajectory: Rollout = state()
    policy_defaults: dict[str, Any] = state(saved=True)
    """The policy's arguments where `policy_kwargs` is silent. Saved, so a model keeps its shape in later releases."""
    _users_buffer: RolloutBuffer | None = state(None)

    # Building

    def _choose_defaults(self) -> None:
        # gSDE sums its noise over the last hidden layer, so each term must be smaller.
        log_std = -2.5 if self.use_sde else FIRST_LOG_STD
        self.policy_defaults = {"share_features_extractor": False, "log_std_init": log_std, "even_bins": True}
        # A user's class may read its features in the env's units, and SGD's step is the book's only in those.
        optimizer = (self.policy_kwargs or {}).get("optimizer_class")
        if not is_users(self.policy_class) and optimizer is not th.optim.SGD:
            self.policy_defaults |= {"standardize": True, "layer_norm": True}
        if isinstance(getattr(self, "action_space", None), self.normalized_actors) and (
            self.policy_defaults | (self.policy_kwargs or {})
        ).get("layer_norm"):
            self.policy_defaults["actor_layer_norm"] = True
        if has_memory(self.policy_class):
            shares = bool((self.policy_kwargs or {}).get("shared_lstm"))
            self.policy_defaults["share_features_extractor"] = shares
            if not is_users(self.policy_class):
                self.policy_defaults["lstm_hidden_size"] = 32
        if "optimizer_class" not in (self.policy_kwargs or {}):
            self.policy_defaults["optimizer_kwargs"] = {"eps": 1e-5, "fused": True}

    def _build(self) -> None:
        arguments = copy_dicts(self.policy_defaults | (self.policy_kwargs or {}))
        if not arguments.pop("even_bins", False) and ActionCodec(self.action_space).has_bins:
            arguments["even_bins"] = False
        kind = adapted(self.policy_class, self.policy_extension)
        policy = kind(self.observation_space, self.action_space, self.lr_schedule, use_sde=self.use_sde, **arguments)
        for parameter in policy.value_net.parameters() if isinstance(policy.value_net, th.nn.Linear) else ():
            th.nn.init.zeros_(parameter)  # V starts at 0, which is in proportion to rewards of any size.
        self.policy = policy.to(self.device)
        self._new_rollout()
        self._forget_episodes()

    def _require_same_networks(self, file: Reader) -> None:
        if (self.policy.standardize or self.policy.layer_norm) and file.fields["format_version"] == 1:
            raise ValueError(
                f"{file.path} has format version 1, whose networks have no standard units and no LayerNorm. "
                "Use load, or build this model with policy_kwargs={'standardize': False, 'layer_norm': False}."
            )

    def _under_way(self) -> dict[str, Any]:
        saved, sde = super()._under_way(), vars(self.policy.action_dist)
        names = ("exploration_mat", "exploration_matrices") if self.use_sde and "pos" in saved["trajectory"] else ()
        return saved | {"sde": {name: sde[name].detach() for name in names}}

    def _before_resuming(self) -> None:
        self._follow_tensors()

    def _resume(self, saved: dict[str, Any]) -> None:
        super()._resume(saved)
        vars(self.policy.action_dist).update(saved["sde"])
        self._renew_users_buffer()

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
        self._follow_tensors()
        if self.trajectory.policy is not self.policy:
            self._new_rollout()
        rollout = super()._open_rollout(n_steps)
        if rollout.pos == 0 or self.rollout_buffer.buffer_size != rollout.buffer_size:
            self._renew_users_buffer()
        return rollout

    def _can_keep_tensors(self) -> bool:
        return self.rollout_buffer_class is None

    def _follow_tensors(self) -> None:
        """Learn from an env's tensors where they are, if nothing between the env and the update needs NumPy."""
        device = self.env.tensor_device if is_bare(self.env) and self._can_keep_tensors() else None  # type: ignore[union-attr]
        policy = self.policy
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
        self.rollout_buffer.reset()

    def _actor(self) -> Actor:
        policy, rollout = self.policy, self.trajectory
        if rollout.pos == 0:
            rollout.first_starts = np.array(on_host(self._last_episode_starts))
        actor, distribution, decode = policy.networks().actor, policy.distribution, policy.decode

        def act_with_sde(observations: Observations, masks: None) -> tuple[Array, Array]:
            if rollout.pos == 0 or (self.sde_sample_freq > 0 and rollout.pos % self.sde_sample_freq == 0):
                with th.no_grad():
                    policy.reset_noise(rollout.n_envs)
            outputs, choices = (like(part, rollout.choices) for part in policy.sample_with_sde(observations))
            rollout.note("outputs", outputs)
            return choices, decode(choices)

        if self.use_sde:
            return act_with_sde
        if len(rollout.noise) < rollout.buffer_size:
            noise = distribution.noise(self.rng, (rollout.buffer_size, rollout.n_envs))
            rollout.noise = noise if rollout.tensor_device is None else th.as_tensor(noise, device=policy.device)
        own = to_numpy if rollout.tensor_device is None else th.as_tensor

        def act(observations: Observations, masks: Array | None) -> tuple[Array, Array]:
            if policy.memory_size:
                outputs, memory = policy.advance(observations, rollout.memory_before(rollout.pos))  # type: ignore[operator]
                rollout.note("memory", own(memory))
            else:
                outputs = actor.compute(observations)
            outputs = own(outputs)
            if masks is not None:
                rollout.note("forbidden", forbidden := ~masks)
                outputs = distribution.restricted(outputs, forbidden)
                if policy.seen_masks is None:
                    policy.note_masks(observations, masks)
            elif "forbidden" in rollout.notes:
                rollout.notes["forbidden"][rollout.pos] = False
            rollout.note("outputs", outputs)
            choices = distribution.sample(outputs, rollout.noise[rollout.pos])
            return choices, decode(choices)

        return act

    def _after_step(self, step: Step) -> None:
        if self._users_buffer is not None:
            self.trajectory.hand_steps_to(self._users_buffer)

    def _after_rollout(self) -> None:
        rollout = self.trajectory
        if "forbidden" in rollout.notes:
            self.policy.note_masks(*rollout.rows((rollout.observations, ~rollout.notes["forbidden"])))
        if self._users_buffer is not None:
            self.trajectory.hand_steps_to(self._users_buffer)
            self._users_buffer.compute_returns_and_advantage(self._present_values(), self.trajectory.dones[-1])

    def _present_values(self) -> th.Tensor:
        values = self.trajectory.evaluate(self.trajectory.situation(self.trajectory.pos))
        return th.as_tensor(values[:, None], dtype=th.float32, device=self.policy.device)

    def _locals_on_demand(self, seen: Locals) -> dict[str, Any]:
        """As in SB3, they are of the step under way, except that at a rollout's end `values` is V of what follows."""

        def step() -> int:
            return min(self.trajectory.pos, self.trajectory.buffer_size - 1)

        def log_probs() -> th.Tensor:
            log_probs = self.policy.log_probs(on_host(self.trajectory.notes["outputs"][step()]), seen["buffer_actions"])
            return th.as_tensor(log_probs, dtype=th.float32, device=self.policy.device)

        def obs_tensor() -> Any:
            return on_device(copied(take(self.trajectory.all_observations, step())), self.policy.device)

        def actions() -> np.ndarray:
            return self.policy.unclipped(seen["buffer_actions"]).reshape(seen["clipped_actions"].shape)

        unclipped = {"actions": actions} if self.policy.action_codec.is_box else {}
        return {"obs_tensor": obs_tensor, "values": self._present_values, "log_probs": log_probs} | unclipped
