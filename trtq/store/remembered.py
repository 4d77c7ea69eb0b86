"""What a build remembers in the cache folder: the fallback that it needed, and what --tune chose.

There is one small file for each model, format, TensorRT version and GPU, so that they merge in git.
A tuning has one for each question too, so that builds for several shapes keep their own choices.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from trtq.results import Accuracy, Fallback, Tuning
from trtq.store import codec
from trtq.store.privacy import with_shareable_sample
from trtq.system import files
from trtq.system.progress import log, warn

_FALLBACKS, _TUNINGS = "fallbacks", "tuning"


@dataclass(frozen=True)
class BuildKey:
    model: str  # its digest
    tensorrt: str
    gpu: str | None
    number_format: str = "int8"


@dataclass(frozen=True, kw_only=True)
class _StoredFallback:
    format: int = 1
    key: BuildKey
    fallback: Fallback


@dataclass(frozen=True, kw_only=True)
class StoredTuning:
    format: int = 1
    key: BuildKey
    question: str  # a digest of the plan, the shapes, the build settings and the accuracy targets
    entry: str | None = None  # the file name of the cache entry that the plan came from
    measured: bool  # there were samples to measure the candidates on
    fallback: Fallback | None = None  # that the default plan needed
    graph: str  # the digest of the model that was kept
    accuracy: Accuracy  # of that model, as simulated
    tuning: Tuning


_Stored = TypeVar("_Stored", _StoredFallback, StoredTuning)


def fallback_path(folder: Path, key: BuildKey) -> Path:
    return folder / _FALLBACKS / _file_name(key)


def tuning_path(folder: Path, key: BuildKey, question: str) -> Path:
    return folder / _TUNINGS / _file_name(key, question)


def find_fallback(folders: Sequence[Path], key: BuildKey) -> tuple[Fallback, Path] | None:
    paths = (fallback_path(folder, key) for folder in folders)
    for stored, path in _usable(_StoredFallback, paths, "fallback"):
        return stored.fallback, path
    return None


def find_tuning(
    folders: Sequence[Path], key: BuildKey, question: str
) -> tuple[StoredTuning, Path] | None:
    paths = (tuning_path(folder, key, question) for folder in folders)
    for stored, path in _usable(StoredTuning, paths, "tuning"):
        if (stored.key, stored.question) == (key, question):
            return stored, path
    return None


def write_fallback(folder: Path, key: BuildKey, fallback: Fallback) -> Path:
    return _write(fallback_path(folder, key), _StoredFallback(key=key, fallback=fallback))


def write_tuning(folder: Path, stored: StoredTuning) -> Path:
    stored = replace(stored, accuracy=with_shareable_sample(stored.accuracy))
    return _write(tuning_path(folder, stored.key, stored.question), stored)


def prune_tunings(folder: Path, entries: Collection[str]) -> None:
    """Remove the choices that were made for `entries`, which are file names, and damaged files.
    One that this trtq cannot judge stays."""
    for path in filter(os.path.isfile, sorted((folder / _TUNINGS).glob("*.json"))):
        try:
            is_useless = _read(StoredTuning, path).entry in entries
        except (OSError, codec.NewerFormat):
            is_useless = False
        except (ValueError, RecursionError):
            is_useless = True
        if is_useless:
            path.unlink()
            log.info("Removed the tuning %s", path)
    files.remove_abandoned(folder / _TUNINGS)


def _file_name(key: BuildKey, *more: str) -> str:
    """The default format, INT8, is left out of it."""
    format = [] if key.number_format == BuildKey.number_format else [key.number_format]
    parts = [key.model, key.tensorrt, key.gpu, *format, *more]
    return f"{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]}.json"


def _usable(
    kind: type[_Stored], paths: Iterable[Path], what: str
) -> Iterator[tuple[_Stored, Path]]:
    for path in filter(os.path.isfile, paths):
        try:
            yield _read(kind, path), path
        except (OSError, ValueError, RecursionError) as error:
            warn(f"the {what} in {path} is not used: {error}")


def _read(kind: type[_Stored], path: Path) -> _Stored:
    data = json.loads(path.read_bytes())
    codec.format_of(data, kind.format)
    return codec.from_data(kind, data)


def _write(path: Path, stored: object) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise files.write_error(path.parent, error) from None
    files.write_whole(path, json.dumps(codec.to_data(stored), indent=2) + "\n")
    return path
