"""Steps in the env, each labelled with what the teacher would do there."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from sb3_ac_family import checks
from sb3_ac_family.adapters.choice import adapter_for
from sb3_ac_family.adapters.masks import plain
from sb3_ac_family.adapters.players import Player
from sb3_ac_family.imitation.steps import Steps, require_scale
from sb3_ac_family.inputs.wrappers import raw_inputs
from sb3_ac_family.maths.arrays import copied, map_arrays, merge_envs, on_host, select, take
from sb3_ac_family.spaces.flat import FlatDict
from sb3_ac_family.spaces.parts import Actions
from sb3_ac_family.spaces.structure import leaves_of, nested, original_of, part_at

Chooser = Callable[[Any, np.ndarray, np.ndarray | None, np.ndarray], np.ndarray]
"""From a batch of observations, the starts of episodes, the masks and the rows that are not idle, to choices."""


def chooser_of(teacher: Any, model: Any, deterministic: bool = True) -> Chooser:
    codec, transposed = model.policy.action_codec, raw_inputs(model.env).transposed
    player, state = Player(teacher) if Player.suits(teacher) else None, None
    if player and original_of(teacher.action_space) != codec.space:
        raise ValueError(f"The teacher acts in {teacher.action_space}, and this model in {codec.space}.")

    def choose(observations: Any, starts: np.ndarray, masks: np.ndarray | None, is_real: np.ndarray) -> np.ndarray:
        nonlocal state
        if player:
            actions, state = player.act(observations, state, masks, episode_start=starts, deterministic=deterministic)
            return codec.encode(actions.parts if isinstance(actions, Actions) else actions)
        choices = np.zeros((len(starts), math.prod(codec.choice_space.shape)))
        for row in is_real.nonzero()[0]:
            choices[row] = _choice(codec, teacher(_as_the_env_gave(take(observations, row), model, transposed)))
        return choices

    return choose


def play(model: Any, teacher: Chooser, learner: Chooser | None, n_steps: int) -> Steps:
    """New episodes for so many steps of each env. The learner acts, or the teacher if there is none."""
    adapter, policy, rows = adapter_for(model.env), model.policy, []
    layout = adapter.mask_layout if model.use_action_mask else None
    observations, starts = plain(adapter.reset()), np.ones(model.n_envs, bool)
    from_infos = adapter.first_masks() if layout else None
    for _ in range(n_steps):
        checks.require_finite("observation", observations)
        masks = adapter.present_masks(observations, from_infos) if layout else None
        forbidden = np.zeros((model.n_envs, layout.width if layout else 0), bool) if masks is None else ~masks
        is_real = np.ones(model.n_envs, bool) if adapter.next_idle is None else ~on_host(adapter.next_idle)
        labels = teacher(observations, starts, masks, is_real)
        _require_legal(policy.action_codec, labels, forbidden)
        labels = policy.action_codec.clipped(labels)
        choices = learner(observations, starts, masks, is_real) if learner else labels
        step = adapter.advance(policy.action_codec.decode(choices), read_masks=layout is not None)
        checks.require_finite("reward", step.rewards)
        following = step.observations if step.last is None else select(step.ends, step.last, step.observations)
        own = (policy.encode(observations), policy.encode(following), labels, choices, step.rewards.astype(float))
        rows.append(copied((*own, step.ends, step.ends & ~step.truncated, forbidden, is_real, np.arange(model.n_envs))))
        observations, starts, from_infos = step.observations, step.starts, step.masks
    *columns, is_real, envs = merge_envs(map_arrays(lambda *parts: np.stack(parts, axis=1), *rows))
    steps = Steps(*columns).select(is_real)
    checks.require_finite("observation", steps.following)
    last = steps.last | (np.diff(envs[is_real], append=-1) != 0)
    return steps._replace(last=last)


def _as_the_env_gave(observation: Any, model: Any, transposed: list[Any]) -> Any:
    """A copy of one row of what the `VecEnv` holds, nested and with its images' channels as they were."""
    observation, space = deepcopy(observation), model.observation_space
    for key in transposed:
        image = np.moveaxis(observation if key is None else observation[key], 0, 2)
        observation = image if key is None else observation | {key: image}
    return space.unflattened(observation) if isinstance(space, FlatDict) else observation


def _choice(codec: Any, action: Any) -> np.ndarray:
    try:
        parts = [np.reshape(part_at(action, path), (1, *leaf.shape)) for path, leaf in leaves_of(codec.space).items()]
        return codec.encode(nested(codec.space, iter(parts)))
    except (ValueError, TypeError, LookupError):
        raise ValueError(f"The teacher must return one action of {codec.space}, and gave {action!r}.") from None


def _require_legal(codec: Any, labels: np.ndarray, forbidden: np.ndarray) -> None:
    """A Box's numbers may lie beyond its bounds, since a controller's often do."""
    require_scale(codec, labels)
    if np.isnan(labels).any() or codec.misfits(codec.clipped(labels)).any():
        raise ValueError(f"The teacher gave an action that is NaN or not in {codec.space}.")
    if codec.takes_forbidden(labels, forbidden).any():
        raise ValueError("The teacher chose an action that the env's mask forbids.")
