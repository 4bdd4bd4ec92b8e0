"""The version of the code behind a task or an algorithm, so that runs of other code are never taken for its own."""

import ast
import dis
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from sb3_ac_family.compare import sources
from sb3_ac_family.zoo.checks import EXPRESSIONS, IMPORTS, evaluate, import_paths, load_path

# What Python adds to a class, some of it only once the class has been pickled.
BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "__annotations__", "__doc__", "_abc_impl"}


class Code(NamedTuple):
    """A version or a hash for each package, and the hash of each editable module for a trainer to check."""

    versions: dict[str, str]
    modules: dict[str, str]


def task_code(spec: EnvSpec, env_kwargs: Mapping[str, Any]) -> Code:
    """The code of an env: its class, its registration, and any classes or functions among its arguments."""
    contents = Contents()
    registration = [spec.entry_point, spec.kwargs, spec.max_episode_steps]
    described = contents.describe([registration, spec.additional_wrappers])
    creators = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    contents.describe([[load_env_creator(one) if isinstance(one, str) else one for one in creators], env_kwargs])
    contents.modules |= {one.partition(":")[0] for one in creators if isinstance(one, str)}
    code = contents.code()
    # These are part of each algorithm's version. A new torch does not make another task.
    shared = {"torch", "numpy", "stable-baselines3", "sb3-contrib", "rl-zoo3"}
    versions = {name: version for name, version in code.versions.items() if name not in shared}
    versions.setdefault("gymnasium", sources.installed_releases()["gymnasium"])
    if spec.additional_wrappers or not _is_gymnasiums(spec.id, registration):
        versions["registration"] = sources.digest(str(described))
    return Code(versions, code.modules)


def algorithm_code(algorithm: type, hyperparams: Mapping[str, Any]) -> Code:
    """The code of an algorithm, and of the policy, wrappers, callbacks and other classes that its entry names."""
    named = [load_path(path) for name in IMPORTS for path in import_paths(hyperparams.get(name))]
    contents = Contents()
    contents.describe([algorithm, named, hyperparams, [evaluate(hyperparams.get(name)) for name in EXPRESSIONS]])
    code = contents.code()
    return Code(sources.installed_releases() | code.versions, code.modules)


class Contents:
    """Gathers the modules that some objects come from, and the code of those that a script or a notebook defines.

    A script's file cannot stand for its classes: it also holds the call of `compare`, and more seeds are no new code.
    """

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._definitions: list[str] = []
        self._seen: dict[int, Any] = {}  # Holding the objects keeps their ids from being used again.

    def code(self) -> Code:
        """The versions of all that has been described."""
        versions, modules = sources.trace(self.modules)
        by_package = defaultdict(list)
        for name in sorted(modules):
            by_package[f"source of {name.partition('.')[0]}"].append((name, modules[name]))
        parts: dict[str, Any] = by_package | ({"script": sorted(self._definitions)} if self._definitions else {})
        return Code(versions | {name: sources.digest(str(part)) for name, part in parts.items()}, modules)

    def describe(self, value: Any) -> Any:
        """`value` in terms that are the same in every process, which a pickle's are not."""
        if value is None or isinstance(value, str | int | float | complex | gym.Space):
            return repr(value)
        if isinstance(value, bytes):
            return sources.digest(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(str(self.describe(item)) for item in value)
        if isinstance(value, CodeType):
            return self.describe((value.co_code, value.co_consts, value.co_names, value.co_varnames))
        name = getattr(value if isinstance(value, type | FunctionType) else type(value), "__qualname__", "")
        if id(value) in self._seen:
            return name
        self._seen[id(value)] = value
        if not isinstance(value, type | FunctionType):
            return [name, self.describe(_state(value))]
        if _is_importable(value):
            self.modules |= _modules_behind(value)
        else:
            self._definitions.append(str([name, self.describe(tuple(_definition(value)))]))
        return name


def _is_importable(value: type | FunctionType) -> bool:
    """As pickle decides it. Anything else travels to the trainer whole."""
    found: Any = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def _modules_behind(value: type | FunctionType) -> set[str]:
    """Its own module and its parents', and the libraries that those import whole, such as an env's physics engine."""
    names = {owner.__module__ for owner in (value.__mro__ if isinstance(value, type) else [value])}
    members = [member for name in names if name in sys.modules for member in vars(sys.modules[name]).values()]
    # A package also holds whichever of its own modules happen to be imported, which says nothing about the code.
    own = tuple(f"{name}." for name in names)
    return names | {one.__name__ for one in members if isinstance(one, ModuleType) and not one.__name__.startswith(own)}


def _definition(value: type | FunctionType) -> Iterator[Any]:
    if isinstance(value, type):
        yield value.__bases__
        yield from ((name, member) for name, member in sorted(vars(value).items()) if name not in BOOKKEEPING)
        return
    yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    for instruction in (one for code in _codes(value.__code__) for one in dis.get_instructions(code)):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield value.__globals__.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            yield ModuleType(instruction.argval)  # Only its name is read, and it may not be imported yet.


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _state(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Mapping):
        return tuple(value.items())
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return (value.func,)
    if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # Such as a static or a cached method.
        return (value.__wrapped__,)
    try:
        parts = value.__reduce_ex__(4)
    except Exception:  # Such as an open file.
        return (type(value),)
    parts = (parts,) if isinstance(parts, str) else parts
    return type(value), *(tuple(part) if isinstance(part, Iterator) else part for part in parts[1:])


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
