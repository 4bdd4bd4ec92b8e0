"""Replacing methods of one env, in such a way that its copies and pickles show no trace of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class StandIn:
    """Takes the place of `method`, and gives it to `function` as the first argument."""

    function: Any
    method: Any
    was_own: bool
    """Whether the method was an attribute of the env itself, and not of its class."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.method, *args, **kwargs)

    @property
    def __func__(self) -> Any:
        """So that a batched simulator still counts as bare, and is stepped directly."""
        return self.method.__func__


def stand_in(env: Any, **functions: Callable) -> None:
    """Put each function in the place of the method of its name, unless something stands in for that already."""
    # `copy` and `pickle` ask the object itself for its state, and not its class.
    for name, function in (functions | {"__getstate__": _plain_state}).items():
        if not isinstance(vars(env).get(name), StandIn):
            vars(env)[name] = StandIn(function, getattr(env, name), name in vars(env))


def stand_down(env: Any, *names: str) -> None:
    for name in names:
        if isinstance(found := vars(env).get(name), StandIn):
            del vars(env)[name]
            if found.was_own:
                vars(env)[name] = found.method


def without_stand_ins(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.method if isinstance(value, StandIn) else value
        for name, value in attributes.items()
        if not isinstance(value, StandIn) or value.was_own
    }


def _plain_state(get_state: Callable[[], Any]) -> Any:
    return without_stand_ins(state) if isinstance(state := get_state(), dict) else state
