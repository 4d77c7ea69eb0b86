"""The kinds of file that hold samples. A new kind is one more reader in `READERS`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtq.graph.signature import TensorSpec
from trtq.options import DataOptions, Group, declared
from trtq.samples.feeds import add_array_files
from trtq.samples.images import add_image_files
from trtq.samples.reading import Reading
from trtq.samples.sound import add_sound_files, takes_sound
from trtq.samples.store import Account
from trtq.samples.text_files import JSON_LINES_SUFFIXES
from trtq.samples.texts import add_text_files, takes_text


@dataclass(frozen=True)
class Reader:
    """`options` are those of `FILE_OPTIONS` that it heeds. In a folder, its files count as samples
    only if it `suits` the model's inputs: a detector's images often have a .txt each."""

    kind: str
    suffixes: tuple[str, ...]
    add: Callable[[Sequence[Path], Reading], Account]
    options: tuple[str, ...] = ()
    suits: Callable[[Sequence[TensorSpec]], bool] | None = None


FILE_OPTIONS = (
    "preprocess",
    *(name for name, option in declared(DataOptions).items() if option.group is Group.IMAGES),
)
IMAGES = Reader(
    "images",
    (
        *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".tga"),
    ),
    add_image_files,
    FILE_OPTIONS,
)
ARRAYS = Reader("arrays", (".npy", ".npz"), add_array_files)
SOUND = Reader(
    "sound",
    (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
    add_sound_files,
    ("preprocess",),
    takes_sound,
)
TEXT = Reader(
    "text",
    (".txt", ".tsv", ".csv", *JSON_LINES_SUFFIXES),
    add_text_files,
    ("preprocess",),
    takes_text,
)
READERS = (IMAGES, ARRAYS, SOUND, TEXT)


def reader_of(path: Path) -> Reader | None:
    return next((each for each in READERS if path.suffix.lower() in each.suffixes), None)
