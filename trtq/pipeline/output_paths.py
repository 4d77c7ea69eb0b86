"""The files that a run reads, which none of its outputs may replace."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from trtq.errors import InputError
from trtq.samples import listing
from trtq.samples.text import read_text

_LIST_SUFFIXES = (".txt", ".lst", ".list")


def paths_among(values: Iterable[object]) -> list[Path]:
    """A model or samples may also be objects in memory."""
    return [Path(each) for each in values if isinstance(each, (str, os.PathLike))]


def data_files(data: object, outputs: Sequence[Path], limit: int | None) -> list[Path]:
    """The files behind `data`, as far as `outputs` could be among them.

    An output that would become a sample of the next run counts too.
    """
    if isinstance(data, (list, tuple)):
        return paths_among(data)
    if not isinstance(data, (str, os.PathLike)):
        return []
    path = Path(data)
    found = [path]
    could_clash = any(map(os.path.exists, outputs))  # or else a long listing is saved
    with contextlib.suppress(InputError):  # reading the samples will say what is wrong with them
        if os.path.isdir(path):
            found += [each for each in outputs if _would_be_a_sample(each, path)]
            found += listing.files_in_folder(path, quiet=True) if could_clash else []
        elif could_clash and path.suffix.lower() in _LIST_SUFFIXES:
            text = read_text(path)
            found += listing.files_in_list(path, text, limit)
            found += listing.files_in_list(path, text, None) if limit else []
    return found


def _would_be_a_sample(output: Path, folder: Path) -> bool:
    is_inside = Path(os.path.realpath(output)).is_relative_to(os.path.realpath(folder))
    return is_inside and (listing.is_array_file(output) or listing.is_image_file(output))
