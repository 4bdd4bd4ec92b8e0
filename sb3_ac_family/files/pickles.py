"""Reading a pickle without running it.

Every name in it becomes a placeholder that only notes its arguments. The calls of a short list of known
classes are then turned into values. Any other raises `NeedsTrust`.
"""

import io
import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch as th

from sb3_ac_family.files import known
from sb3_ac_family.files.schedules import TabulatedSchedule

STORAGES = {
    "Float": "f4",
    "Double": "f8",
    "Half": "f2",
    "Long": "i8",
    "Int": "i4",
    "Short": "i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}


class Call:
    """A call that the pickle asked for. Each name gets a subclass."""

    name: tuple[str, str]

    def __new__(cls, *arguments: Any) -> "Call":
        call = super().__new__(cls)
        vars(call).update(arguments=arguments, state=None, items=[])
        return call

    def __call__(self, *arguments: Any) -> "Call":
        return type(self)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        vars(self)["state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.append((key, value))

    def append(self, item: Any) -> None:
        vars(self)["items"].append(item)


class CallRecorder(pickle.Unpickler):
    has_code = False

    def find_class(self, module: str, name: str) -> type:
        self.has_code |= module.startswith("cloudpickle")
        return type("Call", (Call,), {"name": (module, name)})

    def persistent_load(self, reference: Any) -> Any:
        return tuple(reference)


class Trusting(pickle.Unpickler):
    """Python's own reading, which finds this package's classes where they have moved."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(known.present_name(module), name)


def calls_in(data: bytes) -> Any:
    # This checks each stated length, and Python's reader would make room for any position in the memo.
    for operation, argument, _ in pickletools.genops(data):
        if (operation.name.endswith("PUT") and int(argument or 0) > len(data)) or operation.name.startswith("EXT"):
            raise ValueError("it is no pickle that Python writes")
    reader = CallRecorder(io.BytesIO(data))
    try:
        return reader.load()
    except pickle.UnpicklingError:
        if reader.has_code:  # A class that the pickle builds cannot be replaced by a placeholder.
            raise known.NeedsTrust("an object whose class is code") from None
        raise


class Interpreter:
    """Turns calls into values.

    Args:
        replacements: What to take in place of a class, by its name or by the key that it is stored under.
        storage: The bytes of a tensor's storage, by key, in a file of `torch.save`.
    """

    def __init__(self, replacements: Mapping[str, Any], storage: Callable[[str], bytes] | None = None) -> None:
        self._replacements, self._storage, self._done = replacements, storage, {}  # type: ignore[var-annotated]

    def __call__(self, node: Any, key: Any = None) -> Any:
        if isinstance(node, type):
            return self._class(node.name, key)  # type: ignore[attr-defined]
        if not isinstance(node, Call | dict | list | tuple | set | frozenset):
            return node
        if id(node) not in self._done:
            self._done[id(node)] = (node, self._value(node, key))
        return self._done[id(node)][1]

    def _class(self, name: tuple[str, str], key: Any) -> Any:
        for wanted in (key, name[1]):
            if wanted in self._replacements:
                return self._replacements[wanted]
        if name[0] == "torch" and isinstance(dtype := vars(th).get(name[1]), th.dtype):
            return dtype
        return known.find_class(*name, known.CLASS_BASES.get(key, known.OTHER_CLASS_BASES))

    def _value(self, node: Any, key: Any) -> Any:
        if isinstance(node, dict):
            return {self(name): self(value, name) for name, value in node.items()}
        if not isinstance(node, Call):
            return type(node)(map(self, node))
        (module, name), (arguments, state, items) = type(node).name, vars(node).values()
        library = module.partition(".")[0]
        if library == "cloudpickle" and key in self._replacements:
            return self._replacements[key]
        if library == "numpy":
            return self._of_numpy(name, arguments, state)
        if library == "gymnasium" and name in known.SPACES:
            fields = known.SPACE_FIELDS[known.SPACES[name]]
            return known.build_space(name, {field: self(state[field]) for field in fields})
        if library == "stable_baselines3" and name in known.ENUMS:
            return known.ENUMS[name](self(arguments[0]))
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict(self(dict(items)))
            case "collections", "deque":
                return deque(map(self, items), *self(arguments[1:]))
            case "_codecs", "encode":
                return str(arguments[0]).encode("latin-1")
            case "__builtin__", "bytes" if not arguments:
                return b""
            case "torch", "device":
                return th.device("cpu")
            case "torch._utils", "_rebuild_tensor_v2" if self._storage:
                (_, kind, stored, *_), offset, shape, strides = arguments[:4]
                numbers = np.frombuffer(self._storage(stored), STORAGES[kind.name[1].removesuffix("Storage")])
                if math.prod(shape) > len(numbers):
                    raise ValueError("a tensor is larger than its storage")
                return th.from_numpy(numbers.copy()).as_strided(shape, strides, offset)
            case "stable_baselines3.common.type_aliases", "TrainFreq":
                return self(arguments)
            case "rl_zoo3.utils", "SimpleLinearSchedule":
                return TabulatedSchedule([0, 1], [0, state["initial_value"]])
        if library == "cloudpickle" or arguments or not isinstance(state, dict):
            raise known.NeedsTrust(
                "a function or a class as code" if library == "cloudpickle" else f"a {module}.{name}"
            )
        if library in ("torch", "sb3_ac_family") and "_modules" in state:
            raise known.NeedsTrust(f"an instance of {name}")
        return known.build_object(known.find_class(module, name, known.OBJECT_BASES), self(state))

    def _of_numpy(self, name: str, arguments: tuple, state: Any) -> Any:
        match name:
            case "dtype":
                return known.number_type(state[1].replace("|", "=") + arguments[0])
            case "scalar":
                return np.frombuffer(self(arguments[1]), self._dtype(arguments[0]))[0]
            case "_frombuffer":
                data, dtype, shape, order = arguments[:4]
                numbers = np.frombuffer(data, self._dtype(dtype)).copy()
                return (
                    numbers.reshape(shape).transpose(arguments[4])
                    if order == "K"
                    else numbers.reshape(shape, order=order)
                )
            case "_reconstruct" if isinstance(state[4], list):
                return np.fromiter(map(self, state[4]), object).reshape(state[1])
            case "_reconstruct":
                _, shape, dtype, is_fortran, data = state
                return (
                    np.frombuffer(self(data), self._dtype(dtype))
                    .reshape(shape, order="F" if is_fortran else "C")
                    .copy()
                )
        raise known.NeedsTrust(f"a numpy {name}")

    def _dtype(self, node: Any) -> np.dtype:
        return known.number_type(self(node).str)


def torch_calls(archive: zipfile.ZipFile) -> tuple[Any, Callable[[str], bytes]]:
    """What `torch.save` wrote, as calls, and the bytes of its tensors by key."""
    folder = archive.namelist()[0].partition("/")[0]
    return calls_in(archive.read(f"{folder}/data.pkl")), lambda key: archive.read(f"{folder}/data/{key}")
