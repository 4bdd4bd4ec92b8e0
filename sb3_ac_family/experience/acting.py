"""How an actor-critic policy acts during a rollout, and what it notes for the update."""

import numpy as np
import torch as th

from sb3_ac_family.experience.collector import ActFunction
from sb3_ac_family.experience.rollout import Rollout
from sb3_ac_family.kernels import acting as kernels
from sb3_ac_family.maths.arrays import Array, like, to_numpy
from sb3_ac_family.maths.distributions import NEVER, Categorical, Distribution, Gaussian, Mixed
from sb3_ac_family.nets.columns import Columns
from sb3_ac_family.nets.compiled import CompiledNetwork
from sb3_ac_family.spaces.observations import Observations

WIDEST_INPUT = 4096
"""Wider features are not worth the copy that the kernel needs of them."""
NO_UNITS, NOTHING_FORBIDDEN = np.zeros((0, 7), np.int64), np.zeros((0, 0), bool)


def sampling_actor(rollout: Rollout, rng: np.random.Generator) -> ActFunction:
    """Samples by noise that is drawn for the whole rollout at once."""
    policy = rollout.policy
    actor, distribution, decode = policy.networks().actor, policy.distribution, policy.decode
    if len(rollout.noise) < rollout.buffer_size:
        noise = distribution.noise(rng, (rollout.buffer_size, rollout.n_envs))
        rollout.noise = rollout.own(noise)
    if type(actor) is CompiledNetwork and _suits_the_kernel(rollout, actor):
        return _compiled_actor(rollout, actor)
    own = to_numpy if rollout.tensor_device is None else th.as_tensor

    def act(observations: Observations, masks: Array | None) -> tuple[Array, Array]:
        if policy.memory_size:
            outputs, memory = policy.advance(observations, rollout.memory_before(rollout.pos))
            rollout.note("memory", own(memory))
        else:
            outputs = actor.compute(observations)
        outputs = own(outputs)
        if (forbidden := _note_masks(rollout, observations, masks)) is not None:
            outputs = distribution.restricted(outputs, forbidden)
        rollout.note("outputs", outputs)
        choices = distribution.sample(outputs, rollout.noise[rollout.pos])
        return choices, decode(choices)

    return act


def _edges(distribution: Distribution) -> np.ndarray:
    """Between the groups of logits."""
    return getattr(getattr(distribution, "discrete", distribution), "edges", np.zeros(1, np.int64))


def _suits_the_kernel(rollout: Rollout, actor: CompiledNetwork) -> bool:
    """The kernel knows three distributions and takes one chunk. It trusts the widths of the rollout's arrays."""
    distribution, width = rollout.policy.distribution, actor.heads[0].n_out
    is_known = type(distribution) in (Categorical, Gaussian, Mixed)
    if not is_known or actor.width > WIDEST_INPUT or rollout.n_envs > actor.chunk_rows(None):
        return False
    rollout.note("outputs", np.zeros((rollout.n_envs, width), np.float32), slice(0))  # This only allocates them.
    edges, n_reals = _edges(distribution), rollout.choices.shape[2] - len(_edges(distribution)) + 1
    return width == rollout.notes["outputs"].shape[2] == rollout.noise.shape[2] + n_reals == edges[-1] + 2 * n_reals


def _compiled_actor(rollout: Rollout, actor: CompiledNetwork) -> ActFunction:
    """What `sampling_actor` does, in one call of a kernel."""
    policy, n_envs, (head,), features = rollout.policy, rollout.n_envs, actor.heads, actor.features
    x, work = np.zeros((n_envs, head.n_in)), np.empty((n_envs, head.n_columns), np.float32)
    units, write = NO_UNITS, lambda observations: np.copyto(x, features(observations))
    if isinstance(features, Columns) and features.width == head.n_in:  # The kernel standardises too.
        units, write = features.units, features.writer(x)
    options, reals = (np.empty(rollout.choices.shape[1:], kind) for kind in (np.int64, np.float32))
    choices, edges, decode = reals if policy.distribution.real else options, _edges(policy.distribution), policy.decode

    def act(observations: Observations, masks: Array | None) -> tuple[Array, Array]:
        write(observations)
        forbidden = _note_masks(rollout, observations, masks)
        forbidden = NOTHING_FORBIDDEN if forbidden is None else np.ascontiguousarray(forbidden)
        noise, outputs = rollout.noise, rollout.notes["outputs"]
        kernels.act(head.table, units, x, work, forbidden, edges, noise, outputs, rollout.pos, NEVER, options, reals)
        return choices, decode(choices)

    return act


def _note_masks(rollout: Rollout, observations: Observations, masks: Array | None) -> Array | None:
    """Returns what they forbid."""
    if masks is None:
        if "forbidden" in rollout.notes:
            rollout.notes["forbidden"][rollout.pos] = False
        return None
    rollout.note("forbidden", forbidden := ~masks)
    if rollout.policy.seen_masks is None:
        rollout.policy.note_masks(observations, masks)
    return forbidden


def sde_actor(rollout: Rollout, sample_freq: int) -> ActFunction:
    """Explores by gSDE, whose noise is drawn again at the rollout's start and every `sample_freq` steps."""
    policy = rollout.policy
    policy.networks()

    def act(observations: Observations, masks: None) -> tuple[Array, Array]:
        is_due = rollout.pos == 0 or (sample_freq > 0 and rollout.pos % sample_freq == 0)
        outputs, choices = (like(part, rollout.choices) for part in policy.sample_with_sde(observations, is_due))
        rollout.note("outputs", outputs)
        return choices, policy.decode(choices)

    return act
