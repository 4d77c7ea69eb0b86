"""Valid ONNX that some releases refuse, or compute wrongly.

Each `source` is a function in github.com/onnx/onnx-tensorrt: an operator's importer, unless it says
otherwise. A span ends at the last release before the fix, or at 10.10 where no later source was
read. A span that holds TensorRT-RTX was seen on its parser. Where the network refuses and not the
parser, the source is a report in github.com/NVIDIA/TensorRT, and the span ends at the last release
reported. `graph/parser_faults.py` finds these in a model, and `lower/workarounds.py` avoids them.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from trtq.targets.releases import OLDEST, Span

_ALL = Span(OLDEST)
_ALL_AND_RTX = Span(OLDEST, rtx=True)
_ALL_READ = Span(OLDEST, (10, 10))
_ALL_READ_AND_RTX = Span(OLDEST, (10, 10), rtx=True)
_RTX = Span(None, rtx=True)
_8_5 = Span(OLDEST, OLDEST)
_8 = Span(OLDEST, (8, 6))
_SINCE_10 = Span((10, 0))
_SINCE_10_AND_RTX = Span((10, 0), rtx=True)
_MIXES = "gives it an FP32 constant, which strong typing refuses beside FP16"


class FaultRecord(NamedTuple):
    """`problem` continues a sentence whose subject is the parser."""

    releases: Span
    problem: str
    source: str


class Fault(FaultRecord, enum.Enum):
    """The name, in lower case and with hyphens, is the rule that `check` reports."""

    # In FP16, in a strongly typed network.
    FP16_MEAN = _SINCE_10_AND_RTX, "misreads its factor in FP16, often as 0", "Mean"
    FP16_GRU = Span((10, 0), (10, 3)), "refuses it in FP16, or takes the 1 of 1 - z for 0", "GRU"
    FP16_INITIAL_STATE = _SINCE_10, f"{_MIXES}, as its initial state", "getInitialInputValue"
    FP16_LSTM_STATE = Span((10, 0), (10, 14)), f"{_MIXES}, as its initial state", "LSTM"
    FP16_SEQUENCE_LENGTHS = _SINCE_10_AND_RTX, f"{_MIXES}, as padding", "RNNHelpers.cpp"
    FP16_GEMM_FACTOR = Span((10, 0), (10, 16)), f"{_MIXES}, as alpha or beta", "Gemm"
    FP16_ISINF = Span((10, 0), (10, 16)), f"{_MIXES}, for the sign that it ignores", "IsInf"
    FP16_CONSTANT = _SINCE_10_AND_RTX, _MIXES, "Celu and MeanVarianceNormalization"
    FP16_STFT = Span((10, 5)), "refuses it in FP16", "STFT"
    FP16_BATCH_NORM = (
        Span((10, 0), (10, 6)),
        "does not cast its FP32 parameters to its FP16 input's type",
        "BatchNormalization",
    )

    # In attributes and optional inputs.
    KERNEL_SHAPE = (
        Span(OLDEST, (10, 3)),
        "refuses it with no kernel_shape, unless its weight and bias are plain constants",
        "convMultiInput",
    )
    KERNEL_SHAPE_1D = (
        Span(OLDEST, (10, 16)),
        "refuses it in 1-D with no kernel_shape, unless its weight and bias are plain constants",
        "convMultiInput",
    )
    EMPTY_INPUT = _ALL_AND_RTX, "refuses an omitted input that has an empty name", "Conv and Gemm"
    AUTO_PAD_AND_PADS = Span((10, 0), (10, 16)), "refuses auto_pad beside pads", "getKernelParams"
    CONVTRANSPOSE_PADDING = (
        _ALL_AND_RTX,
        "derives its padding wrongly from auto_pad, output_shape and output_padding",
        "ConvTranspose and generatePadding",
    )
    CONVTRANSPOSE_BIAS = _ALL, "leaves a computed bias off its output_padding", "ConvTranspose"
    GRID_SAMPLE_MODE = _SINCE_10, "takes opset 20's linear and cubic for nearest", "GridSample"
    GROUP_NORM_SCALES = (
        Span((8, 6), (10, 8)),
        "reads opset 21's scales by channel as scales by group",
        "GroupNormalization",
    )
    TRILU_UPPER = _ALL_AND_RTX, "keeps the lower triangle when `upper` is omitted", "Trilu"
    TRILU_INFINITY = Span(OLDEST, (10, 1)), "makes its zeros as infinity times 0", "Trilu"
    TRILU_RANK = _8_5, "refuses it above rank 3", "Trilu"
    ROI_ALIGN_RATIO = _ALL, "takes an omitted sampling_ratio for 1, not 0", "RoiAlign"
    LOG_SUM_EXP_AXES = Span((10, 0), (10, 14)), "ignores its input of axes", "ReduceLogSumExp"
    EMPTY_REDUCTION = _8, "reduces all axes despite noop_with_empty_axes", "reduceHelper"
    SHAPE_RANGE = _8, "ignores `start` and `end`", "Shape"
    CONSTANT_INTEGERS = _8, "reads value_int and value_ints as floats", "Constant"
    SCATTER_ATTRIBUTE = Span((10, 0), (10, 8)), 'refuses even reduction="none"', "ScatterND"
    SLICE_OMITTED_AXES = _ALL_READ, "needs its axes unless it slices all of them", "Slice"
    PAD_AXES = Span(OLDEST, (10, 3)), "refuses its input of axes", "Pad"
    PAD_NEGATIVE = Span(OLDEST, (10, 3)), "refuses negative pads", "Pad"
    POW_INTEGER = Span(OLDEST, (10, 7)), "refuses an integer exponent", "Pow"
    POW_TYPES = Span((10, 0), (10, 14)), "needs one float type for base and exponent", "Pow"
    EINSUM_CAPITALS = _ALL_READ, "refuses capital letters in its equation", "Einsum"
    RECURRENT_LAYOUT = _ALL, "ignores layout=1", "LSTM, GRU and RNN"
    EXTRA_OUTPUTS = _ALL_READ, "refuses more than one output", "LayerNormalization"
    POOL_INDICES = _ALL_READ_AND_RTX, "refuses its output of indices", "MaxPool"
    POOL_CEIL = (
        _ALL_READ_AND_RTX,
        "keeps a last window that starts in the padding",
        "getKernelParams",
    )
    SCAN_STATE = _ALL_READ_AND_RTX, "fails on it with no state", "Scan"

    # In ranks and types.
    GEMM_RANK = _ALL_READ_AND_RTX, "needs two matrices", "Gemm"
    VECTOR_PRODUCT = _ALL_READ_AND_RTX, "drops the wrong axis of a vector times a batch", "MatMul"
    VECTOR_RANKING = _ALL_READ_AND_RTX, "refuses data of rank 1", "argMinMaxHelper"
    FLOAT_REMAINDER = _ALL_READ_AND_RTX, "refuses floats with fmod=0", "Mod"
    RANDOM_TYPE = _ALL_READ_AND_RTX, "makes no random FLOAT64", "randomUniformHelper"
    BYTE_TYPES = _ALL_READ_AND_RTX, "refuses its UINT8, INT8 or BOOL data", "notInvalidType"

    # In what decides a shape.
    SIZE_OPERATOR = Span(OLDEST, (10, 3)), "lets it decide no shape", "issues 3706 and 4506"
    FLOAT_SIZE_INPUT = _RTX, "lets no float input's values decide its shape", "any sized operator"
    IF_RANKS = _ALL_READ_AND_RTX, "needs its branches' results in one rank", "docs/operators.md"
    IF_SIZES = Span(OLDEST, (10, 3)), "needs its branches' results in one shape", "issue 4558"

    # In inputs that it needs as constants.
    COMPUTED_REDUCE_AXES = _ALL_READ, "needs constant axes", "reduceHelper"
    COMPUTED_SQUEEZE_AXES = Span(OLDEST, (10, 6)), "needs constant axes", "Squeeze and Unsqueeze"
    COMPUTED_SLICE_AXES = Span(OLDEST, (10, 2)), "needs constant axes", "Slice"
    COMPUTED_CUMSUM_AXIS = Span(OLDEST, (10, 7)), "needs a constant axis", "CumSum"
    COMPUTED_K = _8_5, "needs a constant K", "TopK"
    COMPUTED_FRAMES = Span((10, 5), (10, 10)), "needs a constant step, window and length", "STFT"
    COMPUTED_FROM_INPUTS = (
        _RTX,
        "needs its axes or its frames to follow from constants alone",
        "reductions, Squeeze, Unsqueeze and STFT",
    )

    # In what it cannot do at all.
    LARGE_K = _ALL, "takes a K of up to 3840", "TopK, by docs/operators.md"
    INTEGER_RANKING = _8_5, "refuses integer data", "TopK and argMinMaxHelper"
    INTEGER_PRODUCT = _ALL_READ, "refuses integer data", "MatMul and Gemm"
    SCATTER_ELEMENTS_REDUCTION = (
        Span(OLDEST, (8, 6), rtx=True),
        "ignores or refuses its reduction",
        "ScatterElements",
    )
    SCATTER_ND_REDUCTION = _ALL_READ_AND_RTX, "ignores or refuses its reduction", "ScatterND"
    RESIZE_COORDINATES = _ALL_READ_AND_RTX, "lacks this coordinate_transformation_mode", "Resize"
    RESIZE_ANTIALIAS = _ALL_AND_RTX, "lacks antialias and keep_aspect_ratio_policy", "Resize"
    PAD_WRAP = _8, "lacks the mode wrap", "Pad"
    POOL_DILATIONS = _ALL_READ_AND_RTX, "refuses dilations", "poolingHelper"
    NORM_ORDER = _ALL_READ_AND_RTX, "takes only p=1 and p=2", "LpPool and LpNormalization"
    TRAINING_MODE = _ALL_READ_AND_RTX, "has no training mode", "BatchNormalization and Dropout"
    CACHE_LAYOUT = _RTX, "takes only a linear cache of rank 4", "TensorScatter"
    INPUT_FORGET = _ALL_READ, "lacks input_forget", "LSTM"
    LOOP_LENGTH = _ALL, "cannot size its scan outputs with no trip count", "Loop"

    @property
    def rule(self) -> str:
        return self.name.lower().replace("_", "-")
