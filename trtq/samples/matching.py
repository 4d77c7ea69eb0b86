"""Whether an array suits an input, by name, shape and type, and if not, the likely cause."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import Array, Shape, TensorSpec


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # bfloat16's kind is not "f"


def is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


class Extremes:
    def __init__(self) -> None:
        self.lowest, self.highest = math.inf, -math.inf

    def update(self, values: Array) -> None:
        if values.size:
            self.lowest = min(self.lowest, float(values.min()))
            self.highest = max(self.highest, float(values.max()))


def describe_inputs(inputs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"{spec.name!r} {spec}" for spec in inputs)


def match_names(keys: Collection[Any], inputs: Sequence[TensorSpec], where: str) -> list[Any]:
    """The key that feeds each input."""
    names = [spec.name for spec in inputs]
    if len(names) == 1 and names[0] not in keys and "arr_0" in keys:  # numpy.savez(path, array)
        return ["arr_0"]
    for spec in inputs:
        if spec.name not in keys:
            spare = {str(key).lower(): str(key) for key in keys if key not in names}
            close = difflib.get_close_matches(spec.name.lower(), spare, 1)
            hint = f" Is {spare[close[0]]!r} a misspelling of it?" if close else ""
            held = ", ".join([repr(key) for key in keys][:10]) or "nothing"
            raise InputError(
                f"{where} has no data for input {spec.name!r} ({spec}); it holds {held}.{hint} "
                f"Give one array under each input's name: {', '.join(map(repr, names))}."
            )
    return names


def check_type(dtype: np.dtype[Any], spec: TensorSpec, where: str) -> None:
    if dtype.hasobject:
        raise InputError(
            f"{where}: input {spec.name!r} wants {spec}, and got Python objects, which are never "
            "unpickled. Give arrays of numbers; samples of different shapes go in separate files."
        )
    if not is_number(dtype):
        raise InputError(
            f"{where}: input {spec.name!r} wants {spec}, and got values of type {dtype}. "
            "Give an array of real numbers."
        )


def cast(array: Array, spec: TensorSpec) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(spec.dtype, order="C", copy=False)


def checked_cast(array: Array, spec: TensorSpec, where: str) -> Array:
    """`array` in the input's type. Rounding a float is fine; any other change of value is not."""
    if is_float(array.dtype) and np.isnan(array).any():
        raise InputError(
            f"{where}: the data for input {spec.name!r} contains NaN, which has no range. Remove "
            "the sample or mend the preprocessing; dividing by a zero deviation is a common cause."
        )
    result = cast(array, spec)
    if array.dtype != spec.dtype:
        lost = np.isinf(result) & ~np.isinf(array) if is_float(spec.dtype) else result != array
        if lost.any():
            normalized = spec.dtype == np.uint8 and is_float(array.dtype)
            raise InputError(
                f"{where}: input {spec.name!r} wants {spec}, and got {array.dtype} values such as "
                f"{array[lost].flat[0]!s}, which {spec.dtype} cannot hold. "
                + (
                    "Give pixels of 0 to 255, not normalized."
                    if normalized
                    else "Convert the data."
                )
            )
    return result


def shape_error(spec: TensorSpec, got: Shape, where: str) -> InputError:
    return InputError(
        f"{where}: input {spec.name!r} wants {spec}, and got shape {list(got)}. "
        + _likely_cause(spec.shape or (), got)
    )


def _likely_cause(want: tuple[int | str, ...], got: Shape) -> str:
    def fits(sample: Shape) -> bool:
        return len(sample) == len(want) - 1 and all(
            isinstance(a, str) or a == b for a, b in zip(want[1:], sample, strict=True)
        )

    if not want:
        return "It is a scalar: give one value per run, as an array of shape [runs]."
    rank = len(want) - 1
    for sample in (got[1:], got[2:], got):
        if rank >= 2 and len(sample) == rank:
            if fits(sample[-1:] + sample[:-1]):
                return (
                    "The data looks channels last (NHWC) and the model is channels first (NCHW): "
                    f"use numpy.moveaxis(data, -1, {-rank})."
                )
            if fits(sample[1:] + sample[:1]):
                return (
                    "The data looks channels first (NCHW) and the model is channels last (NHWC): "
                    f"use numpy.moveaxis(data, {-rank}, -1)."
                )
    if len(want) == 3 and len(got) >= 3 and want[0] == got[-1] != got[-3]:
        return "The data looks channels last: use numpy.moveaxis(data, -1, -3)."
    for axis in range(1, len(got) + 1):
        if want[axis : axis + 1] == (1,) and fits((*got[1:axis], 1, *got[axis:])):
            return f"An axis of size 1 is missing: use numpy.expand_dims(data, {axis})."
    if len(got) == len(want):
        axis = next((i for i in range(1, len(got)) if want[i] not in (got[i], str(want[i]))), 0)
        return f"Axis {axis} must be {want[axis]}, not {got[axis]}: resize or pad the samples."
    missing = "A batch dimension or another axis is missing. " if len(got) < len(want) else ""
    return f"{missing}Give {len(want)} dimensions, with the samples joined along axis 0."
