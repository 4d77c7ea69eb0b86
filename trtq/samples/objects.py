"""Feeds from Python objects: arrays, tensors, dicts, loaders and generators."""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
import types
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtq.errors import InputError, TrtqError
from trtq.samples.columns import Column, FileColumn, MemoryColumn
from trtq.samples.matching import describe_inputs
from trtq.samples.text import read_error, read_text
from trtq.signature import TensorSpec

_END = object()


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "keys")


def describe(source: Any) -> str:
    if is_array(source):
        return "an array"
    name = type(source).__name__
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def items_of(source: Any, label: str) -> Generator[tuple[str, Any], None, None]:
    """Each feed of `source`, with words for where it is. Nothing is pulled before it is needed."""
    iterable = hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    if callable(source) and not iterable and not hasattr(source, "get_next"):
        with _users_code(label):
            source = source()
    if is_array(source) or isinstance(source, Mapping):
        yield label, source
        return
    if hasattr(source, "get_next"):  # ONNX Runtime's CalibrationDataReader
        iterator: Iterator[Any] = itertools.takewhile(bool, iter(source.get_next, _END))
    elif hasattr(source, "__iter__") or hasattr(source, "__getitem__"):
        with _users_code(label):
            iterator = iter(source)
    else:
        raise InputError(
            f"{label} gives {type(source).__name__}, not samples. Give a path, an array, a dict of "
            "arrays by input name, or an iterable of those."
        )
    for number in itertools.count(1):
        where = f"{label}, item {number}"
        with _users_code(where):
            item = next(iterator, _END)
        if item is _END:
            return
        yield where, item


def script_items(path: Path) -> Generator[tuple[str, Any], None, None]:
    """The feeds of a script's `load_data()`. The script can import the modules beside it."""
    module = types.ModuleType("trtq_data_loader")
    module.__file__ = str(path.absolute())
    folder = str(path.absolute().parent)
    try:
        code: str | bytes = path.read_bytes()
    except OSError as error:
        raise read_error(path, error) from None
    code = read_text(path) if b"\0" in code else code  # UTF-16
    sys.modules[module.__name__] = module
    sys.path.insert(0, folder)
    try:
        with _users_code(str(path)):
            exec(compile(code, module.__file__, "exec", dont_inherit=True), vars(module))
        if not callable(load_data := getattr(module, "load_data", None)):
            raise InputError(
                f"{path} defines no load_data(). Add one that yields a dict of arrays by input "
                "name for each batch."
            )
        yield from items_of(load_data, str(path))
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)


def as_feed(item: Any, inputs: Sequence[TensorSpec], where: str) -> Mapping[Any, Any]:
    """`item` by name, without its label if it is an `(input, label)` pair."""
    if isinstance(item, Mapping):
        return item
    if isinstance(item, (tuple, list)) and item and _holds_arrays(item[0]):
        if is_array(item[0]) and len(item) >= len(inputs) > 1:
            return {spec.name: value for spec, value in zip(inputs, item, strict=False)}
        if len(item) <= 2 or len({getattr(part, "shape", None) for part in item}) > 1:
            return as_feed(item[0], inputs, where)
    if len(inputs) > 1:
        raise InputError(
            f"{where} is one unnamed array, and the model has {len(inputs)} inputs: "
            f"{describe_inputs(inputs)}. Give a .npz or a dict with an array under each name."
        )
    return {inputs[0].name: item}


def as_column(value: Any, name: str, where: str) -> Column:
    if isinstance(value, FileColumn):
        return value
    try:
        if hasattr(value, "detach"):  # PyTorch, on any device
            value = value.detach().cpu()
            value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
        elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
            value = value.get()
        elif hasattr(value, "numpy"):
            value = value.numpy()
        return MemoryColumn(np.asarray(value))
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(
            f"{where}: the data for input {name!r} is not an array: {error}. Give an array of "
            "numbers; samples of different shapes go in separate feeds."
        ) from None


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return bool(value) and _holds_arrays(value[0])
    return isinstance(value, Mapping) or (is_array(value) and not isinstance(value, np.generic))


@contextlib.contextmanager
def _users_code(where: str) -> Iterator[None]:
    try:
        yield
    except (TrtqError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise InputError(
            f"{where}: the data loader raised {type(error).__name__}: {error}{place}. Mend it."
        ) from error
