"""`--config FILE.toml`: options named as their flags are, with paths relative to the file.

A key at the top serves every command that has that option. A table named after a command holds
what only that one gets, and overrules the top.
"""

from __future__ import annotations

import argparse
import difflib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtq.errors import InputError
from trtq.options import (
    BenchOptions,
    BuildOptions,
    CompareOptions,
    Option,
    QuantizeOptions,
    declared,
    flag_of,
)
from trtq.options import option_types as types
from trtq.options.shapes import SHAPE_FIELDS
from trtq.samples.text import decode, read_error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MOST_BYTES = 1 << 20
_OPTIONS_OF: dict[str, type] = {
    "build": BuildOptions,
    "quantize": QuantizeOptions,
    "calibrate": QuantizeOptions,
    "compare": CompareOptions,
    "bench": BenchOptions,
}
# Flags that are arguments of a command's function, and no options.
_ARGUMENTS_OF = {
    "build": {"output": types.PATH},
    "quantize": {"output": types.PATH},
    "calibrate": {"export_table": types.PATH, "table_version": types.TEXT},
}
_COMMAND_LINE_ONLY = ("config", "json", "quiet", "verbose", "model", "data")
_GUARD = ("min_sqnr", "metric", "max_drop")
_STEERING = tuple(name for name, option in declared(BuildOptions).items() if option.steering)
_FORMATS = ("int8", "fp8", "int4")
_BY_NAME = ("dims", "profile")
# Besides its own key, a flag overrules those in the file that it could not be combined with.
_OVERRULES = {
    "fast": _GUARD,
    "min_sqnr": ("fast",),
    "metric": ("fast",),
    "plan": ("method",),
    "io": ("io_tensors",),
    "implicit": (*_STEERING, "max_drop"),
    "shapes": (*SHAPE_FIELDS, *_BY_NAME),
    "opt_shapes": ("shapes", *_BY_NAME),
    **dict.fromkeys(("min_shapes", "max_shapes"), _BY_NAME),
    **dict.fromkeys(_BY_NAME, (*SHAPE_FIELDS, *_BY_NAME)),
}


def with_config(path: Path, command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that were `given`, and those of the file that they leave standing."""
    found = read_config(path, command)
    given = {name: value for name, value in given.items() if value is not None}
    overruled: set[str] = set()
    for name in (name for name in _OVERRULES if _is_set(given.get(name, False))):
        overruled.update(_OVERRULES[name])
    overruled |= _other_formats(given)
    wants_fp16 = given.get("fp16") and not _names_a_format(given)
    if command == "build" and (wants_fp16 or not _names_a_format(found | given)):
        # What steers quantization is there for the other commands.
        is_fp16 = (found | given).get("fp16")
        overruled |= {"int8", *(name for name in _STEERING if is_fp16 and name not in _GUARD)}
        overruled |= {"implicit", "baseline"} if wants_fp16 else set()
    return {name: value for name, value in found.items() if name not in overruled} | given


def _names_a_format(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) for name in _FORMATS)


def _other_formats(keywords: Mapping[str, Any]) -> set[str]:
    """The keys that give way to a format in `keywords`. Formats are chosen together, so --fp8
    beside a file's `int8` does not mean both."""
    if not _names_a_format(keywords):
        return set()
    keys = {*_FORMATS, "fp16"}
    if not keywords.get("int4"):
        keys.add("block_size")
    if keywords.get("fp8") or keywords.get("int4"):
        keys.add("implicit")
    return keys


def _is_set(value: object) -> bool:
    return value is not False and not (isinstance(value, (tuple, list, dict)) and not value)


def read_config(path: Path, command: str) -> dict[str, Any]:
    """The keywords for `command`. All of the file is checked, whichever command reads it."""
    data = _parse(path)
    try:
        tables = {name: data.pop(name) for name in _OPTIONS_OF if isinstance(data.get(name), dict)}
        shared = _read_table(data, list(_OPTIONS_OF), path.parent)
        own = {name: _read_table(table, [name], path.parent) for name, table in tables.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if "output" in shared:  # an engine's name is of no use to `quantize`, nor a model's to `build`
        is_model = shared["output"].suffix.lower() == ".onnx"
        if is_model != (command == "quantize"):
            del shared["output"]
    if command == "bench":  # the shared ones say what to build, and may be ranges of several
        shared = {name: value for name, value in shared.items() if name not in ("shapes", "dims")}
    its_own = own.get(command, {})
    known = _types_of(command).keys() - _other_formats(its_own)
    return {name: value for name, value in shared.items() if name in known} | its_own


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise read_error(path, error) from None
    text = decode(content[:_MOST_BYTES]).lstrip("\ufeff")
    if len(content) > _MOST_BYTES or (content.strip(b"\xef\xbb\xbf\xff\xfe") and not text):
        raise InputError(f"--config {path} is not a TOML file of options. Check the path.")
    try:
        return dict(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {str(error)[:200]}. Write lines such as min-sqnr = 20 and "
            "calib = 'images', where single quotes keep a backslash as it is."
        ) from None


def _types_of(command: str) -> dict[str, types.OptionType]:
    options = {name: option.type for name, option in declared(_OPTIONS_OF[command]).items()}
    return options | _ARGUMENTS_OF.get(command, {})


def _read_table(table: Mapping[str, Any], commands: list[str], folder: Path) -> dict[str, Any]:
    known = {name: kind for command in commands for name, kind in _types_of(command).items()}
    names = _spellings(known, declared(BuildOptions))
    values: dict[str, Any] = {}
    for key, value in table.items():
        spelling = key.lstrip("-").replace("_", "-")
        if spelling in _COMMAND_LINE_ONLY:
            raise InputError(f"{key!r} can only be given on the command line.")
        if spelling not in names:
            close = difflib.get_close_matches(spelling, names, 1)
            where = f" in [{commands[0]}]" if len(commands) == 1 else ""
            hint = f"Did you mean {close[0]!r}?" if close else "Keys are named as the flags are."
            raise InputError(f"unknown option {key[:80]!r}{where}. {hint}")
        name, is_negated = names[spelling]
        if name in values:
            raise InputError(f"{flag_of(name)} is given twice, the second time as {key!r}.")
        value = _read_value(value, known[name], key, folder)
        values[name] = not value if is_negated else value
    return values


def _spellings(
    known: Mapping[str, types.OptionType], options: Mapping[str, Option]
) -> dict[str, tuple[str, bool]]:
    """Each key's option, and whether the key turns it off."""
    names = {}
    for name, kind in known.items():
        plain = flag_of(name).lstrip("-")
        names[plain] = name, False
        is_on = kind is types.BOOLEAN and getattr(BuildOptions, name)
        if is_on:
            names[f"no-{plain}"] = name, True
        for alias in options[name].aliases if name in options else ():
            names[alias.lstrip("-")] = name, bool(is_on)
    return names


def _read_value(value: Any, kind: types.OptionType, key: str, folder: Path) -> Any:
    """Stricter than a Python keyword, since TOML has types of its own."""
    items = value if isinstance(value, list) else [value]
    if kind is types.BOOLEAN and not isinstance(value, bool):
        raise InputError(f"{key} must be true or false, with no quotes.")
    if kind is not types.BOOLEAN and any(isinstance(item, bool) for item in items):
        raise InputError(f"{key} takes a value, not true or false.")
    names_files = kind in (types.PATH, types.PATHS, types.METRIC, types.ANYTHING, types.CUSTOM_OPS)
    if kind is types.LABELS:
        names_files = value != types.CLASS_FOLDERS
    elif kind is types.PREPROCESS and isinstance(value, str) and value not in types.PRESET_NAMES:
        names_files = os.path.exists(folder / os.path.expanduser(value))  # or else it is a hub id
    if names_files or kind is types.PATTERNS:
        if not all(isinstance(item, str) and item for item in items):
            raise InputError(f"{key} must be text in quotes, not {types.shown(value)}.")
    elif isinstance(value, str) and kind.parse not in (int, float):
        try:
            value = kind.parse(value)
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise InputError(f"{key}: {error}.") from None
    is_task = kind is types.METRIC and types.is_a_word(value) and not (folder / value).is_file()
    is_word = is_task or (kind is types.ANYTHING and value == "synthetic")
    if names_files and not is_word:
        paths = [folder / os.path.expanduser(types.as_path(item, key)) for item in items]
        value = paths if isinstance(value, list) else paths[0]
    return kind.read(value, key)
