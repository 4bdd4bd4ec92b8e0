"""Training steps per CPU second on one thread, beside peers in the same run.

python -m benchmarks.speed [npg] [equal] [ladder] [a3c] [share] [start]
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from sb3_contrib import TRPO
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.measure import cpu_seconds
from sb3_ac_family import A3C, NPG, REINFORCE, QActorCritic
from sb3_ac_family.zoo import ALGORITHMS

REPEATS = 7
TASKS = ("CartPole-v1", "HalfCheetah-v5")


def build(algorithm: type, env_id: str, n_envs: int = 0, **settings: object) -> BaseAlgorithm:
    """Without `n_envs` the model gets the id, and makes its own `VecEnv`."""
    policy = "MlpPolicy" if "MlpPolicy" in algorithm.policy_aliases else "TabularPolicy"
    env = make_vec_env(env_id, n_envs, seed=0) if n_envs else env_id
    return algorithm(policy, env, seed=0, device="cpu", **settings)


def training(model: BaseAlgorithm, steps: int, clock: Callable[[], float] = time.process_time) -> Callable[[], float]:
    def rate() -> float:
        before, start = model.num_timesteps, clock()
        model.learn(steps, reset_num_timesteps=False)
        return (model.num_timesteps - before) / (clock() - start)

    return rate


def bare(env_id: str, steps: int = 8192) -> Callable[[], float]:
    env = make_vec_env(env_id, seed=0)
    env.reset()
    actions = np.array([[env.action_space.sample()] for _ in range(steps)])
    return lambda: steps / cpu_seconds(lambda: all(env.step(action) for action in actions))


def compare(title: str, ours: Callable[[], float], peer: Callable[[], float]) -> None:
    """The two take turns, so a change in the machine's load falls on both. The first turn warms up."""
    turns = [(ours(), peer()) for _ in range(REPEATS + 1)][1:]
    rates = [statistics.median(column) for column in zip(*turns, strict=True)]
    ratio = statistics.median(own / other for own, other in turns)
    print(f"{title}: {rates[0]:,.0f} against {rates[1]:,.0f} steps/s, ratio {ratio:.2f}", flush=True)


def npg() -> None:
    for task in TASKS:
        for given, n_envs in (("an id", 0), ("a DummyVecEnv", 1)):
            ours, peer = training(build(NPG, task, n_envs), 8192), training(build(TRPO, task, n_envs), 2048)
            compare(f"NPG / TRPO, defaults, {task}, given {given}", ours, peer)


def equal() -> None:
    for task in TASKS:
        for n_envs in (1, 8):
            settings = {"n_steps": 2048 // n_envs, "batch_size": 128, "cg_max_steps": 15, "n_critic_updates": 10}
            settings["sub_sampling_factor"] = 1
            ours, peer = (training(build(kind, task, n_envs, **settings), 4096) for kind in (NPG, TRPO))
            compare(f"NPG / TRPO, TRPO's settings, {task}, {n_envs} envs", ours, peer)


def ladder() -> None:
    for kind in (REINFORCE, QActorCritic):
        ours, peer = training(build(kind, TASKS[0]), 16384), training(build(A2C, TASKS[0]), 2000)
        compare(f"{kind.__name__} / A2C, defaults, {TASKS[0]}", ours, peer)


def a3c() -> None:
    two, one = (training(build(A3C, TASKS[0], n_workers=n), 60_000, time.perf_counter) for n in (2, 1))
    compare(f"A3C, two workers / one, wall time, {TASKS[0]}", two, one)


def share() -> None:
    for key, entry in ALGORITHMS.items():
        task = "FrozenLake-v1" if key.startswith("mc") else "Pendulum-v1" if key == "pathwise_pg" else TASKS[0]
        steps = 3000 if key in ("ac_lambda", "pathwise_pg") else 16384
        compare(f"{key} / bare VecEnv, {task}", training(build(entry.algorithm, task, 1), steps), bare(task))


def start() -> None:
    """What the zoo hook adds to the start of Python."""
    reports = [
        subprocess.run([sys.executable, "-X", "importtime", "-c", ""], capture_output=True, text=True).stderr
        for _ in range(21)
    ]
    lines = [line for report in reports for line in report.splitlines() if line.endswith(" sb3_ac_family_hook")]
    print(f"zoo hook: {statistics.median(int(line.split('|')[1]) for line in lines) / 1000:.2f} ms a start")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (npg, equal, ladder, a3c, share, start)}
    for name in sys.argv[1:] or parts:
        parts[name]()
