"""A ConvTranspose whose kernel equals its stride, as a 1x1 Conv and a DepthToSpace.

No two input pixels then reach one output pixel, so

    y[o, k h + i, k w + j] = sum over c of  x[c, h, w] weight[c, o, i, j]

is a 1x1 Conv with an output channel for each (i, j, o), laid out in space. The codes and the scales
are the same, only repeated. TensorRT-RTX runs that Conv in INT8, and no ConvTranspose.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trtq.graph.constants import derive
from trtq.graph.ir import Graph, given
from trtq.graph.layers import upsampling_factor, weighted
from trtq.graph.signature import Array
from trtq.passes.lower.rewriter import Rewriter
from trtq.plan.plan import Pair


def rewrite_upsampling(graph: Graph, weights: Sequence[Pair]) -> list[Pair]:
    """Returns the weights' pairs, with those of the rewritten layers changed to suit."""
    nodes, pairs = graph.by_name(), []
    for pair in weights:
        layer = weighted(nodes[pair.node])
        factor = upsampling_factor(layer) if layer else None
        if layer is None or factor is None:
            pairs.append(pair)
            continue
        node, (inputs, outputs), copies = layer.node, layer.weight.shape[:2], factor * factor
        shape = (copies * outputs, inputs, 1, 1)
        name = graph.fresh(layer.weight.name)
        node.inputs[1] = derive(name, layer.weight, _as_pointwise, shape=shape)
        if (bias := given(node, 2)) is not None:
            node.inputs[2] = graph.constant(bias.name, np.tile(bias.values, copies))
        node.op, node.attrs = "Conv", {"kernel_shape": [1, 1]}
        write = Rewriter(graph, node)
        inner, result = write.detach()
        inner.dtype = result.dtype
        write.make(result, "DepthToSpace", inner, blocksize=factor, mode="DCR")
        scales = np.resize(pair.scale, copies * outputs)
        pairs.append(replace(pair, spec=replace(pair.spec, axis=0), scale=scales))
    graph.tidy()
    return pairs


def _as_pointwise(weight: Array) -> Array:
    return weight.transpose(2, 3, 1, 0).reshape(-1, len(weight), 1, 1)
