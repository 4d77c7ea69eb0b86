"""Moving a graph between opsets: up by ONNX's converter, and down to what a TensorRT knows.

ONNX's converter cannot go down: it has no way for Split, nor for later operators such as Gelu.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs
from onnx import defs, helper, numpy_helper

from trtq.errors import InputError
from trtq.graph import protos
from trtq.graph.convert import declare_as_inputs, from_proto, to_proto
from trtq.graph.ir import Graph, bodies, is_custom, op_of
from trtq.graph.quantizers import Quantizer, is_dq

WORKING_OPSET = 19  # the first whose Q/DQ take FP16 scales
_FIRST_WITH_PLAIN_SCAN = 9
_SHELTER = "trtq.sheltered"
_PLAIN_REDUCTIONS = ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")  # x over no axis is x
_RENAMED_MODES = {"linear": "bilinear", "cubic": "bicubic"}  # GridSample, from opset 20


def raise_opset(graph: Graph, opset: int) -> Graph:
    """`graph` at `opset` or later. The result may share tensors with it."""
    if graph.opset >= opset:
        return graph
    for node in graph.nodes if graph.opset < _FIRST_WITH_PLAIN_SCAN else ():
        if op_of(node) == "Scan":
            raise InputError(
                f"node {node.name!r} is a Scan of opset {graph.opset}, whose batch axis ONNX's "
                f"converter loses. Export the model at opset {_FIRST_WITH_PLAIN_SCAN} or later."
            )
    model, weights = to_proto(graph)
    declare_as_inputs(model, weights)
    with _unknown_operators_sheltered(model, graph.opset) as converted:
        try:
            converted.CopyFrom(onnx.version_converter.convert_version(model, opset))
        except (
            RuntimeError,
            onnx.version_converter.ConvertError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise InputError(
                f"the model cannot be brought from opset {graph.opset} to {opset}: "
                f"{str(error).strip()}. Export it at opset {opset} or later."
            ) from None
    _mend_conversion(converted, model, graph.opset, opset)
    result = from_proto(converted, weights)
    result.header = graph.header
    _copy_interface(graph, result)
    return result


@contextlib.contextmanager
def _unknown_operators_sheltered(model: onnx.ModelProto, opset: int) -> Iterator[onnx.ModelProto]:
    """Plugins and ONNX Runtime put operators of their own in the default domain."""
    for node in protos.all_nodes(model.graph):
        if node.domain == "ai.onnx":
            node.domain = ""
        if not node.domain and not defs.has(node.op_type, opset):
            node.domain = _SHELTER
    model.opset_import.append(helper.make_opsetid(_SHELTER, 1))
    converted = onnx.ModelProto()
    yield converted
    for node in protos.all_nodes(converted.graph):
        if node.domain == _SHELTER:
            node.domain = ""


def _mend_conversion(
    converted: onnx.ModelProto, original: onnx.ModelProto, old: int, new: int
) -> None:
    """Restore what the converter loses: node names, and meanings that defaults used to carry."""
    before = {node.output[0]: node for node in protos.all_nodes(original.graph) if node.output}
    constants = _constants_in(converted)
    for node in protos.all_nodes(converted.graph):
        if node.domain:
            continue
        earlier = before.get(node.output[0])
        if earlier is not None and node.op_type != "Reshape":
            node.name = node.name or earlier.name
            node.metadata_props.extend([] if node.metadata_props else earlier.metadata_props)
        if node.op_type == "Resize" and old < 11:
            mode = "ceil" if _only_shrinks(node, constants) else "floor"
            _set(node, coordinate_transformation_mode="asymmetric", nearest_mode=mode)
        if node.op_type == "Split" and new >= 18 and not any(node.input[1:]):
            _set(node, num_outputs=len(node.output))


def _only_shrinks(resize: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> bool:
    """Up to opset 10, ONNX Runtime rounds a position up along an axis that shrinks."""
    if len(resize.input) < 3 or resize.input[2] not in constants:
        return False
    scales = numpy_helper.to_array(constants[resize.input[2]])
    return bool((scales <= 1).all() and (scales < 1).any())


def _constants_in(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    constants: dict[str, onnx.TensorProto] = {}
    for graph in protos.all_graphs(model.graph):
        constants |= {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                value = helper.get_attribute_value(node.attribute[0])
                if not isinstance(value, onnx.TensorProto):
                    value = numpy_helper.from_array(np.asarray(value))
                constants[node.output[0]] = value
    return constants


def _set(node: onnx.NodeProto, **values: object) -> None:
    """Set attributes; None removes one."""
    kept = [attribute for attribute in node.attribute if attribute.name not in values]
    kept += [helper.make_attribute(k, v) for k, v in values.items() if v is not None]
    del node.attribute[:]
    node.attribute.extend(kept)


def _copy_interface(source: Graph, target: Graph) -> None:
    for old, new in zip(
        (*source.inputs, *source.outputs), (*target.inputs, *target.outputs), strict=True
    ):
        if hasattr(new, "type"):  # a variable
            new.dtype, new.shape = old.dtype, old.shape


def lower_opset(graph: Graph, opset: int) -> Graph:
    """`graph` at `opset`, which is 17 or later. Newer operators become their definitions."""
    if graph.opset <= opset:
        return graph
    for each in graph.nodes:
        _require_known_types(each, graph.opset, opset)
    model, weights = to_proto(graph)
    declare_as_inputs(model, weights)
    while _expand(model, graph, lambda op: not defs.has(op, opset), opset):
        pass
    for node in protos.all_nodes(model.graph):
        if not node.domain and defs.has(node.op_type) and not defs.has(node.op_type, opset):
            raise _too_new(node, "the operator", opset)
    _size_uneven_splits(model, graph)
    constants = _constants_in(model)
    for node in protos.all_nodes(model.graph):
        if not node.domain and defs.has(node.op_type, opset):
            _restate(node, constants, graph.opset, opset)
    return _reloaded(model, weights, graph, opset)


def _require_known_types(node: gs.Node, newer: int, opset: int) -> None:
    if is_custom(node) or not (defs.has(node.op, opset) and defs.has(node.op, newer)):
        return
    added = _added_types(node.op, newer, opset)
    for formal, tensors in zip(added, (node.inputs, node.outputs), strict=True):
        for names, tensor in zip(formal, tensors, strict=False):
            if tensor.dtype is not None and _type_name(tensor.dtype) in names:
                what = f"its form for {np.dtype(tensor.dtype).name}"
                raise _too_new(helper.make_node(node.op, [], [], node.name), what, opset)


@functools.cache
def _added_types(op: str, newer: int, opset: int) -> list[list[set[str]]]:
    """For each input, and then for each output: the types that only the `newer` operator has."""
    old, new = (defs.get_schema(op, version) for version in (opset, newer))
    return [
        [set(after.types) - set(before.types) for before, after in zip(*each, strict=False)]
        for each in ((old.inputs, new.inputs), (old.outputs, new.outputs))
    ]


def _type_name(dtype: Any) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(protos.onnx_type(dtype)).lower()})"


def needs_its_opset(graph: Graph, lower: int) -> bool:
    """Whether it holds tensors of a type that Q/DQ do not take at the opset `lower`."""
    constraints = defs.get_schema("DequantizeLinear", lower).type_constraints
    taken = {name for each in constraints for name in each.allowed_type_strs}
    codes = (Quantizer(node).code_type for node in filter(is_dq, graph.nodes))
    return any(_type_name(each) not in taken for each in codes)


def expand_operators(graph: Graph, known: Collection[str]) -> Graph:
    """`graph`, with ONNX's own definition in place of each operator that is not `known` and has
    one. It is `graph` itself if there is no such operator."""
    inner = [n for node in graph.nodes for body in bodies(node) for n in protos.all_nodes(body)]
    ops = {node.op for node in graph.nodes if not node.domain}
    ops |= {node.op_type for node in inner if not node.domain}
    if not any(op not in known and defs.has(op) for op in ops):
        return graph
    model, weights = to_proto(graph)
    declare_as_inputs(model, weights)
    rounds = 0
    while _expand(model, graph, lambda op: op not in known, graph.opset):
        rounds += 1
    return _reloaded(model, weights, graph, graph.opset) if rounds else graph


def _reloaded(
    model: onnx.ModelProto, weights: Mapping[str, gs.Constant], original: Graph, opset: int
) -> Graph:
    result = from_proto(model, weights)
    result.opset, result.header = opset, original.header
    _copy_interface(original, result)
    return result


def _types_in(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    types: dict[str, onnx.TypeProto] = {}
    for each in protos.all_graphs(onnx.shape_inference.infer_shapes(model).graph):
        types |= {v.name: v.type for v in (*each.input, *each.value_info, *each.output)}
        types |= {
            t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in each.initializer
        }
    return types


def _size_uneven_splits(model: onnx.ModelProto, graph: Graph) -> None:
    """From opset 18, a Split with no sizes may make its last part smaller. Before, it may not."""
    splits = [
        node
        for node in protos.all_nodes(model.graph)
        if not node.domain and node.op_type == "Split" and not any(node.input[1:])
    ]
    types = _types_in(model) if splits else {}
    for node in splits:
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        dims = types.get(node.input[0], onnx.TypeProto()).tensor_type.shape.dim
        length, parts = dims[axis].dim_value if dims else 0, len(node.output)
        if length % parts:
            size = math.ceil(length / parts)
            sizes = np.array([size] * (parts - 1) + [length - size * (parts - 1)], np.int64)
            node.input[1:] = [graph.fresh(f"{node.name}/sizes")]
            model.graph.initializer.append(numpy_helper.from_array(sizes, node.input[1]))


def _expand(
    model: onnx.ModelProto, graph: Graph, is_unwanted: Callable[[str], bool], opset: int
) -> bool:
    """One round, with the definitions that suit `opset`. Returns whether any was used."""

    def is_chosen(node: onnx.NodeProto) -> bool:
        return not node.domain and defs.has(node.op_type, graph.opset) and is_unwanted(node.op_type)

    if not any(map(is_chosen, protos.all_nodes(model.graph))):
        return False
    types, changed = _types_in(model), False
    for each in reversed(list(protos.all_graphs(model.graph))):
        nodes: list[onnx.NodeProto] = []
        for node in each.node:
            steps = _definition(node, types, graph, opset) if is_chosen(node) else []
            nodes += steps or [node]
            changed = changed or bool(steps)
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del each.node[:]
        each.node.extend(copies)
    return changed


def _definition(
    node: onnx.NodeProto, types: dict[str, onnx.TypeProto], graph: Graph, opset: int
) -> list[onnx.NodeProto]:
    """Empty if ONNX has none for this node."""

    def suited(versions: list[int]) -> int:
        return max((each for each in versions if each <= opset), default=min(versions))

    schema: Any = defs.get_schema(node.op_type, graph.opset)
    typed = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
    body = b""
    if versions := schema.context_dependent_function_opset_versions:
        define = schema.get_context_dependent_function_with_opset_version
        body = define(suited(versions), node.SerializeToString(), typed)
    elif versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(suited(versions))
    function = onnx.FunctionProto.FromString(body)
    if any(
        step.op_type == node.op_type or list(protos.subgraphs(step.attribute))
        for step in function.node
    ):
        return []  # the names inside a body are not renamed below
    names = dict.fromkeys(["", *function.input], "")
    names |= dict(zip(function.input, node.input, strict=False))
    names |= {a: b for a, b in zip(function.output, node.output, strict=False) if b}
    values = {name: a.default_value for name, a in schema.attributes.items()}
    values |= {attribute.name: attribute for attribute in node.attribute}
    for step in function.node:
        for name in step.output:
            if name not in names:
                names[name] = graph.fresh(f"{node.name}/{name}")
        step.name = graph.fresh(f"{node.name}/{step.op_type}")
        step.input[:] = [names[name] for name in step.input]
        step.output[:] = [names[name] for name in step.output]
        for attribute in [each for each in step.attribute if each.ref_attr_name]:
            name, value = attribute.name, values[attribute.ref_attr_name]
            if value.type:
                attribute.CopyFrom(value)
                attribute.name = name
            else:  # it was omitted and has no default, so the step omits it too
                step.attribute.remove(attribute)
    return list(function.node)


def _restate(
    node: onnx.NodeProto, constants: dict[str, onnx.TensorProto], newer: int, opset: int
) -> None:
    """Say the same with the older operator's inputs and attributes."""
    old, new = (defs.get_schema(node.op_type, version) for version in (opset, newer))
    values = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if "axes" in old.attributes and any(node.input[1:]) and old.max_input == 1:
        if node.input[1] not in constants:
            raise _too_new(node, "a computed list of axes", opset)
        axes = numpy_helper.to_array(constants[node.input[1]]).ravel().tolist()
        del node.input[1:]
        if not axes and values.get("noop_with_empty_axes"):
            if node.op_type not in _PLAIN_REDUCTIONS:
                raise _too_new(node, "attribute noop_with_empty_axes", opset)
            node.op_type = "Identity"
            del node.attribute[:]
            return
        _set(node, axes=axes or None)
        _set(node, noop_with_empty_axes=None)
        values.pop("noop_with_empty_axes", None)
    if node.op_type == "GridSample" and opset < 20:
        mode = values.get("mode", b"linear").decode()
        _set(node, mode=_RENAMED_MODES.get(mode, mode))
    if node.op_type == "MeanVarianceNormalization":  # whose older definition fails on the default
        _set(node, axes=values.get("axes", [0, 2, 3]))
    for name, value in values.items():
        if name not in old.attributes and name in new.attributes:
            default = new.attributes[name].default_value
            harmless = name in ("num_outputs", "output_dtype") or (
                name == "dilations" and set(value) == {1}
            )
            if not harmless and (not default.type or value != helper.get_attribute_value(default)):
                raise _too_new(node, f"attribute {name}", opset)
            _set(node, **{name: None})
    if any(node.input[old.max_input :]):
        raise _too_new(node, f"input {old.max_input}", opset)
    del node.input[old.max_input :]


def _too_new(node: onnx.NodeProto, what: str, opset: int) -> InputError:
    return InputError(
        f"node {node.name!r} ({node.op_type}): {what} does not exist in opset {opset}, the last "
        f"that TensorRT 8 reads. Export the model at opset {opset}, or use --target trt10."
    )
