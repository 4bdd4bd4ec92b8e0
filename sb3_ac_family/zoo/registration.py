"""Adding algorithms to a zoo that has no plugin interface."""

import os
import re
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ac_family.zoo.entries import REGISTERED_FILES, hyperparams_path
from sb3_ac_family.zoo.search_spaces import ALGORITHMS, ZooAlgorithm

MASKABLE_PPO = "ppo_mask"


def register() -> None:
    """Add every algorithm of the package to rl-zoo3, and `MaskablePPO`. Calling it again changes nothing."""
    for key, algorithm in ALGORITHMS.items():
        register_algorithm(key, algorithm, hyperparams_path(key))

    import rl_zoo3
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    from sb3_ac_family.zoo.maskable import MaskablePPO

    if MASKABLE_PPO not in rl_zoo3.ALGOS:  # It has the entries and the search space of the zoo's PPO.
        register_algorithm(MASKABLE_PPO, ZooAlgorithm(MaskablePPO), built_in_file("ppo"))
        HYPERPARAMS_SAMPLER[MASKABLE_PPO] = HYPERPARAMS_SAMPLER["ppo"]
        HYPERPARAMS_CONVERTER[MASKABLE_PPO] = HYPERPARAMS_CONVERTER["ppo"]


def built_in_file(key: str) -> Path:
    """Where the zoo keeps the entries of one of its own algorithms."""
    import rl_zoo3

    return Path(rl_zoo3.__file__).parent / "hyperparams" / f"{key}.yml"


def is_users(key: str) -> bool:
    """Whether `key` is known only to a process that has run the user's `register_algorithm`."""
    return key in REGISTERED_FILES and key not in (*ALGORITHMS, MASKABLE_PPO)


def register_algorithm(key: str, algorithm: ZooAlgorithm, hyperparams: str | os.PathLike[str]) -> None:
    """Add one algorithm to rl-zoo3 and to `compare` under `key`, with the YAML file that holds its entries.

    A class that is defined again, as when a notebook's cell is run twice, replaces the earlier one.
    """
    given = getattr(algorithm, "algorithm", None)
    if not (isinstance(given, type) and issubclass(given, BaseAlgorithm)):
        raise TypeError(f"algorithm must be ZooAlgorithm(YourClass), with an SB3 algorithm's class, not {algorithm!r}")
    if not re.fullmatch(r"\w[\w-]*", key):  # It names a folder.
        raise ValueError(f"A key is made of letters, digits, _ and -, such as 'my_pg', not {key!r}")
    try:
        from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
        from rl_zoo3.utils import ALGOS

        from sb3_ac_family.zoo import wrappers

        wrappers.install()
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"rl-zoo3's internals are not where version 2.9 keeps them ({error}). "
            "Install rl-zoo3 2.9, or upgrade sb3-ac-family."
        ) from error
    known = ALGOS.get(key, given)
    if known is not given and not (is_users(key) and known.__qualname__ == given.__qualname__):
        raise ValueError(f"The zoo already has an algorithm under the key {key!r}: {known.__name__}")
    ALGOS[key] = given
    HYPERPARAMS_SAMPLER[key], HYPERPARAMS_CONVERTER[key] = algorithm.sample, dict  # type: ignore[assignment]
    REGISTERED_FILES[key] = Path(hyperparams).absolute()
