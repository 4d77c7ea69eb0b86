"""Restate tf2onnx's nearest Resize, whose coordinate mode left ONNX at opset 13.

`tf_half_pixel_for_nn` reads position p + 1/2, where `half_pixel` reads p. So

    floor(p + 1/2)               =  round_prefer_ceil(p)
    round_prefer_floor(p + 1/2)  =  ceil(p)

The other roundings, and interpolation, have no such twin.
"""

from __future__ import annotations

from trtq.errors import InputError
from trtq.graph.ir import Graph, op_of
from trtq.passes.normalize.expansion import everywhere

_OLD_MODE = "tf_half_pixel_for_nn"
_ROUNDINGS = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
_DROPPED_AT = 13


def restate_resize(graph: Graph) -> None:
    """It adds and renames no node, so it may come before the opset is raised."""
    everywhere(graph, ["Resize"], _restate)


def _restate(graph: Graph) -> int:
    count = 0
    for node in graph.nodes:
        attrs = node.attrs
        if op_of(node) != "Resize" or attrs.get("coordinate_transformation_mode") != _OLD_MODE:
            continue
        mode, rounding = (
            attrs.get("mode", "nearest"),
            attrs.get("nearest_mode", "round_prefer_floor"),
        )
        if mode == "nearest" and rounding in _ROUNDINGS:
            attrs["coordinate_transformation_mode"] = "half_pixel"
            attrs["nearest_mode"] = _ROUNDINGS[rounding]
            count += 1
        elif graph.opset < _DROPPED_AT:
            detail = f"nearest_mode {rounding}" if mode == "nearest" else f"mode {mode}"
            raise InputError(
                f"node {node.name!r} (Resize): {_OLD_MODE} with {detail} has no equal in today's "
                f"ONNX. Export the model at opset {_DROPPED_AT} or later."
            )
    return count
