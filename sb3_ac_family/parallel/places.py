"""Handing the episodes under way to the workers and back, so that they outlast a call of `learn`."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor

from sb3_ac_family.maths.arrays import concatenate, copied, take


class Place(NamedTuple):
    """What a model and its `VecEnv` know of the episodes under way. Each array has a row for each env."""

    observations: Any
    starts: np.ndarray
    masks: np.ndarray | None
    memory: np.ndarray | None
    in_wrappers: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, model: Any) -> "Place":
        memory = model.trajectory.memory_before(model.trajectory.pos)
        return cls(model._last_obs, model._last_episode_starts, model._masks, memory, _in_wrappers(model.env))

    @classmethod
    def joined(cls, places: list["Place"]) -> "Place":
        if given := [place.masks for place in places if place.masks is not None]:  # No mask allows everything.
            places = [own._replace(masks=np.ones_like(given[0])) if own.masks is None else own for own in places]
        return cls._make(None if parts[0] is None else concatenate(parts) for parts in zip(*places, strict=True))

    def row(self, env: int) -> "Place":
        return Place._make(None if part is None else copied(take(part, slice(env, env + 1))) for part in self)

    def give_to(self, model: Any) -> None:
        """The model's next step goes on from here."""
        model._last_obs = model._left_at = self.observations
        model._last_episode_starts, model._masks = self.starts, self.masks
        model.trajectory.forget()
        model.trajectory.first_memory = self.memory
        for array, rows in zip(_in_wrappers(model.env), self.in_wrappers, strict=True):
            array[...] = rows
        model._follow_resets(model.env)  # It notes how the env is now, to notice a later reset.


def _in_wrappers(env: Any) -> tuple[np.ndarray, ...]:
    own: tuple[np.ndarray, ...] = ()
    if isinstance(env, VecMonitor):
        own = env.episode_returns, env.episode_lengths
    elif isinstance(env, VecFrameStack):
        stacks = getattr(env.stacked_obs, "sub_stacked_observations", {None: env.stacked_obs})
        own = tuple(stack.stacked_obs for stack in stacks.values())
    return own + _in_wrappers(env.venv) if isinstance(env, VecEnvWrapper) else ()
