"""The version of the code behind a task or an algorithm, so that runs of other code are never taken for its own."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from sb3_ac_family.compare.provenance import modules
from sb3_ac_family.compare.provenance.definitions import Definitions
from sb3_ac_family.zoo.checks import EXPRESSIONS, IMPORTS, evaluate, import_paths, load_path

# These count only in an algorithm's version: a new torch does not make another task.
LEARNING_PACKAGES = {"torch", "numpy", "stable-baselines3", "sb3-contrib", "rl-zoo3"}


class Code(NamedTuple):
    """A version or a hash for each package, and the hash of each editable module for a run to check."""

    versions: dict[str, str]
    modules: dict[str, str]


def task_code(spec: EnvSpec, env_kwargs: Mapping[str, Any]) -> Code:
    """The code of an env: its class, its registration, and any classes or functions among its arguments."""
    registration = [spec.entry_point, spec.kwargs, spec.max_episode_steps]
    creators = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    loaded = [load_env_creator(one) if isinstance(one, str) else one for one in creators]
    arguments = [dict(env_kwargs), spec.kwargs, *(wrapper.kwargs for wrapper in spec.additional_wrappers)]
    code = _code_of([loaded, arguments], [one.partition(":")[0] for one in creators if isinstance(one, str)])
    versions = {name: version for name, version in code.versions.items() if name not in LEARNING_PACKAGES}
    versions.setdefault("gymnasium", modules.installed_releases()["gymnasium"])
    if spec.additional_wrappers or not _is_gymnasiums(spec.id, registration):
        versions["registration"] = modules.digest(str(_spelt_out([registration, spec.additional_wrappers])))
    return Code(versions, code.modules)


def algorithm_code(algorithm: type, hyperparams: Mapping[str, Any]) -> Code:
    """The code of an algorithm, and of the policy, wrappers, callbacks and other classes that its entry names."""
    named = [load_path(path) for name in IMPORTS for path in import_paths(hyperparams.get(name))]
    code = _code_of([algorithm, named, hyperparams, [evaluate(hyperparams.get(name)) for name in EXPRESSIONS]])
    return Code(modules.installed_releases() | code.versions, code.modules)


def _code_of(values: list[Any], other_modules: Iterable[str] = ()) -> Code:
    (definitions := Definitions()).add(values)
    versions, hashes = modules.trace([*definitions.modules, *other_modules])
    parts: dict[str, list[Any]] = defaultdict(list)
    for name in sorted(hashes):
        parts[f"source of {name.partition('.')[0]}"].append((name, hashes[name]))
    if definitions.texts:
        parts["script"] = sorted(definitions.texts.values())
    return Code(versions | {name: modules.digest(str(part)) for name, part in parts.items()}, hashes)


def _spelt_out(value: Any) -> Any:
    """A registration as nested lists of text. Stored runs hold its hash, so the spelling is part of their format."""
    if value is None or isinstance(value, str | int | float | gym.Space):
        return repr(value)
    if isinstance(value, tuple):
        return [_spelt_out(item) for item in value]
    if isinstance(value, list | dict):
        return [type(value).__name__, _spelt_out(tuple(value.items() if isinstance(value, dict) else value))]
    return value.__qualname__ if isinstance(value, type | FunctionType) else Definitions().add(value)


def _is_gymnasiums(env_id: str, registration: Iterable[Any]) -> bool:
    """Whether Gymnasium's release already says how this env is registered."""
    stock = _gymnasiums_registrations().get(env_id, {})
    with suppress(ValueError):  # An array among the arguments.
        return list(registration) == [stock.get("entry_point"), stock.get("kwargs", {}), stock.get("max_episode_steps")]
    return False


@cache
def _gymnasiums_registrations() -> dict[str, dict[str, Any]]:
    """Read from its source, because the registry does not say who has added or replaced an env."""
    found = {}
    for node in ast.walk(ast.parse(inspect.getsource(gym.envs))):
        if isinstance(node, ast.Call):
            with suppress(ValueError, KeyError):
                arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
                found[arguments["id"]] = arguments
    return found
