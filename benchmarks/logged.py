"""How the time and the peak memory of reading a log grow with its steps.

    python -m benchmarks.logged

Each cell runs in a process of its own. Memory is what the call adds to the peak resident size, beyond the DataFrame.
"""

import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import psutil
from gymnasium import spaces

from sb3_ac_family import NPG, OffPolicyMCControl, OffPolicyMCPrediction, evaluate_logged

N_STATES, N_ACTIONS, HORIZON = 100, 4, 20
SPACES = {"observation_space": spaces.Discrete(N_STATES), "action_space": spaces.Discrete(N_ACTIONS)}
TARGET = np.random.default_rng(1000).dirichlet(np.full(N_ACTIONS, 30), N_STATES)
CALLS = {
    "`evaluate_logged`, a table": lambda log: evaluate_logged(log, TARGET),
    "`evaluate_logged`, a network on vectors of 4": lambda log: evaluate_logged(log, NPG("MlpPolicy", "CartPole-v1")),
    "`OffPolicyMCPrediction.learn_from`": lambda log: OffPolicyMCPrediction(
        "TabularPolicy", None, target_policy=TARGET, **SPACES
    ).learn_from(log),
    "`OffPolicyMCControl.learn_from`": lambda log: OffPolicyMCControl("TabularPolicy", None, **SPACES).learn_from(log),
}


def make_log(n_steps: int, has_vectors: bool) -> pd.DataFrame:
    rng, n_actions = np.random.default_rng(1000), 2 if has_vectors else N_ACTIONS
    observations = list(rng.normal(size=(n_steps, 4))) if has_vectors else rng.integers(N_STATES, size=n_steps)
    columns = {"episode": np.arange(n_steps) // HORIZON, "observation": observations}
    columns |= {"action": rng.integers(n_actions, size=n_steps), "reward": rng.normal(size=n_steps)}
    return pd.DataFrame(columns | {"probability": 1 / n_actions})


def measure(name: str, n_steps: int) -> tuple[float, float]:
    """CPU seconds and megabytes. Building the log has a peak of its own, so the resident size is polled."""
    CALLS[name](make_log(1000, "vectors" in name))  # Loads what is imported lazily.
    log, process, done = make_log(n_steps, "vectors" in name), psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def poll() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=poll).start()
    start = time.thread_time()
    try:
        CALLS[name](log)
    finally:
        done.set()
    return time.thread_time() - start, (max(sizes) - sizes[0]) / 2**20


if __name__ == "__main__":
    print("| | 1M steps | 10M steps | Ratios |\n|---|--:|--:|--:|")
    for name in CALLS:
        if all(word in name for word in sys.argv[1:]):
            found = []
            for n_steps in (10**6, 10**7):
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    found.append(pool.submit(measure, name, n_steps).result())
            cells = [f"{seconds:.2f} s, {megabytes:,.0f} MB" for seconds, megabytes in found]
            ratios = ", ".join(f"{ratio:.1f}" for ratio in np.divide(*found[::-1]))
            print(f"| {name} | {' | '.join(cells)} | {ratios} |", flush=True)
