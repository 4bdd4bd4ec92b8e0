"""What callbacks see."""

from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

Deferred = dict[str, Callable[[], Any]]


class Locals(dict):
    """A callback's `locals`. The names in `on_demand` are computed whenever they are read.

    As in SB3, they are there once a step has been taken. Those in `deferred` are computed at their first reading.
    """

    on_demand: Deferred
    deferred: Deferred = {}  # noqa: RUF012 (replaced, never edited)

    def _offered(self) -> Deferred:
        return self.on_demand | self.deferred if super().__contains__("n_steps") else {}

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.deferred[name]()) if name in self.deferred else self._offered()[name]()

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._offered()

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*super().__iter__(), *self.deferred]))

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in (*self, *self._offered())}


def show(callback: BaseCallback, values: dict[str, Any], deferred: Deferred) -> None:
    """Update the callback's locals. What is `deferred` costs only a callback that reads it."""
    seen = callback.locals
    if isinstance(seen, Locals):
        seen.deferred = deferred
        for name in deferred:
            seen.pop(name, None)
    else:
        values = values | {name: compute() for name, compute in deferred.items()}
    callback.update_locals(values)


def is_real(callback: BaseCallback) -> bool:
    """False for the one that SB3 makes when the user gives none."""
    return not (type(callback) is ConvertCallback and callback.callback is None)
