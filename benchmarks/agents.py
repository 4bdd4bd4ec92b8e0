"""Several agents, at the defaults: two games by self-play, simple_spread beside PPO, and the adapters' own cost.

python -m benchmarks.agents [tictactoe] [connect_four] [spread] [spread_state] [spread_ppo] [cost] [--seeds ...]

The games run without PettingZoo's checking wrappers, which change no rule and take most of a step.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pettingzoo
from mpe2 import simple_spread_v4
from pettingzoo.classic.connect_four.connect_four import raw_env as connect_four_game
from pettingzoo.classic.tictactoe.tictactoe import raw_env as tictactoe_game
from scipy.signal import correlate2d
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.measure import EVALUATION_SEED, cpu_seconds
from sb3_ac_family import NPG, PettingZooVecEnv, TurnBasedEnv

GAMES = 500


def has_line(marks: np.ndarray, length: int) -> bool:
    lines = (np.ones((1, length)), np.ones((length, 1)), np.eye(length), np.eye(length)[::-1])
    return any(correlate2d(marks, line, "valid").max() == length for line in lines)


def losing_lines(model: NPG) -> list[int]:
    """From each seat, the sequences of an opponent's moves that beat the greedy policy, by an exact search."""

    @cache
    def search(own: frozenset, other: frozenset, is_own_turn: bool) -> int:
        board = np.int8([[square in own, square in other] for square in range(9)]).reshape(3, 3, 2)
        free = 1 - board.sum(2, dtype=np.int8).ravel()
        if has_line(board[..., 1], 3) or has_line(board[..., 0], 3) or not free.any():
            return int(has_line(board[..., 1], 3))
        if not is_own_turn:
            return sum(search(own, other | {square}, True) for square in free.nonzero()[0].tolist())
        square = int(model.predict({"observation": board, "action_mask": free}, deterministic=True)[0])
        return search(own | {square}, other, False)

    return [search(frozenset(), frozenset(), goes_first) for goes_first in (True, False)]


def tictactoe(seed: int, n_steps: int | None) -> str:
    model = NPG("MultiInputPolicy", tictactoe_game(), seed=seed)
    seconds = cpu_seconds(lambda: model.learn(n_steps or 1_000_000))
    return f"losing lines from each seat: {losing_lines(model)}, {seconds:.0f} s"


def one_move_ahead(rng: np.random.Generator) -> Callable[[Any], int]:
    """It wins if it can, or else blocks a win, or else moves at random."""

    def move(observation: Any) -> int:
        board, columns = observation["observation"], rng.permutation(observation["action_mask"].nonzero()[0])
        for side in (0, 1):
            for column in columns:
                marks = board[..., side].copy()
                marks[5 - board[:, column].sum(), column] = 1
                if has_line(marks, 4):
                    return column
        return columns[0]

    return move


def connect_four(seed: int, n_steps: int | None) -> str:
    model = NPG("MultiInputPolicy", connect_four_game(), seed=seed)
    results = [f"{cpu_seconds(lambda: model.learn(n_steps or 2_000_000)):.0f} s"]
    for name, opponent in (("random", None), ("one move ahead", one_move_ahead(np.random.default_rng(0)))):
        (env := NPG._wrap_env(TurnBasedEnv(connect_four_game(), opponent))).seed(EVALUATION_SEED)
        returns = np.array(evaluate_policy(model, env, GAMES, return_episode_rewards=True)[0])
        results.append(f"against {name}: {np.mean(returns > 0):.1%} won, {np.mean(returns < 0):.1%} lost")
    return "; ".join(results)


def on_spread(kind: Any, with_state: bool, seed: int, n_steps: int | None) -> str:
    model = kind("MlpPolicy", env := PettingZooVecEnv(simple_spread_v4.parallel_env(), with_state), seed=seed)
    seconds = cpu_seconds(lambda: model.learn(n_steps or 1_000_000))
    env.seed(EVALUATION_SEED)
    return f"{evaluate_policy(model, env, 300)[0]:.1f}, {seconds:.0f} s"


def cost(seed: int, n_steps: int | None) -> str:
    """What an adapter adds to the env's own calls, over whole episodes with the same moves."""

    def first_free(observation: Any) -> int:
        return int(observation["action_mask"].argmax())

    def bare_agents(env: Any) -> None:
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, 0))

    def adapted_agents(env: Any) -> None:
        while not env.advance(np.zeros(env.num_envs, int), read_masks=True).ends[0]:
            pass

    def bare_game(game: Any) -> None:
        game.reset()
        while not (turn := game.last())[2]:
            game.step(first_free(turn[0]))

    def adapted_game(env: Any) -> None:
        turn = (env.reset()[0], 0, False)
        while not turn[2]:
            turn = env.step(first_free(turn[0]))

    def share(*sides: Callable[[], None]) -> str:
        turns = [[timeit.timeit(side, number=5, timer=time.process_time) for side in sides] for _ in range(60)]
        return f"{np.median([adapted / bare for adapted, bare in turns]) - 1:.0%}"

    (agents := PettingZooVecEnv(simple_spread_v4.parallel_env())).reset()
    results = {
        "simple_spread": share(partial(adapted_agents, agents), partial(bare_agents, simple_spread_v4.parallel_env()))
    }
    for name in ("tictactoe-v3", "connect_four-v3"):
        game = pettingzoo.make("aec", f"classic/{name}")
        results[name] = share(partial(adapted_game, TurnBasedEnv(game, first_free)), partial(bare_game, game))
    return str(results)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tictactoe, connect_four, cost)}
    parts |= {"spread": partial(on_spread, NPG, False), "spread_state": partial(on_spread, NPG, True)}
    parts["spread_ppo"] = partial(on_spread, PPO, False)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1301, 1302, 1303])
    parser.add_argument("-n", "--n-timesteps", type=int)
    arguments = parser.parse_args()
    for name in arguments.parts:
        for seed in arguments.seeds:
            print(f"{name}, seed {seed}: {parts[name](seed, arguments.n_timesteps)}", flush=True)
