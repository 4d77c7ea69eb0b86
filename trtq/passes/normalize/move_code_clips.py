"""Move a Clip between a Q and its DQ, as Brevitas writes fewer than 8 bits, to before the Q.

    DQ(Clip(Q(x), low, high))  =  DQ(Q(Clip(x, (low - zero) * scale, (high - zero) * scale)))

TensorRT takes no operator on codes. Where the remaining codes fit, the pair becomes symmetric INT8
with the same scale, and so computes what it did. A weight is clipped once and for all.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import Graph, constant_at, given, made_by, op_of, producer
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.graph.signature import Array
from trtq.graph.writer import Writer
from trtq.targets.formats import INT8

_FBGEMM_CODES = (0, 127)  # of UINT8: PyTorch avoids an overflow so, and `requantize` knows that


def clips_codes(node: gs.Node) -> bool:
    return op_of(node) == "Clip" and is_q(producer(node.inputs[0]))


def move_code_clips(graph: Graph) -> int:
    """Constants must be folded. Returns how many were moved."""
    count = sum(_move(graph, node) for node in list(graph.nodes) if clips_codes(node))
    if count:
        graph.tidy()
    return count


def _move(graph: Graph, clip: gs.Node) -> bool:
    q, readers = Quantizer(producer(clip.inputs[0])), list(clip.outputs[0].outputs)
    source, codes = q.node.inputs[0], _code_range(clip, q)
    if codes is None or q.scale is None or q.zero is None or q.is_blocked:
        return False
    if graph.is_output(clip.outputs[0]) or not all(_undoes(each, q) for each in readers):
        return False
    if not is_constant(source) and q.code_type == np.uint8 and codes == _FBGEMM_CODES:
        return False
    if not (q.scale > 0).all() or (q.is_per_axis and source.shape is None):
        return False

    rank = len(source.shape or ())
    scale, zero = q.shaped(q.scale, rank), q.shaped(q.zero.astype(np.int64), rank)
    low, high = codes[0] - zero, codes[1] - zero
    fits = low.min() >= -INT8.largest - 1 and high.max() <= INT8.largest
    if is_constant(source):
        bounds = low * scale, high * scale
        source = derive(graph.fresh(source.name), source, lambda w: w.clip(*bounds))
    elif not (fits and low.max() <= -INT8.largest and high.min() == INT8.largest):
        source = _clipped(graph, clip, source, low * scale, high * scale, q.scale.dtype)

    parameters = list(q.node.inputs[1:])
    attrs = {name: value for name, value in q.node.attrs.items() if name != "output_dtype"}
    code_type = np.int8 if fits else q.code_type
    if fits or given(q.node, 2) is None:
        parameters[1:] = [graph.constant(f"{clip.name}/zero", np.zeros(q.scale.shape), code_type)]
    stem = f"{clip.outputs[0].name}/codes"
    moved = graph.add("QuantizeLinear", [source, *parameters], stem, code_type, **attrs)
    moved.shape = clip.outputs[0].shape
    for dq in readers:
        dq.inputs = [moved, dq.inputs[1], parameters[1]]
    return True


def _code_range(clip: gs.Node, q: Quantizer) -> tuple[int, int] | None:
    """None for bounds that are computed at run time, and for codes that are not integers."""
    if "int" not in q.code_type.name:
        return None
    limits = ml_dtypes.iinfo(q.code_type)
    ends = [int(limits.min), int(limits.max)]
    for index in (0, 1):
        if given(clip, 1 + index) is not None:
            bound = constant_at(clip, 1 + index)
            if bound is None:
                return None
            ends[index] = int(bound.item())
    return ends[0], ends[1]


def _undoes(node: gs.Node, q: Quantizer) -> bool:
    zero = Quantizer(node).zero if is_dq(node) else None
    return zero is not None and q.zero is not None and np.array_equal(zero.ravel(), q.zero.ravel())


def _clipped(
    graph: Graph, clip: gs.Node, x: gs.Tensor, low: Array, high: Array, dtype: np.dtype[np.generic]
) -> gs.Tensor:
    """The Clip takes a Relu's place, so that TensorRT still fuses it into the layer before."""
    if made_by(x) == "Relu" and low.min() >= 0:
        x = producer(x).inputs[0]
    write, low, high = Writer(graph, clip.name), np.asarray(low, dtype), np.asarray(high, dtype)
    result = write("Min", write("Max", x, low), high) if low.ndim else write("Clip", x, low, high)
    result.dtype, result.shape = x.dtype, x.shape
    return result
