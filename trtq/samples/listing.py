"""Which files a folder or a list of files stands for."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtq.errors import InputError
from trtq.graph.signature import TensorSpec
from trtq.samples.readers import ARRAYS, IMAGES, READERS, SOUND, TEXT, reader_of
from trtq.samples.text import numbered_lines, read_error
from trtq.system.progress import warn

_CLUTTER = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAYS.suffixes


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGES.suffixes


def require_reachable(path: Path) -> None:
    """What lies in a folder that may not be entered would otherwise look missing."""
    try:
        path.stat()
    except PermissionError as error:
        raise read_error(path, error) from None
    except (OSError, ValueError):
        return


def files_in_folder(
    folder: Path, inputs: Sequence[TensorSpec] | None = None, *, quiet: bool = False
) -> list[Path]:
    """Those of the kind that there are most of, among the kinds that could feed `inputs`.

    Text comes last, since any folder may have a note or a list.
    """
    found = list(_walk(folder, set()))
    counts = Counter(map(reader_of, found))
    kinds = [x for x in READERS if counts[x] and (inputs is None or not x.suits or x.suits(inputs))]
    kinds = [x for x in kinds if x is not TEXT] or kinds or [x for x in (SOUND,) if counts[x]]
    if not kinds:
        raise InputError(
            f"{folder} holds no samples: no images (.png, .jpg, ...), no sound (.wav, .flac) and "
            "no .npy or .npz files. Check the path."
        )
    reader = max(kinds, key=lambda each: counts[each])
    if reader is IMAGES and counts[IMAGES] == counts[ARRAYS]:
        raise InputError(
            f"{folder} holds as many images as arrays, so it is not clear which are the samples. "
            "Separate them, or name the samples in a .txt list."
        )
    if not quiet and (stray := sorted(path for path in found if reader_of(path) is not reader)):
        names = ", ".join(path.name for path in stray[:3])
        if len(stray) > 3:
            names += ", ..."
        warn(f"skipped {len(stray)} file(s) in {folder} that are not {reader.kind}: {names}")
    return [path for path in found if reader_of(path) is reader]


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    seen.add(os.path.realpath(folder))
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: _natural(entry.name))
    except OSError as error:
        raise read_error(folder, error) from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        require_reachable(Path(entry))
        if os.path.isdir(entry):
            if os.path.realpath(entry) not in seen:
                yield from _walk(Path(entry), seen)
        elif os.path.isfile(entry) or not os.path.exists(entry):  # a broken link gets its error
            yield Path(entry)


def _natural(name: str) -> tuple[list[str], str]:
    """Sorts 2.png before 10.png."""
    parts = re.split(r"([0-9]+)", name.lower())
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(parts)], name


def names_a_sample(line: str) -> bool:
    """Whether a line ends as the name of a file of arrays, of an image or of sound does."""
    suffixes = (*ARRAYS.suffixes, *IMAGES.suffixes, *SOUND.suffixes)
    return any(spelling.lower().endswith(suffixes) for spelling in _spellings(line))


def is_a_list(text: str) -> bool:
    """Whether most of its first lines name files, and are no sentences."""
    lines = [line for _, line in numbered_lines(text[:20_000]) if not line.lstrip().startswith("#")]
    return 2 * sum(map(names_a_sample, lines)) > len(lines)


def files_in_list(path: Path, text: str, limit: int | None) -> list[Path]:
    """The files that a list names, one a line, relative to the list or else the current folder."""
    files: list[Path] = []
    for number, line in numbered_lines(text):
        if len(files) == limit:
            break
        places = (base / name for name in _spellings(line) for base in (path.parent, Path()))
        if found := next(filter(os.path.isfile, places), None):
            files.append(found)
        elif not line.lstrip().startswith("#"):
            require_reachable(path.parent / line.strip())
            raise InputError(
                f"{path}, line {number}: there is no file {line.strip()[:200]!r}. Write one path a "
                "line, absolute or relative to the list."
            )
    if not files:
        raise InputError(f"{path} lists no files. Write one image, sound, .npy or .npz a line.")
    return files


def _spellings(line: str) -> Iterator[str]:
    """A line as it is, then without quotes, a class label after it, or Windows's separators."""
    bare = line.strip()
    for name in (bare, re.sub(r"(?:[\s,;]+-?\d+)?[\s,;]*$", "", bare[:4096])):
        for spelling in (name, name.strip("\"'")):
            yield spelling
            yield os.path.expanduser(spelling.replace("\\", "/").replace("\0", "?"))
