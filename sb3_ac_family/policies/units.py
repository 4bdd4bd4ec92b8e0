"""Moving an actor-critic policy's standard units toward those of the data, without moving the policy far.

New statistics change what the first layers see. Rescaling those layers can undo that, but then they keep for ever the
scale of the first, narrow data, and saturate. So they are rescaled only as far as a bound on the KL divergence needs.
"""

import math
from typing import Any

import torch as th
from torch import nn

from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, PolicyInputs, observations_of, precise
from sb3_ac_family.maths.sequences import thinned
from sb3_ac_family.nets.units import Standardized, first_standardized, input_weights
from sb3_ac_family.nets.value_units import ValueHead, ValueUnit
from sb3_ac_family.policies.actor_critic import MlpPolicy
from sb3_ac_family.spaces.observations import Observations

JUDGED_ROWS, POOLED_ROWS = 512, 16_384
BATCH_SHARES = (1.0, 1 / 2, 1 / 8, 1 / 32, 1 / 128)
"""The shares of its usual weight that a batch is given in turn, until the policy stays within its limit."""


def follow_returns(policy: MlpPolicy, returns: Array) -> None:
    """Move the unit of value toward the size of these returns. V stays as it is."""
    if isinstance(head := policy.value_net, ValueHead):
        unit = ValueUnit([head])
        unit.follow(unit.size_of(returns), head.n_batches)


def follow_observations(policy: MlpPolicy, observations: Observations, drift_kl: float, limit_kl: float) -> None:
    """Move the observations' statistics toward those of a batch.

    The policy may change by `drift_kl` rather than have its first layers rescaled. Where inputs were compressed, no
    rescaling is exact, and the statistics move only as far as `limit_kl` allows.
    """
    policy.n_unit_batches += 1
    first_layers = _first_layers(policy)
    if not first_layers:
        return
    if ranks.size() > 1:
        observations = ranks.joined(_without_masks(thinned(observations, POOLED_ROWS / ranks.size())))
    judged = thinned(observations, JUDGED_ROWS)
    actor = policy.networks().actor
    outputs = precise(actor(judged))
    readers = [(*layers, *own.entity_readers().values()) for own, layers in first_layers.items() if layers]
    weights = [p.detach() for layers in readers for layer in layers for p in layer.parameters()]
    moving = weights + [buffer for standardized in first_layers for buffer in standardized.scalers.buffers()]
    before = [tensor.clone() for tensor in moving]

    def set_weights_and_measure(drift: float) -> float:
        """A drift of 0 keeps the layers' outputs, and 1 their weights. Returns the policy's KL divergence."""
        for weight, keeps_outputs, keeps_weights in zip(weights, rescaled, before, strict=False):
            weight.copy_(keeps_weights if drift == 1 else th.lerp(keeps_outputs, keeps_weights, drift))
        return float(policy.distribution.kl(outputs, precise(actor(judged))).mean())

    for share in BATCH_SHARES:
        for tensor, old in zip(moving, before, strict=True):
            tensor.copy_(old)
        for standardized, layers in first_layers.items():
            standardized.observe(observations_of(observations), layers, share=share)
        rescaled = [weight.clone() for weight in weights]
        if not weights or (kl := set_weights_and_measure(1.0)) <= drift_kl:
            return
        # The divergence is about quadratic in the drift, and 0.9 is a margin.
        if (
            set_weights_and_measure(0.9 * math.sqrt(drift_kl / kl)) <= drift_kl
            or set_weights_and_measure(0) <= limit_kl
        ):
            return


def _without_masks(inputs: Any) -> Any:
    """Some ranks may have had none."""
    if type(inputs) is not PolicyInputs:
        return inputs
    kept = PolicyInputs({name: part for name, part in inputs.items() if name != "forbidden"})
    return kept if len(kept) > 1 else kept["observations"]


def _first_layers(policy: MlpPolicy) -> dict[Standardized, set[nn.Module]]:
    """The statistics that may move, each with the layers that read it in networks whose last layer is no longer 0.

    A network that is frozen, or was trained elsewhere before there were statistics, keeps the inputs that it has.
    """
    found: dict[Standardized, set[nn.Module]] = {}
    for name, (extractor, hidden, last) in policy.branches().items():
        modules: list[Any] = [*extractor.modules(), *hidden.modules(), last]
        standardized = first_standardized(extractor)
        if standardized and standardized.scalers:
            inside, layers = set(standardized.modules()), found.setdefault(standardized, set())
            if next(last.parameters()).any():
                modules.insert(len(list(extractor.modules())), policy.first_layer(name))
                layers.add(
                    next(part for part in modules if isinstance(part, nn.Linear | nn.LSTM) and part not in inside)
                )
    return {
        standardized: layers
        for standardized, layers in found.items()
        if all(input_weights(layer)[0].requires_grad for layer in layers) and (standardized.has_begun or not layers)
    }
