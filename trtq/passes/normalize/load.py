"""From an opened model to a graph in the one form that later stages expect.

Stored plans name the nodes and tensors of the simplified graph, so those names must never change.
Nameless nodes are called after their position. A new pass therefore goes after the last
`name_nodes`, and gives a node that it rewrites the old one's name. The two passes before
`raise_opset` only touch what ONNX's converter would refuse, or add no node.
"""

from __future__ import annotations

from trtq.graph.convert import from_proto
from trtq.graph.ir import Graph
from trtq.graph.opset import WORKING_OPSET, raise_opset
from trtq.graph.source import ModelSource
from trtq.graph.types import infer_types
from trtq.passes.normalize import expand_attention, expand_transformer
from trtq.passes.normalize.clamps import restore_clips
from trtq.passes.normalize.einsum_to_matmul import einsum_to_matmul
from trtq.passes.normalize.expand_fused import expand_fused
from trtq.passes.normalize.expand_legacy import expand_legacy
from trtq.passes.normalize.expand_nbits import expand_nbits, opset_for_nbits
from trtq.passes.normalize.expand_quantized import expand_quantized
from trtq.passes.normalize.expansion import expand
from trtq.passes.normalize.fold_affine import fold_affine
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.normalize.fold_padding import fold_padding
from trtq.passes.normalize.inline_functions import inline_functions
from trtq.passes.normalize.lift_branches import lift_branches, share_equal_weights
from trtq.passes.normalize.name_nodes import name_nodes
from trtq.passes.normalize.narrow_doubles import narrow_doubles
from trtq.passes.normalize.regularize_recurrent import name_omitted_outputs, put_steps_first
from trtq.passes.normalize.restate_resize import restate_resize
from trtq.passes.normalize.retype_bounds import retype_bounds
from trtq.passes.normalize.unflatten_softmax import unflatten_softmax
from trtq.passes.normalize.unguard_softmax import unguard_softmax
from trtq.passes.normalize.unroll_sequences import unroll_sequences
from trtq.passes.normalize.widen_floats import widen_floats


def load_as_is(source: ModelSource) -> Graph:
    """The model's own nodes and tensors, with functions inlined and types inferred."""
    graph = from_proto(inline_functions(source.skeleton, source.weights), source.weights)
    name_omitted_outputs(graph)
    infer_types(graph)
    return graph


def load_standard(source: ModelSource, opset: int = WORKING_OPSET) -> Graph:
    """Also: unique node names, `opset` or later, and standard operators where they exist."""
    graph = load_as_is(source)
    name_nodes(graph)
    exported_opset = graph.opset
    restate_resize(graph)
    retype_bounds(graph)
    graph = raise_opset(graph, max(opset, opset_for_nbits(graph)))
    expand_fused(graph)
    name_nodes(graph)
    if lift_branches(graph):
        expand_fused(graph)
    _write_out(graph, exported_opset)
    infer_types(graph)
    narrow_doubles(graph)
    unflatten_softmax(graph)
    restore_clips(graph)
    return graph


def _write_out(graph: Graph, exported_opset: int) -> None:
    """The operators that TensorRT lacks. A pass may write those that a later one replaces."""
    expand_legacy(graph, exported_opset)
    expand_quantized(graph)
    expand_nbits(graph)
    put_steps_first(graph)
    expand(graph, expand_transformer.RULES)
    typed_rules = expand_transformer.TYPED_RULES | expand_attention.TYPED_RULES
    expand(graph, typed_rules, typed=True)
    unroll_sequences(graph)


def simplify(graph: Graph) -> Graph:
    """Make weights FP32 constants, and give each layer the work that TensorRT would fuse into it.

    Tensors that remain keep their names and their values.
    """
    widen_floats(graph)
    fold_constants(graph)
    infer_types(graph)
    if einsum_to_matmul(graph):
        infer_types(graph)
    if unguard_softmax(graph):
        infer_types(graph)
    fold_padding(graph)
    fold_affine(graph)
    share_equal_weights(graph)
    return graph
