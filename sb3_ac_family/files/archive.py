"""The zip of a saved model, policy or replay buffer: fields as JSON in `data`, and their arrays as `.npy` files."""

import io
import json
import math
import os
import types
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.utils import get_system_info

from sb3_ac_family.files import known
from sb3_ac_family.files.atomic import File, atomic_write
from sb3_ac_family.files.pickles import Interpreter, Trusting, torch_calls
from sb3_ac_family.files.values import Decoder, Encoder
from sb3_ac_family.memory import memory_left

FORMAT_VERSION = 3
FREE_BYTES, MOST_COMPRESSION = 2**26, 100
"""A zip may unpack to so many bytes, plus so many times its own size. `write` does not compress."""


class TrustedPath(str):
    """A path whose file may run code unless `trusted=False` is given. The zoo's commands can pass only a path."""


def write(path: File, suffix: str, fields: Mapping[str, Any]) -> None:
    """Adds `suffix` where SB3 would. An existing file is replaced only once the new one is whole."""
    encode, data = Encoder(), {"format_version": FORMAT_VERSION}
    for name, value in fields.items():
        try:
            data[name] = encode(value, name)
        except Exception as error:
            error.add_note(f"{name!r} cannot be saved. Remove it, or pass exclude=[{name!r}].")
            raise
    if isinstance(path, str | os.PathLike) and suffix and not Path(path).suffix:
        path = f"{Path(path)}.{suffix}"
    destination = atomic_write(path) if isinstance(path, str | os.PathLike) else nullcontext(path)
    with destination as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data", json.dumps(data, allow_nan=False, separators=(",", ":")))
        for position, array in enumerate(encode.arrays):
            with archive.open(f"arrays/{position}.npy", "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)
        archive.writestr("system_info.txt", get_system_info(print_info=False)[1])


class Reader:
    """An open file of any format version. `fields` holds its JSON as it is, and is empty if it has none."""

    def __init__(self, path: File, file: Any, trusted: bool, replacements: Mapping[str, Any]) -> None:
        self.path, self.trusted, self._file, self.replacements = path, trusted, file, replacements
        self._decode = Decoder(self._array, self.trusted, replacements)
        self.fields: dict[str, Any] = {}
        self.archive: Any = None
        self._start = file.tell()
        with self.reading("it"):
            is_pickle, size = file.read(1) == b"\x80", file.seek(0, os.SEEK_END)
            self._size, self._unpacked = size, 0
            self._count(size)
            if not is_pickle:
                self.archive = self._zip(file, size)
                self.fields = dict(json.loads(self.archive.read("data"))) if "data" in self.archive.namelist() else {}
            version = int(self.fields.get("format_version", 1))
        self.require_version(version)

    def _zip(self, file: Any, size: int) -> zipfile.ZipFile:
        """The file as a zip, or one inside it. They share one allowance."""
        archive = zipfile.ZipFile(file)
        self._count(sum(member.file_size for member in archive.infolist()) - size)
        return archive

    def _count(self, n_bytes: int) -> None:
        self._unpacked += n_bytes
        if self._unpacked > FREE_BYTES + MOST_COMPRESSION * self._size:
            raise ValueError(f"its {self._size:,} bytes would unpack to {self._unpacked:,}, which is too large")
        if n_bytes > FREE_BYTES and n_bytes > memory_left():
            raise MemoryError

    def require_version(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version}, and this release reads up to version {FORMAT_VERSION}. "
                "Upgrade sb3-ac-family."
            )

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turn whatever goes wrong into a `ValueError` that names the file and `what` in it."""
        try:
            yield
        except MemoryError:
            raise
        except known.NeedsTrust as reason:
            raise ValueError(
                f"{self.path}: {what} holds {reason}, and to read that could run code from the file. Define or import "
                "the class first or give a replacement in custom_objects, or, if you trust the file, pass trusted=True."
            ) from None
        except Exception as error:  # Damaged bytes can raise anything, in zipfile, json, pickle, NumPy or torch.
            raise ValueError(
                f"{self.path} is damaged, or is not a saved model, policy or replay buffer: {what} cannot be read "
                f"({type(error).__name__}: {error})"
            ) from error

    def value(self, name: str) -> Any:
        if name in self.replacements:
            return self.replacements[name]
        with self.reading(f"the field {name!r}"):
            return self._decode(self.fields[name], name)

    def _array(self, position: int) -> np.ndarray:
        name = f"arrays/{position}.npy"
        with self.archive.open(name) as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            if member.tell() + math.prod(shape) * dtype.itemsize != self.archive.getinfo(name).file_size:
                raise ValueError(f"{name} is not as long as it says")
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)

    # What format 1 has beside its JSON, or in place of it

    def torch_members(self) -> dict[str, Any]:
        """The files of `torch.save` inside the zip, by name."""
        found = {}
        for name in (name for name in self.archive.namelist() if name.endswith(".pth")):
            with self.reading(name):
                data = self.archive.read(name)
                calls, storage = torch_calls(self._zip(io.BytesIO(data), len(data)))
                found[name.removesuffix(".pth")] = Interpreter({}, storage)(calls)
        return found

    def pickled(self) -> Any:
        """The whole file as a pickle."""
        with self.reading("it"):
            self._file.seek(self._start)
            return self._decode.unpickle(self._file.read(), None)

    def pickled_policy(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments and the weights in a file of SB3's `BaseModel.save`."""
        with self.reading("the policy's arguments"):
            if self.trusted:
                self._file.seek(self._start)
                unpickling: Any = types.SimpleNamespace(Unpickler=Trusting, __name__="pickle")
                saved = th.load(self._file, "cpu", unpickling, weights_only=False)
                return saved["data"], saved["state_dict"]
            saved, storage = torch_calls(self.archive)
            interpret = Interpreter(self.replacements, storage)
            arguments = {
                name: None if name == "lr_schedule" else interpret(node, name) for name, node in saved["data"].items()
            }
            return arguments, interpret(saved["state_dict"])


@contextmanager
def read(
    path: File, suffix: str, trusted: bool | None, replacements: Mapping[str, Any] | None = None
) -> Iterator[Reader]:
    """Open `path`, adding `suffix` where SB3 would."""
    trusted = isinstance(path, TrustedPath) if trusted is None else trusted
    if not isinstance(trusted, bool):
        raise ValueError(f"trusted must be True or False, got {trusted!r}")
    file = open_path(path, "r", suffix=suffix or None)
    try:
        yield Reader(path, file, trusted, replacements or {})
    except MemoryError as error:
        raise ValueError(
            f"{path} is damaged, or too large for the memory that this process has left. To open a model takes about "
            "twice its file's size."
        ) from error
    finally:
        if file is not path:
            file.close()
