"""Format 1 of plans and cache entries, migrated to the data and arrays of format 2.

It had an array encoding of its own, three fixed kinds of recovery, and no specs on its layers.
Whatever is not named here is the same in both formats.
"""

from __future__ import annotations

import base64
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtq.graph.signature import Array
from trtq.store import codec

Data = dict[str, Any]
_QUANTIZED_BY_DEFAULT = "weighted layer"


class _Arrays(dict[str, Array]):
    """By name. `size` is that of all together, in bytes."""

    size = 0


@dataclass(frozen=True)
class _OldRescale:
    node: str
    slot: int
    gains: str
    power: int


@dataclass(frozen=True)
class _OldSmoothing:
    tensors: list[str]
    rescales: list[_OldRescale]


@dataclass(frozen=True)
class _OldRecovery:
    smoothings: list[_OldSmoothing]
    bias: dict[str, str]
    rounding: dict[str, str]


@dataclass(frozen=True)
class _OldPlan:
    layers: list[dict[str, Any]]
    recovery: _OldRecovery


@dataclass(frozen=True)
class _OldStudy:
    histograms: dict[str, tuple[str, float, bool]]
    sensitivity: dict[str, tuple[float, str]]
    recovery: _OldRecovery | None = None  # None: the plan's


@dataclass(frozen=True)
class _OldEntry:
    plan: dict[str, Any]
    study: _OldStudy
    request: dict[str, Any] = field(default_factory=dict)


def migrate_plan(data: Data) -> tuple[Data, dict[str, Array]]:
    arrays = _Arrays()
    return _plan(data, arrays), arrays


def migrate_entry(data: Data) -> tuple[Data, dict[str, Array]]:
    arrays = _Arrays()
    old = codec.from_data(_OldEntry, data)
    plan, study = _plan(old.plan, arrays), old.study
    stats = data["study"] | {
        "histograms": {
            name: {"counts": _array(counts, arrays), "largest": largest, "has_infinity": infinite}
            for name, (counts, largest, infinite) in study.histograms.items()
        },
        "sensitivity": {
            name: {"unit": unit, "curve": _array(curve, arrays)}
            for name, (unit, curve) in study.sensitivity.items()
        },
        "recovery": _recovery(study.recovery, arrays) if study.recovery else plan["recovery"],
    }
    return data | {"plan": plan, "stats": stats, "settings": old.request}, arrays


def _plan(data: Data, arrays: _Arrays) -> Data:
    old = codec.from_data(_OldPlan, data)
    layers = [_layer(layer) for layer in old.layers]
    return data | {"layers": layers, "recovery": _recovery(old.recovery, arrays)}


def _layer(layer: Data) -> Data:
    """Give it the specs that it had when it was saved, so that an edit of `precision` shows.

    In format 1 only the reason tells what that was.
    """
    reason, is_int8 = str(layer.get("reason")), str(layer.get("precision")).lower() == "int8"
    was_int8 = reason == _QUANTIZED_BY_DEFAULT or (is_int8 and reason.startswith("--include"))
    return layer | {"activations": {"format": "int8"}} if was_int8 else layer


def _recovery(old: _OldRecovery, arrays: _Arrays) -> list[Data]:
    def edit(kind: str, node: str, text: str, **more: int) -> Data:
        return {"kind": kind, "node": node, "values": _array(text, arrays), **more}

    adjustments: list[Data] = []
    for smoothing in old.smoothings:
        edits = [
            edit("scale_input", each.node, each.gains, slot=each.slot, power=each.power)
            for each in smoothing.rescales
        ]
        adjustments.append({"technique": "smoothing", "edits": edits, "tensors": smoothing.tensors})
    for technique, kind, table in (
        ("rounding", "change_codes", old.rounding),
        ("bias_correction", "shift_output", old.bias),
    ):
        for layer, text in table.items():
            edits = [edit(kind, layer, text)]
            adjustments.append({"technique": technique, "edits": edits, "layer": layer})
    return adjustments


def _array(text: str, arrays: _Arrays) -> str:
    """Decode `TYPE SHAPE BASE64` into `arrays`, and return its name there.

    The bytes are little-endian, grouped by significance, and compressed with zlib.
    """
    room = codec.MOST_ARRAY_BYTES - arrays.size
    try:
        type_name, sizes, content = text.split(" ")
        dtype = np.dtype(type_name).newbyteorder("<")
        if dtype.kind not in "fi":
            raise ValueError(f"it holds {type_name}")
        planes = zlib.decompressobj().decompress(base64.b64decode(content), room + 1)
        if len(planes) > room:
            raise ValueError(f"the arrays pass the limit of {codec.MOST_ARRAY_BYTES >> 20} MiB")
        arrays.size += len(planes)
        values = np.frombuffer(planes, np.uint8).reshape(dtype.itemsize, -1).T.copy().view(dtype)
        arrays[str(len(arrays))] = values.reshape([int(size) for size in sizes.split("x")])
    except (OverflowError, SyntaxError, TypeError, ValueError, zlib.error) as error:
        raise codec.Malformed(f"the array {text[:40]!r} is damaged: {error}") from None
    return str(len(arrays) - 1)
