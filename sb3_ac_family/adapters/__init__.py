"""The one boundary to the env: an adapter for each kind of env, all of which give the same `Step`."""

from sb3_ac_family.adapters.agents import PettingZooVecEnv
from sb3_ac_family.adapters.choice import with_masks
from sb3_ac_family.adapters.flatten import FlattenSpaces
from sb3_ac_family.adapters.gym_vector import GymVecEnv
from sb3_ac_family.adapters.turns import TurnBasedEnv

__all__ = ["FlattenSpaces", "GymVecEnv", "PettingZooVecEnv", "TurnBasedEnv", "with_masks"]
