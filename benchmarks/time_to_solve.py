"""CPU seconds of training until the greedy policy scores 475 on CartPole-v1, over 10 episodes.

    python -m benchmarks.time_to_solve

The score is checked every 2,048 steps, off the clock. Tianshou, SBX and RLtools are left out unless they are
installed. SBX compiles for each model, on the clock. This package and RLtools compile once and cache it, off the clock.
"""

import importlib.util
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.measure import EVALUATION_SEED, ZooRun
from sb3_ac_family import NPG
from sb3_ac_family.kernels.compiling import load_kernels

ENV_ID, GOAL, CHECK_EVERY, MOST_STEPS = "CartPole-v1", 475, 2048, 100_000
SEEDS = range(2000, 2005)
Act = Callable[[np.ndarray], np.ndarray]


class Stopwatch:
    """Runs from its creation, except while it scores a policy."""

    def __init__(self) -> None:
        self.seconds, self.steps, self.solved, self._resumed = 0.0, 0, False, time.process_time()

    def go_on(self, steps: int, act: Act) -> bool:
        self.seconds += time.process_time() - self._resumed
        env = make_vec_env(ENV_ID, 10, seed=EVALUATION_SEED)
        observations, running, total = env.reset(), np.ones(10, bool), 0
        while running.any():
            observations, _, dones, _ = env.step(act(observations))
            total += running.sum()
            running &= ~dones
        self.steps, self.solved, self._resumed = steps, total / 10 >= GOAL, time.process_time()
        return not self.solved


def race(model: Any, budget: int = MOST_STEPS) -> Stopwatch:
    watch = Stopwatch()

    def check(*_: Any) -> bool:
        # One step past each multiple, so that the update which it paid for has been made.
        due = model.num_timesteps > model.n_envs and model.num_timesteps % CHECK_EVERY == model.n_envs
        return not due or watch.go_on(model.num_timesteps, lambda states: model.predict(states, deterministic=True)[0])

    model.learn(budget, callback=check)
    return watch


def at_defaults(algorithm: Any, seed: int) -> Stopwatch:
    return race(algorithm("MlpPolicy", ENV_ID, seed=seed, device="cpu"))


def on_zoo_entry(key: str, seed: int) -> Stopwatch:
    run = ZooRun(key, ENV_ID, seed)
    return race(run.model, min(run.manager.n_timesteps, MOST_STEPS))


def tianshou_npg(seed: int) -> Stopwatch:
    """Its defaults, with 64×64 tanh networks, 8 envs and 2,048 steps an update."""
    from tianshou.algorithm import NPG
    from tianshou.algorithm.algorithm_base import policy_within_training_step
    from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

    th.manual_seed(seed)
    envs = DummyVectorEnv([partial(gym.make, ENV_ID)] * 8)
    envs.seed(1000 * seed)
    body = partial(Net, state_shape=4, hidden_sizes=[64, 64], activation=th.nn.Tanh)
    actor = DiscreteActor(preprocess_net=body(), action_shape=2)
    policy = ProbabilisticActorPolicy(
        actor=actor, dist_fn=th.distributions.Categorical, action_space=gym.spaces.Discrete(2), action_scaling=False
    )
    algorithm = NPG(policy=policy, critic=DiscreteCritic(preprocess_net=body()), optim=AdamOptimizerFactory(lr=1e-3))
    collector = Collector(algorithm, envs, VectorReplayBuffer(CHECK_EVERY, 8))
    collector.reset()
    watch = Stopwatch()
    for steps in range(CHECK_EVERY, MOST_STEPS, CHECK_EVERY):
        with policy_within_training_step(policy):
            collector.collect(n_step=CHECK_EVERY)
            algorithm.update(buffer=collector.buffer, batch_size=CHECK_EVERY, repeat=1)
        collector.reset_buffer(keep_statistics=True)
        if not watch.go_on(steps, lambda states: actor(states)[0].argmax(1).numpy()):
            break
    return watch


def rltools_ppo(seed: int) -> Stopwatch:
    """Its defaults, with 4,096 steps an update. It takes only real actions, so their sign pushes the cart."""
    os.environ["RL_TOOLS_DISABLE_MKL"] = "1"  # It refuses MKL beside torch.
    from rltools import PPO

    def make() -> gym.Env:
        pushes = gym.spaces.Box(-1, 1, (1,))
        env = gym.wrappers.TransformAction(gym.make(ENV_ID), lambda action: int(action[0] > 0), pushes)
        env.reset(seed=next(seeds))
        return env

    def act(states: np.ndarray) -> np.ndarray:
        return np.array([int(state.action(one)[0] > 0) for one in states])

    seeds = itertools.count(1000 * seed)
    state = PPO(make, enable_evaluation=False, TOTAL_STEP_LIMIT=2 * MOST_STEPS, EPISODE_STEP_LIMIT=500).State(seed)
    watch = Stopwatch()
    for steps in range(4096, MOST_STEPS, 4096):
        state.step()
        if not watch.go_on(steps, act):
            break
    return watch


def contenders() -> dict[str, Callable[[int], Stopwatch]]:
    runs: dict[str, Callable[[int], Stopwatch]] = {}
    for algorithm in (NPG, TRPO, PPO):
        runs[f"{algorithm.__name__}, defaults"] = partial(at_defaults, algorithm)
        runs[f"{algorithm.__name__}, zoo entry"] = partial(on_zoo_entry, algorithm.__name__.lower())
    if importlib.util.find_spec("tianshou"):
        runs["Tianshou's NPG"] = tianshou_npg
    if importlib.util.find_spec("sbx"):
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
        runs["SBX's PPO, defaults"] = partial(at_defaults, importlib.import_module("sbx").PPO)
    if importlib.util.find_spec("rltools"):
        runs["RLtools' PPO, defaults"] = rltools_ppo
    return runs


if __name__ == "__main__":
    load_kernels()
    runs = contenders()
    by_seed = [[run(seed) for run in runs.values()] for seed in SEEDS]
    print("| | Median seconds | Each seed | Median steps |\n|---|--:|---|--:|")
    for name, watches in zip(runs, zip(*by_seed, strict=True), strict=True):
        seconds = [watch.seconds if watch.solved else math.inf for watch in watches]
        each = ", ".join(f"{value:.1f}" for value in seconds)
        steps = statistics.median(watch.steps for watch in watches)
        print(f"| {name} | {statistics.median(seconds):.2f} | {each} | {steps:,} |")
