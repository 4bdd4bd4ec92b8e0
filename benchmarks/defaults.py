"""Final greedy returns of the one-liner: each class at its constructor's defaults, beside SB3's A2C and PPO at theirs.

    python -m benchmarks.defaults [ladder] [dirty] [--seeds 1051 ...]

Runs are kept in out/defaults.jsonl, so a second call trains only what is missing. Delete it after changing a default.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_ac_family as family
from benchmarks.tasks import Dropouts, Sign, lognormal

RUNS = Path(__file__).parents[1] / "out" / "defaults.jsonl"
EVALUATION_SEED = 1_000_000
ON_POLICY = ("NPG", "REINFORCE", "QActorCritic", "A3C", "TDLambdaActorCritic")
LADDER_STEPS = 50_000
GOOD = {
    "CartPole-v1": 500, "Acrobot-v1": -80, "Pendulum-v1": -150, "InvertedDoublePendulum-v5": 9350, "Hopper-v5": 3000,
    "LunarLander-v3": 250, "Reacher-v5": -4, "Blackjack-v1": -0.043, "StockKeeping-v0": 4_000_000,
}  # fmt: skip
"""The return that scores 1, where an untrained policy scores 0. Only Reacher-v5 played no part in tuning."""
SIGNS: dict[str, dict[str, Any]] = {
    "Sign": {},
    "Sign, with one reading of −9999 once it is learned": {},
    "Sign, with x seen through a lognormal of σ = 4": {"seen": lognormal},
    "Sign, as float64 5.4e6 + x": {"seen": lambda x: 5.4e6 + x, "dtype": np.float64},
    "Sign, and then `set_env` with x + 100": {},
    "Sign, with one reward of −1e6 at step 100": {"glitches": {100: -1e6}},
}
DIRTY = {
    "CartPole-v1, with each reading −9999 by a chance of 0.002": ("CartPole-v1", Dropouts),
    "Pendulum-v1, with 100 added to each reward": (
        "Pendulum-v1", lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 100)
    ),
}  # fmt: skip
SIGN_STEPS = {"TDLambdaActorCritic": 6000, "PathwisePG": 3000}
PENDULUM_STEPS = {"REINFORCE": 150_000, "QActorCritic": 150_000, "A3C": 150_000, "PathwisePG": 10_000}


def train_and_score(name: str, task: str, steps: int, seed: int) -> float:
    """The exact return where there is one, and else the mean of 20 episodes."""
    algorithm, env = {"A2C": A2C, "PPO": PPO}.get(name) or getattr(family, name), gym.make(task)
    if algorithm in (A2C, PPO) and isinstance(env.observation_space, gym.spaces.Tuple):
        env = gym.wrappers.FlattenObservation(env)
    model = algorithm("MlpPolicy", env, seed=seed, device="cpu")
    if steps:
        model.learn(steps)
    return greedy_return(model, env, task)


def greedy_return(model: Any, env: gym.Env, task: str) -> float:
    if family.optimal_return(task) is not None:
        return family.exact_return(model, env)
    mean, _ = evaluate_policy(model, make_vec_env(lambda: gym.make(task), 10, seed=EVALUATION_SEED), 20)
    return float(mean)


def stored(measure: Callable[..., Any]) -> Callable[..., Any]:
    """Keep what `measure` returns in `RUNS`, under its arguments."""

    def recalled(*run: Any) -> Any:
        for line in RUNS.read_text().splitlines() if RUNS.exists() else ():
            if (row := json.loads(line))[:-1] == list(run):
                return row[-1]
        result = measure(*run)
        RUNS.parent.mkdir(exist_ok=True)
        with RUNS.open("a") as file:
            print(json.dumps([*run, result]), file=file)
        return result

    return recalled


score = stored(train_and_score)


@stored
def on_sign(name: str, variant: str, seed: int) -> float:
    """The share of right greedy actions. Where the task changes, it learns for as long again."""
    real_actions, steps = name == "PathwisePG", SIGN_STEPS.get(name, 12_000)
    env = Sign(real_actions, **SIGNS[variant])
    model = getattr(family, name)("MlpPolicy", env, seed=seed, device="cpu").learn(steps)
    if "set_env" in variant:
        model.set_env(env := Sign(real_actions, seen=lambda x: x + 100))
        model.learn(max(steps, 6000), reset_num_timesteps=False)
    elif "once it is learned" in variant:
        readings = iter([-9999.0])
        model.set_env(Sign(real_actions, seen=lambda x: next(readings, x)))
        model.learn(steps // 2, reset_num_timesteps=False)
    return env.accuracy(model)


@stored
def on_dirty(name: str, variant: str, seed: int) -> float:
    """The return in the clean task, after learning in the dirty one."""
    task, spoil = DIRTY[variant]
    model = getattr(family, name)("MlpPolicy", env := spoil(gym.make(task)), seed=seed, device="cpu")
    steps = PENDULUM_STEPS.get(name, LADDER_STEPS) if task == "Pendulum-v1" else LADDER_STEPS
    return greedy_return(model.learn(steps), env, task)


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 20 else 1 if abs(value) >= 1 else 3}f}".replace("-", "−")


def ladder(seeds: list[int]) -> None:
    def means(name: str, steps: int) -> np.ndarray:
        return np.array([np.mean([score(name, task, steps, seed) for seed in seeds]) for task in GOOD])

    untrained = means("PPO", 0)
    columns = {"untrained": untrained} | {name: means(name, LADDER_STEPS) for name in (*ON_POLICY, "PPO", "A2C")}
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row, task in enumerate(GOOD):
        print(f"| {task} | {' | '.join(number(column[row]) for column in columns.values())} |")
    scores = (np.mean((column - untrained) / (list(GOOD.values()) - untrained)) for column in columns.values())
    print(f"| mean score | {' | '.join(f'{value:.2f}' for value in scores)} |".replace("-", "−"))


def listing(runs: list[tuple[str, str, int]], seeds: list[int]) -> None:
    print("| Class | Task | Steps | Mean | Each seed |\n|---|---|--:|--:|---|")
    for name, task, steps in runs:
        scores = [score(name, task, steps, seed) for seed in seeds]
        each = ", ".join(map(number, scores))
        print(f"| `{name}` | {task} | {steps // 1000}k | {number(np.mean(scores))} | {each} |", flush=True)


def dirty(seeds: list[int], names: tuple[str, ...] = (*ON_POLICY, "PathwisePG")) -> None:
    def cell(name: str, variant: str) -> str:
        if variant in SIGNS:
            return f"{np.mean([on_sign(name, variant, seed) for seed in seeds]):.2f}"
        if name == "PathwisePG" and "CartPole" in variant:  # Its actions are discrete.
            return ""
        return number(np.mean([on_dirty(name, variant, seed) for seed in seeds]))

    print(f"| | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for variant in (*SIGNS, *DIRTY):
        print(f"| {variant} | {' | '.join(cell(name, variant) for name in names)} |", flush=True)


if __name__ == "__main__":
    parts = {"ladder": ladder, "dirty": dirty}
    parser = argparse.ArgumentParser(description="Final greedy returns at the constructors' defaults.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(parts)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1051, 1052, 1053])
    options = parser.parse_args()
    th.set_num_threads(1)
    for part in options.parts or parts:
        parts[part](options.seeds)
