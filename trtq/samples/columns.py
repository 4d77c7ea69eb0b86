"""One input's array in a source, cut into samples without holding more than one in memory."""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import Array, Shape
from trtq.samples.limits import UNPACKED_BYTES, UNPACKED_BYTES_PER_BYTE
from trtq.samples.storage import SourceFile, Storage, read_array
from trtq.samples.text import read_error

NPY_MAGIC = b"\x93NUMPY"
DAMAGE = (
    EOFError,
    OSError,
    RuntimeError,  # an encrypted archive, or an unknown compression
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class Piece(NamedTuple):
    """A sample's array, and where it can be read again, if anywhere."""

    array: Array
    storage: Storage | None = None
    offset: int = 0


class MemoryColumn:
    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def pieces(self, shape: Shape, count: int) -> Generator[Piece, None, None]:
        """The first `count` consecutive parts of `shape`, in C order."""
        size, row = math.prod(shape), math.prod(self.shape[1:])
        by_rows = bool(self.shape) and row > 0 and size % row == 0  # spares a strided array a copy
        array, step = (self._array, size // row) if by_rows else (self._array.reshape(-1), size)
        for index in range(count):
            yield Piece(array[index * step : (index + 1) * step].reshape(shape))


@dataclass(frozen=True)
class FileColumn:
    """An array in .npy format. `stream` stands at its first value, at `offset` in `file`."""

    label: str
    shape: Shape
    dtype: np.dtype[Any]
    fortran: bool
    stream: IO[bytes]
    file: SourceFile | None
    offset: int

    def pieces(self, shape: Shape, count: int) -> Generator[Piece, None, None]:
        with _reading(self.label):
            if self.fortran and sum(size > 1 for size in self.shape) > 1 and all(self.shape):
                yield from self._fortran_pieces(shape, count)
                return
            for index in range(count):
                array = read_array(self.stream, self.dtype, shape)
                yield Piece(array, self.file, self.offset + index * array.nbytes)

    def _fortran_pieces(self, shape: Shape, count: int) -> Generator[Piece, None, None]:
        """Each sample is spread over the whole file, so the file is mapped and not read."""
        with tempfile.TemporaryFile(prefix="trtq-") as copy:
            shutil.copyfileobj(self.stream, copy)
            copy.flush()
            mapped = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
            yield from MemoryColumn(np.asarray(mapped)).pieces(shape, count)


Column: TypeAlias = MemoryColumn | FileColumn


@contextlib.contextmanager
def open_array_file(path: Path) -> Iterator[Column | dict[str, Column]]:
    """The array of a .npy, or the arrays of a .npz by name, whichever the content is."""
    with contextlib.ExitStack() as stack:
        try:
            file, source = stack.enter_context(path.open("rb")), SourceFile(path)
        except OSError as error:
            raise read_error(path, error) from None
        found: Column | dict[str, Column]
        with _reading(str(path)):
            start = file.read(len(NPY_MAGIC))
            file.seek(0)
            if start == NPY_MAGIC:
                found = _read_header(str(path), file, path.stat().st_size, source, 0)
            elif start.startswith(b"PK"):
                found = _read_archive(path, file, source, stack)
            else:
                raise ValueError(
                    "it does not start as a NumPy file does" if start else "it is empty"
                )
        yield found


def _read_archive(
    path: Path, file: IO[bytes], source: SourceFile, stack: contextlib.ExitStack
) -> dict[str, Column]:
    archive, columns = stack.enter_context(zipfile.ZipFile(file)), {}
    check_unpacked_size(archive, path)
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            name, stream = member.filename[:-4], stack.enter_context(archive.open(member))
            lengths = source.read(member.header_offset + 26, np.dtype("<u2"), (2,))  # name, extra
            start = member.header_offset + 30 + int(lengths.sum())
            seekable = source if member.compress_type == zipfile.ZIP_STORED else None
            label = f"{path} ({name!r})"
            columns[name] = _read_header(label, stream, member.file_size, seekable, start)
    if not columns:
        raise InputError(
            f"{path} holds no NumPy arrays, and pickles such as PyTorch's files are never loaded. "
            "Save the samples with numpy.savez(path, input_name=array)."
        )
    return dict(columns)


def check_unpacked_size(archive: zipfile.ZipFile, path: Path, earlier: int = 0) -> None:
    """Refuse arrays far larger than the file `path`, which has given `earlier` bytes already."""
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    # Python unpacks the other methods without heeding the size that a member declares.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise InputError(
            f"{path} is compressed in a way that NumPy never writes. Save it with numpy.savez or "
            "numpy.savez_compressed."
        )
    unpacked = earlier + sum(member.file_size for member in members)
    if unpacked > UNPACKED_BYTES + UNPACKED_BYTES_PER_BYTE * path.stat().st_size:
        raise InputError(
            f"{path} unpacks to {unpacked >> 20:,} MiB, over the limit of {UNPACKED_BYTES >> 20} "
            f"MiB plus {UNPACKED_BYTES_PER_BYTE} times its size. Save it with numpy.savez."
        )


def _read_header(
    label: str, stream: IO[bytes], size: int, source: SourceFile | None, start: int
) -> FileColumn:
    npy = np.lib.format
    first = npy.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
        stream
    )
    if min(shape, default=0) < 0:
        raise ValueError(f"it declares the shape {list(shape)}")
    needed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if needed > held and not dtype.hasobject:
        raise InputError(
            f"{label} is truncated: it declares {dtype} {list(shape)}, which is {needed:,} bytes, "
            f"and holds {held:,}. Copy or save it again."
        )
    return FileColumn(label, shape, dtype, fortran, stream, source, start + stream.tell())


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise InputError(
            f"{label} is damaged or not a NumPy file: {error}. Copy it again, or save it with "
            "numpy.save or numpy.savez."
        ) from None
