"""The search space of the pathwise policy gradient."""

from typing import TYPE_CHECKING

from sb3_ac_family.algorithms import PathwisePG
from sb3_ac_family.zoo.algorithm import ZooAlgorithm

if TYPE_CHECKING:
    from optuna import Trial


def suggest_pathwise_pg(trial: "Trial") -> None:
    # n_steps is left out, since Dict observations and HerReplayBuffer allow only 1.
    trial.suggest_categorical("gamma", [0.95, 0.98, 0.99, 0.995])
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_categorical("batch_size", [64, 128, 256])
    trial.suggest_int("target_update_interval", 20, 1000, log=True)
    trial.suggest_float("noise_std", 0.05, 1.5, log=True)


ALGORITHMS = {"pathwise_pg": ZooAlgorithm(PathwisePG, suggest_pathwise_pg)}
