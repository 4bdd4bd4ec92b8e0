"""Writing a file so that a failure midway never costs the previous one."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase, BufferedWriter
from pathlib import Path

if sys.platform != "win32":
    import fcntl

File = str | Path | BufferedIOBase
DRAFT_NAME = ".sb3-ac-{}.tmp"


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BufferedWriter]:
    """Open a binary file that takes the place of `path` only if the block finishes.

    A write-protected file is refused. The drafts that killed writers left in the same folder are removed.
    """
    target = Path(path).resolve()  # Write through a symbolic link, as open() does.
    if target.exists() and not target.is_file():  # A pipe or a device must not become a file.
        with target.open("wb") as file:
            yield file
        return
    # A rename asks only the folder's permission. The mode is read too, since access() lets root do anything.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "The file is write-protected", str(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(target.parent)
    with _naming(target), _new_draft(target.parent) as draft:
        with draft.open("wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


@contextmanager
def _naming(target: Path) -> Iterator[None]:
    """Put the user's file in the system's errors, which name the draft or, on a full disk, nothing."""
    try:
        yield
    except OSError as error:
        if error.errno and Path(str(error.filename or DRAFT_NAME)).match(DRAFT_NAME.format("*")):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise


@contextmanager
def _new_draft(folder: Path) -> Iterator[Path]:
    """An empty file, locked for as long as its writer lives."""
    while True:
        draft = folder / DRAFT_NAME.format(uuid.uuid4().hex)
        try:
            with draft.open("xb") as lock:
                if sys.platform == "win32":
                    lock.close()  # Windows renames no open file. Nor does it delete one, which protects the draft.
                else:
                    with suppress(OSError):  # Where the file system has no locks, no draft is taken for abandoned.
                        fcntl.flock(lock, fcntl.LOCK_EX)
                if draft.exists():  # Another writer may have removed it just before it was locked.
                    yield draft
                    return
        finally:
            draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(DRAFT_NAME.format("*")):
        with suppress(OSError):  # It is being written, or is another user's.
            if sys.platform == "win32":
                draft.unlink()
            else:
                with draft.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()
