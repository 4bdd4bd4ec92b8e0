"""What is wrapped in rl-zoo3, which has no plugin interface. Each function is given the zoo's own as `original`."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import rl_zoo3
import yaml
from rl_zoo3.callbacks import SaveVecNormalizeCallback, TrialEvalCallback
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS, get_wrapper_class
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ac_family.adapters import with_masks
from sb3_ac_family.algorithms import A3C
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.envs.time_limit import limited_for_evaluation
from sb3_ac_family.files.archive import TrustedPath
from sb3_ac_family.inputs.wrappers import refuse_unshared_statistics
from sb3_ac_family.maths import ranks
from sb3_ac_family.parallel.callbacks import WATCHERS
from sb3_ac_family.parallel.envs import make_envs
from sb3_ac_family.zoo.agents import OneAgentShown, as_agents, has_agents
from sb3_ac_family.zoo.checks import check_observations, read_entry
from sb3_ac_family.zoo.entries import REGISTERED_FILES, fit_to_spaces, needs_wrapper
from sb3_ac_family.zoo.tuning import run_trial
from sb3_ac_family.zoo.values import NumberLoader

Original = Callable[..., Any]


@functools.cache
def install() -> None:
    """Wrap the zoo's functions, once. Its own algorithms train as they did."""
    methods = [read_hyperparameters, setup_experiment, _load_pretrained_agent, objective, create_envs]
    places: list[tuple[Any, Any]] = [(ExperimentManager, method) for method in methods]
    places += [(rl_zoo3.utils, get_model_path), (rl_zoo3.utils, create_test_env), (rl_zoo3, create_test_env)]
    places += [(rl_zoo3.utils, make_vec_env), (rl_zoo3.exp_manager, make_vec_env)]
    # All are looked up first, so that a zoo which lacks one is left as it was.
    originals = [getattr(owner, wrapper.__name__) for owner, wrapper in places]
    for (owner, wrapper), original in zip(places, originals, strict=True):
        setattr(owner, wrapper.__name__, _around(original, wrapper))
    WATCHERS.update([SaveVecNormalizeCallback, TrialEvalCallback])


def _around(original: Original, wrapper: Original) -> Original:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def read_hyperparameters(original: Original, manager: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Take the entry from the registered file, check its values, and keep it as `manager.sb3_ac_entry`."""
    if manager.algo not in REGISTERED_FILES:
        return original(manager)
    env_id, is_shipped = manager.env_name.gym_id, _lacks_a_file(manager)
    if is_shipped:
        manager.config = str(REGISTERED_FILES[manager.algo])
    is_yaml = manager.config.endswith((".yml", ".yaml"))
    entries = yaml.load(Path(manager.config).read_bytes(), NumberLoader) if is_yaml else {}
    name = env_id if env_id in entries else "atari" if manager.is_atari(env_id) else "default"
    if is_shipped and name == "atari" and name not in entries:
        raise ValueError(f"{manager.algo} cannot play Atari games, which need a CNN and discrete actions")
    if manager.storage and manager.study_name and manager.trial_id is not None:  # The zoo skips trial 0.
        tried = manager.load_trial(manager.storage, manager.study_name, manager.trial_id)
        manager.custom_hyperparams = tried | (manager.custom_hyperparams or {})

    entry, _ = original(manager)
    given = dict(manager.custom_hyperparams or {})
    if "env_kwargs" in entry and manager.env_kwargs:
        given["env_kwargs"] = manager.env_kwargs
    try:
        entry = read_entry(entry | entries.get(name, {}) | given, ALGOS[manager.algo], env_id)
    except ValueError as error:
        raise ValueError(f"{_source(manager)}: {error}") from error
    if is_shipped and name == "default":
        is_ours = issubclass(ALGOS[manager.algo], FamilyAlgorithm)
        fitted = fit_to_spaces(entry, _closed_env(manager, entry), is_ours)
        if changes := {key: value for key, value in fitted.items() if key not in given and value != entry.get(key)}:
            print(f"Changed to suit the spaces: {changes}")
        entry |= changes
    if not manager.eval_env_kwargs:  # The zoo would evaluate on another task. An entry's time limit is for training.
        manager.eval_env_kwargs = dict(entry.get("env_kwargs", {}))
        manager.eval_env_kwargs.pop("max_episode_steps", None)
    if (
        ranks.place()[1] > 1
        and issubclass(ALGOS[manager.algo], FamilyAlgorithm)
        and entry.setdefault("distributed", True)
    ):
        _as_a_rank(manager, *ranks.place())
    manager.sb3_ac_entry = deepcopy(entry) if manager.optimize_hyperparameters else dict(entry)
    return entry, OrderedDict(sorted(entry.items()))


def _as_a_rank(manager: Any, rank: int, n_ranks: int) -> None:
    """The zoo counts one rank's steps, and writes into a folder from every process."""
    if manager.optimize_hyperparameters:
        raise ValueError("A search does not run under torchrun. Start several with one --storage and --study-name.")
    for name in ("eval_freq", "save_freq"):
        if (steps := getattr(manager, name)) > 0:
            setattr(manager, name, max(steps // n_ranks, 1))
    if rank:
        manager.scratch_folder = TemporaryDirectory()
        manager.save_path = manager.params_path = manager.scratch_folder.name
        manager.verbose, manager.eval_freq, manager.show_progress = 0, -1, False


def setup_experiment(original: Original, manager: Any) -> Any:
    """Add the entry and its file to an error, and say what to do about spaces that the algorithm does not take."""
    try:
        return original(manager)
    except Exception as error:
        entry, env = getattr(manager, "sb3_ac_entry", {}), None
        with suppress(Exception):  # The env itself may be what failed.
            env = _closed_env(manager, entry)
        if entry:
            error.add_note(f"{_source(manager)}: {entry}")
            if env is not None:
                check_observations(env.observation_space)
        elif env is not None and not manager.env_wrapper and needs_wrapper(env, is_ours=False):
            fitted = fit_to_spaces({"policy": "MlpPolicy"}, env, is_ours=False)
            options = " ".join(f'{name}:"{value!r}"' for name, value in fitted.items())
            error.add_note(f"For {manager.algo} to take this env's spaces, add: -params {options}")
        raise


def _load_pretrained_agent(original: Original, manager: Any, hyperparams: dict[str, Any], env: VecEnv) -> Any:
    """`-i` trusts the model and its replay buffer, since the zoo unpickles the statistics that lie beside them."""
    algorithm: Any = ALGOS[manager.algo]
    if not issubclass(algorithm, FamilyAlgorithm):
        return original(manager, hyperparams, env)
    print(f"Loading pretrained agent from {manager.trained_agent}")
    settings = {name: getattr(manager, name) for name in ("seed", "tensorboard_log", "verbose", "device")}
    settings |= {name: value for name, value in hyperparams.items() if name not in ("policy", "policy_kwargs")}
    model: Any = algorithm.load(manager.trained_agent, env, trusted=True, **settings)
    if (buffer := Path(manager.trained_agent).with_name("replay_buffer.pkl")).exists():
        print(f"Loading replay buffer from {buffer}")
        model.load_replay_buffer(buffer, manager.truncate_last_trajectory, trusted=True)
    return model


def objective(original: Original, manager: Any, trial: Any) -> float:
    """Run a trial with all of its values."""
    if not hasattr(manager, "sb3_ac_entry"):
        return original(manager, trial)
    return run_trial(original, manager, manager.sb3_ac_entry, trial)


def create_envs(original: Original, manager: Any, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
    """Give the evaluation env a time limit, without which a policy that loops would never be done."""
    is_ours = hasattr(manager, "sb3_ac_entry")
    if not (is_ours and eval_env):
        env = original(_for_a3c(manager) if is_ours else manager, n_envs, eval_env, no_log)
        if manager.env_wrapper and has_agents(env):
            raise ValueError("An env_wrapper does not reach a PettingZoo env. Wrap that where you register it.")
        return env
    if not manager.is_atari(manager.env_name.gym_id):  # Atari's limit is in the emulator.
        wrap, manager = manager.env_wrapper or (lambda env: env), copy(manager)
        # After the entry's wrappers, so that a limit among those is the one that holds.
        manager.env_wrapper = lambda env: limited_for_evaluation(wrap(env))
    env = original(manager, n_envs, eval_env, no_log)
    refuse_unshared_statistics(env)
    return env


def make_vec_env(original: Original, *args: Any, **kwargs: Any) -> VecEnv:
    """An id may stand for several agents."""
    return as_agents(original(*args, **kwargs), kwargs.get("seed"), kwargs.get("monitor_dir"))


def _for_a3c(manager: Any) -> Any:
    """A3C's workers are processes only where the envs live in those, and no `VecNormalize` joins them."""
    in_processes = manager.sb3_ac_entry.get("processes", True) and not manager.normalize
    if issubclass(ALGOS[manager.algo], A3C) and in_processes and manager.vec_env_class is DummyVecEnv:
        manager = copy(manager)
        manager.vec_env_class = make_envs
    return manager


def get_model_path(original: Original, *args: Any, **kwargs: Any) -> tuple[str, str, str]:
    """`enjoy` and `record_video` trust the model of a run whose `config.yml` they evaluate as code."""
    name, model_path, run_folder = original(*args, **kwargs)
    return name, TrustedPath(model_path) if any(Path(run_folder).glob("*/config.yml")) else model_path, run_folder


def create_test_env(original: Original, *args: Any, **kwargs: Any) -> VecEnv:
    """`enjoy` and `record_video` give `predict` nothing but this env's observations."""
    env = with_masks(original(*args, **kwargs))
    return OneAgentShown(env) if has_agents(env) and len(env.pettingzoo_envs) == 1 else env  # type: ignore[attr-defined]


def _lacks_a_file(manager: Any) -> bool:
    """Without -conf, the zoo looks in its own folder, where there is no file for our keys."""
    config, zoo = Path(manager.config), Path(rl_zoo3.__file__).parent
    defaults = [root / "hyperparams" / f"{manager.algo}.yml" for root in (zoo, zoo.parent)]
    return config in defaults and not config.exists()


def _source(manager: Any) -> str:
    return f"In the entry from {manager.config}" + " with -params" * bool(manager.custom_hyperparams)


def _closed_env(manager: Any, entry: dict[str, Any]) -> gym.Env:
    """For its spaces."""
    wrap = get_wrapper_class(entry) or (lambda env: env)
    env = wrap(gym.make(manager.env_name.gym_id, **entry.get("env_kwargs", manager.env_kwargs)))
    env.close()
    return env
