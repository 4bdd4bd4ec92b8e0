"""How often intervals hold the exact value where actions are real.

python -m tests.logs.real_actions FIRST_SEED STOP_SEED
"""

import sys

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_ac_family import evaluate_logged
from sb3_ac_family.logs.gaussian import density

ACTIONS, STD, GAIN = spaces.Box(-1, 1, (1,)), 0.6, 0.5
"""The behaviour's mean is `GAIN` times the state, which is −1 or 1 at random. So a fifth of its actions are clipped."""


def reward(state, action):
    return state * action + action**2


def logged(seed, horizon, n_episodes=500, clipped=True):
    rng, size = np.random.default_rng(seed), horizon * n_episodes
    states = rng.choice([-1, 1], size)
    actions = rng.normal(GAIN * states, STD)
    rewards, actions = reward(states, actions.clip(-1, 1)), actions.clip(-1, 1) if clipped else actions
    chances = density(GAIN * states[:, None], np.full(1, STD), actions[:, None], ACTIONS)
    columns = {"observation": states, "action": actions, "reward": rewards, "probability": chances}
    return pd.DataFrame({"episode": np.arange(size) // horizon} | columns)


def exact(gain, std, horizon):
    grid = np.linspace(-8, 8, 160_001)
    weights = np.exp(-(grid**2) / 2)
    return horizon * np.average(reward(1, (gain + std * grid).clip(-1, 1)), weights=weights)


def coverage(seeds, horizon, gain, std, clipped=True):
    """For each estimator, the share of the finite intervals that cover, and the share that are finite."""
    results = np.array([
        evaluate_logged(logged(seed, horizon, clipped=clipped), lambda state: (gain * state, std), action_space=ACTIONS)
        for seed in seeds
    ])  # fmt: skip
    is_finite, value = np.isfinite(results[..., 1]), exact(gain, std, horizon)
    covers = is_finite & (results[..., 1] <= value) & (value <= results[..., 2])
    return covers.sum(0) / is_finite.sum(0).clip(1), is_finite.mean(0)


if __name__ == "__main__":
    cases = [(5, 0.6, 0.6), (5, 0.8, 0.4), (5, 0.5, 1.0), (20, 0.6, 0.55), (20, 0.9, 0.3), (1, -1, 0.3), (1, 0.5, 3)]
    for clipped in (True, False):
        for case in cases:
            covered, finite = coverage(range(*map(int, sys.argv[1:])), *case, clipped)
            print(
                f"{clipped=}, (horizon, gain, σ) = {case}:",
                *(f"{c:.0%} of {f:.0%}" for c, f in zip(covered, finite, strict=True)),
                sep="  ",
            )
