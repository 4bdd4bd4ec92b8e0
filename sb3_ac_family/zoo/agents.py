"""PettingZoo's parallel envs in the zoo, which knows only Gymnasium's ids."""

import time
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_ac_family.adapters.agents import PettingZooVecEnv, agents_space, shared_spaces
from sb3_ac_family.adapters.base import innermost
from sb3_ac_family.spaces.flat import MAX_ENTITIES


class PettingZooEntry(gym.Env):
    """Lets a parallel env be registered under a Gymnasium id. The zoo trains on a `PettingZooVecEnv` of its copies.

    It has one agent's spaces, and cannot be stepped. The arguments are those of `PettingZooVecEnv`, for one env.
    """

    def __init__(self, env: Any, with_state: bool = False, max_entities: int = MAX_ENTITIES) -> None:
        self.pettingzoo_arguments = (env, with_state, max_entities)
        self.observation_space, self.action_space = (
            agents_space([env], with_state, max_entities),
            shared_spaces([env])[1],
        )
        self.render_mode, self.metadata = getattr(env, "render_mode", None), dict(getattr(env, "metadata", {}))

    def reset(self, **_: Any) -> NoReturn:
        raise RuntimeError("This id stands for several agents, for the zoo. Elsewhere, give the PettingZoo env itself.")


def as_agents(envs: VecEnv, seed: int | None, monitor_dir: str | None) -> VecEnv:
    """`envs`, unless they are entries."""
    if not envs.has_attr("pettingzoo_arguments"):
        return envs
    entries = envs.get_attr("pettingzoo_arguments")
    envs.close()
    (agents := PettingZooVecEnv([entry[0] for entry in entries], *entries[0][1:])).seed(seed)
    return MonitorFile(agents, monitor_dir)  # Also with no file, since SB3 wants the same wrappers for evaluation.


class MonitorFile(VecEnvWrapper):
    """Writes the episodes that the adapter reports. `VecMonitor` would count the steps of absent agents."""

    def __init__(self, agents: VecEnv, folder: str | None) -> None:
        super().__init__(agents)
        self._writer = None if folder is None else ResultsWriter(str(Path(folder, "0")), {"t_start": time.time()})

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for row in dones.nonzero()[0]:
            if self._writer and "episode" in infos[row]:
                self._writer.write_row(infos[row]["episode"])
        return observations, rewards, dones, infos

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self.venv.close()


def has_agents(envs: VecEnv) -> bool:
    return isinstance(innermost(envs), PettingZooVecEnv)


class OneAgentShown(VecEnvWrapper):
    """`enjoy` takes one env for one row. So it is told only where the first agent's episodes end, and prints those."""

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards, np.asarray(dones[:1]), infos
