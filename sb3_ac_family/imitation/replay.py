"""Putting a teacher's steps into a replay buffer."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_ac_family.experience.replay import end_episodes, refill
from sb3_ac_family.imitation.steps import Steps
from sb3_ac_family.maths.arrays import map_arrays


def add_episodes(buffer: ReplayBuffer, steps: Steps) -> None:
    """If there is not room for all, the last are added."""
    steps = steps.select(slice(-buffer.buffer_size * buffer.n_envs, None))
    kind: Any = DictReplayBuffer if isinstance(buffer.observation_space, spaces.Dict) else ReplayBuffer
    source = kind(len(steps.last), buffer.observation_space, buffer.action_space, "cpu")
    columns = {
        "observations": steps.observations, "next_observations": steps.following, "actions": steps.choices,
        "rewards": steps.rewards, "dones": steps.last, "timeouts": steps.last & ~steps.terminated,
    }  # fmt: skip
    for name, values in columns.items():
        setattr(source, name, map_arrays(lambda part: part[:, None], values))
    source.full = True
    end_episodes(buffer)
    refill(buffer, source)
