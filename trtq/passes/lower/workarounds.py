"""For each parser fault that has a way round it, another way to say the same.

A workaround returns whether it applied. What is left is for `check` to name.
"""

from __future__ import annotations

import copy
import string
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper

from trtq.graph.ir import given
from trtq.graph.parser_faults import literal
from trtq.graph.windows import kernel_of, pads_for_floor_mode, transposed_windows
from trtq.passes.lower.rewriter import TO_THE_END, Rewriter
from trtq.passes.lower.size_operators import gather_sizes
from trtq.passes.lower.write_out_norms import NORMS, write_out_norm
from trtq.targets.faults import Fault

Workaround = Callable[[Rewriter], bool]


def _setting(**attrs: Any) -> Workaround:
    """None removes an attribute."""

    def apply(write: Rewriter) -> bool:
        merged = write.node.attrs | attrs
        write.node.attrs = {name: value for name, value in merged.items() if value is not None}
        return True

    return apply


def _in_fp32(write: Rewriter) -> bool:
    """For a node that the user's file has in FP16. The plan never narrows such a node."""
    node = write.node
    for slot, tensor in enumerate(node.inputs):
        if tensor.name and tensor.dtype == np.float16:
            node.inputs[slot] = write.cast(tensor, np.float32)
    for slot, tensor in enumerate(node.outputs):
        if tensor.name and node.op != "IsInf":
            wide, narrow = write.detach(slot)
            write.make(narrow, "Cast", wide, to=TensorProto.FLOAT16)
    return True


def _move_factors_out(write: Rewriter) -> bool:
    """alpha A B + beta C, with the Gemm left next to any DQ that it reads."""
    node, bias = write.node, given(write.node, 2)
    alpha, beta = (np.float16(node.attrs.pop(name, 1.0)) for name in ("alpha", "beta"))
    node.inputs = node.inputs[:2]
    product, result = write.detach()
    if bias is None:
        write.make(result, "Mul", product, alpha)
    else:
        write.make(result, "Add", write("Mul", product, alpha), write("Mul", bias, beta))
    return True


def _write_kernel_shape(write: Rewriter) -> bool:
    kernel = kernel_of(write.node)
    return kernel is not None and _setting(kernel_shape=kernel)(write)


def _drop_empty_input(write: Rewriter) -> bool:
    write.node.inputs.pop()
    return True


def _write_pads(write: Rewriter) -> bool:
    windows = transposed_windows(write.node)
    if windows is None:
        return False
    pads = [window.pads[end] for end in (0, 1) for window in windows]
    extra = [window.output_padding for window in windows]
    return _setting(auto_pad=None, output_shape=None, pads=pads, output_padding=extra)(write)


def _move_bias_out(write: Rewriter) -> bool:
    rank, bias = len(write.node.attrs["output_padding"]), write.node.inputs.pop()
    inner, result = write.detach()
    write.make(result, "Add", inner, write("Reshape", bias, write.ints(-1, *[1] * rank)))
    return True


def _default_grid_mode(write: Rewriter) -> bool:
    """Cubic has its old name only at an older opset, which `fit_to_parser` sees to."""
    return write.node.attrs["mode"] == "linear" and _setting(mode=None)(write)


def _select_triangle(write: Rewriter) -> bool:
    """Take the triangle of a matrix of ones, and select by that."""
    node, data = write.node, write.node.inputs[0]
    if data.dtype is None:
        return False
    matrix = write("Slice", write("Shape", data), write.ints(-2), write.ints(TO_THE_END))
    ones = write("Expand", 1.0, matrix)
    triangle = write("Trilu", ones, *node.inputs[1:], upper=node.attrs.get("upper", 1))
    write.become("Where", write("Greater", triangle, 0.0), data, np.zeros((), data.dtype))
    return True


def _write_out_log_sum_exp(write: Rewriter) -> bool:
    """max + log(sum(exp(x - max)))"""
    data, axes = write.node.inputs[0], literal(write.node, 1)
    if axes is None or not axes.size:
        return False
    keep, listed = write.node.attrs.get("keepdims", 1), axes.ravel().tolist()
    shifted = write("Sub", data, write.reduce("ReduceMax", data, listed))
    total = write.reduce("ReduceSum", write("Exp", shifted), listed, keepdims=keep)
    write.become("Add", write("Log", total), write.reduce("ReduceMax", data, listed, keepdims=keep))
    return True


def _drop_empty_reduction(write: Rewriter) -> bool:
    data, op = write.node.inputs[0], write.node.op
    if op == "ReduceSumSquare":
        write.become("Mul", data, data)
    else:
        alone = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}
        write.become(alone.get(op, "Identity"), data)
    return True


def _slice_the_shape(write: Rewriter) -> bool:
    attrs, shape = write.node.attrs, write("Shape", write.node.inputs[0])
    start, end = attrs.get("start", 0), attrs.get("end", TO_THE_END)
    write.become("Slice", shape, write.ints(start), write.ints(end))
    return True


def _as_a_tensor(write: Rewriter) -> bool:
    attrs = write.node.attrs
    values = attrs.get("value_int", attrs.get("value_ints"))
    array = np.array(values if isinstance(values, (int, list)) else [], np.int64)
    write.become("Constant", value=helper.make_attribute("value", numpy_helper.from_array(array)))
    return True


def _write_slice_axes(write: Rewriter) -> bool:
    node, count = write.node, (write.node.inputs[1].shape or [None])[0]
    if not isinstance(count, int):
        return False
    steps = [step for step in node.inputs[4:] if step.name]
    node.inputs = [*node.inputs[:3], write.ints(*range(count)), *steps]
    return True


def _pad_all_axes(write: Rewriter) -> bool:
    node, axes, pads = write.node, literal(write.node, 3), literal(write.node, 1)
    if axes is None or node.inputs[0].shape is None:
        return False
    # For each end of each axis: its place in the node's pads, or that of a 0 after them.
    places = np.full((2, len(node.inputs[0].shape)), 2 * axes.size)
    places[:, axes] = np.arange(2 * axes.size).reshape(2, -1)
    if pads is None:
        whole = write(
            "Gather", write("Concat", node.inputs[1], write.ints(0), axis=0), places.ravel()
        )
    else:
        whole = write.tensor(np.append(pads, 0)[places.ravel()])
    node.inputs = [node.inputs[0], whole, *filter(lambda value: value.name, node.inputs[2:3])]
    return True


def _crop_by_slicing(write: Rewriter) -> bool:
    node, pads = write.node, literal(write.node, 1)
    if pads is None or given(node, 3) is not None:
        return False
    starts, ends = np.minimum(pads, 0).reshape(2, -1)
    kept = -starts, np.where(ends < 0, ends, TO_THE_END)
    node.inputs[1] = write.tensor(np.maximum(pads, 0))
    if node.attrs.get("mode", "constant") == "constant":  # the crop may reach into the padding
        padded, result = write.detach()
        write.make(result, "Slice", padded, *kept)
    else:
        node.inputs[0] = write("Slice", node.inputs[0], *kept)
    return True


def _cast_exponent(write: Rewriter) -> bool:
    base, exponent = write.node.inputs
    write.node.inputs[1] = write.cast(exponent, base.dtype)
    return True


def _lower_the_letters(write: Rewriter) -> bool:
    equation = write.node.attrs["equation"]
    letters = sorted(set(filter(str.isalpha, equation)))  # an omitted result is in this order
    if len(letters) > len(string.ascii_lowercase):
        return False
    renamed = str.maketrans("".join(letters), string.ascii_lowercase[: len(letters)])
    return _setting(equation=equation.translate(renamed))(write)


def _transpose_to_time_first(write: Rewriter) -> bool:
    node, swap = write.node, [1, 0, 2]
    for slot in 0, 5, 6:  # the sequence and the initial states
        if given(node, slot) is not None:
            node.inputs[slot] = write("Transpose", node.inputs[slot], perm=swap)
    for slot, tensor in enumerate(node.outputs):
        if tensor.name:
            inner, result = write.detach(slot)
            write.make(result, "Transpose", inner, perm=swap if slot else [2, 0, 1, 3])
    return _setting(layout=None)(write)


def _drop_extra_outputs(write: Rewriter) -> bool:
    extras = [tensor for tensor in write.node.outputs[1:] if tensor.name]
    if any(tensor.outputs or write.graph.is_output(tensor) for tensor in extras):
        return write.node.op in NORMS and write_out_norm(write)
    write.node.outputs = write.node.outputs[:1]
    return True


def _pad_for_floor_mode(write: Rewriter) -> bool:
    """An average that counts its padding would count the added pads too."""
    node, pads = write.node, pads_for_floor_mode(write.node)
    own = node.attrs.get("pads", [0] * 2 * len(node.attrs["kernel_shape"]))
    if node.attrs.get("count_include_pad") and pads != own:
        return False
    return _setting(ceil_mode=None, pads=pads)(write)


def _as_a_matmul(write: Rewriter) -> bool:
    """A Gemm takes a batch of rows from opset 29."""
    node, bias = write.node, given(write.node, 2)
    (left, right), attrs, rank = node.inputs[:2], node.attrs, len(node.inputs[0].shape)
    if attrs.get("transA") and rank > 1:
        left = write("Transpose", left, perm=[*range(rank - 2), rank - 1, rank - 2])
    if attrs.get("transB"):
        right = write("Transpose", right, perm=[1, 0])
    dtype = node.inputs[0].dtype
    alpha, beta = (np.asarray(attrs.get(name, 1), dtype) for name in ("alpha", "beta"))
    write.become("MatMul", left, right)
    tensor, result = write.detach()
    if alpha != 1:
        tensor = write("Mul", tensor, alpha)
    if bias is not None and beta:
        tensor = write("Add", tensor, bias if beta == 1 else write("Mul", bias, beta))
    tensor.inputs[0].outputs = [result]
    return True


def _as_a_row(write: Rewriter) -> bool:
    """Give a vector a leading axis, and take that from the result."""
    node = write.node
    node.inputs[0] = write("Unsqueeze", node.inputs[0], write.ints(0))
    if node.op != "MatMul":
        node.attrs["axis"] = 1
    inner, result = write.detach()
    write.make(result, "Squeeze", inner, write.ints(-2 if node.op == "MatMul" else 0))
    return True


def _remainder_by_fmod(write: Rewriter) -> bool:
    """Where that has another sign than the divisor, the divisor is added."""
    divisor = write.node.inputs[1]
    write.node.attrs["fmod"] = 1
    rest, result = write.detach()
    signs = write("Mul", write("Sign", rest), write("Sign", divisor))
    differs = write("Less", signs, np.zeros((), divisor.dtype))
    write.make(result, "Where", differs, write("Add", rest, divisor), rest)
    return True


def _draw_in_fp32(write: Rewriter) -> bool:
    write.node.attrs["dtype"] = TensorProto.FLOAT
    single, result = write.detach()
    write.make(result, "Cast", single, to=TensorProto.DOUBLE)
    return True


def _carry_an_idle_state(write: Rewriter) -> bool:
    node, body = write.node, copy.deepcopy(write.node.attrs["body"])
    before, after, last = (write.graph.fresh(f"{node.name}/idle") for _ in range(3))
    body.g.input.insert(0, helper.make_tensor_value_info(before, TensorProto.FLOAT, [1]))
    body.g.output.insert(0, helper.make_tensor_value_info(after, TensorProto.FLOAT, [1]))
    body.g.node.append(helper.make_node("Neg", [before], [after], f"{after}/Neg"))
    node.inputs = [write.tensor(np.zeros(1, np.float32)), *node.inputs]
    node.outputs = [gs.Variable(last), *node.outputs]
    return _setting(body=body)(write)


WORKAROUNDS: dict[Fault, Workaround] = {
    **{fault: _in_fp32 for fault in Fault if fault.name.startswith("FP16_")},
    Fault.FP16_GEMM_FACTOR: _move_factors_out,
    Fault.KERNEL_SHAPE: _write_kernel_shape,
    Fault.KERNEL_SHAPE_1D: _write_kernel_shape,
    Fault.EMPTY_INPUT: _drop_empty_input,
    Fault.AUTO_PAD_AND_PADS: _setting(pads=None),
    Fault.CONVTRANSPOSE_PADDING: _write_pads,
    Fault.CONVTRANSPOSE_BIAS: _move_bias_out,
    Fault.GRID_SAMPLE_MODE: _default_grid_mode,
    Fault.TRILU_UPPER: _setting(upper=1),
    Fault.TRILU_INFINITY: _select_triangle,
    Fault.TRILU_RANK: _select_triangle,
    Fault.ROI_ALIGN_RATIO: _setting(sampling_ratio=0),
    Fault.LOG_SUM_EXP_AXES: _write_out_log_sum_exp,
    Fault.EMPTY_REDUCTION: _drop_empty_reduction,
    Fault.SHAPE_RANGE: _slice_the_shape,
    Fault.CONSTANT_INTEGERS: _as_a_tensor,
    Fault.SCATTER_ATTRIBUTE: _setting(reduction=None),
    Fault.SLICE_OMITTED_AXES: _write_slice_axes,
    Fault.PAD_AXES: _pad_all_axes,
    Fault.PAD_NEGATIVE: _crop_by_slicing,
    Fault.POW_INTEGER: _cast_exponent,
    Fault.POW_TYPES: _cast_exponent,
    Fault.EINSUM_CAPITALS: _lower_the_letters,
    Fault.RECURRENT_LAYOUT: _transpose_to_time_first,
    Fault.EXTRA_OUTPUTS: _drop_extra_outputs,
    Fault.POOL_INDICES: _drop_extra_outputs,
    Fault.POOL_CEIL: _pad_for_floor_mode,
    Fault.SCAN_STATE: _carry_an_idle_state,
    Fault.GEMM_RANK: _as_a_matmul,
    Fault.VECTOR_PRODUCT: _as_a_row,
    Fault.VECTOR_RANKING: _as_a_row,
    Fault.FLOAT_REMAINDER: _remainder_by_fmod,
    Fault.RANDOM_TYPE: _draw_in_fp32,
    Fault.SIZE_OPERATOR: gather_sizes,
}
