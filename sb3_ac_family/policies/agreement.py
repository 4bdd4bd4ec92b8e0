"""Checking that a user's policy class acts, trains and predicts by one function."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_ac_family.maths.arrays import leaves, map_arrays, on_host, to_numpy
from sb3_ac_family.spaces.parts import Actions

INNER_METHODS = ("get_distribution", "predict_values", "extract_features", "_get_action_dist_from_latent")
OUTER_METHODS = ("forward", "evaluate_actions", "_predict", "predict", "obs_to_tensor")
"""A policy that overrides one of these may compute something other than its layers in sequence."""


def require_one_function(policy: Any, observations: Any) -> None:
    """Refuse a policy whose methods disagree with the distribution that is trained, on a batch from the env."""
    if observations is None or not any(map(policy.overrides, INNER_METHODS + OUTER_METHODS)):
        return
    policy.networks()  # A policy with memory refuses any override here.
    policy.set_training_mode(False)
    observations = on_host(observations)
    tensors = map_arrays(lambda part: th.as_tensor(part, device=policy.device), policy.encode(observations))
    try:
        with th.no_grad():
            for deterministic in (True, False):
                _compare(policy, observations, tensors, deterministic)
    except TypeError as error:
        raise ValueError(f"{type(policy).__name__} has other arguments than an ActorCriticPolicy: {error}") from error


def _compare(policy: Any, observations: Any, tensors: Any, deterministic: bool) -> None:
    def with_same_draws(function: Callable[[], Any]) -> Any:
        with th.random.fork_rng([policy.device] if policy.device.type == "cuda" else []):
            return function()

    def require(method: str, found: Any, wanted: Any) -> None:
        found, wanted = (to_numpy(array).ravel() for array in (found, wanted))
        if found.shape != wanted.shape or not np.allclose(found, wanted, rtol=1e-5, atol=1e-6):
            raise ValueError(
                f"{type(policy).__name__}.{method} disagrees with the distribution that training would improve, so the "
                "model would learn one policy and use another. Make the change in a features extractor or in "
                "_get_action_dist_from_latent, or alike in forward, evaluate_actions and _predict."
            )

    actions = with_same_draws(lambda: policy.acting_distribution(tensors).get_actions(deterministic))
    distribution = policy.acting_distribution(tensors)
    log_probs = distribution.log_prob(actions)
    outputs = to_numpy(policy.outputs_of(distribution))
    if not policy.action_codec.is_box and deterministic:
        require("get_distribution", actions, policy.unclipped(policy.distribution.sample(outputs, 0 * outputs)))
    require("forward", with_same_draws(lambda: policy.forward(tensors, deterministic))[0], actions)
    require("evaluate_actions", policy.evaluate_actions(tensors, actions)[1], log_probs)

    # An untrained policy's greedy actions say little, so what predict left in the distribution is compared too.
    executed = to_numpy(actions).reshape(-1, *(policy.action_space.shape or ()))
    if policy.action_codec.is_box:
        space: Any = policy.action_space
        executed = np.clip(policy.unscale_action(executed) if policy.squash_output else executed, space.low, space.high)
    seen_masks, policy.seen_masks = policy.seen_masks, None  # The methods are compared without masks.
    try:
        predicted, _ = with_same_draws(lambda: policy.predict(observations, deterministic=deterministic))
    finally:
        policy.seen_masks = seen_masks
    if isinstance(predicted, Actions):
        decoded = policy.action_codec.decode(to_numpy(actions))
        predicted, executed = (np.concatenate(leaves(own.parts), axis=None) for own in (predicted, decoded))
    require("predict", predicted, executed.astype(predicted.dtype))
    if distribution is policy.action_dist:
        require("predict", policy.outputs_of(distribution), outputs)
