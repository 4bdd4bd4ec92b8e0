"""Training steps per CPU second on one thread, beside peers in the same run.

python -m benchmarks.speed [npg] [equal] [ladder] [a3c] [share] [predict] [breakdown] [start]
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO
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
    """The Gymnasium env alone."""
    env = gym.make(env_id)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(steps)]
    return lambda: steps / cpu_seconds(lambda: [any(env.step(action)[2:4]) and env.reset() for action in actions])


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
        compare(f"{key} / bare env, {task}", training(build(entry.algorithm, task), steps), bare(task))


def predict() -> None:
    def rate(kind: type, deterministic: bool) -> Callable[[], float]:
        model = build(kind, TASKS[0])
        one = model.observation_space.sample()
        return lambda: 500 / cpu_seconds(lambda: [model.predict(one, deterministic=deterministic) for _ in range(500)])

    for deterministic in (True, False):
        compare(f"predict({deterministic=}), NPG / PPO", rate(NPG, deterministic), rate(PPO, deterministic))


def breakdown() -> None:
    """Where NPG's time goes, by the innermost of these functions at each tick of a timer."""
    parts = {"BoundedMonitor.step": "the env and its Monitor", "_compiled_actor.<locals>.act": "acting"}
    parts |= dict.fromkeys(("Layers.forward", "Layers.backward", "Layers.tangent"), "the update's kernels")
    parts |= {"PolicyGradientAlgorithm.train": "the rest of the update", "Collector.collect": "the rest of collecting"}
    ticks: Counter[str] = Counter()

    def tick(_: int, frame: Any) -> None:
        names = (own.f_code.co_qualname for own, _ in traceback.walk_stack(frame))
        ticks[next((parts[name] for name in names if name in parts), "other")] += 1

    signal.signal(signal.SIGPROF, tick)
    for task in TASKS:
        model = build(NPG, task).learn(8192)
        ticks.clear()
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        rate = training(model, 65_536)()
        signal.setitimer(signal.ITIMER_PROF, 0)
        shares = ", ".join(f"{name} {count / ticks.total():.0%}" for name, count in ticks.most_common())
        print(f"{task}, {1e6 / rate:.0f} µs a step: {shares}", flush=True)


def start() -> None:
    """What the kernels add to a first start and to a later one, and the zoo's hook to each start of Python."""
    script = (
        "import time, scipy.linalg, stable_baselines3; start = time.process_time(); import numba; "
        "imported = time.process_time() - start; from sb3_ac_family.kernels.compiling import load_kernels; "
        "start = time.process_time(); load_kernels(); print(f'{imported + time.process_time() - start:.1f}')"
    )
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first", "later"):
            variables = os.environ | {"NUMBA_CACHE_DIR": cache}
            seconds = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
            print(f"kernels, {name} start: {seconds.stdout.strip()} CPU seconds")
    reports = [
        subprocess.run([sys.executable, "-X", "importtime", "-c", ""], capture_output=True, text=True).stderr
        for _ in range(21)
    ]
    lines = [line for report in reports for line in report.splitlines() if line.endswith(" sb3_ac_family_hook")]
    print(f"zoo hook: {statistics.median(int(line.split('|')[1]) for line in lines) / 1000:.2f} ms a start")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (npg, equal, ladder, a3c, share, predict, breakdown, start)}
    for name in sys.argv[1:] or parts:
        parts[name]()
