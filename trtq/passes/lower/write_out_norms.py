"""Write a normalization in plain operators, for a parser that cannot import it.

    LayerNormalization:  c = x - mean(x),  y = c / sqrt(mean(c²) + epsilon) * scale + bias
    RMSNormalization:    c = x,            y = c / sqrt(mean(c²) + epsilon) * scale

ONNX's own definitions compute their axes at run time, which the parser refuses. The squares are
taken in FP32.
"""

from __future__ import annotations

import numpy as np

from trtq.graph.ir import given
from trtq.passes.lower.rewriter import Rewriter

NORMS = ("LayerNormalization", "RMSNormalization")


def write_out_norm(write: Rewriter) -> bool:
    node = write.node
    data, scale, bias = node.inputs[0], node.inputs[1], given(node, 2)
    axis = node.attrs.get("axis", -1)
    if scale.dtype is None or (axis >= 0 and data.shape is None):
        return False
    axes = list(range(axis - len(data.shape) if axis >= 0 else axis, 0))

    centred = write.cast(data, np.float32)
    statistics = []
    if node.op == "LayerNormalization":
        statistics.append(write.reduce("ReduceMean", centred, axes))
        centred = write("Sub", centred, statistics[0])
    variance = write.reduce("ReduceMean", write("Mul", centred, centred), axes)
    deviation = write("Sqrt", write("Add", variance, float(node.attrs.get("epsilon", 1e-5))))
    normal = write("Div", centred, deviation)
    normal.dtype = np.dtype(np.float32)

    extras, node.outputs = list(node.outputs[1:]), node.outputs[:1]
    steps = ("Identity", *statistics), ("Reciprocal", deviation)
    for result, step in zip(extras, steps, strict=False):
        if result.name:
            write.make(result, *step)
    if bias is None:
        write.become("Mul", write.cast(normal, scale.dtype), scale)
    else:
        write.become("Add", write("Mul", write.cast(normal, scale.dtype), scale), bias)
    return True
