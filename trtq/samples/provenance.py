"""Where a sample came from, which is what a label is matched by."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class ImagePlacement:
    """Where an upright image lies in the input: input pixel = original pixel * scale + offset."""

    original_width: int
    original_height: int
    input_width: int
    input_height: int
    scale_x: float
    scale_y: float
    offset_x: float
    offset_y: float


class Provenance(NamedTuple):
    """`name` is for messages. `place` is its index in the source's order, whatever is left out."""

    name: str
    file: Path | None = None
    place: int | None = None
    placement: ImagePlacement | None = None
