"""Tasks: those of the textbook, and simulators. Importing this package registers the first with Gymnasium."""

import gymnasium as gym

from sb3_ac_family.envs.batched import FiniteMDPVecEnv
from sb3_ac_family.envs.racetrack import RacetrackEnv
from sb3_ac_family.envs.single import FiniteMDPEnv
from sb3_ac_family.envs.tensor_tasks import TorchCartPole, TorchPendulum
from sb3_ac_family.envs.textbook import InfiniteVarianceEnv, KakadeTwoStateEnv, ShortCorridorEnv
from sb3_ac_family.envs.time_limit import ensure_time_limit

__all__ = [
    "FiniteMDPEnv",
    "FiniteMDPVecEnv",
    "InfiniteVarianceEnv",
    "KakadeTwoStateEnv",
    "RacetrackEnv",
    "ShortCorridorEnv",
    "TorchCartPole",
    "TorchPendulum",
    "ensure_time_limit",
]

gym.register("InfiniteVariance-v0", f"{__name__}:InfiniteVarianceEnv")
gym.register("KakadeTwoState-v0", f"{__name__}:KakadeTwoStateEnv", max_episode_steps=100)
gym.register("Racetrack-v0", f"{__name__}:RacetrackEnv", max_episode_steps=500)
gym.register("ShortCorridor-v0", f"{__name__}:ShortCorridorEnv", max_episode_steps=1000)
