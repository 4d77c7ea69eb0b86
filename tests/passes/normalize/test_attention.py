"""Attention operators, written out, against ONNX Runtime's own kernels."""

import numpy as np
import pytest

import trtq
from tests.nets import TOKENS, Net, Result, quantize, worst_sqnr
from tests.written_out import (
    MICROSOFT,
    assert_same_function,
    given,
    needs_rtx,
    outputs_of,
    save,
)

BATCH, STEPS, PAST, HEADS, SIZE = 2, 5, 3, 2, 8
HIDDEN = HEADS * SIZE


def mask_of(net, kind, keys):
    flags = net.rng.integers(0, 2, (BATCH, STEPS, keys)) | (np.arange(keys) == 1)
    masks = {"ends": [keys, 2], "ends and starts": [keys, 4, 2, 1], "2d": flags[:, 0], "3d": flags}
    return given(net, "mask", np.array(masks[kind], np.int32)) if kind else ""


def tokens(net, name, steps=STEPS, width=HIDDEN):
    return given(net, name, net.normal(BATCH, steps, width), ("batch", f"{name}_steps", width))


@pytest.mark.parametrize("mask", [None, "ends", "ends and starts", "2d", "3d"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"unidirectional": 1},
        {"unidirectional": 1, "past": True},
        {"bias": True, "scale": 0.5, "mask_filter_value": -3.0},
        {"qkv_hidden_sizes": [HIDDEN, HIDDEN, 8], "mask_filter_value": -3.4e38},
    ],
    ids=str,
)
def test_packed_attention(mask, options):
    net, attrs = Net(), dict(options)
    has_past, has_bias = attrs.pop("past", False), attrs.pop("bias", False)
    keys, width = STEPS + PAST * has_past, sum(attrs.get("qkv_hidden_sizes", [HIDDEN] * 3))
    inputs = [tokens(net, "x"), net.normal(HIDDEN, width) / 4, net.normal(width)]
    inputs.append(mask_of(net, mask, keys))
    inputs.append(given(net, "past", net.normal(2, BATCH, HEADS, PAST, SIZE)) if has_past else "")
    inputs.append(given(net, "bias", net.normal(1, HEADS, STEPS, keys)) if has_bias else "")
    y = net.op("Attention", *inputs, outputs=1 + has_past, num_heads=HEADS, **attrs, **MICROSOFT)
    save(net, *(y if has_past else [y]))
    assert_same_function(net)


@pytest.mark.parametrize("mask", [None, "ends", "2d", "3d"])
@pytest.mark.parametrize("form", ["cross", "causal", "past", "keys by head"])
def test_multi_head_attention(mask, form):
    net = Net()
    steps = STEPS if form in ("causal", "past") else 7
    keys = steps + PAST * (form == "past")
    inputs = [tokens(net, "q")]
    if form == "keys by head":
        inputs += [given(net, name, net.normal(BATCH, HEADS, steps, SIZE)) for name in "kv"]
    else:
        inputs += [tokens(net, name, steps) for name in "kv"]
    inputs += [net.normal(3 * HIDDEN), mask_of(net, mask, keys)]
    inputs.append(given(net, "bias", net.normal(BATCH, 1, STEPS, keys)))
    if form == "past":
        inputs += [given(net, name, net.normal(BATCH, HEADS, PAST, SIZE)) for name in ("pk", "pv")]
    attrs = {"num_heads": HEADS, "unidirectional": int(form in ("causal", "past"))}
    y = net.op("MultiHeadAttention", *inputs, outputs=3, **attrs, **MICROSOFT)
    del net.nodes[-1].output[3 if form == "past" else 1 :]
    save(net, *(y if form == "past" else y[:1]))
    assert_same_function(net)


@pytest.mark.parametrize("together", [2, 3])
def test_multi_head_attention_on_packed_inputs(together):
    """ONNX Runtime has that on CUDA only, so the separate form gives the result."""
    net, attrs = Net(), {"num_heads": HEADS, **MICROSOFT}
    save(net, net.op("MultiHeadAttention", *(tokens(net, name) for name in "qkv"), **attrs))
    want, parts, net = outputs_of("model.onnx", net.data), list(net.data.values()), Net()
    packed = np.stack([x.reshape(BATCH, STEPS, HEADS, SIZE) for x in parts[-together:]], 3)
    inputs = [given(net, "q", parts[0])] if together == 2 else []
    save(net, net.op("MultiHeadAttention", *inputs, given(net, "packed", packed), **attrs))
    assert_same_function(net, want)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("form", ["hidden", "heads", "partial", "offset"])
def test_rotary_embedding(form, interleaved):
    net, attrs = Net(), {"rotary_embedding_dim": 4, "num_heads": HEADS} if form == "partial" else {}
    x = (
        given(net, "x", net.normal(BATCH, HEADS, STEPS, SIZE))
        if form == "heads"
        else tokens(net, "x")
    )
    ids = np.array([3]) if form == "offset" else net.rng.integers(0, 12, (BATCH, STEPS))
    angles = net.normal(12, attrs.get("rotary_embedding_dim", SIZE) // 2)
    inputs = x, given(net, "ids", ids), np.cos(angles), np.sin(angles)
    save(net, net.op("RotaryEmbedding", *inputs, interleaved=interleaved, **attrs, **MICROSOFT))
    assert_same_function(net)


@pytest.mark.parametrize("mask", [None, "additive", "boolean"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": 1, "scale": 0.2},
        {"kv_num_heads": 1, "softcap": 2.0},
        {"flat": True, "q_num_heads": HEADS, "kv_num_heads": 1},
        {"past": True, "is_causal": 1, "qk_matmul_output_mode": 3},
        {"opset": 24, "softmax_precision": 1},
    ],
    ids=str,
)
def test_standard_attention(mask, options):
    net, attrs = Net(), dict(options)
    is_flat, has_past, opset = (attrs.pop(key, 0) for key in ("flat", "past", "opset"))
    groups = attrs["kv_num_heads"] if is_flat else attrs.pop("kv_num_heads", HEADS)
    inputs = [
        tokens(net, name, width=heads * SIZE)
        if is_flat
        else given(net, name, net.normal(BATCH, heads, STEPS, SIZE))
        for name, heads in (("q", HEADS), ("k", groups), ("v", groups))
    ]
    keys = STEPS + PAST * has_past
    kept = (net.normal(BATCH, 1, STEPS, keys) > 0) | (np.arange(keys) == 0)
    masks = {"boolean": kept, "additive": np.where(kept, 0.5, -3.4e38).astype(np.float32)}
    inputs.append(given(net, "mask", masks[mask]) if mask else "")
    if has_past:
        inputs += [given(net, name, net.normal(BATCH, HEADS, PAST, SIZE)) for name in ("pk", "pv")]
    y = net.op("Attention", *inputs, outputs=4 if has_past else 1, **attrs)
    save(net, *(y if has_past else [y]), opset=opset or 23)
    assert "Attention" not in assert_same_function(net).ops


def test_an_option_that_cannot_be_written_out_is_named():
    net = Net()
    inputs = net.input("x", TOKENS), net.normal(32, 96), net.normal(96)
    save(net, net.op("Attention", *inputs, name="att", num_heads=2, do_rotary=1, **MICROSOFT))
    with pytest.raises(trtq.InputError, match=r"'att'.*do_rotary.*before ONNX Runtime's optimizer"):
        quantize()


@needs_rtx
@pytest.mark.parametrize("kind", ["packed", "additive", "boolean"])
def test_attention_builds_and_its_products_are_counted(kind):
    net = Net(runs=16, spread=3)
    x = net.input("x", TOKENS)
    kept = np.arange(12) < net.rng.integers(4, 12, (16, 1))
    if kind == "packed":
        inputs = net.normal(32, 96) / 6, net.normal(96), net.input("m", (1, 12), np.int32(kept))
        y = net.op("Attention", x, *inputs, num_heads=2, unidirectional=1, **MICROSOFT)
    else:
        mask = net.op("Expand", net.input("m", (1, 12), kept), net.ints(12, 12))
        mask = mask if kind == "boolean" else net.op("Where", mask, 0.0, -3.4e38)
        parts = (net.linear(x) for _ in range(3))
        y = net.op("Attention", *parts, mask, q_num_heads=2, kv_num_heads=2, is_causal=1)
    save(net, net.linear(y), opset=23)
    report = trtq.build(
        "model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx", remainder="fp32"
    )
    weighted, products = 4 * 12 * 32 * 32, 2 * 12 * 12 * 32
    assert report.engine.int8_mac_share == pytest.approx(weighted / (weighted + products))
    assert len(Result().int8) == 4
    assert worst_sqnr() > 25
