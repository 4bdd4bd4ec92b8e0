"""A rollout as scripts and callbacks written for SB3 see it. What they read of it is computed when they do."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, DictRolloutBuffer, RolloutBuffer

from sb3_ac_family.experience.locals import Lazy
from sb3_ac_family.experience.reward_levels import centre_values, needs_centring
from sb3_ac_family.experience.rollout import ESTIMATES, Rollout
from sb3_ac_family.maths.arrays import (
    Array,
    concatenate,
    copied,
    like,
    map_arrays,
    merge_envs,
    observations_of,
    on_device,
    on_host,
    take,
)
from sb3_ac_family.spaces.observations import Observations


class SB3Rollout(Rollout, RolloutBuffer):  # type: ignore[override]
    """Is the model's `rollout_buffer`, or else fills `users_buffer`, which is of the model's `rollout_buffer_class`."""

    users_buffer: RolloutBuffer | None = None

    def __init__(self, model: Any) -> None:
        policy = model.policy
        spaces_ = (policy.observation_space, policy.action_codec.choice_space)
        BaseBuffer.__init__(self, 0, *spaces_, policy.device, model.n_envs)
        super().__init__(model)
        self.resize(model.n_steps)
        self.renew_users_buffer()

    # The locals

    def lazy_locals(self) -> Lazy:
        """As in SB3, they are of the step under way, except that at a rollout's end `values` is V of what follows."""
        policy = self.policy

        def row() -> int:
            return min(self.pos, self.buffer_size - 1)

        def log_probs() -> th.Tensor:
            found = policy.log_probs(*on_host((self.notes["outputs"][row()], self.choices[row()])))
            return th.as_tensor(found, dtype=th.float32, device=policy.device)

        def obs_tensor() -> Any:
            return on_device(copied(take(self.all_observations, row())), policy.device)

        def actions() -> np.ndarray:
            return np.array(policy.unclipped(on_host(self.choices[row()]))).reshape(-1, *policy.action_space.shape)

        lazy: Lazy = {"obs_tensor": obs_tensor, "values": self._present_values, "log_probs": log_probs}
        return lazy | {"actions": actions} if policy.action_codec.is_box else lazy

    def _present_values(self) -> th.Tensor:
        values = self.evaluate(self.input_at(self.pos))
        return th.as_tensor(values[:, None], dtype=th.float32, device=self.policy.device)

    # SB3's RolloutBuffer

    @property
    def full(self) -> bool:
        return self.pos == self.buffer_size

    @full.setter
    def full(self, _: bool) -> None:
        """SB3's constructor sets it, but here it follows from `pos`."""

    @property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        """The choices as the policy's `evaluate_actions` takes them: in the env's units, and not clipped."""
        return _read_only(self.policy.unclipped(merge_envs(on_host(self.choices))).reshape(self.choices.shape))

    @property
    def episode_starts(self) -> np.ndarray:  # type: ignore[override]
        return _read_only(np.concatenate([self.first_starts[None], on_host(self.dones[:-1])]).astype(np.float32))

    @property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        log_probs = np.zeros(self.rewards.shape, np.float32)
        if self.pos:
            steps = on_host(merge_envs(take((self.notes["outputs"], self.choices), slice(self.pos))))
            log_probs[: self.pos] = self.policy.log_probs(*steps).reshape(self.pos, -1)
        return _read_only(log_probs)

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        """As SB3's, from the present `rewards` and `values`. The rollout knows its own `dones`."""
        self._compute(concatenate([self.values, like(last_values, self.rewards).reshape(1, -1)]))

    def get(self, batch_size: int | None = None) -> Iterator[Any]:  # type: ignore[override]
        """As SB3's: shuffled batches of tensors."""
        buffer = self._empty(DictRolloutBuffer if isinstance(self.observation_space, spaces.Dict) else RolloutBuffer)
        for name in ("observations", "actions", "log_probs", *ESTIMATES):
            setattr(buffer, name, map_arrays(_like_sb3, getattr(buffer, name), on_host(getattr(self, name))))
        buffer.full = self.full
        return buffer.get(batch_size)

    def _empty(self, kind: type[RolloutBuffer], **options: Any) -> RolloutBuffer:
        spaces_ = (self.observation_space, self.action_space)
        return kind(self.buffer_size, *spaces_, device=self.device, n_envs=self.n_envs, **options)

    # A buffer of the user's class

    def renew_users_buffer(self) -> None:
        kind, buffer = self._model.rollout_buffer_class, self.users_buffer
        if kind is None:
            self.users_buffer = None
        elif buffer is not None and type(buffer) is kind and (buffer.buffer_size, buffer.n_envs) == self.dones.shape:
            buffer.reset()
        else:
            options = {"gamma": self.gamma, "gae_lambda": self.gae_lambda} | (self._model.rollout_buffer_kwargs or {})
            self.users_buffer = self._empty(kind, **options)

    def forget(self) -> None:
        super().forget()
        if self.users_buffer is not None:
            self.users_buffer.reset()

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.renew_users_buffer()

    def finish_step(self, rewards: Array, following: Observations) -> None:
        super().finish_step(rewards, following)
        if self.users_buffer is not None:
            self._fill(self.users_buffer)

    def trim(self) -> None:
        super().trim()
        if self.users_buffer is not None and self.users_buffer.buffer_size != self.pos:  # A reset has cut it short.
            self.renew_users_buffer()
        if (buffer := self.users_buffer) is not None:
            self._fill(buffer)
            if needs_centring(self._model):  # The buffer has the values from before the shift.
                shift = centre_values(self._model)
                buffer.values += shift
                buffer.rewards += self.gamma * shift * self.truncated
            buffer.compute_returns_and_advantage(self._present_values(), self.dones[-1])

    def take_users_estimates(self) -> None:
        if (buffer := self.users_buffer) is not None:
            for name in ESTIMATES:  # SB3's `get` leaves them flat, env by env.
                array = getattr(buffer, name)
                setattr(self, name, array.reshape(self.n_envs, -1).T if buffer.generator_ready else array)

    def _fill(self, buffer: RolloutBuffer) -> None:
        """Add the steps that it lacks as SB3 would, with γV(last state) in the reward at a time limit."""
        for step in range(buffer.pos, self.pos):
            inputs, choices, rewards = self.input_at(step), self.choices[step], self.rewards[step].copy()
            if step in self.cut_off:
                envs, last = self.cut_off[step]
                rewards[envs] += self.gamma * self.evaluate(take(last, envs))
            starts = self.dones[step - 1] if step else self.first_starts
            values, log_probs = self.evaluate(inputs), self.policy.log_probs(self.notes["outputs"][step], choices)
            tensors = (th.as_tensor(values).float(), th.as_tensor(log_probs))
            buffer.add(observations_of(inputs), self.policy.unclipped(choices), rewards, starts, *tensors)


def _read_only(array: np.ndarray) -> np.ndarray:
    """A view that raises on writing, because a change to it would never reach the update."""
    view = array.view()
    view.flags.writeable = False
    return view


def _like_sb3(empty: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values.reshape(empty.shape).astype(np.float32 if values.dtype.kind == "f" else values.dtype)
