"""The folders that `rl_zoo3.train` leaves, as the records of a comparison. Nothing in them is run or changed."""

import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from rl_zoo3.utils import ALGOS

from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.experiments import fingerprint, to_json
from sb3_ac_family.compare.store import FORMAT_VERSION, RECORD_FILE, RunRecord
from sb3_ac_family.zoo.entries import REGISTERED_FILES

EVALUATION, TRAINING = "the zoo's evaluations", "training episodes"
TRAINING_POINTS = 10
UNREADABLE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, yaml.YAMLError)


class _Loader(yaml.SafeLoader):
    """The zoo dumps Python objects. They are read as their names and contents."""

    def construct_python(self, name: str, node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return name + node.value
        if isinstance(node, yaml.MappingNode):
            return {name: self.construct_mapping(node, deep=True)}
        items = self.construct_sequence(node, deep=True)
        return dict(*items) if name.endswith("collections.OrderedDict") else items if name == "tuple" else {name: items}


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.construct_python)


def zoo_folders(folder: Path) -> list[Path]:
    """Each run's folder of settings. Runs that `compare` made are left out, since these files do not describe them."""
    found = [path.parent for path in folder.absolute().rglob("args.yml") if path.with_name("config.yml").exists()]
    return sorted(path for path in found if not path.with_name(RECORD_FILE).exists())


def read_zoo_runs(folders: Iterable[Path]) -> list[RunRecord]:
    """One run for each seed of the same settings, with the same points on all curves of a task."""
    repeats, by_task = defaultdict(list), defaultdict(list)
    for record in map(_read, dict.fromkeys(path.resolve() for path in folders)):
        repeats[fingerprint(record["settings"]), record["seed"]].append(record)
    records = list(map(_latest, repeats.values()))
    for record in records:
        if "error" not in record:
            by_task[fingerprint(record["settings"]["task"])].append(record)
    for runs in by_task.values():
        _align(runs)
    return records


def _read(settings_folder: Path) -> RunRecord:
    run = settings_folder.parent
    try:
        args, config = (
            yaml.load((settings_folder / f"{name}.yml").read_bytes(), _Loader) for name in ("args", "config")
        )
        budget = int(float(config.pop("n_timesteps", 0)))
        budget, algo, seed = args["n_timesteps"] if args["n_timesteps"] > 0 else budget, args["algo"], args["seed"]
        of_the_entry = config.pop("env_kwargs", None)
        trained_on = args.get("env_kwargs") or of_the_entry or {}
    except (*UNREADABLE, AttributeError) as error:
        raise ComparisonError(
            f"The settings in {settings_folder} cannot be read ({error}). Move {run} away."
        ) from error
    outcome: dict[str, Any]
    try:
        curve, is_evaluated = _curve(run, run / f"{settings_folder.name}.zip", budget)
        outcome = {"evaluations": curve}
    except UNREADABLE as error:
        is_evaluated = 0 < args.get("eval_freq", 0) <= budget
        outcome = {"error": f"{run.name}: {error}", "details": run.as_posix()}
    task = {"env": args["env"], "env_kwargs": trained_on, "n_timesteps": budget, "curve": TRAINING}
    if is_evaluated:
        task |= {"curve": EVALUATION, "env_kwargs": _evaluated_on(args, trained_on)}
        task |= {name: args.get(name) for name in ("eval_episodes", "eval_freq")}
    config |= {"env_kwargs": trained_on} if trained_on != task["env_kwargs"] else {}
    config |= {"trained_agent": args["trained_agent"]} if args.get("trained_agent") else {}
    settings = {"label": algo, "algo": algo, "hyperparams": config, "device": args.get("device", "auto"), "task": task}
    return outcome | {
        "format_version": FORMAT_VERSION, "settings": to_json(settings), "seed": seed, "folder": run.as_posix(),
        "exp_id": run.name.removeprefix(f"{settings_folder.name}_"), "gym_packages": args.get("gym_packages") or [],
        "code": {"task": {}, "algo": {}}, "current": {}, "versions": {}, "notes": [], "optimum": None,
        "exact_return": None,
    }  # fmt: skip


def _evaluated_on(args: dict[str, Any], trained_on: dict[str, Any]) -> dict[str, Any]:
    """An entry's `env_kwargs` reach the evaluations only under the keys that are added to the zoo."""
    given = args.get("eval_env_kwargs") or args.get("env_kwargs") or {}
    if given or args["algo"] in ALGOS.keys() - REGISTERED_FILES.keys():
        return given
    return {name: value for name, value in trained_on.items() if name != "max_episode_steps"}


def _curve(run: Path, model: Path, budget: int) -> tuple[pd.DataFrame, bool]:
    """A finished run's points within its budget, and whether they are evaluations."""
    if not model.exists():
        raise ValueError("unfinished, with no final model")
    with zipfile.ZipFile(model) as file:  # The zoo also saves a run that is interrupted.
        if (steps := json.loads(file.read("data"))["num_timesteps"]) < budget:
            raise ValueError(f"unfinished, at {steps:,} steps")
    episodes, evaluations = _episodes(run, steps), _evaluations(run / "evaluations.npz", budget)
    curve = _training(episodes, budget) if evaluations.empty else evaluations
    if not np.isfinite(curve["mean_return"]).all():
        raise ValueError("a return is not finite")
    seconds = np.interp(curve["timesteps"], episodes["step"], episodes["t"]) if len(episodes) else np.nan
    return curve.assign(train_seconds=seconds, cpu_seconds=np.nan, cut_episodes=0), not evaluations.empty


def _episodes(run: Path, steps: int) -> pd.DataFrame:
    """Those of all envs in the order of their ends. Lengths may count frames, so they are scaled to the run's steps."""
    files = [
        pd.read_csv(path, skiprows=1).dropna(subset="t") for path in run.glob("*monitor.csv") if path.stat().st_size
    ]
    episodes = pd.concat([own for own in files if len(own)] or [pd.DataFrame(columns=["r", "l", "t"])]).sort_values("t")
    return episodes.assign(step=(steps * episodes["l"].cumsum() / episodes["l"].sum()).astype(float))


def _evaluations(path: Path, budget: int) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame()
    with np.load(path) as file:
        steps, returns = file["timesteps"], file["results"]
    curve = pd.DataFrame({"timesteps": steps, "mean_return": returns.mean(1), "std_return": returns.std(1)})
    return curve[steps <= budget]


def _training(episodes: pd.DataFrame, budget: int) -> pd.DataFrame:
    """A last rollout may go far past the budget, and its later episodes do not count."""
    episodes = episodes[episodes["step"] <= budget]
    if episodes.empty:
        raise ValueError("within its budget it has no evaluation, and no episode in a monitor file")
    returns = episodes["r"].groupby(np.ceil(TRAINING_POINTS * episodes["step"].to_numpy() / budget).astype(int))
    curve = pd.DataFrame({"mean_return": returns.mean(), "std_return": returns.std(ddof=0)})
    curve = curve.reindex(range(1, TRAINING_POINTS + 1)).ffill().dropna(how="all")
    return curve.assign(timesteps=budget * curve.index // TRAINING_POINTS)


def _latest(same_seed: list[RunRecord]) -> RunRecord:
    """A seed that is run again gives the same run, and would count as more evidence than it is."""

    def order(own: RunRecord) -> tuple[bool, int]:
        return "error" not in own, int(re.sub(r"\D.*", "", own["exp_id"]) or 0)  # `--uuid` adds text to the number.

    *others, kept = sorted(same_seed, key=order)
    if others:
        names = ", ".join(own["folder"] for own in others)
        kept["notes"].append(note := f"Seed {kept['seed']} was repeated. {kept['folder']} counts, and not {names}.")
        kept |= {"error": f"{kept['error']}. {note}"} if "error" in kept else {}
    return kept


def _align(runs: list[RunRecord]) -> None:
    """The points are those of the run with the fewest. Each run gives its nearest score, not an interpolation."""
    steps = [run["evaluations"]["timesteps"].to_numpy() for run in runs]
    grid = min(steps, key=len)
    grid = np.unique(np.maximum(grid, max(own[0] for own in steps)))
    for run, own in zip(runs, steps, strict=True):
        rows = abs(own - grid[:, None]).argmin(1)
        run["evaluations"] = run["evaluations"].iloc[rows].assign(timesteps=grid).to_dict("list")
