"""A Q whose clamp at -128 does the work of a Clip, as after a shifted Relu.

Without the Clip, the layer before meets its Q directly, which every TensorRT fuses. But the model
is then wrong without that Q. So the Q says what it stands for, and loading puts the Clip back.
"""

from __future__ import annotations

import math
import re

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtq.graph.ir import NOTES, Graph, constant_at, given, op_of
from trtq.graph.quantizers import Quantizer, is_q
from trtq.targets.formats import INT8

_NOTE = "trtq: its clamp stands for a Clip from {!r} to {!r}."
_NUMBER = r"(inf|-?\d+(?:\.\d+)?(?:e[-+]\d+)?)"
_WRITTEN = re.compile(_NOTE.replace("{!r}", _NUMBER))


def leave_clips_to_clamps(graph: Graph) -> None:
    for clip in [node for node in graph.nodes if op_of(node) == "Clip"]:
        result, bounds = clip.outputs[0], _bounds(clip)
        if bounds is None or graph.is_output(result):
            continue
        readers = [node for node in result.outputs if op_of(node) != "Shape"]
        if readers and all(_clamps_within(node, *bounds) for node in readers):
            for node in readers:
                node.attrs[NOTES] = onnx.NodeProto(doc_string=_NOTE.format(*bounds))
            graph.replace(result, clip.inputs[0])
    graph.tidy()


def restore_clips(graph: Graph) -> None:
    for node in [node for node in graph.nodes if is_q(node) and NOTES in node.attrs]:
        written, tensor = _WRITTEN.fullmatch(node.attrs[NOTES].doc_string), node.inputs[0]
        if written is None or tensor.dtype is None:
            continue
        bounds = filter(math.isfinite, map(float, written.groups()))
        ends = [graph.constant(f"{tensor.name}/bound", each, tensor.dtype) for each in bounds]
        clipped = graph.add("Clip", [tensor, *ends], f"{tensor.name}/clipped", tensor.dtype)
        clipped.shape, node.inputs[0] = tensor.shape, clipped
        del node.attrs[NOTES]
    graph.tidy()


def _bounds(clip: gs.Node) -> tuple[float, float] | None:
    low, high = constant_at(clip, 1), constant_at(clip, 2)
    if low is None or (high is None and given(clip, 2) is not None):
        return None
    return float(low.item()), math.inf if high is None else float(high.item())


def _clamps_within(node: gs.Node, low: float, high: float) -> bool:
    q = Quantizer(node)
    if not is_q(node) or q.code_type != INT8.dtype or q.scale is None or q.scale.size != 1:
        return False
    step, limits = float(q.scale.item()), np.iinfo(np.int8)
    is_symmetric = q.zero is not None and not q.zero.any()
    return is_symmetric and low == limits.min * step and high > (limits.max - 0.5) * step
