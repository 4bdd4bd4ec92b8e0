"""Logged episodes: reading them, and judging a policy by them."""

from sb3_ac_family.logs.evaluation import evaluate_logged
from sb3_ac_family.logs.minari import from_minari

__all__ = ["evaluate_logged", "from_minari"]
