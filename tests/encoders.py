"""A transformer block in the forms that exporters write, with the outliers that real ones have."""

import numpy as np

from tests.nets import Net

TOKENS, HEADS = 24, 2


def dense(net, x, cin, cout, name, gemm=False, gain=1.0):
    weight, bias = gain * net.normal(cin, cout) / cin**0.5, net.normal(cout) / 10
    if not gemm:
        return net.op("Add", net.op("MatMul", x, weight, name=name), bias)
    rows = net.op("Reshape", x, net.ints(-1, cin))
    y = net.op("Gemm", rows, weight.T * 2, bias * 4, name=name, transB=1, alpha=0.5, beta=0.25)
    return net.op("Reshape", y, net.ints(-1, TOKENS, cout))


def queries_keys_values(net, x, width, form):
    """Each as [batch, head, token, channel]."""
    head = width // HEADS
    if form == "timm":
        packed = net.op(
            "Reshape", dense(net, x, width, 3 * width, "v"), net.ints(0, 0, 3, HEADS, head)
        )
        packed = net.op("Transpose", packed, perm=[2, 0, 3, 1, 4])
        return [net.op("Gather", packed, net.const(index, np.int64)) for index in range(3)]
    if form == "gpt2":
        parts = net.op("Split", dense(net, x, width, 3 * width, "v", gemm=True), axis=2, outputs=3)
    else:
        parts = [dense(net, x, width, width, name) for name in "qkv"]
    parts = (net.op("Reshape", each, net.ints(0, 0, HEADS, head)) for each in parts)
    return [net.op("Transpose", each, perm=[0, 2, 1, 3]) for each in parts]


def attention(net, x, width, form="bert", masking=None, is_guarded=False, cache=None):
    """`masking(scores)` adds a mask. A `cache` is a list that gets V."""
    q, k, v = queries_keys_values(net, x, width, form)
    k = net.op("Transpose", k, perm=[0, 1, 3, 2])
    scores = net.op("Mul", net.op("MatMul", q, k, name="scores"), 0.3 / width**0.5)
    p = net.op("Softmax", masking(scores) if masking else scores, axis=-1)
    if is_guarded:
        p = net.op("Where", net.op("IsNaN", p), 0.0, p)
    if cache is not None:
        cache.append(v)
    mixed = net.op("Transpose", net.op("MatMul", p, v, name="mix"), perm=[0, 2, 1, 3])
    joined = net.op("Reshape", mixed, net.ints(0, 0, width))
    return dense(net, joined, width, width, "out", gemm=form == "gpt2")


def encoder(form="bert", width=64, hidden=96, runs=32, has_a_cache=False, opset=17):
    """A few hidden values are loud, in no fixed channel, so no stored scale suits them."""
    net, cache = Net(runs=runs), [] if has_a_cache else None
    x = net.input("x", ("batch", TOKENS, width), net.normal(runs, TOKENS, width) ** 3)
    norm = np.ones(width), np.zeros(width)
    x = net.op("LayerNormalization", x, *norm)
    x = net.op("LayerNormalization", attention(net, x, width, form, cache=cache), *norm)
    x = dense(net, x, width, hidden, "up", gemm=form == "gpt2")
    x = net.op("Mul", net.op("Mul", net.op("Relu", x), x), x)
    y = dense(net, x, hidden, width, "down", gemm=form == "gpt2")
    return net.save(net.op("LayerNormalization", y, *norm, out="y"), *cache or (), opset=opset)
