"""The algorithms in rl-zoo3. Nothing here imports the zoo until `register` is called."""

from sb3_ac_family.zoo.agents import PettingZooEntry
from sb3_ac_family.zoo.registration import register, register_algorithm
from sb3_ac_family.zoo.search_spaces import ALGORITHMS, ZooAlgorithm

__all__ = ["ALGORITHMS", "PettingZooEntry", "ZooAlgorithm", "register", "register_algorithm"]
