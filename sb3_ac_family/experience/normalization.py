"""Undoing `VecNormalize`, for the algorithms that keep what happened in the env's raw units."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_ac_family.maths.arrays import map_arrays


def raw_rewards(normalizer: VecNormalize, rewards: np.ndarray) -> np.ndarray:
    """The env's own rewards, plus in its units whatever an outer wrapper or a callback has added since."""
    original = normalizer.get_original_reward()
    with np.errstate(invalid="ignore"):  # The collector names a reward that is not finite.
        return original + normalizer.unnormalize_reward(rewards - normalizer.normalize_reward(original))


class Normalization:
    """A `VecNormalize`'s present scaling, for observations as the model sees them: frames may be stacked outside it.

    It has the methods that SB3's replay buffers call.
    """

    def __init__(self, env: VecEnv, normalizer: VecNormalize) -> None:
        self._normalizer, self.normalize_reward = normalizer, normalizer.normalize_reward
        self._stack: Any = None
        self.scales_observations = normalizer.norm_obs
        wrapper: Any = env
        while wrapper is not normalizer and normalizer.norm_obs:
            if type(wrapper) is VecFrameStack and self._stack is None:
                self._stack = wrapper.stacked_obs
            elif wrapper.observation_space != wrapper.venv.observation_space:
                raise ValueError(
                    "Replay is normalised as it is sampled, so VecNormalize must see the observations that the model "
                    f"does: put it outside {type(wrapper).__name__}, or give it norm_obs=False."
                )
            wrapper = wrapper.venv

    def normalize_obs(self, observations: Any) -> Any:
        return self._by_frame(self._normalizer.normalize_obs, observations)

    def raw(self, observations: Any) -> Any:
        """A batch in the env's units. What `VecNormalize` clipped comes back at the bound."""

        def restored(values: np.ndarray, original: np.ndarray) -> np.ndarray:
            is_whole = original.dtype.kind != "f" and self._stack is None
            return np.rint(values).clip(*_range(original.dtype)).astype(original.dtype) if is_whole else values

        values = self._by_frame(self._normalizer.unnormalize_obs, observations)
        return map_arrays(restored, values, self._normalizer.old_obs)

    def latest_raw(self, observations: Any) -> Any:
        """The same for the batch that the env has just returned, exactly where that is known."""
        newest = self._normalizer.get_original_obs()
        return self._stacked([*self._frames(self.raw(observations))[:-1], newest]) if self._stack else newest

    def following(self, earlier: Any, raw: Any) -> Any:
        """`raw`, one step after `earlier`, with the frames that they share taken from `earlier`.

        Those frames were normalised by older statistics, which the present ones do not undo.
        """
        return self._stacked([*self._frames(earlier)[1:], self._frames(raw)[-1]]) if self._stack else raw

    def _by_frame(self, function: Any, observations: Any) -> Any:
        return self._stacked(list(map(function, self._frames(observations)))) if self._stack else function(observations)

    def _frames(self, observations: Any) -> list[Any]:
        stacks, count = getattr(self._stack, "sub_stacked_observations", self._stack), self._stack.n_stack

        def frame(index: int) -> Any:
            return map_arrays(
                lambda part, stack: np.split(part, count, stack.stack_dimension)[index], observations, stacks
            )

        return [frame(index) for index in range(count)]

    def _stacked(self, frames: list[Any]) -> Any:
        stacks = getattr(self._stack, "sub_stacked_observations", self._stack)
        return map_arrays(lambda stack, *parts: np.concatenate(parts, stack.stack_dimension), stacks, *frames)


def _range(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
