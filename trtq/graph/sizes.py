"""The tensors whose values decide a shape. TensorRT calls them shape tensors, and limits what may
compute them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.constants import is_constant
from trtq.graph.ir import op_of, producer

_SIZE_SLOTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "Split", "TopK", "OneHot"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "Loop"), (0,)),
    "Resize": (2, 3),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 4),
}
# What TensorRT works out on the host. A size that follows any other operator is read from the GPU.
_ON_THE_HOST = {
    *(ops.MOVES | ops.ROUNDING),
    *("Cast", "Concat", "Constant", "Where", "Clip", "Min", "Max", "Relu", "Sigmoid", "MatMul"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Equal", "Less", "Greater", "ReduceSum"),
}


def sizes_of(node: gs.Node) -> list[gs.Tensor]:
    """The inputs whose values decide the shape of the node's result."""
    slots = _SIZE_SLOTS.get(op_of(node), ())
    return [tensor for slot, tensor in enumerate(node.inputs) if slot in slots and tensor.name]


def decides_a_shape(tensor: gs.Tensor) -> bool:
    stack, seen = [tensor], {tensor.name}
    while stack:
        each = stack.pop()
        for reader in each.outputs:
            if any(size is each for size in sizes_of(reader)):
                return True
            if op_of(reader) in _ON_THE_HOST | {"ReduceProd", "CumSum", "ScatterND"}:
                stack += [result for result in reader.outputs if result.name not in seen]
                seen.update(result.name for result in reader.outputs)
    return False


def follows_from_shapes(tensor: gs.Tensor) -> bool:
    """And from no input's values."""
    stack, seen = [tensor], set()
    while stack:
        each = stack.pop()
        if not each.name or is_constant(each) or each.name in seen:
            continue
        seen.add(each.name)
        if not each.inputs:
            return False
        if op_of(producer(each)) not in ops.READ_ONLY_SHAPE:
            stack += producer(each).inputs
    return True


def inputs_on_the_host(size: gs.Tensor) -> list[gs.Tensor]:
    """The graph inputs whose values the host needs for `size`."""
    sources = list(_sources(size))
    if any(op_of(producer(each)) not in ("", *ops.READ_ONLY_SHAPE) for each in sources):
        return []
    return [each for each in sources if not each.inputs]


def _sources(size: gs.Tensor) -> Iterator[gs.Tensor]:
    stack, seen = [size], set()
    while stack:
        tensor = stack.pop()
        if not tensor.name or is_constant(tensor) or tensor.name in seen:
            continue
        seen.add(tensor.name)
        if op_of(producer(tensor)) in _ON_THE_HOST:
            stack += producer(tensor).inputs
        else:
            yield tensor
