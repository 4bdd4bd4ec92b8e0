"""A trajectory for a policy gradient, which is also SB3's `RolloutBuffer` to those who ask."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, DictRolloutBuffer, RolloutBuffer

from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.maths.arrays import concatenate, map_arrays, merge_envs, take, to_numpy
from sb3_ac_family.spaces.observations import zeros

ESTIMATES = ("values", "advantages", "returns")


def _estimate(name: str) -> Any:
    def write(rollout: "Rollout", values: np.ndarray) -> None:
        rollout._estimates()[name] = values

    return property(lambda rollout: rollout._estimates()[name], write)


def _setting(name: str) -> Any:
    """SB3's buffer has its own copy of the setting, which scripts change. Here that is the model's."""
    return property(lambda rollout: getattr(rollout._model, name), lambda rollout, x: setattr(rollout._model, name, x))


class Rollout(Trajectory, RolloutBuffer):  # type: ignore[misc, override]
    """Computes what SB3's buffer stores only when that is read. The note "outputs" holds the actor's outputs.

    Args:
        model: The algorithm whose `policy` acts, and whose `estimate_advantages` gives the advantages.
    """

    values, advantages, returns = map(_estimate, ESTIMATES)
    gamma, gae_lambda = map(_setting, ("gamma", "gae_lambda"))

    def __init__(self, model: Any) -> None:
        policy, n_envs = model.policy, model.n_envs
        BaseBuffer.__init__(self, 0, policy.observation_space, policy.action_codec.choice_space, policy.device, n_envs)
        choices = zeros(policy.action_codec.choice_space, n_envs).reshape(n_envs, -1)
        super().__init__(zeros(policy.observation_space, n_envs), choices)
        self.policy, self._model = policy, model
        self.first_starts = np.ones(n_envs, bool)
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._kept: dict[str, np.ndarray] = {}
        self._as_computed: dict[str, Any] = {}

    @property
    def full(self) -> bool:
        return self.pos == self.buffer_size

    @full.setter
    def full(self, _: bool) -> None:
        """SB3's constructor sets it, but here it follows from `pos`."""

    @property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        """The choices as the policy's `evaluate_actions` takes them: in the env's units, and not clipped."""
        return _read_only(self.policy.unclipped(merge_envs(self.choices)).reshape(self.choices.shape))

    @property
    def episode_starts(self) -> np.ndarray:  # type: ignore[override]
        return _read_only(np.concatenate([self.first_starts[None], self.dones[:-1]]).astype(np.float32))

    @property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        log_probs = np.zeros(self.rewards.shape, np.float32)
        if self.pos:
            steps = merge_envs(take((self.notes["outputs"], self.choices), slice(self.pos)))
            log_probs[: self.pos] = self.policy.log_probs(*steps).reshape(self.pos, -1)
        return _read_only(log_probs)

    def evaluate(self, observations: Any) -> np.ndarray:
        """V of a batch, flat."""
        return to_numpy(self.policy.networks().critic(observations)).ravel().astype(np.float64)

    def values_beyond(self) -> np.ndarray:
        """V(last state) at each step where an episode was cut short, and 0 elsewhere."""
        values = np.zeros(self.rewards.shape)
        if self.cut_off:
            values[tuple(zip(*self.cut_off, strict=True))] = self.evaluate(concatenate(self.cut_off.values()))
        return values

    @property
    def edited(self) -> set[str]:
        """The names of the estimates that someone has changed."""
        return {name for name, array in self._kept.items() if not np.array_equal(array, self._as_computed[name])}

    def _estimates(self) -> dict[str, np.ndarray]:
        """They are computed again when steps, rewards, γ or λ have changed, unless someone has put in their own."""
        basis = self._as_computed
        if basis.get("pos") != self.pos or not (
            (np.array_equal(basis["rewards"], self.rewards) and basis["rates"] == (self.gamma, self.gae_lambda))
            or self.edited
        ):
            values = np.zeros((self.buffer_size + 1, self.n_envs))
            seen = merge_envs(take(self.all_observations, slice(self.pos + 1)))
            values[: self.pos + 1] = self.evaluate(seen).reshape(-1, self.n_envs)
            self._compute(values)
        return self._kept

    def _compute(self, values: np.ndarray) -> None:
        next_values = np.where(self.dones, self.values_beyond(), values[1:])
        advantages = np.asarray(self._model.estimate_advantages(self, values[:-1], next_values))
        if advantages.shape != self.rewards.shape:
            raise ValueError(f"estimate_advantages must give the shape {self.rewards.shape}, got {advantages.shape}")
        self._kept = dict(zip(ESTIMATES, (values[:-1], advantages, advantages + values[:-1]), strict=True))
        self._as_computed = map_arrays(np.copy, self._kept | {"rewards": self.rewards})
        self._as_computed |= {"pos": self.pos, "rates": (self.gamma, self.gae_lambda)}

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        """As SB3's, from the present `rewards` and `values`. The rollout knows its own `dones`."""
        self._compute(np.concatenate([self.values, to_numpy(last_values).reshape(1, -1)]))

    def get(self, batch_size: int | None = None) -> Iterator[Any]:  # type: ignore[override]
        """As SB3's: shuffled batches of tensors."""
        buffer = self.sb3_buffer()
        for name in ("observations", "actions", "log_probs", *ESTIMATES):
            setattr(buffer, name, map_arrays(_like_sb3, getattr(buffer, name), getattr(self, name)))
        buffer.full = self.full
        return buffer.get(batch_size)

    def sb3_buffer(self, kind: type[RolloutBuffer] | None = None, **options: Any) -> RolloutBuffer:
        """An empty buffer of SB3's kind, or of a user's, with room for this rollout."""
        kind = kind or (DictRolloutBuffer if isinstance(self.observation_space, spaces.Dict) else RolloutBuffer)
        spaces_ = (self.observation_space, self.action_space)
        return kind(self.buffer_size, *spaces_, device=self.device, n_envs=self.n_envs, **options)

    def hand_steps_to(self, buffer: RolloutBuffer) -> None:
        """Add the steps that a user's buffer lacks as SB3 would, with γV(last state) in the reward at a time limit."""
        for step in range(buffer.pos, self.pos):
            self._hand_over(step, buffer)

    def _hand_over(self, step: int, buffer: RolloutBuffer) -> None:
        observations, choices, rewards = (
            take(self.all_observations, step),
            self.choices[step],
            self.rewards[step].copy(),
        )
        for env in self.dones[step].nonzero()[0].tolist():
            if (step, env) in self.cut_off:
                rewards[env] += self.gamma * self.evaluate(self.cut_off[step, env])[0]
        starts = self.dones[step - 1] if step else self.first_starts
        values, log_probs = self.evaluate(observations), self.policy.log_probs(self.notes["outputs"][step], choices)
        actions = self.policy.unclipped(choices)
        buffer.add(observations, actions, rewards, starts, th.as_tensor(values).float(), th.as_tensor(log_probs))


def _read_only(array: np.ndarray) -> np.ndarray:
    """A view that raises on writing, because a change to it would never reach the update."""
    view = array.view()
    view.flags.writeable = False
    return view


def _like_sb3(empty: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values.reshape(empty.shape).astype(np.float32 if values.dtype.kind == "f" else values.dtype)
