"""Write out the experimental operators that ONNX dropped at opset 10, as ONNX Runtime runs them.

    ImageScaler          scale * x + bias[channel]
    Affine, Scale        alpha * x + beta, scale * x
    ScaledTanh           alpha * tanh(beta * x)
    ParametricSoftplus   alpha * softplus(beta * x)
    Crop, DynamicSlice   a Slice

At a later opset, such a name is taken for a plugin's.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph
from trtq.passes.normalize.expansion import TO_THE_END, Expansion, Rule, expand


def _image_scaler(write: Expansion, node: gs.Node) -> gs.Tensor:
    scaled = write.layer("Mul", node.inputs[0], node.attrs.get("scale", 1.0))
    bias = node.attrs.get("bias")
    if not isinstance(bias, list):
        return scaled
    return write("Add", scaled, np.reshape(bias, (1, -1, 1, 1)))


def _affine(write: Expansion, node: gs.Node) -> gs.Tensor:
    scaled = write.layer("Mul", node.inputs[0], node.attrs.get("alpha", 1.0))
    return write("Add", scaled, node.attrs.get("beta", 0.0))


def _scale(write: Expansion, node: gs.Node) -> gs.Tensor:
    return write.layer("Mul", node.inputs[0], node.attrs.get("scale", 1.0))


def _scaled_activation(write: Expansion, node: gs.Node) -> gs.Tensor:
    op = "Tanh" if node.op == "ScaledTanh" else "Softplus"
    result = write.layer(op, write("Mul", node.inputs[0], node.attrs.get("beta", 1.0)))
    return write("Mul", result, node.attrs.get("alpha", 1.0))


def _crop(write: Expansion, node: gs.Node) -> gs.Tensor | None:
    """`scale` is the height and width to keep. It overrules the right and bottom borders."""
    if "border" not in node.attrs:
        return None
    left, top, right, bottom = node.attrs["border"]
    ends = [-bottom or TO_THE_END, -right or TO_THE_END]
    if isinstance(node.attrs.get("scale"), list):
        height, width = node.attrs["scale"]
        ends = [top + height, left + width]
    return write.layer("Slice", node.inputs[0], [top, left], ends, [2, 3])


def _dynamic_slice(write: Expansion, node: gs.Node) -> gs.Tensor:
    return write.layer("Slice", *node.inputs)


_RULES: dict[str, Rule] = {
    "ImageScaler": _image_scaler,
    "Affine": _affine,
    "Scale": _scale,
    "ScaledTanh": _scaled_activation,
    "ParametricSoftplus": _scaled_activation,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
}
_DROPPED_AT = 10


def expand_legacy(graph: Graph, exported_opset: int) -> None:
    """TensorRT's parser takes ImageScaler at any opset, so converters write it at any."""
    rules = _RULES if exported_opset < _DROPPED_AT else {"ImageScaler": _image_scaler}
    expand(graph, rules)
