"""Small PettingZoo envs whose values are known."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from sb3_ac_family.zoo import PettingZooEntry

VALUES = [2, 1.5, 1, 15, 10]
"""Of the states of `Shifts`, at γ = 0.5."""


class Shifts(ParallelEnv):
    """Four steps. "always" is paid 1 in state 0 until a time limit. "early" is paid 1 in states 1 and 2, and leaves.

    "late" then joins, and is paid 10 in states 3 and 4. An absent agent is offered 1,000, which nobody may learn from.
    Masks, in the infos, allow only the action that the time has modulo 2.
    """

    metadata: ClassVar = {}
    possible_agents = ("always", "early", "late")
    state_space = spaces.Box(0, 4, (1,))

    def __init__(self, masked=False, render_mode=None):
        self.masked, self.seeds = masked, []

    def observation_space(self, agent):
        return spaces.Discrete(6)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.float32([self.time])

    def _seen(self, agents):
        states = {"always": 0, "early": [1, 2, 5, 5, 5][self.time], "late": [5, 5, 3, 4, 5][self.time]}
        info = {"action_mask": np.int8([1 - self.time % 2, self.time % 2])} if self.masked else {}
        return {agent: states[agent] for agent in agents}, dict.fromkeys(agents, info)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["always", "early"]
        self.seeds.append(seed)
        return self._seen(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        assert not self.masked or set(actions.values()) == {self.time % 2}
        self.time += 1
        self.agents = [["always", "early"], ["always", "late"], ["always", "late"], []][self.time - 1]
        observations, infos = self._seen({*actions, *self.agents})
        rewards = dict.fromkeys(self.possible_agents, 1000) | {agent: 10 if agent == "late" else 1 for agent in actions}
        gone = {agent: agent not in self.agents for agent in observations}
        cut = {agent: agent == "always" and gone[agent] for agent in gone}
        return observations, rewards, {agent: gone[agent] and not cut[agent] for agent in gone}, cut, infos


class Nim(AECEnv):
    """Take one or two from a heap of 7. Whoever takes the last wins, so one should leave a multiple of 3.

    Each move also pays the other seat 0.01, between its turns.
    """

    metadata: ClassVar = {}
    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def observe(self, agent):
        return self.heap

    def reset(self, seed=None, options=None):
        self.heap, self.agents, self.agent_selection = 7, list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self._offer()

    def _offer(self):
        self.infos = {agent: {"action_mask": np.int8([self.heap > 0, self.heap > 1])} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        assert 1 <= action <= min(self.heap, 2)
        self.heap -= int(action)
        self.agent_selection = other = "second" if mover == "first" else "first"
        won, self._cumulative_rewards[mover] = self.heap == 0, 0
        self.rewards, self.terminations = {mover: 1 * won, other: 0.01 - won}, dict.fromkeys(self.agents, won)
        self._accumulate_rewards()
        return self._offer()


gym.register("Shifts-v0", lambda **options: PettingZooEntry(Shifts(**options)))
