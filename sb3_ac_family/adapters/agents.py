"""The adapter for PettingZoo's parallel envs, in which all agents act at once."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ac_family import checks
from sb3_ac_family.adapters.batched import BatchedVecEnv, Info, VectorInfos
from sb3_ac_family.adapters.step import Step
from sb3_ac_family.maths.arrays import copied
from sb3_ac_family.spaces.flat import MAX_ENTITIES, FlatDict, needs_flattening
from sb3_ac_family.spaces.observations import zeros
from sb3_ac_family.spaces.parts import Actions
from sb3_ac_family.spaces.support import SIMPLE_SPACES, require_observations

STATE = "global_state"


def is_pettingzoo(env: Any, kind: str) -> bool:
    """PettingZoo is an extra. A program that has not imported it has none of its envs."""
    return "pettingzoo" in sys.modules and isinstance(env, getattr(sys.modules["pettingzoo"], kind))


def shared_spaces(envs: Sequence[Any]) -> tuple[spaces.Space, spaces.Space]:
    """The observations and the actions of every agent."""
    agents = [
        (agent, env.observation_space(agent), env.action_space(agent)) for env in envs for agent in env.possible_agents
    ]
    for other in agents[1:]:
        for name, first, own in zip(("observations", "actions"), agents[0][1:], other[1:], strict=True):
            if own != first:
                raise ValueError(
                    f"All agents share one policy, so they need the same spaces. But the {name} of {agents[0][0]!r} "
                    f"are {first}, and those of {other[0]!r} are {own}. A wrapper can pad them to one size."
                )
    require_observations("A PettingZoo env", agents[0][1], SIMPLE_SPACES)
    return agents[0][1:]


def agents_space(envs: Sequence[Any], with_state: bool, max_entities: int) -> spaces.Space:
    """What a `VecEnv` holds of an agent's observations."""
    own, limit = shared_spaces(envs)[0], checks.positive_int("max_entities", max_entities)
    if not checks.boolean("with_state", with_state):
        return FlatDict.of(own, limit) if needs_flattening(own) or isinstance(own, spaces.Tuple) else own
    if not isinstance(state := getattr(envs[0], "state_space", None), SIMPLE_SPACES):
        raise ValueError(f"with_state=True needs an env with state() and a state_space of one array, got {state}")
    return FlatDict.of(own, limit, critic_only={STATE: state})


class PettingZooVecEnv(BatchedVecEnv):
    """PettingZoo's parallel envs as a `VecEnv` for any SB3 algorithm, with a row for each possible agent of each.

    An episode and its return are one agent's. While an agent is absent its row pays 0 and its action is ignored, and
    `done` is reported when it next appears. The algorithms of this package leave those steps out.

    Args:
        envs: A parallel env, or a list of copies of one.
        with_state: Add `env.state()` as the part "global_state", which the algorithms of this package give to the
            critic alone.
        max_entities: As for `FlattenSpaces`, whose form nested observations and sets take here.
    """

    def __init__(self, envs: Any, with_state: bool = False, max_entities: int = MAX_ENTITIES) -> None:
        self.pettingzoo_envs = envs = list(envs) if isinstance(envs, list | tuple) else [envs]
        if not (envs and all(is_pettingzoo(env, "ParallelEnv") for env in envs)):
            raise TypeError(f"PettingZooVecEnv takes parallel envs, not {envs}. For a game in turns, use TurnBasedEnv.")
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ValueError("The list holds the same env twice. Make a new one for each copy.")
        self.agents = [(index, agent) for index, env in enumerate(envs) for agent in env.possible_agents]
        """Each row's env and agent."""
        self._rows = [{own: row for row, (i, own) in enumerate(self.agents) if i == env} for env in range(len(envs))]
        self._with_state = with_state
        super().__init__(len(self.agents), agents_space(envs, with_state, max_entities), shared_spaces(envs)[1])
        self._observations = zeros(self.observation_space, self.num_envs)

    def _reset_all(self) -> tuple[Any, Info]:
        infos: dict[int, Any] = {}
        for index, rows in enumerate(self._rows):
            first = min(rows.values())
            self._reset(index, infos, seed=self._seeds[first], options=self._options[first] or None)
        self.next_idle = self._absent()
        return copied(self._observations), self._columns(infos)

    def _reset(self, index: int, infos: dict[int, Any], **arguments: Any) -> None:
        observations, own = (env := self.pettingzoo_envs[index]).reset(**arguments)
        if not env.agents:
            raise ValueError(f"{env} has no agents after a reset.")
        self._observe(index, observations)
        infos.update({row: own.get(agent, {}) for agent, row in self._rows[index].items()})

    def _simulate(self, actions: Any) -> tuple[Step, VectorInfos]:
        actions, idle = Actions(actions) if isinstance(actions, dict | tuple) else actions, self.next_idle
        rewards, (ends, truncated), infos = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool), {}
        for index, (env, rows) in enumerate(zip(self.pettingzoo_envs, self._rows, strict=True)):
            acting = list(env.agents)
            observations, paid, stopped, cut, own = env.step({agent: actions[rows[agent]] for agent in acting})
            for agent in acting:
                rewards[row := rows[agent]] = paid.get(agent, 0.0)
                if agent not in env.agents:
                    ends[row], truncated[row] = True, cut.get(agent) and not stopped.get(agent)
                    if truncated[row] and agent not in observations:
                        raise ValueError(f"The env cut the episode of {agent!r} short, and gave no last observation.")
                elif stopped.get(agent) or cut.get(agent):
                    raise ValueError(f"The env has ended the episode of {agent!r}, and still lists it in env.agents.")
            self._observe(index, observations)
            infos.update({rows[agent]: info for agent, info in own.items() if info and agent in rows})
        last, final = copied(self._observations), self._columns(infos)
        over = [index for index, env in enumerate(self.pettingzoo_envs) if not env.agents]
        for index in over:
            self._reset(index, infos)
        observations, following = (copied(self._observations), self._columns(infos)) if over else (last, final)
        self.next_idle = self._absent()
        step = Step(observations, rewards, ends, truncated, (idle | ends) & ~self.next_idle, last, idle)
        step.is_eventful = bool(np.count_nonzero(ends) or np.count_nonzero(step.starts))
        return step, VectorInfos(following, final, following)

    def _absent(self) -> np.ndarray:
        return np.array([agent not in self.pettingzoo_envs[index].agents for index, agent in self.agents])

    def _observe(self, index: int, observations: dict[Any, Any]) -> None:
        """An agent that has none keeps the one that it had."""
        space, stored = self.observation_space, self._observations
        state = {STATE: self.pettingzoo_envs[index].state()} if self._with_state else {}
        for agent, row in self._rows[index].items():
            if (own := observations.get(agent)) is not None:
                own = space.flattened(own) | state if type(space) is FlatDict else own
                for key, rows in stored.items() if isinstance(stored, dict) else [(None, stored)]:
                    rows[row] = own if key is None else own[key]

    def _columns(self, infos: dict[int, Any]) -> Info:
        columns: Info = {}
        for row, info in infos.items():
            for key, value in info.items():
                if key not in columns:
                    columns[key], columns[f"_{key}"] = np.full(self.num_envs, None), np.zeros(self.num_envs, bool)
                columns[key][row], columns[f"_{key}"][row] = value, True
        return columns

    # The rest of a VecEnv. A row stands for its agent's env.

    def _envs_at(self, indices: VecEnvIndices) -> list[Any]:
        return [self.pettingzoo_envs[self.agents[row][0]] for row in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        default = (None,) if attr_name == "render_mode" else ()
        return [getattr(env, attr_name, *default) for env in self._envs_at(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for env in self._envs_at(indices):
            setattr(env.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """It is called once for each env."""
        envs = self._envs_at(indices)
        results = {id(env): getattr(env, method_name)(*args, **kwargs) for env in {id(e): e for e in envs}.values()}
        return [results[id(env)] for env in envs]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [env.render() for env in self.pettingzoo_envs]

    def close(self) -> None:
        for env in self.pettingzoo_envs:
            env.close()
