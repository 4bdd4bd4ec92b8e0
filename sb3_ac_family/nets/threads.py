"""The kernels' threads. They share out whole chunks, so no sum depends on how many of them there are."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch as th
from threadpoolctl import ThreadpoolController


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`function` of each item, in order, by as many threads as torch is set to."""
    n_threads = th.get_num_threads()
    first, *others = np.array_split(np.arange(len(items)), min(n_threads, len(items)))
    errors = np.geterr()

    def work(indices: np.ndarray) -> list[Any]:
        with np.errstate(**errors):  # Each thread has its own.
            return [function(items[index]) for index in indices]

    futures = [_executor(os.getpid(), n_threads - 1).submit(work, indices) for indices in others]
    return work(first) + [result for future in futures for result in future.result()]


@cache
def _executor(process: int, n_threads: int) -> ThreadPoolExecutor:
    """One for each process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(n_threads, "sb3-ac-family")


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """For drawing orthogonal weights, whose rounding depends on the number of threads."""
    n_threads = th.get_num_threads()
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(n_threads)


def one_blas_thread(is_wanted: bool = True) -> AbstractContextManager:
    """BLAS's own threads cost more than they gain on a chunk, and split some sums by their number."""
    if is_wanted and any(library.num_threads > 1 for library in _blas().lib_controllers):
        return _blas().limit(limits=1)
    return nullcontext()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
