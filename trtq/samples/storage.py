"""Bytes on disk that can be read again from any thread.

Reads are by seek. A memory map would be shorter, but its pages count towards the process's memory.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from trtq.errors import InputError, MachineError
from trtq.graph.signature import Array, Shape
from trtq.samples.text import read_error

_CHECK_SPACE_EVERY = 64 << 20
_CHUNK = 4 << 20


class Storage(Protocol):
    def read(self, offset: int, dtype: np.dtype[Any], shape: Shape) -> Array: ...


def read_array(stream: IO[bytes], dtype: np.dtype[Any], shape: Shape) -> Array:
    """The next array in `stream`. Raises EOFError if the stream ends first."""
    array = np.empty(shape, dtype)
    rest = bytes_of(array)
    while len(rest):
        if not (count := stream.readinto(rest[:_CHUNK])):  # type: ignore[attr-defined]
            raise EOFError("the data ends early")
        rest = rest[count:]
    return array


def bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class SourceFile:
    """The user's file, opened for each read so that a folder of any size needs one descriptor."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._stamp = _stamp(path.stat())

    def read(self, offset: int, dtype: np.dtype[Any], shape: Shape) -> Array:
        try:
            with self._path.open("rb", buffering=0) as file, contextlib.suppress(EOFError):
                if _stamp(os.fstat(file.fileno())) == self._stamp:
                    file.seek(offset)
                    return read_array(file, dtype, shape)
        except OSError as error:
            raise read_error(self._path, error) from None
        raise InputError(f"{self._path} changed while it was being read. Run again.")


class Spool:
    """A temporary file with no name, so that not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._size = self._checked_until = 0

    def append(self, array: Array) -> int:
        """Store `array` in C order and return its offset."""
        with self._lock:
            offset, rest = self._size, bytes_of(array)
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(buffering=0, prefix="trtq-")  # noqa: SIM115
                self._leave_room(len(rest))
                self._file.seek(offset)
                while len(rest):
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                raise MachineError(
                    f"cannot keep the samples on temporary disk: {error.strerror or error}. Use "
                    "fewer with --samples N, or set TMPDIR to a writable folder with more space."
                ) from None
            self._size += array.nbytes
            return offset

    def read(self, offset: int, dtype: np.dtype[Any], shape: Shape) -> Array:
        with self._lock:
            if self._file is None:
                raise ValueError("the samples are closed")
            self._file.seek(offset)
            return read_array(self._file, dtype, shape)

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.close()
                self._file = None

    def _leave_room(self, size: int) -> None:
        """Stop an endless generator before it fills a disk that other programs need too."""
        if self._size + size > max(self._checked_until, _CHECK_SPACE_EVERY):
            self._checked_until = self._size + size + _CHECK_SPACE_EVERY
            if shutil.disk_usage(tempfile.gettempdir()).free < size + 2 * _CHECK_SPACE_EVERY:
                raise OSError(f"{tempfile.gettempdir()} is nearly full")


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
