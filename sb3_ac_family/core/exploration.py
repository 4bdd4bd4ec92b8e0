"""The defaults for exploring, and the novelty bonus.

The bonus leads a policy to new states for as long as the rewards give it nothing to go by. It is added to the weights
of the policy gradient, so no reward, value or logged return holds any of it.
"""

from collections.abc import Callable
from typing import Any

import torch as th

from sb3_ac_family.core.schedules import DefaultSchedule
from sb3_ac_family.core.self_play import plays_itself
from sb3_ac_family.declarations import auto
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, like, merge_envs, namespace, on_device, take
from sb3_ac_family.maths.novelty import count_signals, novelty_advantages
from sb3_ac_family.policies.base import ReadsObservations
from sb3_ac_family.spaces.observations import Observations

FLOOR, SELF_PLAY_FLOOR = DefaultSchedule(0.7, 0.05, 1.0), DefaultSchedule(0.7, 0.5, 1.0)
NOVELTY = DefaultSchedule(2.0, 0.0, 0.75)
ENOUGH_SIGNALS = 100
"""The bonus falls to 0 over so many steps whose rewards tell something."""
DENSE_SHARE = 0.02
"""It ends at once with a rollout in which more than this share of the steps do."""
COMPARED_ROWS = 4096
"""The states of many envs are compared in groups of about this size."""
MOST_FEATURES = 4096
"""A policy that reads more features gets no bonus, which would cost more than its update."""


def _unless_by_the_book(text: str, choose: Callable[[Model], DefaultSchedule]) -> Any:
    """A user who asks for plain SGD wants the textbook's step."""
    return auto(
        f"{text}, or 0 with SGD",
        lambda model: 0.0 if model.policy_kwargs.get("optimizer_class") is th.optim.SGD else choose(model),
    )


def _floor(model: Model) -> DefaultSchedule:
    """A policy that is sure of its moves leaves positions unseen, to which an opponent can lead it."""
    return SELF_PLAY_FLOOR if plays_itself(model) else FLOOR


FALLING_FLOOR = _unless_by_the_book("from 0.7 to 0.05 over the run, or to 0.5 in self-play", _floor)
FADING_NOVELTY = _unless_by_the_book("from 2 to 0 over three quarters of the run", lambda _: NOVELTY)


def note_signals(model: Model) -> None:
    """Count what the rewards of the model's rollout tell."""
    if model._n_signals >= ENOUGH_SIGNALS or not model.value_of(model.novelty_coef):
        return
    rollout, real = model.trajectory, model.policy.distribution.real
    rewards, terminated, choices = rollout.rows((rollout.rewards, rollout.terminated, rollout.choices))
    efforts = (real.executed(choices[:, -len(real.low) :]) ** 2).sum(1) if real else 0 * rewards
    rewards, terminated, efforts = ranks.joined((rewards, terminated, efforts))
    if len(rewards):
        count = count_signals(rewards, terminated, efforts)
        model._n_signals += ENOUGH_SIGNALS if count > max(DENSE_SHARE * len(rewards), 1) else count


def novelty_weight(model: Model) -> float:
    has_bonus = model._n_signals < ENOUGH_SIGNALS and model.policy.features_dim <= MOST_FEATURES
    return model.value_of(model.novelty_coef) * (1 - model._n_signals / ENOUGH_SIGNALS) if has_bonus else 0.0


def with_novelty(model: Model, advantages: Array, observations: Observations) -> Array:
    """Advantages of the shape (steps, envs), plus the bonus in units of their spread."""
    if not (weight := novelty_weight(model)):
        return advantages
    n_steps, n_envs = advantages.shape
    width = max(COMPARED_ROWS // n_steps, 1)
    groups = (take(observations, (slice(None), slice(first, first + width))) for first in range(0, n_envs, width))
    states = (like(_features(model.policy, merge_envs(group)), advantages) for group in groups)
    with ranks.pooling(False):
        bonus = [novelty_advantages(x.reshape(n_steps, -1, x.shape[1]), model.rng) for x in states]
    spread = ranks.root_mean_square(advantages - ranks.mean(advantages)) or model.value_unit
    return advantages + weight * spread * namespace(advantages).concatenate(bonus, axis=1)


def _features(policy: Model, observations: Observations) -> th.Tensor:
    """What the actor's extractor makes of them, which is a vector for any space."""
    actor, extractor = policy.networks().actor, policy.pi_features_extractor
    chunks = (on_device(take(observations, rows), policy.device) for rows in actor.spans(observations))
    with th.no_grad():
        return th.cat([ReadsObservations.extract_features(policy, x, extractor).flatten(1) for x in chunks])
