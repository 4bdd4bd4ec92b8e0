"""How an actor-critic policy acts during a rollout, and what it notes for the update."""

import numpy as np
import torch as th

from sb3_ac_family.experience.collector import ActFunction
from sb3_ac_family.experience.rollout import Rollout
from sb3_ac_family.maths.arrays import Array, like, to_numpy
from sb3_ac_family.spaces.observations import Observations


def sampling_actor(rollout: Rollout, rng: np.random.Generator) -> ActFunction:
    """Samples by noise that is drawn for the whole rollout at once."""
    policy = rollout.policy
    actor, distribution, decode = policy.networks().actor, policy.distribution, policy.decode
    if len(rollout.noise) < rollout.buffer_size:
        noise = distribution.noise(rng, (rollout.buffer_size, rollout.n_envs))
        rollout.noise = noise if rollout.tensor_device is None else th.as_tensor(noise, device=policy.device)
    own = to_numpy if rollout.tensor_device is None else th.as_tensor

    def act(observations: Observations, masks: Array | None) -> tuple[Array, Array]:
        if policy.memory_size:
            outputs, memory = policy.advance(observations, rollout.memory_before(rollout.pos))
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


def sde_actor(rollout: Rollout, sample_freq: int) -> ActFunction:
    """Explores by gSDE, whose noise is drawn again at the rollout's start and every `sample_freq` steps."""
    policy = rollout.policy
    policy.networks()

    def act(observations: Observations, masks: None) -> tuple[Array, Array]:
        if rollout.pos == 0 or (sample_freq > 0 and rollout.pos % sample_freq == 0):
            with th.no_grad():
                policy.reset_noise(rollout.n_envs)
        outputs, choices = (like(part, rollout.choices) for part in policy.sample_with_sde(observations))
        rollout.note("outputs", outputs)
        return choices, policy.decode(choices)

    return act
