"""Values as JSON. What JSON has no form for is an object with a ":type:", and arrays are kept beside it."""

import base64
import io
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFreq

from sb3_ac_family.files import known
from sb3_ac_family.files.pickles import Interpreter, Trusting, calls_in
from sb3_ac_family.maths.arrays import PolicyInputs

TYPE, PICKLE = ":type:", ":serialized:"
COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, PolicyInputs)} | {"Situations": PolicyInputs}
"""By their tags in a file. The last is that of format 2."""
MOST_INLINE = 16


class Encoder:
    """`arrays` gathers the arrays that the JSON refers to by position."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def __call__(self, value: Any, key: Any = None) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return list(map(self, value))
        if kind is dict and all(type(name) is str and not name.startswith(":") for name in value):
            return {name: self(item, name) for name, item in value.items()}
        tag, fields = self._tagged(value, kind, key) or (kind.__qualname__, _pickled(value))
        return {TYPE: tag, **fields}

    def _tagged(self, value: Any, kind: Any, key: Any) -> tuple[str, dict[str, Any]] | None:
        if kind is float:
            return "float", {"text": str(value)}
        if kind in COLLECTIONS.values() or kind is TrainFreq:
            return "tuple" if kind is TrainFreq else kind.__name__, {"items": list(map(self, value))}
        if kind in MAPPINGS.values():
            return kind.__name__, {"items": [[self(name), self(item, name)] for name, item in value.items()]}
        if kind is deque:
            return "deque", {"items": list(map(self, value)), "maxlen": value.maxlen}
        if kind in known.SPACE_FIELDS:
            return "space", {
                "name": kind.__name__,
                "fields": self({n: getattr(value, n) for n in known.SPACE_FIELDS[kind]}),
            }
        if isinstance(value, Enum) and kind in known.ENUMS.values():
            return "enum", {"name": kind.__name__, "value": value.value}
        if isinstance(value, Path):
            return "path", {"text": str(value)}
        if isinstance(value, type) and issubclass(value, known.CLASS_BASES.get(key, known.OTHER_CLASS_BASES)):
            return "class", _named(value)
        if known.is_plain_object(kind):
            return "object", {"class": _named(kind), "attributes": self(dict(value.__getstate__() or {}))}
        return self._numbers(value, kind)

    def _numbers(self, value: Any, kind: type) -> tuple[str, dict[str, Any]] | None:
        if kind is bytes:
            return "bytes", {"array": self(np.frombuffer(value, np.uint8))}
        if kind is th.Tensor and value.layout is th.strided:
            tensor = value.detach().cpu()
            array = (tensor.float() if tensor.dtype is th.bfloat16 else tensor).numpy()
            return "tensor", {"array": self(array), "dtype": self(value.dtype)}
        if kind in (th.dtype, th.device):
            return f"torch {kind.__name__}", {"text": str(value).removeprefix("torch.")}
        if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return "generator", {"state": value.bit_generator.state}
        if isinstance(value, np.dtype) and value.kind in "biufc":
            return "dtype", {"text": value.str}
        if kind is np.ndarray and value.dtype == object:  # HER has a dict for each step, and mostly they are empty.
            items = [[place, self(item)] for place, item in enumerate(value.flat) if type(item) is not dict or item]
            return "objects", {"empty": self(np.zeros(value.shape, bool)), "items": items}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcUS":
            tag = "array" if kind is np.ndarray else "scalar"
            if 0 < value.size <= MOST_INLINE and value.dtype.kind in "biuf" and np.isfinite(value).all():
                return tag, {"dtype": value.dtype.str, "numbers": value.tolist()}
            self.arrays.append(np.asarray(value))
            return tag, {"position": len(self.arrays) - 1}
        return None


def _pickled(value: Any) -> dict[str, str]:
    return {PICKLE: base64.b64encode(cloudpickle.dumps(value)).decode()}


def _named(kind: type) -> dict[str, str]:
    """A user's class goes in as code too, for a program that trusts the file and lacks the class."""
    name = {"module": kind.__module__, "name": kind.__qualname__}
    name |= {"token": known.token_of(kind)} if "<locals>" in kind.__qualname__ else {}
    with suppress(Exception):  # Without it, the name still serves a program that has the class.
        return name if known.is_librarys(kind) else name | {"code": _pickled(kind)[PICKLE]}
    return name


class Decoder:
    """The inverse, which also reads the pickled fields of format 1.

    Args:
        array: Gives the array at a position.
        trusted: Whether a pickle that holds code may be run.
        replacements: What to take in place of a class or a pickle, by its name or by the key that it is stored under.
    """

    def __init__(self, array: Callable[[int], np.ndarray], trusted: bool, replacements: Mapping[str, Any]) -> None:
        self._array, self._trusted, self._replacements = array, trusted, replacements

    def __call__(self, node: Any, key: Any = None) -> Any:
        if isinstance(node, list):
            return list(map(self, node))
        if not isinstance(node, dict):
            return node
        if (PICKLE in node or node.get(TYPE) == "class") and key in self._replacements:
            return self._replacements[key]
        if PICKLE in node:
            return self.unpickle(base64.b64decode(node[PICKLE]), key)
        if TYPE not in node:
            return {name: self(item, name) for name, item in node.items()}
        if (tag := node[TYPE]) in COLLECTIONS:
            return COLLECTIONS[tag](self(node["items"]))
        if tag in MAPPINGS:
            return MAPPINGS[tag]([(name := self(pair[0]), self(pair[1], name)) for pair in node["items"]])
        match tag:
            case "float":
                return float(node["text"])
            case "deque":
                return deque(self(node["items"]), node["maxlen"])
            case "space":
                return known.build_space(node["name"], self(node["fields"]))
            case "enum":
                return known.ENUMS[node["name"]](node["value"])
            case "path":
                return Path(node["text"])
            case "class":
                return self._class(node, known.CLASS_BASES.get(key, known.OTHER_CLASS_BASES))
            case "object":
                return known.build_object(self._class(node["class"], known.OBJECT_BASES), self(node["attributes"]))
        return self._numbers(tag, node)

    def _numbers(self, tag: str, node: dict[str, Any]) -> Any:
        match tag:
            case "array" | "scalar":
                is_inline = "numbers" in node
                array = (
                    np.array(node["numbers"], known.number_type(node["dtype"]))
                    if is_inline
                    else self._array(node["position"])
                )
                return array if tag == "array" else array[()]
            case "bytes":
                return self(node["array"]).tobytes()
            case "tensor":
                return th.from_numpy(self(node["array"])).to(self(node["dtype"]))
            case "torch dtype" if isinstance(vars(th).get(node["text"]), th.dtype):
                return vars(th)[node["text"]]
            case "torch device":
                return th.device(node["text"])
            case "dtype":
                return known.number_type(node["text"])
            case "generator":
                generator = np.random.Generator(np.random.PCG64(0))
                generator.bit_generator.state = node["state"]
                return generator
            case "objects":
                empty = self(node["empty"])
                objects = np.fromiter(({} for _ in empty.flat), object)
                for place, item in node["items"]:
                    objects[place] = self(item)
                return objects.reshape(empty.shape)
        raise ValueError(f"{tag!r} is no kind of value")

    def _class(self, node: dict[str, str], bases: known.Bases) -> type:
        if (short := node["name"].rpartition(".")[2]) in self._replacements:
            return self._replacements[short]
        has_code = self._trusted and "code" in node
        try:
            if not (has_code and "token" in node):  # A function may make another class each time that it is called.
                return known.find_class(node["module"], node["name"], bases, node.get("token"))
        except known.NeedsTrust:
            if not has_code:
                raise
        return self.unpickle(base64.b64decode(node["code"]), None)

    def unpickle(self, data: bytes, key: Any) -> Any:
        if not self._trusted:
            return Interpreter(self._replacements)(calls_in(data), key)
        if self._replacements:  # Only the interpreter applies them.
            with suppress(known.NeedsTrust):
                return Interpreter(self._replacements)(calls_in(data), key)
        return Trusting(io.BytesIO(data)).load()
