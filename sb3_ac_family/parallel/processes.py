"""Forked workers that report to their parent, and never outlive it."""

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
from typing import Any

import torch as th

GRACE_SECONDS = 0.5


class Line:
    """A worker's end of the connection to its parent."""

    def __init__(self, connection: Connection, stop: Any) -> None:
        self._connection, self._stop, self._unanswered = connection, stop, False

    @property
    def stopping(self) -> bool:
        return self._stop.value

    def send(self, report: Any) -> None:
        """Wait until the last report has been dealt with, so that workers do not run on while a callback evaluates."""
        with suppress(EOFError, OSError):  # The parent has stopped listening.
            if self._unanswered:
                self._connection.recv_bytes()
            self._connection.send(report)
            self._unanswered = True


class Processes:
    """Runs `work(index, line)` in each process, and then sends the parent `farewell(index)`, whatever ended the work.

    They are forked, so nothing is pickled and no script is imported a second time.
    """

    def __init__(self, work: Callable[[int, Line], None], farewell: Callable[[int], bytes]) -> None:
        self._work, self._farewell = work, farewell
        self._stop = multiprocessing.RawValue("b", False)
        self._members: list[tuple[Any, Connection, Connection]] = []
        """Each process, with the pipes for its reports and for its farewell."""
        self._running: dict[Connection, Any] = {}
        self._to_answer: list[Connection] = []

    def start(self, count: int) -> None:
        for index in range(count):
            (reports, their_reports), (farewell, their_farewell) = multiprocessing.Pipe(), multiprocessing.Pipe(False)
            process = multiprocessing.get_context("fork").Process(
                target=self._run, args=(index, their_reports, their_farewell, os.getpid()), name=f"A3C worker {index}"
            )
            self._members.append((process, reports, farewell))
            self._running[reports] = process
            process.start()
            their_reports.close()
            their_farewell.close()

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    def receive(self) -> list[Any]:
        """Answer the last reports, and wait briefly for more. A worker's exception is raised here."""
        for connection in self._to_answer:
            with suppress(OSError):  # If the worker has gone, the next read says why.
                connection.send_bytes(b"")
        ready, reports, self._to_answer = wait(list(self._running), GRACE_SECONDS), [], []
        # An env's own child process can hold a dead worker's pipe open, so look at the processes too.
        for connection, process in [item for item in self._running.items() if item[0] in ready or item[1].exitcode]:
            try:
                report = connection.recv() if connection.poll() else _died(process)
            except (EOFError, OSError):
                report = _died(process)
            if isinstance(report, BaseException):
                raise report
            if report is None:
                del self._running[connection]
            else:
                reports.append(report)
                self._to_answer.append(connection)
        return reports

    def end(self, waits_for: Callable[[int], bool]) -> dict[int, bytes]:
        """Stop them all, and return their farewells. After a moment, one is killed unless `waits_for(index)`."""
        self._stop.value, deadline, farewells = True, time.monotonic() + 2 * GRACE_SECONDS, {}
        members = [member for member in self._members if member[0].pid is not None]
        self._members, self._running = [], {}
        try:
            for _, reports, _ in members:
                reports.close()
            for index, (process, _, farewell) in enumerate(members):
                while (
                    not farewell.poll(0.05) and process.is_alive() and (waits_for(index) or time.monotonic() < deadline)
                ):
                    pass
                with suppress(EOFError, OSError):
                    if farewell.poll():
                        farewells[index] = farewell.recv_bytes()
        finally:
            for index, (process, _, farewell) in enumerate(members):
                process.join(GRACE_SECONDS if index in farewells else 0)  # It may have output left to flush.
                process.kill()
                process.join()
                farewell.close()
        return farewells

    def _run(self, index: int, reports: Connection, farewell: Connection, parent: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent deals with it.
        th.set_num_threads(1)  # The parent's thread pool does not exist after a fork, and waiting for it would hang.
        for _, *inherited in self._members:
            for connection in inherited:
                connection.close()
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        line, outcome = Line(reports, self._stop), None
        try:
            self._work(index, line)
        except Exception as error:
            outcome = _portable(error, index)
        line.send(outcome)
        with suppress(OSError):
            farewell.send_bytes(self._farewell(index))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(GRACE_SECONDS / 2)
    os._exit(1)


def _died(process: Any) -> RuntimeError:
    process.join(GRACE_SECONDS)
    return RuntimeError(f"{process.name} died with exit code {process.exitcode}")


def _portable(error: Exception, index: int) -> Exception:
    """The error, or its message if it does not survive pickling, with the worker's traceback."""
    try:
        portable = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note(f"In A3C worker {index}:\n{''.join(traceback.format_exception(error))}")
    return portable
