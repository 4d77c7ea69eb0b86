"""Give RNN, GRU and LSTM a name for each output, and their steps on the first axis.

A layer that only gives its last state has "" as its first output, and every pass knows a node by
that one. `layout=1` puts the batch first, which neither ONNX Runtime nor TensorRT takes:

    X, states  [batch, n, size]               are  [n, batch, size]               transposed
    Y          [batch, step, direction, size]  is  [step, direction, batch, size]  transposed
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, op_of
from trtq.graph.operators import RECURRENT
from trtq.passes.normalize.expansion import Expansion, everywhere, expand

_BATCHED_INPUTS = (0, 5, 6)  # X, and the initial states
_SWAP = [1, 0, 2]


def name_omitted_outputs(graph: Graph) -> None:
    everywhere(graph, [*RECURRENT, "com.microsoft.DynamicQuantizeLSTM"], _name_outputs)


def put_steps_first(graph: Graph) -> None:
    expand(graph, dict.fromkeys(RECURRENT, _steps_first))


def _name_outputs(graph: Graph) -> int:
    count = 0
    for node in graph.nodes:
        if op_of(node).removeprefix("com.microsoft.DynamicQuantize") not in RECURRENT:
            continue
        stem = next(tensor.name for tensor in node.outputs if tensor.name)
        for slot, tensor in enumerate(node.outputs):
            if not tensor.name:
                node.outputs[slot] = gs.Variable(graph.fresh(f"{stem}/unused"))
                count += 1
    return count


def _steps_first(write: Expansion, node: gs.Node) -> list[gs.Tensor] | None:
    if not node.attrs.get("layout"):
        return None
    inputs = [
        write("Transpose", tensor, perm=_SWAP)
        if slot in _BATCHED_INPUTS and tensor.name
        else tensor
        for slot, tensor in enumerate(node.inputs)
    ]
    results = [gs.Variable(write.graph.fresh(tensor.name)) for tensor in node.outputs]
    attrs = {name: value for name, value in node.attrs.items() if name != "layout"}
    write.graph.add_node(node.op, inputs, results, **attrs).name = node.name
    states = [write("Transpose", state, perm=_SWAP) for state in results[1:]]
    return [write("Transpose", results[0], perm=[2, 0, 1, 3]), *states]
