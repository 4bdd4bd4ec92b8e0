"""The classes that a file may name. Finding one imports nothing, and building one runs no code but a space's."""

import inspect
import sys
import uuid
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import utils
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.sb2_compat import rmsprop_tf_like  # noqa: F401 (so that its optimiser is found)
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.her import GoalSelectionStrategy

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.spaces.flat import FlatDict

Bases = tuple[type, ...]
CLASS_BASES: dict[Any, Bases] = {
    "policy_class": (BasePolicy,),
    "features_extractor_class": (BaseFeaturesExtractor,),
    "optimizer_class": (th.optim.Optimizer,),
    "replay_buffer_class": (BaseBuffer,),
    "rollout_buffer_class": (BaseBuffer,),
}
"""What a class must derive from, by the name under which it is stored."""
OTHER_CLASS_BASES: Bases = (th.nn.Module, np.number)
OBJECT_BASES: Bases = (
    PlainData,
    ActionNoise,
    ReplayBuffer,
    utils.FloatSchedule,
    utils.LinearSchedule,
    utils.ConstantSchedule,
)
"""Instances of these are stored as their attributes."""
ENUMS = {kind.__name__: kind for kind in (TrainFrequencyUnit, GoalSelectionStrategy)}
SPACE_FIELDS = {
    spaces.Box: ("low", "high"), spaces.Discrete: ("n", "start", "dtype"), spaces.MultiBinary: ("n",),
    spaces.MultiDiscrete: ("nvec", "start", "dtype"), spaces.Tuple: ("spaces",), spaces.Dict: ("spaces",),
    spaces.Sequence: ("feature_space", "stack"), FlatDict: ("spaces", "original", "max_entities"),
}  # fmt: skip
SPACES = {kind.__name__: kind for kind in SPACE_FIELDS}
MOVED = {
    "core.features": "nets.features",
    "core.policies": "policies.actor_critic",
    "export.inputs": "inputs.wrappers",
    "pathwise.policies": "policies.pathwise",
    "pathwise.scaling": "nets.units",
    "policy_gradient.q_policy": "policies.action_values",
    "tabular.policy": "policies.tabular",
}
"""The modules of this package that earlier files name, and where their classes are now."""
RENAMED = {
    ("sb3_ac_family.experience.backlog", "Backlog"): ("sb3_ac_family.experience.transition_queues", "TransitionQueues"),
    ("sb3_ac_family.experience.steps", "Step"): ("sb3_ac_family.core.migrations", "Format2Step"),
}
"""The classes that format 2 files name, and what they are called now."""
_TOKENS: WeakKeyDictionary[type, str] = WeakKeyDictionary()


class NeedsTrust(Exception):
    """Reading a value would run code from the file."""


def present_name(module: str) -> str:
    package, _, rest = module.partition(".")
    return f"{package}.{MOVED[rest]}" if package == "sb3_ac_family" and rest in MOVED else module


def token_of(kind: type) -> str:
    """Tells apart the classes that one function has made, while this program runs."""
    return _TOKENS.setdefault(kind, uuid.uuid4().hex)


def find_class(module: str, name: str, bases: Bases, token: str | None = None) -> type:
    """Among the classes that this program already has. A script is `__main__` only while it is the one that runs."""
    module, name = RENAMED.get((module, name), (module, name))
    module, namesakes = present_name(module), [kind for kind in _family(bases) if kind.__qualname__ == name]
    found = [kind for kind in namesakes if kind.__module__ == module]
    found = found or [kind for kind in namesakes if "__main__" in (module, kind.__module__) and not is_librarys(kind)]
    if same := [kind for kind in found if token and _TOKENS.get(kind) == token]:
        return same[0]
    if len(found) > 1 and "<locals>" in name:
        raise NeedsTrust(f"the class {module}.{name}, of which this program has made several")
    if len({kind.__module__ for kind in found}) != 1:
        wanted = " or ".join(base.__name__ for base in bases)
        raise NeedsTrust(f"the class {module}.{name}, which this program has not defined or imported as a {wanted}")
    # A notebook may have defined it several times.
    current = [kind for kind in found if getattr(sys.modules.get(kind.__module__), "__dict__", {}).get(name) is kind]
    return (current or found)[-1]


def _family(bases: Bases) -> Iterator[type]:
    for base in bases:
        if "_joins" not in vars(base):  # Such a policy class was made around a user's, and has taken its name.
            yield base
        yield from _family(tuple(type.__subclasses__(base)))


def is_librarys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("sb3_ac_family", "stable_baselines3", "sb3_contrib", "torch", "numpy")


def is_plain_object(kind: type) -> bool:
    """Whether an instance is no more than its attributes."""
    restores = getattr(kind, "__setstate__", None) in (None, HerReplayBuffer.__setstate__)
    return issubclass(kind, OBJECT_BASES) and restores and kind.__reduce__ is object.__reduce__


def require_data(kind: type, names: Iterable[str]) -> None:
    """An attribute with a method's name would choose what gets called."""
    for name in names:
        if inspect.isroutine(getattr(kind, name, None)):
            raise NeedsTrust(f"a replacement for the method {name}")


def build_object(kind: type, attributes: dict[str, Any]) -> Any:
    if not is_plain_object(kind):
        raise NeedsTrust(f"an instance of {kind.__qualname__}")
    require_data(kind, attributes)
    instance: Any = object.__new__(kind)
    vars(instance).update(attributes, **({"env": None} if issubclass(kind, HerReplayBuffer) else {}))
    return instance


def build_space(name: str, fields: dict[str, Any]) -> spaces.Space:
    kind = SPACES[name]
    if kind is spaces.Box:
        return spaces.Box(fields["low"], fields["high"], dtype=fields["low"].dtype)
    if kind is spaces.Dict:
        return spaces.Dict(list(fields["spaces"].items()))
    if kind is FlatDict:
        return FlatDict(fields["spaces"].items(), fields["original"], fields["max_entities"])
    if kind is spaces.Sequence:
        return spaces.Sequence(fields["feature_space"], stack=fields["stack"])
    return kind(**{key: fields[key] for key in SPACE_FIELDS[kind]})


def number_type(name: str) -> np.dtype:
    """The type of an array whose bytes can be taken from a file. Those of an array of objects would be addresses."""
    dtype = np.dtype(str(name))
    if dtype.kind not in "biufcUS":
        raise NeedsTrust(f"an array of type {dtype}")
    return dtype
