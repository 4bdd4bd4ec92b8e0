"""Steps in the env, each labelled with what the teacher would do there."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from sb3_ac_family import checks
from sb3_ac_family.adapters.choice import adapter_for
from sb3_ac_family.adapters.masks import plain
from sb3_ac_family.imitation.steps import Steps
from sb3_ac_family.inputs.models import inputs_of
from sb3_ac_family.inputs.wrappers import raw_inputs
from sb3_ac_family.maths.arrays import copied, map_arrays, merge_envs, select, take
from sb3_ac_family.spaces.flat import FlatDict
from sb3_ac_family.spaces.parts import Actions
from sb3_ac_family.spaces.structure import leaves_of, nested, original_of, part_at

Player = Callable[[Any, np.ndarray, np.ndarray | None], np.ndarray]
"""From a batch of observations, the starts of episodes and the masks, to choices."""


def player_of(teacher: Any, model: Any, deterministic: bool = True) -> Player:
    """A model keeps its hidden state from call to call."""
    codec, memory = model.policy.action_codec, {"state": None}
    if not hasattr(teacher, "predict"):
        transposed = raw_inputs(model.env).transposed

        def ask(observations: Any, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
            each = (_as_the_env_gave(take(observations, row), model, transposed) for row in range(len(starts)))
            return _choices(codec, [teacher(one) for one in each])

        return ask
    if original_of(teacher.action_space) != codec.space:
        raise ValueError(f"The teacher acts in {teacher.action_space}, and this model in {codec.space}.")
    normalize, takes_masks = (
        inputs_of(teacher).normalize,
        "action_masks" in inspect.signature(teacher.predict).parameters,
    )

    def predict(observations: Any, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        options = {"action_masks": masks} if takes_masks and masks is not None else {}
        actions, memory["state"] = teacher.predict(
            normalize(observations), memory["state"], starts, deterministic, **options
        )
        if teacher.action_space is not original_of(teacher.action_space):  # It learned behind `FlattenSpaces`.
            return codec.from_flat(actions)
        return codec.encode(actions.parts if isinstance(actions, Actions) else actions)

    return predict


def play(model: Any, teacher: Player, learner: Player | None, n_steps: int) -> Steps:
    """New episodes for so many steps of each env. The learner acts, or the teacher if there is none."""
    adapter, policy, rows = adapter_for(model.env), model.policy, []
    layout = adapter.mask_layout if model.use_action_mask else None
    observations, starts = plain(adapter.reset()), np.ones(model.n_envs, bool)
    from_infos = adapter.first_masks() if layout else None
    for _ in range(n_steps):
        checks.require_finite("observation", observations)
        masks = adapter.present_masks(observations, from_infos) if layout else None
        forbidden = np.zeros((model.n_envs, layout.width if layout else 0), bool) if masks is None else ~masks
        labels = teacher(observations, starts, masks)
        _require_legal(policy.action_codec, labels, forbidden)
        labels = policy.action_codec.clipped(labels)
        choices = learner(observations, starts, masks) if learner else labels
        step = adapter.advance(policy.action_codec.decode(choices), read_masks=layout is not None)
        checks.require_finite("reward", step.rewards)
        following = step.observations if step.last is None else select(step.ends, step.last, step.observations)
        is_real = np.ones(model.n_envs, bool) if step.idle is None else ~step.idle
        own = (policy.encode(observations), policy.encode(following), labels, choices, step.rewards.astype(float))
        rows.append(copied((*own, step.ends, step.ends & ~step.truncated, forbidden, is_real, np.arange(model.n_envs))))
        observations, starts, from_infos = step.observations, step.starts, step.masks
    *columns, is_real, envs = merge_envs(map_arrays(lambda *parts: np.stack(parts, axis=1), *rows))
    steps = Steps(*columns).select(is_real)
    checks.require_finite("observation", steps.following)
    last = steps.last | (np.diff(envs[is_real], append=-1) != 0)
    return steps._replace(last=last, forbidden=steps.forbidden if steps.forbidden.any() else steps.forbidden[:, :0])


def _as_the_env_gave(observation: Any, model: Any, transposed: list[Any]) -> Any:
    """A copy of one row of what the `VecEnv` holds, nested and with its images' channels as they were."""
    observation, space = deepcopy(observation), model.observation_space
    for key in transposed:
        image = np.moveaxis(observation if key is None else observation[key], 0, 2)
        observation = image if key is None else observation | {key: image}
    return space.unflattened(observation) if isinstance(space, FlatDict) else observation


def _choices(codec: Any, actions: list[Any]) -> np.ndarray:
    try:
        parts = [
            np.array([np.reshape(part_at(action, path), leaf.shape) for action in actions], float)
            for path, leaf in leaves_of(codec.space).items()
        ]
    except (ValueError, TypeError, LookupError):
        raise ValueError(f"The teacher must return one action of {codec.space}, and gave {actions[0]!r}.") from None
    return codec.encode(nested(codec.space, iter(parts)))


def _require_legal(codec: Any, labels: np.ndarray, forbidden: np.ndarray) -> None:
    """A Box's numbers may lie beyond its bounds, since a controller's often do."""
    if np.isnan(labels).any() or codec.misfits(codec.clipped(labels)).any():
        raise ValueError(f"The teacher gave an action that is NaN or not in {codec.space}.")
    if codec.takes_forbidden(labels, forbidden).any():
        raise ValueError("The teacher chose an action that the env's mask forbids.")
