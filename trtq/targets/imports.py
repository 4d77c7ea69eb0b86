"""The operators, opsets and element types that each release imports.

Sources, in github.com/onnx/onnx-tensorrt: the table of importers, `convertDtype` and
docs/operators.md of each release up to 10.10; after that, the changelog and docs/operators.md.
TensorRT-RTX publishes no source, so its entries are what its parser answers, and a test asks again.
"""

from __future__ import annotations

from trtq.targets.releases import OLDEST, Release, Span

_OPERATORS_SINCE: dict[Release, str] = {
    OLDEST: (
        "Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool "
        "BatchNormalization Cast Ceil Celu Clip Concat Constant ConstantOfShape Conv "
        "ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout Einsum Elu "
        "Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gemm "
        "GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample "
        "HardSigmoid HardSwish Identity If ImageScaler InstanceNormalization IsNaN LRN LSTM "
        "LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max "
        "MaxPool Mean MeanVarianceNormalization Min Mod Mul Neg NonMaxSuppression NonZero Not "
        "OneHot Or PRelu Pad ParametricSoftplus Pow QuantizeLinear RNN RandomNormal "
        "RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 "
        "ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
        "ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign Round ScaledTanh Scan "
        "Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice "
        "Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh "
        "ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor"
    ),
    (8, 6): "GroupNormalization IsInf LayerNormalization",
    (10, 0): "CastLike Gelu Hardmax Mish",
    (10, 1): "DeformConv",
    (10, 4): "BlackmanWindow HammingWindow HannWindow",
    (10, 5): "STFT",
    (10, 14): "Attention",
    (10, 15): "RMSNormalization RotaryEmbedding TensorScatter",
    (11, 0): "Swish",
}
_NOT_ON_RTX = ("DeformConv", "NonZero", "RoiAlign")  # it has no importer, or asks for a plugin

OPERATORS: dict[str, Span] = {
    op: Span(first, rtx=op not in _NOT_ON_RTX)
    for first, names in _OPERATORS_SINCE.items()
    for op in names.split()
}

# By NumPy's names. FLOAT64 is narrowed to FP32, and before 10.0 so is INT64 to INT32.
_TYPES_SINCE: dict[Release, str] = {
    OLDEST: "float64 float32 float16 int64 int32 int8 uint8 bool",
    (10, 0): "bfloat16 float8_e4m3fn int4",
    (10, 8): "float4_e2m1fn",
}
TYPES: dict[str, Span] = {
    name: Span(first, rtx=True) for first, names in _TYPES_SINCE.items() for name in names.split()
}

# As documented. The parser does not refuse a later opset: it reads it with the old meanings.
_OPSET_SINCE: dict[Release, int] = {OLDEST: 17, (10, 0): 20, (10, 6): 22, (10, 15): 24}


def highest_opset(releases: Span) -> int | None:
    """That all of `releases` know. TensorRT-RTX has no such limit on record."""
    if releases.first is None:
        return None
    return max(opset for first, opset in _OPSET_SINCE.items() if first <= releases.first)
