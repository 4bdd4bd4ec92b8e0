"""Tiny tasks for the tabular tests."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ac_family import MCControl, MCExploringStarts, MCPrediction, OffPolicyMCControl, OffPolicyMCPrediction

CONTROL = [MCControl, MCExploringStarts, OffPolicyMCControl]
PREDICTION = [MCPrediction, OffPolicyMCPrediction]


class Script(gym.Env):
    """Shows `states` and pays `rewards` in order, whatever is done. The last state is where the episode ends."""

    exploring_start_states = (0,)

    def __init__(self, states, rewards, n_actions=1, terminated=True, truncated=False, mask=None):
        self.observation_space, self.action_space = spaces.Discrete(max(states) + 1), spaces.Discrete(n_actions)
        self.states, self.rewards, self.ending = states, rewards, (terminated, truncated)
        self.info = {} if mask is None else {"action_mask": np.array(mask)}
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.states[0], dict(self.info)

    def step(self, action):
        self.actions.append(int(action))
        self.time += 1
        ending = self.ending if self.time == len(self.rewards) else (False, False)
        return self.states[self.time], self.rewards[self.time - 1], *ending, dict(self.info)


def build(algorithm, env, every=None, **options):
    """`every` is the number of steps between updates, under the name that the class gives it."""
    if every:
        options["train_freq" if algorithm.__name__.startswith("OffPolicy") else "n_steps"] = every
    return algorithm("TabularPolicy", env, **{"seed": 0, **options})


def with_actions(monkeypatch, actions):
    """Make the off-policy algorithms take these actions in turn, as if they had drawn them."""
    script = iter(actions)
    monkeypatch.setattr("sb3_ac_family.core.tabular.draw", lambda *_: np.array([next(script)]))
