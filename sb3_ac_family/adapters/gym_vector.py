"""The adapter for Gymnasium's vector envs."""

import sys
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ac_family import checks
from sb3_ac_family.adapters.batched import BatchedVecEnv, Info, VectorInfos
from sb3_ac_family.adapters.simulators import Simulator, is_simulator
from sb3_ac_family.adapters.step import Step, require_one_reward
from sb3_ac_family.maths.arrays import Array, copied, leaves, like, map_arrays, namespace, on_host, precise, select
from sb3_ac_family.spaces.flat import MAX_ENTITIES, FlatDict, needs_flattening, with_parts
from sb3_ac_family.spaces.structure import keyed_parts
from sb3_ac_family.spaces.support import SIMPLE_SPACES, require_observations


class GymVecEnv(BatchedVecEnv):
    """Any `gymnasium.vector.VectorEnv`, of NumPy arrays or torch tensors, as a `VecEnv` for any SB3 algorithm.

    Images get their channels first, as SB3 wants them. In next-step mode a simulator spends a step on each reset, and
    `done` is reported with that step, which pays 0. The algorithms of this package leave it out.

    Args:
        env: The vector env, or a simulator of Isaac Lab or mjlab, or one with rsl_rl's interface.
        autoreset_mode: Its mode, if its `metadata` does not say. Gymnasium's default is next-step.
        max_entities: As for `FlattenSpaces`, whose form nested observations and sets take here.
    """

    def __init__(
        self, env: VectorEnv, autoreset_mode: AutoresetMode | str | None = None, max_entities: int = MAX_ENTITIES
    ) -> None:
        env = Simulator(env) if is_simulator(env) and not isinstance(env, VectorEnv) else env
        if not isinstance(env, VectorEnv):
            raise TypeError(f"GymVecEnv takes a gymnasium.vector.VectorEnv, as gym.make_vec returns, not {env!r}")
        self.vector_env: Any = env.env if isinstance(env, DictInfoToList) else env
        # Some envs write their mode into the metadata that all vector envs inherit, where it says nothing of this one.
        stated = None if env.metadata is VectorEnv.metadata else env.metadata.get("autoreset_mode")
        stated = autoreset_mode or stated or getattr(env.unwrapped, "autoreset_mode", None)
        self._mode, self._mode_is_assumed = AutoresetMode(stated or AutoresetMode.NEXT_STEP), not stated
        if self._mode is AutoresetMode.NEXT_STEP and _resets_single_envs(self.vector_env):
            self._mode = AutoresetMode.DISABLED  # Then no step is spent on a reset.
        self._is_envpool_atari = {"episodic_life", "reward_clip"} <= set(getattr(env.unwrapped, "config", None) or ())
        _warn_of_hidden_scores(env.unwrapped)
        self._contradicts: Any = False
        self._has_told = False
        self.has_monitors = self._members_have("get_episode_rewards")
        space = env.single_observation_space
        require_observations(type(self).__name__, space, SIMPLE_SPACES)
        self._flat = (
            FlatDict.of(space, checks.positive_int("max_entities", max_entities)) if needs_flattening(space) else None
        )
        space = self._flat or space
        self.transposed = [key for key, part in keyed_parts(space).items() if _has_channels_last(part)]
        parts = {key: VecTransposeImage.transpose_space(keyed_parts(space)[key]) for key in self.transposed}
        if parts:
            space = parts.get(None) or with_parts(space, keyed_parts(space) | parts)
        super().__init__(env.num_envs, space, env.single_action_space)

    # Stepping

    def _reset_all(self) -> tuple[Any, Info]:
        if any(options != self._options[0] for options in self._options):
            raise ValueError("A vector env takes one set of options for all its envs, not one for each.")
        # SB3 draws seeds of 32 bits, and ALE takes only those that leave the sign bit free.
        seed = self._seeds[0] and self._seeds[0] % (2**31 - self.num_envs)
        observations, info = self.vector_env.reset(seed=seed, options=self._options[0] or None)
        first = leaves(observations := self._flattened(observations))[0]
        self.tensor_device = first.device if isinstance(first, th.Tensor) else None
        if len(first) != self.num_envs or not isinstance(info, dict):
            raise ValueError(
                f"{self.vector_env} must return an observation for each of its {self.num_envs} envs, and one dict of "
                "arrays as the info. An asynchronous pool needs batch_size equal to num_envs."
            )
        return self._kept(observations), info

    def _simulate(self, actions: Array) -> tuple[Step, VectorInfos]:
        observations, rewards, terminated, truncated, info = self.vector_env.step(actions)
        observations = self._kept(self._flattened(observations))
        rewards = precise(require_one_reward(self._own(rewards), self.num_envs))
        terminated, truncated = (self._own(flags).reshape(-1) != 0 for flags in (terminated, truncated))
        xp, ends, idle = namespace(rewards), terminated | truncated, None
        last, infos = observations, VectorInfos(info, info, info)
        if self._mode is AutoresetMode.NEXT_STEP:
            idle = xp.zeros_like(ends) if self.next_idle is None else self.next_idle
            if self._mode_is_assumed:
                self._contradicts = self._contradicts | (idle & (ends | (rewards != 0))).any() | ("final_obs" in info)
            # A step that only resets earns nothing, whatever a wrapper adds to it.
            ends = self.next_idle = ends & ~idle
            rewards = xp.where(idle, 0.0, rewards)
        elif self._mode is AutoresetMode.SAME_STEP:
            last, infos = self._last(info, ends, observations), VectorInfos(info, info.get("final_info", info), info)
        elif ends.any():
            info = dict(info)
            first, reset_info = self.vector_env.reset(options={"reset_mask": copied(ends)})
            observations, infos = (
                select(ends, self._kept(self._flattened(first)), observations),
                VectorInfos(info, info, reset_info),
            )
        if self.tensor_device is None:
            self.verify()
        return Step(observations, rewards, ends, ends & ~terminated, ends if idle is None else idle, last, idle), infos

    def _score(self, step: Step, info: Info) -> tuple[Array, Array]:
        """EnvPool's Atari games may clip rewards and end an episode at each life. Their infos tell the game's own."""
        if not self._is_envpool_atari:
            return super()._score(step, info)
        return like(info["reward"], step.rewards), step.ends & (
            like(info["terminated"] != 0, step.ends) | step.truncated
        )

    def verify(self) -> None:
        if self._mode_is_assumed and self._contradicts:
            raise ValueError(
                f"{self.vector_env} states no autoreset mode, and does not follow Gymnasium's default, next-step. "
                "Set its metadata['autoreset_mode'], or pass GymVecEnv(env, autoreset_mode='SameStep')."
            )

    def take_logs(self) -> dict[str, float]:
        if not isinstance(simulator := self.vector_env, Simulator):
            return {}
        if not self._has_told and simulator.has_guessed:
            self._has_told = True
            warnings.warn(
                "The simulator gives no final_obs, so a time limit bootstraps from the observation one step earlier, "
                "as in rsl_rl. In Isaac Lab, compute_final_obs=True gives the last one.",
                stacklevel=2,
            )
        return simulator.take_logs()

    def _last(self, info: Info, ends: Array, observations: Any) -> Any:
        final = info.get("final_obs", info.get("final_observation"))
        if final is None:
            return None
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return select(ends, self._kept(self._flattened(final)), observations)
        ended = np.flatnonzero(on_host(ends)).tolist()
        if not ended:
            return None
        each = (self._flattened(one, is_batch=False) for one in final[ended])
        rows = self._kept(map_arrays(lambda _, *parts: np.stack(on_host(parts)), observations, *each))
        last = copied(observations)
        map_arrays(lambda whole, part: whole.__setitem__(ended, like(part, whole)), last, rows)
        return last

    def _flattened(self, observations: Any, is_batch: bool = True) -> Any:
        return self._flat.flattened(observations, is_batch) if self._flat else observations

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
        while not hasattr(env, name) and env is not getattr(env, "unwrapped", env):
            env = getattr(env, "env", env.unwrapped)  # ManiSkill's wrapper shows only its innermost env.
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
        idle = np.zeros(self.num_envs, bool) if self.next_idle is None else on_host(self.next_idle)
        rows = {env: np.hstack(masks[env]) != 0 for env in self._get_indices(indices)}
        return [row | idle[env] for env, row in rows.items()]

    @property
    def masks_at_once(self) -> Any:
        """The vector env's own method `action_masks`, or None."""
        method = getattr(self._holder("action_masks"), "action_masks", None)
        return method if callable(method) else None

    @cached_property
    def _has_mask_method(self) -> bool:
        if self.masks_at_once or not self._members_have("action_masks"):
            return bool(self.masks_at_once)
        # An AsyncVectorEnv calls what can be called.
        return isinstance(self.vector_env.unwrapped, AsyncVectorEnv) or callable(self.get_attr("action_masks", 0)[0])

    def _ask_masks(self) -> Array:
        assert self.mask_layout
        return (
            self.mask_layout.rows(self.masks_at_once(), self.num_envs) if self.masks_at_once else super()._ask_masks()
        )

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


def _resets_single_envs(env: VectorEnv) -> bool:
    """Without shared memory, an `AsyncVectorEnv` takes such a reset and then resets the env again at its next step."""
    return type(env) is SyncVectorEnv or (type(env) is AsyncVectorEnv and env.shared_memory)


def _warn_of_hidden_scores(env: VectorEnv) -> None:
    """ALE's vector env reports neither the rewards that it has clipped nor whether a lost life ended the game."""
    ale = sys.modules.get("ale_py.vector_env")
    if ale and isinstance(env, ale.AtariVectorEnv):
        options = getattr(env.spec, "kwargs", {})
        if options.get("reward_clipping", True) or options.get("episodic_life", False):
            warnings.warn(
                "ALE's vector env does not tell a game's score: by default it clips rewards, and with episodic_life it "
                "ends an episode at each life. Logged and evaluated returns are of those. For the score, evaluate on "
                "gymnasium.make_vec(..., reward_clipping=False).",
                stacklevel=3,
            )


def _has_channels_last(space: Any) -> bool:
    return is_image_space(space) and not is_image_space_channels_first(space)
