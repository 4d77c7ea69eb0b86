"""The last step of lowering: UINT8 pixels in, and FP16 in and out. Tensors keep their names.

A UINT8 input is Cast to FP32 before anything else. Neither Transpose nor arithmetic takes that
type (onnx-tensorrt's docs/operators.md), and the Cast importer of 8.5 makes only a float of it. The
arithmetic is that of `samples/images.py`, step by step, so the model gets the values that it was
calibrated on.
"""

from __future__ import annotations

import copy
import json
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.interface import BYTE_SCALE, Interface, RawImage
from trtq.graph.ir import Graph, made_by, op_of, reroute
from trtq.graph.operators import MOVES, READ_ONLY_SHAPE
from trtq.graph.protos import onnx_type
from trtq.plan.narrowing import takes_any_type

METADATA_KEY = "trtq.raw_images"
_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_TYPE_FREE_MOVES = MOVES - {"Pad"}  # whose constant has the type of its data


def with_interface(graph: Graph, interface: Interface) -> Graph:
    """`graph` is left as it is."""
    if not interface:
        return graph
    result = graph.clone()
    for name in interface.fp16:
        tensor = result.all_tensors()[name]
        if result.is_output(tensor):
            _narrow_output(result, tensor)
        else:
            _narrow_input(result, tensor)
    for image in interface.raw_images:
        _take_pixels(result, image)
    if interface.raw_images and not _is_recorded(graph, interface):
        _record(result, interface)
    return result.tidy()


def preprocessing_nodes(graph: Graph, interface: Interface) -> tuple[str, ...]:
    """The arithmetic that `with_interface` adds to `graph`, for a weakly typed builder to pin."""
    if not interface.raw_images:
        return ()
    own, nodes = graph.by_name(), with_interface(graph, interface).nodes
    return tuple(n.name for n in nodes if n.name not in own and n.op in ("Mul", "Sub", "Div"))


def is_fp16_inside(graph: Graph, tensor: gs.Tensor) -> bool:
    """Whether an FP32 input or output holds only FP16's digits as it is."""
    if graph.is_output(tensor):
        return made_by(tensor) == "Cast" and _has_type(tensor.inputs[0].inputs[0], _HALF)
    return all(_leads_to_fp16(graph, node) for node in tensor.outputs)


def _leads_to_fp16(graph: Graph, node: gs.Node) -> bool:
    if op_of(node) in _TYPE_FREE_MOVES:
        return all(not graph.is_output(t) and is_fp16_inside(graph, t) for t in node.outputs)
    return op_of(node) in READ_ONLY_SHAPE or _casts_to(node, _HALF)


def _narrow_input(graph: Graph, tensor: gs.Variable) -> None:
    needing_fp32 = [
        node for node in tensor.outputs if not (takes_any_type(node) or _leads_to_fp16(graph, node))
    ]
    if needing_fp32:
        reroute(tensor, _cast(graph, tensor, _SINGLE), needing_fp32)
    stack = [tensor]
    while stack:
        each = stack.pop()
        each.dtype = _HALF
        movers = [node for node in each.outputs if op_of(node) in _TYPE_FREE_MOVES]
        stack += [result for node in movers for result in node.outputs]
        _drop_idle_casts(graph, each)


def _narrow_output(graph: Graph, tensor: gs.Variable) -> None:
    name, shape = tensor.name, tensor.shape
    narrow = tensor.inputs[0].inputs[0] if is_fp16_inside(graph, tensor) else None
    tensor.name = graph.fresh(f"{name}/fp32")
    if narrow is None or not narrow.inputs or graph.is_output(narrow):
        narrow = _cast(graph, narrow or tensor, _HALF)
    narrow.name, narrow.shape = name, shape
    graph.outputs = [narrow if each is tensor else each for each in graph.outputs]


def _take_pixels(graph: Graph, image: RawImage) -> None:
    old = graph.all_tensors()[image.name]
    if _takes_as_it_is(old, image):
        return
    require_replaceable(graph, image)
    pixels = gs.Variable(old.name, np.dtype(np.uint8), image.pixel_shape(old.shape))
    graph.inputs = [pixels if each is old else each for each in graph.inputs]

    formula, values = image.formula, _cast(graph, pixels, _SINGLE)
    if formula.pixel_scale == BYTE_SCALE:
        values = apply_constant(graph, "Div", values, 255, f"{old.name}/scaled")
    elif formula.pixel_scale != 1:
        values = apply_constant(graph, "Mul", values, formula.pixel_scale, f"{old.name}/scaled")
    if any(formula.mean):
        values = apply_constant(graph, "Sub", values, formula.mean, f"{old.name}/centred")
    if set(formula.std) != {1}:
        values = apply_constant(graph, "Div", values, formula.std, f"{old.name}/normalized")
    if image.is_transposed:
        stem = f"{old.name}/{image.model_layout}"
        values = graph.add("Transpose", [values], stem, _SINGLE, perm=image.axes_to_model)

    readers = list(old.outputs)
    typed = [node for node in readers if not takes_any_type(node)]
    if typed and not _has_type(old, _SINGLE):
        reroute(old, _cast(graph, values, old.dtype), typed)
    reroute(old, values, readers)
    _drop_idle_casts(graph, values)


def require_replaceable(graph: Graph, image: RawImage) -> None:
    """Refuse an input that no computed tensor can stand in for."""
    tensor = graph.all_tensors()[image.name]
    if graph.is_output(tensor):
        raise InputError(f"--raw-images: input {image.name!r} is an output too. Drop the flag.")
    if _has_type(tensor, np.dtype(np.uint8)) and image.is_transposed:
        for node in (node for node in tensor.outputs if not takes_any_type(node)):
            raise InputError(
                f"--raw-images: {node.op} {node.name!r} reads input {image.name!r} as UINT8, and "
                "TensorRT cannot transpose that type. Export the model with a Cast first."
            )


def apply_constant(graph: Graph, op: str, tensor: gs.Tensor, values: Any, stem: str) -> gs.Variable:
    """In FP32. Several `values` go along the last axis."""
    constant = graph.constant(f"{stem}/operand", np.atleast_1d(values), _SINGLE)
    return graph.add(op, [tensor, constant], stem, _SINGLE)


def _is_recorded(graph: Graph, interface: Interface) -> bool:
    """Whether trtq gave `graph` these inputs in an earlier run."""
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    has_entry = any(each.key == METADATA_KEY for each in graph.header.metadata_props)
    return has_entry and all(_takes_as_it_is(inputs[x.name], x) for x in interface.raw_images)


def _takes_as_it_is(tensor: gs.Tensor, image: RawImage) -> bool:
    return _has_type(tensor, np.dtype(np.uint8)) and not image.is_transposed


def _record(graph: Graph, interface: Interface) -> None:
    """In the metadata, for whoever feeds the model, and for `compare`."""
    graph.header = copy.deepcopy(graph.header)
    entries = graph.header.metadata_props
    entry = next((each for each in entries if each.key == METADATA_KEY), None) or entries.add()
    entry.key = METADATA_KEY
    entry.value = json.dumps([asdict(image) for image in interface.raw_images])


def _drop_idle_casts(graph: Graph, tensor: gs.Tensor) -> None:
    for node in list(tensor.outputs):
        result = node.outputs[0]
        if _casts_to(node, tensor.dtype) and not graph.is_output(result):
            reroute(result, tensor, list(result.outputs))


def _cast(graph: Graph, tensor: gs.Tensor, dtype: np.dtype[Any]) -> gs.Variable:
    stem = f"{tensor.name}/{np.dtype(dtype).name}"
    return graph.add("Cast", [tensor], stem, dtype, to=onnx_type(dtype))


def _casts_to(node: gs.Node, dtype: np.dtype[Any]) -> bool:
    return op_of(node) == "Cast" and node.attrs["to"] == onnx_type(dtype)


def _has_type(tensor: gs.Tensor, dtype: np.dtype[Any]) -> bool:
    return tensor.dtype is not None and tensor.dtype == dtype
