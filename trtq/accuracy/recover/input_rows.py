"""Samples of the inputs that one output of a layer sums over: a token, or a convolution's patch.

A covariance grows with the square of a layer's width, so those of a whole model do not fit in
memory. The rows go to a temporary file instead, and come back a layer at a time.
"""

from __future__ import annotations

import math
import tempfile
import threading
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from trtq.errors import MachineError
from trtq.graph.layers import Weighted
from trtq.graph.signature import Array
from trtq.ort.on_device import Values, on_host, picked

_STORED = np.dtype(ml_dtypes.bfloat16)  # half the disk of FP32, with its range
_CHECKED_ON = 8  # one run in so many


class Rows(NamedTuple):
    """Each as [row, input and tap], in the order of `Weighted.kernels`."""

    fitted: Array
    checked: Array  # of other runs


class _Stretch(NamedTuple):
    position: int  # of the run
    offset: int
    rows: int


def reading_of(layer: Weighted) -> Hashable:
    """Equal for layers that multiply the same rows, as Q, K and V's projections do."""
    if not layer.is_convolution:
        return layer.data.name
    attrs = [repr(layer.node.attrs.get(name)) for name in ("dilations", "pads", "auto_pad")]
    return layer.data.name, layer.groups, *layer.weight.shape[2:], *attrs


class InputRows:
    """Keeps the `wanted` number of rows for each layer, spread evenly over so many `runs`. `add`
    is a `Tap`, and a run that is added again replaces itself."""

    def __init__(self, wanted: Iterable[tuple[Weighted, int]], runs: int) -> None:
        self._lock = threading.Lock()
        self._readings: dict[str, Hashable] = {}  # by layer
        self._per_run: dict[Hashable, int] = {}
        self._readers: dict[str, dict[Hashable, Weighted]] = {}  # by tensor
        for layer, count in wanted:
            reading = self._readings[layer.node.name] = reading_of(layer)
            self._per_run[reading] = max(self._per_run.get(reading, 0), math.ceil(count / runs))
            self._readers.setdefault(layer.data.name, {})[reading] = layer
        self._stretches: dict[Hashable, dict[int, _Stretch]] = {}
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from None

    def __enter__(self) -> InputRows:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, position: int, tensor: str, values: Values, runs: int = 1) -> None:
        for reading, layer in self._readers.get(tensor, {}).items() if all(values.shape) else ():
            count = runs * self._per_run[reading]
            rows = _sampled(layer, values, count, np.random.default_rng(position))
            content = np.ascontiguousarray(rows, _STORED).view(np.uint8).ravel().data
            with self._lock:
                stretch = _Stretch(position, self._file.seek(0, 2), len(rows))
                self._stretches.setdefault(reading, {})[position] = stretch
                try:
                    while content:
                        content = content[self._file.write(content) :]
                except OSError as error:
                    raise _no_room(error) from None

    def reading(self, layer: str) -> Hashable | None:
        """None for a layer that has no rows."""
        return self._readings.get(layer)

    def count(self, layer: Weighted) -> int:
        return sum(each.rows for each in self._stretches_of(layer))

    def read(self, layer: Weighted) -> Rows | None:
        """None unless there are rows to fit to, and others to check on."""
        stretches = self._stretches_of(layer)
        checked = stretches[1::_CHECKED_ON]
        if not checked:
            return None
        del stretches[1::_CHECKED_ON]
        width = layer.groups * layer.inputs_per_output
        return Rows(self._joined(stretches, width), self._joined(checked, width))

    def _stretches_of(self, layer: Weighted) -> list[_Stretch]:
        return sorted(self._stretches.get(self.reading(layer.node.name), {}).values())

    def _joined(self, stretches: list[_Stretch], width: int) -> Array:
        rows, start = np.empty((sum(each.rows for each in stretches), width), _STORED), 0
        for each in stretches:
            with self._lock:
                self._file.seek(each.offset)
                self._file.readinto(rows[start : start + each.rows].view(np.uint8).data)
            start += each.rows
        return rows


def _no_room(error: OSError) -> MachineError:
    return MachineError(
        f"cannot keep the layers' inputs in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
        "to a folder with more room, or give fewer --samples."
    )


def _sampled(layer: Weighted, x: Values, count: int, generator: np.random.Generator) -> Array:
    if layer.is_convolution:
        return _patches(layer, x, count, generator)
    rows = on_host(x).reshape(-1, x.shape[-1])
    return rows if len(rows) <= count else rows[generator.permutation(len(rows))[:count]]


def _patches(layer: Weighted, x: Values, count: int, generator: np.random.Generator) -> Array:
    """Around different positions, drawn at random."""
    kernel, attrs, sizes = tuple(layer.weight.shape[2:]), layer.node.attrs, x.shape[2:]
    dilations = attrs.get("dilations", [1] * len(kernel))
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    is_same = "SAME" in attrs.get("auto_pad", "")
    pads = attrs.get("pads", [span // 2 * is_same for span in spans])
    places = [max(size + 2 * pads[axis] - spans[axis], 1) for axis, size in enumerate(sizes)]
    per_image = min(math.ceil(count / x.shape[0]), math.prod(places))
    corners = np.unravel_index(generator.choice(math.prod(places), per_image, False), places)
    taps = np.indices(kernel).reshape(len(kernel), -1, 1)
    index, inside = np.zeros((1, 1), np.intp), np.ones((1, 1), bool)  # [tap, patch]
    for axis, size in enumerate(sizes):
        read = corners[axis] - pads[axis] + taps[axis] * dilations[axis]
        index = index * size + np.clip(read, 0, size - 1)
        inside = inside & (read >= 0) & (read < size)
    patches = picked(x, (*x.shape[:2], math.prod(sizes)), index)  # [image, channel, tap, patch]
    bits = patches.astype(_STORED).view(np.uint16)  # which NumPy moves faster than BF16
    if not inside.all():
        bits *= inside.astype(np.uint16)
    rows = np.ascontiguousarray(np.moveaxis(bits, 3, 1))
    return rows.reshape(x.shape[0] * per_image, -1).view(_STORED)
