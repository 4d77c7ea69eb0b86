"""Small FP8 and 4-bit models: each is right, but for the parts that a caller gives."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from tests.nets import Net, info

FP8, INT4, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.float4_e2m1fn
DQ = "DequantizeLinear"


def new_net(dtype=np.float16):
    net = Net(spread=3)
    net.dtype = dtype
    return net


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def pair(net, x, dtype=FP8, scale=0.04, zero=0, **q_attrs):
    """None for `dtype` leaves `x` float."""
    if dtype is None:
        return x
    parameters = net.const(scale), net.const(np.full(np.shape(scale), zero), dtype)
    return net.op(DQ, net.op("QuantizeLinear", x, *parameters, **q_attrs), *parameters)


def by_channel(net, values, axis, dtype=FP8, stored=True):
    if dtype is None:
        return net.const(values)
    others = tuple(i for i in range(values.ndim) if i != axis)
    largest = 7 if dtype == INT4 else 127
    scale = np.abs(values).max(others, keepdims=True) / largest
    if not stored:
        return net.pair(net.const(values), scale.ravel(), dtype=dtype, axis=axis)
    zero = net.const(np.zeros(scale.size), dtype)
    return net.op(DQ, net.const(np.rint(values / scale), dtype), scale.ravel(), zero, axis=axis)


def finish(net, y, rank, opset):
    model = net.model(info(y, [None] * rank, net.dtype), opset=opset)
    onnx.save(model, "model.onnx")
    np.savez("calib.npz", **net.data)


def conv(kernel=(3, 3), op="Conv", group=1, axis=None, types=(FP8, FP8), stored=True, **pairing):
    net = new_net()
    x = pair(net, net.input("x", (1, 32, *[40 // len(kernel)] * len(kernel))), types[0], **pairing)
    axis = int(op == "ConvTranspose") if axis is None else axis
    weight = by_channel(net, net.weight(32, 32 // group, *kernel), axis, types[1], stored)
    y = net.op(op, x, weight, kernel_shape=kernel, group=group, name="layer")
    finish(net, y, 2 + len(kernel), 21 if INT4 in types else 19)


def linear(types=(FP8, FP8), axis=1, opset=19, dtype=np.float16, stored=True, **pairing):
    net = new_net(dtype)
    x = pair(net, net.input("x", (1, 32, 128)), types[0], **pairing)
    weight = by_channel(net, net.weight(128, 128, axis=1), axis, types[1], stored)
    finish(net, net.op("MatMul", x, weight, name="layer"), 3, opset)


def in_blocks(net, shape, block=64, axis=0, dtype=INT4, zero=None, stored=True, **changes):
    """`changes`: `rows` of scales, the `first_scale`, or the `scale_type`."""
    layout = list(shape)
    layout[axis] = changes.get("rows") or -(-shape[axis] // block)
    scale = net.rng.uniform(0.01, 0.02, layout)
    scale.flat[0] = changes.get("first_scale", 0.01)
    parameters = [net.const(scale, changes.get("scale_type"))]
    parameters += [] if zero is None else [net.const(np.full(layout, zero), dtype)]
    attrs = {"axis": axis, "block_size": block}
    if stored:
        codes = net.const(net.rng.integers(0, 7, shape).astype(np.float32), dtype)
    else:
        values = net.normal(*shape) / 30
        codes = net.op("QuantizeLinear", values, *parameters, output_dtype=code_of(dtype), **attrs)
    return net.op(DQ, codes, *parameters, **attrs)


def blocked(depth=256, width=128, activation=None, way="MatMul", opset=21, half=True, **blocks):
    net = new_net(np.float16 if half else np.float32)
    x = pair(net, net.input("x", (32, depth)), activation)
    if way in ("Gemm", "Transpose"):
        weight = in_blocks(net, (width, depth), axis=1, **blocks)
    else:
        blocks |= {"scale_type": np.float32} if way == "Cast" else {}
        weight = in_blocks(net, (depth, width), **blocks)
    if way == "Transpose":
        weight = net.op("Transpose", weight, perm=[1, 0])
    if way == "Cast":
        weight = net.op("Cast", weight, to=code_of(net.dtype))
    op, attrs = ("Gemm", {"transB": 1}) if way == "Gemm" else ("MatMul", {})
    finish(net, net.op(op, x, weight, name="layer", **attrs), 2, opset)


def blocked_conv(reshaped):
    net = new_net()
    if reshaped:
        weight = net.op("Reshape", in_blocks(net, (32, 128), axis=1), net.ints(32, 128, 1, 1))
    else:
        weight = in_blocks(net, (32, 128, 1, 1), axis=1)
    x = net.input("x", (1, 128, 8, 8))
    finish(net, net.op("Conv", x, weight, kernel_shape=[1, 1], name="layer"), 4, 21)


def table():
    net = new_net()
    ids = net.input("ids", (1, 12), net.rng.integers(0, 99, (8, 12)))
    finish(net, net.op("Gather", in_blocks(net, (99, 128), axis=1), ids), 3, 21)


def nvfp4(block=16, activations=True):
    net = new_net(np.float32)
    x, blocks = net.input("x", (32, 128)), {"axis": -1, "block_size": block}
    if activations:
        attrs = {"scale_type": code_of(FP8), "domain": "trt", "outputs": 2, **blocks}
        codes, scales = net.op("TRT_FP4DynamicQuantize", x, 0.002, **attrs)
        x = net.op(DQ, codes, net.op(DQ, scales, 0.002), **blocks)
    scales = net.op(DQ, net.const(np.ones((64, 128 // block)), FP8), 0.01)
    weight = net.op(DQ, net.const(net.normal(64, 128), FP4), scales, **blocks)
    finish(net, net.op("MatMul", x, net.op("Transpose", weight, perm=[1, 0]), name="layer"), 2, 23)


def mxfp8():
    net = new_net()
    attrs = {"axis": -1, "block_size": 32, "domain": "trt"}
    x = net.input("x", (32, 128))
    quantized = net.op("TRT_MXFP8DynamicQuantize", x, output_dtype=17, outputs=2, **attrs)
    x = net.op("TRT_MXFP8DequantizeLinear", *quantized, output_dtype=10, **attrs)
    stored = net.const(net.normal(64, 128), FP8), net.const(np.full((64, 4), 127), np.uint8)
    weight = net.op("TRT_MXFP8DequantizeLinear", *stored, output_dtype=10, **attrs)
    finish(net, net.op("MatMul", x, net.op("Transpose", weight, perm=[1, 0]), name="layer"), 2, 21)


def attention(
    paired="qkvpr",
    dtype=FP8,
    head=32,
    tokens=64,
    heads=2,
    one_node=False,
    early=False,
    guarded=False,
):
    """`paired`: which of Q, K, V, the probabilities and the result have a pair. `early` puts the
    first three before the heads are split."""
    net, width = new_net(), heads * head

    def maybe(letter, x):
        return pair(net, x, dtype if letter in paired else None)

    def split(letter, perm):
        x = net.input(letter, (1, tokens, width))
        x = maybe(letter, x) if early else x
        x = net.op("Reshape", x, net.ints(1, tokens, heads, head))
        x = net.op("Transpose", x, perm=perm)
        return x if early else maybe(letter, x)

    order = [0, 2, 1, 3]
    query, value = split("q", order), split("v", order)
    if one_node:
        y = net.op("Attention", query, split("k", order), value, name="scores")
    else:
        scores = net.op("MatMul", query, split("k", [0, 2, 3, 1]), name="scores")
        weights = net.op("Softmax", net.op("Mul", scores, head**-0.5), axis=-1)
        if guarded:
            weights = net.op("Where", net.op("IsNaN", weights), net.const(0), weights)
        y = net.op("MatMul", maybe("p", weights), value, name="mix")
    y = net.op("Reshape", net.op("Transpose", y, perm=order), net.ints(1, tokens, width))
    weight = by_channel(net, net.weight(width, width), 1, dtype if "r" in paired else None)
    finish(net, net.op("MatMul", maybe("r", y), weight, name="out"), 3, 23 if one_node else 19)


def side_by_side():
    """One tensor has an FP8 and an INT8 pair, and a residual Add reads the first."""
    net = new_net()
    x = net.input("x", (1, 32, 8, 8))
    results = []
    for dtype in FP8, np.int8:
        results.append(pair(net, x, dtype))
        weight = by_channel(net, net.weight(32, 32, 1, 1), 0, dtype)
        results.append(net.op("Conv", results[-1], weight, kernel_shape=[1, 1]))
    finish(net, net.op("Add", net.op("Add", *results[:2]), results[3]), 4, 19)


def without_zero_points():
    net = new_net()

    def typed_pair(x):
        scale = net.const(0.04)
        return net.op(DQ, net.op("QuantizeLinear", x, scale, output_dtype=code_of(FP8)), scale)

    operands = map(typed_pair, (net.input("x", (32, 64)), net.const(net.normal(64, 64))))
    finish(net, net.op("MatMul", *operands, name="layer"), 2, 21)


def modelopt_conv(size):
    """In the FP8 operators that are TensorRT's own."""
    net = new_net(np.float32)

    def own_pair(x, scale):
        codes = net.op("TRT_FP8QuantizeLinear", x, scale, domain="trt")
        return net.op("TRT_FP8DequantizeLinear", codes, scale, domain="trt")

    x = own_pair(net.input("x", (1, 32, 8, 8)), 0.04)
    weight = own_pair(net.const(net.weight(32, 32, size, size)), np.full(32, 0.01))
    finish(net, net.op("Conv", x, weight, kernel_shape=[size] * 2, name="layer"), 4, 17)


def in_a_loop(**blocks):
    net = new_net()
    x, body = net.input("x", (32, 128)), net.child()
    state = info("state", (32, 128), net.dtype)
    body.inputs += [info("step", (), np.int64), info("go", (), bool), state]
    y = body.op("MatMul", "state", in_blocks(body, (128, 128), **blocks), name="layer")
    outputs = [info(body.op("Identity", "go"), (), bool), info(y, (32, 128), net.dtype)]
    finish(net, net.op("Loop", net.const(2, np.int64), "", x, body=body.graph(outputs)), 2, 21)


def two_products(kind):
    """A Softmax between two FP8 products: `scaled` after Q's pair, `mixed` with INT8, or with
    `weights` and so no attention at all."""
    net = new_net()
    second = np.int8 if kind == "mixed" else FP8
    query = pair(net, net.input("q", (1, 2, 64, 32)))
    if kind == "weights":
        key, value = by_channel(net, net.weight(32, 8), 1), by_channel(net, net.weight(8, 32), 1)
    else:
        key = pair(net, net.input("k", (1, 2, 32, 64)))
        value = pair(net, net.input("v", (1, 2, 64, 32)), second)
    query = net.op("Mul", query, 0.2) if kind == "scaled" else query
    weights = net.op("Softmax", net.op("MatMul", query, key, name="scores"), axis=-1)
    finish(net, net.op("MatMul", pair(net, weights, second), value), 4, 19)
