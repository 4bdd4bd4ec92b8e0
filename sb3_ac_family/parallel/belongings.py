"""Bringing an env's state home from the forked process that stepped it.

An object keeps its id across a fork. So the worker can name each list, dict and array that the env had before, and
the parent writes the new contents into those very objects. Every reference to them, also from outside, stays true.
"""

import functools
import io
import logging
import pickle
import random
import re
import types
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import ResultsWriter

VALUES = (
    type(None),
    type(...),
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    np.generic,
    np.dtype,
    PurePath,
    re.Pattern,
)
CONSTANTS = (type, types.ModuleType, types.BuiltinFunctionType, np.ufunc, Enum, logging.Logger, ResultsWriter)
"""These need no copy. A `ResultsWriter` flushes each line to a file that the processes share."""
SHARED_MEMORY = ("ctypes", "multiprocessing.sharedctypes", "multiprocessing.synchronize")
GENERATORS = (np.random.BitGenerator, np.random.RandomState, random.Random)
CONTAINERS = (dict, list, deque, set, np.ndarray, types.CellType, *GENERATORS)
KEEP = ...
"""In place of a value that cannot be sent."""


class Belongings:
    """Everything that can be reached from `root`, without passing through `apart`."""

    def __init__(self, root: Any, apart: Iterable[Any] = ()) -> None:
        self.objects: dict[int, Any] = {}
        self.opaque: list[str] = []
        """Names the objects whose state Python cannot see, such as locks, files and sockets, with their holders."""
        self.is_whole = True
        """False once something is known that cannot come home."""
        self._rebuilt: dict[int, Any] = {}
        """By the id of their attributes, the envs that declare that a reset rebuilds their engine, as MuJoCo's do."""
        self._apart = list(apart)
        stack, skipped = [(root, root)], set(map(id, self._apart))
        while stack:
            item, holder = stack.pop()
            if not (isinstance(item, VALUES) or id(item) in self.objects or id(item) in skipped):
                self.objects[id(item)] = item
                if (members := self._members(item)) is None:
                    self.opaque.append(f"{type(holder).__name__} holds a {type(item).__name__}")
                else:
                    holder = item if hasattr(item, "__dict__") and not isinstance(item, dict) else holder
                    stack += ((member, holder) for member in members)
        self.containers = {key: item for key, item in self.objects.items() if _can_change(item)}

    def _members(self, item: Any) -> Iterable[Any] | None:
        """None if the item is opaque."""
        modules = (str(getattr(kind, "__module__", "")) for kind in type(item).__mro__)  # SWIG's types have none.
        if isinstance(item, CONSTANTS) or any(module.endswith(SHARED_MEMORY) for module in modules):
            return ()
        if isinstance(item, dict):
            return self._without_engine(id(item), item).values()
        if isinstance(item, list | tuple | deque | set | frozenset):
            return item
        if isinstance(item, np.random.Generator):
            return [item.bit_generator]
        if isinstance(item, types.FunctionType):
            return item.__closure__ or ()
        if isinstance(item, types.MethodType):
            return [item.__self__]
        if isinstance(item, types.CellType):
            with suppress(ValueError):
                return [item.cell_contents]
            return ()
        if isinstance(item, CONTAINERS):
            return item.ravel().tolist() if isinstance(item, np.ndarray) and item.dtype.kind == "O" else ()
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        slots = any(vars(kind).get("__slots__") for kind in type(item).__mro__)
        is_plain = type(item).__new__ is object.__new__ or isinstance(item, types.SimpleNamespace)
        if slots or not (is_plain and hasattr(item, "__dict__")):
            return None
        if isinstance(item, EzPickle):
            self._rebuilt[id(vars(item))] = item
        return [type(item), vars(item)]

    def _without_engine(self, key: int, table: dict) -> dict:
        """An env that rebuilds its engine leaves it behind, with the constructor's arguments, which envs may share."""
        if key not in self._rebuilt:
            return table
        apart = [*self._apart, self._rebuilt[key]]
        own = {name: value for name, value in table.items() if not name.startswith("_ezpickle")}
        kept = {name: value for name, value in own.items() if not Belongings(value, apart).opaque}
        self.is_whole &= len(kept) == len(own)
        return dict.fromkeys(table, KEEP) | kept

    def pack(self) -> bytes:
        """In the worker: the present contents of the containers."""
        contents = {key: self._without_engine(key, _read(item)) for key, item in self.containers.items()}
        try:
            return self._dumps(contents)
        except Exception:  # The env has made something that cannot be pickled, such as a pool of threads.
            self.is_whole = False
            return self._dumps({key: self._sendable(content) for key, content in contents.items()})

    def unpack(self, packed: bytes) -> None:
        """In the parent: write those contents into the containers."""
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(self.objects.__getitem__)})
        for key, content in unpickler(io.BytesIO(packed)).load().items():
            if content is not KEEP:
                _write(self.containers[key], content)

    def _dumps(self, value: Any) -> bytes:
        def name(item: Any) -> int | None:
            return id(item) if id(item) in self.objects else None

        file = io.BytesIO()
        type("Pickler", (cloudpickle.Pickler,), {"persistent_id": staticmethod(name)})(file).dump(value)
        return file.getvalue()

    def _sendable(self, value: Any, look_inside: bool = True) -> Any:
        with suppress(Exception):
            self._dumps(value)
            return value
        return (
            {key: self._sendable(part, False) for key, part in value.items()}
            if look_inside and type(value) is dict
            else KEEP
        )


def _can_change(item: Any) -> bool:
    return item.flags.writeable if isinstance(item, np.ndarray) else isinstance(item, CONTAINERS)


def _read(item: Any) -> Any:
    if isinstance(item, types.CellType):
        with suppress(ValueError):
            return [item.cell_contents]
        return KEEP
    if isinstance(item, random.Random):
        return item.getstate()
    if isinstance(item, np.random.BitGenerator | np.random.RandomState):
        return item.state if isinstance(item, np.random.BitGenerator) else item.get_state()
    return dict(item) if isinstance(item, dict) else np.array(item) if isinstance(item, np.ndarray) else list(item)


def _write(item: Any, content: Any) -> None:
    if isinstance(item, types.CellType):
        (item.cell_contents,) = content
    elif isinstance(item, np.random.BitGenerator):
        item.state = content
    elif isinstance(item, np.random.RandomState):
        item.set_state(content)
    elif isinstance(item, random.Random):
        item.setstate(content)
    elif isinstance(item, np.ndarray):
        item[...] = content
    elif isinstance(item, dict):
        kept = {key: item.get(key, KEEP) if value is KEEP else value for key, value in content.items()}
        item.clear()  # The order of the keys is state too.
        for key, value in kept.items():
            if value is not KEEP:
                item[key] = value
    else:
        item.clear()
        item.update(content) if isinstance(item, set) else item.extend(content)
