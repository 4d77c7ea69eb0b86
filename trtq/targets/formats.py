"""The number formats that tensors are quantized to, and how finely their scales are shared.

A value is `code * scale`. All formats are symmetric: there is no zero point.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class Format(abc.ABC):
    """An element type and its arithmetic.

    `largest` is the code that a tensor's range maps to. `lowest_opset` is the first whose Q/DQ take
    the type. A format with `block_sizes` is for weights alone, with a scale for each block; the
    first is the default.
    """

    # A scale may be this many times what its values need, and they are still worth quantizing.
    slack: ClassVar[float]

    def __init__(
        self,
        name: str,
        dtype: Any,
        *,
        largest: float,
        lowest_opset: int,
        block_sizes: tuple[int, ...] = (),
    ) -> None:
        self.name, self.dtype = name, np.dtype(dtype)
        self.largest, self.lowest_opset, self.block_sizes = largest, lowest_opset, block_sizes

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def is_for_weights_alone(self) -> bool:
        return bool(self.block_sizes)

    @property
    def bits(self) -> int:
        return 4 if self.dtype == ml_dtypes.int4 else 8

    @abc.abstractmethod
    def moved(self, codes: Array, steps: Array) -> Array:
        """The codes that lie `steps` places above `codes`, as far as the format goes."""

    @abc.abstractmethod
    def places(self, codes: Array) -> Array:
        """How many places above 0 each code lies, as integers."""

    @abc.abstractmethod
    def nearest_codes(self, scaled: Array) -> Array:
        """What QuantizeLinear makes of `value / scale`, as floats."""

    def in_range(self, scaled: Array) -> Array:
        """Clipped to the codes that `moved` can reach. Eight bits can do without their lowest code,
        which some INT8 kernels lack."""
        return np.asarray(np.clip(scaled, -self.largest - self.is_for_weights_alone, self.largest))

    def rounded(self, scaled: Array) -> Array:
        """`nearest_codes`, for values that are in range."""
        return self.nearest_codes(scaled)

    @abc.abstractmethod
    def rms_error(self, magnitudes: Array, scales: Array) -> Array:
        """The expected size of the rounding error of values that are within the range."""


class IntegerFormat(Format):
    """Evenly spaced codes, so the error is the same for small values and large."""

    slack = 4.0  # two bits

    def moved(self, codes: Array, steps: Array) -> Array:
        return self.in_range(np.rint(codes + steps))

    def rounded(self, scaled: Array) -> Array:
        return np.asarray(np.rint(scaled))

    def places(self, codes: Array) -> Array:
        return codes.astype(np.int16)

    def nearest_codes(self, scaled: Array) -> Array:
        limits = ml_dtypes.iinfo(self.dtype)
        return np.asarray(np.clip(np.rint(scaled), int(limits.min), int(limits.max)))

    def rms_error(self, magnitudes: Array, scales: Array) -> Array:
        """An error spread evenly over one step has the variance step² / 12. A value smaller than
        that rounds to zero, and is its own error."""
        return np.asarray(np.minimum(magnitudes, scales / 12**0.5))


class E4M3Format(Format):
    """Eight codes in each octave, so the error grows with the value. Below 2**-6 the codes are
    evenly spaced, which leaves almost 15 octaves at full precision."""

    slack = 2.0**9  # six octaves are left
    _CODES = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    _SMALLEST_NORMAL = 2.0**-6
    _SMALLEST_STEP = 2.0**-9
    _RELATIVE_ERROR = 0.0265  # the step of 1/8 over an octave of magnitudes: 31.5 dB

    def nearest_codes(self, scaled: Array) -> Array:
        """Adding 1.5 * 2**20 times a value's power of two makes FP32 itself round it to three
        bits, ties to even. That is several times as fast as a cast."""
        values = np.atleast_1d(np.clip(np.asarray(scaled, np.float32), -448, 448))
        offset = (values.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)
        np.maximum(offset, np.float32(self._SMALLEST_NORMAL), out=offset)
        offset *= np.float32(1.5 * 2**20)
        rounded = values + offset
        rounded -= offset
        return np.asarray(np.copysign(rounded, values, out=rounded)).reshape(np.shape(scaled))

    def moved(self, codes: Array, steps: Array) -> Array:
        places = self.places(codes) + steps
        magnitudes = self._CODES.take(np.abs(places), mode="clip")
        return np.asarray(np.copysign(magnitudes, places, dtype=np.float32))

    def places(self, codes: Array) -> Array:
        bits = codes.astype(self.dtype).view(np.int8)
        return np.where(bits < 0, -(bits & 0x7F), bits).astype(np.int16)

    def rms_error(self, magnitudes: Array, scales: Array) -> Array:
        among_the_smallest = np.minimum(magnitudes, scales * (self._SMALLEST_STEP / 12**0.5))
        return np.asarray(np.maximum(magnitudes * self._RELATIVE_ERROR, among_the_smallest))


INT8 = IntegerFormat("int8", np.int8, largest=127, lowest_opset=13)
FP8 = E4M3Format("fp8", ml_dtypes.float8_e4m3fn, largest=448, lowest_opset=19)
INT4 = IntegerFormat("int4", ml_dtypes.int4, largest=7, lowest_opset=21, block_sizes=(64, 128))
# No tensor has this type. It is what INT8's codes are worth once a shift puts -128 at the floor.
UNSIGNED = IntegerFormat("uint8", np.uint8, largest=255, lowest_opset=13)
FORMATS: dict[str, Format] = {each.name: each for each in (INT8, FP8, INT4)}


@dataclass(frozen=True)
class QuantSpec:
    """A format and a granularity, in the terms of QuantizeLinear's attributes.

    Per tensor: no `axis`. Per axis: a scale for each index of `axis`. Per block: a scale for every
    `block_size` consecutive elements along `axis`.

    Those scales are stored. One `per_token` is computed at run time, for an activation that may be
    `rotated` first.
    """

    format: Format
    axis: int | None = None
    block_size: int | None = None
    per_token: bool = False
    rotated: bool = False

    @property
    def scaling(self) -> str:
        return "rotated" if self.rotated else "per_token" if self.per_token else "static"

    def peaks(self, values: Array) -> Array:
        """The largest magnitude among the values that share each scale."""
        shared: tuple[int, ...]
        if self.axis is not None and self.block_size:
            shape = list(values.shape)
            shape[self.axis : self.axis + 1] = [-1, self.block_size]
            values, shared = values.reshape(shape), (self.axis + 1,)
        else:
            shared = tuple(axis for axis in range(values.ndim) if axis != self.axis)
        return np.asarray(np.maximum(values.max(shared), -values.min(shared)))

    def broadcast(self, scales: Array, rank: int) -> Array:
        """`scales`, shaped to divide a tensor of `rank`."""
        if self.axis is None:
            return scales
        if self.block_size:
            return np.repeat(scales, self.block_size, self.axis)
        return scales.reshape(-1, *[1] * (rank - 1 - self.axis))


# The ways to scale an INT8 layer's input, from the cheapest to the most exact.
STATIC = QuantSpec(INT8)
PER_TOKEN = QuantSpec(INT8, per_token=True)
ROTATED = QuantSpec(INT8, per_token=True, rotated=True)
SCALINGS = {spec.scaling: spec for spec in (STATIC, PER_TOKEN, ROTATED)}
