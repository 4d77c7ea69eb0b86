"""Feeds from Python objects: arrays, tensors, dicts, loaders and generators."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import TensorSpec
from trtq.samples.columns import Column, FileColumn, MemoryColumn
from trtq.samples.json_feeds import read_feeds
from trtq.samples.matching import describe_inputs
from trtq.samples.scripts import importing_beside, load_function, users_code

Items = Generator[tuple[str | Path, Any], None, None]  # each feed, after its file or its name
_END = object()


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "keys")


def describe(source: Any) -> str:
    if is_array(source):
        return "an array"
    name = type(source).__name__
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def items_of(source: Any, label: str) -> Items:
    """Each feed of `source`, with words for where it is. Nothing is pulled before it is needed."""
    iterable = hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    if callable(source) and not iterable and not hasattr(source, "get_next"):
        with users_code(label):
            source = source()
    if is_array(source) or isinstance(source, Mapping):
        yield label, source
        return
    if hasattr(source, "get_next"):  # ONNX Runtime's CalibrationDataReader
        iterator: Iterator[Any] = itertools.takewhile(bool, iter(source.get_next, _END))
    elif hasattr(source, "__iter__") or hasattr(source, "__getitem__"):
        with users_code(label):
            iterator = iter(source)
    else:
        raise InputError(
            f"{label} gives {type(source).__name__}, not samples. Give a path, an array, a dict of "
            "arrays by input name, or an iterable of those."
        )
    for number in itertools.count(1):
        where = f"{label}, item {number}"
        with users_code(where):
            item = next(iterator, _END)
        if item is _END:
            return
        yield where, item


def items_in_file(path: Path) -> Items:
    """The feeds of Polygraphy's .json, or of a script's `load_data()`."""
    if path.suffix.lower() == ".json":
        yield from items_of(read_feeds(path), str(path))
        return
    with importing_beside(path):  # a generator imports as it goes
        yield from items_of(load_function(path, "load_data"), str(path))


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
