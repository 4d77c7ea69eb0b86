"""Replace calls of model-local functions by their bodies, so that each call has its own layers."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph import protos
from trtq.graph.convert import declare_as_inputs

# What inlining may add to the nodes that the file spells out.
MAX_NODES = 100_000
MAX_BYTES = 64 << 20
MAX_DEPTH = 100  # of calls within calls
_Key = tuple[str, str, str]


class _Expansion(NamedTuple):
    nodes: int = 0  # calls too, since even an empty function takes time
    size: int = 0  # in bytes
    depth: int = 0


def inline_functions(model: onnx.ModelProto, weights: Mapping[str, gs.Constant]) -> onnx.ModelProto:
    if not model.functions:
        return model
    _check_size(model)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    listed = {value.name for value in copy.graph.input}
    declare_as_inputs(copy, {name: w for name, w in weights.items() if name not in listed})
    imported = {entry.domain for entry in copy.opset_import}
    for entry in (entry for function in copy.functions for entry in function.opset_import):
        if entry.domain not in imported:
            imported.add(entry.domain)
            copy.opset_import.append(entry)
    _fill_defaults(copy)
    try:
        inlined = onnx.inliner.inline_local_functions(copy)
        if inlined.functions:  # they use another opset, and converting them needs types
            typed = onnx.shape_inference.infer_shapes(inlined)
            inlined = onnx.inliner.inline_local_functions(typed, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"the model's local functions cannot be inlined: {error}. Export it without them."
        ) from None
    return inlined


def _flattened(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    found = list(nodes)
    inner = [g for node in found for g in protos.subgraphs(node.attribute)]
    return found + [node for graph in inner for node in protos.all_nodes(graph)]


def _fill_defaults(model: onnx.ModelProto) -> None:
    """The inliner drops an attribute that a call leaves to the function's default."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for body in (model.graph, *model.functions):
        for node in _flattened(body.node):
            present = {attribute.name for attribute in node.attribute}
            wanted = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(a for a in wanted if a.name not in present)


def _callee(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _check_size(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    bodies = {key: _flattened(function.node) for key, function in functions.items()}
    spelled = _flattened(model.graph.node) + [node for body in bodies.values() for node in body]
    # An attribute that refers to the caller's may become any that is passed.
    passed = [a for node in spelled if _callee(node) in functions for a in node.attribute]
    passed += [a for function in model.functions for a in function.attribute_proto]
    largest = max((attribute.ByteSize() for attribute in passed), default=0)
    for body in protos.subgraphs(passed):
        if any(_callee(node) in functions or _references(node) for node in protos.all_nodes(body)):
            raise InputError(
                "a graph that is passed to a local function calls functions or refers to "
                "attributes, so its size has no limit. Export the model without functions."
            )
    expansions: dict[_Key, _Expansion] = {}

    def expand(nodes: Sequence[onnx.NodeProto]) -> _Expansion:
        every = _flattened(nodes)
        inner = [expansions.get(_callee(node), _Expansion()) for node in every]
        size = sum(node.ByteSize() for node in nodes) + largest * sum(map(_references, every))
        return _Expansion(
            nodes=len(every) + sum(each.nodes for each in inner),
            size=size + sum(each.size for each in inner),
            depth=1 + max((each.depth for each in inner), default=0),
        )

    calls = {key: list(map(_callee, body)) for key, body in bodies.items()}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            if key in functions:
                expansions[key] = expand(functions[key].node)
    except graphlib.CycleError as error:
        raise InputError(
            f"local function {error.args[1][0][1]!r} calls itself, which ONNX forbids."
        ) from None
    whole = expand(model.graph.node)
    for excess, limit in (
        (whole.nodes - len(spelled) - MAX_NODES, f"{MAX_NODES:,} nodes"),
        (whole.size - model.ByteSize() - MAX_BYTES, f"{MAX_BYTES >> 20} MiB"),
        (whole.depth - 1 - MAX_DEPTH, f"{MAX_DEPTH} nested calls"),
    ):
        if excess > 0:
            raise InputError(
                f"the model's functions expand past the limit of {limit}. Export it without them."
            )


def _references(node: onnx.NodeProto) -> int:
    return sum(bool(attribute.ref_attr_name) for attribute in node.attribute)
