"""Refusing what would not fit in memory, before it is allocated."""

from contextlib import suppress
from pathlib import Path

import psutil

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_left() -> int:
    """The bytes that this process may still take, by the machine's size, a container's limit and `ulimit -v`."""
    process = psutil.Process()
    used = process.memory_info()
    left = psutil.virtual_memory().total - used.rss
    with suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
        left = min(left, int(CONTAINER_LIMIT.read_text()) - used.rss)
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        left = min(left, cap - used.vms)
    return left


def require_memory(n_bytes: int, what: str, remedy: str) -> None:
    if n_bytes > 2**26 and n_bytes > (left := memory_left()):
        raise ValueError(
            f"{what} would need about {n_bytes / 1e9:,.1f} GB of memory, and this process has {left / 1e9:,.1f} GB "
            f"left. {remedy}"
        )
