"""Operators that TensorRT lacks, written out, against ONNX Runtime's own kernels."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import trtq
from tests.nets import TOKENS, Net, Result, info, quantize, worst_sqnr
from tests.written_out import (
    MICROSOFT,
    assert_same_function,
    given,
    needs_rtx,
    normalized,
    outputs_of,
    save,
)


@pytest.mark.parametrize("omitted", ["", "segments", "mask", "positions"])
def test_embed_layer_normalization(omitted):
    net = Net()

    def ids(name, high):
        values = net.rng.integers(0, high, (2, 6), np.int32)
        return "" if name == omitted else given(net, name, values, ("batch", "steps"))

    segment_table = "" if omitted == "segments" else net.normal(2, 16)
    inputs = [ids("ids", 50), ids("segments", 2), net.normal(50, 16), net.normal(9, 16)]
    inputs += [segment_table, net.normal(16), net.normal(16), ids("mask", 2), ids("positions", 9)]
    y = net.op("EmbedLayerNormalization", *inputs, outputs=3, epsilon=0.1, **MICROSOFT)
    save(net, y[0], (y[1], np.int32), y[2])
    assert_same_function(net)


@pytest.mark.parametrize("axis", [-1, 1, 2])
def test_simplified_norms(axis):
    net = Net()
    x, gamma = given(net, "x", net.normal(2, 3, 8)), net.normal(*(3, 8)[axis != 1 :])
    y = net.op("SimplifiedLayerNormalization", x, gamma, axis=axis, epsilon=0.1)
    inputs = y, x, net.normal(8), net.normal(8)
    y = net.op("SkipSimplifiedLayerNormalization", *inputs, outputs=4, epsilon=0.2, **MICROSOFT)
    save(net, y[0], y[3])
    assert_same_function(net)


@pytest.mark.parametrize("flags", [["transBatchA"], ["transBatchB", "transB", "transBatchA"]])
def test_fused_matmul_with_a_transposed_batch(flags):
    net = Net()
    inputs = (given(net, name, net.normal(3, 3, 3, 3)) for name in "ab")
    save(net, net.op("FusedMatMul", *inputs, alpha=0.5, **dict.fromkeys(flags, 1), **MICROSOFT))
    assert_same_function(net)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))).astype(np.float32) / 2


def test_the_operators_of_an_optimized_diffusion_model():
    """ONNX Runtime has them on CUDA only, so NumPy follows their specification."""
    net = Net()
    x, skip, weight = net.normal(2, 3, 3, 8), net.normal(2, 8), net.normal(8, 1, 1, 8)
    gamma, beta, bias = (net.normal(8) for _ in range(3))
    total = x @ weight[:, 0, 0].T + skip[:, None, None] + bias
    groups = total.reshape(2, 9, 2, 4)
    groups = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    normal = groups.reshape(x.shape) * gamma + beta
    added = normal / (1 + np.exp(-normal)) + 2 * bias + total

    y = net.op("NhwcConv", given(net, "x", x), weight, **MICROSOFT)
    inputs = y, gamma, beta, given(net, "skip", skip), bias
    y = net.op("SkipGroupNorm", *inputs, outputs=2, groups=2, activation=1, **MICROSOFT)
    y = net.op("BiasAdd", y[0], bias, y[1], **MICROSOFT)
    save(net, net.op("BiasSplitGelu", y, bias, **MICROSOFT))
    assert_same_function(net, [added[..., :4] * gelu(added[..., 4:])], least_db=80)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("ImageScaler", {"scale": 0.5, "bias": [0.1, 0.2, -0.3]}),
        ("Affine", {"alpha": 2.0, "beta": 0.5}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 0.5}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [3, 4]}),
    ],
)
def test_experimental_operators(op, attrs):
    net = Net()
    save(net, net.op(op, given(net, "x", net.normal(2, 3, 8, 8)), **attrs), opset=7)
    assert_same_function(net)


def resized(net, rounding, scales, opset=11):
    attrs = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": rounding}
    x = given(net, "x", net.normal(1, 2, 6, 8))
    save(net, net.op("Resize", x, [], [1, 1, *scales], name="up", **attrs), opset=opset)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("scales", [(2, 2), (3, 1), (0.5, 0.25), (1.5, 2.5)])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
def test_tf2onnxs_nearest_resize(rounding, scales, opset):
    net = Net()
    resized(net, rounding, scales, opset)
    assert "tf_half_pixel" not in str(assert_same_function(net).nodes["up"])


def test_a_resize_with_no_equal_is_named():
    resized(Net(), "ceil", (2, 2))
    with pytest.raises(trtq.InputError, match=r"'up'.*opset 13"):
        normalized()


def at(net, sequence, position):
    return net.op("SequenceAt", sequence, net.const(position, np.int64))


@pytest.mark.parametrize("length", [7, "steps"])
@pytest.mark.parametrize("split", [None, "dropping", 3, [2, 1, 4], "computed"], ids=str)
def test_split_to_sequence(split, length):
    net = Net()
    x = given(net, "x", net.normal(2, 7, 4), (2, length, 4))
    if split == "computed":
        sizes = [net.op("Gather", net.op("Shape", x), net.const(0, np.int64))]
    else:
        sizes = [] if split in (None, "dropping") else [net.const(split, np.int32)]
    keepdims = int(split != "dropping")
    parts = net.op("SplitToSequence", x, *sizes, axis=-2, keepdims=keepdims)
    last = net.op("Sub", net.op("SequenceLength", parts), net.const(1, np.int64))
    whole = net.op("ConcatFromSequence", parts, axis=-2, new_axis=1 - keepdims)
    save(net, at(net, parts, 0), at(net, parts, -2), net.op("SequenceAt", parts, last), whole)
    assert [op for op in assert_same_function(net).ops if "Sequence" in op] == []


@pytest.mark.parametrize("new_axis", [0, 1])
def test_a_list_that_is_joined(new_axis):
    net = Net()
    a, b, c = (given(net, name, net.normal(2, 3)) for name in "abc")
    items = net.op("SequenceInsert", net.op("SequenceEmpty", dtype=TensorProto.FLOAT), a)
    items = net.op("SequenceInsert", net.op("SequenceInsert", items, b), c, net.const(-1, np.int64))
    others = net.op("SequenceErase", net.op("SequenceConstruct", c, a, b), net.const(1, np.int64))
    joined = (net.op("ConcatFromSequence", x, axis=-1, new_axis=new_axis) for x in (items, others))
    save(net, *joined, at(net, others, 1))
    assert [op for op in assert_same_function(net).ops if "Sequence" in op] == []


def test_operators_inside_a_branch_are_written_out_too():
    net = Net()
    x, branches = given(net, "x", net.normal(2, 4)), {}
    for position, name in enumerate(("then_branch", "else_branch")):
        body = net.child()
        part = at(body, body.op("SplitToSequence", x, axis=1), position)
        y = body.op("SimplifiedLayerNormalization", part, [2.0], epsilon=0.1)
        branches[name] = body.graph([info(y, None)], name)
    save(net, net.op("If", given(net, "flag", np.array([False])), **branches))
    text = str(assert_same_function(net).model)
    assert 'op_type: "Seq' not in text and 'op_type: "Simplified' not in text


EQUATIONS = [
    *("abc,cde->abde", "abcd,cde->abe", "abc,dc->abd", "cd,abc->dab", "ab,bc", "ab,b->a"),
    *("b,bc->c", "...c,cd->...d", "...c,cde", "a...c,dc->ad...", "abc,bcd->abd", "bc,bcd->db"),
    *("abce,bed->dcba", "abc,cde->ad", "aB, BC -> aC"),
]


@pytest.mark.parametrize("equation", EQUATIONS)
def test_an_einsum_with_a_weight_is_a_matmul(equation):
    net = Net()
    terms = equation.split("->")[0].replace(" ", "").replace("...", "xy").split(",")
    arrays = [net.normal(*(2 + ord(label) % 5 for label in term)) for term in terms]
    slot = int(equation.startswith("cd"))
    arrays[slot] = given(net, "x", arrays[slot], ("n", *arrays[slot].shape[1:]))
    save(net, net.op("Einsum", *arrays, equation=equation, name="dense"))
    assert assert_same_function(net).nodes["dense"].op_type == "MatMul"


def test_an_einsum_on_a_tensor_of_unknown_rank():
    net = Net()
    x = net.input("x", None, net.normal(2, 3, 4, 5))
    save(net, net.op("Einsum", x, net.normal(4, 5, 2, 3), equation="...ab,abcd->...cd"))
    assert "MatMul" in assert_same_function(net).ops


@pytest.mark.parametrize(("equation", "shape"), [("aa,ab->b", (3, 3)), ("ca,ab->cb", (3, 1))])
def test_a_diagonal_or_a_stretched_axis_stays_an_einsum(equation, shape):
    net = Net()
    x = given(net, "x", net.normal(*shape))
    save(net, net.op("Einsum", x, net.normal(3, 4), equation=equation))
    assert assert_same_function(net).ops == ["Einsum"]


@needs_rtx
def test_einsum_layers_compile_to_int8():
    net = Net(runs=16)
    x = net.op("Einsum", net.input("x", TOKENS), net.normal(32, 2, 16), equation="abc,cde->abde")
    x = net.op("Einsum", x, net.normal(2, 16, 16), equation="abde,def->abdf")
    net.save(net.op("Einsum", net.op("Relu", x), net.normal(2, 16, 32), equation="abcd,cde->abe"))
    report = trtq.build("model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx")
    assert report.engine.int8_mac_share == 1
    assert len(Result().int8) == 3 and worst_sqnr() > 25


@needs_rtx
@pytest.mark.parametrize(("op", "outputs"), [("GRU", ["", "h"]), ("LSTM", ["", "", "h"])])
def test_a_recurrent_layer_that_omits_outputs(op, outputs):
    net, gates = Net(runs=16), 32 * (len(outputs) + 1)
    x = net.op("Transpose", net.linear(net.input("x", TOKENS)), perm=[1, 0, 2])
    net.op(op, x, net.normal(1, gates, 32) / 8, net.normal(1, gates, 32) / 8, hidden_size=32)
    net.nodes[-1].output[:] = outputs
    net.save(net.linear("h"))
    trtq.build("model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx")
    assert len(Result().int8) == 2 and worst_sqnr() > 25
    assert quantize(target="trt8").accuracy.sqnr_db > 25


def test_a_recurrent_layer_with_its_batch_first():
    def lstm(layout):
        net = Net()
        x, state = net.normal(5, 3, 4), net.normal(2, 3, 6)
        x, state = (each.swapaxes(0, 1).copy() if layout else each for each in (x, state))
        inputs = given(net, "x", x), net.normal(2, 24, 4), net.normal(2, 24, 6), "", "", state
        attrs = {"hidden_size": 6, "direction": "bidirectional", "layout": layout}
        save(net, *net.op("LSTM", *inputs, outputs=2, **attrs))
        return net

    feed = lstm(0).data
    steps, last = outputs_of("model.onnx", feed)
    assert_same_function(lstm(1), [steps.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])
