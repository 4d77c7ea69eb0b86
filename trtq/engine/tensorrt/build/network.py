"""The parsed network: making it, pinning its layers, and counting its arithmetic."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from trtq.engine.tensorrt import api_differences, compat
from trtq.engine.tensorrt.build.kernels import nodes_in
from trtq.engine.tensorrt.data_types import NUMPY_NAMES
from trtq.engine.tensorrt.messages import Messages
from trtq.errors import InputError
from trtq.graph.signature import Profile, ShapeRange, envelope
from trtq.results import EngineTensor

_NOT_PINNED = ("CONSTANT", "QUANTIZE", "DEQUANTIZE", "SHAPE")
_LARGEST_CODE = 127
_COUNTED = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")
_UNCOUNTED = ("EINSUM", "ATTENTION_INPUT")


def parse(
    trt: Any, backend: compat.Backend, network: Any, messages: Messages, path: str, portable: bool
) -> tuple[Any, str | None]:
    """Fill `network`. Returns the parser, which owns the weights, and its complaint if any."""
    parser = trt.OnnxParser(network, messages.logger)
    if portable:
        api_differences.make_portable(trt, backend, parser)
    if parser.parse_from_file(path):  # unlike parse(), it finds external data beside the model
        return parser, None
    found = [
        api_differences.parser_complaint(backend, parser.get_error(i))[:800]
        for i in range(parser.num_errors)
    ]
    # Where the network itself refused a layer, the reason is only in the log.
    cause = messages.take_errors().split("\n")[0]
    if not found or (cause not in found[0] and "While parsing node" not in cause):
        found = [*found[:1], cause]
    said = [on_one_line(each) for each in found[:3] if each]
    return parser, "\n".join(said) or "the parser gave no reason"


def on_one_line(said: str) -> str:
    """TensorRT quotes a name as it is, line breaks and all."""
    return " ".join(said.splitlines())


def input_ranges(
    network: Any, shapes: Mapping[str, ShapeRange], values: Mapping[str, ShapeRange]
) -> dict[str, ShapeRange]:
    """Each input's entry in the profile: its values if it is a shape tensor, else its shapes."""
    ranges = {}
    for tensor in inputs_of(network):
        name, declared = tensor.name, tuple(tensor.shape)
        if tensor.is_shape_tensor:
            if name not in values:
                raise InputError(
                    f"the values of input {name!r} decide the shape of other tensors, so TensorRT "
                    "needs their range. Pass --calib with samples that span it, or make the "
                    "input a constant."
                )
            ranges[name] = values[name]
        elif -1 not in declared:
            ranges[name] = ShapeRange(declared, declared, declared)
        elif name in shapes:
            ranges[name] = shapes[name]
        else:
            raise InputError(f"input {name!r} is dynamic, {declared}. Give its shape in --shapes.")
    return ranges


def pin(
    trt: Any, backend: compat.Backend, network: Any, nodes: Collection[str], dtype: Any
) -> bool:
    """Constrain the float layers that implement `nodes`, and in FP32 their results too. Returns
    whether there were any."""
    pinned = False
    for layer in _layers_of(network):
        node = _node_of(backend, layer, nodes)
        # With no metadata, a node's further layers are only known by a numbered name.
        numbered = (
            not api_differences.layer_metadata(backend, layer)
            and re.sub(r"_\d+$", "", node) in nodes
        )
        if not (node in nodes or numbered) or layer.type.name in _NOT_PINNED:
            continue
        outputs = [layer.get_output(i) for i in range(layer.num_outputs)]
        if outputs and all(tensor.dtype == trt.float32 for tensor in outputs):
            layer.precision = dtype
            for index in range(len(outputs)) if dtype == trt.float32 else ():
                layer.set_output_type(index, trt.float32)
            pinned = True
    return pinned


def set_scales(network: Any, scales: Mapping[str, float]) -> None:
    """What a calibrator does with a table, with no need of one."""
    results = (
        layer.get_output(i) for layer in _layers_of(network) for i in range(layer.num_outputs)
    )
    for tensor in (*inputs_of(network), *results):
        if tensor is not None and tensor.name in scales:
            amax = _LARGEST_CODE * scales[tensor.name]
            tensor.set_dynamic_range(-amax, amax)


def beyond_dla(backend: compat.Backend, network: Any, config: Any) -> list[str]:
    """The nodes with a layer that TensorRT would not put on DLA. Sizes and constants need none."""
    varying, found = {tensor.name for tensor in inputs_of(network)}, []
    for layer in _layers_of(network):
        operands = (layer.get_input(index) for index in range(layer.num_inputs))
        if layer.type.name != "SHAPE" and any(
            x is not None and x.name in varying for x in operands
        ):
            varying.update(layer.get_output(index).name for index in range(layer.num_outputs))
            if not config.can_run_on_DLA(layer):
                found.append(_node_of(backend, layer))
    return list(dict.fromkeys(found))


def engine_tensors(network: Any, profiles: Sequence[Profile]) -> list[EngineTensor]:
    """The inputs and outputs as the engine has them, with every size that the profiles settle.

    This narrows the network's input shapes, so it comes after the build.
    """
    inputs, widest = inputs_of(network), envelope(profiles)
    for tensor in inputs:
        if -1 in tuple(tensor.shape) and not tensor.is_shape_tensor:
            ends = zip(widest[tensor.name].min, widest[tensor.name].max, strict=True)
            tensor.shape = tuple(low if low == high else -1 for low, high in ends)
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    described = []
    for index, tensor in enumerate([*inputs, *outputs]):
        try:
            shape = tuple(None if size < 0 else size for size in tuple(tensor.shape))
        except ValueError:  # an unknown rank is a length of -1
            shape = None
        described.append(
            EngineTensor(
                name=tensor.name,
                is_input=index < len(inputs),
                dtype=NUMPY_NAMES.get(tensor.dtype.name, tensor.dtype.name.lower()),
                shape=shape,
                is_shape_tensor=index < len(inputs) and tensor.is_shape_tensor,
            )
        )
    return described


def count_macs(
    trt: Any, backend: compat.Backend, network: Any, ranges: Mapping[str, ShapeRange]
) -> dict[str, int | None]:
    """Multiply-accumulates per node at the opt shape; None where that leaves a size open.

    This fixes the network's input shapes, so it comes after the build.
    """
    for tensor in inputs_of(network):
        if -1 in tuple(tensor.shape) and not tensor.is_shape_tensor:
            tensor.shape = ranges[tensor.name].opt
    macs: dict[str, int | None] = {}
    for layer in _layers_of(network):
        if layer.type.name in _COUNTED:
            node, count = _node_of(backend, layer), _macs(trt, layer)
            before = macs.get(node, 0)
            macs[node] = None if count is None or before is None else before + count
        elif layer.type.name in _UNCOUNTED:
            macs[_node_of(backend, layer)] = None
    return macs


def inputs_of(network: Any) -> list[Any]:
    return [network.get_input(index) for index in range(network.num_inputs)]


def _layers_of(network: Any) -> Iterator[Any]:
    return (network.get_layer(index) for index in range(network.num_layers))


def _node_of(backend: compat.Backend, layer: Any, known: Collection[str] = ()) -> str:
    named = nodes_in(api_differences.layer_metadata(backend, layer), {*known, layer.name})
    return named[0] if named else str(layer.name)


def _macs(trt: Any, layer: Any) -> int | None:
    source, result = _shape(layer.get_input(0)), _shape(layer.get_output(0))
    if source is None or result is None:
        return None
    # The network hands out the base class, and the bindings' way to downcast is to assign it.
    if layer.type.name == "MATRIX_MULTIPLY":
        layer.__class__ = trt.IMatrixMultiplyLayer
        return math.prod(result) * source[-2 if layer.op0 == trt.MatrixOperation.TRANSPOSE else -1]
    forward = layer.type.name == "CONVOLUTION"
    layer.__class__ = trt.IConvolutionLayer if forward else trt.IDeconvolutionLayer
    pairs = math.prod(result) * source[1] if forward else math.prod(source) * result[1]
    return int(pairs * math.prod(layer.kernel_size_nd) // layer.num_groups)


def _shape(tensor: Any) -> tuple[int, ...] | None:
    try:
        shape = tuple(tensor.shape)
    except ValueError:  # an unknown rank is a length of -1
        return None
    return None if min(shape, default=0) < 0 else shape
