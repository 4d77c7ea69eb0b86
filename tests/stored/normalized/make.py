"""Add the examples that are missing: a model, and a release's entry and plan for it.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/stored/normalized/make.py NAME...

What exists is never made again. `released.json` has the layers that the release quantized, and the
SQNR of the model that it wrote.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import trtq

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))  # an old checkout has a `tests` package of its own

from nets import Net, Result, info, worst_sqnr  # noqa: E402

MICROSOFT = {"domain": "com.microsoft"}
WIDTH = 8
TOKENS, HEADS, IMAGE = (1, 6, WIDTH), (1, 2, 6, WIDTH), (1, WIDTH, 4, 4)
UNEVEN = np.geomspace(0.05, 2, WIDTH)  # channels that are worth smoothing


def dense(net, x, cin=WIDTH, cout=WIDTH):
    return net.linear(x, cin, cout)


def conv(net, x):
    return net.conv(x, WIDTH, WIDTH, 1)


def tokens(net):
    return dense(net, net.input("x", TOKENS))


def through_large_values(net, x):
    """The identity, unless it runs in FP16."""
    return net.op("Div", net.op("Mul", x, 1e6), 1e6)


def attention_by_head(net):
    """Grouped queries, a past and a mask beyond FP16, and then a causal one with a softcap."""
    x, shared = net.input("x", HEADS), net.input("shared", (1, 1, 6, WIDTH))
    past = [net.input(name, (1, 1, 3, WIDTH)) for name in ("keys", "values")]
    mask = np.where(np.tri(6, 9, 3), 0, -1e9)
    y, keys, _ = net.op("Attention", x, shared, shared, mask, *past, outputs=3)
    y = net.op("Attention", dense(net, y), x, y, is_causal=1, softcap=2.0)
    return net.model(dense(net, y), dense(net, keys), opset=23)


def attention_by_token(net):
    x, mask = tokens(net), net.const(np.tri(6, 9, 3), bool)
    past = [net.input(name, (1, 2, 3, WIDTH // 2)) for name in ("keys", "values")]
    heads = {"q_num_heads": 2, "kv_num_heads": 2}
    y, _, values, scores = net.op("Attention", x, x, x, mask, *past, outputs=4, **heads)
    outputs = dense(net, y), dense(net, values, WIDTH // 2), dense(net, scores, 9)
    return net.model(*outputs, opset=23)


def optimized_transformer(net):
    weight, bias = net.normal(WIDTH, 3 * WIDTH) / 4, net.normal(3 * WIDTH) / 4
    x = net.op("Attention", net.input("x", TOKENS), weight, bias, num_heads=2, **MICROSOFT)
    x = net.op("Mul", net.op("Add", x, "x"), 300.0)  # its square overflows FP16
    x = net.op("SimplifiedLayerNormalization", x, np.ones(WIDTH), axis=-1)
    x = net.op("FusedMatMul", x, net.normal(WIDTH, WIDTH), alpha=0.5, transB=1, **MICROSOFT)
    x = dense(net, net.op("BiasGelu", x, net.normal(WIDTH), **MICROSOFT))
    return net.model(info(x, TOKENS))


def sequences(net):
    """A tensor that was read under two names, and a Concat of tensors of different sizes."""
    small = tokens(net)
    items = net.op("SequenceConstruct", small, net.op("Mul", "x", 8.0))
    first = net.op("SequenceAt", items, net.const(0, np.int64))
    outputs = [dense(net, small), dense(net, first)]
    outputs.append(dense(net, net.op("ConcatFromSequence", items, axis=1)))
    parts = net.op("SplitToSequence", net.op("Mul", "x", UNEVEN), net.const(3, np.int64), axis=1)
    return net.model(*outputs, dense(net, net.op("SequenceAt", parts, net.const(1, np.int64))))


def branches(net):
    x, with_layer, without = tokens(net), net.child(), net.child()
    bodies = {
        side: body.graph([info(through_large_values(body, y), TOKENS)], side)
        for side, body, y in (
            ("then_branch", with_layer, dense(with_layer, x)),
            ("else_branch", without, x),
        )
    }
    is_positive = net.op("Greater", net.op("ReduceSum", "x", keepdims=0), 0.0)
    return net.model(dense(net, net.op("If", is_positive, **bodies)))


def einsum(net):
    x = net.op("Einsum", tokens(net), net.normal(WIDTH, 2, 4), equation="abc,cde->abde")
    x = net.op("Mul", net.op("Reshape", x, net.ints(*TOKENS)), UNEVEN)
    return net.model(dense(net, x))


def doubles(net):
    x = net.op("Cast", tokens(net), to=TensorProto.DOUBLE)
    net.dtype = np.float64
    x = through_large_values(net, dense(net, x))
    net.dtype = np.float32
    return net.model(dense(net, net.op("Cast", x, to=TensorProto.FLOAT)))


def nameless_halves(net):
    """With a local function, and a weight behind a Transpose."""
    net.dtype = np.float16
    steps = [helper.make_node("MatMul", ["a", "w"], ["p"]), helper.make_node("Relu", ["p"], ["b"])]
    opsets = [helper.make_opsetid("", 17)]
    net.functions.append(helper.make_function("local", "Dense", ["a", "w"], ["b"], steps, opsets))
    weight = net.op("Transpose", net.normal(WIDTH, WIDTH))
    x = net.op("Dense", net.op("Identity", net.input("x", TOKENS)), weight, domain="local")
    model = net.model(dense(net, x))
    for node in model.graph.node:
        node.ClearField("name")
    return model


def folded_convolutions(net):
    x = net.op("Pad", net.input("x", IMAGE), net.ints(0, 0, 1, 1, 0, 0, 1, 1))
    x = net.op("Relu", net.batch_norm(conv(net, x), WIDTH))
    return net.model(conv(net, net.op("Softmax", x, axis=3)), opset=11)


def four_bits(net):
    """A float model to release 0.1.0, and a partly quantized one since."""
    codes = net.const(net.rng.integers(0, 256, (WIDTH, 2, 8)), np.uint8)
    sizes = {"K": 32, "N": WIDTH, "bits": 4, "block_size": 16}
    x = dense(net, net.input("x", TOKENS), cout=32)
    x = net.op("MatMulNBits", x, codes, np.full(2 * WIDTH, 0.05), **sizes, **MICROSOFT)
    x = net.op("SimplifiedLayerNormalization", net.op("Mul", x, 300.0), np.ones(WIDTH), axis=-1)
    return net.model(info(dense(net, x), TOKENS))


def legacy(net):
    x = net.op("Affine", conv(net, net.input("x", IMAGE)), alpha=-2.0, beta=0.5)
    return net.model(info(conv(net, x), IMAGE), opset=7)


def half_clip(net):
    net.dtype = np.float16
    x = net.op("Clip", conv(net, net.input("x", IMAGE)), min=0.0, max=6.0)
    return net.model(conv(net, x), opset=9)


def resize(net):
    mode = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    x = net.op("Resize", conv(net, net.input("x", IMAGE)), [], [1, 1, 2, 2], **mode)
    return net.model(conv(net, x), opset=11)


def last_state(net):
    x = net.op("Transpose", tokens(net), perm=[1, 0, 2])
    net.op("GRU", x, *(net.normal(1, 3 * WIDTH, WIDTH) / 4 for _ in "WR"), hidden_size=WIDTH)
    net.nodes[-1].output[:] = ["", "state"]
    return net.model(dense(net, "state"))


def dynamic(net):
    """Codes of seven bits, since ONNX Runtime's kernel saturates with eight on some CPUs."""
    codes = net.const(net.rng.integers(-63, 64, (WIDTH, WIDTH)), np.int8)
    x = net.op("DynamicQuantizeMatMul", net.input("x", TOKENS), codes, 0.005, **MICROSOFT)
    return net.model(info(dense(net, x), TOKENS))


def clipped_codes(net):
    """Partly quantized, with a Clip between a Q and its DQ."""
    parameters = net.const(0.05), net.const(0, np.int8)
    codes = net.op("QuantizeLinear", net.input("x", TOKENS), *parameters)
    codes = net.op("Clip", codes, net.const(-64, np.int8), net.const(63, np.int8))
    x = net.op("DequantizeLinear", codes, *parameters)
    x = net.op("MatMul", x, net.weight_pair(net.weight(WIDTH, WIDTH, axis=1), 1))
    return net.model(dense(net, x))


def clamped(net):
    """Partly quantized by trtq, with a Q that stands for a Clip."""
    x = net.pair(tokens(net), 0.0625)
    net.nodes[-2].doc_string = "trtq: its clamp stands for a Clip from -8.0 to inf."
    return net.model(net.op("MatMul", x, net.weight_pair(net.weight(WIDTH, WIDTH, axis=1), 1)))


def guarded_softmax(net):
    x, mask = net.input("x", HEADS), np.where(np.tri(6, k=-1), 0, -np.inf)
    scores = net.op("MatMul", dense(net, x), net.op("Transpose", x, perm=[0, 1, 3, 2]))
    chances = net.op("Softmax", net.op("Add", scores, mask))
    chances = net.op("Where", net.op("IsNaN", chances), 0.0, chances)
    return net.model(dense(net, net.op("MatMul", chances, x)))


def frozen(net):
    net.input("gain", (1,), np.ones(1, np.float32))
    return net.model(dense(net, net.op("Mul", tokens(net), "gain")))


OPTIONS = {"frozen": {"freeze": {"gain": 2.0}}}
CALIBRATED_BY_MAX = ("sequences",)  # so that `auto` has to draw their ranges anew


def samples(model, freeze):
    """The same each time. A frozen input has its one value."""
    rng, data = np.random.default_rng(0), {}
    for value in onnx.load(model).graph.input:
        kind = value.type.tensor_type
        shape = (32, *(dim.dim_value for dim in kind.shape.dim[1:]))
        values = (
            np.full(shape, freeze[value.name]) if value.name in freeze else rng.normal(size=shape)
        )
        data[value.name] = values.astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return data


def add_example(name):
    model, folder = HERE / name / "model.onnx", HERE / name / trtq.__version__
    folder.mkdir(parents=True)
    if not model.exists():
        onnx.save(globals()[name](Net(spread=3)), model)
    options = OPTIONS.get(name, {}) | {"method": "max" if name in CALIBRATED_BY_MAX else None}
    freeze = options.get("freeze", {})
    data = samples(model, freeze)
    np.savez("calib.npz", **{key: data[key] for key in data if key not in freeze})
    plan = folder / "plan.json"
    trtq.quantize(
        model, "int8.onnx", calib="calib.npz", cache_dir=folder, save_plan=plan, **options
    )
    released = {"int8": Result().int8, "sqnr_db": round(worst_sqnr(model, data=data), 1)}
    (folder / "released.json").write_text(json.dumps(released) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for each in sys.argv[1:]:
            add_example(each)
