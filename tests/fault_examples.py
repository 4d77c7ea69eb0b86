"""A tiny model for each parser fault, and for operators that some releases cannot import."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from trtq.targets.faults import Fault


class Example(NamedTuple):
    """`text` is ONNX's own. Among the `constants`, a tuple is the shape of a random weight."""

    target: str
    text: str
    constants: dict
    opset: int = 17

    def model(self):
        imports = f'<ir_version: 10, opset_import: ["": {self.opset}]>'
        model, rng = onnx.parser.parse_model(f"{imports} g {self.text}"), np.random.default_rng(0)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(
            model.graph.input[0].type.tensor_type.elem_type
        )
        for name, value in self.constants.items():
            is_shape = isinstance(value, tuple)
            array = (rng.standard_normal(value) / 3).astype(dtype) if is_shape else np.array(value)
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def feed(self):
        rng, feed = np.random.default_rng(1), {}
        for value in self.model().graph.input:
            kind = value.type.tensor_type
            ends = (0, 256) if kind.elem_type == onnx.TensorProto.UINT8 else (-1, 1)
            values = rng.uniform(*ends, [dim.dim_value for dim in kind.shape.dim])
            feed[value.name] = values.astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        return feed


def example(target, source, result, nodes, opset=17, **constants):
    return Example(target, f"({source} x) => ({result} y) {{ {nodes} }}", constants, opset)


def recurrent(op, gates, kind, optional="", attrs="", **constants):
    weights = {"w": (1, gates * 4, 4), "r": (1, gates * 4, 4)}
    nodes = f"y = {op}<hidden_size=4{attrs}>(x, w, r{optional})"
    return example("10.3", f"{kind}[3,2,4]", f"{kind}[?,?,?,4]", nodes, **weights, **constants)


def up(attrs, bias="b", before=""):
    nodes = f"{before} y = ConvTranspose<strides=[2,2], {attrs}>(x, w, {bias})"
    return example("10.3", IMAGE, ANY_4D, nodes, w=(2, 3, 3, 3), b=(3,))


def on_rows(target, nodes, result="float[?,?]", opset=17, **constants):
    return example(target, "float[4,6]", result, nodes, opset, **constants)


def in_fp16(nodes, result="float16[4,6]", **constants):
    return example("10.3", "float16[4,6]", result, nodes, **constants)


def computed(target, nodes, result="float[?,?]", opset=17, axis=(1,)):
    return on_rows(
        target, f"a = Abs(axes) {nodes}", result, opset, axes=np.array(axis), i=[0], j=[2]
    )


def on_bytes(nodes, result="float[?,?]", **constants):
    return example("rtx", "uint8[4,6]", result, nodes, **constants)


def branches(target, condition, first, second, **constants):
    nodes = f"""{condition} r = If(c) <then_branch = a () => (float[] p) {{ {first} }},
        else_branch = b () => (float[] q) {{ {second} }}> y = Flatten<axis=0>(r)"""
    return on_rows(target, nodes, **constants)


def tiled(nodes, **constants):
    return on_rows("10.3", f"rows = Shape<end=1>(x) {nodes} y = Tile(x, counts)", **constants)


IS_WIDE = "s = Shape(x) n = Gather(s, one) c = Greater(n, one)"
IS_BRIGHT = "m = ReduceSum<keepdims=0>(x) c = Greater(m, half)"
HOT = "v = Concat<axis=0>(one, rows) hot = OneHot(axis, two, v) counts = Reshape(hot, flat)"
CEIL = "kernel_shape=[2,2], strides=[3,2], pads=[0,0,0,0], ceil_mode=1"
IMAGE, ANY_4D = "float[1,2,5,5]", "float[?,?,?,?]"
STATE = ', "", "", h'
INFINITY = "s = Shape(x) m = ConstantOfShape<value=float[1] {-inf}>(s)"
GRID = np.random.default_rng(2).uniform(-1, 1, (1, 3, 3, 2)).astype(np.float32)
NORM = {name: np.ones(2, np.float32) for name in ("g", "b", "m", "v")}

REWRITTEN = [
    (Fault.FP16_MEAN, in_fp16("y = Mean(x, c, c)", c=(4, 6))),
    (Fault.FP16_GRU, recurrent("GRU", 3, "float16", STATE, h=(1, 2, 4))),
    (Fault.FP16_INITIAL_STATE, recurrent("RNN", 1, "float16")),
    (Fault.FP16_LSTM_STATE, recurrent("LSTM", 4, "float16", STATE, h=(1, 2, 4))),
    (
        Fault.FP16_SEQUENCE_LENGTHS,
        recurrent("RNN", 1, "float16", ', "", n, h', h=(1, 2, 4), n=np.int32([3, 3])),
    ),
    (Fault.FP16_GEMM_FACTOR, in_fp16("y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", w=(6, 6), b=(6,))),
    (Fault.FP16_GEMM_FACTOR, in_fp16("y = Gemm<alpha=0.5>(x, w)", w=(6, 6))),
    (Fault.FP16_ISINF, in_fp16("y = IsInf<detect_negative=0>(x)", "bool[4,6]")._replace(opset=20)),
    (Fault.FP16_CONSTANT, in_fp16("y = MeanVarianceNormalization<axes=[0]>(x)")),
    (
        Fault.FP16_BATCH_NORM,
        example(
            "10.3",
            "float16[1,2,5]",
            "float16[1,2,5]",
            "y = BatchNormalization(x, g, b, m, v)",
            **NORM,
        ),
    ),
    (
        Fault.KERNEL_SHAPE,
        example("10.3", IMAGE, ANY_4D, "k = Neg(w) y = Conv(x, k)", w=(3, 2, 1, 3)),
    ),
    (
        Fault.KERNEL_SHAPE_1D,
        example("10.9", "float[1,2,5]", "float[1,3,3]", "k = Neg(w) y = Conv(x, k)", w=(3, 2, 3)),
    ),
    (Fault.EMPTY_INPUT, example("rtx", IMAGE, ANY_4D, 'y = Conv(x, w, "")', w=(3, 2, 3, 3))),
    (
        Fault.AUTO_PAD_AND_PADS,
        example(
            "10.3",
            IMAGE,
            ANY_4D,
            'y = MaxPool<auto_pad="SAME_UPPER", pads=[0,0,0,0], kernel_shape=[1,1]>(x)',
        ),
    ),
    (Fault.CONVTRANSPOSE_PADDING, up("output_shape=[10,9]")),
    (Fault.CONVTRANSPOSE_PADDING, up("output_shape=[12,11]")),
    (Fault.CONVTRANSPOSE_PADDING, up('auto_pad="SAME_UPPER", output_shape=[10,9]')),
    (Fault.CONVTRANSPOSE_PADDING, up('auto_pad="SAME_LOWER", output_shape=[10,9]')),
    (Fault.CONVTRANSPOSE_PADDING, up('auto_pad="VALID", output_padding=[1,0]')),
    (Fault.CONVTRANSPOSE_PADDING, up('auto_pad="SAME_UPPER", output_padding=[1,0]')),
    (Fault.CONVTRANSPOSE_BIAS, up("output_padding=[1,1]", "c", "c = Neg(b)")),
    (
        Fault.GRID_SAMPLE_MODE,
        example("10.3", IMAGE, ANY_4D, 'y = GridSample<mode="linear">(x, g)', 20, g=GRID),
    ),
    (
        Fault.GRID_SAMPLE_MODE,
        example("11.0", IMAGE, ANY_4D, 'y = GridSample<mode="cubic">(x, g)', 22, g=GRID),
    ),
    (
        Fault.GROUP_NORM_SCALES,
        example(
            "10.7",
            IMAGE,
            ANY_4D,
            "y = GroupNormalization<num_groups=1>(x, g, b)",
            21,
            g=(2,),
            b=(2,),
        ),
    ),
    (Fault.TRILU_UPPER, on_rows("rtx", "y = Trilu(x)")),
    (Fault.TRILU_INFINITY, on_rows("10.0", f"{INFINITY} t = Trilu<upper=1>(m, k) y = Exp(t)", k=1)),
    (Fault.TRILU_RANK, example("8.5", IMAGE, ANY_4D, "y = Trilu<upper=0>(x)")),
    (
        Fault.ROI_ALIGN_RATIO,
        example(
            "10.3", IMAGE, ANY_4D, "y = RoiAlign(x, r, n)", r=np.float32([[0, 0, 4, 3]]), n=[0]
        ),
    ),
    (Fault.LOG_SUM_EXP_AXES, on_rows("10.3", "y = ReduceLogSumExp(x, a)", opset=18, a=[1])),
    (
        Fault.LOG_SUM_EXP_AXES,
        on_rows("10.3", "y = ReduceLogSumExp<keepdims=0>(x, a)", "float[6]", 18, a=[0]),
    ),
    (Fault.EMPTY_REDUCTION, on_rows("8.6", "y = ReduceSum<noop_with_empty_axes=1>(x)")),
    (Fault.SHAPE_RANGE, on_rows("8.6", "y = Shape<start=-1>(x)", "int64[1]")),
    (Fault.SHAPE_RANGE, on_rows("8.6", "y = Shape<end=1>(x)", "int64[1]")),
    (
        Fault.CONSTANT_INTEGERS,
        on_rows(
            "8.6",
            """y = If(c) <then_branch = a () => (float[?,?] p) {
                s = Constant<value_ints=[6,4]>() p = Reshape(x, s) },
                else_branch = b () => (float[?,?] q) { q = Transpose(x) }>""",
            c=True,
        ),
    ),
    (
        Fault.SCATTER_ATTRIBUTE,
        on_rows("10.3", 'y = ScatterND<reduction="none">(x, i, u)', i=[[1]], u=(1, 6)),
    ),
    (Fault.SLICE_OMITTED_AXES, on_rows("10.3", "y = Slice(x, i, j)", i=[1], j=[3])),
    (Fault.SLICE_OMITTED_AXES, on_rows("10.3", 'y = Slice(x, i, j, "", j)', i=[0, 1], j=[3, 4])),
    (Fault.PAD_AXES, on_rows("8.6", 'y = Pad(x, p, "", a)', opset=18, p=[1, 2], a=[-1])),
    (Fault.PAD_AXES, on_rows("10.3", 'q = Abs(p) y = Pad(x, q, "", a)', opset=18, p=[1, 2], a=[0])),
    (Fault.PAD_NEGATIVE, on_rows("10.3", "y = Pad(x, p)", p=[-1, 2, 0, -2])),
    (Fault.POW_INTEGER, on_rows("10.3", "y = Pow(x, n)", n=2)),
    (Fault.POW_TYPES, in_fp16("y = Pow(x, n)", n=np.float32(2))),
    (Fault.EINSUM_CAPITALS, on_rows("10.3", 'y = Einsum<equation="aA,AB->Ba">(x, w)', w=(6, 3))),
    (Fault.RECURRENT_LAYOUT, recurrent("GRU", 3, "float", STATE, ", layout=1", h=(3, 1, 4))),
    (Fault.POOL_INDICES, example("rtx", IMAGE, ANY_4D, "y, i = MaxPool<kernel_shape=[2,2]>(x)")),
    (
        Fault.EXTRA_OUTPUTS,
        on_rows("10.3", "n, m, d = LayerNormalization(x, g) s = Add(n, m) y = Mul(s, d)", g=(6,)),
    ),
    (Fault.COMPUTED_REDUCE_AXES, computed("10.3", "y = ReduceSum(x, a)")),
    (Fault.COMPUTED_SQUEEZE_AXES, computed("10.3", "y = Unsqueeze(x, a)", "float[?,?,?]")),
    (Fault.COMPUTED_SLICE_AXES, computed("10.1", "y = Slice(x, i, j, a)")),
    (Fault.COMPUTED_CUMSUM_AXIS, computed("10.3", "y = CumSum(x, a)", axis=1)),
    (Fault.COMPUTED_K, computed("8.5", "y, n = TopK(x, a)")),
    (
        Fault.COMPUTED_FROM_INPUTS,
        on_rows("rtx", "s = Shape(x) n = Size(s) a = Range(i, n, i) y = ReduceSum(x, a)", i=1),
    ),
    (
        Fault.COMPUTED_FRAMES,
        example("10.7", "float[1,32,1]", ANY_4D, "s = Abs(n) y = STFT(x, s, w)", n=4, w=(8,)),
    ),
    (Fault.PAD_NEGATIVE, on_rows("10.3", "y = Pad(x, p)", p=[-5, 0, 3, 0])),
    (Fault.POOL_CEIL, example("rtx", "float[1,2,6,5]", ANY_4D, f"y = MaxPool<{CEIL}>(x)", 22)),
    (Fault.POOL_CEIL, example("8.6", "float[1,2,6,5]", ANY_4D, f"y = AveragePool<{CEIL}>(x)")),
    (
        Fault.VECTOR_PRODUCT,
        example("rtx", "float[6]", "float[2,3]", "y = MatMul(x, w)", w=(2, 6, 3)),
    ),
    (
        Fault.SCAN_STATE,
        on_rows(
            "rtx",
            "y = Scan<num_scan_inputs=1, body = b (float[6] r) => (float[6] o) { o = Abs(r) }>(x)",
        ),
    ),
    (Fault.VECTOR_RANKING, example("rtx", "float[6]", "int64[1]", "y = ArgMax(x)")),
    (Fault.FLOAT_REMAINDER, on_rows("rtx", "y = Mod(x, m)", opset=28, m=(4, 6))),
    (
        Fault.GEMM_RANK,
        example(
            "rtx",
            "float[2,6,4]",
            "float[2,4,3]",
            "y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, b)",
            29,
            w=(3, 6),
            b=(3,),
        ),
    ),
    (
        Fault.RANDOM_TYPE,
        on_rows("rtx", "y = RandomUniformLike<dtype=11, low=2.0, high=2.0>(x)", "double[4,6]"),
    ),
    (Fault.BYTE_TYPES, on_bytes("t = Transpose(x) y = Cast<to=1>(t)")),
    (Fault.BYTE_TYPES, on_bytes("y = Mul(x, x)", "uint8[4,6]")),
    (Fault.BYTE_TYPES, on_bytes("y = Sub(n, x)", "uint8[4,6]", n=np.uint8(7))),
    (Fault.BYTE_TYPES, on_bytes("y = Div(x, n)", "uint8[4,6]", n=np.uint8(7))),
    (
        Fault.BYTE_TYPES,
        on_rows("rtx", "g = Less(x, z) b = Cast<to=2>(g) y = Cast<to=1>(b)", z=np.float32(0)),
    ),
    (
        Fault.BYTE_TYPES,
        on_rows("rtx", "g = Less(x, z) y = ReduceMax(g)", "bool[1,1]", 20, z=np.float32(0)),
    ),
    (Fault.SIZE_OPERATOR, tiled(HOT, one=[1], axis=[-2], two=2, flat=[-1])),
    (Fault.SIZE_OPERATOR, tiled("counts = ScatterND(ones, at, rows)", ones=[1, 1], at=[[-1]])),
    (Fault.IF_SIZES, branches("10.3", IS_WIDE, "p = Transpose(x)", "q = Neg(x)", one=1)),
    (
        Fault.IF_SIZES,
        branches("8.6", IS_WIDE, "p = Neg(x)", "q = Unsqueeze(x, z)", one=1, z=[0]),
    ),
]

INTEGERS = "n = Cast<to=6>(x)"
LOOP = """v, y = Loop("", c, x) <body = b (int64 i, bool go, float[4,6] s) =>
    (bool more, float[4,6] t, float[4,6] out) { more = Less(i, two) t = Neg(s) out = Abs(s) }>"""
REFUSED = {
    Fault.LARGE_K: example("10.3", "float[1,4000]", "float[1,?]", "y, i = TopK(x, k)", k=[3900]),
    Fault.INTEGER_RANKING: on_rows("8.5", f"{INTEGERS} y = ArgMax(n)", "int64[1,6]"),
    Fault.INTEGER_PRODUCT: on_rows(
        "10.3", f"{INTEGERS} y = MatMul(n, w)", "int32[4,1]", w=np.ones((6, 1), np.int32)
    ),
    Fault.SCATTER_ELEMENTS_REDUCTION: on_rows(
        "rtx", 'y = ScatterElements<reduction="add">(x, i, u)', i=[[1]], u=(1, 1)
    ),
    Fault.SCATTER_ND_REDUCTION: on_rows(
        "8.6", 'y = ScatterND<reduction="add">(x, i, u)', i=[[1]], u=(1, 6)
    ),
    Fault.RESIZE_COORDINATES: on_rows(
        "10.3",
        'y = Resize<coordinate_transformation_mode="half_pixel_symmetric">(x, "", "", n)',
        opset=19,
        n=[8, 9],
    ),
    Fault.RESIZE_ANTIALIAS: on_rows(
        "rtx", 'y = Resize<mode="linear", antialias=1>(x, "", "", n)', opset=19, n=[2, 3]
    ),
    Fault.PAD_WRAP: on_rows("8.6", 'y = Pad<mode="wrap">(x, p)', opset=19, p=[1, 1, 1, 1]),
    Fault.POOL_DILATIONS: example(
        "rtx", IMAGE, ANY_4D, "y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)"
    ),
    Fault.NORM_ORDER: example("rtx", IMAGE, ANY_4D, "y = LpPool<kernel_shape=[2,2], p=3>(x)"),
    Fault.TRAINING_MODE: on_rows("rtx", "y = Dropout(x, r, on)", r=np.float32(0.5), on=True),
    Fault.CACHE_LAYOUT: example(
        "rtx", "float[1,4,6]", "float[1,4,6]", "y = TensorScatter(x, u)", 24, u=(1, 2, 6)
    ),
    Fault.FLOAT_SIZE_INPUT: example(
        "rtx", "float[2]", "float[?,?]", 's = Abs(x) y = Resize(w, "", s)', w=(4, 6)
    ),
    Fault.IF_SIZES: branches(
        "8.6", IS_BRIGHT, "p = Transpose(x)", "q = Neg(x)", half=np.float32(0.5)
    ),
    Fault.IF_RANKS: branches(
        "10.3", IS_BRIGHT, "p = Neg(x)", "q = Unsqueeze(x, z)", half=np.float32(0.5), z=[0]
    ),
    Fault.INPUT_FORGET: recurrent("LSTM", 4, "float", attrs=", input_forget=1"),
    Fault.LOOP_LENGTH: on_rows("10.3", LOOP, "float[?,4,6]", c=True, two=2),
}

HEADS = "float[1,2,5,8]"
NEWER_OPERATORS = {
    "LayerNormalization": on_rows("8.5", "y = LayerNormalization<axis=0>(x, g, g)", g=(4, 6)),
    "GroupNormalization": example(
        "8.5", IMAGE, ANY_4D, "y = GroupNormalization<num_groups=2>(x, g, g)", 21, g=(2,)
    ),
    "Gelu": on_rows("8.6", 'y = Gelu<approximate="tanh">(x)', opset=20),
    "Mish": on_rows("8.6", "y = Mish(x)", opset=18),
    "CastLike": on_rows("8.6", "c = CastLike(n, x) y = Mul(x, c)", n=3),
    "RMSNormalization": on_rows("10.3", "y = RMSNormalization(x, g)", opset=23, g=(6,)),
    "Swish": on_rows("10.16", "y = Swish<alpha=1.5>(x)", opset=24),
    "Attention": example("10.3", HEADS, HEADS, "y = Attention<is_causal=1>(x, x, x)", 23),
    "RotaryEmbedding": example(
        "10.3", HEADS, HEADS, "y = RotaryEmbedding(x, c, s)", 23, c=(1, 5, 4), s=(1, 5, 4)
    ),
}
