"""Trials that run what `--trial-id` trains afterwards.

The zoo builds the action noise and VecNormalize's discount from the entry once, before any trial has sampled them.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from copy import copy, deepcopy
from typing import Any


class PinnedTrial:
    """An Optuna trial that samples nothing which the user has fixed with `-params`."""

    def __init__(self, trial: Any, pinned: Mapping[str, Any]) -> None:
        self._trial, self._pinned = trial, pinned

    def __getattr__(self, attribute: str) -> Any:
        found = getattr(self._trial, attribute)
        if not attribute.startswith("suggest_"):
            return found
        return lambda name, *args, **kwargs: (
            self._pinned[name] if name in self._pinned else found(name, *args, **kwargs)
        )


def run_trial(objective: Callable[[Any, Any], float], manager: Any, entry: dict[str, Any], trial: Any) -> float:
    """The zoo's `objective`, on a manager that has been set up from `entry` and the trial's values together."""
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER

    trial = PinnedTrial(trial, manager.custom_hyperparams or {})
    # A trial keeps its values, so the objective gets the same ones when it asks again.
    entry = deepcopy(entry) | HYPERPARAMS_SAMPLER[manager.algo](trial, manager.n_actions, manager.n_envs, {})
    manager = copy(manager)  # Trials may run in several threads.
    manager.normalize_kwargs = {}
    hyperparams, manager.env_wrapper, _, manager.vec_env_wrapper = manager._preprocess_hyperparams(dict(entry))
    with closing(manager.create_envs(1, no_log=True)) as env:
        manager._hyperparams = manager._preprocess_action_noise(hyperparams, entry, env)
    return objective(manager, trial)
