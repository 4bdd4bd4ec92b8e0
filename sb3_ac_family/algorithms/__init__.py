"""A file for each algorithm: its settings, how it acts, and its update."""

from sb3_ac_family.algorithms.a3c import A3C
from sb3_ac_family.algorithms.mc_control import MCControl
from sb3_ac_family.algorithms.mc_exploring_starts import MCExploringStarts
from sb3_ac_family.algorithms.mc_prediction import MCPrediction
from sb3_ac_family.algorithms.npg import NPG
from sb3_ac_family.algorithms.off_policy_mc_control import OffPolicyMCControl
from sb3_ac_family.algorithms.off_policy_mc_prediction import OffPolicyMCPrediction
from sb3_ac_family.algorithms.pathwise_pg import PathwisePG
from sb3_ac_family.algorithms.q_actor_critic import QActorCritic
from sb3_ac_family.algorithms.reinforce import REINFORCE
from sb3_ac_family.algorithms.td_lambda import TDLambdaActorCritic

__all__ = [
    "A3C", "NPG", "REINFORCE", "MCControl", "MCExploringStarts", "MCPrediction", "OffPolicyMCControl",
    "OffPolicyMCPrediction", "PathwisePG", "QActorCritic", "TDLambdaActorCritic",
]  # fmt: skip
