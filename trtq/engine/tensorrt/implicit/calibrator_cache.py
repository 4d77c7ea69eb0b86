"""The calibrator's text cache, and the record beside it of what it was made from.

TensorRT trusts any cache it is given, and the format has no room for a comment, so the record is
a second file, `<cache>.json`. It names the cache's own hash, and so never vouches for another.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from trtq.engine.tensorrt.compat import Backend
from trtq.errors import InputError
from trtq.store.table import format_table, is_table, read_table
from trtq.system.files import check_outputs, staged, write_whole
from trtq.system.progress import log

if TYPE_CHECKING:
    from trtq.graph.source import ModelSource

RECORD_FORMAT = 1


def table_for(path: Path, model: ModelSource, backend: Backend) -> str:
    """The cache at `path` under the running version's header, without which it is ignored. One
    that leaves the first layer in float has only results of the model's nodes."""
    scales = read_table(path)
    floats = [spec.name for spec in model.inputs if spec.dtype.kind not in "biu"]
    results = {name for node in model.skeleton.graph.node for name in node.output}
    if floats and scales.keys().isdisjoint(floats) and not scales.keys() <= results:
        raise InputError(
            f"{path} was made for another model: it has no scale for {floats[0]!r}, an input of "
            f"{model.name}. Give that model's own cache, or samples."
        )
    return format_table(scales, backend.version)


class CacheFile:
    """The cache of one model. `data` is the digest of the samples, or None if there are none."""

    def __init__(self, path: Path, model: str, data: str | None) -> None:
        self.path = path
        self._record = path.with_name(path.name + ".json")
        self._made_from = {"model": model, "data": data}

    def is_usable(self) -> bool:
        """Whether to skip calibration. Says so, or raises, when the cache has another origin."""
        if self._made_from["data"] is None:
            return self._is_usable_without_data()
        if self.path.is_file() and self.path.stat().st_size:
            if not is_table(self.path):
                raise InputError(
                    f"{self.path} is not a calibration cache, and would be overwritten. "
                    "Choose another path."
                )
            origin = self._origin()
            if origin == self._made_from:
                log.info("Reusing the calibration cache %s", self.path)
                return True
            if origin is None:
                why = f"has no record of its origin (it will be kept as {self._kept.name})"
            elif origin["model"] != self._made_from["model"]:
                why = "was made from another model"
            else:
                why = "was made from other data"
            log.warning("the calibration cache %s %s: calibrating again.", self.path, why)
        check_outputs([self.path, self._record])
        return False

    def write(self, table: bytes) -> None:
        if self.path.is_file() and self.path.stat().st_size and self._origin() is None:
            with staged(self._kept) as partial:  # its data may be long gone
                shutil.copyfile(self.path, partial)
        write_whole(self.path, table)
        record = {"format": RECORD_FORMAT, **self._made_from, "cache": _digest(table)}
        write_whole(self._record, json.dumps(record, indent=2) + "\n")

    @property
    def _kept(self) -> Path:
        return self.path.with_name(self.path.name + ".old")

    def _is_usable_without_data(self) -> bool:
        if not self.path.is_file():
            raise InputError(f"there is no calibration cache {self.path}. Pass data to make it.")
        origin = self._origin()
        if origin is None:
            log.warning(
                "the calibration cache %s has no record of the model that it was made from. If "
                "the weights have changed since, its scales are wrong: pass data.",
                self.path,
            )
        elif origin["model"] != self._made_from["model"]:
            raise InputError(
                f"the calibration cache {self.path} was made from another model. Pass data to "
                f"calibrate again, or delete {self._record} to use it all the same."
            )
        return True

    def _origin(self) -> dict[str, str] | None:
        try:
            record = json.loads(self._record.read_bytes())
            current = record["cache"] == _digest(self.path.read_bytes())
            if current and record["format"] == RECORD_FORMAT:
                return {key: record[key] for key in self._made_from}
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return None


def _digest(table: bytes) -> str:
    return hashlib.sha256(table.replace(b"\r\n", b"\n")).hexdigest()  # git may convert line ends
