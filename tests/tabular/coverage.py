"""How often ±1.96 standard errors miss the exact values. `python -m tests.tabular.coverage weighted` prints a table."""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from sb3_ac_family import MCPrediction, OffPolicyMCPrediction
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.mdp import FiniteMDP
from tests.mdp.random_mdps import random_mdp, random_policy
from tests.probes import Recorder

ESTIMATORS = {
    "on-policy": (MCPrediction, {}),
    "weighted": (OffPolicyMCPrediction, {}),
    "ordinary": (OffPolicyMCPrediction, {"weighted": False}),
    "per-decision": (OffPolicyMCPrediction, {"per_decision": True}),
}


def short_or_long(length=50):
    """Half the episodes end at once. The others take `length` steps, and pay 1 at the last."""
    transitions, rewards = np.eye(length + 1, k=1)[:, None], np.zeros((length + 1, 1))
    transitions[0, 0, [1, length]], transitions[length, 0, length], rewards[length - 1] = 0.5, 1, 1
    return FiniteMDP.from_arrays(transitions, rewards)


def one_a_step(time_limit=8):
    """Each step pays 1, and ends the episode with chance 0.1."""
    return FiniteMDP.from_arrays([[[0.9, 0.1]], [[0, 1]]], [[1], [0]], time_limit=time_limit)


def continuing(seed, n_states, time_limit):
    rng = np.random.default_rng(seed)
    transitions, rewards = rng.dirichlet(np.ones(n_states), (n_states, 2)), rng.normal(1, 1, (n_states, 2, n_states))
    return FiniteMDP.from_arrays(transitions, rewards, initial=np.full(n_states, 1 / n_states), time_limit=time_limit)


def leaning(chance):
    """Makes policies that give one action in each state this chance."""

    def policy(seed, mdp):
        favourites = np.random.default_rng([seed, 1]).integers(2, size=mdp.n_states)
        return np.where(np.eye(2)[favourites], chance, round(1 - chance, 9))

    return policy


@dataclass
class Task:
    """`steps` is for each of `calls`. With `stop`, a callback ends them. `policy` makes a target from seed and MDP."""

    mdp: Callable[[int], FiniteMDP]
    steps: int
    n_envs: int = 16
    calls: int = 1
    stop: bool = False
    policy: Callable | None = random_policy
    options: dict = field(default_factory=dict)

    @property
    def estimators(self):
        """Where the target is the behaviour policy, they are all the same."""
        return list(ESTIMATORS)[: None if self.policy else 1]


LAKE, LONG = FiniteMDP.from_env("FrozenLake-v1"), short_or_long()
TASKS = {
    "1 or 50 steps, 10 calls of 100 steps": Task(lambda _: LONG, 100, n_envs=8, calls=10, policy=None),
    "1 a step under a limit of 8": Task(lambda _: one_a_step(), 1000, n_envs=32, policy=None),
    "FrozenLake, 5,000 steps": Task(lambda _: LAKE, 5000, n_envs=128, policy=None),
    "FrozenLake, 20,000 steps, limit of 10": Task(lambda _: replace(LAKE, time_limit=10), 20_000, 1000, policy=None),
    "random, 60 steps": Task(random_mdp, 60, n_envs=8),
    "random, 150 steps": Task(random_mdp, 150),
    "random, 2,000 steps": Task(random_mdp, 2000, n_envs=200),
    "every visit": Task(random_mdp, 1000, n_envs=64, options={"first_visit": False}),
    "random, limit of 2": Task(lambda seed: random_mdp(seed, time_limit=2), 1000, n_envs=64),
    "20 states, γ = 0.9, limit of 3": Task(
        lambda seed: continuing(seed, 20, 3), 3000, 500, policy=None, options={"gamma": 0.9}
    ),
    "far target, 300 steps": Task(random_mdp, 300, n_envs=50, policy=leaning(0.9)),
    "far target, 3,000 steps": Task(random_mdp, 3000, n_envs=300, policy=leaning(0.9)),
    "leaning target, 300 steps": Task(random_mdp, 300, n_envs=50, policy=leaning(0.75)),
    "leaning target, 3,000 steps": Task(random_mdp, 3000, n_envs=300, policy=leaning(0.75)),
    "500 envs, 2 steps each": Task(random_mdp, 1000, n_envs=500),
    "8 calls of 2 steps": Task(random_mdp, 32, calls=8),
    "5 stops after 3 steps": Task(random_mdp, 96, n_envs=32, calls=5, stop=True),
    "a stop, no bootstrap": Task(random_mdp, 600, 8, stop=True, policy=None, options={"bootstrap_truncated": False}),
    "step 0.03, 2 envs": Task(random_mdp, 700, n_envs=2, policy=None, options={"learning_rate": 0.03}),
    "step 1/n^0.8, 8 envs": Task(random_mdp, 800, n_envs=8, policy=None, options={"step_exponent": 0.8}),
}


class Coverage(NamedTuple):
    finite: float
    """The share of the bars that are finite."""
    n_finite: int
    missed: float
    """The share of those that miss the exact value."""
    width: float
    """1 / the root mean square of the finite bars' errors in standard errors: how many times too wide they are."""


def errors_of_a_run(task, estimator, seed):
    """Of V and Q outside terminal states, in standard errors. They are NaN where the standard error is infinite."""
    (algorithm, options), mdp = ESTIMATORS[estimator], task.mdp(seed)
    policy = task.policy and task.policy(seed, mdp)
    env = FiniteMDPVecEnv(mdp, task.n_envs)
    model = algorithm("TabularPolicy", env, target_policy=policy, seed=seed, **options, **task.options)
    model.set_logger(model.logger)  # Otherwise every call makes a folder for its log.
    for _ in range(task.calls):
        model.learn(
            *((np.inf, Recorder(stop_at=task.steps // task.n_envs)) if task.stop else (task.steps,)), log_interval=None
        )
    exact, live = mdp.evaluate(policy, gamma=model.gamma), ~mdp.terminal
    errors = np.append((model.state_values - exact.state_values)[live], (model.q_values - exact.q_values)[live])
    bars = np.append(model.state_standard_errors[live], model.q_standard_errors[live])
    return np.where(np.isinf(bars), np.nan, errors / bars)


def measure(task, estimator, seeds):
    errors = np.concatenate([errors_of_a_run(TASKS[task], estimator, seed) for seed in seeds])
    finite = errors[~np.isnan(errors)]
    if not len(finite):
        return Coverage(0, 0, 0, np.nan)
    return Coverage(len(finite) / len(errors), len(finite), np.mean(np.abs(finite) > 1.96), np.mean(finite**2) ** -0.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("estimator", choices=ESTIMATORS)
    parser.add_argument("tasks", nargs="*", help="how their names begin; by default all")
    parser.add_argument("--seeds", nargs=2, type=int, default=(3000, 3100), metavar=("FIRST", "END"))
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "No episode finished")
    print("| Task | Finite | Of those, missed | Width |\n|---|---|---|---|")
    for name, task in TASKS.items():
        if name.startswith(tuple(given.tasks) or "") and given.estimator in task.estimators:
            r = measure(name, given.estimator, range(*given.seeds))
            n_missed = round(r.missed * r.n_finite)
            print(f"| {name} | {r.finite:.1%} | {r.missed:.1%} ({n_missed:,} of {r.n_finite:,}) | {r.width:.1f} |")
