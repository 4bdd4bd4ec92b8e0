"""How the kernels are declared, compiled and cached, and how they reach torch's weights."""

import hashlib
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable
from platformdirs import user_cache_path

Vector, Matrix = types.float32[::1], types.float32[:, ::1]
Given = Matrix.copy(readonly=True)
"""A matrix that a kernel only reads."""
ZERO, HALF, ONE, TWO = np.array([0, 0.5, 1, 2], np.float32)
"""Python's own numbers would turn the arithmetic into float64."""
NOTICE = "sb3-ac-family is compiling its kernels. That takes about ten seconds, once after each install."

# No flag here lets the compiler assume that numbers are finite, so a NaN always reaches the checks.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}
_LOADING = threading.Lock()
_KERNELS: list[tuple[Any, tuple]] = []

helper = register_jitable(**_OPTIONS)
"""Declares a function that only kernels call."""
summing_helper = register_jitable(**_OPTIONS | {"fastmath": {"contract", "reassoc"}})
"""The same, with leave to reorder sums so that they are vectorised."""


def kernel(*argument_types: Any) -> Callable[[Callable], Any]:
    """Declare a function that Python calls, with just these types. It can be called once `load_kernels` has been."""

    def declare(function: Callable) -> Any:
        _KERNELS.append((compiled := numba.njit(nogil=True, **_OPTIONS)(function), argument_types))
        return compiled

    return declare


@cache
def load_kernels() -> None:
    """Read the kernels from the cache, or else compile them."""
    with _LOADING:
        _enable_caching()
        for index, (compiled, argument_types) in enumerate(_KERNELS):
            if not compiled.signatures:  # Ctrl-C may have stopped an earlier call halfway.
                compiled.compile(argument_types)
                compiled.disable_compile()
                if index == 0 and compiled.stats.cache_misses:
                    print(NOTICE, file=sys.stderr)


def sources_digest(folder: Path) -> str:
    """Numba does not notice an edit to a helper in another file, so the cache's folder is named for all the files."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()[:16]


def _enable_caching() -> None:
    config: Any = numba.config
    chosen = config.CACHE_DIR
    config.CACHE_DIR = str(Path(chosen or user_cache_path("sb3-ac-family"), sources_digest(Path(__file__).parent)))
    try:
        for compiled, _ in _KERNELS:
            with suppress(RuntimeError):  # With nowhere to write, they are compiled at each start.
                compiled.enable_caching()
    finally:
        config.CACHE_DIR = chosen


def _as_pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.int64), generate


_pointer: Any = intrinsic(_as_pointer)


@helper
def vector_at(address: int, size: int) -> np.ndarray:
    """The float32 numbers at an address. Whoever gave that must keep them alive."""
    return numba.carray(_pointer(address), size)


@helper
def matrix_at(address: int, rows: int, columns: int) -> np.ndarray:
    return numba.carray(_pointer(address), (rows, columns))


@helper
def address_of(array: np.ndarray, position: int) -> int:
    return np.int64(array.ctypes.data) + 4 * position  # type: ignore[return-value]
