"""Each algorithm's zoo key, class and Optuna search space."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ac_family import algorithms

if TYPE_CHECKING:
    from optuna import Trial

GAMMAS = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
LAMBDAS = [0.8, 0.9, 0.95, 0.98, 1.0]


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


def suggest_npg(trial: "Trial") -> None:
    trial.suggest_categorical("gamma", GAMMAS)
    trial.suggest_categorical("gae_lambda", LAMBDAS)
    trial.suggest_categorical("n_steps", [128, 256, 512, 1024, 2048])
    trial.suggest_float("target_kl", 1e-3, 0.1, log=True)
    trial.suggest_float("cg_damping", 1e-3, 0.3, log=True)
    trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True)
    trial.suggest_categorical("n_critic_updates", [2, 5, 10, 20])


def suggest_first_order(trial: "Trial", lowest_rate: float = 1e-4, highest_rate: float = 1e-2) -> None:
    trial.suggest_categorical("gamma", GAMMAS)
    trial.suggest_float("learning_rate", lowest_rate, highest_rate, log=True)
    trial.suggest_categorical("ent_coef", [0.0, 1e-3, 1e-2, 1e-1])


def suggest_reinforce(trial: "Trial") -> None:
    suggest_first_order(trial)
    trial.suggest_categorical("n_steps", [64, 128, 256, 512, 1024])
    trial.suggest_categorical("normalize_advantage", [False, True])


def suggest_qac(trial: "Trial") -> None:
    suggest_first_order(trial)
    trial.suggest_categorical("gae_lambda", LAMBDAS)
    trial.suggest_categorical("n_steps", [16, 32, 64, 128, 256])
    trial.suggest_categorical("n_critic_updates", [2, 4, 8])


def suggest_ac_lambda(trial: "Trial") -> None:
    # Plain gradient steps on tiles need far higher rates than a network does.
    suggest_first_order(trial, lowest_rate=1e-5, highest_rate=2e-2)
    trial.suggest_categorical("gae_lambda", [0.0, 0.5, 0.8, 0.9, 0.95])
    trial.suggest_float("critic_learning_rate", 1e-4, 5e-2, log=True)


def suggest_a3c(trial: "Trial") -> None:
    suggest_first_order(trial, lowest_rate=3e-5, highest_rate=1e-2)
    trial.suggest_categorical("gae_lambda", LAMBDAS)
    trial.suggest_categorical("n_steps", [5, 16, 32, 64, 128])


def suggest_pathwise_pg(trial: "Trial") -> None:
    # n_steps is left out, since HerReplayBuffer allows only 1. A recent_fraction near 0 shortens returns as well.
    trial.suggest_categorical("gamma", [0.95, 0.98, 0.99, 0.995])
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_categorical("batch_size", [64, 128, 256])
    trial.suggest_float("tau", 0.003, 0.1, log=True)
    trial.suggest_float("pessimism", 0.0, 2.0)
    trial.suggest_float("recent_fraction", 0.02, 1.0, log=True)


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
    "npg": ZooAlgorithm(algorithms.NPG, suggest_npg),
    "reinforce": ZooAlgorithm(algorithms.REINFORCE, suggest_reinforce),
    "qac": ZooAlgorithm(algorithms.QActorCritic, suggest_qac),
    "ac_lambda": ZooAlgorithm(algorithms.TDLambdaActorCritic, suggest_ac_lambda),
    "a3c": ZooAlgorithm(algorithms.A3C, suggest_a3c),
    "pathwise_pg": ZooAlgorithm(algorithms.PathwisePG, suggest_pathwise_pg),
    "mc": ZooAlgorithm(algorithms.MCControl, suggest_epsilon_greedy),
    "mc_es": ZooAlgorithm(algorithms.MCExploringStarts, suggest_exploring_starts),
    "mc_off_policy": ZooAlgorithm(algorithms.OffPolicyMCControl, suggest_epsilon_greedy),
}
