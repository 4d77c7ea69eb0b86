"""The PyTorch module that a node came from, where the exporter recorded it."""

from __future__ import annotations

import re

import onnx_graphsurgeon as gs

from trtq.graph.ir import NOTES, Graph

# A Python list: each module's path from the root inwards, then the operation's own name.
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def modules_of(graph: Graph) -> dict[str, str]:
    """Such as `encoder.layer.0.output.dense`, by node name."""
    return {node.name: module for node in graph.nodes if (module := _module_of(node))}


def _module_of(node: gs.Node) -> str:
    for entry in node.attrs[NOTES].metadata_props if NOTES in node.attrs else ():
        if entry.key == _SCOPES_KEY:
            # A convolution that the exporter fused with its BatchNorm is recorded as the latter.
            if node.op in ("Conv", "ConvTranspose") and node.inputs[1].name.endswith(".weight"):
                return str(node.inputs[1].name.removesuffix(".weight"))
            scopes = re.findall(r"""['"]([^'"]*)['"]""", str(entry.value))
            return str(scopes[-2]) if len(scopes) > 1 else ""
    return ""
