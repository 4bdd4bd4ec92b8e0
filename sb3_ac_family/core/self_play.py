"""The opponents of a model that learns a game in turns: itself, earlier copies of itself, and chance."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecMonitor, VecTransposeImage

from sb3_ac_family.adapters.base import Adapter, layers_of, members_of, pool_of
from sb3_ac_family.adapters.flatten import FlattenSpaces
from sb3_ac_family.adapters.players import Player
from sb3_ac_family.adapters.turns import Opponent, TurnBasedEnv
from sb3_ac_family.declarations import PlainData
from sb3_ac_family.experience.collector import Model

MOST_COPIES, FEWEST_STEPS, GROWTH = 12, 2048, 1.2
"""A copy is kept each time that the steps have grown by a factor, so the pool spans most of the run."""
RANDOM_GAMES, EARLIER_GAMES, RANDOM_MOVES = 0.1, 0.2, 0.3
"""In the other games the present policy plays, with that share of random moves: alone, it would meet few positions."""
OPENING_CHANCE = 0.65
"""Those games have exploring starts, or the policy would never learn to punish a bad reply to a move that it avoids."""
HARMLESS = (Adapter, VecMonitor, VecTransposeImage, Monitor, FlattenSpaces, TimeLimit, RecordEpisodeStatistics)
"""With those that `gym.make` adds, the wrappers under which an opponent sees a position as the learner would."""


@dataclass
class Pool(PlainData):
    """The weights of the earlier copies, and the steps of self-play in all and at the latest copy."""

    weights: list[dict[str, Any]] = field(default_factory=list)
    n_steps: int = 0
    copied_at: int = 0


class SelfPlay:
    def __init__(self, model: Model, pool: Pool) -> None:
        self._model, self._pool, self._counted = model, pool, model.num_timesteps
        self._present, self._copies = Player(model.policy), dict[int, Player]()
        self._results: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=model._stats_window_size))

    def draw(self, rng: np.random.Generator) -> Opponent:
        self._keep_a_copy_if_due()
        if (chance := rng.random()) < RANDOM_GAMES:
            return Opponent(name="random")
        if chance < RANDOM_GAMES + EARLIER_GAMES and (earlier := self._pool.weights):
            return Opponent(self._player_with(earlier[rng.integers(len(earlier))]), name="earlier")
        has_memory = getattr(self._model.policy, "memory_size", 0)  # It would not have seen the opening.
        return Opponent(self._present, RANDOM_MOVES, opening_chance=0.0 if has_memory else OPENING_CHANCE)

    def note(self, opponent: Opponent, total: float) -> None:
        if opponent.name:
            (results := self._results[opponent.name]).append(total)
            self._model.logger.record(f"self_play/return_against_{opponent.name}", sum(results) / len(results))

    def _keep_a_copy_if_due(self) -> None:
        pool, now = self._pool, self._model.num_timesteps
        pool.n_steps, self._counted = pool.n_steps + now - self._counted, now
        if pool.n_steps >= max(GROWTH * pool.copied_at, pool.copied_at + FEWEST_STEPS):
            pool.weights.append(copy.deepcopy(dict(self._model.policy.state_dict())))
            pool.copied_at = pool.n_steps
            if len(pool.weights) > MOST_COPIES:
                self._copies.pop(id(pool.weights.pop(0)), None)

    def _player_with(self, weights: dict[str, Any]) -> Player:
        if id(weights) not in self._copies:
            (policy := copy.deepcopy(self._model.policy)).load_state_dict(weights)
            self._copies[id(weights)] = Player(policy)
        return self._copies[id(weights)]

    def __reduce__(self) -> tuple:
        """A copy of a model that is learning holds its env, and has a league of its own once it learns."""
        return type(None), ()


@contextmanager
def playing_itself(model: Model) -> Iterator[None]:
    """Within the block, the model's games that have no opponent get theirs from it."""
    games = games_without_opponent(model.env)
    if games:
        model._pool_of_copies = model._pool_of_copies or Pool()
    league = SelfPlay(model, model._pool_of_copies) if games else None
    try:
        for game in games:
            game.change_league(league)
        yield
    finally:
        for game in games:
            game.change_league(None)


def plays_itself(model: Model) -> bool:
    return model._pool_of_copies is not None if model.env is None else bool(self_play_envs(model.env))


def self_play_envs(env: VecEnv) -> list[gym.Env]:
    return [own for own in members_of(env) if isinstance(own.unwrapped, TurnBasedEnv) and own.unwrapped.wants_self_play]


def games_without_opponent(env: VecEnv) -> list[TurnBasedEnv]:
    """Refuses those that self-play cannot serve."""
    layers, members = list(layers_of(env)), self_play_envs(env)
    is_remote = isinstance(pool_of(env), SubprocVecEnv | gym.vector.AsyncVectorEnv)
    if is_remote and layers[-1].has_attr("wants_self_play") and any(layers[-1].get_attr("wants_self_play")):
        raise ValueError("Self-play needs its games in this process. Give a list of games, or give each an opponent.")
    wrappers = [*layers[:-1], *(wrapper for member in members for wrapper in _wrappers_of(member))] if members else []
    if other := [own for own in wrappers if not isinstance(own, (*HARMLESS, OrderEnforcing, PassiveEnvChecker))]:
        raise ValueError(
            f"In self-play the opponents would not see or act through {type(other[0]).__name__}. Wrap the PettingZoo "
            "env itself, or give TurnBasedEnv an opponent."
        )
    return [member.unwrapped for member in members]  # type: ignore[misc]


def _wrappers_of(env: gym.Env) -> list[gym.Env]:
    return [env, *_wrappers_of(env.env)] if isinstance(env, gym.Wrapper) else []
