"""The TensorRT that a model is written for. Nothing else in trtq tests a target's name."""

from __future__ import annotations

import re
import reprlib
from dataclasses import dataclass, replace

from trtq.errors import InputError
from trtq.targets import dla, imports
from trtq.targets.faults import Fault
from trtq.targets.format_support import FIRST_BLACKWELL, SUPPORT, Capability
from trtq.targets.releases import NEWEST_KNOWN, NEWEST_KNOWN_RTX, OLDEST, Release, Span, spelled

_VERSION = re.compile(r"(?:trt)?([0-9]{1,2})(?:\.([0-9]{1,2})(?:\.\w+)*)?")
_FIRST_STRONGLY_TYPED = (10, 0)
_READING_TABLES = Span(OLDEST, (10, 99))


@dataclass(frozen=True, kw_only=True)
class Target:
    """What all of `releases` take."""

    name: str
    title: str
    releases: Span
    operators: frozenset[str]
    types: frozenset[str]  # by NumPy's names
    highest_opset: int | None  # None: any that trtq reads
    faults: frozenset[Fault]  # that any of them has
    formats: tuple[str, ...]  # names in `releases.formats.SUPPORT`, that any of them runs
    # Float types come from the graph. Otherwise the graph and its scales stay FP32, and the
    # builder's flags bring FP16.
    strongly_typed: bool
    fp16_by_types: bool  # also false where a later release needs those flags, as for DLA
    takes_quantized_constants: bool  # a weight as codes and a DQ, and not only as floats, Q and DQ
    takes_fp16_scales: bool
    scales_convtranspose_by_channel: bool
    has_int8_convtranspose: bool
    pads_int8_groups: bool  # to four channels, with a constant the size of the activation
    fuses_int8_attention: bool
    fp8_head_sizes: range  # of the attention that it fuses
    mixes_fp8_with_int8: bool  # in one network
    takes_negative_block_scales: bool
    needs_zero_point: bool
    needs_axis: bool  # it takes an omitted axis for 0, where ONNX means 1
    is_newer_than_known: bool  # so it may take more than is on record
    on_dla: bool = False
    by_table: bool = False  # INT8 is a float model and a calibration table, and not Q/DQ

    def parses_opset(self, opset: int) -> bool:
        return self.highest_opset is None or opset <= self.highest_opset

    def in_form(self, *, qdq_weights: bool, fp32_scales: bool) -> Target:
        """The same target, for a builder that refuses the usual form of weights or of scales."""
        return replace(
            self,
            takes_quantized_constants=self.takes_quantized_constants and not qdq_weights,
            takes_fp16_scales=self.takes_fp16_scales and not fp32_scales,
        )

    def on_card(self, capability: Capability | None) -> Target:
        """The same target, for the GPU that builds, if there is one."""
        is_blackwell = capability is not None and capability >= FIRST_BLACKWELL
        return replace(self, mixes_fp8_with_int8=True) if is_blackwell else self

    def for_dla(self) -> Target:
        if self.releases.overlaps(dla.WEAKLY_TYPED):
            return replace(self, on_dla=True, fp16_by_types=False)
        if self.releases.overlaps(dla.STRONGLY_TYPED):
            return replace(self, on_dla=True)
        raise InputError(
            f"{self.title} has no DLA, which takes {dla.WEAKLY_TYPED}, or 11.4.1 and later. Give "
            "such a --target."
        )

    def for_table(self) -> Target:
        if self.on_dla and not self.releases.overlaps(dla.WEAKLY_TYPED):
            raise InputError(
                f"on DLA, {self.title} reads no table and takes INT8 only from Q/DQ, and no "
                "source says where it needs those. Build with --fp16, or use TensorRT 10.7 or "
                "earlier for INT8."
            )
        if not self.releases.overlaps(_READING_TABLES):
            raise InputError(
                f"{self.title} reads no calibration table. Drop --as-table to get Q/DQ, or give a "
                "--target from 8.5 to 10.x."
            )
        return replace(
            self,
            by_table=True,
            fp16_by_types=False,
            takes_quantized_constants=False,
            scales_convtranspose_by_channel=True,
            fuses_int8_attention=False,
        )

    def in_usual_form(self) -> Target:
        usual = self.strongly_typed
        return replace(self, takes_quantized_constants=usual, takes_fp16_scales=usual)


def _target(name: str, title: str, releases: Span, *, is_newer_than_known: bool = False) -> Target:
    is_rtx = releases.first is None
    since_10 = releases.first is None or releases.first >= _FIRST_STRONGLY_TYPED
    return Target(
        name=name,
        title=title,
        releases=releases,
        operators=frozenset(op for op, span in imports.OPERATORS.items() if span.covers(releases)),
        types=frozenset(kind for kind, span in imports.TYPES.items() if span.covers(releases)),
        highest_opset=imports.highest_opset(releases),
        faults=frozenset(fault for fault in Fault if fault.releases.overlaps(releases)),
        formats=tuple(name for name, each in SUPPORT.items() if each.releases.overlaps(releases)),
        strongly_typed=since_10,
        fp16_by_types=since_10,
        takes_quantized_constants=since_10,
        takes_fp16_scales=since_10,
        scales_convtranspose_by_channel=since_10,
        has_int8_convtranspose=not is_rtx,
        pads_int8_groups=is_rtx,
        fuses_int8_attention=since_10,
        fp8_head_sizes=range(1, 257) if is_rtx else range(32, 257, 16),
        mixes_fp8_with_int8=is_rtx,
        takes_negative_block_scales=is_rtx,
        needs_zero_point=not since_10,
        needs_axis=not since_10,
        is_newer_than_known=is_newer_than_known,
    )


TRT8 = _target("trt8", "TensorRT 8", Span(OLDEST, (8, 6)))
TRT10 = _target("trt10", "TensorRT 10", Span(_FIRST_STRONGLY_TYPED))
RTX = _target("rtx", "TensorRT-RTX", Span(None, rtx=True))
BLACKWELL = replace(
    _target("blackwell", "TensorRT on Blackwell", Span((10, 8))), mixes_fp8_with_int8=True
)
DEFAULT_TARGET = TRT10
_NAMED = {target.name: target for target in (TRT8, TRT10, RTX, BLACKWELL)}


def find_target(name: str | None) -> Target:
    """`name` is a --target, or None for the default. A major version alone is all its releases."""
    if name is None:
        return DEFAULT_TARGET
    if name.lower() in _NAMED:
        return _NAMED[name.lower()]
    match = _VERSION.fullmatch(name.lower())
    if match is None:
        raise InputError(
            f"--target {reprlib.repr(name)} is not a TensorRT version such as 8.6 or 10.3, nor one "
            f"of {', '.join(_NAMED)}."
        )
    major = int(match[1])
    if match[2] is None and major in (8, 10):
        return _NAMED[f"trt{major}"]
    release = major, int(match[2] or 0)
    if release < OLDEST:
        raise InputError(
            f"--target {name}: trtq writes for TensorRT {spelled(OLDEST)} and later. For "
            "TensorRT-RTX, give --target rtx."
        )
    return _mainline(release)


def installed_target(version: str, *, rtx: bool) -> Target:
    """The rules of that very version, under the name trt8 or trt10 that reports give it."""
    major, minor = map(int, re.findall(r"\d+", f"{version} 0 0")[:2])
    if rtx:
        target = replace(RTX, is_newer_than_known=(major, minor) > NEWEST_KNOWN_RTX)
    else:
        target = _mainline(max((major, minor), OLDEST))
    return replace(target, name=TRT10.name if target.strongly_typed else TRT8.name)


def _mainline(release: Release) -> Target:
    """What lies between 8.6 and 10.0 is taken for 8.6."""
    like = release if release >= _FIRST_STRONGLY_TYPED else min(release, (8, 6))
    return _target(
        spelled(release),
        f"TensorRT {spelled(release)}",
        Span(like, like),
        is_newer_than_known=release > NEWEST_KNOWN,
    )
