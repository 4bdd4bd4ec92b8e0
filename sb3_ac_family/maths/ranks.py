"""Statistics over the rows of all the processes of a run, which `torch.distributed` calls ranks.

They count all ranks inside `pooling(True)`, where every rank must make the same calls in the same order. Anywhere
else they are those of this process's rows.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from threading import Thread
from typing import Any

import torch as th
import torch.distributed as dist

from sb3_ac_family.maths import arrays
from sb3_ac_family.maths.arrays import Array, concatenate, leaves, like, on_device, on_host

CAUSE = "sb3_ac_family/cause"
"""The key in the ranks' store under which one says why it has failed."""
STORE_SECONDS = 5
_counts: ContextVar[bool | None] = ContextVar("counts", default=None)
"""Whether this rank's rows count, or None if it is not pooling."""


class RankError(RuntimeError):
    """Another rank has failed, or cannot be reached."""


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def pooling(is_on: bool, counts: bool = True) -> Iterator[None]:
    """A rank whose rows do not count goes through an update only to get its results."""
    token = _counts.set(counts if is_on else None)
    try:
        yield
    finally:
        _counts.reset(token)


def size() -> int:
    return 1 if _counts.get() is None else dist.get_world_size()


def share(count: int) -> int:
    """This rank's part of so many rows."""
    return -(-count // size())


def average(value: Any, n_rows: int) -> Any:
    """The mean over all rows, from a number or a vector that is the mean over this rank's."""
    if (counts := _counts.get()) is None:
        return value
    vector = th.tensor([value], dtype=th.float64) if isinstance(value, float) else th.as_tensor(value)
    sums = th.cat([vector, vector.new_ones(1)]) * (n_rows * counts)
    with _explained():
        dist.all_reduce(sums)
    return float(sums[0] / sums[1]) if isinstance(value, float) else like(sums[:-1] / sums[-1], value)


def mean(array: Array) -> float:
    return average(float(array.mean()), len(array))


def root_mean_square(array: Array) -> float:
    own = arrays.root_mean_square(array)
    return own if _counts.get() is None else math.sqrt(average(own**2, len(array)))


def each(number: int) -> list[int]:
    """Every rank's number."""
    if _counts.get() is None:
        return [number]
    (numbers := th.zeros(size(), dtype=th.int64))[dist.get_rank()] = number
    with _explained():
        dist.all_reduce(numbers)
    return numbers.tolist()


def total(number: int) -> int:
    return sum(each(0 if _counts.get() is False else number))


def joined(batch: Any) -> Any:
    """The rows of all ranks, in their order."""
    if (counts := _counts.get()) is None:
        return batch
    parts = gathered(on_host(batch) if counts else None)
    rows, own = concatenate(part for part in parts if part is not None), leaves(batch)[0]
    return on_device(rows, own.device) if isinstance(own, th.Tensor) else rows


def gathered(message: Any) -> list[Any]:
    messages = [None] * dist.get_world_size()
    with _explained():
        dist.all_gather_object(messages, message)
    return messages


def from_first(message: Any) -> Any:
    """Rank 0's message."""
    with _explained():
        dist.broadcast_object_list(messages := [message])
    return messages[0]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        causes = ["A rank has ended or cannot be reached. The last checkpoint is whole."]
        (asking := Thread(target=_read_cause, args=(_store(), causes), daemon=True)).start()
        asking.join(STORE_SECONDS)  # Over a link that has dropped, the store never answers.
        raise RankError(causes[-1]) from error


def _read_cause(store: dist.Store, causes: list[str]) -> None:
    with suppress(RuntimeError):  # The store may have ended with the rank.
        if store.check([CAUSE]):
            causes.append(store.get(CAUSE).decode())


def _store() -> dist.Store:
    return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]


def fail(error: BaseException) -> None:
    """End the others' waiting, and leave them the cause."""
    with suppress(RuntimeError):
        if not isinstance(error, RankError):
            cause = f"Rank {dist.get_rank()} raised {type(error).__name__}: {error}"
            _store().set(CAUSE, cause)
    dist.destroy_process_group()
