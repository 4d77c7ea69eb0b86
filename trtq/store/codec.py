"""The one codec of cache entries, plans and reports: dataclasses to JSON data and back.

Reading checks every value against its annotation, and ignores keys that it does not know. In the
data an array is a name. The arrays themselves are one `.npz` archive, as base64 under "arrays".
"""

from __future__ import annotations

import base64
import hashlib
import io
import os
import zipfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

if TYPE_CHECKING:  # reports have no arrays, and the command line starts without NumPy
    from trtq.graph.signature import Array

MOST_ARRAY_BYTES = 256 << 20  # and twice their packed size
_HEADER_BYTES = 128  # of one array in the archive
T = TypeVar("T")


class Malformed(ValueError):
    """Stored data is not what its type says. The message gives the place and the problem."""


class NewerFormat(Malformed):
    """A later release wrote it."""


def to_data(value: object) -> Any:
    """`value` as dicts, lists, numbers and text. Equal arrays are stored once."""
    names: dict[tuple[Any, ...], str] = {}
    arrays: dict[str, Array] = {}

    def convert(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if not hasattr(item, "dtype"):
            raise TypeError(f"cannot store {item!r}")
        if not hasattr(item, "shape"):  # a Format
            return item.name
        if not hasattr(item, "__len__"):  # one of NumPy's numbers
            return item.item()
        key = item.dtype.str, item.shape, hashlib.sha256(item.tobytes()).digest()
        name = names.setdefault(key, str(len(names)))
        arrays[name] = item
        return name

    data = msgspec.to_builtins(value, enc_hook=convert)
    if arrays:
        data["arrays"] = _pack(arrays)
    return data


def from_data(kind: type[T], data: Any, arrays: Mapping[str, Array] | None = None) -> T:
    """Raises Malformed. `arrays` stand in for those of `data`, for a migration."""
    if arrays is None:
        arrays = _unpack(data["arrays"]) if isinstance(data, dict) and "arrays" in data else {}

    def convert(wanted: Any, name: Any) -> Any:
        from trtq.targets.formats import FORMATS, Format

        what, known = ("format", FORMATS) if wanted is Format else ("array", arrays)
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"there is no {what} {str(name)[:40]!r}")
        return known[name]

    try:
        return msgspec.convert(data, kind, dec_hook=convert)
    except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
        raise Malformed(str(error)[:400]) from None


def format_of(data: Any, newest: int) -> int:
    """The version in the key "format". Raises Malformed if this trtq cannot read it."""
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise Malformed("it has no whole number as its `format`")
    if version > newest:
        raise NewerFormat(f"its format is {version}, and this trtq reads up to {newest}")
    return version


def _pack(arrays: Mapping[str, Any]) -> str:
    import numpy as np

    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    _check_size(sum(array.nbytes + _HEADER_BYTES for array in arrays.values()), archive.tell())
    return base64.b64encode(archive.getvalue()).decode()


def _unpack(text: Any) -> dict[str, Array]:
    import numpy as np

    from trtq.samples.columns import DAMAGE

    try:
        with np.lib.npyio.NpzFile(io.BytesIO(base64.b64decode(text))) as archive:
            members = archive.zip.infolist() if archive.zip else []
            _check_size(sum(member.file_size for member in members), len(text) * 3 // 4)
            if any(member.compress_type > zipfile.ZIP_DEFLATED for member in members):
                raise ValueError("they are not deflated")  # only then is the size heeded
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except Malformed:
        raise
    except (*DAMAGE, MemoryError, OverflowError) as error:
        raise Malformed(f"its `arrays` are damaged: {error}") from None
    if any(array.dtype.kind not in "fi" for array in arrays.values()):
        raise Malformed("its `arrays` hold something other than numbers")
    return arrays


def _check_size(size: int, packed: int) -> None:
    most = MOST_ARRAY_BYTES + 2 * packed
    if size > most:
        raise Malformed(f"its `arrays` unpack to over the limit of {most >> 20} MiB")
