"""A quantized ConvTranspose as a Conv whose channels are then laid out in space.

Along an axis with stride s and dilation d, before the pads are cut off,

    y[s m + r] = sum over q of  x[m - q] weight[(r + s q) / d]

So each phase r is a Conv with stride 1, on every s-th tap. All phases make one Conv with s times
the output channels, a DepthToSpace interleaves them, and a Slice cuts the pads off. A 4x4 kernel
with stride 2 becomes 2x2, with the same work. Taps that a phase lacks are 0. The codes and the
scales stay the same. TensorRT-RTX runs that Conv in INT8, and no ConvTranspose.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import Graph, given, op_of
from trtq.graph.signature import Array
from trtq.graph.windows import Window, transposed_windows
from trtq.passes.lower.rewriter import TO_THE_END, Rewriter
from trtq.plan.plan import Pair


@dataclass(frozen=True)
class _Phases:
    """One axis of the Conv."""

    taps: Array  # [phase, tap]: the ConvTranspose's tap, or -1 for a zero
    dilation: int
    pads: tuple[int, int]
    cuts: tuple[int, int]  # from the interleaved result


def rewrite_upsampling(graph: Graph, pairs: Sequence[Pair]) -> list[Pair]:
    """Each layer whose kernel has one of `pairs`. Returns those, with their scales to suit."""
    nodes, result = graph.by_name(), []
    for pair in pairs:
        node = nodes[pair.node]
        is_kernel = op_of(node) == "ConvTranspose" and pair.slot == 1
        windows = transposed_windows(node) if is_kernel else None
        if windows is None or not all(
            isinstance(size, int) for size in node.inputs[1].shape or "?"
        ):
            result.append(pair)
            continue
        outputs, groups = node.inputs[1].shape[1], node.attrs.get("group", 1)
        _rewrite(Rewriter(graph, node), [_phases_of(window) for window in windows])
        if pair.spec.axis is not None or is_constant(node.inputs[1]):
            scales = np.tile(np.resize(pair.scale, outputs), groups)
            scales = _for_each_phase(scales, node.inputs[1].shape[0], groups)
            if len(scales) > 1:
                pair = replace(pair, spec=replace(pair.spec, axis=0), scale=scales)
        result.append(pair)
    graph.tidy()
    return result


def _phases_of(window: Window) -> _Phases:
    stride, reach = window.stride, window.reach
    span = math.ceil(reach / stride)  # of the inputs that one output reads
    dilation = window.dilation if stride == 1 else 1
    offsets = np.arange(stride)[:, None] + stride * np.arange(0, span, dilation)[::-1]
    is_tap = (offsets % window.dilation == 0) & (offsets < reach)

    # Only the places m that reach the result are computed. `last` counts from the input's last.
    start, end = window.pads
    past_last = reach + window.output_padding - end
    first = min(start // stride, span - 1)
    last = max((past_last - 1) // stride, 0)
    return _Phases(
        taps=np.where(is_tap, offsets // window.dilation, -1),
        dilation=dilation,
        pads=(span - 1 - first, last),
        cuts=(start - stride * first, stride * (last + 1) - past_last),
    )


def _rewrite(write: Rewriter, axes: Sequence[_Phases]) -> None:
    node, groups = write.node, write.node.attrs.get("group", 1)
    strides, kernel = ([axis.taps.shape[index] for axis in axes] for index in (0, 1))
    channels, result = node.inputs[1].shape[1] * groups, node.outputs[0]
    node.inputs[1] = _kernel(write, axes, groups)
    if (bias := given(node, 2)) is not None:
        order = _for_each_phase(np.arange(channels), node.inputs[1].shape[0], groups)
        if is_constant(bias):
            node.inputs[2] = write.graph.constant(bias.name, bias.values[order])
        else:
            node.inputs[2] = write("Gather", bias, order)
    settings = {
        "group": (groups, 1),
        "dilations": ([axis.dilation for axis in axes], [1] * len(axes)),
        "pads": ([axis.pads[end] for end in (0, 1) for axis in axes], [0] * 2 * len(axes)),
    }
    attrs = {name: value for name, (value, default) in settings.items() if value != default}
    node.op, node.attrs = "Conv", {"kernel_shape": kernel, **attrs}

    tensor = write.detach()[0]
    tensor.dtype = result.dtype
    if math.prod(strides) > 1:
        tensor = _interleaved(write, tensor, strides, channels, groups)
    if any(any(axis.cuts) for axis in axes):
        tensor.dtype = result.dtype
        starts = write.ints(*(axis.cuts[0] for axis in axes))
        ends = write.ints(*(-axis.cuts[1] or TO_THE_END for axis in axes))
        tensor = write("Slice", tensor, starts, ends, write.ints(*range(2, 2 + len(axes))))
    tensor.inputs[0].outputs = [result]


def _for_each_phase(by_channel: Array, count: int, groups: int) -> Array:
    """The Conv's `count` outputs are in the order [phase, channel], as suits a channels-last
    layout. With groups they must be [channel, phase]."""
    phases = count // len(by_channel)
    return np.tile(by_channel, phases) if groups == 1 else np.repeat(by_channel, phases)


def _kernel(write: Rewriter, axes: Sequence[_Phases], groups: int) -> gs.Tensor:
    """A computed kernel gets as nodes the steps that a constant one gets at once."""
    old = write.node.inputs[1]
    inputs, outputs, *sizes = old.shape
    taps = _flat_taps(axes, sizes)
    grouped = (groups, inputs // groups, outputs, math.prod(sizes))
    order = [0, 3, 2, 1, 4] if groups == 1 else [0, 2, 3, 1, 4]  # of [*grouped[:3], phase, tap]
    shape = (groups * outputs * len(taps), inputs // groups, *(a.taps.shape[1] for a in axes))
    if is_constant(old):
        change = functools.partial(_rearranged, grouped, taps, order, shape)
        return derive(write.graph.fresh(old.name), old, change, shape=shape)
    padded = write("Pad", write("Reshape", old, write.ints(*grouped)), write.ints(*[0] * 7, 1))
    picked = write("Transpose", write("Gather", padded, taps, axis=3), perm=order)
    new = write("Reshape", picked, write.ints(*shape))
    new.dtype, new.shape = old.dtype, shape
    return new


def _rearranged(grouped: Any, taps: Array, order: Any, shape: Any, weight: Array) -> Array:
    padded = np.pad(weight.reshape(grouped), [(0, 0)] * 3 + [(0, 1)])
    return padded.take(taps, axis=3).transpose(order).reshape(shape)


def _flat_taps(axes: Sequence[_Phases], sizes: Sequence[int]) -> Array:
    """[phase, tap] over all axes: places in the flattened kernel, or the one after it."""
    count = math.prod(sizes)
    places = np.pad(np.arange(count).reshape(sizes), (0, 1), constant_values=count)
    for index, axis in enumerate(axes):
        places = places.take(axis.taps, 2 * index)
    by_phase = places.transpose([*range(0, places.ndim, 2), *range(1, places.ndim, 2)])
    return by_phase.reshape(math.prod(by_phase.shape[: len(axes)]), -1).astype(np.int64)


def _interleaved(
    write: Rewriter, tensor: gs.Variable, strides: list[int], channels: int, groups: int
) -> gs.Variable:
    if len(strides) == 2 and strides[0] == strides[1]:
        mode = "DCR" if groups == 1 else "CRD"
        return write("DepthToSpace", tensor, blocksize=strides[0], mode=mode)
    rank = len(strides)
    sizes = write("Slice", write("Shape", tensor), write.ints(2), write.ints(TO_THE_END))
    if groups == 1:
        split, channel_axis, first_phase = (*strides, channels), 1 + rank, 1
    else:
        split, channel_axis, first_phase = (channels, *strides), 1, 2
    apart = write("Reshape", tensor, write("Concat", write.ints(0, *split), sizes, axis=0))
    woven = [axis for i in range(rank) for axis in (2 + rank + i, first_phase + i)]
    ordered = write("Transpose", apart, perm=[0, channel_axis, *woven])
    larger = write("Mul", sizes, write.ints(*strides))
    return write("Reshape", ordered, write("Concat", write.ints(0, channels), larger, axis=0))
