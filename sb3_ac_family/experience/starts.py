"""Putting envs in random start states, through any `VecEnv`."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import BlackjackEnv
from gymnasium.envs.toy_text.blackjack import draw_card
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.adapters import GymVecEnv
from sb3_ac_family.adapters.batched import rows_of
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.mdp import FiniteMDP
from sb3_ac_family.mdp.blackjack import HANDS
from sb3_ac_family.mdp.gymnasium_models import lists_its_transitions, transition_fields
from sb3_ac_family.mdp.indexing import ObservationIndex

Start = tuple[Any, dict[str, Any]]
"""An observation and its info."""


class RandomStarts:
    """Serves envs that follow the protocol, Gymnasium's toy-text envs and the batched simulator, and refuses others.

    The protocol: the env lists `exploring_start_states`, and `reset(options={"start_state": s})` starts in any of them.
    """

    def __init__(self, venv: VecEnv) -> None:
        self.venv, self._index = venv, ObservationIndex(venv.observation_space)
        self._start: Callable[[int, Any, np.random.Generator], Start] = self._reset_with_option
        self._edits_state = not venv.has_attr("exploring_start_states")
        if venv.observation_space != venv.unwrapped.observation_space:
            raise _refusal(venv, f"{type(venv).__name__} changes its observations")
        if isinstance(simulator := venv.unwrapped, GymVecEnv) and type(simulator.vector_env) is not SyncVectorEnv:
            raise _refusal(venv, "of Gymnasium's vector envs, only a bare SyncVectorEnv lets one env be placed")
        if not self._edits_state:
            self._states = venv.get_attr("exploring_start_states", 0)[0]
            if not len(self._states):
                raise _refusal(venv, "its exploring_start_states is empty")
            return
        # Asked first, because fetching an env from another process needs it to be picklable.
        env = venv.get_attr("unwrapped", 0)[0] if venv.has_attr("P") or venv.has_attr("sab") else None
        if isinstance(env, BlackjackEnv):
            self._states, self._start = HANDS, self._deal
        elif env is not None and lists_its_transitions(env):
            mdp = FiniteMDP(**transition_fields(env), action_space=env.action_space)
            self._states, self._start, self._masks = np.flatnonzero(mdp.reachable), self._place, mdp.action_masks
        else:
            raise _refusal(venv, "it has no way to set its start state")
        if venv.env_is_wrapped(gym.ObservationWrapper, 0)[0] or env.observation_space != venv.observation_space:
            raise _refusal(venv, "a wrapper changes its observations")

    def __getstate__(self) -> dict[str, Any]:
        """SB3's wrappers cannot be copied, and they only pass these calls on."""
        return vars(self) | {"venv": self.venv.unwrapped}

    def restart(self, envs: np.ndarray, was_reset: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, list]:
        """Begin an episode in each of `envs`. Returns their table indices and infos."""
        picks = rng.integers(len(self._states), size=len(envs))
        simulator = self.venv.unwrapped
        if isinstance(simulator, FiniteMDPVecEnv):
            info = simulator.restart(envs, self._states[picks])
            return simulator.mdp.cells[self._states[picks]], rows_of(info, range(len(envs)), len(envs))
        if self._edits_state:
            self.venv.env_method("reset", indices=envs[~was_reset[envs]].tolist())
        starts = [self._start(env, self._states[pick], rng) for env, pick in zip(envs.tolist(), picks, strict=True)]
        return np.concatenate([self._index.cells(start[0]) for start in starts]), [start[1] for start in starts]

    def _reset_with_option(self, env: int, state: Any, rng: np.random.Generator) -> Start:
        return self.venv.env_method("reset", options={"start_state": state}, indices=env)[0]

    def _place(self, env: int, state: int, rng: np.random.Generator) -> Start:
        assert isinstance(self.venv.observation_space, spaces.Discrete)
        observation = int(state + self.venv.observation_space.start)
        self._set(env, s=observation)
        return observation, {} if self._masks is None else {"action_mask": self._masks[state]}

    def _deal(self, env: int, hand: tuple[int, int, int], rng: np.random.Generator) -> Start:
        total, shown, ace = hand
        if ace:
            cards = [1, total - 11]
        elif total == 21:
            cards = [10, 9, 2]
        else:
            cards = [2, total - 2] if total < 12 else [10, total - 10]
        face = {1: "A", 10: "K"}.get(shown, str(shown))
        self._set(env, player=cards, dealer=[shown, draw_card(rng)], dealer_top_card_value_str=face)
        return hand, {}

    def _set(self, env: int, **attributes: Any) -> None:
        for name, value in attributes.items():
            if not self.venv.env_method("set_wrapper_attr", name, value, force=False, indices=env)[0]:
                raise _refusal(self.venv, f"it does not keep its state in `{name}`, as Gymnasium's toy-text envs do")


def _refusal(venv: VecEnv, reason: str) -> ValueError:
    inner = getattr(venv.unwrapped, "envs", [None])[0]
    spec = venv.get_attr("spec", 0)[0] if venv.has_attr("spec") else None
    name = spec.id if spec else type(venv.unwrapped if inner is None else inner.unwrapped).__name__
    return ValueError(
        f"MCExploringStarts cannot start {name} in a random state: {reason}. Give the env, or a wrapper beneath any "
        "that changes observations, a list `exploring_start_states`, and make reset(options={'start_state': s}) "
        "start in s. MCControl needs no such support."
    )
