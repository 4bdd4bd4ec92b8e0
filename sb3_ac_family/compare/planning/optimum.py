"""The exact optimum of a task, which exists only if every env that is made for it has the same dynamics."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym

from sb3_ac_family.mdp import FiniteMDP, NoExactModelError, optimal_return

# An env that draws one of just two layouts is taken for fixed once in 2,000 times.
N_ENVS = 12
VARIES = "Each env of this task draws its own dynamics, so runs play different episodes and there are no exact values."


def exact_optimum(env_id: str, env_kwargs: Mapping[str, Any], max_steps: int | None) -> tuple[float | None, list[str]]:
    """The optimum if there is one, and any note for the report."""
    arguments = {**env_kwargs, **({"max_episode_steps": max_steps} if max_steps else {})}
    with closing(gym.make(env_id, **arguments)) as env:
        if (optimum := optimal_return(env)) is None:
            return None, []
        first = _dynamics(env)
    for seed in range(N_ENVS - 1):
        with closing(gym.make(env_id, **arguments)) as env:
            env.reset(seed=seed)
            if _dynamics(env) != first:
                return None, [VARIES]
    return optimum, []


def _dynamics(env: gym.Env) -> list[bytes] | None:
    try:
        mdp = FiniteMDP.from_env(env)
    except NoExactModelError:
        return None
    return [column.tobytes() for column in (*mdp.outcomes, mdp.initial, mdp.cells)]
