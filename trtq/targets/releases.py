"""Sets of TensorRT releases."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

Release: TypeAlias = tuple[int, int]

OLDEST: Release = (8, 5)
# The newest parsers that were read or tried. Later ones are taken to be like them.
NEWEST_KNOWN: Release = (11, 0)
NEWEST_KNOWN_RTX: Release = (1, 7)


@dataclass(frozen=True)
class Span:
    """Mainline's releases from `first` to `last`, and perhaps TensorRT-RTX.

    With no `last` it has no end. With no `first` it holds no mainline release.
    """

    first: Release | None
    last: Release | None = None
    rtx: bool = False

    def overlaps(self, other: Span) -> bool:
        if self.rtx and other.rtx:
            return True
        if self.first is None or other.first is None:
            return False
        start = max(self.first, other.first)
        return all(end is None or start <= end for end in (self.last, other.last))

    def covers(self, other: Span) -> bool:
        if other.rtx and not self.rtx:
            return False
        if other.first is None:
            return True
        if self.first is None or other.first < self.first:
            return False
        return self.last is None or (other.last is not None and other.last <= self.last)

    def __str__(self) -> str:
        if self.first is None:
            return "TensorRT-RTX"
        if self.last is None:
            return f"TensorRT {spelled(self.first)} and later"
        if self.last == self.first:
            return f"TensorRT {spelled(self.first)}"
        return f"TensorRT {spelled(self.first)} to {spelled(self.last)}"


def spelled(release: Release) -> str:
    return f"{release[0]}.{release[1]}"
