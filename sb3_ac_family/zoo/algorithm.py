"""What the zoo needs to know of an algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.base_class import BaseAlgorithm

if TYPE_CHECKING:
    from optuna import Trial


@dataclass(frozen=True)
class ZooAlgorithm:
    """A class and its search space.

    `suggest` asks an Optuna trial for values under the constructor's own keywords, so that a study's best parameters
    can be pasted into a hyperparameter file as they are. Only tuning needs it.
    """

    algorithm: type[BaseAlgorithm]
    suggest: Callable[["Trial"], None] | None = None

    def sample(self, trial: "Trial", *_unused: Any) -> dict[str, Any]:
        if self.suggest is None:
            raise ValueError(f"{self.algorithm.__name__} has no search space. Give its ZooAlgorithm a `suggest`.")
        self.suggest(trial)
        return dict(trial.params)
