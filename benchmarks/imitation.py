"""Learning from a controller, at the defaults.

python -m benchmarks.imitation [log] [detuned] [growth] [--algos NPG PathwisePG] [--seeds 1100 1101 1102]
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium.envs.box2d.lunar_lander import heuristic
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import benchmarks.tasks  # noqa: F401 (it registers the tank)
import sb3_ac_family
from benchmarks.measure import EVALUATION_SEED

LANDER, TANK, EPISODES, EVALUATIONS = "LunarLanderContinuous-v3", "HeatedTank-v0", 10, 10
BUDGETS = {"NPG": 100_000, "PathwisePG": 12_000}
COLUMNS = ["episode", "observation", "action", "reward", "terminated", "truncated", "next_observation"]
CONTINUOUS = argparse.Namespace(unwrapped=argparse.Namespace(continuous=True))
Controller = Callable[[np.ndarray], Any]


def lander(observation: np.ndarray) -> np.ndarray:
    return heuristic(CONTINUOUS, observation)


def detuned_pendulum(observation: np.ndarray) -> np.ndarray:
    """It pumps energy with a quarter of the torque that there is, and so swings many times before it balances."""
    cosine, sine, speed = observation
    if cosine > 0.9:
        return np.clip([-10 * sine - 2 * speed], -2, 2)
    return np.clip([speed * (15 * (1 - cosine) - speed**2 / 2)], -0.5, 0.5)


def detuned_tank(observation: np.ndarray) -> np.ndarray:
    """Proportional control with a tenth of the gain that would suit, and no regard for the flow."""
    return np.clip([15_000 + 600 * (observation[3] - observation[0])], 0, 50_000)


def played(env_id: str, controller: Controller, first_seed: int, is_enough: Callable[[int, int], bool]) -> pd.DataFrame:
    env, rows, episode = gym.make(env_id), [], 0
    while not is_enough(episode, len(rows)):
        observation, ended = env.reset(seed=first_seed + episode)[0], False
        while not ended:
            following, reward, terminated, truncated, _ = env.step(action := np.float32(controller(observation)))
            rows.append((episode, observation, action, reward, terminated, truncated, following))
            observation, ended = following, terminated or truncated
        episode += 1
    return pd.DataFrame(rows, columns=COLUMNS)


def controllers_return(env_id: str, controller: Controller) -> int:
    return round(played(env_id, controller, EVALUATION_SEED, lambda n, _: n == EPISODES)["reward"].sum() / EPISODES)


def greedy_return(model: Any, env_id: str) -> int:
    return round(evaluate_policy(model, make_vec_env(env_id, EPISODES, seed=EVALUATION_SEED), EPISODES)[0])


def curve(model: Any, env_id: str, budget: int) -> list[int]:
    """The greedy return at once, and after each tenth of the budget."""
    returns = [greedy_return(model, env_id)]

    def watch(*_: Any) -> bool:
        if model.num_timesteps % (budget // EVALUATIONS) == 0:
            returns.append(greedy_return(model, env_id))
        return True

    model.learn(budget, ConvertCallback(watch))
    return returns


def log(kind: type, seed: int) -> None:
    teacher = played(LANDER, lander, 1000 * seed, lambda _, n_steps: n_steps >= 5000)
    returns = curve(kind("MlpPolicy", LANDER, seed=seed).imitate(teacher), LANDER, 50_000)
    print(f"{kind.__name__}, seed {seed}, from a log of {controllers_return(LANDER, lander)}: {returns}", flush=True)


def detuned(kind: type, seed: int) -> None:
    for env_id, controller in ((TANK, detuned_tank), ("Pendulum-v1", detuned_pendulum)):
        (space := gym.make(env_id).action_space).seed(0)
        anchors = [controllers_return(env_id, own) for own in (controller, lambda _, space=space: space.sample())]
        returns = curve(
            kind("MlpPolicy", env_id, seed=seed).imitate(controller), env_id, budget := BUDGETS[kind.__name__]
        )
        scratch = greedy_return(kind("MlpPolicy", env_id, seed=seed).learn(budget), env_id)
        run = f"{kind.__name__}, seed {seed}, {env_id}, controller and random {anchors}"
        print(f"{run}: {returns}, from scratch {scratch}", flush=True)


def growth(kind: type, seed: int) -> None:
    small = played(TANK, detuned_tank, seed, lambda _, n_steps: n_steps >= 100_000)
    for teacher in (small, pd.concat([small.assign(episode=small["episode"] + 1000 * copy) for copy in range(10)])):
        model, start = kind("MlpPolicy", TANK, seed=seed), time.process_time()
        model.imitate(teacher)
        seconds = time.process_time() - start
        tracemalloc.start()
        kind("MlpPolicy", TANK, seed=seed).imitate(teacher)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        print(f"{kind.__name__}, {len(teacher):,} steps: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
        tracemalloc.stop()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (log, detuned, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--algos", nargs="+", default=list(BUDGETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1100, 1101, 1102])
    arguments = parser.parse_args()
    for name in arguments.parts:
        for algo in arguments.algos:
            for seed in arguments.seeds:
                parts[name](getattr(sb3_ac_family, algo), seed)
