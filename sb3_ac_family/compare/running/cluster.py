"""Handing runs to a user's Dask cluster, and taking back each outcome as it comes."""

import sys
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from itertools import islice

import cloudpickle
from distributed import Client, Future, KilledWorker, as_completed, get_client, get_worker

from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.experiments import Outcome, Run
from sb3_ac_family.compare.running.process import Trainer, describe_error, failure

ASK_EVERY_SECONDS = 2.0


def execute(
    runs: Sequence[Run], scheduler: str, jobs: int | None, on_progress: Callable[[int, float], None]
) -> Generator[tuple[int, Outcome], None, None]:
    """Train `runs` in order, `jobs` at a time, and yield the index and the outcome of each as it ends."""
    comparison = f"sb3-ac-{uuid.uuid4().hex}"
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ComparisonError(f"No Dask scheduler answers at {scheduler!r}: {error}") from error
    with client:
        if not client.nthreads():
            print(f"The scheduler at {scheduler} has no workers yet. Waiting for one.", file=sys.stderr)
        client.subscribe_topic(comparison, lambda event: on_progress(*event[1]))
        indices: dict[Future, int] = {}

        def submit(index: int) -> Future:
            # As bytes, so that only the trainer needs the modules of the user's env.
            arguments = (cloudpickle.dumps(runs[index]), comparison, index)
            future = client.submit(train_on_worker, *arguments, key=_key(comparison, index), priority=-index)
            indices[future] = index
            return future

        waiting = iter(range(len(runs)))
        running = as_completed([submit(index) for index in islice(waiting, jobs)], loop=client.loop)
        for future in running:
            running.update([submit(index) for index in islice(waiting, 1)])
            yield indices.pop(future), _outcome_of(future)
            future.release()


def train_on_worker(pickled_run: bytes, comparison: str, index: int) -> Outcome:
    """The Dask task of one run. It gets a new trainer, so that nothing stays behind on the cluster."""
    client, address, asked = get_client(), get_worker().address, time.monotonic()

    def cancelled() -> bool:
        """Dask cannot stop a task, but its scheduler forgets one whose client has left, however that ended."""
        nonlocal asked
        if time.monotonic() < asked + ASK_EVERY_SECONDS:
            return False
        asked = time.monotonic()
        try:
            return _key(comparison, index) not in client.processing([address])[address]
        except KeyError:  # The scheduler has given this worker up.
            return True
        except OSError:  # One lost message is no reason to end a long run.
            return client.status != "running"

    with closing(Trainer()) as trainer:
        return trainer.train(pickled_run, lambda share: client.log_event(comparison, (index, share)), cancelled)


def _key(comparison: str, index: int) -> str:
    return f"{comparison}-{index}"


def _outcome_of(future: Future) -> Outcome:
    try:
        return future.result()
    except CancelledError as error:
        raise ConnectionError("The Dask scheduler was lost. The same command goes on from here.") from error
    except KilledWorker:
        return failure("Several Dask workers in a row died while they held this run.")
    except Exception as error:  # Such as a worker that lacks this package.
        return failure(describe_error(error))
