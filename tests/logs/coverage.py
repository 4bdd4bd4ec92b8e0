"""How often the intervals of `evaluate_logged` hold the exact value.

`python -m tests.logs.coverage FIRST END` prints a table over those seeds.
"""

import sys
from functools import cache
from typing import NamedTuple

import numpy as np

from sb3_ac_family import FiniteMDP, evaluate_logged
from tests.logs.tasks import continuing, play, policies, uniform
from tests.mdp.random_mdps import random_mdp


class Task(NamedTuple):
    """The target takes the best action with the chance `distance`, and otherwise acts as the behaviour does."""

    horizon: int | None
    distance: float
    episodes: int = 500
    gamma: float = 1.0
    completed: bool = False
    kind: str = ""

    def __str__(self):
        words = [f"γ = {self.gamma}"] * (self.gamma < 1) + ["cuts completed"] * self.completed + [self.kind]
        log = ", ".join(filter(None, [f"{self.episodes:,} episodes", *words]))
        return f"{self.horizon or 'none'} | {self.distance} | {log}"


TASKS = [
    *(Task(5, distance) for distance in (0.1, 0.3, 0.6, 1.0)),
    *(Task(20, distance) for distance in (0.1, 0.2, 0.3, 1.0)),
    *(Task(100, distance) for distance in (0.03, 0.06, 0.1, 0.3)),
    Task(5, 0.2, episodes=50),
    Task(100, 0.2, gamma=0.9),
    Task(5, 0.2, kind="rare rewards"),
    Task(20, 0.1, kind="real vectors"),
    Task(5, 0.2, gamma=0.9, completed=True),
    Task(None, 0.3, kind="random ends"),
    Task(None, 1.0, episodes=2000, kind="Blackjack"),
]


@cache
def blackjack():
    mdp = FiniteMDP.from_env("Blackjack-v1")
    return mdp, mdp.solve()


def trial(task, seed):
    """The result, and the exact value."""
    if task.kind == "Blackjack":
        mdp, best = blackjack()
        log = play(mdp, uniform(mdp), task.episodes, seed)
        log["observation"] = list(mdp.index.each(mdp.cells[log["observation"]]))
        return evaluate_logged(log, best.actions), best.expected_return
    mdp = random_mdp(seed) if task.horizon is None else continuing(seed, rare_rewards=task.kind == "rare rewards")
    behavior, target = policies(seed, mdp, task.distance)
    log = play(mdp, behavior, task.episodes, seed, task.horizon)
    exact = mdp.evaluate(target, gamma=task.gamma, horizon=None if task.completed else task.horizon).expected_return
    if task.kind == "real vectors":
        noise = np.random.default_rng([seed, 3]).random((len(log), 2))
        log["observation"] = list(noise + log["observation"].to_numpy()[:, None] * [1, 0])
        table, target = target, lambda point: table[int(point[0])]
    return evaluate_logged(log, target, task.gamma, bootstrap_truncated=task.completed), exact


def measure(task, seeds):
    """By estimator: the share of intervals that hold the exact value, the share that are finite, the share of those
    that hold it, and their width as a multiple of what the real errors called for."""
    results, exact = zip(*(trial(task, seed) for seed in seeds), strict=True)
    value, low, high, _ = np.array(results).T
    holds, finite = (low <= exact) & (exact <= high), np.isfinite(high)
    sizes = np.where(finite, np.abs(value - exact) / ((high - low) / 2).clip(1e-300), np.nan)
    widths = [1 / np.nanquantile(row, 0.95) if some.any() else np.nan for row, some in zip(sizes, finite, strict=True)]
    return holds.mean(axis=1), finite.mean(axis=1), (holds & finite).sum(axis=1) / finite.sum(axis=1).clip(1), widths


if __name__ == "__main__":
    print("| Horizon | Distance | Log | Ordinary | Weighted | Per-decision | Doubly robust |")
    print("|--:|--:|---|---|---|---|---|")
    for task in TASKS:
        cells = [
            f"{of_finite:.0%} of {finite:.0%}, {width:.1f}" if finite else "infinite"
            for _, finite, of_finite, width in zip(*measure(task, range(*map(int, sys.argv[1:]))), strict=True)
        ]
        print(f"| {task} | {' | '.join(cells)} |", flush=True)
