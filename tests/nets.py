"""Tiny models for tests, and what it takes to judge a result from outside."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import trtq

IMAGE = (1, 16, 8, 8)
TOKENS = (1, 12, 32)
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Net:
    """Output channels differ in size by `spread`, so that a wrong scale axis shows."""

    def __init__(self, seed=0, runs=8, spread=30.0):
        self.rng, self.runs, self.spread = np.random.default_rng(seed), runs, spread
        self.dtype, self.ids = np.float32, itertools.count()
        self.nodes, self.constants, self.inputs, self.data, self.functions = [], [], [], {}, []

    def child(self):
        net = Net(self.rng.integers(2**32))
        net.ids, net.dtype = self.ids, self.dtype
        return net

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def input(self, name="x", shape=IMAGE, data=None):
        if data is None:
            data = self.normal(self.runs * shape[0], *shape[1:])
        self.inputs.append(info(name, shape, data.dtype))
        self.data[name] = data
        return name

    def const(self, value, dtype=None, name=None):
        name = name or f"const_{next(self.ids)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def ints(self, *values):
        return self.const(values, np.int64)

    def literal(self, value, dtype=np.float32):
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def op(self, op, *inputs, name=None, out=None, outputs=1, **attrs):
        name = name or f"{op}_{next(self.ids)}"
        inputs = [x if isinstance(x, str) else self.const(x) for x in inputs]
        results = [out or f"{name}_out", *(f"{name}_out{i}" for i in range(1, outputs))]
        self.nodes.append(helper.make_node(op, inputs, results, name, **attrs))
        return results if outputs > 1 else results[0]

    def weight(self, *shape, axis=0):
        gains = self.rng.permutation(np.geomspace(1 / self.spread, 1, shape[axis]))
        gains /= np.sqrt(np.mean(gains**2) * np.prod(shape) / shape[axis])
        values = np.moveaxis(self.rng.standard_normal(shape), axis, -1) * gains
        return np.ascontiguousarray(np.moveaxis(values, -1, axis), self.dtype)

    def conv(self, x, cin=16, cout=16, size=3, rank=2, weight=None, **attrs):
        if weight is None:
            weight = self.weight(cout, cin // attrs.get("group", 1), *[size] * rank)
        extra = []
        if not isinstance(weight, str):
            norms = np.linalg.norm(weight.reshape(cout, -1).astype(np.float64), axis=1)
            extra = [0.1 * norms * self.normal(cout)]
        if "auto_pad" not in attrs:
            attrs.setdefault("pads", [size // 2] * 2 * rank)
        return self.op("Conv", x, weight, *extra, kernel_shape=[size] * rank, **attrs)

    def block(self, x, cin=16, cout=16, out=None, **attrs):
        return self.op("Relu", self.conv(x, cin, cout, **attrs), out=out)

    def up(self, x, cin=16, cout=16, rank=2, group=1, **attrs):
        weight = self.weight(cin, cout // group, *[2] * rank, axis=1)
        twos = [2] * rank
        return self.op(
            "ConvTranspose", x, weight, kernel_shape=twos, strides=twos, group=group, **attrs
        )

    def linear(self, x, cin=32, cout=32, **attrs):
        weight = self.weight(cin, cout, axis=1)
        bias = 0.1 * np.linalg.norm(weight, axis=0) * self.normal(cout)
        return self.op("Add", self.op("MatMul", x, weight, **attrs), bias)

    def batch_norm(self, x, channels=16):
        positive = [self.rng.uniform(0.5, 2, channels) for _ in range(2)]
        shifts = [0.1 * self.normal(channels) for _ in range(2)]
        return self.op("BatchNormalization", x, positive[0], *shifts, positive[1])

    def pair(self, x, scale, zero=0, dtype=np.int8, **attrs):
        parameters = self.const(scale), self.const(np.broadcast_to(zero, np.shape(scale)), dtype)
        codes = self.op("QuantizeLinear", x, *parameters, **attrs)
        return self.op("DequantizeLinear", codes, *parameters, **attrs)

    def weight_pair(self, weight, axis):
        others = tuple(i for i in range(weight.ndim) if i != axis)
        return self.pair(self.const(weight), np.abs(weight).max(others) / 127, axis=axis)

    def graph(self, outputs, name="main"):
        return helper.make_graph(self.nodes, name, self.inputs, outputs, self.constants)

    def model(self, *outputs, opset=17):
        opsets = [helper.make_opsetid("", opset)]
        version = max(8 if self.functions else 4, helper.find_min_ir_version_for(opsets))
        opsets += [helper.make_opsetid(d, 1) for d in {n.domain for n in self.nodes} - {""}]
        untyped = [onnx.ValueInfoProto(name=o) if isinstance(o, str) else o for o in outputs]
        model = helper.make_model(
            self.graph(untyped), opset_imports=opsets, ir_version=version, functions=self.functions
        )
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
        for output, typed in zip(model.graph.output, inferred.graph.output, strict=True):
            output.CopyFrom(typed)
        return model

    def save(self, *outputs, opset=17, path="model.onnx"):
        """Writes the model, and its samples as calib.npz."""
        onnx.save(self.model(*outputs, opset=opset), path)
        np.savez("calib.npz", **self.data)
        return Path(path)


def info(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def small_cnn(runs=8, seed=0):
    """Three layers named first, second and third."""
    net = Net(seed, runs)
    x = net.block(net.input(), name="first")
    return net.save(net.conv(net.block(x, name="second"), name="third"))


def small_mlp(runs=8, seed=0):
    """Three layers named as `small_cnn`'s, and wide enough for blocks of 64 and 128."""
    net = Net(seed, runs, spread=3)
    x = net.input(shape=(1, 8, 256))
    for name in "first", "second":
        x = net.op("Relu", net.linear(x, 256, 256, name=name))
    return net.save(net.linear(x, 256, 256, name="third"))


def quantize(model="model.onnx", output="int8.onnx", **options):
    return trtq.quantize(model, output, **{"calib": "calib.npz"} | options)


def with_real_fp16(model):
    """ONNX Runtime computes a chain of FP16 nodes in FP32, unless copies stand between them."""
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    halves = {v.name for v in inferred if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    nodes = []
    for original in model.graph.node:
        nodes.append(onnx.NodeProto.FromString(original.SerializeToString()))
        node = nodes[-1]
        for slot, name in enumerate(original.output):
            if name in halves and node.op_type not in ("Constant", "DequantizeLinear"):
                node.output[slot] = f"{name}:0"
                nodes.append(helper.make_node("Identity", [f"{name}:0"], [f"{name}:1"]))
                nodes.append(helper.make_node("Identity", [f"{name}:1"], [name]))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def run(path, data="calib.npz"):
    """Each output over all samples, with every node and type meaning just what it says."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    model = onnx.load(path)
    for node in model.graph.node:
        node.ClearField("name")  # ONNX Runtime refuses duplicates
    session = ort.InferenceSession(
        with_real_fp16(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    arrays, columns = dict(np.load(data)) if isinstance(data, str) else data, {}
    for spec in session.get_inputs():
        values = arrays[spec.name]
        rows = spec.shape and (spec.shape[0] if isinstance(spec.shape[0], int) else 1)
        starts = range(0, len(values) - (rows or 1) + 1, rows or 1)
        columns[spec.name] = [values[i : i + rows] if rows else values[i, ...] for i in starts]
    feeds = (dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True))
    results = [session.run(None, feed) for feed in feeds]
    return [np.concatenate([np.atleast_1d(x) for x in each]) for each in zip(*results, strict=True)]


def sqnr(want, got, axis=None):
    """In dB; with `axis`, of the worst channel along it."""
    want, got = (np.asarray(each, np.float64) for each in (want, got))
    others = None if axis is None else tuple(i for i in range(want.ndim) if i != axis % want.ndim)
    signal, noise = (want**2).sum(others), ((got - want) ** 2).sum(others)
    return float(np.min(10 * (np.log10(signal + 1e-300) - np.log10(noise + 1e-300))))


def worst_sqnr(original="model.onnx", result="int8.onnx", axis=None, data="calib.npz"):
    pairs = zip(run(original, data), run(result, data), strict=True)
    return min(sqnr(want, got, axis) for want, got in pairs)


def interface(path):
    graph = onnx.load(path, load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    values = [*(value for value in graph.input if value.name not in constants), *graph.output]
    return [(value.name, value.type.tensor_type.elem_type) for value in values]


class Result:
    """A saved model, for asking about its structure."""

    def __init__(self, path="int8.onnx"):
        self.model = onnx.load(path)
        graph = self.model.graph
        self.nodes = {node.name: node for node in graph.node}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.constants = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        self.ops = [node.op_type for node in graph.node]

    def dq(self, node, slot):
        maker = self.makers.get(self.nodes[node].input[slot])
        return maker if maker is not None and maker.op_type == "DequantizeLinear" else None

    def scale(self, node, slot=0):
        return self.constants[self.dq(node, slot).input[1]]

    def axis(self, node, slot=1):
        return next((a.i for a in self.dq(node, slot).attribute if a.name == "axis"), None)

    @property
    def int8(self):
        layers = [name for name, node in self.nodes.items() if node.op_type in LAYERS]
        return [name for name in layers if self.dq(name, 0) and self.dq(name, 1)]

    def formats(self, node):
        """Of a layer's two operands, by the type of their codes; None for float."""

        def format_of(dq):
            typed = (self.constants[name] for name in dq.input[::2] if name in self.constants)
            name = next(typed).dtype.name
            return "fp8" if name.startswith("float8") else name

        return tuple(format_of(dq) if (dq := self.dq(node, slot)) else None for slot in (0, 1))

    def type_of(self, node):
        typed = onnx.shape_inference.infer_shapes(self.model).graph
        kinds = {v.name: v.type.tensor_type.elem_type for v in (*typed.value_info, *typed.output)}
        return helper.tensor_dtype_to_np_dtype(kinds[self.nodes[node].output[0]])


def loud_upsampler(runs=8, loudness=60):
    """One channel of `up` is far louder than the rest, which a norm then evens out. So one scale
    for its whole weight ruins the result."""
    net = Net(runs=runs, spread=1)
    weight = net.weight(16, 16, 2, 2, axis=1)
    weight[:, 0] *= loudness
    x = net.block(net.block(net.input(), name="first"), name="second")
    x = net.op("ConvTranspose", x, weight, name="up", kernel_shape=[2, 2], strides=[2, 2])
    return net.save(net.op("InstanceNormalization", x, np.ones(16), np.zeros(16)))
