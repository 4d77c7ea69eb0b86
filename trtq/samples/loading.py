"""Opening any source of samples, with one pass that validates all of it before anything runs."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import Array, Shape, TensorSpec
from trtq.graph.source import FrozenInput
from trtq.options import DataOptions, Group, declared, flag_of, is_given
from trtq.samples import listing, objects
from trtq.samples.batching import cut_arrays
from trtq.samples.columns import NPY_MAGIC, Piece, open_array_file
from trtq.samples.json_feeds import read_feeds
from trtq.samples.limits import MAX_SAMPLE_BYTES, MAX_SAMPLES
from trtq.samples.matching import check_type, describe_inputs, is_float, is_number, match_names
from trtq.samples.pixels import FORMULA_OPTIONS
from trtq.samples.provenance import Provenance
from trtq.samples.store import Samples, Store, too_many
from trtq.samples.text import read_error, read_text, starts_like_a_table
from trtq.system.progress import Progress, warn

__all__ = ["Samples", "open_samples"]

log = logging.getLogger("trtq")

_Items = Generator[tuple[str | Path, Any], None, None]
_MANY_FEEDS = 10_000


def open_samples(
    source: Any,
    inputs: Sequence[TensorSpec],
    options: DataOptions,
    *,
    frozen: Sequence[FrozenInput] = (),
    for_pixels: bool = False,
) -> Samples:
    """Read `source` once and return its runs. Close the result, or use it in a `with` block.

    `for_pixels`: the result will take raw images, so flags may state how arrays were made.
    """
    if not inputs:
        raise InputError("the model has no inputs, so samples cannot feed it. Check the export.")
    for spec in inputs:
        if not is_number(spec.dtype):
            raise InputError(
                f"input {spec.name!r} is {spec}, and TensorRT takes only real numbers. Export the "
                "model without the steps that turn this input into numbers."
            )
    is_path = isinstance(source, (str, os.PathLike))
    description = os.fspath(source) if is_path else objects.describe(source)
    warnings: list[str] = []
    store = Store(inputs, frozen)
    try:
        found = _resolve(source, description, options.samples)
        preprocessing = None
        if isinstance(found, list):
            preprocessing = _add_images(found[: options.samples], store, options, warnings)
        else:
            with contextlib.closing(found):
                _refuse_image_options(options, description, FORMULA_OPTIONS if for_pixels else ())
                _add_feeds(found, store, options, warnings)
        if not store.count:
            raise InputError(
                f"{description} holds no samples for {describe_inputs(inputs)}. Check what made "
                "it: a file pattern may have matched nothing, or a generator may be used up."
                + (" Samples that differ from --freeze are left out." if frozen else "")
            )
        unique, is_stream = dict.fromkeys(warnings), bool(options.feedback)
        return Samples(store, description, preprocessing, unique, in_file_order=is_stream)
    except BaseException:
        store.close()
        raise


def _resolve(source: Any, label: str, limit: int | None) -> list[Path] | _Items:
    """The image files that `source` stands for, or else its feeds."""
    paths = (str, os.PathLike)
    if isinstance(source, (list, tuple)) and source and all(isinstance(x, paths) for x in source):
        return _from_files([Path(name) for name in source], label)
    if not isinstance(source, paths):
        return objects.items_of(source, label)
    path = Path(source)
    if label and os.path.isdir(path):
        return _from_files(listing.files_in_folder(path), label)
    start = _first_bytes(path, label)
    suffix = path.suffix.lower()
    if listing.is_array_file(path) or start.startswith((NPY_MAGIC, b"PK\x03\x04")):
        return _array_items([path])
    if listing.is_image_file(path):
        return [path]
    if suffix == ".py":
        return objects.script_items(path)
    if suffix == ".json":
        return objects.items_of(read_feeds(path), label)
    if starts_like_a_table(start):
        raise InputError(
            f"{path} is a TensorRT calibration cache: it holds scales, and samples are needed "
            "here. Give arrays or images."
        )
    if suffix in (".txt", ".lst", ".list"):
        return _from_files(listing.files_in_list(path, read_text(path), limit), label)
    raise InputError(
        f"{path} is not a kind of data that trtq reads{'' if start else ' (it is empty)'}. Give a "
        ".npz, a .npy, a folder of those or of images, a .txt list of files, Polygraphy's inputs "
        ".json, a .py with load_data(), or a TensorRT text cache, which starts with 'TRT-'. "
        "Pickles are never loaded."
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


def _from_files(files: list[Path], label: str) -> list[Path] | _Items:
    arrays = list(filter(listing.is_array_file, files))
    if arrays and len(arrays) < len(files):
        other = next(path for path in files if not listing.is_array_file(path))
        raise InputError(f"{label} mixes arrays ({arrays[0]}) and images ({other}). Use one kind.")
    return _array_items(files) if arrays else files


def _array_items(files: list[Path]) -> _Items:
    for path in files:
        with open_array_file(path) as arrays:
            yield path, arrays


def _refuse_image_options(options: DataOptions, label: str, allowed: Sequence[str]) -> None:
    for name, option in declared(options).items():
        if option.group is Group.IMAGES and is_given(options, name) and name not in allowed:
            raise InputError(
                f"{flag_of(name)} applies to image files, and {label} holds arrays, which are fed "
                "as they are. Drop the flag, and preprocess the arrays yourself."
            )


def _add_images(paths: list[Path], store: Store, options: DataOptions, warnings: list[str]) -> str:
    from trtq.samples.images import ImageReader

    if len(paths) > MAX_SAMPLES:
        raise too_many(str(paths[0].parent))
    reader = ImageReader(store.inputs, options, paths[0])
    store.prepare, seen = reader.normalize, _Extremes()
    progress = Progress("Reading images", len(paths), "--samples N would shorten it.")
    with progress, contextlib.closing(reader.decode_all(paths)) as images:
        for index, (path, (pixels, placement)) in enumerate(zip(paths, images, strict=True)):
            _check_size(store.inputs[0], pixels.shape, reader.batch, 4, str(path))
            pieces = [Piece(pixels), *(None for _ in store.frozen)]
            origin = Provenance(str(path), path, index, placement)
            seen.update(*store.add(pieces, reader.batch, True, origin).values())
            progress.advance()
    if max(options.mean or (0,)) > 255 * abs(reader.scale) + 1:
        warnings.append(
            "--mean is larger than any scaled pixel. If it is meant for pixels of 0 to 255, add "
            "--pixel-scale 1."
        )
    if reader.float_images and options.pixel_scale is None and reader.scale != 1:
        warnings.append(
            f"{len(reader.float_images)} image(s) hold floats, which were divided by 255 as 8-bit "
            "pixels are. If they are scaled already, add --pixel-scale 1; if not, "
            "--pixel-scale 1/255."
        )
    return reader.describe(seen.lowest, seen.highest)


def _add_feeds(items: _Items, store: Store, options: DataOptions, warnings: list[str]) -> None:
    pictures = {spec.name: _Extremes() for spec in store.inputs if _takes_float_images(spec)}
    unused: dict[Any, None] = {}
    given = 0
    for number, (source, item) in enumerate(items, 1):
        where, file = str(source), source if isinstance(source, Path) else None
        if number > MAX_SAMPLES:
            raise too_many(where)
        if number == _MANY_FEEDS and options.samples is None:
            log.warning("%s: still reading. If the data has no end, pass --samples N.", where)
        feed = objects.as_feed(item, store.inputs, where)
        frozen = [each for each in store.frozen if each.spec.name in feed]
        inputs = [*store.inputs, *(each.spec for each in frozen)]
        keys = match_names(feed.keys(), store.inputs, where) + [each.spec.name for each in frozen]
        unused.update((key, None) for key in feed if key not in keys)
        columns = [objects.as_column(feed[key], key, where) for key in keys]
        for spec, column in zip(inputs, columns, strict=True):
            check_type(column.dtype, spec, where)
        cut = cut_arrays(inputs, [column.shape for column in columns], options.wanted_shapes, where)
        if not cut.count:
            continue
        limit = options.samples or MAX_SAMPLES + 1
        limit += 0 if cut.regroup else -limit % cut.per_run  # a run that stays together
        if store.count + min(cut.count, limit - store.count) > MAX_SAMPLES:
            raise too_many(where)
        count = cut.count if frozen else min(cut.count, limit - store.count)  # some may be left out
        with contextlib.ExitStack() as stack:
            streams = []
            for index, (column, shape) in enumerate(zip(columns, cut.shapes, strict=True)):
                _check_size(inputs[index], shape, cut.per_run, column.dtype.itemsize, where)
                once = index in cut.repeated
                stream = column.pieces(shape, 1 if once else count)
                stack.callback(stream.close)
                streams.append(itertools.repeat(next(stream), count) if once else stream)
            for row, pieces in enumerate(zip(*streams, strict=True)):
                place = f"{where}, sample {row}" if cut.count > 1 else where
                sample = {spec.name: piece for spec, piece in zip(inputs, pieces, strict=True)}
                if not _suits_frozen_inputs(sample, row, frozen, warnings):
                    continue
                by_column = [sample.get(spec.name) for spec in store.columns]
                values = store.add(
                    by_column, cut.per_run, cut.regroup, Provenance(place, file, given + row)
                )
                for name, extremes in pictures.items():
                    extremes.update(values[name])
                if store.count >= limit:
                    break
        given += cut.count
        if store.count >= limit:
            break
    if unused:
        names = ", ".join(map(repr, list(unused)[:5]))
        warn(f"ignored data under {names}: the model has no such input")
    for name, seen in pictures.items():
        if seen.lowest >= 0 and 100 <= seen.highest <= 255:
            warnings.append(
                f"the data for input {name!r} runs from {seen.lowest:g} to "
                f"{seen.highest:g}, like raw pixels of 0 to 255. If the model expects normalized "
                "values, the scales will be wrong: preprocess as you do for inference."
            )


def _suits_frozen_inputs(
    sample: Mapping[str, Piece], row: int, frozen: Sequence[FrozenInput], warnings: list[str]
) -> bool:
    """Data for another value of a frozen input is for a branch that is gone."""
    for each in frozen:
        name, values = each.spec.name, sample[each.spec.name].array
        wanted = np.roll(each.value, -row * values.size)  # it may hold a whole batch
        are_equal = np.isclose(values.ravel(), np.resize(wanted, values.size))
        if are_equal.all():
            continue
        if not are_equal.any():
            warnings.append(f"samples whose {name!r} is not what --freeze says were left out")
            return False
        warnings.append(
            f"in some samples, part of {name!r} is not what --freeze says. The result ignores "
            "that, which counts as error"
        )
    return True


def _takes_float_images(spec: TensorSpec) -> bool:
    shape = spec.shape or ()
    return is_float(spec.dtype) and len(shape) >= 3 and bool({shape[-3], shape[-1]} & {1, 3, 4})


def _check_size(spec: TensorSpec, shape: Shape, per_run: int, itemsize: int, where: str) -> None:
    size = math.prod(shape) * per_run * max(itemsize, spec.dtype.itemsize)
    if size > MAX_SAMPLE_BYTES or per_run > MAX_SAMPLES:
        raise InputError(
            f"{where}: one run of input {spec.name!r} would be {per_run:,} of {list(shape)}, over "
            f"the limit of {MAX_SAMPLE_BYTES >> 30} GiB. Use smaller samples or a smaller batch."
        )


class _Extremes:
    def __init__(self) -> None:
        self.lowest, self.highest = math.inf, -math.inf

    def update(self, values: Array) -> None:
        if values.size:
            self.lowest = min(self.lowest, float(values.min()))
            self.highest = max(self.highest, float(values.max()))
