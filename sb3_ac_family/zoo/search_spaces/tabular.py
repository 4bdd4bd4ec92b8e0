"""Search spaces of the tabular Monte Carlo methods."""

from typing import TYPE_CHECKING

from sb3_ac_family.algorithms import MCControl, MCExploringStarts, OffPolicyMCControl
from sb3_ac_family.zoo.algorithm import ZooAlgorithm

if TYPE_CHECKING:
    from optuna import Trial


def suggest_averaging(trial: "Trial") -> None:
    trial.suggest_categorical("gamma", [0.9, 0.95, 0.99, 0.995, 0.999, 1.0])
    trial.suggest_float("step_exponent", 0.5, 1.0)
    trial.suggest_categorical("first_visit", [False, True])
    trial.suggest_categorical("skip_untried", [False, True])


def suggest_epsilon_greedy(trial: "Trial") -> None:
    suggest_averaging(trial)
    trial.suggest_float("exploration_final_eps", 0.005, 0.5, log=True)
    trial.suggest_float("exploration_fraction", 0.1, 1.0)


def suggest_exploring_starts(trial: "Trial") -> None:
    suggest_averaging(trial)
    trial.suggest_categorical("max_episode_steps", [25, 50, 100, 200, 500])


ALGORITHMS = {
    "mc": ZooAlgorithm(MCControl, suggest_epsilon_greedy),
    "mc_es": ZooAlgorithm(MCExploringStarts, suggest_exploring_starts),
    "mc_off_policy": ZooAlgorithm(OffPolicyMCControl, suggest_epsilon_greedy),
}
