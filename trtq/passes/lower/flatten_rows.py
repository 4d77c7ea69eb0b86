"""Give a MatMul with weights in blocks its input as one matrix, where a Reshape makes that input.

TensorRT-RTX merges the Reshape that joins attention's heads into the projection after it, and then
has no kernel that reads packed weights: it expands them on every run. It does not merge a Reshape
that also joins the leading axes.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, made_by, producer
from trtq.passes.lower.rewriter import Rewriter
from trtq.plan.plan import Pair


def flatten_rows(graph: Graph, weights: Iterable[Pair]) -> None:
    nodes = graph.by_name()
    layers = [nodes[pair.node] for pair in weights if pair.spec.block_size]
    layers = [node for node in layers if node.op == "MatMul" and _is_reshaped(node.inputs[0])]
    for node in layers:
        write, (data, weight) = Rewriter(graph, node), node.inputs
        inputs, outputs = weight.shape
        node.inputs[0] = write("Reshape", data, write.ints(-1, inputs))
        inner, result = write.detach()
        node.inputs[0].dtype, inner.dtype = data.dtype, result.dtype
        shape = write("Concat", write("Shape", data, end=-1), write.ints(outputs), axis=0)
        write.make(result, "Reshape", inner, shape, allowzero=1)
    if layers:
        graph.tidy()


def _is_reshaped(tensor: gs.Tensor) -> bool:
    is_matrix = tensor.shape is not None and len(tensor.shape) < 3
    while made_by(tensor) == "Cast":
        tensor = producer(tensor).inputs[0]
    return made_by(tensor) == "Reshape" and not is_matrix
