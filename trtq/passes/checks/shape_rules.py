"""What operators require of their inputs' shapes, where ONNX's own inference lets it pass.

Each rule is given a node whose shapes are all known, and says whether they fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtq.graph.signature import Array, Shape


@dataclass(frozen=True)
class Operands:
    """An optional input that is left out has the shape (). `values` is None where not known."""

    attrs: Mapping[str, Any]
    shapes: Sequence[Shape]
    values: Sequence[Array | None]
    result: Shape

    def optional(self, slot: int) -> Shape:
        return self.shapes[slot] if slot < len(self.shapes) else ()


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return all(size in (1, wanted) for size, wanted in pairs)


def _window(node: Operands) -> bool:
    """The kernel fits inside the padded input."""
    if node.attrs.get("auto_pad", b"").startswith(b"SAME") or node.attrs.get("ceil_mode"):
        return True
    sizes = node.shapes[0][2:]
    kernel = node.attrs.get("kernel_shape") or node.shapes[1][2:]
    dilations = node.attrs.get("dilations") or [1] * len(sizes)
    pads = node.attrs.get("pads") or [0] * (2 * len(sizes))
    return all(
        size + pads[axis] + pads[axis + len(sizes)] > (kernel[axis] - 1) * dilations[axis]
        for axis, size in enumerate(sizes)
    )


def _conv(node: Operands) -> bool:
    source, weight = node.shapes[:2]
    return source[1] == weight[1] * node.attrs.get("group", 1) and _window(node)


def _conv_transpose(node: Operands) -> bool:
    return node.shapes[0][1] == node.shapes[1][0]


def _gemm(node: Operands) -> bool:
    left, right = node.shapes[:2]
    terms = left[0 if node.attrs.get("transA") else 1]
    are_equal = terms == right[1 if node.attrs.get("transB") else 0]
    return are_equal and _broadcasts_to(node.optional(2), node.result)


def _einsum(node: Operands) -> bool:
    """A letter stands for one size, or for 1."""
    terms = node.attrs["equation"].decode().replace(" ", "").split("->")[0].split(",")
    sizes: dict[str, set[int]] = {}
    for term, shape in zip(terms, node.shapes, strict=False):
        before, _, after = term.partition("...")
        leading = zip(before, shape, strict=False)
        trailing = zip(reversed(after), reversed(shape), strict=False)
        for letter, size in (*leading, *trailing):
            sizes.setdefault(letter, set()).add(size)
    return all(len(each - {1}) <= 1 for each in sizes.values())


def _reshape(node: Operands) -> bool:
    return math.prod(node.shapes[0]) == math.prod(node.result)


def _gather(node: Operands) -> bool:
    """As a sequence that is longer than its table of positions does not."""
    indices, size = node.values[1], node.shapes[0][node.attrs.get("axis", 0)]
    if indices is None or not indices.size:
        return True
    return bool(-size <= indices.min() and indices.max() < size)


def _scaled_in_place(node: Operands) -> bool:
    return all(_broadcasts_to(shape, node.shapes[0]) for shape in node.shapes[1:])


def _scaled_by_channel(node: Operands) -> bool:
    return len(node.shapes[0]) < 2 or node.shapes[1] == node.shapes[0][1:2]


def _recurrent(node: Operands) -> bool:
    """The initial states have the input's batch."""
    axis = 0 if node.attrs.get("layout") else 1
    source, states = node.shapes[0], filter(None, (node.optional(5), node.optional(6)))
    return source[2] == node.shapes[1][2] and all(each[axis] == source[axis] for each in states)


RULES: dict[str, Callable[[Operands], bool]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "Gather": _gather,
    "Gemm": _gemm,
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _window),
    **dict.fromkeys(("Reshape", "SpaceToDepth", "DepthToSpace"), _reshape),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "PRelu"), _scaled_in_place),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _scaled_by_channel),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
}
