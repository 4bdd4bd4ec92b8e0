"""Runs train in a process of their own, started by a thread of the command or of a Dask worker.

Threads share torch's generators, and a Dask worker is a daemon, which may not start A3C's processes. Apart from them,
a run is repeatable, can be stopped at once, and can crash without taking others with it.
"""

import errno
import json
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sb3_ac_family.files.atomic import atomic_write

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
POLL_SECONDS = 0.05
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The exit status of a trainer that could not even write its error.
NO_ROOM_STATUS = 74


class Outcome(NamedTuple):
    """What comes back from a run: its record, which has an `error` if it failed, and the files of its zoo folder."""

    record: dict[str, Any]
    files: dict[str, bytes]


def failure(error: str, details: str = "") -> Outcome:
    """The outcome of a run that did not finish."""
    return Outcome({"error": error, "details": details}, {})


def describe_error(error: BaseException) -> str:
    """One line about an error where runs are trained. A full disk is named, whichever error it ended in."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            return _no_room(str(cause))
        cause = cause.__cause__ or cause.__context__
    return f"{type(error).__name__}: {error}"


def _no_room(cause: str) -> str:
    return (
        f"There was no room to write ({cause}). Runs are trained in {tempfile.gettempdir()}: "
        "free some space there, or set TMPDIR to a folder that has more."
    )


class Trainer:
    """A Python process that trains one run after another. It ends when its parent does, however that ends."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="sb3-ac-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "output.txt")
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"from {__name__} import serve; serve()", self._scratch.name],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                env={**os.environ, **ONE_THREAD, "PYTHONPATH": search_path},
                start_new_session=True,  # Ctrl-C must not reach the zoo, which would save the run as finished.
            )

    def train(self, pickled_run: bytes, on_progress: Callable[[float], None], cancelled: Callable[[], bool]) -> Outcome:
        """Train a run and wait for it, or close this process as soon as `cancelled()` holds."""
        with tempfile.TemporaryDirectory(dir=self._scratch.name, ignore_cleanup_errors=True) as name:
            job = Path(name)
            (job / "run.pkl").write_bytes(pickled_run)
            log_start, reported = self._log.stat().st_size, ""
            assert self._process.stdin is not None
            with suppress(BrokenPipeError):  # A dead process is reported below.
                self._process.stdin.write(json.dumps(name).encode() + b"\n")
            while not (job / "record.json").exists():
                if cancelled():
                    self.close()
                    return failure("The run was cancelled.")
                if (status := self._process.poll()) is not None:
                    if status == NO_ROOM_STATUS:
                        return failure(_no_room("the disk is full"))
                    output = self._log.read_bytes()[log_start:][-4000:].decode(errors="replace")
                    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                    return failure(f"The run's process {ending}.", output)
                if (job / "progress").exists() and (progress := (job / "progress").read_text()) not in ("", reported):
                    on_progress(float(reported := progress))
                time.sleep(POLL_SECONDS)
            record = json.loads((job / "record.json").read_bytes())
            paths = [] if "error" in record else [path for path in (job / "zoo").rglob("*") if path.is_file()]
            return Outcome(record, {path.relative_to(job / "zoo").as_posix(): path.read_bytes() for path in paths})

    def close(self) -> None:
        """End the process and all that it has started."""
        if self._process.stdin is not None and not self._process.stdin.closed:
            self._process.stdin.close()
            _kill_with_children(self._process.pid)
            self._process.wait()
            self._scratch.cleanup()


def _kill_with_children(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
        else:
            os.killpg(pid, signal.SIGKILL)


def serve() -> None:
    """The trainer's main loop: each line of standard input names a folder that holds a run to train."""
    from sb3_ac_family.compare.training import train

    jobs: queue.SimpleQueue[Path] = queue.SimpleQueue()

    def listen() -> None:
        # Unbuffered, because a forked child would wait forever for the lock of a buffer that is being read.
        with open(os.dup(0), "rb", buffering=0) as lines:
            for line in lines:
                jobs.put(Path(json.loads(line)))
        shutil.rmtree(sys.argv[1], ignore_errors=True)  # The parent is gone, and cannot remove its scratch folder.
        _kill_with_children(os.getpid())

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job = jobs.get()

        def report(share: float, job: Path = job) -> None:
            (job / "progress").write_text(f"{share:.4f}")

        try:
            record = train(pickle.loads((job / "run.pkl").read_bytes()), job / "zoo", report)
        except Exception as error:
            record = failure(describe_error(error), traceback.format_exc()).record
            shutil.rmtree(job / "zoo", ignore_errors=True)  # This makes room for the record on a full disk.
        try:
            with atomic_write(job / "record.json") as file:
                file.write(json.dumps(record).encode())
        except OSError as error:
            if error.errno in NO_ROOM:
                os._exit(NO_ROOM_STATUS)
            raise
