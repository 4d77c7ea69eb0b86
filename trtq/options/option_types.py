"""The kinds of value that an option can take: how each is validated, and read from a flag."""

from __future__ import annotations

import argparse
import contextlib
import enum
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtq.errors import InputError, shown
from trtq.options.shapes import MAX_SIZE, parse_dims, parse_profile, parse_shapes
from trtq.system.files import as_path
from trtq.targets.target import find_target

PRESET_NAMES = ("unit", "signed", "imagenet", "yolo", "caffe", "raw")
CLASS_FOLDERS = "folders"
_MIB = {"B": 2**-20, "K": 2**-10, "M": 1, "G": 2**10}
_LARGEST = 2**63 - 1


class Repeat(enum.Enum):
    """What a flag means when it is given twice."""

    LAST_WINS = enum.auto()
    APPEND = enum.auto()
    ADD_TO_PROFILE = enum.auto()
    START_PROFILE = enum.auto()


@dataclass(frozen=True)
class OptionType:
    """`read(value, flag)` validates and normalizes. `parse` first reads a flag's text."""

    read: Callable[[Any, str], Any]
    parse: Callable[[str], Any] = str
    choices: tuple[str, ...] | None = None
    repeat: Repeat = Repeat.LAST_WINS


def number(
    kind: type,
    lowest: float = -math.inf,
    highest: float = math.inf,
    parse: Callable[[str], float] | None = None,
) -> OptionType:
    """`kind` is int or float."""
    wanted = "a whole number" if kind is int else "a number"
    if lowest > -math.inf:
        wanted += f" from {lowest:g}"
    if highest < math.inf:
        wanted += f" to {highest:.0f}"

    def read(value: Any, flag: str) -> Any:
        family = numbers.Integral if kind is int else numbers.Real
        if not isinstance(value, family) or not lowest <= _as_float(value) <= highest:
            raise InputError(f"{flag} must be {wanted}, not {shown(value)}.")
        if abs(_as_float(value)) > _LARGEST:
            raise InputError(f"{flag} must be {wanted} that fits in 64 bits, not {shown(value)}.")
        return kind(value)

    return OptionType(read, parse or kind)


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def one_of(*choices: str, parse: Callable[[str], str] = str) -> OptionType:
    def read(value: Any, flag: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise InputError(f"{flag} {shown(value)} is not one of {', '.join(choices)}.")
        return value

    return OptionType(read, parse, choices)


def several(read_one: Callable[[Any, str], Any], repeat: Repeat = Repeat.APPEND) -> OptionType:
    """A tuple. One item may be given alone."""

    def read(value: Any, flag: str) -> tuple[Any, ...]:
        is_many = isinstance(value, (Sequence, set)) and not isinstance(value, (str, bytes))
        items = value if is_many else [value]
        return tuple(read_one(item, flag) for item in items)

    return OptionType(read, repeat=repeat)


def parse_fraction(text: str) -> float:
    top, slash, bottom = text.partition("/")
    try:
        return float(top) / float(bottom) if slash else float(text)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 1 or 1/255") from None


def parse_device(text: str) -> str:
    """trtexec's --device is a GPU's number, and its 0 is the default."""
    if not text.isdigit():
        return text
    if text.strip("0"):
        raise argparse.ArgumentTypeError(
            f"it says where calibration runs, cpu or cuda. For GPU {text[:8]}, set "
            f"CUDA_VISIBLE_DEVICES={text[:8]}"
        )
    return "cpu"


def parse_mebibytes(text: str) -> float:
    """A size as trtexec writes it: MiB, or with a suffix such as K, M, G or GiB."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([KMG])(?:I?B)?|(B))?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write MiB, as in 1024, or 2G")
    return float(match[1]) * _MIB[match[2] or match[3] or "M"]


def _read_boolean(value: Any, flag: str) -> bool:
    """0, 1 and NumPy's booleans count too. Text does not: "false" would be true."""
    if getattr(value, "shape", ()) != () or value not in (False, True):
        raise InputError(f"{flag} must be True or False, not {shown(value)}.")
    return bool(value)


def _read_channels(value: Any, flag: str) -> tuple[float, ...]:
    parts = value
    if isinstance(value, str):
        parts = re.split(r"[,\s]+", value.strip("[]() "))
    elif isinstance(value, numbers.Real):
        parts = [value]
    try:
        values = tuple(map(_as_float, parts))
    except (TypeError, ValueError):
        values = ()
    if not values or not all(abs(each) <= _LARGEST for each in values):
        raise InputError(f"{flag} {shown(value)}: give one number, or one per channel with commas.")
    return values


def _read_size(value: Any, flag: str) -> tuple[int, int]:
    try:
        text = "x".join(map(str, value)) if isinstance(value, (tuple, list)) else str(value)
    except ValueError:  # too many digits
        text = ""
    match = re.fullmatch(r"([1-9]\d{0,9})(?:[xX]([1-9]\d{0,9}))?", text)
    if not match or max(int(match[1]), int(match[2] or 0)) > MAX_SIZE:
        raise InputError(
            f"{flag} {shown(value)} is not understood. Write HEIGHTxWIDTH, as in 480x640."
        )
    return int(match[1]), int(match[2] or match[1])


def _read_metric(value: Any, flag: str) -> str | Path | Callable[..., float]:
    """A kind of task stays text, unless a file has that name."""
    if callable(value) or (is_a_word(value) and not os.path.isfile(value)):
        return value
    return as_path(value, flag)


def is_a_word(value: Any) -> bool:
    return isinstance(value, str) and value.isidentifier()


def _read_labels(value: Any, flag: str) -> str | Path:
    return (
        CLASS_FOLDERS if isinstance(value, str) and value == CLASS_FOLDERS else as_path(value, flag)
    )


def _read_preprocess(value: Any, flag: str) -> str | Path:
    """Text may be a preset, a folder or a hub id. A path is always a folder."""
    path = as_path(value, flag)
    return value if isinstance(value, str) else path


def _read_target(value: Any, flag: str) -> str:
    if not isinstance(value, str):  # as a number, 10.10 would be 10.1
        raise InputError(f'{flag} must be text, such as "10.3", not {shown(value)}.')
    name = find_target(value).name
    return value if value.count(".") > 1 else name  # a table's header has the third number too


def _read_pattern(value: Any, flag: str) -> str:
    try:
        return str(value)
    except ValueError:
        raise InputError(f"{flag} must be text, not {shown(value)}.") from None


def _read_text(value: Any, flag: str) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{flag} must be text, not {shown(value)}.")
    return value


def _read_triton_version(value: Any, flag: str) -> int | str:
    if isinstance(value, str) and value == "next":
        return value
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,19}", value):
        value = int(value)
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= _LARGEST:
        raise InputError(f"{flag} must be a whole number from 1, or next, not {shown(value)}.")
    return int(value)


def _read_frozen(value: Any, flag: str) -> dict[str, Any]:
    """A mapping, or NAME=VALUE as text. A value is a number, true or false, or a list of them."""
    frozen: dict[str, Any] = {}
    for item in value if isinstance(value, (list, tuple)) else [value]:
        entries = item if isinstance(item, Mapping) else dict([_parse_assignment(item, flag)])
        for name, given in entries.items():
            plain = given.tolist() if hasattr(given, "tolist") else given
            if not _is_numeric(plain):
                raise InputError(f"{flag} needs numbers of up to 64 bits for {shown(name)}.")
            if frozen.setdefault(str(name), plain) != plain:
                raise InputError(f"{flag} gives {name!r} two values. Drop one.")
    return frozen


def _is_numeric(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_numeric, value))
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)


def _parse_assignment(text: Any, flag: str) -> tuple[str, Any]:
    name, _, written = _read_text(text, flag).rpartition("=")
    with contextlib.suppress(ValueError, RecursionError):
        values = json.loads(f"[{written.lower()}]")
        if name and values:
            return name, values[0] if len(values) == 1 else values
    raise InputError(
        f"{flag} {shown(text)} is not understood. Write NAME=VALUE, as in sr=16000, cached=true "
        "or size=480,640."
    )


def _read_feedback(value: Any, flag: str) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = ["=".join(_read_text(name, flag) for name in pair) for pair in value.items()]
    pairs: tuple[str, ...] = several(_read_text).read(value, flag)
    for pair in pairs:
        if not all(pair.partition("=")):
            raise InputError(f"{flag} {shown(pair)} is not understood. Write OUTPUT=INPUT.")
    return pairs


def _read_custom_ops(value: Any, flag: str) -> Path | Mapping[str, Any]:
    if not isinstance(value, Mapping):
        return as_path(value, flag)
    if not all(map(callable, value.values())):
        raise InputError(f"{flag} needs a function for each operator's name.")
    return value


ANYTHING = OptionType(lambda value, _: value)
BOOLEAN = OptionType(_read_boolean)
CHANNELS = OptionType(_read_channels)
DIMS = several(parse_dims, Repeat.ADD_TO_PROFILE)
CUSTOM_OPS = several(_read_custom_ops)
FEEDBACK = OptionType(_read_feedback, repeat=Repeat.APPEND)
FROZEN = OptionType(_read_frozen, repeat=Repeat.APPEND)
LABELS = OptionType(_read_labels)
METRIC = OptionType(_read_metric)
PATH = OptionType(as_path)
PATHS = several(as_path)
PATTERNS = several(_read_pattern)
PREPROCESS = OptionType(_read_preprocess)
PROFILES = several(parse_profile, Repeat.START_PROFILE)
SHAPES = OptionType(parse_shapes, repeat=Repeat.ADD_TO_PROFILE)
SIZE = OptionType(_read_size)
TARGET = OptionType(_read_target)
TEXT = OptionType(_read_text)
TRITON_VERSION = OptionType(_read_triton_version)
