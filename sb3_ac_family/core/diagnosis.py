"""What a run tells its user about its health: statistics for the log, and warnings at the end of `learn`."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.maths.arrays import (
    Array,
    like,
    merge_envs,
    namespace,
    on_device,
    on_host,
    precise,
    root_mean_square,
    take,
)
from sb3_ac_family.nets.units import first_standardized
from sb3_ac_family.spaces.flat import PRESENT

FEWEST_STEPS, FEWEST_UPDATES, FEWEST_SAMPLED = 2000, 4, 100
"""Less than this is no evidence."""
SAMPLED_ROWS, STEPS_PER_SAMPLED_ROW = 64, 32
OFTEN_CLIPPED = 0.01


@dataclass
class Diagnosis(PlainData):
    """The facts that make a result doubtful, over all that a model has learned from.

    A part of the observations goes by its key, or by "" if it is the only one.
    """

    n_steps: int = 0
    constant_reward: float | None = None
    rewards_vary: bool = False
    constant_parts: dict[str, np.ndarray] | None = None
    """The parts that have had one value so far, with that value."""
    next_sample: int = 0
    n_sampled: int = 0
    n_clipped: dict[str, np.ndarray] = field(default_factory=dict)
    n_updates: int = 0
    n_skipped: int = 0
    told: list[str] = field(default_factory=list)

    def observe(self, model: Model) -> None:
        """Look at the model's trajectory. Once everything has varied, this costs next to nothing."""
        steps = model.trajectory
        self.n_steps += steps.n_steps * steps.n_envs
        is_due = self.n_steps >= self.next_sample
        if not steps.pos or (self.rewards_vary and self.constant_parts == {} and not is_due):
            return
        observations = take(steps.all_observations, slice(steps.pos + 1))
        parts = merge_envs(observations if isinstance(observations, dict) else {"": observations})
        if not self.rewards_vary:
            self._observe_rewards(steps)
        if self.constant_parts is None:
            inputs = (key for key in parts if not key.endswith((PRESENT, "action_mask")))
            self.constant_parts = {key: np.array(on_host(parts[key][0])) for key in inputs}
        self.constant_parts = {
            key: value for key, value in self.constant_parts.items() if (parts[key] == like(value, parts[key])).all()
        }
        if is_due:
            self._count_clipped(model.policy, parts, (steps.pos + 1) * steps.n_envs)

    def _observe_rewards(self, steps: Any) -> None:
        """Where episodes terminate, a constant other than 0 still makes their returns differ."""
        columns = (steps.rewards, steps.terminated, steps.notes.get("idle", steps.dones & ~steps.dones))
        rewards, terminated, idle = take(columns, slice(steps.pos))
        if len(rewards := rewards[~idle]):
            first = self.constant_reward = float(rewards[0]) if self.constant_reward is None else self.constant_reward
            self.rewards_vary = bool((rewards != first).any() or (first and terminated[~idle].any()))

    def _count_clipped(self, policy: Any, parts: dict[str, Array], n_rows: int) -> None:
        rows = range(0, n_rows, math.ceil(n_rows / SAMPLED_ROWS) | 1)
        self.next_sample = self.n_steps + len(rows) * STEPS_PER_SAMPLED_ROW
        if not (standardized := first_standardized(policy)) or not standardized.has_begun:
            return
        self.n_sampled += len(rows)
        scaler: Any
        for key, scaler in zip(standardized.keys, standardized.scalers, strict=True):
            if (part := parts[key or ""][:: rows.step]).shape[1:] == scaler.mean.shape:  # A set's padding is no input.
                with th.no_grad():
                    clipped = scaler(on_device(part, scaler.mean.device)).abs() >= scaler.limits[1]
                self.n_clipped[key or ""] = self.n_clipped.get(key or "", 0) + on_host(clipped.sum(0))

    def count_update(self, is_skipped: bool) -> None:
        self.n_updates, self.n_skipped = self.n_updates + 1, self.n_skipped + is_skipped

    @classmethod
    def joined(cls, workers: list["Diagnosis"]) -> "Diagnosis":
        """What any of A3C's workers has seen vary, with the counts of the first."""
        first = workers[0]
        first.rewards_vary = any(own.rewards_vary or own.constant_reward != first.constant_reward for own in workers)
        first.constant_parts = first.constant_parts and {
            key: value
            for key, value in first.constant_parts.items()
            if all(np.array_equal((own.constant_parts or {}).get(key, ()), value) for own in workers)
        }
        return first

    def warn(self, model: Model) -> None:
        """Once for each fact."""
        for fact, advice in self._doubts(model) if self.n_steps * model.n_ranks >= FEWEST_STEPS else ():
            if fact not in self.told:
                self.told.append(fact)
                warnings.warn(f"{type(model).__name__} may not have learned: {fact}. {advice}", stacklevel=3)

    def _doubts(self, model: Model) -> list[tuple[str, str]]:
        doubts, space = [], model.policy.observation_space
        if not self.rewards_vary and self.constant_reward is not None:
            fact = f"every reward was {self.constant_reward:g}"
            advice = "Check what `step` returns. If the goal is rare, learn for longer, or reward progress toward it."
            doubts.append((fact + (", and no episode terminated" if self.constant_reward else ""), advice))
        elif self.n_updates >= FEWEST_UPDATES and 2 * self.n_skipped > self.n_updates:
            advice = "See train/step_skipped. Raise cg_damping, or lower target_kl."
            doubts.append(("most steps of the actor were skipped", advice))
        for key in self.constant_parts or ():
            if not (isinstance(part := space[key] if key else space, spaces.Discrete) and part.n == 1):
                advice = "Check that `step` returns the new state, or leave out an input that is meant to be constant."
                doubts.append((f"{_name(key)} never varied", advice))
        for key, counts in self.n_clipped.items() if self.n_sampled >= FEWEST_SAMPLED else ():
            if places := np.argwhere(counts > OFTEN_CLIPPED * self.n_sampled)[:3].tolist():
                advice = "If that marks a missing value, give the mark an input of its own. Else take its logarithm."
                names = ", ".join(f"{_name(key)}{place}" for place in places)
                doubts.append((f"{names} was often clipped as an outlier", advice))
        return doubts


def _name(key: str) -> str:
    return f"observation[{key!r}]" if key else "observation"


def describe_policy(rollout: Any) -> dict[str, float]:
    distribution, outputs = rollout.policy.distribution, rollout.rows(rollout.notes["outputs"])
    entropy = float(distribution.entropy(outputs).mean())
    stats = {"entropy": entropy, "entropy_loss": -entropy}
    if distribution.real:
        stats["std"] = float(namespace(outputs).exp(distribution.real.split(outputs)[1]).mean())
    return stats


def describe_critic(values: Array, targets: Array) -> dict[str, float]:
    errors = precise(targets) - values
    spread, left = (root_mean_square(x - x.mean()) for x in (precise(targets), errors))
    explained = 1 - (left / spread) ** 2 if spread else math.nan
    return {"value_loss": root_mean_square(errors) ** 2, "explained_variance": explained}
