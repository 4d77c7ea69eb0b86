"""The TensorRT releases and the GPUs that run each number format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from trtq.targets.releases import OLDEST, Span

Capability: TypeAlias = tuple[int, int]
FIRST_BLACKWELL = (10, 0)


@dataclass(frozen=True)
class Support:
    releases: Span
    lowest_capability: Capability | None = None  # None: every GPU that those releases run on
    cards: str = ""

    def runs_on(self, capability: Capability) -> bool:
        return self.lowest_capability is None or capability >= self.lowest_capability


# FP8 came piece by piece from 10.0. Only from 10.7 does Ada scale a GEMM's weight by channel.
SUPPORT: dict[str, Support] = {
    "int8": Support(Span(OLDEST, rtx=True)),
    "fp8": Support(Span((10, 7), rtx=True), (8, 9), "Ada or later, as an L4, RTX 40 or 50 or H100"),
    "int4": Support(Span((10, 0), rtx=True), (8, 0), "Ampere or later, as an A100, RTX 30 or L4"),
    "fp4": Support(
        Span((10, 8), rtx=True), FIRST_BLACKWELL, "Blackwell or later, as an RTX 50 or B200"
    ),
}
# What TensorRT-RTX can be told to build for. It does not take an H100's 9.0.
TURING = (7, 5)
RTX_CARDS: dict[Capability, str] = {
    TURING: "RTX 20, T4",
    (8, 0): "A100",
    (8, 6): "RTX 30, A10",
    (8, 9): "RTX 40, L4",
    (12, 0): "RTX 50",
    (12, 1): "GB10",
}
RTX_DEFAULT_LOWEST = (8, 6)  # what it builds for when it is not told
RTX_DEFAULT_CARDS = "Ampere or later, as an RTX 30, 40 or 50"


def formats_run_by(capability: Capability) -> list[str]:
    return [name for name, support in SUPPORT.items() if support.runs_on(capability)]
