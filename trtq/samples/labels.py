"""--labels: each sample's class, or its image in a COCO file."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import itertools
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trtq.errors import InputError
from trtq.graph.source import ModelSource, metadata_of
from trtq.options.option_types import CLASS_FOLDERS
from trtq.samples.label_files import LabelRow, read_label_rows
from trtq.samples.processors import read_settings
from trtq.samples.provenance import Provenance
from trtq.samples.store import Samples
from trtq.system.progress import warn

T = TypeVar("T")
_ByRun = Sequence[Sequence[int | None]]


@dataclass(frozen=True)
class ClassLabels:
    """`digest` is of the class of each row, however the file spells it."""

    by_run: _ByRun
    digest: str

    def classes_in(self, run: int) -> list[int | None]:
        """None for a row that only fills the batch, or has no label."""
        return list(self.by_run[run])


@dataclass(frozen=True)
class CocoLabels:
    by_run: _ByRun
    dataset: dict[str, Any]
    digest: str

    def image_ids_in(self, run: int) -> list[int | None]:
        """None for a row that only fills the batch, or whose image the file lacks."""
        return list(self.by_run[run])


def read_labels(
    given: Path | str, samples: Samples, class_names: Mapping[int, str] | None
) -> ClassLabels | CocoLabels:
    """`class_names` are the model's own, by index."""
    origins = [x for run in range(len(samples)) for x in samples.provenances_in(run) if x]
    files = _Files(each.file for each in origins if each.file)
    if isinstance(given, str) and given == CLASS_FOLDERS:
        rows, names = _from_folders(files.paths, samples)
        indices = _indices_of(names, class_names)
        by_file = {file: indices[name] for file, name in rows.items()}
        found = {x: by_file[x.file] for x in origins if x.file}
    elif not os.path.isfile(path := Path(given)):
        raise InputError(
            f"--labels {given}: there is no such file. Give a CSV of file and class, a list of "
            f"classes, a COCO JSON, or the word {CLASS_FOLDERS}."
        )
    elif path.suffix.lower() == ".json":
        return _coco(path, samples, origins, files)
    else:
        found = _classes(path, samples, origins, files, class_names)
    by_run = _by_run(found, samples, origins, str(given))
    return ClassLabels(by_run, _digest(by_run))


def class_names_of(source: ModelSource) -> dict[int, str] | None:
    """Ultralytics' `names`, or `id2label` or timm's `label_names` in the config.json beside it."""
    found: list[Any] = []
    with contextlib.suppress(KeyError, SyntaxError, ValueError, TypeError, RecursionError):
        found.append(ast.literal_eval(metadata_of(source)["names"]))
    for folder in source.folders:
        config = read_settings(folder / "config.json")
        found += [config.get("id2label"), config.get("label_names")]
    for names in found:
        names = dict(enumerate(names)) if isinstance(names, list) else names
        if names and isinstance(names, dict) and all(str(key).isdecimal() for key in names):
            return {int(key): str(name) for key, name in names.items()}
    return None


class _Files:
    """Finds the samples' files by a name: with any of their folders, with or without a suffix."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(dict.fromkeys(paths))
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            for name in {_folded(path.name), _folded(path.stem)}:
                self._by_name[name].append(path)

    def has(self, written: str) -> bool:
        return bool(written) and self._parts(written)[-1] in self._by_name

    def assign(self, entries: Iterable[tuple[str, T, str]]) -> dict[Path, T]:
        """Each entry is a name, a value, and where it stands. The most folders in common win."""
        best: dict[Path, tuple[int, T, str]] = {}
        clashes: dict[Path, str] = {}
        for written, value, where in entries:
            parts = self._parts(written)
            depths = {x: self._depth(x, parts) for x in self._by_name.get(parts[-1], ())}
            nearest = [path for path, depth in depths.items() if depth == max(depths.values())]
            for path in nearest:
                depth, earlier, place = best.get(path, (-1, value, where))
                if depths[path] > depth:
                    best[path] = (depths[path], value, where)
                    clashes.pop(path, None)
                    if len(nearest) > 1:
                        clashes[path] = (
                            f"{where}: {written!r} could be {nearest[0]} or {nearest[1]}"
                        )
                elif depths[path] == depth and earlier != value:
                    clashes[path] = f"{where}: {path} has another label at {place}"
        for clash in clashes.values():
            raise InputError(f"{clash}. Name each file once, with its folder.")
        return {path: value for path, (_, value, _) in best.items()}

    @staticmethod
    def _parts(written: str) -> list[str]:
        return [part for part in re.split(r"[/\\]", _folded(written)) if part != "."] or [""]

    @staticmethod
    def _depth(path: Path, parts: Sequence[str]) -> int:
        own = [_folded(part) for part in reversed(Path(os.path.abspath(path)).parts[:-1])]
        are_same = (a == b for a, b in zip(own, parts[-2::-1], strict=False))
        return sum(itertools.takewhile(bool, are_same))


def _classes(
    path: Path,
    samples: Samples,
    origins: Sequence[Provenance],
    files: _Files,
    class_names: Mapping[int, str] | None,
) -> dict[Provenance, int]:
    is_text = samples.account.kind == "text"  # whose files hold many samples each
    rows = read_label_rows(path, lambda cell: not is_text and files.has(cell))
    indices = _indices_of({row.name: row.where for row in reversed(rows)}, class_names)
    if rows and rows[0].file is not None:
        by_file = files.assign((row.file or "", indices[row.name], row.where) for row in rows)
        return {x: by_file[x.file] for x in origins if x.file in by_file}
    _require_one_each(path, rows, samples, origins)
    return {x: indices[rows[x.place].name] for x in origins if x.place is not None}


def _require_one_each(
    path: Path, rows: Sequence[LabelRow], samples: Samples, origins: Sequence[Provenance]
) -> None:
    total, reached = samples.account.total, 1 + max(each.place or 0 for each in origins)
    if len(rows) < reached or total not in (None, len(rows)):
        raise InputError(
            f"{path} has {len(rows):,} classes, and {samples.description} has "
            f"{total or reached:,} samples. Give one class for each, in their order, or a file "
            "and its class on each line."
        )


def _from_folders(
    files: Sequence[Path], samples: Samples
) -> tuple[dict[Path, str], dict[str, str]]:
    """Each file's class, and where each class is. Those that no sample has count in the order."""
    folders = {file: Path(os.path.abspath(file)).parent for file in files}
    while len({x.name for x in folders.values()}) == 1 < len(set(folders.values())):
        folders = {file: folder.parent for file, folder in folders.items()}  # CLASS/images/FILE
    if not folders or Path(os.path.abspath(samples.description)) in folders.values():
        raise InputError(
            f"--labels {CLASS_FOLDERS}: the samples of {samples.description} do not all lie in a "
            "subfolder of their class. Move them, or give a CSV of file and class."
        )
    places = {
        entry.name: str(entry)
        for parent in {folder.parent for folder in folders.values()}
        for entry in parent.iterdir()
        if os.path.isdir(entry) and not entry.name.startswith((".", "__", "@"))
    }
    places |= {folder.name: str(folder) for folder in folders.values()}
    return {file: folder.name for file, folder in folders.items()}, places


def _indices_of(places: Mapping[str, str], known: Mapping[int, str] | None) -> dict[str, int]:
    """By the model's names, else as numbers, else in sorted order. `places` say where each is."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, name in (known or {}).items():
        whole[_plain(name)].add(index)
        for synonym in name.split(","):
            synonyms[_plain(synonym)].add(index)
    named = {name: whole.get(_plain(name)) or synonyms.get(_plain(name)) for name in places}
    numbers = {name: number for name in places if (number := _whole_number(name)) is not None}
    are_numbers = len(numbers) == len(places) and not all(named.values())
    if any(named.values()) and not are_numbers:
        for name, indices in named.items():
            if not indices or len(indices) > 1:
                problem = "several classes" if indices else "no class"
                raise InputError(
                    f"{places[name]}: the model has {problem} called {name!r}. Write the model's "
                    "own name for it, or give all classes as numbers."
                )
        return {name: min(indices or ()) for name, indices in named.items()}
    if are_numbers:
        for name, number in numbers.items():
            if number < 0 or (known and number > max(known)):
                most = f" to {max(known)}" if known else ""
                raise InputError(f"{places[name]}: {name} is no class. They count from 0{most}.")
        return numbers
    if 2 * len(numbers) > len(places):
        name = next(name for name in places if name not in numbers)
        raise InputError(f"{places[name]}: {name!r} is no whole number, as the other classes are.")
    if known and len(known) != len(places):
        name = min(places)
        raise InputError(
            f"{places[name]}: the model has no class called {name!r}, and its {len(known)} classes "
            f"cannot be these {len(places)} in sorted order. Give their numbers, or its own names."
        )
    return {name: index for index, name in enumerate(sorted(places))}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", _folded(name)).strip()


def _folded(name: str) -> str:
    """macOS writes an accent apart from its letter."""
    return unicodedata.normalize("NFKC", name).casefold()


def _whole_number(name: str) -> int | None:
    """As 3, 3.0 or numpy.savetxt's 3.0e+00."""
    try:
        number = float(name.replace(",", ".").replace("_", "?"))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


class _CocoImage(msgspec.Struct):
    id: int
    file_name: str


class _CocoAnnotation(msgspec.Struct):
    image_id: int
    category_id: int
    bbox: tuple[float, float, float, float]


class _CocoCategory(msgspec.Struct):
    id: int


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory]


def _coco(path: Path, samples: Samples, origins: Sequence[Provenance], files: _Files) -> CocoLabels:
    dataset = read_settings(path)
    try:
        images = msgspec.convert(dataset, _CocoFile).images
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} is not in COCO's format: {error}. Give a file of instances, with images, "
            "annotations and categories."
        ) from None
    ids = files.assign((each.file_name, each.id, f"{path}, image {each.id}") for each in images)
    found = {x: ids[x.file] for x in origins if x.file in ids}
    by_run = _by_run(found, samples, origins, str(path))
    return CocoLabels(by_run, dataset, _digest([by_run, dataset]))


def _by_run(
    found: Mapping[Provenance, int], samples: Samples, origins: Sequence[Provenance], label: str
) -> _ByRun:
    if not found:
        raise InputError(
            f"{label} names none of the samples, such as {origins[0].name}. Give the labels of "
            "these files. For arrays or texts, give a list of classes in their order."
        )
    if missing := sum(each not in found for each in origins):
        warn(f"{missing} of {len(origins)} samples have no label, and are left out of that score.")
    return [
        [found.get(each) if each else None for each in samples.provenances_in(run)]
        for run in range(len(samples))
    ]


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
