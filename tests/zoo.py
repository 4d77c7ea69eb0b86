"""Kinds of ordinary graph that crash quantizers. Each returns its outputs and perhaps an opset."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.nets import IMAGE, TOKENS, Net, info

CASES = {}


def case(least, axis=1, edit=None):
    """`least` layers must be INT8, and no channel along `axis` may be ruined."""

    def register(make):
        CASES[make.__name__] = make, least, axis, edit
        return make

    return register


def write(name):
    make, _, _, edit = CASES[name]
    net = Net(sum(name.encode()))
    *outputs, opset = (*made, 17) if not isinstance((made := make(net))[-1], int) else made
    path = net.save(*outputs, opset=opset)
    if edit:
        model = onnx.load(path)
        edit(model)
        onnx.save(model, path)
    return path


@case(5)
def unet(n):
    x = n.input("image", (2, 3, "height", "width"), n.normal(16, 3, 16, 16))
    skip = n.block(x, 3)
    deep = n.block(n.op("MaxPool", skip, kernel_shape=[2, 2], strides=[2, 2]), 16, 32)
    up = n.op("LeakyRelu", n.up(deep, 32, 32), alpha=0.5)
    return n.conv(n.block(n.op("Concat", skip, up, axis=1), 48), 16, 1, 1), up


@case(2)
def conv1d(n):
    return (n.up(n.block(n.input("x", (1, 16, 32)), rank=1), rank=1),)


@case(2)
def conv3d(n):
    return (n.up(n.block(n.input("x", (1, 16, 4, 4, 4)), rank=3), rank=3),)


@case(3)
def grouped_depthwise_dilated(n):
    x = n.block(n.input(), group=4, dilations=[2, 2], pads=[2] * 4)
    x = n.op("HardSwish", n.batch_norm(n.conv(x, group=16, strides=[2, 2], auto_pad="SAME_UPPER")))
    return (n.up(n.conv(x, size=1), group=2),)


@case(3)
def gemm_variants(n):
    x = n.input("x", (32, 32))
    first = n.op("Gemm", x, n.weight(32, 32, axis=1), n.normal(1, 32) / 99, alpha=0.5, beta=0.25)
    second = n.op("Gemm", x, n.weight(32, 32), transB=1)
    return first, second, n.op("Gemm", x, n.weight(32, 32, axis=1), transA=1)


@case(2, axis=-2)
def weight_on_the_left(n):
    x = n.op("Transpose", n.linear(n.input("x", TOKENS)), perm=[0, 2, 1])
    return (n.op("MatMul", n.weight(32, 32), x),)


@case(2, axis=None)
def weights_of_rank_1_and_3(n):
    x = n.op("Relu", n.linear(n.input("x", (1, 4, 12, 32))))
    return n.op("MatMul", x, n.weight(4, 32, 32, axis=2)), n.op("MatMul", x, n.normal(32))


@case(2, axis=-1)
def tied_embedding(n):
    table = n.const(n.weight(64, 32))
    ids = n.input("ids", (1, "tokens"), n.rng.integers(0, 64, (8, 12)))
    hidden = n.op("Tanh", n.linear(n.op("Gather", table, ids)))
    return (n.op("MatMul", hidden, n.op("Transpose", table)),)


@case(3)
def one_weight_on_two_axes(n):
    x, weight = n.input(), n.const(n.weight(16, 16, 3, 3) * np.abs(n.weight(1, 16, 1, 1, axis=1)))
    twice = n.conv(n.op("Relu", n.conv(x, weight=weight)), weight=weight)
    return n.op("Sum", twice, x), n.op("ConvTranspose", x, weight, kernel_shape=[3, 3])


@case(3)
def weights_behind_nodes(n):
    half = n.op("Cast", n.literal(n.weight(16, 16, 3, 3), np.float16), to=TensorProto.FLOAT)
    flat = n.op("Reshape", n.weight(16, 144), n.ints(16, 16, 3, 3))
    normed = n.op("Mul", n.op("Identity", n.weight(16, 16, 3, 3)), n.literal(2.0))
    x = n.input()
    for weight in half, flat, normed:
        x = n.op("Tanh", n.conv(x, weight=weight))
    return (x,)


def list_constants_as_inputs(model):
    model.graph.input.extend(info(t.name, t.dims) for t in model.graph.initializer)


def clear_names(model):
    for node in model.graph.node:
        node.ClearField("name")


def repeat_names(model):
    for node in model.graph.node:
        node.name = "x"


def annotate_wrongly(model):
    model.graph.value_info.extend(
        info(n.output[0], (7, 7), np.int64) for n in model.graph.node[:-1]
    )
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 5


def reverse_nodes(model):
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes[::-1])


def size_as_minus_one(model):
    for value in model.graph.input[0], model.graph.output[0]:
        value.type.tensor_type.shape.dim[0].dim_value = -1


for edit in (list_constants_as_inputs, clear_names, repeat_names, reverse_nodes, size_as_minus_one):
    CASES[edit.__name__] = lambda n: (n.conv(n.block(n.input())),), 2, 1, edit


@case(2)
def names_that_collide(n):
    x = n.input("in:0 é", (1, 16, "h", "w"), n.normal(8, 16, 8, 8))
    y = n.op("Relu", n.conv(x, out=f"{x}/fp16", name="a[0]"), out=f"{x}/fp16/q")
    return (n.conv(y, out=f"{y}/dq", name=f"{y}/dq/DequantizeLinear"),)


@case(2)
def dead_channels(n):
    weight = n.weight(16, 16, 3, 3)
    for start, factor in enumerate([0, 1e-7, 1e-40]):
        weight[start::8] *= factor
    return (n.conv(n.block(n.input(), weight=weight)),)


@case(3, axis=None)
def all_zero_and_empty(n):
    x = n.block(n.input())
    dead = n.op("Relu", n.op("Sub", n.op("Neg", x), 1.0))
    empty = n.op("Mul", n.op("Slice", x, n.ints(0), n.ints(0), n.ints(2)), 0.5)
    return (n.op("Add", n.conv(n.op("Concat", x, empty, axis=2)), n.conv(dead)),)


@case(2)
def tiny_values(n):
    x = n.input("x", IMAGE, n.normal(8, 16, 8, 8) * np.float32(1e-6))
    return (
        n.conv(
            n.op("Relu", n.conv(x, weight=n.const(n.weight(16, 16, 3, 3) * 1e-4))),
            weight=n.const(n.weight(16, 16, 3, 3)),
        ),
    )


@case(2)
def huge_values(n):
    return (n.conv(n.block(n.input("x", IMAGE, n.normal(8, 16, 8, 8) * np.float32(1e7)))),)


@case(2)
def fp16_model(n):
    n.dtype = np.float16
    x = n.input("x", IMAGE, n.rng.uniform(-5e4, 5e4, (8, 16, 8, 8)).astype(np.float16))
    return (n.up(n.block(x, weight=n.normal(16, 16, 3, 3) / 128)),)


def attention(n, x, mask):
    query, key, value = (n.linear(x) for _ in range(3))
    scores = n.op("MatMul", query, n.op("Transpose", key, perm=[0, 2, 1]))
    weights = n.op("Softmax", mask(n.op("Div", scores, 32**0.5)), axis=2)
    return n.linear(n.op("MatMul", weights, value))


@case(4, axis=-1)
def infinite_mask(n):
    future = n.const(np.triu(np.ones((12, 12)), 1), np.bool_)
    return (attention(n, n.input("x", TOKENS), lambda s: n.op("Where", future, -np.inf, s)),)


@case(4, axis=-1)
def bert_like(n):
    keep = n.input("mask", (1, 12), (n.rng.random((8, 12)) > 0.2).astype(np.int64))
    mask = n.op("Mul", n.op("Sub", 1.0, n.op("Cast", keep, to=1)), np.finfo(np.float32).min)
    x = n.input("x", TOKENS, 400 * n.normal(8, 12, 32))
    centred = n.op("Sub", x, n.op("ReduceMean", x, axes=[-1]))
    variance = n.op("ReduceMean", n.op("Pow", centred, 2.0), axes=[-1])
    normed = n.op("Div", centred, n.op("Sqrt", n.op("Add", variance, 1e-12)))
    return attention(n, normed, lambda scores: n.op("Add", scores, mask)), 11


@case(3)
def timestep(n):
    step = n.input("timestep", (), np.linspace(999, 1, 8, dtype=np.float32))
    angles = n.op("Mul", step, [np.geomspace(1, 1e-4, 16)])
    time = n.linear(n.op("Concat", n.op("Sin", angles), n.op("Cos", angles), axis=-1), 32, 16)
    x = n.op("Add", n.conv(n.input("x", (2, 16, 8, 8))), n.op("Reshape", time, n.ints(1, 16, 1, 1)))
    return (n.conv(n.op("Mul", x, n.op("Sigmoid", x))),)


@case(2)
def if_branches(n):
    x, weight = n.op("Identity", n.block(n.input())), n.const(n.weight(16, 16, 3, 3))
    branches = {}
    for name, activation in ("then_branch", "Relu"), ("else_branch", "Tanh"):
        body = n.child()
        branches[name] = body.graph([info(body.op(activation, body.conv(x, weight=weight)), IMAGE)])
    return (n.conv(n.op("If", n.input("flag", (1,), np.arange(8) % 2 == 0), **branches)),)


@case(2, axis=-1)
def loop(n):
    x, weight, body = n.linear(n.input("x", TOKENS)), n.const(n.weight(32, 32) / 2), n.child()
    body.inputs = [info("i", (), np.int64), info("go", (), np.bool_), info("state", TOKENS)]
    state = body.op("Tanh", body.op("Add", body.op("MatMul", "state", weight), x))
    graph = body.graph([info(body.op("Identity", "go"), (), np.bool_), info(state, TOKENS)])
    last = n.op("Loop", n.const(3, np.int64), n.const(True, np.bool_), x, body=graph)
    return (n.linear(n.op("Reshape", last, n.ints(*TOKENS))),)


@case(2, axis=-1)
def lstm(n):
    x = n.op("Transpose", n.linear(n.input("x", TOKENS)), perm=[1, 0, 2])
    weights = (n.normal(1, 128, 32) / 8 for _ in range(2))
    y = n.op("LSTM", x, *weights, "", "", np.zeros((1, 1, 32)), hidden_size=32)
    return (n.linear(n.op("Reshape", y, n.ints(*TOKENS))),)


@case(3)
def nested_functions(n):
    inner, outer, opsets = (
        n.child(),
        n.child(),
        [helper.make_opsetid("", 17), helper.make_opsetid("zoo", 1)],
    )
    inner.op("Relu", inner.conv("a", weight="w"), out="b")
    outer.op("Inner", "a", "w", out="b", domain="zoo")
    n.functions = [
        helper.make_function("zoo", name, ["a", "w"], ["b"], net.nodes, opsets)
        for name, net in (("Inner", inner), ("Outer", outer))
    ]
    x = n.input()
    for _ in range(2):
        x = n.op("Outer", x, n.weight(16, 16, 3, 3), domain="zoo")
    return (n.conv(x),)


@case(2)
def outputs_that_are_read_or_repeated(n):
    features = n.block(x := n.input(), out="features")
    y = n.op("Add", n.conv(features), features)
    return features, y, n.op("Identity", y), n.op("Identity", x), n.op("Identity", np.ones((1, 2)))


@case(2)
def opset_9(n):
    x = n.op("Clip", n.batch_norm(n.conv(n.input())), min=0.0, max=6.0)
    x = n.op("Upsample", x, [1, 1, 2, 2], mode="linear")
    x = n.op("Pad", n.op("Slice", x, starts=[1], ends=[15], axes=[2]), pads=[0, 0, 1, 0] * 2)
    left, right = n.op("Split", n.op("Dropout", x), axis=1, outputs=2)
    y = n.conv(n.op("Concat", right, left, axis=1))
    return (
        y,
        n.op("Softmax", y, axis=2),
        n.op("Unsqueeze", n.op("ReduceSum", y, axes=[3]), axes=[3]),
        9,
    )


@case(2)
def opset_10_resize(n):
    return n.conv(n.op("Resize", n.block(n.input()), [1, 1, 1.5, 1.5], mode="nearest")), 10


@case(2)
def opset_23(n):
    x = n.op("Mish", n.op("Gelu", n.conv(n.input())))
    return n.conv(n.op("Add", x, n.op("ReduceMean", x, n.ints(2, 3)))), 23


@case(2)
def uint8_channels_last(n):
    x = n.input("image", (1, 8, 8, 3), n.rng.integers(0, 256, (8, 8, 8, 3), np.uint8))
    x = n.op("Transpose", n.op("Div", n.op("Cast", x, to=1), 255.0), perm=[0, 3, 1, 2])
    return (n.conv(n.block(x, 3)),)


@case(2, axis=-1)
def arithmetic_on_shapes(n):
    x = n.block(n.input("x", ("batch", 16, "h", "w"), n.normal(8, 16, 8, 8)), 16, 32)
    doubled = n.op("Mul", n.op("Cast", n.op("Shape", x), to=1), [1, 1, 2, 2])
    x = n.op("Resize", x, "", "", n.op("Cast", n.op("Floor", doubled), to=TensorProto.INT64))
    return (n.linear(n.op("Transpose", n.op("Reshape", x, n.ints(0, 32, -1)), perm=[0, 2, 1])),)


@case(3)
def fused_by_onnxruntime(n):
    attrs = {"domain": "com.microsoft", "kernel_shape": [1, 1], "activation": "LeakyRelu"}
    x = n.op("FusedConv", n.input(), n.weight(16, 16, 1, 1), activation_params=[0.3], **attrs)
    x = n.op("QuickGelu", n.conv(x), domain="com.microsoft")
    return (info(n.conv(x), IMAGE),)
