"""NPG's wall time for equal total steps on one rank and on several, and what an update sends.

python -m benchmarks.distributed [--ranks 2] [--seeds 1100 1101 1102] [-n STEPS]
"""

import argparse
import os
import time
from collections import Counter
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import torch.distributed as dist

from sb3_ac_family import NPG


def slow_pendulum() -> gym.Env:
    """A step computes for a millisecond."""

    def busy(reward: Any) -> Any:
        end = time.perf_counter() + 1e-3
        while time.perf_counter() < end:
            pass
        return reward

    return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), busy)


TASKS = {"HalfCheetah-v5": (lambda: gym.make("HalfCheetah-v5"), 100_000), "a step of 1 ms": (slow_pendulum, 10_000)}


def run(task: str, seed: int, n_steps: int | None, rank: int, n_ranks: int, port: int) -> tuple[float, float, str]:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(n_ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    make, budget = TASKS[task]
    NPG("MlpPolicy", make(), distributed=True).learn(1)  # The ranks meet, and the kernels load.
    model, sent, start = NPG("MlpPolicy", make(), seed=seed, distributed=True), Counter[str](), time.perf_counter()

    def counted(collective: Any, place: int) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            sent.update(calls=1, bytes=arguments[place].nbytes)
            return collective(*arguments, **options)

        return call

    inner = dist.distributed_c10d
    with (
        patch.object(dist, "all_reduce", counted(dist.all_reduce, 0)),
        patch.object(inner, "all_gather", counted(inner.all_gather, 1)),
    ):
        model.learn(n_steps or budget)
    returns, count = [episode["r"] for episode in model.ep_info_buffer or ()][-10:], model._n_updates
    traffic = f"{sent['calls'] / count:.0f} collectives and {sent['bytes'] / count / 1e3:.0f} kB an update"
    return time.perf_counter() - start, sum(returns) / len(returns), traffic


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1100, 1101, 1102])
    parser.add_argument("--port", type=int, default=29500)
    parser.add_argument("-n", "--n-timesteps", type=int)
    given = parser.parse_args()
    for task in TASKS:
        for seed in given.seeds:
            found = []
            for n_ranks in (1, given.ranks):
                jobs = [(task, seed, given.n_timesteps, rank, n_ranks, given.port) for rank in range(n_ranks)]
                with get_context("fork").Pool(n_ranks) as pool:
                    found.append(pool.starmap(run, jobs, chunksize=1)[0])
            (alone, own_return, _), (together, joint_return, traffic) = found
            returns = f"returns {own_return:.0f} and {joint_return:.0f}"
            print(f"{task}, seed {seed}: {alone / together:.2f}×, {returns}, {traffic}", flush=True)
