"""Which of the faults in `targets/faults.py` a node meets, in whatever release has them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from trtq.graph.constants import is_constant
from trtq.graph.ir import given, is_custom, is_opaque, is_real, made_by, op_of, producer
from trtq.graph.operators import MOVES, READ_ONLY_SHAPE, is_integer_operator
from trtq.graph.signature import Array
from trtq.graph.sizes import decides_a_shape
from trtq.graph.windows import pads_for_floor_mode
from trtq.targets.faults import Fault

RECURRENT_OPS = ("LSTM", "GRU", "RNN")
_SEQUENCE_LENGTHS, _INITIAL_STATE, _INITIAL_CELL = 4, 5, 6  # their inputs
_LARGEST_K = 3840
_OTHER_REFUSED_BYTES: dict[str, list[Any]] = {
    **{op: [np.int8] for op in ("Clip", "Mod")},
    **{op: [np.bool_] for op in ("ReduceMax", "ReduceMin")},
}
_Found = Iterator[Fault]


def faults_of(node: gs.Node, opset: int) -> list[Fault]:
    """With the types that `node` has now."""
    op = op_of(node)
    finder = _reduction if op.startswith("Reduce") else _FINDERS.get(op)
    found = list(finder(node)) if finder else []
    if refused_bytes(node) is not None:
        found.append(Fault.BYTE_TYPES)
    if op == "GroupNormalization" and opset >= 21:
        found.append(Fault.GROUP_NORM_SCALES)
    if node.inputs and _has_type(node.inputs[0], np.float16):
        found += faults_in_fp16(node)
        if op == "BatchNormalization" and any(_has_type(t, np.float32) for t in node.inputs):
            found.append(Fault.FP16_BATCH_NORM)
    return found


def faults_in_fp16(node: gs.Node) -> _Found:
    """Those that `node` would meet if all its floats were FP16."""
    op = op_of(node)
    if op == "Mean":
        yield Fault.FP16_MEAN
    elif op in ("MeanVarianceNormalization", "Celu"):
        yield Fault.FP16_CONSTANT
    elif op == "STFT":
        yield Fault.FP16_STFT
    elif op == "IsInf" and 0 in node.attrs.values():
        yield Fault.FP16_ISINF
    elif op == "Gemm":
        scales_bias = given(node, 2) is not None and node.attrs.get("beta", 1.0) != 1
        if scales_bias or node.attrs.get("alpha", 1.0) != 1:
            yield Fault.FP16_GEMM_FACTOR
    elif op in RECURRENT_OPS:
        if op == "GRU":
            yield Fault.FP16_GRU
        has_no_state = given(node, _INITIAL_STATE) is None
        if op != "LSTM" and has_no_state:
            yield Fault.FP16_INITIAL_STATE
        if op == "LSTM" and (has_no_state or given(node, _INITIAL_CELL) is None):
            yield Fault.FP16_LSTM_STATE
        if given(node, _SEQUENCE_LENGTHS) is not None:
            yield Fault.FP16_SEQUENCE_LENGTHS


def refused_bytes(node: gs.Node) -> np.dtype[Any] | None:
    """The one-byte type of data that `node` has, and that TensorRT does not take for it."""
    op = op_of(node)
    is_quantizing = op.endswith("uantizeLinear") or is_integer_operator(op)
    if is_custom(node) or is_quantizing or op in ("Constant", *READ_ONLY_SHAPE):
        return None
    tensors = list(node.outputs) if is_opaque(node) else [*node.inputs[:2], *node.outputs]
    if op in ("Cast", "CastLike"):  # which may make a graph's output
        tensors = [tensor for tensor in node.outputs if tensor.outputs]
    for dtype in np.uint8, *_OTHER_REFUSED_BYTES.get(op, ()):
        if any(t.name and _has_type(t, dtype) and not _are_codes(t) for t in tensors):
            return np.dtype(dtype)
    return None


def _are_codes(tensor: gs.Tensor) -> bool:
    """The rules for quantization speak of those."""
    while made_by(tensor) in MOVES | {"Cast", "Clip", "MaxPool", "Concat", "Resize"}:
        tensor = producer(tensor).inputs[0]
    return made_by(tensor).split(".")[-1] == "QuantizeLinear" or is_integer_operator(
        made_by(tensor)
    )


def literal(node: gs.Node, slot: int) -> Array | None:
    """An input's values, if the parser knows them: it computes nothing from constants."""
    tensor = given(node, slot)
    if tensor is None or not _is_literal(tensor):
        return None
    if is_constant(tensor):
        return np.asarray(tensor.values)
    values = [value for name, value in producer(tensor).attrs.items() if name.startswith("value")]
    if not values:
        return None
    return numpy_helper.to_array(values[0].t) if hasattr(values[0], "t") else np.array(values[0])


def _is_literal(tensor: gs.Tensor) -> bool:
    return is_constant(tensor) or made_by(tensor) == "Constant"


def _is_computed(node: gs.Node, slot: int) -> bool:
    return given(node, slot) is not None and not _is_literal(node.inputs[slot])


def _needing_constants(node: gs.Node, fault: Fault) -> _Found:
    """For all inputs but the first. TensorRT-RTX folds what follows from constants."""
    stack = [node.inputs[slot] for slot in range(1, len(node.inputs)) if _is_computed(node, slot)]
    if stack:
        yield fault
    seen = set()
    while stack:
        tensor = stack.pop()
        if tensor.name and not is_constant(tensor) and tensor.name not in seen:
            seen.add(tensor.name)
            if not tensor.inputs:
                yield Fault.COMPUTED_FROM_INPUTS
                return
            stack += producer(tensor).inputs


def _has_type(tensor: gs.Tensor, dtype: Any) -> bool:
    return tensor.dtype is not None and tensor.dtype == dtype


def _is_integer(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and np.dtype(tensor.dtype).kind in "iu"


def _rank(tensor: gs.Tensor) -> int | None:
    return None if tensor.shape is None else len(tensor.shape)


def _padded(node: gs.Node) -> _Found:
    if node.attrs.get("auto_pad", "").startswith("SAME") and "pads" in node.attrs:
        yield Fault.AUTO_PAD_AND_PADS


def _with_a_bias(node: gs.Node) -> _Found:
    if len(node.inputs) == 3 and given(node, 2) is None:
        yield Fault.EMPTY_INPUT


def _conv(node: gs.Node) -> _Found:
    yield from _padded(node)
    yield from _with_a_bias(node)
    if "kernel_shape" not in node.attrs and (_is_computed(node, 1) or _is_computed(node, 2)):
        yield Fault.KERNEL_SHAPE_1D if _rank(node.inputs[1]) == 3 else Fault.KERNEL_SHAPE


def _conv_transpose(node: gs.Node) -> _Found:
    yield from _padded(node)
    yield from _with_a_bias(node)
    extra = node.attrs.get("output_padding", [])
    is_automatic = node.attrs.get("auto_pad", "NOTSET") != "NOTSET"
    if "output_shape" in node.attrs or (is_automatic and any(extra)):
        yield Fault.CONVTRANSPOSE_PADDING
    end_pads = node.attrs.get("pads", [0] * 2 * len(extra))[len(extra) :]
    if _is_computed(node, 2) and any(a > b for a, b in zip(extra, end_pads, strict=False)):
        yield Fault.CONVTRANSPOSE_BIAS


def _product(node: gs.Node) -> _Found:
    yield from _with_a_bias(node)
    if _is_integer(node.inputs[0]):
        yield Fault.INTEGER_PRODUCT
    left, right = map(_rank, node.inputs[:2])
    if node.op == "Gemm" and left not in (2, None):
        yield Fault.GEMM_RANK
    if node.op == "MatMul" and left == 1 and (right or 0) > 2:
        yield Fault.VECTOR_PRODUCT


def _pool(node: gs.Node) -> _Found:
    yield from _padded(node)
    if len(node.outputs) > 1:
        yield Fault.POOL_INDICES
    if any(step != 1 for step in node.attrs.get("dilations", ())):
        yield Fault.POOL_DILATIONS
    if pads_for_floor_mode(node) is not None:
        yield Fault.POOL_CEIL
    yield from _norm_order(node)


def _norm_order(node: gs.Node) -> _Found:
    if node.attrs.get("p", 2) not in (1, 2):
        yield Fault.NORM_ORDER


def _dropout(node: gs.Node) -> _Found:
    if _is_computed(node, 2) or np.any(literal(node, 2)):
        yield Fault.TRAINING_MODE


def _reduction(node: gs.Node) -> _Found:
    axes = literal(node, 1)
    if _is_computed(node, 1):
        yield from _needing_constants(node, Fault.COMPUTED_REDUCE_AXES)
    elif node.attrs.get("noop_with_empty_axes") and (axes is None or not axes.size):
        yield Fault.EMPTY_REDUCTION
    if node.op == "ReduceLogSumExp" and given(node, 1) is not None:
        yield Fault.LOG_SUM_EXP_AXES


def _trilu(node: gs.Node) -> _Found:
    if "upper" not in node.attrs:
        yield Fault.TRILU_UPPER
    if (_rank(node.inputs[0]) or 0) > 3:
        yield Fault.TRILU_RANK
    if _holds_infinity(node.inputs[0]):
        yield Fault.TRILU_INFINITY


def _holds_infinity(tensor: gs.Tensor) -> bool:
    """As a causal mask does, which is filled with it."""
    while made_by(tensor) in MOVES | {"Cast"}:
        tensor = producer(tensor).inputs[0]
    if not is_real(tensor):
        return False
    if is_constant(tensor):
        return bool(np.isinf(tensor.values).any())
    if made_by(tensor) in ("Constant", "ConstantOfShape") and "value" in producer(tensor).attrs:
        return bool(np.isinf(numpy_helper.to_array(producer(tensor).attrs["value"].t)).any())
    return False


def _slice(node: gs.Node) -> _Found:
    if _is_computed(node, 3):
        yield Fault.COMPUTED_SLICE_AXES
    elif len(node.inputs) >= 3 and given(node, 3) is None:
        count, rank = (node.inputs[1].shape or [None])[0], _rank(node.inputs[0])
        is_partial = isinstance(count, int) and rank is not None and count < rank
        if is_partial or len(node.inputs) > 3:
            yield Fault.SLICE_OMITTED_AXES


def _pad(node: gs.Node) -> _Found:
    if given(node, 3) is not None:
        yield Fault.PAD_AXES
    pads = literal(node, 1)
    if pads is not None and (pads < 0).any():
        yield Fault.PAD_NEGATIVE
    if node.attrs.get("mode") == "wrap":
        yield Fault.PAD_WRAP


def _pow(node: gs.Node) -> _Found:
    base, exponent = node.inputs
    if is_real(base) and _is_integer(exponent):
        yield Fault.POW_INTEGER
    elif is_real(base) and is_real(exponent) and base.dtype != exponent.dtype:
        yield Fault.POW_TYPES


def _ranking(node: gs.Node) -> _Found:
    if _is_integer(node.inputs[0]):
        yield Fault.INTEGER_RANKING
    if node.op != "TopK" and _rank(node.inputs[0]) == 1:
        yield Fault.VECTOR_RANKING
    if _is_computed(node, 1):
        yield Fault.COMPUTED_K
    k = literal(node, 1)
    if k is not None and k.max(initial=0) > _LARGEST_K:
        yield Fault.LARGE_K


def _sizing(node: gs.Node) -> _Found:
    if decides_a_shape(node.outputs[0]):
        yield Fault.SIZE_OPERATOR


def _tensor_scatter(node: gs.Node) -> _Found:
    if _rank(node.inputs[0]) not in (4, None) or node.attrs.get("mode", "linear") != "linear":
        yield Fault.CACHE_LAYOUT


def _scatter_nd(node: gs.Node) -> _Found:
    yield from _sizing(node)
    if "reduction" in node.attrs:
        is_plain = node.attrs["reduction"] == "none"
        yield Fault.SCATTER_ATTRIBUTE if is_plain else Fault.SCATTER_ND_REDUCTION


def _resize(node: gs.Node) -> _Found:
    mode = node.attrs.get("coordinate_transformation_mode")
    if mode in ("tf_crop_and_resize", "half_pixel_symmetric"):
        yield Fault.RESIZE_COORDINATES
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
    if node.attrs.get("antialias") or policy != "stretch":
        yield Fault.RESIZE_ANTIALIAS


def _recurrent(node: gs.Node) -> _Found:
    if node.attrs.get("layout"):
        yield Fault.RECURRENT_LAYOUT
    if node.attrs.get("input_forget"):
        yield Fault.INPUT_FORGET


def _loop(node: gs.Node) -> _Found:
    carried = len(node.attrs["body"].g.input) - 2
    if given(node, 0) is None and len(node.outputs) > carried:
        yield Fault.LOOP_LENGTH


def _scan(node: gs.Node) -> _Found:
    if len(node.attrs["body"].g.input) == node.attrs["num_scan_inputs"]:
        yield Fault.SCAN_STATE


def _when(condition: Callable[[gs.Node], object], fault: Fault) -> Callable[[gs.Node], _Found]:
    return lambda node: iter([fault] if condition(node) else [])


_FINDERS: dict[str, Callable[[gs.Node], _Found]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    **dict.fromkeys(("TopK", "ArgMax", "ArgMin"), _ranking),
    **dict.fromkeys(RECURRENT_OPS, _recurrent),
    **dict.fromkeys(
        ("Squeeze", "Unsqueeze"), lambda n: _needing_constants(n, Fault.COMPUTED_SQUEEZE_AXES)
    ),
    **dict.fromkeys(
        ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike"),
        _when(lambda n: _has_type(n.outputs[0], np.float64), Fault.RANDOM_TYPE),
    ),
    "BatchNormalization": _when(lambda n: n.attrs.get("training_mode"), Fault.TRAINING_MODE),
    "Constant": _when(lambda n: {"value_int", "value_ints"} & {*n.attrs}, Fault.CONSTANT_INTEGERS),
    "CumSum": _when(lambda n: _is_computed(n, 1), Fault.COMPUTED_CUMSUM_AXIS),
    "Dropout": _dropout,
    "Einsum": _when(lambda n: any(map(str.isupper, n.attrs["equation"])), Fault.EINSUM_CAPITALS),
    "GridSample": _when(
        lambda n: n.attrs.get("mode") in ("linear", "cubic"), Fault.GRID_SAMPLE_MODE
    ),
    "LayerNormalization": _when(lambda n: len(n.outputs) > 1, Fault.EXTRA_OUTPUTS),
    "Loop": _loop,
    "LpNormalization": _norm_order,
    "Mod": _when(lambda n: is_real(n.inputs[0]) and not n.attrs.get("fmod"), Fault.FLOAT_REMAINDER),
    "OneHot": _sizing,
    "Pad": _pad,
    "Pow": _pow,
    "Resize": _resize,
    "RoiAlign": _when(lambda n: "sampling_ratio" not in n.attrs, Fault.ROI_ALIGN_RATIO),
    "Scan": _scan,
    "ScatterElements": _when(
        lambda n: n.attrs.get("reduction", "none") != "none", Fault.SCATTER_ELEMENTS_REDUCTION
    ),
    "ScatterND": _scatter_nd,
    "Shape": _when(lambda n: n.attrs.get("start") or "end" in n.attrs, Fault.SHAPE_RANGE),
    "Slice": _slice,
    "STFT": lambda n: _needing_constants(n, Fault.COMPUTED_FRAMES),
    "TensorScatter": _tensor_scatter,
    "Trilu": _trilu,
}
