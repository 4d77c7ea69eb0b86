"""Between ONNX messages and graphs, with large weights kept outside the message.

GraphSurgeon's own importer and exporter copy every weight, drop metadata, mislabel some 8-bit
types and cannot write 4-bit ones or empty lists, so they are not used.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper, numpy_helper

from trtq.errors import InputError
from trtq.graph import protos
from trtq.graph.branches import SIDES, Branch, Scope, has_branches, is_lifted, results_of, scopes_of
from trtq.graph.constants import is_constant, size_of
from trtq.graph.ir import CAPTURES, NOTES, Graph, bodies, is_custom
from trtq.targets.formats import FORMATS

LARGE_ELEMENTS = 1024
_PLAIN = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS, AttributeProto.FLOATS)


def is_large(constant: gs.Constant) -> bool:
    """Whether it is worth keeping apart, and of a type that `save_graph` can write so."""
    is_codes = any(constant.dtype == each.dtype for each in FORMATS.values())
    return can_be_lent(constant) or (is_codes and size_of(constant) >= LARGE_ELEMENTS)


def can_be_lent(constant: gs.Constant) -> bool:
    """Whether it is large, and ONNX Runtime can take it as an array."""
    return size_of(constant) >= LARGE_ELEMENTS and protos.has_plain_bytes(constant.dtype)


def from_proto(model: onnx.ModelProto, weights: Mapping[str, gs.Constant]) -> Graph:
    """`weights` are constants that the message leaves out or lists as inputs."""
    proto = model.graph
    taken = {name for each in protos.all_graphs(proto) for name in protos.defined_names(each)}
    taken |= {node.name for node in protos.all_nodes(proto)} | set(weights)
    graph = Graph(_header(model), protos.default_opset(model) or 1, taken)

    tensors = {name: constant.copy() for name, constant in weights.items()}
    tensors |= {t.name: gs.Constant(t.name, numpy_helper.to_array(t)) for t in proto.initializer}
    graph.inputs = [gs.Variable(v.name) for v in proto.input if v.name not in tensors]
    tensors |= {tensor.name: tensor for tensor in graph.inputs}
    for node in proto.node:
        for name in filter(None, node.output):
            if name in tensors:
                raise InputError(
                    f"tensor {name!r} is defined twice, the second time by node {node.name!r}. "
                    "Export the model again."
                )
            tensors[name] = gs.Variable(name)
    for value in (*proto.value_info, *proto.output, *proto.input):
        tensor, spec = tensors.get(value.name), protos.spec_of(value)
        if spec and tensor is not None and not is_constant(tensor):
            tensor.dtype, tensor.shape = spec.dtype, spec.shape

    def find(name: str, reader: str) -> gs.Tensor:
        if name and name not in tensors:
            raise InputError(
                f"{reader} needs tensor {name!r}, which nothing produces. Export the model again."
            )
        return tensors[name] if name else gs.Variable.empty()

    for node in proto.node:
        attrs = {attribute.name: _read_attribute(attribute) for attribute in node.attribute}
        inner = list(protos.subgraphs(node.attribute))
        captures = tuple(dict.fromkeys(n for each in inner for n in protos.captured_names(each)))
        if inner:
            attrs[CAPTURES] = captures
        if node.doc_string or node.metadata_props:
            attrs[NOTES] = onnx.NodeProto(
                doc_string=node.doc_string, metadata_props=node.metadata_props
            )
        inputs = [find(name, f"node {node.name!r}") for name in (*node.input, *captures)]
        outputs = [find(name, "") for name in node.output]
        domain = None if node.domain in ("", "ai.onnx") else node.domain
        graph.nodes.append(gs.Node(node.op_type, node.name, attrs, inputs, outputs, domain))
    graph.outputs = [find(value.name, "an output") for value in proto.output]
    return graph.tidy()


def to_proto(
    graph: Graph, is_apart: Callable[[gs.Constant], bool] = is_large
) -> tuple[onnx.ModelProto, dict[str, gs.Constant]]:
    """The model without the constants that are kept apart, and those constants."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.header)
    proto = model.graph
    declared = {value.name: value for value in (*graph.header.graph.input, *proto.output)}
    inputs, outputs = (
        [_value_info(tensor, declared.get(tensor.name)) for tensor in tensors]
        for tensors in (graph.inputs, graph.outputs)
    )
    for field, values in (proto.input, inputs), (proto.output, outputs):
        del field[:]
        field.extend(values)
    proto.name = proto.name or "main"
    large = _GraphWriter(graph, proto).write(is_apart)
    _write_versions(model, graph.opset)
    return model, large


class _GraphWriter:
    """Writes each node and small constant into the branch that it belongs to."""

    def __init__(self, graph: Graph, main: onnx.GraphProto) -> None:
        self._graph = graph
        self._node_scopes, self._tensor_scopes = scopes_of(graph)
        self._protos: dict[Scope, onnx.GraphProto] = defaultdict(onnx.GraphProto, {(): main})

    def write(self, is_apart: Callable[[gs.Constant], bool]) -> dict[str, gs.Constant]:
        """Returns the constants that are kept apart."""
        graph, large = self._graph, {}
        inputs = {value.name for value in graph.header.graph.input}
        for name, tensor in graph.all_tensors().items():
            if is_constant(tensor) and is_apart(tensor):
                large[name] = tensor
            elif is_constant(tensor):
                proto = self._protos[() if name in inputs else self._tensor_scopes.get(name, ())]
                proto.initializer.append(numpy_helper.from_array(tensor.values, name))
        for node in graph.nodes:
            scope = self._node_scopes.get(node.name, ())
            proto = self._protos[scope]
            if is_lifted(node):
                self._write_if(node, scope, proto.node.add())
                continue
            _write_node(node, proto.node.add())
            if is_custom(node):  # no inference knows a custom operator's results
                typed = (t for t in node.outputs if t.dtype is not None and not graph.is_output(t))
                proto.value_info.extend(_value_info(tensor, None) for tensor in typed)
        return large

    def _write_if(self, node: gs.Node, scope: Scope, proto: onnx.NodeProto) -> None:
        if NOTES in node.attrs:
            proto.CopyFrom(node.attrs[NOTES])
        proto.op_type, proto.name = "If", node.name
        proto.input.append(node.inputs[0].name)
        proto.output.extend(tensor.name for tensor in node.outputs)
        for side in SIDES:
            body = self._protos[(*scope, Branch(node.name, side))]
            body.name = f"{node.name}/{side}"
            made = {name for each in body.node for name in each.output}
            for index, tensor in enumerate(results_of(node, side)):
                name = tensor.name
                if name not in made:  # each result must be made in the body, and be one of a kind
                    name = f"{body.name}/result_{index}"
                    body.node.append(helper.make_node("Identity", [tensor.name], [name], name))
                made.discard(name)
                body.output.append(_value_info(gs.Variable(name, tensor.dtype), None))
            proto.attribute.append(helper.make_attribute(side, body))


def nested(graph: Graph) -> Graph:
    """`graph`, with its lifted branches back in their bodies. It may share tensors with it."""
    if not has_branches(graph):
        return graph
    result = from_proto(*to_proto(graph))
    result.header, known = graph.header, graph.all_tensors()
    result.taken |= graph.taken
    for name, tensor in result.all_tensors().items():
        if name in known and not is_constant(tensor):
            tensor.dtype, tensor.shape = known[name].dtype, known[name].shape
    return result


def body_graph(outer: Graph, node: gs.Node, body: onnx.GraphProto) -> Graph:
    """A body as a graph of its own, whose captures are constants or inputs."""
    names = node.attrs[CAPTURES]
    captured = dict(zip(names, node.inputs[len(node.inputs) - len(names) :], strict=True))
    model = onnx.ModelProto(graph=body, opset_import=[helper.make_opsetid("", outer.opset)])
    constants = {}
    for name in protos.captured_names(body):
        tensor = captured[name].copy()
        tensor.name = name
        if is_constant(tensor):
            constants[name] = tensor
        else:
            model.graph.input.append(_value_info(tensor, None))
    graph = from_proto(model, constants)
    outer.taken |= dict.fromkeys(graph.taken.keys() - outer.taken.keys(), 0)
    graph.taken = outer.taken
    return graph


def body_graphs(graph: Graph) -> list[Graph]:
    return [body_graph(graph, node, body) for node in graph.nodes for body in bodies(node)]


def rewrite_bodies(graph: Graph, rewrite: Callable[[Graph], int]) -> int:
    """Apply `rewrite`, which counts its changes, to each body of each node."""
    total = 0
    for node in (node for node in graph.nodes if CAPTURES in node.attrs):
        for key, attribute in list(node.attrs.items()):
            if not (isinstance(attribute, AttributeProto) and attribute.HasField("g")):
                continue
            inner = body_graph(graph, node, attribute.g)
            if changes := rewrite(inner):
                model, weights = to_proto(inner)
                body = model.graph
                own = [t for t in body.initializer if t.name not in node.attrs[CAPTURES]]
                for name in (name for name in weights if name not in node.attrs[CAPTURES]):
                    own.append(numpy_helper.from_array(weights[name].values, name))
                fields = body.node, body.name, attribute.g.input, attribute.g.output, own
                node.attrs[key] = helper.make_attribute(key, helper.make_graph(*fields))
                total += changes
                _release_unread_constants(node)
    return total


def _release_unread_constants(node: gs.Node) -> None:
    """A rewritten body may have its own copy of one. ONNX Runtime refuses an unread weight."""
    read = {name for body in bodies(node) for name in protos.captured_names(body)}
    count = len(node.inputs) - len(node.attrs[CAPTURES])
    captured = zip(node.attrs[CAPTURES], node.inputs[count:], strict=True)
    kept = {name: tensor for name, tensor in captured if name in read or not is_constant(tensor)}
    node.inputs = [*node.inputs[:count], *kept.values()]
    node.attrs[CAPTURES] = tuple(kept)


def declare_as_inputs(model: onnx.ModelProto, weights: Mapping[str, gs.Constant]) -> None:
    model.graph.input.extend(
        helper.make_tensor_value_info(name, protos.onnx_type(weight.dtype), weight.shape)
        for name, weight in weights.items()
    )


def declare_as_external(
    model: onnx.ModelProto, weight: gs.Constant, **where: str | int
) -> onnx.TensorProto:
    tensor = model.graph.initializer.add(
        name=weight.name, data_type=protos.onnx_type(weight.dtype), dims=weight.shape
    )
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _header(model: onnx.ModelProto) -> onnx.ModelProto:
    header = onnx.ModelProto(
        opset_import=model.opset_import,
        metadata_props=model.metadata_props,
        ir_version=model.ir_version,
    )
    for name in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if model.HasField(name):
            setattr(header, name, getattr(model, name))
    graph = model.graph
    header.graph.name = graph.name
    if graph.doc_string:
        header.graph.doc_string = graph.doc_string
    header.graph.input.extend(graph.input)
    header.graph.output.extend(graph.output)
    header.graph.metadata_props.extend(graph.metadata_props)
    return header


def _write_versions(model: onnx.ModelProto, opset: int) -> None:
    """Import only the domains in use, and claim no newer IR than the opset needs."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    domains = sorted({node.domain for node in protos.all_nodes(model.graph)} - {"", "ai.onnx"})
    standard = helper.make_opsetid("", opset)
    del model.opset_import[:]
    model.opset_import.append(standard)
    model.opset_import.extend(helper.make_opsetid(d, versions.get(d, 1)) for d in domains)
    model.ir_version = max(4, helper.find_min_ir_version_for([standard], ignore_unknown=True))


def _value_info(tensor: gs.Tensor, declared: onnx.ValueInfoProto | None) -> onnx.ValueInfoProto:
    value = onnx.ValueInfoProto()
    if declared is not None:
        value.CopyFrom(declared)
    value.name = tensor.name
    if tensor.dtype is not None:
        shape = tensor.shape and [None if size == "?" else size for size in tensor.shape]
        value.type.CopyFrom(helper.make_tensor_type_proto(protos.onnx_type(tensor.dtype), shape))
    return value


def _read_attribute(attribute: AttributeProto) -> Any:
    """A Python value where that converts back exactly, and otherwise a copy of the message."""
    if attribute.type in _PLAIN and (value := helper.get_attribute_value(attribute)) != []:
        return value
    if attribute.type == AttributeProto.STRING and attribute.s.isascii():
        return attribute.s.decode()
    copy = AttributeProto()
    copy.CopyFrom(attribute)
    return copy


def _write_node(node: gs.Node, proto: onnx.NodeProto) -> None:
    captures = node.attrs.get(CAPTURES, ())
    names = [tensor.name for tensor in node.inputs]
    count = len(names) - len(captures)
    if NOTES in node.attrs:
        proto.CopyFrom(node.attrs[NOTES])
    proto.op_type, proto.name = node.op, node.name
    if node.domain:
        proto.domain = node.domain
    proto.input.extend(names[:count])
    proto.output.extend(tensor.name for tensor in node.outputs)
    for name, value in sorted(node.attrs.items()):
        if isinstance(value, AttributeProto):
            proto.attribute.append(value)
        elif name not in (CAPTURES, NOTES):
            proto.attribute.append(helper.make_attribute(name, value))
    if tuple(names[count:]) != captures:
        for inner in protos.subgraphs(proto.attribute):
            protos.rename_captures(inner, dict(zip(captures, names[count:], strict=True)))
