"""What `--tune` chose, remembered in `calib_cache/tuning/`.

There is one small file for each model, TensorRT version, GPU and question, so that they merge in
git, and builds for several shapes do not undo each other's choice.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtq.results import Accuracy, Fallback, Tuning
from trtq.store import codec
from trtq.store.fallback_file import BuildKey
from trtq.store.privacy import with_shareable_sample
from trtq.system import files
from trtq.system.progress import log, warn

TUNING_FORMAT = 1
_FOLDER = "tuning"


@dataclass(frozen=True, kw_only=True)
class StoredTuning:
    format: int = TUNING_FORMAT
    key: BuildKey
    question: str  # a digest of the plan, the shapes, the build settings and the accuracy targets
    entry: str | None = None  # the file name of the cache entry that the plan came from
    measured: bool  # there were samples to measure the candidates on
    fallback: Fallback | None = None  # that the default plan needed
    graph: str  # the digest of the model that was kept
    accuracy: Accuracy  # of that model, as simulated
    tuning: Tuning


def tuning_path(folder: Path, key: BuildKey, question: str) -> Path:
    digest = hashlib.sha256(json.dumps([*key.parts, question]).encode()).hexdigest()
    return folder / _FOLDER / f"{digest[:20]}.json"


def find_tuning(
    folders: Sequence[Path], key: BuildKey, question: str
) -> tuple[StoredTuning, Path] | None:
    for path in filter(os.path.isfile, (tuning_path(each, key, question) for each in folders)):
        try:
            stored = _read(path)
        except (OSError, ValueError, RecursionError) as error:
            warn(f"the tuning in {path} is not used: {error}")
            continue
        if (stored.key, stored.question) == (key, question):
            return stored, path
    return None


def write_tuning(folder: Path, stored: StoredTuning) -> Path:
    path = tuning_path(folder, stored.key, stored.question)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise files.write_error(path.parent, error) from None
    stored = replace(stored, accuracy=with_shareable_sample(stored.accuracy))
    files.write_whole(path, json.dumps(codec.to_data(stored), indent=2) + "\n")
    return path


def prune_tunings(folder: Path, entries: Collection[str]) -> None:
    """Remove the choices that were made for `entries`, which are file names, and damaged files.
    One that this trtq cannot judge stays."""
    for path in filter(os.path.isfile, sorted((folder / _FOLDER).glob("*.json"))):
        try:
            is_useless = _read(path).entry in entries
        except (OSError, codec.NewerFormat):
            is_useless = False
        except (ValueError, RecursionError):
            is_useless = True
        if is_useless:
            path.unlink()
            log.info("Removed the tuning %s", path)
    files.remove_abandoned(folder / _FOLDER)


def _read(path: Path) -> StoredTuning:
    data = json.loads(path.read_bytes())
    codec.format_of(data, TUNING_FORMAT)
    return codec.from_data(StoredTuning, data)
