"""Training runs on this machine, and taking back each outcome as it comes."""

import math
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import cloudpickle
import psutil

from sb3_ac_family.compare.experiments import Outcome, Run
from sb3_ac_family.compare.running.process import Trainer, describe_error, failure


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, and no more than its container's quota allows."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # Versions 2 and 1 of cgroups.
        with suppress(OSError, ValueError):  # Without a limit, the quota is "max" or -1.
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def execute(
    runs: Sequence[Run], jobs: int | None, on_progress: Callable[[int, float], None]
) -> Generator[tuple[int, Outcome], None, None]:
    """Train `runs` in order, `jobs` at a time, and yield the index and the outcome of each as it ends.

    A thread only waits for its trainer. A pool of processes would lose every run when one crashes.
    """
    idle: queue.SimpleQueue[Trainer] = queue.SimpleQueue()  # Kept between runs, since starting one takes seconds.
    stopping = threading.Event()

    def train(index: int, pickled_run: bytes) -> Outcome:
        try:
            trainer = idle.get_nowait()
        except queue.Empty:
            trainer = Trainer()
        with ExitStack() as stack:
            stack.callback(trainer.close)
            outcome = trainer.train(pickled_run, partial(on_progress, index), stopping.is_set)
            if "error" not in outcome.record:
                stack.pop_all()
                idle.put(trainer)
        return outcome

    pool = ThreadPoolExecutor(jobs or usable_cores())
    try:
        indices = {pool.submit(train, index, cloudpickle.dumps(run)): index for index, run in enumerate(runs)}
        while indices:
            # Windows delivers Ctrl-C only between two waits.
            for future in sorted(wait(indices, timeout=0.5, return_when=FIRST_COMPLETED).done, key=indices.__getitem__):
                error = future.exception()
                yield indices.pop(future), failure(describe_error(error)) if error else future.result()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().close()
