"""Giving a model its inputs in the units that it learned in, or refusing to."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.inputs.wrappers import (
    CLOSED,
    IN_EACH_ENV,
    RawInputs,
    could_be_gymnasiums,
    give_statistics,
    raw_inputs,
)
from sb3_ac_family.maths.arrays import leaves

Env = TypeVar("Env")


def followed(model: Any, is_learning: bool = False) -> RawInputs | None:
    """What a model is to remember of its env's wrappers, or None if that is unknown. It may be one of SB3's."""
    known, steps = getattr(model, "_raw_inputs", None), model.num_timesteps
    if model.env is None:
        return known
    is_settled = known is not None and known.steps is not None and steps > 0 and not is_learning
    # Asking each env stops A3C's workers, so it is done only if a normaliser was seen there, or nothing is known yet.
    had_any = known is not None and (known.normalizer == IN_EACH_ENV or known.obstacle is not None)
    asks = had_any or not is_settled
    now = replace(raw_inputs(model.get_env() if asks else model.env, asks), steps=steps)
    if known is not None and known.steps == steps and now.obstacle == CLOSED:
        return known
    if is_learning or now.normalized or now.obstacle:
        return now
    if known is not None:
        return replace(known, steps=steps) if is_settled else known
    return None if _may_have_been_normalized(model) else now


def inputs_of(model: Any) -> RawInputs:
    """The way from raw observations to those that `model.predict` takes."""
    inputs, name = followed(model) if hasattr(model, "env") else RawInputs(), type(model).__name__
    is_ours = hasattr(model, "_raw_inputs")
    if inputs is None and _may_have_been_normalized(model):
        raise ValueError(
            f"This {name} may have learned under VecNormalize or NormalizeObservation, and its file has no statistics. "
            f"Load it with the env that it learned in: {name}.load(path, env=VecNormalize.load(statistics, env)), or "
            "with the plain env if there was no normaliser."
        )
    inputs = inputs or RawInputs()
    if inputs.obstacle:
        raise ValueError(f"This {name} cannot be given raw observations, because its env has {inputs.obstacle}.")
    if inputs.is_new and model.num_timesteps and not is_ours:
        raise ValueError(
            f"This {name} has learned, but {inputs.normalizer} has no statistics. Give it those that the model learned "
            "under, as VecNormalize.load does."
        )
    return inputs


def _may_have_been_normalized(model: Any) -> bool:
    """For a model whose file holds no statistics: one of SB3's, or ours in format 1."""
    space, is_ours = model.observation_space, hasattr(model, "_raw_inputs")
    if model.get_vec_normalize_env() is not None or not model.num_timesteps:
        return False
    if model._last_original_obs is None:  # SB3 fills it under VecNormalize, and in an off-policy class always.
        return model.env is None and not is_ours and could_be_gymnasiums(space)
    if isinstance(model, OffPolicyAlgorithm) and model.env is not None and not is_ours:
        return False
    if model._last_obs is not None:
        return any(part.dtype == np.float32 for part in leaves(model._last_obs))  # The type that VecNormalize gives.
    return isinstance(space, spaces.Box | spaces.Dict)


def observes(model: Any, space: spaces.Space) -> bool:
    """Whether these are the model's raw observations. A normaliser may declare other bounds and another type."""
    own = model.observation_space
    return own == space or (own.shape == space.shape and None in inputs_of(model).normalized)


def require_same_units(learned: RawInputs | None, env: VecEnv | None) -> None:
    """Refuse an env that would give weights other inputs than they learned on. Any real statistics are accepted."""
    if learned is None or env is None or not (learned.normalized or learned.steps):
        return
    now = raw_inputs(env)
    if CLOSED in (learned.obstacle, now.obstacle):
        return
    if not learned.normalized and now.normalized:
        raise ValueError(f"This model learned on observations as they are, and this env has {now.normalizer}.")
    if learned.normalized.keys() != now.normalized.keys() or (now.is_new and not _agree(learned, now)):
        fault = "has no statistics in its normaliser" if now.is_new else "does not normalise the same observations"
        raise ValueError(
            f"This model learned under {learned.normalizer}, and this env {fault}. Wrap the env as in training, and "
            "pass restore_normalization(model, env), with the model loaded without an env."
        )


def _agree(first: RawInputs, second: RawInputs) -> bool:
    return all(
        mean.shape == second.normalized[key][0].shape and np.allclose((mean, std), second.normalized[key][:2])
        for key, (mean, std, _) in first.normalized.items()
    )


def restore_normalization(model: Any, env: Env) -> Env:
    """Write the statistics that a model learned under into the normaliser of `env`, and return `env`.

    Args:
        model: A model of this package, which may have been loaded without an env.
        env: An env of any kind, with a `VecNormalize` or one of Gymnasium's `NormalizeObservation`, as in training.
    """
    learned, wrapped = followed(model), model._wrap_env(env, 0, False)
    if learned is None or not learned.normalized:
        raise ValueError("This model has no statistics of a normaliser.")
    now = raw_inputs(wrapped)
    if any("second normaliser" in (inputs.obstacle or "") for inputs in (learned, now)):
        raise ValueError("A model keeps the statistics of only one normaliser, and there are two.")
    shapes = [{key: mean.shape for key, (mean, _, _) in inputs.normalized.items()} for inputs in (learned, now)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"This model learned under {learned.normalizer}. Wrap the env as it was in training.")
    give_statistics(wrapped, learned, max(model.num_timesteps, wrapped.num_envs + 1))
    return env
