"""Undo the Flatten and Reshape that opset conversion puts around a Softmax on the last axis.

They do nothing there, and would hide attention from TensorRT's fusions.
"""

from __future__ import annotations

from trtq.graph.ir import Graph, made_by, op_of, producer


def unflatten_softmax(graph: Graph) -> None:
    for node in graph.nodes:
        if op_of(node) not in ("Softmax", "LogSoftmax") or made_by(node.inputs[0]) != "Flatten":
            continue
        flatten, reshape = node.inputs[0].inputs[0], graph.sole_reader(node.outputs[0])
        source = flatten.inputs[0]
        if reshape is None or op_of(reshape) != "Reshape" or not source.shape:
            continue
        shape = producer(reshape.inputs[1])
        restores = shape is not None and op_of(shape) == "Shape" and shape.inputs[0] is source
        last = flatten.attrs.get("axis", 1) in (-1, len(source.shape) - 1)
        if restores and last and node.attrs.get("axis", -1) in (-1, 1):
            result = reshape.outputs.pop()
            node.inputs, node.outputs, node.attrs["axis"] = [source], [result], -1
    graph.tidy()
