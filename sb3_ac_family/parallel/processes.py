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

GRACE_SECONDS, TICK_SECONDS = 0.5, 0.25
PATIENCE_SECONDS = 5.0
"""A worker that neither steps nor computes for this long is waiting for something that did not survive the fork."""


class CannotFork(Exception):
    """Says why the workers have to take turns."""


class Line:
    """A worker's end of the connection to its parent."""

    def __init__(self, connection: Connection, stop: Any) -> None:
        self._connection, self._stop, self._unanswered = connection, stop, False
        self.n_steps, self.is_sending = 0, False

    @property
    def stopping(self) -> bool:
        return self._stop.value

    def send(self, report: Any) -> None:
        """Wait until the last report has been dealt with, so that workers do not run on while a callback evaluates."""
        try:
            message = pickle.dumps(report)
        except Exception as error:
            raise CannotFork(f"an env's info cannot be pickled ({error})") from error
        self.is_sending = True
        with suppress(EOFError, OSError):  # The parent has stopped listening.
            if self._unanswered:
                self._connection.recv_bytes()
            self._connection.send_bytes(message)
            self._unanswered = True
        self.is_sending = False


class Processes:
    """Runs `work(index, line)` in each process, and then sends the parent `farewell(index)`, whatever ended the work.

    They are forked, so nothing is pickled and no script is imported a second time.
    """

    def __init__(self, work: Callable[[int, Line], None], farewell: Callable[[int], Any]) -> None:
        self._work, self._farewell = work, farewell
        self._stop = multiprocessing.RawValue("b", False)
        self._members: list[tuple[Any, Connection, Connection]] = []
        """Each process, with the pipes for its reports and for its farewell."""
        self._running: dict[Connection, Any] = {}
        self._to_answer: list[Connection] = []

    def start(self, count: int) -> None:
        self._idle_seconds = multiprocessing.RawArray("d", count)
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

    def is_stuck(self, index: int) -> bool:
        return self._idle_seconds[index] >= PATIENCE_SECONDS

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

    def end(self, waits_for: Callable[[int], bool]) -> dict[int, Any]:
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
                        farewells[index] = farewell.recv()
        finally:
            deadline = time.monotonic() + GRACE_SECONDS  # One that has finished may have output left to flush.
            for index, (process, _, farewell) in enumerate(members):
                process.join(max(deadline - time.monotonic(), 0) if index in farewells else 0)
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
        line, outcome = Line(reports, self._stop), None
        threading.Thread(target=self._watch, args=(index, line, parent), daemon=True).start()
        try:
            self._work(index, line)
        except Exception as error:
            outcome = _portable(error, index)
        line.send(outcome)
        line.is_sending = True
        with suppress(OSError):
            farewell.send(self._farewell(index))

    def _watch(self, index: int, line: Line, parent: int) -> None:
        """In a thread of the worker: count its idle time, and end it with its parent.

        A busy machine or a step that computes for long must not look like a hang, so the clock is not asked.
        """
        while os.getppid() == parent:
            n_steps, cpu_seconds = line.n_steps, time.process_time()
            time.sleep(TICK_SECONDS)
            is_idle = line.n_steps == n_steps and time.process_time() - cpu_seconds < TICK_SECONDS / 100
            is_waiting = is_idle and not line.is_sending
            self._idle_seconds[index] = self._idle_seconds[index] + TICK_SECONDS if is_waiting else 0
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
