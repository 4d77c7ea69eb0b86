"""The TensorRT releases and the GPUs that run each number format."""

from __future__ import annotations

from dataclasses import dataclass

from trtq.releases.span import OLDEST, Span


@dataclass(frozen=True)
class Support:
    releases: Span
    lowest_capability: tuple[int, int] | None = None  # None: every GPU that those releases run on
    cards: str = ""


# FP8 came piece by piece from 10.0. Only from 10.7 does Ada scale a GEMM's weight by channel.
SUPPORT: dict[str, Support] = {
    "int8": Support(Span(OLDEST, rtx=True)),
    "fp8": Support(Span((10, 7), rtx=True), (8, 9), "Ada or later, as an L4, RTX 40 or 50 or H100"),
    "int4": Support(Span((10, 0), rtx=True), (8, 0), "Ampere or later, as an A100, RTX 30 or L4"),
}
