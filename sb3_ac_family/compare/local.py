"""Training runs on this machine, and taking back each outcome as it comes."""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial

import cloudpickle
from dask.system import cpu_count

from sb3_ac_family.compare.process import Outcome, Trainer, describe_error, failure
from sb3_ac_family.compare.settings import Run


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

    pool = ThreadPoolExecutor(jobs or cpu_count())  # Unlike the standard library's count, it heeds a container's quota.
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
