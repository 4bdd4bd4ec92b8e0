"""Workers in other processes, which report to their parent and never outlive it."""

import io
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import cloudpickle
import torch as th

GRACE_SECONDS, TICK_SECONDS = 0.5, 0.25
Job = Callable[["Channel", Any, Any], Any]
"""A worker's work, given its channel, its env, and a lock that all workers share. The parent gets what it returns."""


class MustTakeTurns(Exception):
    """Says why the workers cannot be processes."""


class Channel:
    """A worker's end of the connection to its parent."""

    def __init__(self, index: int, connection: Connection, stop: th.Tensor) -> None:
        self.index, self._connection, self._stop, self._unanswered = index, connection, stop.numpy(), False

    @property
    def stopping(self) -> bool:
        return self._stop.item()

    def send(self, report: Any) -> None:
        """Wait until the last report has been dealt with, so that workers do not run on while a callback evaluates."""
        try:
            message = pickle.dumps(report)
        except Exception as error:
            raise ValueError(
                f"An env's info cannot be pickled ({error}), and so cannot leave its process. Build A3C with "
                "processes=False, or leave that entry out."
            ) from error
        with suppress(EOFError, OSError):  # The parent has stopped listening.
            if self._unanswered:
                self._connection.recv_bytes()
            self._connection.send_bytes(message)
            self._unanswered = True


class Member(NamedTuple):
    process: Any
    reports: Connection
    result: Connection
    is_forked: bool
    """Whether the process is there only for its job."""


class Processes:
    """Runs a job in each process, and passes on its reports."""

    def __init__(self) -> None:
        self._stop = th.tensor(False).share_memory_()
        self._lock = multiprocessing.get_context("fork").Lock()
        self._members: list[Member] = []
        self._running: dict[Connection, int] = {}
        self._to_answer: list[Connection] = []

    def fork(self, job: Job, make_env: Callable[[], Any]) -> None:
        """Run the job in a new process. Nothing is pickled, and no script is imported a second time."""
        (reports, their_reports), (result, their_result) = multiprocessing.Pipe(), multiprocessing.Pipe(False)
        channel = Channel(len(self._members), their_reports, self._stop)

        def run() -> None:
            end_with_parent()
            for member in self._members:
                member.reports.close()
            with suppress(OSError):
                their_result.send(_run(job, channel, make_env(), self._lock))

        process = multiprocessing.get_context("fork").Process(target=run)
        self._add(Member(process, reports, result, is_forked=True))
        process.start()
        their_reports.close()
        their_result.close()

    def send(self, packed_job: tuple, process: Any, remote: Connection) -> None:
        """Run the job in a process of a `WorkerVecEnv`, by the request that `env_method` would send and wait for."""
        reports, their_reports = multiprocessing.Pipe()
        message = (*packed_job, len(self._members), their_reports, self._stop)
        self._add(Member(process, reports, remote, is_forked=False))
        remote.send(("env_method", ("run_worker", message, {})))
        their_reports.close()

    def _add(self, member: Member) -> None:
        self._running[member.reports] = len(self._members)
        self._members.append(member)

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    def receive(self) -> list[Any]:
        """Answer the last reports, and wait briefly for more. A worker's exception is raised here."""
        for connection in self._to_answer:
            with suppress(OSError):  # If the worker has gone, the next read says why.
                connection.send_bytes(b"")
        ready, reports, self._to_answer = wait(list(self._running), GRACE_SECONDS), [], []
        for connection, index in list(self._running.items()):
            # An env's own child process can hold a dead worker's pipe open, so look at the processes too.
            if connection not in ready and not self._members[index].process.exitcode:
                continue
            try:
                report = connection.recv() if connection.poll() else self._died(index)
            except (EOFError, OSError):
                report = self._died(index)
            if isinstance(report, BaseException):
                raise report
            if report is None:
                del self._running[connection]
            else:
                reports.append(report)
                self._to_answer.append(connection)
        return reports

    def _died(self, index: int) -> RuntimeError:
        (process := self._members[index].process).join(GRACE_SECONDS)
        return RuntimeError(f"A3C worker {index} died with exit code {process.exitcode}")

    def end(self, hurry: bool) -> list[Any]:
        """Stop them all, and return their results, or None for one that failed. In a `hurry`, a slow one is killed."""
        self._stop.fill_(True)
        members, results = [member for member in self._members if member.process.pid is not None], {}
        self._members, self._running, deadline = [], {}, time.monotonic() + 2 * GRACE_SECONDS
        try:
            for member in members:
                member.reports.close()
            for index, (process, _, result, _) in enumerate(members):
                while not result.poll(0.05) and process.is_alive() and not (hurry and time.monotonic() > deadline):
                    pass
                with suppress(EOFError, OSError):
                    if result.poll():
                        results[index] = result.recv()
        finally:
            deadline = time.monotonic() + GRACE_SECONDS  # One that has finished may have output left to flush.
            for index, (process, _, _, is_forked) in enumerate(members):
                if is_forked or index not in results:
                    process.join(max(deadline - time.monotonic(), 0) if index in results else 0)
                    process.kill()
                    process.join()
        return [results.get(index) for index in range(len(members))]


def can_fork() -> bool:
    return "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon


def end_with_parent() -> None:
    """Ready a forked process. Ctrl-C reaches the whole group, and the parent deals with it."""

    def watch(parent: Any) -> None:
        while os.getppid() == parent.pid:
            time.sleep(TICK_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    th.set_num_threads(1)  # The parent's thread pool does not exist after a fork, and waiting for it would hang.
    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


def pack(job: Job) -> tuple[bytes, dict[int, th.Tensor]]:
    """The job's pickle, and beside it its tensors in shared memory, which torch sends as handles and not as values."""
    shared: dict[int, th.Tensor] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not (isinstance(item, th.Tensor) and item.is_shared()):
                return None
            shared[id(item)] = item
            return id(item)

    Pickler(file := io.BytesIO()).dump(job)
    return file.getvalue(), shared


def run_sent_job(
    env: Any, lock: Any, pickled: bytes, shared: dict, index: int, connection: Connection, stop: th.Tensor
) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> th.Tensor:
            return shared[key]

    def job(*arguments: Any) -> Any:
        try:
            unpacked = Unpickler(io.BytesIO(pickled)).load()
        except Exception as error:
            raise MustTakeTurns(f"the model cannot be sent to a process ({error})") from error
        return unpacked(*arguments)

    with connection:
        return _run(job, Channel(index, connection, stop), env, lock)


def _run(job: Job, channel: Channel, env: Any, lock: Any) -> Any:
    """The last report is None, or the job's exception."""
    result, outcome = None, None
    try:
        result = job(channel, env, lock)
    except Exception as error:
        outcome = _portable(error, channel.index)
    channel.send(outcome)
    return result


def _portable(error: Exception, index: int) -> Exception:
    """The error, or its message if it does not survive pickling, with the worker's traceback."""
    try:
        portable = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note(f"In A3C worker {index}:\n{''.join(traceback.format_exception(error))}")
    return portable
