"""NPG at its defaults on batched simulators, beside SB3's PPO on the same simulator through `GymVecEnv`.

python -m benchmarks.batched [cartpole] [threads] [envpool] [tensors] [pong]
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure

from benchmarks.measure import EVALUATION_SEED, cpu_seconds
from benchmarks.speed import compare, training
from sb3_ac_family import NPG, GymVecEnv
from sb3_ac_family.envs import TorchCartPole

SEEDS = (1011, 1012, 1013)
DEVICE = "cuda" if th.cuda.is_available() else "cpu"


def greedy_return(model: Any, task: str) -> float:
    return float(evaluate_policy(model, make_vec_env(task, 10, seed=EVALUATION_SEED), 20)[0])


def beside_ppo(title: str, make: Callable[[], Any], device: str, clock: Callable[[], float]) -> None:
    ours = NPG("MlpPolicy", make(), seed=0, device=device)
    peer = PPO("MlpPolicy", GymVecEnv(make()), n_steps=32, n_epochs=4, batch_size=1024, seed=0, device=device)
    rollout = 32 * ours.n_envs
    compare(f"NPG / PPO, {title}", training(ours, 4 * rollout, clock), training(peer, rollout, clock))
    returns = [greedy_return(NPG("MlpPolicy", make(), seed=s, device=device).learn(), "CartPole-v1") for s in SEEDS]
    print(f"  greedy returns after learn(): {returns}", flush=True)


def cartpole() -> None:
    beside_ppo("1,024 batched CartPoles", lambda: gym.make_vec("CartPole-v1", 1024), "cpu", time.process_time)


def threads() -> None:
    def on(n_threads: int) -> Callable[[], float]:
        rate = training(NPG("MlpPolicy", gym.make_vec("CartPole-v1", 1024), seed=0), 131_072, time.perf_counter)
        return lambda: (th.set_num_threads(n_threads), rate())[1]

    compare("NPG on 1,024 batched CartPoles, two threads / one, wall time", on(2), on(1))


def tensors() -> None:
    clock = time.process_time if DEVICE == "cpu" else time.perf_counter
    beside_ppo(f"4,096 torch CartPoles on {DEVICE}", lambda: TorchCartPole(4096, DEVICE), DEVICE, clock)


def pool(seed: int, n_envs: int = 16) -> Any:
    import envpool

    warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
    return envpool.make("HalfCheetah-v5", env_type="gymnasium", num_envs=n_envs, num_threads=1, seed=seed)


def share_of_pool(n_envs: int) -> None:
    """One thread for the simulator and one for the learner, in CPU time."""
    bare, actions = pool(0, n_envs), np.random.default_rng(0).uniform(-1, 1, (8192 // n_envs, n_envs, 6))
    bare.reset()
    ours = training(NPG("MlpPolicy", pool(0, n_envs), seed=0, device="cpu"), 8192)
    title = f"NPG / bare EnvPool, {n_envs} HalfCheetahs"
    compare(title, ours, lambda: 8192 / cpu_seconds(lambda: list(map(bare.step, actions))))


def envpool() -> None:
    share_of_pool(16)
    share_of_pool(256)
    for name, make in (("EnvPool", pool), ("DummyVecEnv", lambda seed: make_vec_env("HalfCheetah-v5", 16, seed))):
        models = (NPG("MlpPolicy", make(100 * seed), seed=100 * seed, device="cpu").learn(300_000) for seed in SEEDS)
        returns = [round(greedy_return(model, "HalfCheetah-v5")) for model in models]
        print(f"  {name}: greedy return at 300k steps {statistics.mean(returns):.0f} {returns}", flush=True)


def pong() -> None:
    """PPO has the zoo's Atari settings. On a GPU, NPG's learning curve goes to out/pong/progress.csv."""
    import ale_py

    gym.register_envs(ale_py)
    ours = NPG("CnnPolicy", gym.make_vec("ALE/Pong-v5", 16), seed=SEEDS[0], device=DEVICE)
    settings = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "learning_rate": 2.5e-4, "clip_range": 0.1}
    peer = PPO("CnnPolicy", GymVecEnv(gym.make_vec("ALE/Pong-v5", 16)), ent_coef=0.01, device=DEVICE, **settings)
    steps, clock = (2048, time.process_time) if DEVICE == "cpu" else (20_480, time.perf_counter)
    rates = [training(model.learn(1), steps, clock)() for model in (ours, peer)]
    print(f"NPG / PPO, Pong on {DEVICE}: {rates[0]:,.0f} against {rates[1]:,.0f} steps/s")
    if DEVICE != "cpu":
        ours.set_logger(configure("out/pong", ["csv"]))
        ours.learn(5_000_000)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cartpole, threads, envpool, tensors, pong)}
    for name in sys.argv[1:] or parts:
        parts[name]()
