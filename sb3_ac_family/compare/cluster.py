"""Handing runs to Dask, and taking back each outcome as it comes."""

import logging
import queue
import sys
import tempfile
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from itertools import islice

import cloudpickle
import dask.config
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster, as_completed, get_worker
from distributed.comm import inproc

from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.process import Outcome, Trainer, describe_error, failure
from sb3_ac_family.compare.settings import Run

LOOPBACK = "127.0.0.1"
LOCAL_CONFIG: dict[str, object] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.scheduler.worker-ttl": None,  # A laptop that slept has not lost its worker.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}

# Trainers between two runs, by comparison, since starting one takes seconds. Only a local cluster's worker shares this
# process and sees them; a user's cluster gets a new trainer for each run, so that nothing stays behind on it.
_idle_trainers: dict[str, queue.SimpleQueue[Trainer]] = {}


def execute(
    runs: Sequence[Run], scheduler: str | None, jobs: int | None, on_progress: Callable[[int, float], None]
) -> Generator[tuple[int, Outcome], None, None]:
    """Train `runs` in order, `jobs` at a time, and yield the index and the outcome of each as it ends."""
    comparison = f"sb3-ac-{uuid.uuid4().hex}"
    if scheduler is None:
        connection = _local_client(comparison, min(jobs or CPU_COUNT, len(runs)))
    else:
        connection = _remote_client(scheduler)
    with connection as client:
        client.subscribe_topic(comparison, lambda event: on_progress(*event[1]))
        indices: dict[Future, int] = {}

        def submit(index: int) -> Future:
            # As bytes, so that only the trainer needs the modules of the user's env.
            arguments = (cloudpickle.dumps(runs[index]), comparison, index)
            future = client.submit(train_on_worker, *arguments, key=f"{comparison}-{index}", priority=-index)
            indices[future] = index
            return future

        waiting = iter(range(len(runs)))
        running = as_completed([submit(index) for index in islice(waiting, jobs)], loop=client.loop)
        for future in running:
            running.update([submit(index) for index in islice(waiting, 1)])
            yield indices.pop(future), _outcome_of(future)
            future.release()


def train_on_worker(pickled_run: bytes, comparison: str, index: int) -> Outcome:
    """The Dask task of one run."""
    worker = get_worker()
    key = worker.get_current_task()

    def cancelled() -> bool:
        task = worker.state.tasks.get(key)
        return task is None or task.state == "cancelled" or worker.status.name in ("closing", "closed")

    try:
        trainer = _idle_trainers[comparison].get_nowait()
    except (KeyError, queue.Empty):
        trainer = Trainer()
    with ExitStack() as stack:
        stack.callback(trainer.close)
        outcome = trainer.train(pickled_run, lambda share: worker.log_event(comparison, (index, share)), cancelled)
        if "error" not in outcome.record and (idle := _idle_trainers.get(comparison)) is not None:
            stack.pop_all()
            idle.put(trainer)
    return outcome


def _outcome_of(future: Future) -> Outcome:
    try:
        return future.result()
    except CancelledError as error:
        raise ConnectionError("The Dask scheduler was lost. The same command goes on from here.") from error
    except KilledWorker:
        return failure("Several Dask workers in a row died while they held this run.")
    except Exception as error:  # Such as a worker that lacks this package.
        return failure(describe_error(error))


@contextmanager
def _local_client(comparison: str, jobs: int) -> Iterator[Client]:
    """A cluster inside this process. No port takes tasks, so other users of the machine cannot run code through it."""
    inproc.global_manager._ip = LOOPBACK  # Else Dask looks up the route to a public address, just to name itself.
    idle = _idle_trainers[comparison] = queue.SimpleQueue()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="sb3-ac-") as scratch,
            dask.config.set({**LOCAL_CONFIG, "temporary-directory": scratch}),
            LocalCluster(
                n_workers=1,
                threads_per_worker=jobs,
                processes=False,
                memory_limit=0,
                silence_logs=logging.CRITICAL,
                # Dask always opens these two ports. They have no routes.
                dashboard_address=f"{LOOPBACK}:0",
                worker_dashboard_address=f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client
    finally:
        del _idle_trainers[comparison]
        while not idle.empty():
            idle.get().close()


@contextmanager
def _remote_client(address: str) -> Iterator[Client]:
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ComparisonError(f"No Dask scheduler answers at {address!r}: {error}") from error
    with client:
        if not client.nthreads():
            print(f"The scheduler at {address} has no workers yet. Waiting for one.", file=sys.stderr)
        yield client
