"""Holding FP16 and BF16 weights as they are, and widening each only while it is used."""

from __future__ import annotations

import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.constants import LazyConstant, is_constant
from trtq.graph.ir import Graph, op_of, reroute
from trtq.graph.operators import WORKING_OPS
from trtq.graph.writer import Writer

_WEIGHT_READERS = WORKING_OPS | {"Gather"}


def widen_while_running(graph: Graph) -> None:
    """Each layer gets a Cast of its own, so that no wide weight waits for the backward pass."""
    write = Writer(graph, "widen")
    for tensor in list(graph.all_tensors().values()):
        if not isinstance(tensor, LazyConstant) or tensor.narrow is None:
            continue
        narrow = tensor.narrow.copy()
        narrow.name = graph.fresh(narrow.name)
        for reader in list(tensor.outputs):
            activations = [t for t in reader.inputs if t.name and not is_constant(t)]
            if activations and op_of(reader) in _WEIGHT_READERS:
                late = _once_there_is(activations[0], narrow, write)
                reroute(tensor, write("Cast", late, to=TensorProto.FLOAT), [reader])
        reroute(tensor, write("Cast", narrow, to=TensorProto.FLOAT), list(tensor.outputs))
    graph.tidy()


def _once_there_is(activation: gs.Tensor, weight: gs.Constant, write: Writer) -> gs.Variable:
    """`weight`, unchanged, by way of an empty slice of `activation`.

    ONNX Runtime runs the nodes that it fuses or inserts after all others that are ready. A Cast of
    a weight alone is always ready, so every weight would be wide at once.
    """
    flat = write("Reshape", activation, write.ints(-1))
    nothing = write(
        "Cast", write("Slice", flat, write.ints(0), write.ints(0)), to=TensorProto.INT64
    )
    return write("Reshape", weight, write("Concat", write.ints(*weight.shape), nothing, axis=0))
