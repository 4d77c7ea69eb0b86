"""Results that stay on the GPU. Only their extremes, their sums and a sample of them are copied."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from trtq.graph.signature import Array, Feed, Shape
from trtq.ort.runtime import open_session, run_bound, run_session

SEPARATE_MEMORY = frozenset({"cuda"})  # the devices from which a result has to be copied
_WORTH_LEAVING = 1 << 16  # elements: a smaller result is copied sooner than reduced

_HEADER = '<ir_version: 8, opset_import: ["": 18]>'
_COPY = "copy (float[] x) => (float[] y) { y = Identity(x) }"
_PICK = """pick (float[] x, int64[] view, int64[] index) => (float[] y) {
    viewed = Reshape(x, view)
    y = Gather<axis = -1>(viewed, index)
}"""
_REDUCE = """reduce (float[] x, int64[] view) => (float[] lowest, float[] highest, float[] total) {
    axes = Constant<value = int64[2] {1, 3}>()
    viewed = Reshape(x, view)
    lowest = ReduceMin<keepdims = 0>(viewed, axes)
    highest = ReduceMax<keepdims = 0>(viewed, axes)
    total = ReduceSum<keepdims = 0>(viewed, axes)
}"""


@dataclass(frozen=True)
class OnDevice:
    """An FP32 result. Its `value` lives as long as the `binding` that it came from."""

    value: Any
    binding: Any
    device: str
    shape: Shape

    def through(self, text: str, **indices: Shape | Array) -> list[Array]:
        feed = {name: np.asarray(each, np.int64) for name, each in indices.items()}
        return run_session(_session(text, self.device), {"x": self.value, **feed})


Values: TypeAlias = "Array | OnDevice"


class Reduced(NamedTuple):
    lowest: Array
    highest: Array
    total: Array


def run_leaving(
    session: Any, feed: Feed, writes: list[str], kept: Collection[str], device: str
) -> list[Values]:
    """The results `writes`. Large ones among those that are `kept` stay on the device."""
    binding = run_bound(session, feed, {name: device if name in kept else "cpu" for name in writes})
    results: list[Values] = []
    for name, value in zip(writes, binding.get_outputs(), strict=True):
        if name not in kept:
            results.append(np.array(value.numpy()))
            continue
        result = OnDevice(value, binding, device, tuple(value.shape()))
        results.append(result if math.prod(result.shape) >= _WORTH_LEAVING else on_host(result))
    return results


def on_host(values: Values) -> Array:
    return values.through(_COPY)[0] if isinstance(values, OnDevice) else values


def picked(values: Values, view: Shape, index: Array) -> Array:
    """The elements at `index` along the last axis of `view`."""
    if isinstance(values, OnDevice):
        return values.through(_PICK, view=view, index=index)[0]
    return values.reshape(view).take(index, axis=-1)


def reduced(values: Values, view: Shape) -> Reduced:
    """Over the second and fourth axes of `view`. A NaN shows in the extremes."""
    if isinstance(values, OnDevice):
        result = Reduced(*values.through(_REDUCE, view=view))
        if np.isfinite(result.total).all():  # else there may be a NaN, which a device may skip
            return result
    rows = on_host(values).reshape(view)
    lowest, highest = rows.min((1, 3), initial=np.inf), rows.max((1, 3), initial=-np.inf)
    return Reduced(lowest, highest, np.einsum("rbca->rc", rows))  # thrice as fast as sum


@functools.cache
def _session(text: str, device: str) -> Any:
    return open_session(onnx.parser.parse_model(f"{_HEADER} {text}"), device=device)
