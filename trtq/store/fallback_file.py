"""The fallback with which a model built, remembered in `calib_cache/fallbacks/`.

There is one small file for each model, format, TensorRT version and GPU, so that they merge in git.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtq.results import Fallback
from trtq.store import codec
from trtq.system import files
from trtq.system.progress import warn

FALLBACK_FORMAT = 1


@dataclass(frozen=True)
class BuildKey:
    model: str  # its digest
    tensorrt: str
    gpu: str | None
    number_format: str = "int8"

    @property
    def parts(self) -> list[str | None]:
        """What names a file. INT8's names are those from before there were other formats."""
        other = [] if self.number_format == BuildKey.number_format else [self.number_format]
        return [self.model, self.tensorrt, self.gpu, *other]


@dataclass(frozen=True, kw_only=True)
class _StoredFallback:
    format: int = FALLBACK_FORMAT
    key: BuildKey
    fallback: Fallback


def fallback_path(folder: Path, key: BuildKey) -> Path:
    digest = hashlib.sha256(json.dumps(key.parts).encode()).hexdigest()
    return folder / "fallbacks" / f"{digest[:20]}.json"


def find_fallback(folders: Sequence[Path], key: BuildKey) -> tuple[Fallback, Path] | None:
    for path in filter(os.path.exists, (fallback_path(folder, key) for folder in folders)):
        try:
            data = json.loads(path.read_bytes())
            codec.format_of(data, FALLBACK_FORMAT)
            return codec.from_data(_StoredFallback, data).fallback, path
        except (OSError, ValueError, RecursionError) as error:
            warn(f"the fallback in {path} is not used: {error}")
    return None


def write_fallback(folder: Path, key: BuildKey, fallback: Fallback) -> Path:
    path = fallback_path(folder, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise files.write_error(path.parent, error) from None
    data = codec.to_data(_StoredFallback(key=key, fallback=fallback))
    files.write_whole(path, json.dumps(data, indent=2) + "\n")
    return path
