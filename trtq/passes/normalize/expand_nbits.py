"""Write ONNX Runtime's MatMulNBits as a MatMul on a weight behind a DQ with a scale per block.

    w[k, n] = (code[n, k] - zero[n, k // block]) * scale[n, k // block]

Codes and zero points are packed into bytes from the low bits up. An omitted zero point is the
middle code. With fractional zero points or shuffled blocks, which no DQ has, the weight is float.
"""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import Graph, constant_at, given, is_real, op_of
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.graph.signature import Array
from trtq.passes.normalize.expand_tables import GATHER, expand_tables
from trtq.passes.normalize.expansion import Expansion, expand

_OP = "com.microsoft.MatMulNBits"
_BLOCKS_SINCE = 21  # the opset


def opset_for_nbits(graph: Graph) -> int:
    """The lowest in which standard operators can keep the codes of ONNX Runtime's own."""
    return _BLOCKS_SINCE if any(map(_needs_later_codes, graph.nodes)) else 0


def _needs_later_codes(node: gs.Node) -> bool:
    if node.domain and (is_q(node) or is_dq(node)):
        return Quantizer(node).code_type.name in ("int4", "uint4", "int16", "uint16")
    return op_of(node) in (_OP, GATHER)


def expand_nbits(graph: Graph) -> None:
    expand(graph, {_OP: _as_matmul})
    expand_tables(graph)


def _as_matmul(write: Expansion, node: gs.Node) -> gs.Tensor:
    graph, packed = write.graph, node.inputs[1]
    depth, width, block = (node.attrs[name] for name in ("K", "N", "block_size"))
    bits, blocks = node.attrs.get("bits", 4), math.ceil(depth / block)
    is_plain = bits in (2, 4, 8) and not node.attrs.get("weight_prepacked")
    if not is_plain or not all(is_constant(t) and all(t.shape) for t in node.inputs[1:5] if t.name):
        raise write.refusal(
            "its weight is not a constant of 2, 4 or 8 bits in the usual layout",
            "Give trtq the float model.",
        )
    scales = node.inputs[2].values.reshape(width, blocks).T
    zeros = np.full((blocks, width), 1 << (bits - 1))
    is_fractional = given(node, 3) is not None and is_real(node.inputs[3])
    if is_fractional:
        zeros = node.inputs[3].values.reshape(width, blocks).T
    elif given(node, 3) is not None:
        zeros = _unpacked(node.inputs[3].values, bits, width, blocks)

    def codes(values: Array) -> Array:
        return _unpacked(values, bits, width, depth)

    name, shape, order = graph.fresh(packed.name), (depth, width), constant_at(node, 4)
    if is_fractional or order is not None or graph.opset < _BLOCKS_SINCE:
        rows = np.arange(depth) // block if order is None else order[:depth]

        def real(values: Array) -> Array:
            return (codes(values).astype(np.float32) - zeros[rows]) * scales[rows]

        weight = derive(name, packed, real, dtype=scales.dtype, shape=shape)
    else:
        dtype = np.uint8 if bits == 8 else ml_dtypes.uint4
        weight = write(
            "DequantizeLinear",
            derive(name, packed, codes, dtype=dtype, shape=shape),
            graph.constant(f"{node.name}/scales", scales),
            graph.constant(f"{node.name}/zeros", zeros.astype(np.uint8), dtype),
            axis=0,
            block_size=block,
        )
    return write.biased(write.layer("MatMul", node.inputs[0], weight), 5)


def _unpacked(packed: Array, bits: int, columns: int, rows: int) -> Array:
    """As [row, column]. Each column is packed by itself, and padded."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    values = (packed.reshape(columns, -1, 1) >> shifts) & np.uint8((1 << bits) - 1)
    return np.asarray(values.reshape(columns, -1)[:, :rows].T)
