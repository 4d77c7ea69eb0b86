"""Move a zero Pad into the convolutions that read it, so that nothing stands between their Q and
the layer before. TensorFlow's "same" padding is exported this way."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, constant_at, given, op_of


def fold_padding(graph: Graph) -> None:
    for node in graph.nodes:
        pads = _spatial_zero_pads(node) if op_of(node) == "Pad" else None
        if pads is None:
            continue
        padded = node.outputs[0]
        for conv in list(padded.outputs):
            explicit = conv.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
            if op_of(conv) == "Conv" and conv.inputs[0] is padded and explicit:
                own = conv.attrs.get("pads", [0] * len(pads))
                conv.attrs["pads"] = [a + b for a, b in zip(own, pads, strict=True)]
                conv.attrs.pop("auto_pad", None)
                conv.inputs[0] = node.inputs[0]
    graph.tidy()


def _spatial_zero_pads(node: gs.Node) -> list[int] | None:
    pads, value = constant_at(node, 1), constant_at(node, 2)
    zero = given(node, 2) is None or (value is not None and not value.any())
    plain = node.attrs.get("mode", "constant") == "constant" and given(node, 3) is None
    if pads is None or not (zero and plain) or pads.min(initial=0) < 0:
        return None
    sides = pads.reshape(2, -1)
    return None if sides[:, :2].any() else [int(size) for size in sides[:, 2:].ravel()]
