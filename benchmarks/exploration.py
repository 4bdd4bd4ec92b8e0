"""Rare rewards and pixels at the constructors' defaults, and what each part of the exploration adds.

python -m benchmarks.exploration [rare] [ablation] [minatar] [minatar_ppo] [--seeds 1200 ...]

Runs are kept as `benchmarks.defaults` keeps them. A run that warns that it may not have learned fails.
"""

import argparse
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_ac_family as family
from benchmarks.defaults import EVALUATION_SEED, greedy_return, listing, number, score, stored
from benchmarks.measure import cpu_seconds
from sb3_ac_family.nets.grids import SmallCNN

RARE = [
    ("NPG", "FrozenLake-v1", 100_000), ("NPG", "FrozenLake8x8-v1", 500_000), ("NPG", "Taxi-v4", 300_000),
    ("NPG", "MountainCar-v0", 100_000), ("NPG", "MountainCarContinuous-v0", 100_000),
    ("NPG", "WideBounds-v0", 100_000), ("NPG", "InvertedDoublePendulum-v5", 100_000),
    ("REINFORCE", "Acrobot-v1", 100_000),
]  # fmt: skip
ABLATION = [
    ("NPG", "FrozenLake8x8-v1", 500_000, "novelty_coef"), ("NPG", "MountainCarContinuous-v0", 100_000, "novelty_coef"),
    ("REINFORCE", "Acrobot-v1", 100_000, "novelty_coef"), ("NPG", "FrozenLake8x8-v1", 500_000, "entropy_floor"),
    ("NPG", "Taxi-v4", 300_000, "entropy_floor"), ("NPG", "InvertedDoublePendulum-v5", 100_000, "std_floor"),
    ("NPG", "HalfCheetah-v5", 300_000, "momentum"),
]  # fmt: skip
GAMES = ("breakout", "space_invaders")


@stored
def without(name: str, task: str, steps: int, setting: str, seed: int) -> float:
    model = getattr(family, name)("MlpPolicy", env := gym.make(task), seed=seed, device="cpu", **{setting: 0})
    with warnings.catch_warnings(action="ignore"):
        return greedy_return(model.learn(steps), env, task)


@stored
def on_minatar(name: str, game: str, steps: int, seed: int) -> tuple[float, float]:
    """The score and the CPU seconds. Each class has 16 envs of 128 steps, and a `SmallCNN` for each network."""
    from minatar.gym import BaseEnv

    def envs(seed: int) -> Any:
        return make_vec_env(lambda: gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 2000), 16, seed)

    same_network = {"features_extractor_class": SmallCNN, "share_features_extractor": False, "net_arch": []}
    kind, settings = (PPO, {"policy_kwargs": same_network, "n_steps": 128}) if name == "PPO" else (family.NPG, {})
    model = kind("CnnPolicy", envs(100 * seed), seed=100 * seed, device="cpu", **settings)
    seconds = cpu_seconds(lambda: model.learn(steps))
    return float(evaluate_policy(model, envs(EVALUATION_SEED), 64)[0]), seconds


def ablation(seeds: list[int]) -> None:
    print("| Set to 0 | Class | Task | Steps | Default | Without | Each seed without |\n|---|---|---|--:|--:|--:|---|")
    for name, task, steps, setting in ABLATION:
        default = [score(name, task, steps, seed) for seed in seeds]
        off = [without(name, task, steps, setting, seed) for seed in seeds]
        figures = f"{number(np.mean(default))} | {number(np.mean(off))} | {', '.join(map(number, off))}"
        print(f"| `{setting}` | `{name}` | {task} | {steps // 1000}k | {figures} |", flush=True)


def minatar(name: str, games: list[str], seeds: list[int], steps: int = 1_000_000) -> None:
    for game in games:
        for seed in seeds:
            found, seconds = on_minatar(name, game, steps, seed)
            print(f"MinAtar {game}, {name}, seed {seed}: {found:.1f} after {seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    parts = {"rare": lambda seeds: listing(RARE, seeds), "ablation": ablation}
    parts["minatar"] = lambda seeds: minatar("NPG", options.games, seeds)
    parts["minatar_ppo"] = lambda seeds: minatar("PPO", options.games, seeds)
    parser = argparse.ArgumentParser(description="Final greedy returns on rare rewards and on pixels.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(parts)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1200, 1201, 1202])
    parser.add_argument("--games", nargs="+", default=GAMES)
    options = parser.parse_args()
    th.set_num_threads(1)
    warnings.filterwarnings("error", ".* may not have learned")
    for part in options.parts or parts:
        parts[part](options.seeds)
