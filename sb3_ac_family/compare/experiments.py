"""What defines a run. Two runs are pooled only if all of it but the seed is equal, the version of the code included."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec

from sb3_ac_family.compare.provenance.definitions import value_hash
from sb3_ac_family.compare.provenance.modules import digest

# SB3 seeds env i of a run with the run's seed + i, so each run gets a block of seeds. Evaluation lies past them.
SEEDS_PER_RUN = 10_000
MAX_SEED = 99_999
FIRST_EVALUATION_SEED = 2_000_000_000


@dataclass(frozen=True)
class Variant:
    """An algorithm with settings of your own, shown under its own label.

    Args:
        label: Its name in tables and plots.
        algo: The zoo's key, such as `"npg"`.
        hyperparams: Values that replace those of its entry, written as in a zoo file.
        conf: A zoo hyperparameter file (YAML or Python) to take the entry from, in place of the shipped one.
    """

    label: str
    algo: str
    hyperparams: Mapping[str, Any] = field(default_factory=dict)
    conf: str | os.PathLike[str] | None = None


@dataclass(frozen=True)
class Task:
    """What all the algorithms of one table share: the env, the budget and the way they are scored."""

    env: str
    env_kwargs: dict[str, Any]
    n_timesteps: int
    evaluations: int
    eval_episodes: int
    eval_max_steps: int | None
    deterministic: bool

    @property
    def grid(self) -> list[int]:
        """The step counts at which every algorithm is scored. The last is the budget."""
        return [self.n_timesteps * point // self.evaluations for point in range(1, self.evaluations + 1)]


@dataclass(frozen=True)
class Experiment:
    """One algorithm on one task, to be run with several seeds."""

    label: str
    algo: str
    hyperparams: dict[str, Any]
    device: str
    task: Task
    # These four are derived from the above or say where it came from, and do not tell experiments apart.
    spec: EnvSpec
    gym_packages: tuple[str, ...]
    notes: tuple[str, ...]
    optimum: float | None
    # The version of each package behind the `task` and the `algo`, and the hashes of the modules that can be edited.
    code: dict[str, dict[str, str]] = field(default_factory=lambda: {"task": {}, "algo": {}})
    modules: dict[str, str] = field(default_factory=dict)
    source: str = "its entry"  # Where the hyperparameters came from, for an error to say.
    users_class: type | None = None  # The user's own algorithm, which is pickled with its runs.

    @property
    def users_module(self) -> str | None:
        """Where the user's algorithm is defined: `__main__` for a script or a notebook."""
        return None if self.users_class is None else self.users_class.__module__

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What tells experiments apart besides their `code`, as JSON values."""
        names = ("label", "algo", "hyperparams", "device")
        return to_json({name: getattr(self, name) for name in names} | {"task": vars(self.task)})


@dataclass(frozen=True)
class Run:
    """One seed of an experiment."""

    experiment: Experiment
    seed: int

    @property
    def zoo_seed(self) -> int:
        """The seed of the model and of its first env."""
        return self.seed * SEEDS_PER_RUN

    @property
    def evaluation_seed(self) -> int:
        """The seed of the first evaluation episode, which is the same for every algorithm.

        Each seed has episodes of its own. If all shared them, no interval over seeds would show the luck of that draw.
        """
        return FIRST_EVALUATION_SEED + self.seed * self.experiment.task.eval_episodes

    def __str__(self) -> str:
        return f"{self.experiment.label} on {self.experiment.task.env}, seed {self.seed}"


class Outcome(NamedTuple):
    """What comes back from a run: its record, which has an `error` if it failed, and the files of its zoo folder."""

    record: dict[str, Any]
    files: dict[str, bytes]


def zoo_program(name: str, users_module: str | None, gym_packages: Sequence[str]) -> list[str]:
    """The words that start the zoo's `train` or `enjoy`, which check `--algo` before they import `--gym-packages`."""
    modules = [module for module in dict.fromkeys([users_module, *gym_packages]) if module and module != "__main__"]
    if users_module is None or not modules:
        return ["python", "-m", f"rl_zoo3.{name}"]
    return ["python", "-c", f"import {', '.join(modules)}; from rl_zoo3.{name} import {name}; {name}()"]


def to_json(value: Any) -> Any:
    """`value` as JSON values, with one spelling for equal settings: 1e3 is 1000, and keys are sorted."""
    if isinstance(value, np.ndarray | np.generic):
        return to_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): to_json(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    # Two lambdas have the same name, so other objects are told apart by their content.
    name = getattr(value, "__name__", type(value).__name__)
    return f"{name} #{value_hash(value)}"


def fingerprint(settings: Mapping[str, Any]) -> str:
    """A short name for settings that are JSON values."""
    return digest(json.dumps(settings, sort_keys=True))
