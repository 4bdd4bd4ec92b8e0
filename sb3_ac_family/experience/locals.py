"""What callbacks see."""

from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

Lazy = dict[str, Callable[[], Any]]


class Locals(dict):
    """A callback's `locals`. What SB3 computes at every step is computed here only when a callback first reads it."""

    def __init__(self, /, **values: Any) -> None:
        super().__init__(values)
        self._lazy: Lazy = {}

    def offer(self, values: dict[str, Any], lazy: Lazy) -> None:
        """Take in a step's values. A name in both is lazy."""
        self.expire()
        super().update(values)
        self._lazy = lazy
        self.expire()

    def expire(self) -> None:
        """Forget what has been computed."""
        for name in self._lazy:
            self.pop(name, None)

    def update(self, other: Any = (), **values: Any) -> None:  # type: ignore[override]
        """SB3's `update_locals` updates each callback's locals, and most callbacks hold this very dict."""
        if other is not self:
            super().update(other, **values)

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._lazy[name]())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._lazy

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def keys(self) -> Any:
        return (dict.fromkeys(super().keys()) | self._lazy).keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()


def is_given(callback: BaseCallback) -> bool:
    """False for the callback that SB3 makes when the user gives none."""
    return not (type(callback) is ConvertCallback and callback.callback is None)
