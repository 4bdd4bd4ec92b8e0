"""A PettingZoo game in turns, as one seat sees it."""

import copy
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from sb3_ac_family.adapters.agents import is_pettingzoo, shared_spaces
from sb3_ac_family.adapters.players import Player
from sb3_ac_family.spaces.masks import MASK_PART
from sb3_ac_family.spaces.parts import codec_for

MOST_EMPTY_GAMES = 1000


@dataclass
class Opponent:
    """Who plays the other seats of one game: a `Player`, a function of one observation, or None for chance."""

    player: Any = None
    random_share: float = 0.0
    """Of its moves."""
    name: str | None = None
    """The results against it are logged under this."""
    opening_chance: float = 0.0
    """That chance makes the learner's first move for it, and then its next, before the episode starts."""


class League(Protocol):
    """Gives an opponent for each game, and is told the learner's return against it."""

    def draw(self, rng: np.random.Generator) -> Opponent: ...

    def note(self, opponent: Opponent, total: float) -> None: ...


class TurnBasedEnv(gym.Env):
    """A PettingZoo AEC env as a Gymnasium env. An episode is one game from one seat, and the seats take turns.

    A step runs from the seat's move to its next turn, or to the end of its game, and pays the rewards between.

    Args:
        game: The AEC env.
        opponent: Who plays the other seats: a model, or a function from an observation to an action. With None, a
            model of this package that learns here plays itself, and anyone else meets random moves.
    """

    league: League | None = None
    """Set by a model for the length of `learn`."""
    _playing: Opponent | None = None
    _states: dict[Any, Any]
    _is_whole_game = False

    def __init__(self, game: Any, opponent: Any = None) -> None:
        if not is_pettingzoo(game, "AECEnv"):
            raise TypeError(f"TurnBasedEnv takes an AEC env, not {game!r}. For a parallel one, use PettingZooVecEnv.")
        if not (opponent is None or callable(opponent) or Player.suits(opponent)):
            raise TypeError(f"opponent must be a model or a function of one observation, got {opponent!r}")
        self.pettingzoo_envs, self.wants_self_play = [game], opponent is None
        self.opponent = Player(opponent) if Player.suits(opponent) else opponent
        self.observation_space, self.action_space = copy.deepcopy(shared_spaces([game]))
        self.render_mode, self.metadata = getattr(game, "render_mode", None), dict(getattr(game, "metadata", {}))
        self.seat: Any = None
        self._codec = codec_for(self.action_space)
        self._n_games, self._total = 0, 0.0

    def change_league(self, league: League | None) -> None:
        """The game under way goes on against a new opponent, and its result is not noted."""
        self.league, self._playing, self._is_whole_game = league, None, False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        (game,), self._n_games = self.pettingzoo_envs, self._n_games if seed is None else seed
        for attempt in range(MOST_EMPTY_GAMES):
            self._playing = None
            self.seat = game.possible_agents[self._n_games % len(game.possible_agents)]
            self._n_games += 1
            game.reset(seed=None if attempt else seed, options=options)
            while self._play_the_others():
                observation, _, terminated, truncated, info = game.last()
                if terminated or truncated:
                    break
                if self.np_random.random() >= self._present_opponent().opening_chance:
                    self._is_whole_game, self._total = True, 0.0
                    return observation, dict(info)
                game.step(self._random_move(_masks_of(observation, info)))
        raise ValueError(f"{MOST_EMPTY_GAMES} games in a row have ended before the learner's first move.")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (game,) = self.pettingzoo_envs
        self.seat = game.agent_selection
        game.step(action)
        if not self._play_the_others():
            raise ValueError(
                f"The game has removed {self.seat!r} without the last turn that PettingZoo's API gives it."
            )
        observation, reward, terminated, truncated, info = game.last()
        self._total += reward
        if (terminated or truncated) and self.league and self._is_whole_game:
            self.league.note(self._present_opponent(), self._total)
        return observation, reward, terminated, truncated, dict(info)

    def _play_the_others(self) -> bool:
        """Until the seat's turn. False if the game is over without one."""
        (game,) = self.pettingzoo_envs
        while game.agents and (agent := game.agent_selection) != self.seat:
            has_ended = game.terminations[agent] or game.truncations[agent]
            game.step(None if has_ended else self._move(agent, game.observe(agent), game.infos[agent]))
        return bool(game.agents)

    def _present_opponent(self) -> Opponent:
        if self._playing is None:
            self._playing = self.league.draw(self.np_random) if self.league else Opponent(self.opponent)
            self._states = {}
        return self._playing

    def _move(self, agent: Any, observation: Any, info: dict[str, Any]) -> Any:
        opponent, masks = self._present_opponent(), _masks_of(observation, info)
        player, is_random = opponent.player, opponent.player is None or self.np_random.random() < opponent.random_share
        if isinstance(player, Player):
            # One that has memory must also see the positions in which chance moves for it.
            if not is_random or hasattr(player.model, "lstm_actor"):
                action, self._states[agent] = player.act(observation, self._states.get(agent), masks)
        elif not is_random:
            action = player(observation)
        return self._random_move(masks) if is_random else action

    def _random_move(self, masks: Any) -> Any:
        """Each allowed option is equally likely. A Box's numbers are normal around its centre."""
        distribution = self._codec.distribution
        noise = distribution.noise(self.np_random, (1,))
        outputs = np.zeros((1, noise.shape[1] + (len(distribution.real.low) if distribution.real else 0)), np.float32)
        if masks is not None:
            outputs = distribution.restricted(outputs, ~self._codec.mask_layout.rows(masks, 1))
        return self._codec.decode(distribution.sample(outputs, noise))[0]

    def render(self) -> Any:
        return self.pettingzoo_envs[0].render()

    def close(self) -> None:
        self.pettingzoo_envs[0].close()


def _masks_of(observation: Any, info: dict[str, Any]) -> Any:
    return (observation if isinstance(observation, dict) and MASK_PART in observation else info).get(MASK_PART)
