"""Adding algorithms to a zoo that has no plugin interface."""

import functools
import os
import re
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.envs.time_limit import limited_for_evaluation
from sb3_ac_family.experience.masks import with_masks
from sb3_ac_family.files.archive import TRUSTED_FOLDERS
from sb3_ac_family.zoo.algorithm import ZooAlgorithm
from sb3_ac_family.zoo.checks import check_observations, read_entry
from sb3_ac_family.zoo.entries import fit_to_observations, hyperparams_path
from sb3_ac_family.zoo.search_spaces import ALGORITHMS
from sb3_ac_family.zoo.tuning import run_trial
from sb3_ac_family.zoo.values import NumberLoader

Entries = tuple[dict[str, Any], dict[str, Any]]
MASKABLE_PPO = "ppo_mask"
_files: dict[str, Path] = {}


def register() -> None:
    """Add every algorithm of the package to rl-zoo3, and `MaskablePPO`. Calling it again changes nothing."""
    for key, algorithm in ALGORITHMS.items():
        register_algorithm(key, algorithm, hyperparams_path(key))
    _register_maskable_ppo()


def _register_maskable_ppo() -> None:
    """With the entries and the search space of the zoo's PPO."""
    import rl_zoo3
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    from sb3_ac_family.zoo.maskable import MaskablePPO

    if MASKABLE_PPO not in rl_zoo3.ALGOS:
        register_algorithm(MASKABLE_PPO, ZooAlgorithm(MaskablePPO), built_in_file("ppo"))
        HYPERPARAMS_SAMPLER[MASKABLE_PPO] = HYPERPARAMS_SAMPLER["ppo"]
        HYPERPARAMS_CONVERTER[MASKABLE_PPO] = HYPERPARAMS_CONVERTER["ppo"]


def built_in_file(key: str) -> Path:
    """Where the zoo keeps the entries of one of its own algorithms."""
    import rl_zoo3

    return Path(rl_zoo3.__file__).parent / "hyperparams" / f"{key}.yml"


def registered_file(key: str) -> Path | None:
    """The file that `register_algorithm` was given for `key`."""
    return _files.get(key)


def is_users(key: str) -> bool:
    """Whether `key` is known only to a process that has run the user's `register_algorithm`."""
    return key in _files and key not in (*ALGORITHMS, MASKABLE_PPO)


def register_algorithm(key: str, algorithm: ZooAlgorithm, hyperparams: str | os.PathLike[str]) -> None:
    """Add one algorithm to rl-zoo3 and to `compare` under `key`, with the YAML file that holds its entries.

    A class that is defined again, as when a notebook's cell is run twice, replaces its namesake.
    """
    given = getattr(algorithm, "algorithm", None)
    if not (isinstance(given, type) and issubclass(given, BaseAlgorithm)):
        raise TypeError(f"algorithm must be ZooAlgorithm(YourClass), with an SB3 algorithm's class, not {algorithm!r}")
    if not re.fullmatch(r"\w[\w-]*", key):  # It names a folder.
        raise ValueError(f"A key is made of letters, digits, _ and -, such as 'my_pg', not {key!r}")
    try:
        import rl_zoo3
        from rl_zoo3.exp_manager import ExperimentManager
        from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
        from rl_zoo3.utils import ALGOS

        wrapped = {name: wrap(getattr(ExperimentManager, name)) for name, wrap in WRAPPERS.items()}
        create_test_env = _masking(rl_zoo3.utils.create_test_env)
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
    if not _files:
        for name, method in wrapped.items():
            setattr(ExperimentManager, name, method)
        rl_zoo3.create_test_env = rl_zoo3.utils.create_test_env = create_test_env
    _files[key] = Path(hyperparams).absolute()


def _reading(read: Callable[[Any], Entries]) -> Callable[[Any], Entries]:
    @functools.wraps(read)
    def read_hyperparameters(manager: Any) -> Entries:
        from rl_zoo3.utils import ALGOS

        if manager.algo not in _files:
            return read(manager)
        env_id, is_shipped = manager.env_name.gym_id, _lacks_a_file(manager)
        if is_shipped:
            manager.config = str(_files[manager.algo])
        is_yaml = manager.config.endswith((".yml", ".yaml"))
        entries = yaml.load(Path(manager.config).read_bytes(), NumberLoader) if is_yaml else {}
        name = env_id if env_id in entries else "atari" if manager.is_atari(env_id) else "default"
        if is_shipped and name == "atari" and name not in entries:
            raise ValueError(f"{manager.algo} cannot play Atari games, which need a CNN and discrete actions")
        if manager.storage and manager.study_name and manager.trial_id is not None:  # The zoo skips trial 0.
            tried = manager.load_trial(manager.storage, manager.study_name, manager.trial_id)
            manager.custom_hyperparams = tried | (manager.custom_hyperparams or {})

        entry, _ = read(manager)
        given = dict(manager.custom_hyperparams or {})
        if "env_kwargs" in entry and manager.env_kwargs:
            given["env_kwargs"] = manager.env_kwargs
        try:
            entry = read_entry(entry | entries.get(name, {}) | given, ALGOS[manager.algo], env_id)
        except ValueError as error:
            raise ValueError(f"{_source(manager)}: {error}") from error
        if is_shipped and name == "default":
            is_ours = issubclass(ALGOS[manager.algo], FamilyAlgorithm)
            fitted = fit_to_observations(entry, _observation_space(manager, entry), is_ours)
            if changes := {key: value for key, value in fitted.items() if key not in given and value != entry.get(key)}:
                print(f"Changed to suit the observations: {changes}")
            entry |= changes
        manager.sb3_ac_entry = deepcopy(entry) if manager.optimize_hyperparameters else dict(entry)
        return entry, OrderedDict(sorted(entry.items()))

    return read_hyperparameters


def _explaining(setup: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(setup)
    def setup_experiment(manager: Any) -> Any:
        if manager.trained_agent:  # The zoo unpickles the statistics that it finds beside the model.
            TRUSTED_FOLDERS.add(Path(manager.trained_agent).resolve().parent)
        try:
            return setup(manager)
        except Exception as error:
            if hasattr(manager, "sb3_ac_entry"):
                error.add_note(f"{_source(manager)}: {manager.sb3_ac_entry}")
                space = None
                with suppress(Exception):  # The env itself may be what failed.
                    space = _observation_space(manager, manager.sb3_ac_entry)
                if space is not None:
                    check_observations(space)
            raise

    return setup_experiment


def _tuning(objective: Callable[[Any, Any], float]) -> Callable[[Any, Any], float]:
    @functools.wraps(objective)
    def tuning_objective(manager: Any, trial: Any) -> float:
        if not hasattr(manager, "sb3_ac_entry"):
            return objective(manager, trial)
        return run_trial(objective, manager, manager.sb3_ac_entry, trial)

    return tuning_objective


def _limiting(create: Callable[..., Any]) -> Callable[..., Any]:
    """Without a time limit, the evaluation of a policy that loops would never end."""

    @functools.wraps(create)
    def create_envs(manager: Any, n_envs: int, eval_env: bool = False, no_log: bool = False) -> Any:
        # Atari's limit is in the emulator.
        if eval_env and hasattr(manager, "sb3_ac_entry") and not manager.is_atari(manager.env_name.gym_id):
            wrap, manager = manager.env_wrapper or (lambda env: env), copy(manager)
            # After the entry's wrappers, so that a limit among those is the one that holds.
            manager.env_wrapper = lambda env: limited_for_evaluation(wrap(env))
        return create(manager, n_envs, eval_env, no_log)

    return create_envs


def _masking(create: Callable[..., Any]) -> Callable[..., Any]:
    """`enjoy` and `record_video` give `predict` nothing but this env's observations, and have run the folder's YAML."""

    @functools.wraps(create)
    def create_test_env(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("stats_path") and Path(kwargs["stats_path"], "config.yml").is_file():
            TRUSTED_FOLDERS.add(Path(kwargs["stats_path"]).resolve().parent)
        return with_masks(create(*args, **kwargs))

    return create_test_env


# Each leaves the zoo's own algorithms to the method that it wraps.
WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "read_hyperparameters": _reading,
    "setup_experiment": _explaining,
    "objective": _tuning,
    "create_envs": _limiting,
}


def _lacks_a_file(manager: Any) -> bool:
    """Without -conf, the zoo looks in its own folder, where there is no file for our keys."""
    import rl_zoo3

    config, zoo = Path(manager.config), Path(rl_zoo3.__file__).parent
    return (
        config in [root / "hyperparams" / f"{manager.algo}.yml" for root in (zoo, zoo.parent)] and not config.exists()
    )


def _source(manager: Any) -> str:
    return f"In the entry from {manager.config}" + " with -params" * bool(manager.custom_hyperparams)


def _observation_space(manager: Any, entry: dict[str, Any]) -> gym.Space:
    from rl_zoo3.utils import get_wrapper_class

    wrap = get_wrapper_class(entry) or (lambda env: env)
    env = wrap(gym.make(manager.env_name.gym_id, **entry.get("env_kwargs", manager.env_kwargs)))
    env.close()
    return env.observation_space
