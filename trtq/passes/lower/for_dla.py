"""Restate what DLA lacks in nodes that it runs. It computes the same.

A MaxPool with a window over 8     smaller ones in a row, which overlap by one
A mean over a fixed H and W        AveragePools whose windows multiply to those
A ConvTranspose with padding       one without, and a Slice
HardSigmoid, HardSwish             Clip(alpha x + beta, 0, 1), and x times that
Neg                                a Mul
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, constant_at, op_of
from trtq.graph.types import infer_types
from trtq.graph.windows import transposed_windows
from trtq.passes.lower.rewriter import TO_THE_END, Rewriter
from trtq.targets.dla import LARGEST_POOL

# For each new tensor: the old one whose range holds for it, or a range of its own.
NewRanges: TypeAlias = dict[str, str | float]


def fit_to_dla(graph: Graph) -> NewRanges:
    found: NewRanges = {}
    nodes = [node for node in graph.nodes if op_of(node) in _REWRITES]
    for node in (node for node in nodes if node.inputs[0].dtype in (np.float32, np.float16)):
        found |= _REWRITES[node.op](Rewriter(graph, node), node)
    if nodes:
        infer_types(graph.tidy())
    return found


def _max_pool(write: Rewriter, node: gs.Node) -> NewRanges:
    attrs, source = node.attrs, node.inputs[0]
    kernel, pads = list(attrs["kernel_shape"]), list(attrs.get("pads", [0] * 4))
    is_plain = attrs.get("auto_pad", "NOTSET") == "NOTSET" and not attrs.get("ceil_mode")
    is_plain = is_plain and max(attrs.get("dilations", [1])) == 1 and len(node.outputs) == 1
    if (
        not is_plain
        or len(kernel) != 2
        or any(p >= k for p, k in zip(pads, kernel * 2, strict=True))
    ):
        return {}
    found: NewRanges = {}
    while max(kernel) > LARGEST_POOL:
        window = [min(size, LARGEST_POOL) if size > LARGEST_POOL else 1 for size in kernel]
        kernel = [size - part + 1 for size, part in zip(kernel, window, strict=True)]
        early = [max(pad - size + 1, 0) for pad, size in zip(pads, kernel * 2, strict=True)]
        pads = [pad - part for pad, part in zip(pads, early, strict=True)]
        node.inputs[0] = write("MaxPool", node.inputs[0], kernel_shape=window, pads=early)
        node.attrs |= {"kernel_shape": kernel, "pads": pads}
        found[node.inputs[0].name] = source.name
    return found


def _mean(write: Rewriter, node: gs.Node) -> NewRanges:
    source = pooled = node.inputs[0]
    shape = list(source.shape or ())
    if len(shape) != 4 or not all(isinstance(size, int) for size in shape[2:]):
        return {}
    if node.op == "ReduceMean":
        axes = node.attrs.get("axes", constant_at(node, 1))
        if axes is None or sorted(int(axis) % 4 for axis in axes) != [2, 3]:
            return {}
    rows, columns = (_factors(size) for size in shape[2:])
    if rows is None or columns is None:
        return {}
    count = max(len(rows), len(columns), 1)
    windows = [[(each[i:] or [1])[0] for each in (rows, columns)] for i in range(count)]
    keeps_axes = node.attrs.get("keepdims", 1)
    found: NewRanges = {}
    for window in windows[:-1] if keeps_axes else windows:
        pooled = write("AveragePool", pooled, kernel_shape=window, strides=window)
        found[pooled.name] = source.name
    if keeps_axes:
        write.become("AveragePool", pooled, kernel_shape=windows[-1], strides=windows[-1])
    else:
        write.become("Flatten", pooled)
    return found


def _factors(size: int) -> list[int] | None:
    """None if one is too large for a window."""
    found = []
    while size > 1:
        factor = max(each for each in range(1, LARGEST_POOL + 1) if size % each == 0)
        if factor == 1:
            return None
        found.append(factor)
        size //= factor
    return found


def _transposed(write: Rewriter, node: gs.Node) -> NewRanges:
    windows = transposed_windows(node)
    if windows is None or len(windows) != 2 or not any(any(each.pads) for each in windows):
        return {}
    if any(each.output_padding > each.pads[1] for each in windows):
        return {}
    for name in ("pads", "auto_pad", "output_shape", "output_padding"):
        node.attrs.pop(name, None)
    whole, result = write.detach()
    starts = [each.pads[0] for each in windows]
    ends = [each.output_padding - each.pads[1] or TO_THE_END for each in windows]
    write.make(result, "Slice", whole, write.ints(*starts), write.ints(*ends), write.ints(2, 3))
    return {whole.name: result.name}


def _hard(write: Rewriter, node: gs.Node) -> NewRanges:
    x, is_swish = node.inputs[0], node.op == "HardSwish"
    alpha, beta = node.attrs.get("alpha", 1 / 6 if is_swish else 0.2), node.attrs.get("beta", 0.5)
    slope, offset, low, high = (np.asarray(each, x.dtype) for each in (alpha, beta, 0, 1))
    scaled = write("Mul", x, slope)
    line = write("Add", scaled, offset)
    found: NewRanges = {scaled.name: max(abs(beta), abs(1 - beta)), line.name: 1.0}
    if is_swish:
        gate = write("Clip", line, low, high)
        write.become("Mul", x, gate)
        return found | {gate.name: 1.0}
    write.become("Clip", line, low, high)
    return found


def _negation(write: Rewriter, node: gs.Node) -> NewRanges:
    write.become("Mul", node.inputs[0], np.asarray(-1, node.inputs[0].dtype))
    return {}


_REWRITES: dict[str, Callable[[Rewriter, gs.Node], NewRanges]] = {
    "MaxPool": _max_pool,
    "GlobalAveragePool": _mean,
    "ReduceMean": _mean,
    "ConvTranspose": _transposed,
    "HardSigmoid": _hard,
    "HardSwish": _hard,
    "Neg": _negation,
}
