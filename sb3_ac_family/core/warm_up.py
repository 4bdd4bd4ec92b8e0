"""The first steps of an algorithm with a replay buffer, whose actions are random and which no update follows."""

import numpy as np
from gymnasium import spaces

from sb3_ac_family.experience.collector import Model

SHARE_OF_RUN, SHORTEST = 1 / 8, 200


def length(model: Model) -> float:
    """`learning_starts`, but its default must not swallow a small budget."""
    if "learning_starts" not in model._automatic:
        return model.learning_starts
    return min(model.learning_starts, max(SHARE_OF_RUN * model._total_timesteps, SHORTEST))


def acts_at_random(model: Model, learning_starts: int) -> bool:
    """A short `learn` shortens the default warm-up. Later calls act at random until the run has had its share."""
    horizon = model._horizon
    if "learning_starts" in model._automatic and horizon.least_length:
        whole = min(model.learning_starts, SHARE_OF_RUN * horizon.length(model._total_timesteps))
        if horizon.earlier_steps + model.num_timesteps <= whole:
            return True
    return model._n_updates == 0 and model.num_timesteps <= learning_starts


def has_enough_to_train(model: Model) -> bool:
    """Counted in the buffer, so that a model loaded without its buffer is not fitted to its first few steps."""
    buffer, needed = model.replay_buffer, length(model)
    if buffer.size() * buffer.n_envs * model.n_ranks > needed:
        return True
    return buffer.full and (model._n_updates > 0 or model._horizon.earlier_steps + model.num_timesteps > needed)


def random_actions(model: Model, n_envs: int) -> np.ndarray:
    """Uniform draws. The noise of many actions adds up and throws a body over, so their range is smaller.

    That of a single action cancels out and leads nowhere, so it is held for ten steps on average.
    Two or three are held for less.
    """
    size = spaces.flatdim(model.action_space)
    return model.held(model.rng.uniform(-1, 1, (n_envs, size)) * min(2 / size, 1) ** 0.5, 1 - size**2 / 10)
