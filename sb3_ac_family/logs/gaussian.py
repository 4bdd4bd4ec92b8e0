"""A Gaussian policy's density at real-valued actions, which the env may have clipped."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from scipy import special

from sb3_ac_family.inputs.models import inputs_of
from sb3_ac_family.logs import cells
from sb3_ac_family.logs.reading import Log
from sb3_ac_family.logs.targets import answers_of, model_batches
from sb3_ac_family.mdp.policies import is_model

AT_BOUND = 1e-6
"""As a share of the bound's size. A text file may round the last digits."""


def is_real_box(space: Any) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def density(mean: np.ndarray, std: np.ndarray, actions: np.ndarray, space: Any) -> np.ndarray:
    """For each row. A number at a bound counts with the chance of all the samples that are clipped to it.

    One beyond a bound is a sample from before the clipping, and has its plain density.
    """
    z, (low, high) = (actions - mean) / std, (np.ravel(bound).astype(float) for bound in (space.low, space.high))
    logs = -(z**2) / 2 - np.log(std * np.sqrt(2 * np.pi))
    for bound, sign in ((low, 1), (high, -1)):
        logs = np.where(np.isclose(actions, bound, AT_BOUND, 0), special.log_ndtr(sign * z), logs)
    return np.exp(logs.sum(axis=1))


def require_plain_gaussian(model: Any) -> None:
    policy = model.policy
    if not hasattr(policy, "get_distribution") or policy.squash_output or model.use_sde:
        raise ValueError(
            f"With real actions, a log needs a policy that draws each from a Gaussian of its own and clips it, as NPG "
            f"and PPO do without gSDE. This {type(model).__name__} does not."
        )


def normal_of(policy: Any, tensors: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean and σ, in the env's units."""
    if hasattr(policy, "lstm_actor"):
        raise ValueError("A recurrent policy depends on its history, not on one observation. Use evaluate_policy.")
    with th.no_grad():
        normal = policy.get_distribution(tensors).distribution
    return normal.loc.double().cpu().numpy(), normal.scale.double().cpu().numpy()


def target_densities(policy: Any, log: Log, space: Any) -> np.ndarray:
    """π(a | s) for each step of the log."""
    actions = cells.flat(log.actions_in(space))
    if is_model(policy):
        require_plain_gaussian(policy)
        policy.policy.set_training_mode(False)
        batches = (inputs_of(policy).normalize(batch) for _, batch in model_batches(policy, log))
        rows = np.vstack([np.hstack(normal_of(policy.policy, policy.policy.obs_to_tensor(own)[0])) for own in batches])
    elif callable(policy):
        rows = answers_of(lambda observation: _as_pair(policy(observation), actions.shape[1]), log, "target_policy")
    else:
        raise ValueError("With real actions, target_policy is a model, or a function that returns (mean, std).")
    mean, std = np.hsplit(rows, 2)
    log.refuse_states(
        ~(np.isfinite(rows).all(axis=1) & (std > 0).all(axis=1)), "for which target_policy has no σ above 0"
    )
    return density(mean[log.states], std[log.states], actions, space)


def _as_pair(answer: Any, size: int) -> list[np.ndarray]:
    if not (isinstance(answer, tuple) and len(answer) == 2 and np.size(answer[0]) == size):
        raise ValueError(f"target_policy must return the tuple (mean, std) of {size} real actions, got {answer!r}.")
    return [np.broadcast_to(np.ravel(part), size) for part in answer]
