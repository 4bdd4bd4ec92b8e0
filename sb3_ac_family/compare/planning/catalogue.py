"""The zoo's algorithms, the spaces that each takes and the tasks that it has entries for."""

from pathlib import Path

from gymnasium import Space, spaces
from rl_zoo3.utils import ALGOS

from sb3_ac_family import zoo
from sb3_ac_family.compare.planning.hyperparams import GENERAL_ENTRIES, read_entries
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.spaces.support import is_made_of
from sb3_ac_family.zoo.entries import REGISTERED_FILES
from sb3_ac_family.zoo.registration import MASKABLE_PPO, built_in_file, is_users

SpaceTypes = tuple[type[Space], ...]

# SB3's classes state their spaces only inside their constructors.
ALL_ACTIONS: SpaceTypes = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
BUILT_IN_ACTIONS: dict[str, SpaceTypes] = {
    **dict.fromkeys(["a2c", "ppo", "ppo_lstm", "trpo"], ALL_ACTIONS),
    **dict.fromkeys(["crossq", "ddpg", "sac", "td3", "tqc"], (spaces.Box,)),
    **dict.fromkeys(["dqn", "qrdqn"], (spaces.Discrete,)),
    "ars": (spaces.Box, spaces.Discrete),
    MASKABLE_PPO: (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
}
WITHOUT_DICT_POLICY = ("ars", "crossq")


def algorithms() -> list[str]:
    """The keys of all the zoo's algorithms, ours included."""
    zoo.register()
    return sorted(ALGOS)


def action_spaces(algo: str) -> SpaceTypes:
    """The kinds of action that `algo` takes; empty for another package's algorithm that does not say."""
    return getattr(ALGOS[algo], "action_spaces", BUILT_IN_ACTIONS.get(algo, ()))


def takes_actions(algo: str, space: Space) -> bool:
    """This package's algorithms also take Dicts and Tuples of their kinds."""
    return (is_made_of if issubclass(ALGOS[algo], FamilyAlgorithm) else isinstance)(space, action_spaces(algo))


def observation_spaces(algo: str) -> SpaceTypes:
    """The kinds of observation that `algo` takes; empty for another package's algorithm that does not say."""
    if algo in BUILT_IN_ACTIONS:
        return ALL_ACTIONS if algo in WITHOUT_DICT_POLICY else (*ALL_ACTIONS, spaces.Dict)
    return getattr(ALGOS[algo], "observation_spaces", ())


def shipped_file(algo: str) -> Path:
    """The hyperparameter file that the zoo reads for `algo` unless it is given another."""
    return REGISTERED_FILES.get(algo) or built_in_file(algo)


def users_class(algo: str) -> type | None:
    """The class under `algo`, if the user registered it, so that a child process does not know the key."""
    return ALGOS[algo] if is_users(algo) else None


def tuned_tasks(algo: str) -> list[str]:
    """The env ids that have an entry of their own for `algo`."""
    path = shipped_file(algo)
    return sorted(name for name in read_entries(path) if name not in GENERAL_ENTRIES) if path.exists() else []


def space_names(kinds: SpaceTypes) -> str:
    """Such as "Box, Discrete"."""
    return ", ".join(kind.__name__ for kind in kinds) or "not stated"


def class_name(algo: str) -> str:
    """Such as "TRPO, from sb3_contrib"."""
    if algo == MASKABLE_PPO:
        return "MaskablePPO, from sb3_contrib, on the entries of ppo"
    return f"{ALGOS[algo].__name__}, from {ALGOS[algo].__module__.partition('.')[0]}"
