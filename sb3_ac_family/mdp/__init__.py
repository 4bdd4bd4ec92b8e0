"""Finite Markov decision processes and their exact answers."""

from sb3_ac_family.mdp.finite import FiniteMDP, Solution
from sb3_ac_family.mdp.gymnasium_models import NoExactModelError
from sb3_ac_family.mdp.outcomes import Outcomes
from sb3_ac_family.mdp.scores import exact_return, optimal_return
from sb3_ac_family.mdp.solver import NeverEndsError

__all__ = ["FiniteMDP", "NeverEndsError", "NoExactModelError", "Outcomes", "Solution", "exact_return", "optimal_return"]
