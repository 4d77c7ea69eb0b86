"""How much memory a model's weights take."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant, size_of, stored_size
from trtq.graph.ir import Graph
from trtq.graph.protos import is_four_bits
from trtq.graph.quantizers import Quantizer, is_q


def weight_bytes(graph: Graph) -> int:
    """With their scales. A weight that only a Q reads counts as its codes, which TensorRT keeps."""
    return sum(map(_kept_bytes, filter(is_constant, graph.all_tensors().values())))


def _kept_bytes(constant: gs.Constant) -> int:
    readers = constant.outputs
    if not readers or not all(is_q(node) and node.inputs[0] is constant for node in readers):
        return stored_size(constant)
    codes = Quantizer(readers[0]).code_type
    return (size_of(constant) + 1) // 2 if is_four_bits(codes) else size_of(constant)
