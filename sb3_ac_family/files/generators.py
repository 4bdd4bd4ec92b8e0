"""The state of Python's, NumPy's and torch's global generators, as plain data."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th

CPU = th.device("cpu")


def global_draws(device: th.device = CPU) -> tuple:
    version, numbers, gauss = random.getstate()
    on_gpu = th.cuda.get_rng_state(device).numpy() if device.type == "cuda" else None
    return np.random.get_state(), (version, np.array(numbers, np.uint32), gauss), th.get_rng_state().numpy(), on_gpu  # noqa: NPY002


def set_global_draws(draws: tuple, device: th.device = CPU) -> None:
    of_numpy, (version, numbers, gauss), of_torch, on_gpu = draws
    np.random.set_state(of_numpy)  # noqa: NPY002
    random.setstate((version, tuple(numbers.tolist()), gauss))
    th.set_rng_state(th.from_numpy(of_torch))
    if on_gpu is not None and device.type == "cuda":
        th.cuda.set_rng_state(th.from_numpy(on_gpu), device)


@contextmanager
def global_draws_kept() -> Iterator[None]:
    """Whatever the block draws or seeds, the generators are afterwards as they were."""
    before, gpus = global_draws(), range(th.cuda.device_count()) if th.cuda.is_initialized() else ()
    with th.random.fork_rng(gpus):
        try:
            yield
        finally:
            set_global_draws(before)
