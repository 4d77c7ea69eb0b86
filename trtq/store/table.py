"""TensorRT's text calibration cache.

A header `TRT-<version>-EntropyCalibration2`, then a line `<tensor>: <hex>` for each tensor. The hex
is the float32 bit pattern of the scale, amax / 127. Names may hold colons and spaces, and TensorRT
does not pad the hex, so that a zero scale is `0`. The legacy calibrator's header is three numbers.

ONNX Runtime's `calibration.cache` is read too. It has no header, and a line `<tensor> <amax>` for
each tensor.
"""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path

from trtq.errors import InputError
from trtq.samples.text import TABLE_HEADER, numbered_lines, read_text, starts_like_a_table
from trtq.targets.formats import INT8

_HEADER = re.compile(rf"\s*(?:{TABLE_HEADER})\s*")
_RANGE = re.compile(r"(.+) (-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+))\s*")  # as Python prints floats
_ITS_JSON = re.compile(rb'\s*\{.*"(?:lowest|highest|TensorsData)"\s*[:,}]', re.DOTALL)
_START_BYTES = 4096
_HEX = re.compile(r"\s*(?:0[xX])?([0-9a-fA-F]{1,8})\s*")


def is_table(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts with a cache's header, whatever its name."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(_START_BYTES)
    except OSError:
        return False
    is_of_ort = _lists_ranges(Path(path), start) or _is_beside_ranges(Path(path), start)
    return starts_like_a_table(start) or is_of_ort


def _lists_ranges(path: Path, start: bytes) -> bool:
    """A list of files, each with a number, is not that."""
    lines = start.decode(errors="replace").lstrip("\ufeff").splitlines()
    whole = lines[:-1] if len(start) >= _START_BYTES else lines
    matches = [_RANGE.fullmatch(line) for line in whole if line.strip()]
    names = [match[1] for match in matches if match and "\0" not in match[1]]
    is_a_file = any(os.path.isfile(folder / n) for n in names for folder in (path.parent, Path()))
    return bool(names) and len(names) == len(matches) and not is_a_file


def _is_beside_ranges(path: Path, start: bytes) -> bool:
    """One of the two other files that ONNX Runtime writes with them."""
    return path.suffix == ".flatbuffers" or (
        path.suffix == ".json" and bool(_ITS_JSON.match(start))
    )


def read_table(path: str | os.PathLike[str]) -> dict[str, float]:
    """The scale of each tensor. A tensor that was all zeros has the scale 0."""
    text = read_text(Path(path))
    if _is_beside_ranges(Path(path), text[:_START_BYTES].encode()):
        raise InputError(
            f"{path} is a calibration table of ONNX Runtime, in a form that trtq does not read. "
            "Give the calibration.cache that was written beside it."
        )
    lines = _lines(text)
    if lines and _RANGE.fullmatch(lines[0][1]) and not _HEADER.fullmatch(lines[0][1]):
        return _from_ranges(path, lines)
    if not lines or not _HEADER.fullmatch(lines[0][1]):
        raise InputError(
            f"{path} is not a TensorRT calibration cache: its first line must be like "
            "TRT-100300-EntropyCalibration2. Give the file that the calibrator wrote."
        )
    scales: dict[str, float] = {}
    for number, line in lines[1:]:
        name, _, digits = line.rpartition(":")
        where = f"{path}, line {number}"
        if not name or not (match := _HEX.fullmatch(digits)):
            if line.lstrip().startswith("#"):
                continue
            raise InputError(
                f"{where}: {line[:100]!r} is not a tensor's name, a colon and up to 8 hexadecimal "
                "digits. Mend the line, or copy the cache again."
            )
        bits = int(match[1], 16)
        scale = struct.unpack(">f", bits.to_bytes(4, "big"))[0]
        if not math.isfinite(scale) or scale < 0:
            raise InputError(
                f"{where}: the scale of {name!r} is {scale}. Delete the line, or calibrate again."
            )
        if number == lines[-1][0] and bits and len(match[1]) < 7:  # under 1e-38: no real range
            raise InputError(f"{where}: the file ends in the middle of a scale. Copy it again.")
        if scales.setdefault(name, scale) != scale:
            raise InputError(f"{where}: {name!r} has two different scales. Delete one.")
    if not scales:
        raise InputError(f"{path} has a header and no scales. Copy it again, or calibrate again.")
    return scales


def _from_ranges(path: object, lines: list[tuple[int, str]]) -> dict[str, float]:
    scales = {}
    for number, line in lines:
        if not (match := _RANGE.fullmatch(line)) or not math.isfinite(float(match[2])):
            raise InputError(
                f"{path}, line {number}: {line[:100]!r} is not a tensor's name and a finite range, "
                "as in a table of ONNX Runtime. Delete the line, or calibrate again."
            )
        scales[match[1]] = abs(float(match[2])) / INT8.largest
    return scales


def table_header(version: str) -> str:
    """The first line that TensorRT `version` writes and expects."""
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})(?:\.([0-9]{1,2})(?:\.\w+)*)?", str(version))
    if not match or int(match[1]) < 5:
        raise InputError(
            f"--table-version {version!r} is not a TensorRT version. Write it as 10.3.0 or 8.5.2."
        )
    major, minor, patch = (int(part or 0) for part in match.groups())
    number = major * (10_000 if major >= 10 else 1000) + minor * 100 + patch
    return f"TRT-{number}-EntropyCalibration2"


def format_table(scales: Mapping[str, float], version: str) -> str:
    lines = [table_header(version)]
    for name, scale in scales.items():
        if re.search("[\r\n]", name):
            raise InputError(
                f"tensor {name!r} has a line break, which a cache cannot hold. Rename it."
            )
        lines.append(f"{name}: {struct.pack('>f', scale).hex()}")
    return "\n".join(lines) + "\n"


def _lines(text: str) -> list[tuple[int, str]]:
    """From the first line that is neither blank nor a comment."""
    lines = numbered_lines(text)
    first = next((i for i, (_, line) in enumerate(lines) if not line.startswith("#")), len(lines))
    return lines[first:]
