"""The models and samples of the checks. Each function writes its model in the current folder."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from trtq.graph.signature import Array

# Wide 3x3 convolutions, so that the time goes to arithmetic and not to launches or memory.
WIDE_CHANNELS, WIDE_DEPTH = 256, 12
ATTENTION_TOKENS = 128
TOKEN_WIDTH = 256
_CODES = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}


def noise(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def images() -> Array:
    return noise(16, 16, 32, 32)


def image_model(batch: int | str = 1) -> Path:
    """A 7x7 stem, a residual block and a ConvTranspose. FP8 has kernels for only the block."""
    return _save(
        "images",
        f"(float[{batch},16,32,32] x) => (float[{batch},16,32,32] y)",
        [
            "[stem] a = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w0, bias)  b = Relu(a)",
            "[first] c = Conv<pads=[1,1,1,1]>(b, w1, bias)  d = Relu(c)",
            "[second] e = Conv<pads=[1,1,1,1]>(d, w2, bias)  f = Add(e, b)  g = Relu(f)",
            "[up] y = ConvTranspose<strides=[2,2]>(g, w3)",
        ],
        {
            "w0": _kernel(64, 16, 7, 7),
            "w1": _kernel(64, 64, 3, 3, seed=1),
            "w2": _kernel(64, 64, 3, 3, seed=2),
            "w3": _kernel(64, 16, 2, 2),
            "bias": noise(64) / 10,
        },
    )


def two_products() -> Path:
    return _save(
        "products",
        "(float[1,8,256] x) => (float[1,8,256] y)",
        ["[first] a = MatMul(x, w0)  b = Relu(a)  [second] y = MatMul(b, w1)"],
        {"w0": _kernel(256, 256, seed=1), "w1": _kernel(256, 256, seed=2)},
    )


def feed_forward() -> Path:
    """A transformer's, with an activation whose outliers lie in no fixed channel."""
    width, hidden = TOKEN_WIDTH, 4 * TOKEN_WIDTH
    return _save(
        "tokens",
        f"(float[1,tokens,{width}] x) => (float[1,tokens,{width}] y)",
        [
            "n = LayerNormalization(x, gain)  [up] a = MatMul(n, w0)  r = Relu(a)  b = Mul(r, a)",
            "[down] c = MatMul(b, w1)  y = LayerNormalization(c, gain)",
        ],
        {
            "gain": np.ones(width, np.float32),
            "w0": _kernel(hidden, width, seed=1).T,
            "w1": _kernel(width, hidden, seed=2).T,
        },
    )


def wide_network() -> Path:
    nodes, weights = ["r0 = Identity(x)"], {}
    for index in range(WIDE_DEPTH + 1):
        inputs = WIDE_CHANNELS if index else 3
        weights[f"w{index}"] = _kernel(WIDE_CHANNELS, inputs, 3, 3, seed=index)
        nodes.append(f"[conv{index}] c{index} = Conv<pads=[1,1,1,1]>(r{index}, w{index})")
        nodes.append(f"r{index + 1} = Relu(c{index})")
    nodes.append(f"y = GlobalAveragePool(r{WIDE_DEPTH + 1})")
    signature = f"(float[batch,3,height,width] x) => (float[batch,{WIDE_CHANNELS},1,1] y)"
    return _save("wide", signature, nodes, weights)


def upscaler() -> Path:
    return _save(
        "upscaler",
        "(float[n,4,h,w] x) => (float[n,1,height,width] y)",
        ["y = DepthToSpace<blocksize=2>(x)"],
    )


def reshaper() -> Path:
    signature = "(float[12] x, int64[2] size) => (float[rows,columns] y)"
    return _save("reshaper", signature, ["y = Reshape(x, size)"])


def finder() -> Path:
    return _save("finder", "(float[2,3] x) => (int64[2,found] y)", ["y = NonZero(x)"])


def clamps(*, in_fp16: bool) -> Path:
    """With a Q at an input, after a Conv and after a Gemm. Every scale is a power of 2, so on whole
    numbers `from_input` is exactly clip(x), `from_conv` clip(2x), and `from_gemm` clip(2v)."""
    real = np.float16 if in_fp16 else np.float32
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(real)))
    image, rows = f"{kind.lower()}[1,32,16,16]", f"{kind.lower()}[256,32]"
    same = np.eye(32, dtype=real)
    weights = {"one": real(1), "step": real(1 / 32), "int8": np.int8(0)}
    matrices = {"same": same, "twice": 2 * same}
    matrices |= {f"{name}_1x1": each[..., None, None] for name, each in matrices.items()}
    return _save(
        "clamps",
        f"({image} x, {rows} v) => ({image} from_input, {image} from_conv, {rows} from_gemm)",
        [
            *(_pair(name, "step", "int8") for name in matrices),
            _pair("x", "one", "int8"),
            "[copy] from_input = Conv(x_dq, same_1x1_dq)",
            "[conv] a = Conv(x_dq, twice_1x1_dq)",
            _pair("a", "one", "int8"),
            "[after_conv] from_conv = Conv(a_dq, same_1x1_dq)",
            _pair("v", "one", "int8"),
            "[gemm] b = Gemm(v_dq, twice_dq)",
            _pair("b", "one", "int8"),
            "[after_gemm] from_gemm = Gemm(b_dq, same_dq)",
        ],
        weights | matrices,
        opset=19 if in_fp16 else 17,
    )


def quantized_convolutions(formats: Sequence[str]) -> Path:
    """One in each of `formats`, in turn, with pairs where trtq puts them."""
    nodes = ["r0 = Cast<to=10>(x)"]
    weights: dict[str, Any] = {"step": np.float16(1 / 16), "fine": np.float16(1 / 128)}
    for index, name in enumerate(formats):
        weights[name] = np.zeros((), _CODES[name])
        weights[f"w{index}"] = _kernel(16, 16, 3, 3, seed=index).astype(np.float16)
        nodes += [_pair(f"r{index}", "step", name), _pair(f"w{index}", "fine", name)]
        nodes.append(f"[conv{index}] c{index} = Conv<pads=[1,1,1,1]>(r{index}_dq, w{index}_dq)")
        nodes.append(f"r{index + 1} = Relu(c{index})")
    nodes.append(f"y = Cast<to=1>(r{len(formats)})")
    signature = "(float[1,16,32,32] x) => (float[1,16,32,32] y)"
    return _save("quantized", signature, nodes, weights, opset=19)


def fp8_attention(head_sizes: Sequence[int]) -> Path:
    """A block for each head size H, whose two products are named scoresH and mixH."""
    inputs, outputs, nodes = [], [], []
    for size in head_sizes:
        kind = f"float16[1,8,{ATTENTION_TOKENS},{size}]"
        inputs += [f"{kind} {name}{size}" for name in "qkv"]
        outputs.append(f"{kind} y{size}")
        nodes += [
            f"t{size} = Transpose<perm=[0,1,3,2]>(k{size})",
            *(_pair(f"{name}{size}", "step", "fp8") for name in "qtv"),
            f"[scores{size}] s{size} = MatMul(q{size}_dq, t{size}_dq)",
            f"m{size} = Mul(s{size}, gain)  p{size} = Softmax(m{size})",
            _pair(f"p{size}", "fine", "fp8"),
            f"[mix{size}] y{size} = MatMul(p{size}_dq, v{size}_dq)",
        ]
    weights = {"step": np.float16(1 / 64), "fine": np.float16(1 / 448), "gain": np.float16(1 / 8)}
    signature = f"({', '.join(inputs)}) => ({', '.join(outputs)})"
    return _save("attention", signature, nodes, weights | {"fp8": np.zeros((), _CODES["fp8"])}, 19)


def _pair(tensor: str, scale: str, zero: str) -> str:
    return (
        f"{tensor}_q = QuantizeLinear({tensor}, {scale}, {zero})  "
        f"{tensor}_dq = DequantizeLinear({tensor}_q, {scale}, {zero})"
    )


def _kernel(*shape: int, seed: int = 0) -> Array:
    """He's initialization, which keeps the size of the activations."""
    return noise(*shape, seed=seed) * math.sqrt(2 / math.prod(shape[1:]))


def _save(
    name: str,
    signature: str,
    nodes: Sequence[str],
    weights: Mapping[str, Any] | None = None,
    opset: int = 17,
) -> Path:
    """`signature` and `nodes` are in ONNX's text syntax."""
    header = f'<ir_version: {8 if opset < 19 else 9}, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} {name} {signature} {{ {'  '.join(nodes)} }}")
    for key, values in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), key))
    path = Path(f"{name}.onnx")
    onnx.save(model, path)
    return path
