"""Fitting an actor-critic policy's V to the returns of a teacher's steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ac_family.imitation.fitting import fit
from sb3_ac_family.imitation.steps import Steps
from sb3_ac_family.maths.arrays import root_mean_square, to_numpy
from sb3_ac_family.maths.returns import discounted_sum
from sb3_ac_family.maths.robust import has_free_level, reward_bounds, with_extremes
from sb3_ac_family.nets.value_units import ValueUnit
from sb3_ac_family.policies.units import follow_returns


def fit_values(policy: Any, steps: Steps, gamma: float, rng: np.random.Generator, on_pass: Callable[[], Any]) -> None:
    """Where an episode was cut, the rest is first taken at the mean reward, and then at the V that this gives."""
    rewards, is_cut = (
        steps.rewards.clip(*reward_bounds(with_extremes((), steps.rewards))),
        steps.last & ~steps.terminated,
    )
    inputs, held_out, is_endless = (
        steps.inputs(policy.memory_size),
        steps.held_out(rng),
        has_free_level(steps.terminated, gamma),
    )
    networks = policy.networks()
    critic = networks.apart(networks.critic, networks.actor)

    def values() -> np.ndarray:
        return to_numpy(networks.critic(critic.own(inputs))).ravel()

    def loss(outputs: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return root_mean_square(errors := (outputs - targets[:, None]) / unit) ** 2, 2 * errors / unit

    beyond = np.full(len(rewards), rewards.mean() / (1 - gamma) if is_endless else 0.0)
    for attempt in range(1 + is_cut.any()):
        beyond = values() if attempt else beyond
        returns = discounted_sum(rewards + gamma * beyond * is_cut, gamma * ~steps.last)
        if is_endless and policy.standardize:
            ValueUnit([policy.value_net]).shift(float(returns.mean() - values().mean()))
        follow_returns(policy, returns)
        unit = float(getattr(policy.value_net, "unit", 1.0))
        fit(critic, inputs, returns, held_out, loss, rng, on_pass)
