"""What the on-policy algorithms with networks do between updates: build a policy, act by it, and store the steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ac_family.checks import Flag, Fraction, Integer
from sb3_ac_family.core.algorithm import copy_dicts
from sb3_ac_family.core.saving import check_saved_model
from sb3_ac_family.core.sb3_bases import OnPolicy
from sb3_ac_family.declarations import setting, state, unused
from sb3_ac_family.experience.collector import Actor, Infos, Locals
from sb3_ac_family.experience.rollout import Rollout
from sb3_ac_family.maths.arrays import map_arrays, take, to_numpy
from sb3_ac_family.policies.actor_critic import CnnPolicy, MlpPolicy, MultiInputPolicy, extended, is_users
from sb3_ac_family.policies.agreement import require_one_function
from sb3_ac_family.spaces.actions import FIRST_LOG_STD, ActionCodec
from sb3_ac_family.spaces.observations import Observations


class ActorCriticAlgorithm(OnPolicy):
    """Fills a `Rollout` by an actor-critic policy."""

    policy_aliases: ClassVar = {"MlpPolicy": MlpPolicy, "CnnPolicy": CnnPolicy, "MultiInputPolicy": MultiInputPolicy}
    policy_extension: ClassVar[type[MlpPolicy]] = MlpPolicy
    normalized_actors: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Box,)
    """The action spaces for which `layer_norm` covers the actor too. With discrete actions it can settle too early."""

    gae_lambda: Fraction = setting(default=0.95, doc="λ of the advantage estimate.")
    rollout_buffer_class: type[RolloutBuffer] | None = setting(
        default=None, doc="A subclass of SB3's `RolloutBuffer`, to store the steps and estimate the advantages."
    )
    rollout_buffer_kwargs: dict[str, Any] | None = setting(default=None, fixed=True, doc="Its arguments.")  # type: ignore[assignment]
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

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        is_file, is_bare = (
            not isinstance(load_path_or_dict, dict),
            not (self.policy.standardize or self.policy.layer_norm),
        )
        if is_file and not is_bare and check_saved_model(load_path_or_dict, self.algorithm_name)["format_version"] == 1:
            raise ValueError(
                f"{load_path_or_dict} has format version 1, whose networks have no standard units and no LayerNorm. "
                "Use load, or build this model with policy_kwargs={'standardize': False, 'layer_norm': False}."
            )
        super().set_parameters(load_path_or_dict, exact_match, device)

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
