"""Write attention as the products that it is made of.

    softmax(scale * Q Kᵀ + bias + mask) V

TensorRT has none of ONNX Runtime's attention operators. It builds the standard Attention only in
FP16 and with few of its options, and fuses the written-out form into the same kind of kernel.
Written out, a packed projection is a layer, each product's work is counted, and a mask that FP16
cannot hold stays FP32.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from trtq.graph.constants import derive, is_constant
from trtq.graph.convert import from_proto
from trtq.graph.ir import given, producer
from trtq.graph.protos import onnx_type
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.passes.normalize.expansion import TO_THE_END, Expansion, Rule, is_read, static_size

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_MASKED = -10_000.0  # the default of `mask_filter_value`
# A later token must lose even to a masked one. This much lower, it does, and FP16 still has room.
_CAUSAL_FACTOR = 1.5
_UNFUSED = "Give trtq the model as it was before ONNX Runtime's optimizer."


def _standard(write: Expansion, node: gs.Node) -> list[gs.Tensor | None] | None:
    """By ONNX's own definition of the operator."""
    graph = write.graph
    if not onnx.defs.has(node.op, graph.opset):
        return None  # a plugin of that name
    function = _definition(write, node)
    header = helper.make_graph(
        function.node,
        node.name,
        [onnx.ValueInfoProto(name=name) for name in function.input],
        [onnx.ValueInfoProto(name=function.output[slot]) for slot in _wanted(write, node)],
    )
    body = from_proto(helper.make_model(header), {})
    tensors = {inner.name: outer for inner, outer in zip(body.inputs, node.inputs, strict=False)}
    for step in body.nodes:
        for result in step.outputs:
            tensors[result.name] = gs.Variable(graph.fresh(f"{node.name}/{result.name}"))
        inputs = [tensors.get(tensor.name, gs.Variable.empty()) for tensor in step.inputs]
        graph.add_node(step.op, inputs, [tensors[t.name] for t in step.outputs], **step.attrs)
    return [tensors.get(name) for name in function.output]


def _wanted(write: Expansion, node: gs.Node) -> list[int]:
    return [slot for slot in range(len(node.outputs)) if is_read(write.graph, node, slot)]


def _definition(write: Expansion, node: gs.Node) -> onnx.FunctionProto:
    schema: Any = onnx.defs.get_schema(node.op, write.graph.opset)
    attrs = {name: value for name, value in node.attrs.items() if name in schema.attributes}
    inputs, outputs = ([tensor.name for tensor in each] for each in (node.inputs, node.outputs))
    call = helper.make_node(node.op, inputs, outputs, **attrs)
    types = []
    for tensor in node.inputs:
        code = TensorProto.FLOAT if tensor.dtype is None else onnx_type(tensor.dtype)
        types.append(helper.make_tensor_type_proto(code, tensor.shape).SerializeToString())
    body = schema.get_context_dependent_function_with_opset_version(
        schema.since_version, call.SerializeToString(), types
    )
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise write.refusal(
            "ONNX has no definition of it for these inputs and attributes",
            "Export the model at opset 22 or lower, where attention is written out.",
        )
    return function


def _packed(write: Expansion, node: gs.Node) -> list[gs.Tensor]:
    """One weight projects the input to Q, K and V. `past` and the second output stack K and V.

    Each gets a MatMul of its own: TensorRT-RTX runs one whose result is split in three in float.
    """
    for name in ("do_rotary", "past_present_share_buffer"):
        if node.attrs.get(name):
            raise write.refusal(f"TensorRT has no operator that does its {name}", _UNFUSED)
    x, weight = node.inputs[:2]
    sizes = node.attrs.get("qkv_hidden_sizes")
    if not isinstance(sizes, list):
        width = static_size(weight, 1)
        if width is None:
            raise write.refusal("the shape of its weight is not known", _UNFUSED)
        sizes = [width // 3] * 3
    parts, start = [], 0
    for name, size in zip(("query", "key", "value"), sizes, strict=True):
        part = write("MatMul", x, _columns(write, weight, start, start + size))
        part.inputs[0].name = write.graph.fresh(f"{node.name}/{name}")
        if (bias := given(node, 2)) is not None:
            part = write("Add", part, _columns(write, bias, start, start + size))
        parts.append(_by_head(write, part))
        start += size
    q, k, v = parts
    if (past := given(node, 4)) is not None:
        k = write("Concat", write("Gather", past, 0), k, axis=2)
        v = write("Concat", write("Gather", past, 1), v, axis=2)
    head_size = sizes[0] // node.attrs["num_heads"]
    result = _attend(write, q, k, v, head_size, given(node, 3), given(node, 5))
    present = write("Concat", write("Unsqueeze", k, [0]), write("Unsqueeze", v, [0]), axis=0)
    return [result, present]


def _columns(write: Expansion, tensor: gs.Tensor, start: int, end: int) -> gs.Tensor:
    """A part of the last axis. A quantized weight is cut before its Q and DQ, with its scales."""
    if is_constant(tensor):
        name, shape = write.graph.fresh(tensor.name), (*tensor.shape[:-1], end - start)
        return derive(name, tensor, lambda values: values[..., start:end], shape=shape)
    maker = producer(tensor)
    if is_q(maker) or is_dq(maker):
        quantizer, (source, *parameters) = Quantizer(maker), maker.inputs
        if quantizer.scale is not None and not quantizer.is_blocked:
            if quantizer.is_per_axis and quantizer.axis in (-1, len(tensor.shape or "KN") - 1):
                parameters = [_columns(write, each, start, end) for each in parameters if each.name]
            source = _columns(write, source, start, end)
            return write(maker.op, source, *parameters, **maker.attrs)
    return write("Slice", tensor, [start], [end], [-1])


def _multi_head(write: Expansion, node: gs.Node) -> list[gs.Tensor]:
    """Q, K and V come projected. Their bias is one vector, and holds only for those of rank 3."""
    if given(node, 8) is not None or given(node, 9) is not None:
        raise write.refusal("TensorRT has no operator that shares its past's buffer", _UNFUSED)
    query, key, value = node.inputs[0], given(node, 1), given(node, 2)
    if key is None:  # [batch, token, head, 3, size]
        head_size = static_size(query, -1)
        parts = [_unpacked(write, query, index) for index in range(3)]
    else:
        width = static_size(query, -1)
        head_size = None if width is None else width // node.attrs["num_heads"]
        rest = [key, value] if value is not None else [_unpacked(write, key, i) for i in (0, 1)]
        parts = [query, *rest]
    hidden, heads = write.size(parts[0], 2), []
    bounds = [[0], hidden, write("Mul", hidden, 2), [TO_THE_END]]
    for index, part in enumerate(parts):
        if part.shape is not None and len(part.shape) == 4:  # an earlier step's present
            heads.append(part)
            continue
        if (bias := given(node, 3)) is not None:
            part = write("Add", part, write("Slice", bias, bounds[index], bounds[index + 1]))
        heads.append(_by_head(write, part))
    q, k, v = heads
    if given(node, 6) is not None:
        k = write("Concat", node.inputs[6], k, axis=2)
        v = write("Concat", node.inputs[7], v, axis=2)
    return [_attend(write, q, k, v, head_size, given(node, 4), given(node, 5)), k, v]


def _unpacked(write: Expansion, packed: gs.Tensor, index: int) -> gs.Tensor:
    return write("Reshape", write("Gather", packed, index, axis=3), [0, 0, -1])


def _by_head(write: Expansion, x: gs.Tensor) -> gs.Tensor:
    """From [batch, token, hidden] to [batch, head, token, size]."""
    x = write("Reshape", x, [0, 0, write.node.attrs["num_heads"], -1])
    return write("Transpose", x, perm=_SWAP_HEADS_AND_TOKENS)


def _attend(
    write: Expansion,
    q: gs.Tensor,
    k: gs.Tensor,
    v: gs.Tensor,
    head_size: int | None,
    mask: gs.Tensor | None,
    bias: gs.Tensor | None,
) -> gs.Tensor:
    scores = write("MatMul", q, write("Transpose", k, perm=[0, 1, 3, 2]))
    if scale := write.node.attrs.get("scale"):
        scores = write("Mul", scores, scale)
    elif head_size is not None:
        scores = write("Mul", scores, 1 / math.sqrt(head_size))
    else:
        scores = write("Div", scores, write("Sqrt", write("CastLike", write.size(q, 3), q)))
    for term in (bias, _additive_mask(write, q, k, mask)):
        if term is not None:
            scores = write("Add", scores, term)
    result = write("MatMul", write("Softmax", scores, axis=-1), v)
    return write("Reshape", write("Transpose", result, perm=_SWAP_HEADS_AND_TOKENS), [0, 0, -1])


def _additive_mask(
    write: Expansion, q: gs.Tensor, k: gs.Tensor, mask: gs.Tensor | None
) -> gs.Tensor | None:
    masked = write.node.attrs.get("mask_filter_value", _MASKED)
    queries, keys = write.size(q, 2), write.size(k, 2)
    key_positions = write.positions(keys)
    additive = None
    if mask is not None:
        kept = _kept_keys(write, write("Cast", mask, to=TensorProto.INT64), mask, q, key_positions)
        additive = write("Where", kept, 0.0, masked)
    if write.node.attrs.get("unidirectional"):
        past = write("Sub", keys, queries)
        last_key = write("Unsqueeze", write("Add", write.positions(queries), past), [1])
        later = max(_CAUSAL_FACTOR * min(masked, _MASKED), float(np.finfo(np.float32).min))
        is_later = write("Greater", key_positions, last_key)
        additive = write("Where", is_later, later, 0.0 if additive is None else additive)
    return additive


def _kept_keys(
    write: Expansion, values: gs.Tensor, mask: gs.Tensor, q: gs.Tensor, positions: gs.Tensor
) -> gs.Tensor:
    """Booleans that broadcast to [batch, head, query, key]. `values` is `mask` as INT64.

    A mask of rank 2 or 3 has a flag for each key. One of rank 1 has each row's end, and then, if it
    is twice as long as the batch, each row's start.
    """
    rank = 2 if mask.shape is None else len(mask.shape)
    if rank > 3:
        raise write.refusal("TensorRT has no operator that takes its mask of rank 4", _UNFUSED)
    if rank > 1:
        return write("Greater", write("Unsqueeze", values, [1, 2] if rank == 2 else [1]), 0)
    batch = write.size(q, 0)
    ends = write("Slice", values, [0], batch)
    kept = write("Less", positions, write("Unsqueeze", ends, [1, 2, 3]))
    rows = (write.node.inputs[0].shape or "?")[0]
    if mask.shape[0] == rows != "?":
        return kept
    twice = write("Mul", batch, 2)
    has_starts = write("Cast", write("Equal", write.size(mask, 0), twice), to=TensorProto.INT64)
    starts = write("Slice", write("Concat", values, values, axis=0), batch, twice)
    starts = write("Unsqueeze", write("Mul", starts, has_starts), [1, 2, 3])
    return write("And", kept, write("Not", write("Less", positions, starts)))


def _rotary(write: Expansion, node: gs.Node) -> gs.Tensor:
    """Turns each pair (a, b) of a head's first channels to (a cos - b sin, b cos + a sin).

    A pair is two neighbours if `interleaved`, and otherwise a channel from each half.
    """
    x, ids, cosines, sines = node.inputs
    half = static_size(cosines, 1)
    if node.attrs.get("rotary_embedding_dim"):
        half = node.attrs["rotary_embedding_dim"] // 2
    if half is None or node.attrs.get("is_packed_batching"):
        raise write.refusal("its batches are packed, or its head size is not known", _UNFUSED)
    has_heads = x.shape is not None and len(x.shape) == 4  # [batch, head, token, size]
    if not has_heads:
        heads = node.attrs.get("num_heads")
        x = write("Reshape", x, [0, 0, heads, -1] if heads else [0, 0, -1, 2 * half])
    if ids.shape is not None and len(ids.shape) < 2:  # the first token's position
        tokens = write.positions(write.size(node.inputs[0], 2 if has_heads else 1))
        ids = write("Unsqueeze", write("Add", tokens, ids), [0])
    cos, sin = (
        write("Unsqueeze", write("Gather", table, ids), [1 if has_heads else 2])
        for table in (cosines, sines)
    )
    if node.attrs.get("interleaved"):
        a, b = (write("Slice", x, [start], [2 * half], [3], [2]) for start in (0, 1))
    else:
        a, b = (write("Slice", x, [start], [start + half], [3]) for start in (0, half))
    first = write("Sub", write("Mul", a, cos), write("Mul", b, sin))
    second = write("Add", write("Mul", b, cos), write("Mul", a, sin))
    if node.attrs.get("interleaved"):
        pairs = (write("Unsqueeze", each, [4]) for each in (first, second))
        y = write("Reshape", write("Concat", *pairs, axis=4), [0, 0, 0, -1])
    else:
        y = write("Concat", first, second, axis=3)
    if node.attrs.get("rotary_embedding_dim") and not _turns_every_channel(node, has_heads):
        y = write("Concat", y, write("Slice", x, [2 * half], [TO_THE_END], [3]), axis=3)
    return y if has_heads else write("Reshape", y, [0, 0, -1])


def _turns_every_channel(node: gs.Node, has_heads: bool) -> bool:
    heads = 1 if has_heads else node.attrs.get("num_heads", 1)
    return bool(static_size(node.inputs[0], -1) == heads * node.attrs["rotary_embedding_dim"])


TYPED_RULES: dict[str, Rule] = {
    "Attention": _standard,
    "com.microsoft.Attention": _packed,
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.RotaryEmbedding": _rotary,
}
