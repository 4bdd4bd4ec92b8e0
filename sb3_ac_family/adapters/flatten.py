"""The wrapper that gives an env spaces that SB3 can hold."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ac_family import checks
from sb3_ac_family.spaces.flat import MAX_ENTITIES, FlatDict, needs_flattening
from sb3_ac_family.spaces.parts import PartsCodec
from sb3_ac_family.spaces.structure import parts_of
from sb3_ac_family.spaces.support import SIMPLE_SPACES, require_actions, require_observations


class FlattenSpaces(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Lets SB3's `VecEnv`s, `evaluate_policy` and algorithms take nested observations, sets, and actions with parts.

    Tuples, nested Dicts and Sequences become one Dict, with keys such as "robot/joints". A Sequence is padded with
    zeros, and its key with "/present" after it says which rows are real.

    Dict and Tuple actions become a MultiDiscrete if all parts are discrete, and otherwise a Box in which each discrete
    part has a number from −1 to 1. `step` also takes the env's own actions. The algorithms of this package see through
    the wrapper, and learn as they do without it.

    Args:
        env: The env.
        max_entities: The most that a Sequence may hold.
    """

    def __init__(self, env: gym.Env, max_entities: int = MAX_ENTITIES) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, max_entities=max_entities)
        gym.Wrapper.__init__(self, env)
        space, limit = env.observation_space, checks.positive_int("max_entities", max_entities)
        require_observations(type(self).__name__, space, SIMPLE_SPACES)
        self._flat = FlatDict.of(space, limit) if needs_flattening(space) or isinstance(space, spaces.Tuple) else None
        self.observation_space = self._flat or space
        if parts_of(env.action_space):
            require_actions(type(self).__name__, env.action_space, SIMPLE_SPACES)
            self._codec = PartsCodec(env.action_space)
            self.action_space = _flat_actions(self._codec)
            self.action_space.original = env.action_space  # type: ignore[attr-defined]

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return self._observation(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if isinstance(action, np.ndarray) and self._action_space is not None:
            action = self._codec.decode(self._codec.from_flat(action.reshape(1, -1)))[0]
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._observation(observation), reward, terminated, truncated, info

    def _observation(self, observation: Any) -> Any:
        if self._flat is None:
            return observation
        if len(flat := self._flat.flattened(observation)) < len(self._flat.spaces):
            raise ValueError(f"The env's observation lacks the part {min(self._flat.spaces.keys() - flat.keys())!r}.")
        return flat


def _flat_actions(codec: PartsCodec) -> spaces.Space:
    if (real := codec.distribution.real) is None:
        return codec.choice_space
    ones = np.ones(len(codec.sizes), np.float32)
    return spaces.Box(np.concatenate([-ones, real.low]), np.concatenate([ones, real.high]))


def flattened_if_needed(env: gym.Env) -> gym.Env:
    """`env`, wrapped if a `VecEnv` cannot hold its observations."""
    return FlattenSpaces(env) if needs_flattening(env.observation_space) else env
