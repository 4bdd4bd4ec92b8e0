"""Search spaces of the policy-gradient ladder."""

from typing import TYPE_CHECKING

from sb3_ac_family.algorithms import A3C, NPG, REINFORCE, QActorCritic, TDLambdaActorCritic
from sb3_ac_family.zoo.algorithm import ZooAlgorithm

if TYPE_CHECKING:
    from optuna import Trial

GAMMAS = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
LAMBDAS = [0.8, 0.9, 0.95, 0.98, 1.0]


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


ALGORITHMS = {
    "npg": ZooAlgorithm(NPG, suggest_npg),
    "reinforce": ZooAlgorithm(REINFORCE, suggest_reinforce),
    "qac": ZooAlgorithm(QActorCritic, suggest_qac),
    "ac_lambda": ZooAlgorithm(TDLambdaActorCritic, suggest_ac_lambda),
    "a3c": ZooAlgorithm(A3C, suggest_a3c),
}
