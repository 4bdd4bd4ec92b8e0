"""From what the user asked for to experiments. Every problem is named before the first run."""

import importlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS, get_wrapper_class

from sb3_ac_family.compare.errors import ComparisonError, nearest
from sb3_ac_family.compare.experiments import MAX_SEED, SEEDS_PER_RUN, Experiment, Task, Variant, fingerprint, to_json
from sb3_ac_family.compare.planning import catalogue
from sb3_ac_family.compare.planning.hyperparams import EntryFile
from sb3_ac_family.compare.planning.optimum import exact_optimum
from sb3_ac_family.compare.provenance.code import algorithm_code, task_code
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.envs.time_limit import evaluation_steps
from sb3_ac_family.zoo.checks import check_observations, describe_cause, read_entry, read_env_kwargs
from sb3_ac_family.zoo.entries import fit_to_spaces

MAX_LABEL_LENGTH = 80
Optima = dict[str, tuple[float | None, list[str]]]  # By task, so that each is solved once.


@dataclass(frozen=True)
class Options:
    """The arguments of `compare` that apply to every experiment."""

    n_timesteps: int | None
    evaluations: int
    eval_episodes: int
    eval_max_steps: int | None
    stochastic: bool
    env_kwargs: Mapping[str, Any]
    gym_packages: tuple[str, ...]
    device: str


def whole_number(name: str, value: Any, lowest: int = 1, highest: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the bounds. `1e5` is one."""
    is_whole = isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()
    if not is_whole or value < lowest or (highest is not None and value > highest):
        bounds = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest:,}"
        raise ComparisonError(f"{name} must be a whole number {bounds}, not {value!r}.")
    return int(value)


def plan_seeds(seeds: int | Iterable[int]) -> list[int]:
    """The seeds to run, from a count or from the seeds themselves."""
    if not isinstance(seeds, Iterable):
        seeds = range(whole_number("seeds", seeds, highest=MAX_SEED + 1))
    chosen = list(dict.fromkeys(whole_number("Each seed", seed, 0, MAX_SEED) for seed in seeds))
    if not chosen:
        raise ComparisonError("seeds is empty. Give a count, such as 5, or the seeds, such as range(100, 105).")
    return chosen


def import_packages(packages: Iterable[str]) -> None:
    """Import the modules that register the user's envs and algorithms."""
    for package in packages:
        try:
            importlib.import_module(package)
        except Exception as error:  # A module can raise anything.
            raise ComparisonError(f"Cannot import the package {package!r}: {type(error).__name__}: {error}") from error


def plan_experiments(variants: Sequence[Variant], env_ids: Sequence[str], options: Options) -> list[Experiment]:
    """An experiment for each variant on each env."""
    if not variants or not env_ids:
        raise ComparisonError("A comparison needs at least one algorithm and one env.")
    import_packages(options.gym_packages)

    problems: list[str] = []
    files = []
    labels = [variant.label for variant in variants]
    for variant in variants:
        with _noting(problems, variant.label):
            _check_variant(variant, labels)
            path = catalogue.shipped_file(variant.algo) if variant.conf is None else Path(variant.conf)
            is_users = variant.conf is not None or catalogue.users_class(variant.algo) is not None
            files.append((variant, EntryFile(path, is_users)))

    experiments = []
    optima: Optima = {}
    for env_id in env_ids:
        if env_id not in gym.registry:
            problems.append(
                f"Unknown env {env_id!r}. The nearest is {nearest(env_id, gym.registry)}. "
                "For an env of your own, name the module that registers it in --gym-packages."
            )
            continue
        on_env = []
        for variant, file in files:
            with _noting(problems, f"{variant.label} cannot run on {env_id}"):
                on_env.append(_plan_experiment(variant, file, env_id, options, optima))
        if len({experiment.task.n_timesteps for experiment in on_env}) > 1:
            budgets = ", ".join(f"{experiment.label} {experiment.task.n_timesteps:,}" for experiment in on_env)
            problems.append(
                f"The entries for {env_id} have different budgets ({budgets}). Give one for all with -n (n_timesteps)."
            )
        experiments += on_env
    if problems:
        raise ComparisonError("\n".join(dict.fromkeys(problems)))
    return experiments


@contextmanager
def _noting(problems: list[str], subject: str) -> Iterator[None]:
    """Add the block's error to `problems`, so that the user sees them all at once."""
    try:
        yield
    except ComparisonError as error:
        problems.append(str(error))
    except Exception as error:  # Envs, wrappers and algorithms can raise anything.
        problems.append(f"{subject}: {describe_cause(error)}")


def _check_variant(variant: Variant, labels: list[str]) -> None:
    known, label = catalogue.algorithms(), variant.label
    if variant.algo not in known:
        raise ComparisonError(
            f"Unknown algorithm {variant.algo!r}. The nearest is {nearest(variant.algo, known)}. "
            "`sb3-ac list` shows them all. For one of your own, name the module that registers it in --gym-packages."
        )
    if not (isinstance(label, str) and label.strip() and label.isprintable() and len(label) <= MAX_LABEL_LENGTH):
        raise ComparisonError(f"A label must be one line of 1 to {MAX_LABEL_LENGTH} characters, not {label!r}.")
    if labels.count(label) > 1:
        raise ComparisonError(f"The label {label!r} is used more than once. Give each variant its own.")


def _plan_experiment(variant: Variant, file: EntryFile, env_id: str, options: Options, optima: Optima) -> Experiment:
    entry_name, entry = file.find(env_id)
    notes = [f"Hyperparameters from {file.path.name}."] if file.is_users else []
    if entry_name == "default":
        notes.append("No tuned entry for this task: the default entry was used.")
    elif entry_name not in (env_id, "atari"):
        notes.append(f"No entry for this version of the task: the entry for {entry_name} was used.")
    source = f"the entry {entry_name} of {file.path}" + " and the variant's values" * bool(variant.hyperparams)
    subject = f"{variant.label} on {env_id}, with {source}"
    try:
        hyperparams = read_entry({**entry, **variant.hyperparams}, ALGOS[variant.algo], env_id)
    except ValueError as error:
        raise ComparisonError(f"{subject}: {error}") from error

    # An entry's time limit is a training aid. Its other env arguments change the task, so they reach evaluation.
    entry_kwargs = dict(hyperparams.get("env_kwargs") or {})
    if limit := entry_kwargs.pop("max_episode_steps", None):
        notes.append(f"Its entry cuts training episodes at {limit} steps.")
    env_kwargs = {**entry_kwargs, **read_env_kwargs(env_id, options.env_kwargs)}

    with closing(gym.make(env_id, **env_kwargs)) as env:
        eval_max_steps = options.eval_max_steps or _evaluation_limit(env)
        wrap = get_wrapper_class(hyperparams)
        wrapped = wrap(env) if wrap else env
        if entry_name == "default" and variant.conf is None:
            own = {name: hyperparams[name] for name in variant.hyperparams if name in hyperparams}
            fitted = _fit(variant.algo, hyperparams, wrapped) | own
            if changes := _describe_changes(hyperparams, fitted):
                notes.append(f"The default entry was fitted to the spaces: {changes}.")
            hyperparams = fitted
        wrap = get_wrapper_class(hyperparams)
        wrapped = wrap(env) if wrap else env
        _check_actions(variant, env_id, wrapped.action_space)
        check_observations(wrapped.observation_space)

    _check_policy(variant.algo, hyperparams.get("policy"), subject)
    if options.n_timesteps is None and "n_timesteps" not in hyperparams:
        raise ComparisonError(f"{subject}: the entry has no n_timesteps. Add it, or give a budget with -n.")
    budget = options.n_timesteps or whole_number(f"{subject}: n_timesteps", hyperparams["n_timesteps"])
    hyperparams["n_timesteps"] = budget
    if "n_envs" in hyperparams:
        hyperparams["n_envs"] = whole_number(f"{subject}: n_envs", hyperparams["n_envs"], highest=SEEDS_PER_RUN)

    zoo_samples_actions = ExperimentManager.is_atari(env_id) or ExperimentManager.is_minigrid(env_id)
    task = Task(
        env=env_id,
        env_kwargs=env_kwargs,
        n_timesteps=budget,
        evaluations=min(options.evaluations, budget),
        eval_episodes=options.eval_episodes,
        eval_max_steps=eval_max_steps,
        deterministic=not (options.stochastic or zoo_samples_actions),
    )
    if (key := fingerprint(to_json(vars(task)))) not in optima:
        optima[key] = exact_optimum(env_id, env_kwargs, options.eval_max_steps)
    optimum, optimum_notes = optima[key]
    of_task, of_algo = task_code(gym.spec(env_id), env_kwargs), algorithm_code(ALGOS[variant.algo], hyperparams)
    return Experiment(
        label=variant.label,
        algo=variant.algo,
        hyperparams=hyperparams,
        device=options.device,
        task=task,
        spec=gym.spec(env_id),
        gym_packages=options.gym_packages,
        notes=(*notes, *optimum_notes),
        optimum=optimum,
        code={"task": of_task.versions, "algo": of_algo.versions},
        modules=of_task.modules | of_algo.modules,
        source=source,
        users_class=catalogue.users_class(variant.algo),
    )


def _evaluation_limit(env: gym.Env) -> int | None:
    """The step limit that evaluation adds to an env that has none, where a greedy policy could loop forever."""
    assert env.spec is not None
    if env.spec.max_episode_steps or ExperimentManager.is_atari(env.spec.id):  # Atari's limit is in the emulator.
        return None
    return evaluation_steps(env)


def _check_actions(variant: Variant, env_id: str, action_space: gym.Space) -> None:
    taken = catalogue.action_spaces(variant.algo)
    if taken and not catalogue.takes_actions(variant.algo, action_space):
        able = [algo for algo in catalogue.algorithms() if catalogue.takes_actions(algo, action_space)]
        raise ComparisonError(
            f"{variant.label} cannot run on {env_id}: it takes {catalogue.space_names(taken)} actions, "
            f"and the env has {action_space}. Algorithms that take those: {', '.join(able) or 'none'}."
        )


def _check_policy(algo: str, policy: Any, subject: str) -> None:
    aliases = ALGOS[algo].policy_aliases
    is_import_path = isinstance(policy, str) and "." in policy.strip(".")
    if not is_import_path and policy not in aliases:
        found = "names no policy" if policy is None else f"has the unknown policy {policy!r}"
        raise ComparisonError(f"{subject}: the entry {found}. Set policy to one of {', '.join(aliases)}.")


def _fit(algo: str, entry: dict[str, Any], env: gym.Env) -> dict[str, Any]:
    """A `default` entry, changed as little as it takes to run on this env's spaces."""
    is_ours = issubclass(ALGOS[algo], FamilyAlgorithm)
    fitted = fit_to_spaces(entry, env, is_ours)
    if not is_ours and isinstance(env.observation_space, spaces.Tuple) and "env_wrapper" not in fitted:
        fitted = {**entry, "env_wrapper": "gymnasium.wrappers.FlattenObservation"}
    # The zoo's default entry for RecurrentPPO names a policy that it does not have.
    aliases, policy = ALGOS[algo].policy_aliases, str(fitted.get("policy"))
    if policy not in aliases and (recurrent := policy.replace("Policy", "LstmPolicy")) in aliases:
        fitted["policy"] = recurrent
    return fitted


def _describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    changed = [f"{name} is {value}" for name, value in after.items() if before.get(name) != value]
    return ", ".join(changed + [f"{name} is dropped" for name in before if name not in after])
