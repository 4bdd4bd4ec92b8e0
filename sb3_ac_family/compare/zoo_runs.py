"""The folders that `rl_zoo3.train` leaves, as the records of a comparison. Nothing in them is run or changed."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.experiments import fingerprint, to_json
from sb3_ac_family.compare.store import FORMAT_VERSION, RunRecord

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
    """Each run's folder of settings."""
    return sorted(path.parent for path in folder.absolute().rglob("args.yml") if path.with_name("config.yml").exists())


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
        env_kwargs = args.get("env_kwargs") or config.get("env_kwargs") or {}
    except (*UNREADABLE, AttributeError) as error:
        raise ComparisonError(
            f"The settings in {settings_folder} cannot be read ({error}). Move {run} away."
        ) from error
    model = run / f"{settings_folder.name}.zip"
    is_evaluated = (run / "evaluations.npz").exists() or (not model.exists() and 0 < args.get("eval_freq", 0) <= budget)
    scored_on = (is_evaluated and args.get("eval_env_kwargs")) or env_kwargs
    task = {"env": args["env"], "env_kwargs": scored_on, "n_timesteps": budget, "curve": TRAINING}
    task |= {"curve": EVALUATION, "eval_episodes": args.get("eval_episodes")} if is_evaluated else {}
    config |= {"env_kwargs": env_kwargs} if env_kwargs != scored_on else {}
    config |= {"trained_agent": args["trained_agent"]} if args.get("trained_agent") else {}
    settings = {"label": algo, "algo": algo, "hyperparams": config, "device": args.get("device", "auto"), "task": task}
    record = {
        "format_version": FORMAT_VERSION, "settings": to_json(settings), "seed": seed, "folder": run.as_posix(),
        "exp_id": run.name.removeprefix(f"{settings_folder.name}_"), "gym_packages": args.get("gym_packages") or [],
        "code": {"task": {}, "algo": {}}, "current": {}, "versions": {}, "notes": [], "optimum": None,
        "exact_return": None,
    }  # fmt: skip
    try:
        return record | {"evaluations": _curve(run, model, budget, is_evaluated)}
    except UNREADABLE as error:
        return record | {"error": f"{run.name}: {error}", "details": record["folder"]}


def _curve(run: Path, model: Path, budget: int, is_evaluated: bool) -> pd.DataFrame:
    episodes = _episodes(run)
    curve = _evaluations(run, budget) if is_evaluated else _training(episodes, model, budget)
    if not np.isfinite(curve["mean_return"]).all():
        raise ValueError("a return is not finite")
    seconds = np.interp(curve["timesteps"] / budget, episodes["share"], episodes["t"]) if len(episodes) else np.nan
    return curve.assign(train_seconds=seconds, cpu_seconds=np.nan, cut_episodes=0)


def _episodes(run: Path) -> pd.DataFrame:
    """Those of all envs in the order of their ends. Each has its `share` of the run, as lengths may count frames."""
    files = [
        pd.read_csv(path, skiprows=1).dropna(subset="t") for path in run.glob("*monitor.csv") if path.stat().st_size
    ]
    episodes = pd.concat([own for own in files if len(own)] or [pd.DataFrame(columns=["r", "l", "t"])]).sort_values("t")
    return episodes.assign(share=episodes["l"].cumsum() / episodes["l"].sum())


def _evaluations(run: Path, budget: int) -> pd.DataFrame:
    if not (run / "evaluations.npz").exists():
        raise ValueError("unfinished, before its first evaluation")
    with np.load(run / "evaluations.npz") as file:
        steps, returns = file["timesteps"], file["results"]
    if steps[-1] + np.diff(steps, prepend=0)[-1] <= budget:
        raise ValueError(f"unfinished, with its last evaluation at {steps[-1]:,} steps")
    curve = pd.DataFrame({"timesteps": steps, "mean_return": returns.mean(1), "std_return": returns.std(1)})
    return curve[steps <= max(budget, steps[0])]


def _training(episodes: pd.DataFrame, model: Path, budget: int) -> pd.DataFrame:
    if not model.exists():
        raise ValueError("unfinished, with no final model")
    with zipfile.ZipFile(model) as file:  # The zoo also saves a run that is interrupted.
        if (steps := json.loads(file.read("data"))["num_timesteps"]) < budget:
            raise ValueError(f"unfinished, at {steps:,} steps")
    if episodes.empty:
        raise ValueError("it has no evaluation, and no episode in a monitor file")
    returns = episodes["r"].groupby(np.ceil(TRAINING_POINTS * episodes["share"].to_numpy(float)).astype(int))
    curve = pd.DataFrame({"mean_return": returns.mean(), "std_return": returns.std(ddof=0)})
    curve = curve.reindex(range(1, TRAINING_POINTS + 1)).ffill().dropna(how="all")
    return curve.assign(timesteps=budget * curve.index // TRAINING_POINTS)


def _latest(same_seed: list[RunRecord]) -> RunRecord:
    """A seed that is run again gives the same run, and would count as more evidence than it is."""
    *others, kept = sorted(same_seed, key=lambda own: ("error" not in own, len(own["exp_id"]), own["exp_id"]))
    if others:
        names = ", ".join(Path(own["folder"]).name for own in others)
        kept["notes"].append(f"Seed {kept['seed']} was repeated. {Path(kept['folder']).name} counts, and not {names}.")
    return kept


def _align(runs: list[RunRecord]) -> None:
    """The points are those of the run with the fewest. Each run gives its nearest score, not an interpolation."""
    steps = [run["evaluations"]["timesteps"].to_numpy() for run in runs]
    grid = min(steps, key=len)
    grid = np.unique(np.maximum(grid, max(own[0] for own in steps)))
    for run, own in zip(runs, steps, strict=True):
        rows = abs(own - grid[:, None]).argmin(1)
        run["evaluations"] = run["evaluations"].iloc[rows].assign(timesteps=grid).to_dict("list")
