"""Opening any source of samples, with one pass that validates all of it before anything runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trtq.errors import InputError
from trtq.graph.signature import Feed, TensorSpec
from trtq.graph.source import FrozenInput, ModelSource
from trtq.options import DataOptions, flag_of, is_given
from trtq.samples import listing, objects
from trtq.samples.columns import NPY_MAGIC
from trtq.samples.feeds import add_feeds
from trtq.samples.json_feeds import read_feeds
from trtq.samples.matching import describe_inputs, is_number
from trtq.samples.objects import Items
from trtq.samples.preprocessing import FORMULA_OPTIONS
from trtq.samples.readers import ARRAYS, FILE_OPTIONS, IMAGES, TEXT, Reader, reader_of
from trtq.samples.reading import Reading, RunModel
from trtq.samples.store import Account, Samples, Store
from trtq.samples.text import read_error, read_text, starts_like_a_table
from trtq.samples.texts import add_texts, takes_text

__all__ = ["Samples", "open_samples"]


class FoundSamples(NamedTuple):
    """`add` reads them. `reader` is that of their kind, and `files` is empty for objects."""

    reader: Reader
    add: Callable[[Reading], Account]
    files: Sequence[Path] = ()


def open_samples(
    source: Any,
    inputs: Sequence[TensorSpec],
    options: DataOptions,
    *,
    frozen: Sequence[FrozenInput] = (),
    for_pixels: bool = False,
    model: ModelSource | None = None,
    run_model: RunModel | None = None,
    rows_interact: Callable[[Sequence[Feed]], bool] | None = None,
) -> Samples:
    """Read `source` and return its runs. Close the result, or use it in a `with` block.

    `for_pixels`: the result will take raw images, so flags may state how arrays were made.
    The last three are as in `Reading`.
    """
    if not inputs:
        raise InputError("the model has no inputs, so samples cannot feed it. Check the export.")
    for spec in inputs:
        if not is_number(spec.dtype):
            raise InputError(
                f"input {spec.name!r} is {spec}, and TensorRT takes only real numbers. Export the "
                "model without the steps that turn this input into numbers."
            )
    label = label_of(source)
    reading = Reading(Store(inputs, frozen), options, label, model, run_model, rows_interact)
    try:
        found = find_samples(source, inputs)
        stated = ("preprocess", *FORMULA_OPTIONS) if for_pixels else ()
        _refuse_options(options, label, found.reader, (*found.reader.options, *stated))
        account = found.add(reading)
        if not reading.store.count:
            raise InputError(
                f"{label} holds no samples for {describe_inputs(inputs)}. Check what made "
                "it: a file pattern may have matched nothing, or a generator may be used up."
                + (" Samples that differ from --freeze are left out." if frozen else "")
            )
        warnings, is_stream = dict.fromkeys(reading.warnings), bool(options.feedback)
        return Samples(reading.store, label, account, warnings, in_file_order=is_stream)
    except BaseException:
        reading.store.close()
        raise


def label_of(source: Any) -> str:
    is_path = isinstance(source, (str, os.PathLike))
    return os.fspath(source) if is_path else objects.describe(source)


def find_samples(source: Any, inputs: Sequence[TensorSpec]) -> FoundSamples:
    label, paths = label_of(source), (str, os.PathLike)
    if isinstance(source, (list, tuple)) and source and all(isinstance(x, paths) for x in source):
        first = source[0]
        is_a_file = not isinstance(first, str) or listing.names_a_sample(first)
        if takes_text(inputs) and not is_a_file and not os.path.isfile(first):
            return FoundSamples(TEXT, lambda reading: add_texts(list(map(str, source)), reading))
        return _in_files([Path(name) for name in source], label)
    if not isinstance(source, paths):
        return _in_objects(source, label)
    path = Path(source)
    if label and os.path.isdir(path):
        return _in_files(listing.files_in_folder(path, inputs), label)
    start = _first_bytes(path, label)
    suffix, reader = path.suffix.lower(), reader_of(path)
    if start.startswith((NPY_MAGIC, b"PK\x03\x04")):
        return _by(ARRAYS, [path])
    if suffix == ".py":
        return _in_items(lambda: objects.items_in_file(path), can_count=False)
    if suffix == ".json":
        return _in_objects(read_feeds(path), label)
    if starts_like_a_table(start):
        raise InputError(
            f"{path} is a TensorRT calibration cache: it holds scales, and samples are needed "
            "here. Give arrays or images."
        )
    if suffix in (".txt", ".lst", ".list"):
        text = read_text(path)
        if takes_text(inputs) and not listing.is_a_list(text):
            return _by(TEXT, [path])
        return _in_files(listing.files_in_list(path, text, None), label)
    if reader is not None and (reader is not TEXT or takes_text(inputs)):
        return _by(reader, [path])
    raise InputError(
        f"{path} is not a kind of data that trtq reads{'' if start else ' (it is empty)'}. Give a "
        ".npz, a .npy, a folder of those or of images or sound, a .txt list of files, texts for a "
        "model that takes token ids, Polygraphy's inputs .json, a .py with load_data(), or a "
        "TensorRT text cache, which starts with 'TRT-'. Pickles are never loaded."
    )


def _first_bytes(path: Path, label: str) -> bytes:
    if not os.path.isfile(path):
        if label == "synthetic":
            raise InputError("synthetic data is only good for timing. Give real samples here.")
        listing.require_reachable(path)
        problem = "is not a regular file" if label and os.path.exists(path) else "does not exist"
        raise InputError(f"the data {label!r} {problem}. Give the path of a file or a folder.")
    try:
        with path.open("rb") as file:
            return file.read(256)
    except OSError as error:
        raise read_error(path, error) from None


def _by(reader: Reader, files: Sequence[Path]) -> FoundSamples:
    return FoundSamples(reader, lambda reading: reader.add(files, reading), files)


def _in_files(files: Sequence[Path], label: str) -> FoundSamples:
    """A file that was named, and has no known suffix, is taken for an image."""
    examples: dict[Reader, Path] = {}
    for path in files:
        examples.setdefault(reader_of(path) or IMAGES, path)
    if len(examples) > 1:
        kinds = sorted(f"{reader.kind} ({path})" for reader, path in examples.items())
        raise InputError(f"{label} mixes {' and '.join(kinds)}. Use one kind.")
    return _by(next(iter(examples)), files)


def _in_objects(source: Any, label: str) -> FoundSamples:
    """Only what lies in memory already is gone through twice."""
    is_held = objects.is_array(source) or isinstance(source, (Mapping, list, tuple))
    return _in_items(lambda: objects.items_of(source, label), can_count=is_held)


def _in_items(items: Callable[[], Items], *, can_count: bool) -> FoundSamples:
    return FoundSamples(ARRAYS, lambda reading: add_feeds(items, reading, can_count=can_count))


def _refuse_options(
    options: DataOptions, label: str, reader: Reader, allowed: Collection[str]
) -> None:
    for name in FILE_OPTIONS:
        if is_given(options, name) and name not in allowed:
            kinds = "images, text and sound" if name == "preprocess" else "image files"
            problem = f"{flag_of(name)} applies to {kinds}, and {label} holds {reader.kind}"
            if reader is not ARRAYS:
                raise InputError(f"{problem}. Drop the flag.")
            raise InputError(
                f"{problem}, which are fed as they are. Drop the flag, and preprocess the arrays "
                "yourself."
            )
