"""Write ONNX Runtime's operators on tables in blocks, and on 4-bit code books, as standard ones.

    GatherBlockQuantized(codes, i)   Gather(DQ(codes), i), with a scale for each block
    MatMulBnb4(x, codes, peaks)      MatMul(x, w), where w is book[code] * peak, as floats

A table whose codes are floats becomes float too. TensorRT has no kernel for a code book.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import Graph, constant_at, is_real
from trtq.graph.quantizers import ScaleLayout
from trtq.graph.signature import Array
from trtq.passes.normalize.expansion import Expansion, expand
from trtq.targets.formats import INT4

GATHER = "com.microsoft.GatherBlockQuantized"
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12  # bitsandbytes' own, and not E2M1
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_BOOKS = np.array([(*_FP4, *-_FP4), _NF4], np.float32)  # by `quant_type`


def expand_tables(graph: Graph) -> None:
    expand(graph, {GATHER: _as_gather, "com.microsoft.MatMulBnb4": _as_matmul})


def _require_constants(write: Expansion, tensors: list[gs.Tensor]) -> None:
    if not all(is_constant(each) for each in tensors if each.name):
        raise write.refusal("its codes or scales are not constants", "Give trtq the float model.")


def _as_gather(write: Expansion, node: gs.Node) -> gs.Tensor:
    graph, (stored, indices, scales) = write.graph, node.inputs[:3]
    _require_constants(write, [stored, *node.inputs[2:]])
    axis = node.attrs.get("quantize_axis", 1) % len(stored.shape)
    block = node.attrs.get("block_size", 128) or stored.shape[axis]
    codes, zeros = stored, constant_at(node, 3)
    if stored.dtype == np.uint8:
        bits = node.attrs.get("bits", 4)
        dtype = np.uint8 if bits == 8 else ml_dtypes.uint4
        shape = (*stored.shape[:-1], stored.shape[-1] * 8 // bits)
        name = graph.fresh(stored.name)
        codes = derive(name, stored, lambda each: _unpacked(each, bits), dtype=dtype, shape=shape)
        if zeros is None:
            zeros = np.full(scales.shape, 1 << (bits - 1), np.uint8)
        else:
            zeros = _unpacked(zeros, bits)[..., : scales.shape[-1]]

    if is_real(codes) or graph.opset < INT4.lowest_opset:
        layout, steps = ScaleLayout(axis, block), scales.values.astype(np.float32)

        def real(values: Array) -> Array:
            shift = 0 if zeros is None else layout.spread(zeros.astype(np.float32), values.shape)
            step = steps if steps.size == 1 else layout.spread(steps, values.shape)
            return np.asarray((values.astype(np.float32) - shift) * step)

        table = derive(graph.fresh(stored.name), codes, real, dtype=scales.dtype)
    else:
        zero = [] if zeros is None else [graph.constant(f"{node.name}/zeros", zeros, codes.dtype)]
        table = write("DequantizeLinear", codes, scales, *zero, axis=axis, block_size=block)
    return write.layer("Gather", table, indices, axis=node.attrs.get("gather_axis", 0))


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis, from the low bits up."""
    values = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return np.asarray(values.reshape(*packed.shape[:-1], -1), np.uint8)


def _as_matmul(write: Expansion, node: gs.Node) -> gs.Tensor:
    """The weight is stored flat as [N, K], with each byte's first code in its high bits."""
    _require_constants(write, node.inputs[1:])
    x, packed, peaks = node.inputs
    depth, width, block = (node.attrs[name] for name in ("K", "N", "block_size"))
    book, steps = _BOOKS[node.attrs["quant_type"]], peaks.values.astype(np.float32)
    transposes = node.attrs.get("transB", 1)

    def real(values: Array) -> Array:
        codes = np.stack([values >> 4, values & 15], -1).ravel()[: depth * width]
        weight = (book[codes] * np.repeat(steps, block)[: codes.size]).reshape(width, depth)
        return np.ascontiguousarray(weight.T if transposes else weight)

    shape = (depth, width) if transposes else (width, depth)
    weight = derive(write.graph.fresh(packed.name), packed, real, dtype=peaks.dtype, shape=shape)
    return write.layer("MatMul", x, weight)
