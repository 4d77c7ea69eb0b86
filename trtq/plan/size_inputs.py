"""Which inputs decide a shape. TensorRT calls them shape tensors, and needs their values."""

from __future__ import annotations

from trtq.graph.ir import Graph, bodies, is_real, op_of
from trtq.graph.operators import READ_ONLY_SHAPE
from trtq.ort.plugins import missing_operator

# The inputs of each operator whose values decide the shape of its result.
_SIZE_SLOTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), (0, 1, 2)),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    "MelWeightMatrix": (0, 1),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Split", "Upsample"), (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "CenterCropPad", "AffineGrid"), (1,)),
    **dict.fromkeys(("Slice", "Resize", "Pad", "Col2Im", "DFT", "STFT"), (1, 2, 3, 4)),
    **dict.fromkeys(("NonMaxSuppression", "MaxUnpool"), (2,)),
}


def decides_a_shape(graph: Graph, name: str) -> bool:
    """Whether the integer input `name` may. A subgraph or a plugin may do anything with it."""
    reached = {name}
    for node in graph.nodes:
        slots = {slot for slot, tensor in enumerate(node.inputs) if tensor.name in reached}
        if not slots or op_of(node) in READ_ONLY_SHAPE:
            continue
        sizes = (1,) if node.op.startswith("Reduce") else _SIZE_SLOTS.get(op_of(node), ())
        if slots.intersection(sizes) or any(bodies(node)) or missing_operator(node):
            return True
        is_lookup = node.op.startswith("Gather") and 0 not in slots
        reached.update(t.name for t in node.outputs if not (is_lookup and is_real(t)))
    return False
