"""Building a model from a file of any format version."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
import psutil
import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import FloatSchedule, get_system_info

from sb3_ac_family import checks
from sb3_ac_family.core import migrations
from sb3_ac_family.core.construction import FOLLOWED, require_spaces
from sb3_ac_family.core.resuming import take_env
from sb3_ac_family.core.saving import OWN_SCHEDULE, PARAMETERS, POSITION, UNDER_WAY
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.files import archive, known
from sb3_ac_family.files.archive import Reader
from sb3_ac_family.files.atomic import File
from sb3_ac_family.inputs.models import require_same_units
from sb3_ac_family.maths.arrays import leaves, n_rows
from sb3_ac_family.spaces.flat import FlatDict
from sb3_ac_family.spaces.structure import leaves_of


@contextmanager
def opened(
    kind: type[Model], path: File, trusted: bool | None, replacements: dict[str, Any] | None = None
) -> Iterator[Reader]:
    """A file that this algorithm has saved."""
    with archive.read(path, "zip", trusted, replacements) as file:
        saved_by, name = file.fields.get("algorithm_name"), kind.algorithm_name
        if "policy_class" not in file.fields and saved_by is None:
            raise ValueError(f"{file.path} is not a saved model: expected the zip file that {name}.save writes")
        if saved_by is None:
            raise ValueError(
                f"{file.path} was saved by an algorithm from outside sb3-ac-family (such as A2C, PPO, TRPO or DDPG), "
                f"not by {name}. Load it with the class that saved it."
            )
        if saved_by != name:
            raise ValueError(f"{file.path} was saved by {saved_by}, not by {name}. Use {saved_by}.load.")
        yield file


def print_systems(file: Reader) -> None:
    print(f"Here:\n{get_system_info(False)[1]}\nSaved with:\n{file.archive.read('system_info.txt').decode()}")


def load(kind: type[Model], file: Reader, env: Any, device: th.device | str, force_reset: bool, given: dict) -> Model:
    checks.refuse_unknown(f"{kind.__name__}.load", given, kind.all_keywords())
    changes = {kind.keywords()[key].name if key in kind.keywords() else key: value for key, value in given.items()}
    data, parameters, env = (
        _attributes(kind, file, changes),
        _parameters_in(file),
        _saved_env(file) if env is None else env,
    )
    with file.reading("its settings"):
        _require_plausible(data, parameters)
    position, n_saved_envs = [data.pop(name, None) for name in POSITION], data["n_envs"]
    if env is not None:
        env = kind._wrap_env(kind._make_env(env, data | changes), data.get("verbose", 0))
        if _differs_in_limit(env.observation_space, data["observation_space"]):  # No weight depends on it.
            data["observation_space"], position = env.observation_space, [None] * len(POSITION)
        require_spaces(env, data["observation_space"], data["action_space"])
        require_same_units(data.get("_raw_inputs"), env)
        data["n_envs"] = env.num_envs
    replaced = {*changes, *file.replacements}
    data["_given"] = sorted({*data.get("_given", _unlike_defaults(kind, data)), *replaced})
    data["_automatic"] = [name for name in data.get("_automatic", ()) if name not in replaced]
    if replaced & FOLLOWED:
        data["_sized_for"] = 0  # So that the defaults are chosen again.

    model = kind(policy=data["policy_class"], env=env, device=device, _init_setup_model=False)
    vars(model).update({"use_action_mask": False} | kind.earlier_defaults | data | changes)
    model._setup_model()
    _take_parameters(model, parameters, exact_match=True)
    if model.use_sde:
        model.policy.reset_noise(model.n_envs)
    if OWN_SCHEDULE in file.fields and not replaced & {"learning_rate", "lr_schedule"}:
        model.lr_schedule = FloatSchedule(file.value(OWN_SCHEDULE))

    fits = position[0] is not None and n_rows(position[0]) == model.n_envs and model.n_ranks == 1
    if fits and (env is None or not force_reset):
        model.collector.go_on_from(*position)
        if UNDER_WAY in file.fields and model.n_envs == n_saved_envs:
            model._postponed = _under_way(model, file, is_reseeded="seed" in changes)
    if env is not None:
        take_env(model)
    return model


def take_weights(model: Model, file: Reader, exact_match: bool) -> None:
    model._require_same_networks(file)
    learned = file.value("_raw_inputs") if "_raw_inputs" in file.fields else None
    require_same_units(learned, model.env)
    _take_parameters(model, _parameters_in(file), exact_match)
    model._raw_inputs = learned


def _attributes(kind: type[Model], file: Reader, changes: dict[str, Any]) -> dict[str, Any]:
    """What `changes` replace is not read."""
    unread = {"algorithm_name", "lr_schedule", "env", *changes} - {"policy_kwargs"}
    data = {name: file.value(name) for name in file.fields if name not in unread and not name.endswith(":")}
    data.setdefault("policy_kwargs", {})
    if data.pop("std_damping", 0):  # Format 2's NPG had a brake that held σ near this level.
        data["std_floor"] = 0.45
    with file.reading("it"):
        known.require_data(kind, () if file.trusted else data)
    if changes.get("policy_kwargs", data["policy_kwargs"]) != data["policy_kwargs"]:
        raise ValueError(f"policy_kwargs must be those that were saved, {data['policy_kwargs']}")
    return data


def _unlike_defaults(kind: type[Model], data: dict[str, Any]) -> list[str]:
    """An earlier file does not say which settings the user chose."""
    numbers = {name: value for name, value in data.items() if name in kind.settings and isinstance(value, int | float)}
    return [name for name, value in numbers.items() if value != kind.settings[name].default]


def _differs_in_limit(first: Any, second: Any) -> bool:
    are_flat = isinstance(first, FlatDict) and isinstance(second, FlatDict)
    return are_flat and first.original == second.original and first.max_entities != second.max_entities


def _saved_env(file: Reader) -> Any:
    """Even an id needs trust, since to make an env from one can import a module."""
    with file.reading("it"):
        if file.fields.get("env") and not (file.trusted or "env" in file.replacements):
            raise known.NeedsTrust("the field 'env'")
    return file.value("env") if "env" in file.fields else None


def _under_way(model: Model, file: Reader, is_reseeded: bool) -> dict[str, Any]:
    saved = file.value(UNDER_WAY)
    if file.fields["format_version"] == 2:
        saved = migrations.under_way_of_format_2(model, saved)
    if is_reseeded:
        del saved["states"]["rng"]
        saved["global_draws"] = None
    return saved


def _parameters_in(file: Reader) -> dict[str, Any]:
    if PARAMETERS in file.fields:
        return file.value(PARAMETERS)
    members = file.torch_members()
    return (members.pop("pytorch_variables", None) or {}) | members


def _take_parameters(model: Model, parameters: dict[str, Any], exact_match: bool) -> None:
    state_dicts, variables = model._get_torch_save_params()
    BaseAlgorithm.set_parameters(
        model, {name: parameters[name] for name in state_dicts if name in parameters}, exact_match
    )
    for name in parameters.keys() & variables:
        attrgetter(name)(model).data = parameters[name].to(model.device)


def _require_plausible(data: dict[str, Any], parameters: dict[str, Any]) -> None:
    """A model is built before its weights go in, so a damaged size must be caught before it is allocated."""
    if missing := {"observation_space", "action_space", "policy_class", "n_envs"} - data.keys():
        raise ValueError(f"{min(missing)} is missing")
    space, rows = data["observation_space"], data["n_envs"] * data.get("n_steps", 1)
    parts = [*leaves_of(space).values(), *leaves_of(data["action_space"]).values()]
    if sum(rows * math.prod(part.shape) + 64 * flatdim(part) for part in parts) > psutil.virtual_memory().total:
        raise ValueError(f"{rows:,} steps of {space} would not fit in this machine's memory")
    size = sum(np.prod(weights.shape) for weights in leaves(dict(parameters["policy"])) if hasattr(weights, "shape"))
    widths = data["policy_kwargs"].get("net_arch") or []
    for layers in widths.values() if isinstance(widths, dict) else [widths]:
        if any(isinstance(width, int) and width > size for width in layers):
            raise ValueError(f"net_arch is {widths}, but there are only {size:,} weights")
