"""Runs train in a process of their own, started by a thread of the command or of a Dask worker.

Threads share torch's generators, and a Dask worker is a daemon, which may not start A3C's processes. In its own
process a run is repeatable, can be stopped at once, and can crash without taking others with it.
"""

import errno
import glob
import json
import os
import pickle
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
from functools import partial
from pathlib import Path

import psutil

from sb3_ac_family.compare.experiments import Outcome
from sb3_ac_family.files.atomic import atomic_write

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
POLL_SECONDS, PARENT_POLL_SECONDS = 0.05, 0.5
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The exit status of a trainer that could not even write its error.
NO_ROOM_STATUS = 74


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
    """A Python process that trains one run after another. It ends when its parent does, however that ends.

    The two exchange files in a temporary folder. With a pipe, a thread of the run would sit blocked on reading it,
    which on Windows can hang a later import.
    """

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="sb3-ac-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "output.txt")
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        program = f"from {__name__} import serve; serve({self._scratch.name!r}, {os.getpid()})"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **ONE_THREAD, "PYTHONPATH": search_path},
                start_new_session=True,  # Ctrl-C must not reach the zoo, which would save the run as finished.
            )

    def train(self, pickled_run: bytes, on_progress: Callable[[float], None], cancelled: Callable[[], bool]) -> Outcome:
        """Train a run and wait for it, or until `cancelled()` holds. After a failure, close this trainer."""
        job, log_start, reported = Path(tempfile.mkdtemp(dir=self._scratch.name)), self._log.stat().st_size, ""
        with atomic_write(job / "run.pkl") as file:
            file.write(pickled_run)
        while not (job / "record.json").exists():
            if cancelled():
                return failure("The run was cancelled.")
            if (status := self._process.poll()) == NO_ROOM_STATUS:
                return failure(_no_room("the disk is full"))
            if status is not None:
                output = self._log.read_bytes()[log_start:][-4000:].decode(errors="replace")
                ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                return failure(f"The run's process {ending}.", output)
            if (job / "progress").exists() and (progress := (job / "progress").read_text()) not in ("", reported):
                on_progress(float(reported := progress))
            time.sleep(POLL_SECONDS)
        paths = [path for path in (job / "zoo").rglob("*") if path.is_file()]
        files = {path.relative_to(job / "zoo").as_posix(): path.read_bytes() for path in paths}
        outcome = Outcome(json.loads((job / "record.json").read_bytes()), files)
        shutil.rmtree(job, ignore_errors=True)
        return outcome

    def close(self) -> None:
        """End the process and all that it has started."""
        _kill_with_children(self._process.pid)
        self._process.wait()
        self._scratch.cleanup()


def _kill_with_children(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
        else:
            os.killpg(pid, signal.SIGKILL)


def _end_with(parent_pid: int, scratch: str) -> None:
    """A parent that is killed can neither end this process nor remove the temporary folder."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(PARENT_POLL_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)
    _kill_with_children(os.getpid())


def serve(scratch: str, parent_pid: int) -> None:
    """The trainer's main loop: train each run that appears in a folder of `scratch`, and leave its record there."""
    from sb3_ac_family.compare.running.training import train

    threading.Thread(target=_end_with, args=(parent_pid, scratch), daemon=True).start()
    while True:
        while not (found := glob.glob("*/run.pkl", root_dir=scratch)):
            time.sleep(POLL_SECONDS)
        path = Path(scratch, found[0])
        job, pickled_run = path.parent, path.read_bytes()
        path.unlink()
        try:
            record = train(pickle.loads(pickled_run), job / "zoo", partial(_report_progress, job))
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


def _report_progress(job: Path, share: float) -> None:
    (job / "progress").write_text(f"{share:.4f}")
