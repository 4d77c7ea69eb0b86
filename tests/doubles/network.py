"""A double of TensorRT's parser and network: one layer for each ONNX node."""

import numpy as np
import onnx

from tests.doubles.checked import IS_8, Checked, real

_LAYER_TYPES = {
    "Conv": "CONVOLUTION",
    "ConvTranspose": "DECONVOLUTION",
    "MatMul": "MATRIX_MULTIPLY",
    "Gemm": "MATRIX_MULTIPLY",
    "QuantizeLinear": "QUANTIZE",
    "DequantizeLinear": "DEQUANTIZE",
}
_DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "int64": "INT32" if IS_8 else "INT64"}


def data_type(value):
    name = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)).name
    return getattr(real.DataType, _DATA_TYPES.get(name, name.upper()))


def dimensions(value):
    return tuple(d.dim_value or -1 for d in value.type.tensor_type.shape.dim)


def metadata(node):
    """8.6 appends each line of the doc string."""
    notes = node.doc_string.replace('"', "'").splitlines() if IS_8 else []
    return f"[ONNX Layer: {' | '.join([node.name, *notes])}]"


def shape_tensors(model):
    users = [node for node in model.graph.node if node.op_type in ("Reshape", "Expand")]
    return {node.input[1] for node in users} & {value.name for value in model.graph.input}


class ITensor(Checked):
    def __init__(self, network, name):
        self._network, self._name = network, name

    name = property(lambda self: self._name)
    dtype = property(lambda self: data_type(self._network._values[self._name]))
    is_shape_tensor = property(lambda self: self._name in shape_tensors(self._network._model))

    def set_dynamic_range(self, low, high):
        assert not self._network._strongly_typed and low == -high < 0
        self._network._ranges[self._name] = high
        return True

    @property
    def shape(self):
        return real.Dims(dimensions(self._network._values[self._name]))

    @shape.setter
    def shape(self, sizes):
        (value,) = (v for v in self._network._model.graph.input if v.name == self._name)
        for dimension, size in zip(value.type.tensor_type.shape.dim, sizes, strict=True):
            if size >= 0:
                dimension.dim_value = size
        self._network._infer()


class ILayer(Checked):
    num_inputs = property(lambda self: len(self._node.input))
    num_outputs = 1
    name = property(lambda self: self._node.name)
    precision_is_set = property(lambda self: "precision" in self.__dict__)
    metadata = property(lambda self: metadata(self._node))

    def __init__(self, network, node):
        self._network, self._node, self._output_type = network, node, None

    @property
    def type(self):
        return getattr(real.LayerType, _LAYER_TYPES.get(self._node.op_type, "ELEMENTWISE"))

    def get_input(self, index):
        return ITensor(self._network, self._node.input[index])

    def get_output(self, index):
        return ITensor(self._network, self._node.output[index])

    def set_output_type(self, index, dtype):
        assert not self._network._strongly_typed
        self._output_type = dtype

    def _attribute(self, name, default):
        found = (a for a in self._node.attribute if a.name == name)
        return next(map(onnx.helper.get_attribute_value, found), default)


class IConvolutionLayer(ILayer):
    kernel_size_nd = property(lambda self: real.Dims(tuple(self.get_input(1).shape)[2:]))
    num_groups = property(lambda self: self._attribute("group", 1))


class IDeconvolutionLayer(IConvolutionLayer):
    pass


class IMatrixMultiplyLayer(ILayer):
    op0 = property(lambda self: real.MatrixOperation(self._attribute("transA", 0)))


class INetworkDefinition(Checked):
    num_inputs = property(lambda self: len(self._model.graph.input))
    num_outputs = property(lambda self: len(self._model.graph.output))
    num_layers = property(lambda self: len(self._layers))

    def __init__(self, strongly_typed):
        self._strongly_typed, self._ranges = strongly_typed, {}

    def __iter__(self):
        return iter(self._layers)

    def get_input(self, index):
        return ITensor(self, self._model.graph.input[index].name)

    def get_output(self, index):
        return ITensor(self, self._model.graph.output[index].name)

    def get_layer(self, index):
        return self._layers[index]

    def _infer(self):
        graph = onnx.shape_inference.infer_shapes(self._model).graph
        weights = [
            onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims)
            for t in graph.initializer
        ]
        self._values = {
            v.name: v for v in (*weights, *graph.value_info, *graph.output, *graph.input)
        }


class ParserError(Checked):
    def __init__(self, index, node):
        self._index, self._node = index, node

    def desc(self):
        return "Plugin not found"

    def node(self):
        return self._index

    def node_name(self):
        return self._node.name

    def node_operator(self):
        return self._node.op_type


class OnnxParser(Checked):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        assert isinstance(logger, real.ILogger)
        self._network, self._errors = network, []
        network._parser_flags = []

    def set_flag(self, flag):
        self._network._parser_flags.append(flag.name)

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, model):
        network = self._network
        network._model = onnx.load(model)
        graph = network._model.graph
        weights = {tensor.name for tensor in graph.initializer}
        for value in [value for value in graph.input if value.name in weights]:
            graph.input.remove(value)  # as `importInputs` passes them over
        for value in graph.output:  # the parser works their shapes out, whatever is declared
            value.type.tensor_type.ClearField("shape")
        nodes = graph.node
        self._errors = [ParserError(i, node) for i, node in enumerate(nodes) if node.domain]
        if not self._errors:
            network._layers = [ILayer(network, node) for node in nodes]
            network._infer()
        return not self._errors
