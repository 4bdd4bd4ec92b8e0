"""Gymnasium's vector envs as SB3's `VecEnv`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ac_family.envs.vectorized import BatchedVecEnv, BatchStep, Info, as_rewards
from sb3_ac_family.maths.arrays import Array, copied, leaves, like, map_arrays, namespace, on_host, select


class GymVecEnv(BatchedVecEnv):
    """Any `gymnasium.vector.VectorEnv`, of NumPy arrays or torch tensors, as a `VecEnv` for any SB3 algorithm.

    Images get their channels first, as SB3 wants them. In next-step mode a simulator spends a step on each reset, and
    `done` is reported with that step, which pays 0. The algorithms of this package leave it out.

    Args:
        env: The vector env.
        autoreset_mode: Its mode, if its `metadata` does not say. Gymnasium's default is next-step.
    """

    def __init__(self, env: VectorEnv, autoreset_mode: AutoresetMode | str | None = None) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"GymVecEnv takes a gymnasium.vector.VectorEnv, as gym.make_vec returns, not {env!r}")
        self.vector_env: Any = env.env if isinstance(env, DictInfoToList) else env
        # Some envs write their mode into the metadata that all vector envs inherit, where it says nothing of this one.
        stated = None if env.metadata is VectorEnv.metadata else env.metadata.get("autoreset_mode")
        stated = autoreset_mode or stated or getattr(env.unwrapped, "autoreset_mode", None)
        self._mode, self._mode_is_assumed = AutoresetMode(stated or AutoresetMode.NEXT_STEP), not stated
        if self._mode is AutoresetMode.NEXT_STEP and type(self.vector_env) in (SyncVectorEnv, AsyncVectorEnv):
            self._mode = AutoresetMode.DISABLED  # These can reset single envs at once, and then spend no step on it.
        self._contradicts: Any = False
        self.has_monitors = self._members_have("get_episode_rewards")
        space = env.single_observation_space
        self.transposed = [key for key, part in keyed_parts(space).items() if _has_channels_last(part)]
        parts = {key: VecTransposeImage.transpose_space(keyed_parts(space)[key]) for key in self.transposed}
        if parts:
            space = parts.get(None) or spaces.Dict(list((keyed_parts(space) | parts).items()))
        super().__init__(env.num_envs, space, env.single_action_space)

    # Stepping

    def _begin(self) -> tuple[Any, Info]:
        if any(options != self._options[0] for options in self._options):
            raise ValueError("A vector env takes one set of options for all its envs, not one for each.")
        # SB3 draws seeds of 32 bits, and ALE takes only those that leave the sign bit free.
        seed = self._seeds[0] and self._seeds[0] % (2**31 - self.num_envs)
        observations, info = self.vector_env.reset(seed=seed, options=self._options[0] or None)
        first = leaves(observations)[0]
        self.tensor_device = first.device if isinstance(first, th.Tensor) else None
        if len(first) != self.num_envs or not isinstance(info, dict):
            raise ValueError(
                f"{self.vector_env} must return an observation for each of its {self.num_envs} envs, and one dict of "
                "arrays as the info. An asynchronous pool needs batch_size equal to num_envs."
            )
        return self._kept(observations), info

    def _simulate(self, actions: Array) -> BatchStep:
        observations, rewards, terminated, truncated, info = self.vector_env.step(actions)
        observations = self._kept(observations)
        terminated, truncated = (self._own(flags).reshape(-1) != 0 for flags in (terminated, truncated))
        ends, idle = terminated | truncated, None
        last, final_info, reset_info = observations, info, info
        if self._mode is AutoresetMode.NEXT_STEP:
            idle = namespace(ends).zeros_like(ends) if self.resting is None else self.resting
            if self._mode_is_assumed:
                is_busy = (idle & (ends | (self._own(rewards).reshape(-1) != 0))).any()
                self._contradicts = self._contradicts | is_busy | ("final_obs" in info)
            ends = ends & ~idle
        elif self._mode is AutoresetMode.SAME_STEP:
            last, final_info = self._last(info, ends, observations), info.get("final_info", info)
        elif ends.any():
            final_info = info = dict(info)
            first, reset_info = self.vector_env.reset(options={"reset_mask": copied(ends)})
            observations = select(ends, self._kept(first), observations)
        rewards = as_rewards(self._own(rewards), idle)
        return BatchStep(observations, rewards, ends, ends & ~terminated, last, info, final_info, reset_info, idle)

    def verify(self) -> None:
        if self._mode_is_assumed and self._contradicts:
            raise ValueError(
                f"{self.vector_env} states no autoreset mode, and does not follow Gymnasium's default, next-step. "
                "Set its metadata['autoreset_mode'], or pass GymVecEnv(env, autoreset_mode='SameStep')."
            )

    def _last(self, info: Info, ends: Array, observations: Any) -> Any:
        final = info.get("final_obs", info.get("final_observation"))
        if final is None:
            return None
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return select(ends, self._kept(final), observations)
        ended = np.flatnonzero(on_host(ends)).tolist()
        if not ended:
            return None
        rows = self._kept(map_arrays(lambda _, *parts: np.stack(on_host(parts)), observations, *final[ended]))
        last = copied(observations)
        map_arrays(lambda whole, part: whole.__setitem__(ended, like(part, whole)), last, rows)
        return last

    def _own(self, array: Any) -> Array:
        if self.tensor_device is None:
            return np.asarray(array)
        return th.as_tensor(array, device=self.tensor_device).detach()

    def _kept(self, observations: Any) -> Any:
        """A copy, since a simulator may reuse its arrays."""
        kept = copied(map_arrays(self._own, observations))
        for key in self.transposed:
            image = kept if key is None else kept[key]
            image = namespace(image).moveaxis(image, 3, 1)
            kept = image if key is None else kept | {key: image}
        return kept

    # The rest of a VecEnv. Only Gymnasium's SyncVectorEnv and AsyncVectorEnv have single envs to ask.

    def _holder(self, name: str, default: Any = None) -> Any:
        """The outermost of the vector env and its wrappers that has this attribute, if any."""
        env = self.vector_env
        while not hasattr(env, name) and env is not env.unwrapped:
            env = env.env
        return env if hasattr(env, name) else default

    def _members_have(self, name: str) -> bool:
        pool = self.vector_env.unwrapped
        return isinstance(pool, SyncVectorEnv | AsyncVectorEnv) and all(pool.call("has_wrapper_attr", name))

    def _of_members(self, indices: VecEnvIndices, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        pool, chosen = self.vector_env.unwrapped, list(self._get_indices(indices))
        if isinstance(pool, SyncVectorEnv):
            return [pool.envs[env].get_wrapper_attr(method)(*args, **kwargs) for env in chosen]
        if len(chosen) < self.num_envs and method not in ("get_wrapper_attr", "compute_reward"):
            raise NotImplementedError(f"An AsyncVectorEnv cannot call {method} on only some of its envs.")
        results = pool.call(method, *args, **kwargs)
        return [results[env] for env in chosen]

    def has_attr(self, attr_name: str) -> bool:
        return self._holder(attr_name) is not None or self._members_have(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._members_have(attr_name):
            return self._of_members(indices, "get_wrapper_attr", attr_name)
        return [getattr(self._holder(attr_name, self.vector_env), attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if isinstance(self.vector_env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            self._of_members(indices, "set_wrapper_attr", attr_name, value)
        elif indices is None:
            setattr(self._holder(attr_name, self.vector_env.unwrapped), attr_name, value)
        else:
            raise NotImplementedError(f"{self.vector_env} has no single envs to set {attr_name} on.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name == "action_masks":
            return self._masks_by_env(indices)
        if self._members_have(method_name):
            return self._of_members(indices, method_name, *args, **kwargs)
        result = self.get_attr(method_name, 0)[0](*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def _masks_by_env(self, indices: VecEnvIndices) -> list[Any]:
        """An env that is about to be reset ignores its action, and its last state may allow none."""
        if not self.masks_at_once:
            masks: Any = self._of_members(None, "action_masks")
        elif isinstance(masks := on_host(self.masks_at_once()), tuple):
            masks = np.concatenate(masks, axis=1)
        resting = np.zeros(self.num_envs, bool) if self.resting is None else on_host(self.resting)
        rows = {env: np.hstack(masks[env]) != 0 for env in self._get_indices(indices)}
        return [row | resting[env] for env, row in rows.items()]

    @property
    def masks_at_once(self) -> Any:
        """The vector env's own method `action_masks`, or None."""
        method = getattr(self._holder("action_masks"), "action_masks", None)
        return method if callable(method) else None

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        members = getattr(self.vector_env.unwrapped, "envs", None)
        if members is None or wrapper_class is Monitor:
            return super().env_is_wrapped(wrapper_class, indices)
        return [is_wrapped(members[env], wrapper_class) for env in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames = self.vector_env.render()
        return [None] * self.num_envs if frames is None else list(frames)

    def close(self) -> None:
        self.vector_env.close()


def keyed_parts(space: spaces.Space) -> dict[Any, Any]:
    """A Dict's parts by key. Any other space is one part, under the key None."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def _has_channels_last(space: Any) -> bool:
    return is_image_space(space) and not is_image_space_channels_first(space)
