"""The file of tactic timings that builds share. It only saves time, so no fault in it is fatal."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtq.errors import TrtqError
from trtq.system.files import locked, write_whole


class TimingCache:
    """Attaches the timings in `path` to `config`. What went wrong is listed in `warnings`."""

    def __init__(self, path: Path, config: Any) -> None:
        self.warnings: list[str] = []
        self._path, self._config = path, config
        timings = self._read()
        if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
            if path.exists():
                self.warnings.append(
                    f"the timing cache {path} is unreadable, damaged, or from another GPU or "
                    "TensorRT version, so this build started a new one."
                )
            timings = config.create_timing_cache(b"")
            config.set_timing_cache(timings, ignore_mismatch=False)
        self._timings = timings

    def save(self) -> None:
        """Write this build's timings, with whatever other builds have added meanwhile."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with locked(self._path.with_name(self._path.name + ".lock")):
                if (others := self._read()) is not None:
                    self._timings.combine(others, ignore_mismatch=False)
                write_whole(self._path, bytes(self._timings.serialize()))
        except (OSError, TrtqError) as error:
            self.warnings.append(f"the timing cache {self._path} was not updated: {error}")

    def _read(self) -> Any:
        try:
            return self._config.create_timing_cache(self._path.read_bytes())
        except (OSError, RuntimeError):
            return None
