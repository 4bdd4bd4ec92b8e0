"""A `FiniteMDP` as a Gymnasium env."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ac_family.envs.sampling import Sampler
from sb3_ac_family.mdp import FiniteMDP

COLOURS = {"#": (60, 60, 60), ".": (235, 235, 235), "S": (120, 170, 230), "F": (110, 190, 120), "@": (220, 80, 50)}
CELL_PIXELS = 16
STATES_PER_ROW = 32


class FiniteMDPEnv(gym.Env):
    """Simulates a `FiniteMDP`. `reset(options={"start_state": s})` starts in any of `exploring_start_states`.

    Args:
        mdp: The task. Episodes are truncated at its `time_limit`.
        render_mode: "ansi", "rgb_array", or "human", which prints the text.
    """

    metadata = {"render_modes": ["ansi", "human", "rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, mdp: FiniteMDP, render_mode: str | None = None) -> None:
        self.mdp, self.render_mode = mdp, render_mode
        self.observation_space, self.action_space = deepcopy((mdp.observation_space, mdp.action_space))
        self.exploring_start_states = np.flatnonzero(~mdp.terminal | (mdp.initial > 0))
        self.state = 0
        self._sampler = Sampler(mdp)
        self._observations = list(mdp.index.each(mdp.cells))
        self._n_steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        state = (options or {}).get("start_state")
        if state is None:
            state = self._sampler.start(self.np_random.random())
        elif not (isinstance(state, int | np.integer) and 0 <= state < self.mdp.n_states):
            raise ValueError(f"start_state must be a state number below {self.mdp.n_states}, got {state!r}.")
        self._n_steps = 0
        return self._enter(state)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        choice = int(action) - int(self.mdp.action_space.start)
        if not 0 <= choice < self.mdp.n_actions:
            raise ValueError(f"The action {action!r} is not in {self.action_space}.")
        outcomes = self.mdp.outcomes
        drawn = self._sampler.outcome(self.state, choice, self.np_random.random())
        self._n_steps += 1
        observation, info = self._enter(outcomes.next_state[drawn])
        truncated = bool(self._n_steps == self.mdp.time_limit)
        return observation, float(outcomes.reward[drawn]), bool(outcomes.terminated[drawn]), truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        rows = self._picture()
        if self.render_mode == "rgb_array":
            cells = np.array([[COLOURS[cell] for cell in row] for row in rows], dtype=np.uint8)
            return cells.repeat(CELL_PIXELS, axis=0).repeat(CELL_PIXELS, axis=1)
        text = "\n".join(rows) + "\n"
        return print(text) if self.render_mode == "human" else text

    def _picture(self) -> list[str]:
        """The picture as rows of the characters in `COLOURS`. By default it has one cell for each state, in order."""
        cells = np.where(self.mdp.terminal, "F", ".")
        cells[self.state] = "@"
        width = min(len(cells), STATES_PER_ROW)
        return ["".join(cells[first : first + width]).ljust(width, "#") for first in range(0, len(cells), width)]

    def _enter(self, state: Any) -> tuple[Any, dict[str, Any]]:
        self.state = int(state)
        if self.render_mode == "human":
            self.render()
        masks = self.mdp.action_masks
        return deepcopy(self._observations[state]), {} if masks is None else {"action_mask": masks[state].copy()}
