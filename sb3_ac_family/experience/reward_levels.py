"""What keeps a policy gradient's critic in step with its rewards: values at their level, and no lone huge one."""

from collections.abc import Iterator
from contextlib import contextmanager

from sb3_ac_family.experience.collector import Model
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.robust import (
    has_free_level,
    is_new_level,
    is_off_centre,
    mean_and_spread,
    reward_bounds,
    with_extremes,
)
from sb3_ac_family.nets.value_units import ValueUnit


def needs_centring(model: Model) -> bool:
    """Whether the policy's first rewards lie far from 0, or later ones far from those before them."""
    rollout, policy = model.trajectory, model.policy
    if not policy.standardize or ranks.total(bool(rollout.edited)) or not model.value_of(model.lr_schedule):
        return False
    rewards, terminated = ranks.joined(rollout.rows((rollout.rewards, rollout.terminated)))
    are_first = policy.needs_first_units or (model.imitation and policy.needs_value_unit)
    return has_free_level(terminated, model.rollout_buffer.gamma) and (
        is_off_centre(rewards) if are_first else is_new_level(model._extreme_rewards, rewards)
    )


def centre_values(model: Model) -> float:
    """Add to V the constant that a critic would need many updates to learn, and return it.

    The mean TD error is then one standard deviation of the rewards below 0, so that V errs on the high side.
    """
    rollout, γ, model._extreme_rewards = model.trajectory, model.rollout_buffer.gamma, ()
    rewards, values, next_values = ranks.joined(rollout.rows((rollout.rewards, *rollout.present_values())))
    mean, spread = mean_and_spread(rewards)
    δ = mean + float((γ * next_values - values).mean())
    return ValueUnit([model.policy.value_net]).shift((δ + spread) / (1 - γ))


@contextmanager
def rewards_limited(model: Model) -> Iterator[None]:
    """For the block, a lone huge reward of the rollout is clipped. It would swamp the critic and the optimiser."""
    rollout, raw = model.trajectory, model.trajectory.rewards
    if model.policy.standardize:
        model._extreme_rewards = with_extremes(model._extreme_rewards, ranks.joined(rollout.rows(raw)))
        rollout.rewards = raw.clip(*reward_bounds(model._extreme_rewards))
    try:
        yield
    finally:
        rollout.rewards = raw
