"""What all adapters share: they give the collector `Step`s, and are a `VecEnv` to everyone else."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache, cached_property, reduce
from operator import and_
from typing import Any
from weakref import WeakSet

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ac_family.adapters.masks import attach_masks
from sb3_ac_family.adapters.step import Infos, Step
from sb3_ac_family.maths.arrays import Array, like, on_device, on_host
from sb3_ac_family.spaces.masks import MASK_PART, MaskLayout, mask_part, option_counts

RESET_LISTENERS: WeakSet[Any] = WeakSet()
"""Every live collector. A reset through any adapter tells those whose envs it shares, to start new episodes."""


class Adapter(VecEnv):
    """A new kind of env needs `_begin`, `_advance`, and the methods of `VecEnv` that reach into single envs.

    Masks are booleans with a row for each env, or None where the env gives none. They come from `info["action_mask"]`,
    as in Gymnasium, from `env.action_masks()`, as in sb3-contrib, and from the observations' part "action_mask", as in
    PettingZoo. Where an env has several, all hold.
    """

    tensor_device: th.device | None = None
    """Where the env's tensors are, or None if it gives NumPy arrays. It is known after a reset."""
    next_idle: Array | None = None
    """The rows whose next action will be ignored."""
    _n_moves = 0
    _has_masks = False

    @abstractmethod
    def _begin(self) -> Any:
        """Reset every env, and return the observations as NumPy arrays."""

    @abstractmethod
    def _advance(self, actions: Array) -> Step:
        """Step every env. The step's arrays must be the caller's to keep, and its `masks` are left out."""

    # For the collector

    def advance(self, actions: Array, read_masks: bool, on_host: bool = True) -> Step:
        """Step every env. Tensors stay on their device unless they are wanted `on_host`."""
        self._n_moves += 1
        step = self._advance(actions)
        if read_masks:
            step.masks = self._masks_after(step)
        if on_host and self.tensor_device is not None:
            self.verify()
            return step.on_host()
        return step

    def verify(self) -> None:
        """Raise for whatever was found wrong on the device. It waits for the device, so no step calls it there."""

    def take_logs(self) -> dict[str, float]:
        """What the env has had to report since the last call. It waits for the device."""
        return {}

    def state(self) -> dict[str, Any]:
        """What the adapter knows of the episodes under way, and the user's env does not."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Restore `state()`, unless this adapter has already stepped its env and so is up to date."""

    # Masks

    @cached_property
    def mask_layout(self) -> MaskLayout | None:
        return MaskLayout(self.action_space) if option_counts(self.action_space) else None

    @cached_property
    def _mask_part(self) -> str | None:
        return mask_part(self.observation_space)

    def first_masks(self) -> np.ndarray | None:
        """What the infos of the last reset allow."""
        return self.masks_in(self._reset_infos())

    def masks_in(self, infos: Infos) -> np.ndarray | None:
        if self.mask_layout is None or not has_masks(infos):
            return None
        return self.mask_layout.from_each([info.get("action_mask") for info in infos])

    def present_masks(
        self, observations: Any, from_infos: Array | None, device: th.device | None = None
    ) -> Array | None:
        """The masks for the next actions, as tensors if there is a `device`."""
        has_others = self._has_mask_method or self._mask_part
        if not has_others and (from_infos is None or (device is None and self.next_idle is None)):
            return from_infos
        given = [from_infos, self._ask_masks() if self._has_mask_method else None]
        if self._mask_part and self.mask_layout:
            given.append(self.mask_layout.in_observations(observations, self._mask_part))
        masks = reduce(and_, (on_device(own, device) if device else on_host(own) for own in given if own is not None))
        # An idle row's action is ignored and its mask may be empty, so everything is allowed there.
        return masks if self.next_idle is None else masks | like(self.next_idle, masks)[:, None]

    def _reset_infos(self) -> Infos:
        return self.reset_infos

    def _has_reset_info(self, env: int) -> bool:
        """Whether the last step, which has reset this env, has also given it a new entry in `reset_infos`."""
        return True

    def _masks_after(self, step: Step) -> Array | None:
        """After an episode's end, the masks are in the info of the reset."""
        infos = step.infos()
        if step.is_eventful and np.count_nonzero(step.starts) and len(firsts := self._reset_infos()) == len(infos):
            infos = [
                firsts[env] if step.starts[env] and self._has_reset_info(env) else infos[env]
                for env in range(len(infos))
            ]
        return self.masks_in(infos)

    @cached_property
    def _has_mask_method(self) -> bool:
        return self.has_attr("action_masks") and callable(self.get_attr("action_masks", 0)[0])

    def _ask_masks(self) -> Array:
        assert self.mask_layout
        return self.mask_layout.from_each(self.env_method("action_masks"))

    # For everyone else

    def reset(self) -> Any:
        self._n_moves += 1
        for listener in list(RESET_LISTENERS):
            listener.notice_reset(self)
        return self._attach_masks(self._begin(), None)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        step = self.advance(self._actions, read_masks=False)
        infos: Any = step.infos()
        return self._attach_masks(step.observations, step), step.rewards, step.starts.copy(), infos

    def _attach_masks(self, observations: Any, step: Step | None) -> Any:
        """The masks are read only if `predict` asks, so nothing changes for an algorithm that knows none."""
        if (layout := self.mask_layout) is None:
            return observations
        infos, move = () if step is None else step.infos(), self._n_moves
        self._has_masks = self._has_masks or self._has_mask_method or has_masks((*infos, *self._reset_infos()))
        self._has_masks |= isinstance(observations, dict) and any(MASK_PART in key for key in map(str, observations))

        def read() -> np.ndarray | None:
            if move != self._n_moves:  # The env would answer with the masks of another state.
                return None
            masks = self.present_masks(observations, self.first_masks() if step is None else self._masks_after(step))
            return np.ones((self.num_envs, layout.width), bool) if masks is None else on_host(masks)

        return attach_masks(observations, cache(read)) if self._has_masks else observations


def has_masks(infos: Infos) -> bool:
    for info in infos:  # noqa: SIM110 (a generator costs three times as much, at every step)
        if "action_mask" in info:
            return True
    return False


def layers_of(env: Any) -> Iterator[VecEnv]:
    """A `VecEnv` and those inside it, from the outside in."""
    while isinstance(env, VecEnv):
        yield env
        env = env.venv if isinstance(env, VecEnvWrapper) else None


def innermost(env: VecEnv) -> VecEnv:
    """As `unwrapped`, but it stops at a wrapper around something that is no `VecEnv`."""
    return [*layers_of(env)][-1]


def shares_envs(first: VecEnv, second: VecEnv) -> bool:
    """Whether a step of the one moves an env of the other."""
    return not set(map(id, _simulators(first))).isdisjoint(map(id, _simulators(second)))


def members_of(env: VecEnv) -> list[gym.Env]:
    """The single envs, if they live in this process."""
    return pool.envs if isinstance(pool := pool_of(env), DummyVecEnv | SyncVectorEnv) else []


def pool_of(env: VecEnv) -> Any:
    """What holds the single envs, or simulates them."""
    inner: Any = innermost(env)
    # `unwrapped` also sees through the proxy of an evaluation.
    return inner if isinstance(inner, VecEnvWrapper) else getattr(inner, "vector_env", inner).unwrapped


def _simulators(env: VecEnv) -> list[Any]:
    own = [pool_of(env), *(member.unwrapped for member in members_of(env))]
    return own + [inner.unwrapped for one in own for inner in vars(one).get("pettingzoo_envs", ())]
