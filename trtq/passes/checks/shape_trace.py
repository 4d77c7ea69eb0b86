"""Whether a model takes given input shapes, found without running it.

Shapes are followed from node to node with ONNX's inference. Only small tensors that follow from
shapes and constants are computed, so the time and the memory do not depend on the shapes. Nothing
is concluded past a custom operator, a loop, or a size that depends on the data.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtq.graph.convert import to_proto
from trtq.graph.ir import Graph
from trtq.graph.protos import numpy_type, onnx_type
from trtq.graph.signature import Array, Shape
from trtq.ort.runtime import evaluate_once
from trtq.passes.checks.shape_rules import RULES, Operands

_MOST_INTEGERS = 1 << 14  # enough for the positions of a sequence
_MOST_OTHERS = 64  # enough for the scales of a Resize
_FROM_CPP = (ValueError, IndexError, RuntimeError)  # what its other exceptions become
_NOT_COMPUTED = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class Misfit:
    """The first node that cannot take its inputs. `position` counts the main graph's nodes."""

    position: int
    node: str
    op: str
    shapes: tuple[Shape, ...]
    elements: int  # of all the tensors made before it

    def __str__(self) -> str:
        shapes = " and ".join(str(list(shape)) for shape in self.shapes[:4])
        return f"node {self.node!r} ({self.op}) would get {shapes}"


class _Known(NamedTuple):
    """A tensor of known shape. It is hashable, so that repeated layers are worked out once."""

    kind: int
    shape: Shape
    content: bytes | None = None

    @property
    def values(self) -> Array | None:
        if self.content is None:
            return None
        return np.frombuffer(self.content, numpy_type(self.kind)).reshape(self.shape)


class _DoesNotFit(Exception):
    def __init__(self, node: onnx.NodeProto, inputs: Sequence[_Known | None]) -> None:
        self.node, self.shapes = node, tuple(each.shape for each in inputs if each)


class ShapeTracer:
    def __init__(self, graph: Graph) -> None:
        model, weights = to_proto(graph)
        self._model, self._opset = model, graph.opset
        self._constants = {
            name: _Known(onnx_type(weight.dtype), tuple(weight.shape))
            for name, weight in weights.items()
        }
        self._constants |= _initializers(model.graph)
        self._inputs = {tensor.name: (tensor.dtype, tensor.shape) for tensor in graph.inputs}
        self._results: dict[object, list[_Known | None] | None] = {}

    def misfit(self, shapes: Mapping[str, Shape]) -> Misfit | None:
        """`shapes` are those of the dynamic inputs."""
        known, elements = dict(self._constants), 0
        for name, (dtype, declared) in self._inputs.items():
            known[name] = _Known(onnx_type(dtype), tuple(shapes.get(name, declared or ())))
            elements += math.prod(known[name].shape)
        for position, node in enumerate(self._model.graph.node):
            try:
                self._follow(node, known)
            except _DoesNotFit as found:
                name = found.node.name or node.name
                return Misfit(position, name, found.node.op_type, found.shapes, elements)
            elements += sum(math.prod(known[name].shape) for name in node.output if name in known)
        return None

    def _follow(self, node: onnx.NodeProto, known: dict[str, _Known]) -> None:
        """Add to `known` what can be told of the node's outputs."""
        names = list(node.input)
        if node.domain or any(name and name not in known for name in names):
            return
        inputs = [known[name] if name else None for name in names]
        if node.op_type == "If":
            results = self._branch(node, known)
        else:
            attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
            key = node.op_type, attributes, tuple(map(bool, node.output)), tuple(inputs)
            if key not in self._results:
                self._results[key] = self._work_out(node, inputs)
            found = self._results[key]
            if found is None:
                raise _DoesNotFit(node, inputs)
            results = found
        for name, result in zip(node.output, results, strict=False):
            if name and result is not None:
                known[name] = result

    def _branch(self, node: onnx.NodeProto, outer: Mapping[str, _Known]) -> list[_Known | None]:
        condition = outer[node.input[0]].values
        if condition is None:
            return []
        taken = "then_branch" if condition.all() else "else_branch"
        body = next(attribute.g for attribute in node.attribute if attribute.name == taken)
        known = {**outer, **_initializers(body)}
        for inner in body.node:
            self._follow(inner, known)
        return [known.get(value.name) for value in body.output]

    def _work_out(
        self, node: onnx.NodeProto, inputs: Sequence[_Known | None]
    ) -> list[_Known | None] | None:
        """The node's outputs, or None if it cannot take `inputs`."""
        attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type in ("Shape", "Size") and inputs[0] is not None:
            shape = inputs[0].shape[attrs.get("start") : attrs.get("end")]
            answer = shape if node.op_type == "Shape" else min(math.prod(shape), 2**62)
            return [_constant(np.array(answer, np.int64))]
        if node.op_type in ("Loop", "Scan"):
            return []
        given = {name: each for name, each in zip(node.input, inputs, strict=True) if each}
        try:
            results = self._infer(node, given)
        except onnx.shape_inference.InferenceError as error:
            return None if "ShapeInferenceError" in str(error) else []
        except (onnx.checker.ValidationError, onnx.defs.SchemaError, *_FROM_CPP):
            return []
        sizes = [size for each in results if each for size in each.shape]
        if min(sizes, default=0) < 0:
            return None
        first = next(filter(None, results), None)
        if first and node.op_type in RULES:
            shapes = [each.shape if each else () for each in inputs]
            values = [each.values if each else None for each in inputs]
            try:
                if not RULES[node.op_type](Operands(attrs, shapes, values, first.shape)):
                    return None
            except IndexError:  # a rank that the operator does not have
                return None
        return self._computed(node, given, results) or results

    def _infer(self, node: onnx.NodeProto, given: Mapping[str, _Known]) -> list[_Known | None]:
        types, data = {"": onnx.TypeProto()}, {}
        for name, each in given.items():
            types[name] = helper.make_tensor_type_proto(each.kind, each.shape)
            if each.values is not None:
                data[name] = numpy_helper.from_array(each.values)
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self._opset),
            node,
            types,
            data,
            opset_imports=list(self._model.opset_import),
        )
        return [_of_type(inferred.get(name)) for name in node.output]

    def _computed(
        self, node: onnx.NodeProto, given: Mapping[str, _Known], results: list[_Known | None]
    ) -> list[_Known | None]:
        """`results` with their values, or nothing if those are too many or depend on the data."""
        feed = {name: each.values for name, each in given.items() if each.values is not None}
        are_small = all(each and _is_small(each.kind, each.shape) for each in results)
        if len(feed) < len(given) or not are_small or node.op_type.startswith(_NOT_COMPUTED):
            return []
        if node.op_type in ("Div", "Mod") and not feed[node.input[1]].all():
            return []  # an integer division by zero would end the process
        inputs = [helper.make_tensor_value_info(n, x.kind, x.shape) for n, x in given.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        model = helper.make_model(
            helper.make_graph([node], "one", inputs, outputs),
            ir_version=self._model.ir_version,
            opset_imports=[helper.make_opsetid("", self._opset)],
        )
        return [_constant(values) for values in evaluate_once(model, feed)]


def _is_small(kind: int, shape: Shape) -> bool:
    family = numpy_type(kind).kind
    most = _MOST_INTEGERS if family == "i" else _MOST_OTHERS
    return family in "fiub" and math.prod(shape) <= most


def _constant(values: Array) -> _Known:
    kind = onnx_type(values.dtype)
    return _Known(kind, values.shape, values.tobytes() if _is_small(kind, values.shape) else None)


def _initializers(graph: onnx.GraphProto) -> dict[str, _Known]:
    known = {}
    for tensor in graph.initializer:
        known[tensor.name] = _Known(tensor.data_type, tuple(tensor.dims))
        if _is_small(tensor.data_type, tuple(tensor.dims)):
            known[tensor.name] = _constant(numpy_helper.to_array(tensor))
    return known


def _of_type(declared: onnx.TypeProto | None) -> _Known | None:
    if declared is None or not declared.tensor_type.HasField("shape"):
        return None
    kind, dims = declared.tensor_type.elem_type, declared.tensor_type.shape.dim
    if not kind or not all(dim.HasField("dim_value") for dim in dims):
        return None
    return _Known(kind, tuple(dim.dim_value for dim in dims))
