import errno
import os
import resource
import signal
import stat
import subprocess
import sys

import pytest

from sb3_ac_family import NPG
from sb3_ac_family.files import atomic as files
from sb3_ac_family.files.atomic import atomic_write

# By path, because importing the package takes seconds.
KILLED_WRITER = f"""
import os, runpy, signal, sys
with runpy.run_path({files.__file__!r})["atomic_write"](sys.argv[1]) as file:
    file.write(b"half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def write(path, content):
    with atomic_write(path) as file:
        file.write(content)


def test_a_write_protected_file_is_refused_and_kept(tmp_path):
    path = tmp_path / "best.zip"
    path.write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"write-protected.*best\.zip"):
        write(path, b"new")
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["best.zip"])
    path.chmod(0o640)
    write(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o640)


def test_the_next_write_in_a_folder_removes_what_a_killed_one_left(tmp_path):
    for name in ("model.zip", ".mine.tmp"):
        (tmp_path / name).write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "model.zip"]).returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) == 3
    write(tmp_path / "other.zip", b"new")
    assert sorted(os.listdir(tmp_path)) == [".mine.tmp", "model.zip", "other.zip"]
    assert (tmp_path / "model.zip").read_bytes() == b"old"


def test_a_write_under_way_keeps_its_draft(tmp_path):
    with atomic_write(tmp_path / "slow") as file:
        file.write(b"slow")
        write(tmp_path / "quick", b"quick")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"slow": b"slow", "quick": b"quick"}


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe, b"through")
        assert reader.read() == b"through"
    assert pipe.is_fifo()


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_save_that_runs_out_of_room_names_the_file_and_the_cause(tmp_path, share):
    model, path = NPG("MlpPolicy", "CartPole-v1"), tmp_path / "model.zip"
    model.save(path)
    saved, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(saved)), limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.zip") as raised:
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, path.read_bytes(), os.listdir(tmp_path)) == (errno.EFBIG, saved, ["model.zip"])


def test_an_error_about_another_file_keeps_its_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"), atomic_write(tmp_path / "copy") as file:
        file.write((tmp_path / "absent").read_bytes())
