"""Monte Carlo, actor-critic and natural policy gradient methods for Stable-Baselines3."""

from importlib.metadata import version

from sb3_ac_family import envs
from sb3_ac_family.adapters import FlattenSpaces, GymVecEnv, PettingZooVecEnv, TurnBasedEnv, with_masks
from sb3_ac_family.algorithms import (
    A3C,
    NPG,
    REINFORCE,
    MCControl,
    MCExploringStarts,
    MCPrediction,
    OffPolicyMCControl,
    OffPolicyMCPrediction,
    PathwisePG,
    QActorCritic,
    TDLambdaActorCritic,
)
from sb3_ac_family.inputs.models import restore_normalization
from sb3_ac_family.logs import evaluate_logged
from sb3_ac_family.mdp import FiniteMDP, exact_return, optimal_return
from sb3_ac_family.nets.features import FourierBasis, TileCoding
from sb3_ac_family.policies.tabular import TabularPolicy
from sb3_ac_family.recording import RecordLog
from sb3_ac_family.zoo import register

__version__ = version("sb3-ac-family")
__all__ = [
    "A3C", "NPG", "REINFORCE", "FiniteMDP", "FlattenSpaces", "FourierBasis", "GymVecEnv", "MCControl",
    "MCExploringStarts", "MCPrediction", "OffPolicyMCControl", "OffPolicyMCPrediction", "PathwisePG",
    "PettingZooVecEnv", "QActorCritic", "RecordLog", "TDLambdaActorCritic", "TabularPolicy", "TileCoding",
    "TurnBasedEnv", "envs", "evaluate_logged", "exact_return", "optimal_return", "register",
    "restore_normalization", "with_masks",
]  # fmt: skip
