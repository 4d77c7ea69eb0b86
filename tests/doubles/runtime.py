"""A double of TensorRT's runtime, which computes with ONNX Runtime on the test driver's stream."""

import copy
import ctypes
import itertools
import json
import math
import os
import signal

import numpy as np
import onnx
import onnxruntime

from tests.doubles import driver
from tests.doubles.callbacks import allocate_output, report_layer_time
from tests.doubles.checked import IS_RTX, VERSION, Checked, fault, real, start
from tests.doubles.clock import Clock
from tests.doubles.network import data_type, dimensions, metadata, shape_tensors
from tests.doubles.plans import unpack
from trtq.engine.tensorrt import cuda

runs = []  # the name of each engine's graph, in the order that the device ran them
profiles_run = []  # and the profile that each ran in
compilations = []  # the graphs that TensorRT-RTX compiled, as they were in no runtime cache
_KERNELS = {"Conv": "CaskConvolution", "ConvTranspose": "CaskDeconvolutionV2"}
_PROFILER_COST_MS = 5  # added to a run with a profiler, so that one taken for a latency shows
_DETAILS_COST_MS = 0.5  # added to a launch of a context with detailed NVTX markers
_FALLBACK_FACTOR = 3  # of TensorRT-RTX's general kernels, on which a dynamic engine starts
_FALLBACK_LAUNCHES = 20  # until it has compiled faster ones


def _numpy_type(value):
    name = data_type(value).name
    return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(name, name.lower()))


def _layer_name(node, profile):
    return f"{node.name} + relu" + (f" [profile {profile}]" if profile else "")


def _runs_here(capabilities):
    """TensorRT-RTX's engine runs on the GPUs that were named, or else from 8.6 on."""
    major, minor = cuda.ask_driver().capability
    return f"SM{major}{minor}" in capabilities if capabilities else (major, minor) >= (8, 6)


class IPluginRegistry(Checked):
    def load_library(self, plugin_path):
        ctypes.CDLL(plugin_path).getCreators()


class Runtime(Checked):
    num_DLA_cores = property(lambda self: int(os.environ.get("DOUBLE_DLA_CORES", 0)))

    def __init__(self, logger):
        assert isinstance(logger, real.ILogger)
        start(logger)
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        try:
            record, model = unpack(plan)
        except ValueError:
            return self._logger.log(real.ILogger.ERROR, "1: Serialization assertion failed")
        if record["version"] != VERSION:
            return self._logger.log(real.ILogger.ERROR, "6: The engine plan file is not compatible")
        host_code = self.__dict__.get("engine_host_code_allowed")
        if "VERSION_COMPATIBLE" in record.get("flags", ()) and not host_code:
            return self._logger.log(real.ILogger.ERROR, "4: Cannot deserialize the lean runtime")
        if IS_RTX and not _runs_here(record.get("capabilities")):
            return self._logger.log(real.ILogger.ERROR, "1: Incompatible compute capability")
        return ICudaEngine(record, model, self._logger)


class IRuntimeCache(Checked):
    def __init__(self):
        self._graphs = set()

    def serialize(self):
        return json.dumps(sorted(self._graphs)).encode()

    def deserialize(self, blob):
        self._graphs = set(json.loads(blob))
        return True


class IRuntimeConfig(Checked):
    def __init__(self):
        self._cache = IRuntimeCache()

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine(Checked):
    num_io_tensors = property(lambda self: len(self._tensors))
    name = property(lambda self: self._record.get("name", "Unnamed Network 0"))
    num_optimization_profiles = property(lambda self: len(self._profiles))

    def __init__(self, record, model, logger):
        self._record, self._model, self._logger = record, model, logger
        graph = onnx.shape_inference.infer_shapes(model).graph
        self._inputs = [value.name for value in graph.input]
        self._outputs = [value.name for value in graph.output]
        self._tensors = {value.name: value for value in (*graph.output, *graph.input)}
        self._on_host = shape_tensors(model)
        self._profiles = [record, *record.get("later_profiles", ())]

    @property
    def profiling_verbosity(self):
        level = self._record.get("settings", {}).get("profiling_verbosity", "LAYER_NAMES_ONLY")
        return getattr(real.ProfilingVerbosity, level)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return data_type(self._tensors[name])

    def get_tensor_shape(self, name):
        """An input's dimension is static if every profile gives it the same one size."""
        shapes = [
            shape for each in self._profiles for shape in each.get("shapes", {}).get(name, ())
        ]
        sizes = [each[0] if len(set(each)) == 1 else -1 for each in zip(*shapes, strict=True)]
        return real.Dims(sizes or dimensions(self._tensors[name]))

    def get_tensor_format(self, name):
        return real.TensorFormat.CHW32 if fault("vectorized") else real.TensorFormat.LINEAR

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._inputs else real.TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return real.TensorLocation.HOST if name in self._on_host else real.TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return name in self._on_host

    def get_tensor_profile_shape(self, name, profile_index):
        return [real.Dims(bound) for bound in self._profiles[profile_index]["shapes"][name]]

    def get_tensor_profile_values(self, profile_index, name):
        return self._profiles[profile_index]["values"][name]

    def get_profile_shape_input(self, profile_index, name):
        """Only as many values as the tensor has dimensions."""
        rank = len(dimensions(self._tensors[name]))
        return [bound[:rank] for bound in self._profiles[profile_index]["values"][name]]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        return IExecutionContext(self, runtime_config or IRuntimeConfig())

    def create_engine_inspector(self):
        return EngineInspector(self)


def _other_formats(graph):
    """TensorRT's name for the codes behind each DQ's result, if they are FP8 or INT4."""
    names = {onnx.TensorProto.FLOAT8E4M3FN: "FP8", onnx.TensorProto.INT4: "Int4"}
    kinds = {
        each.name: names[each.data_type] for each in graph.initializer if each.data_type in names
    }
    dequantizers = (node for node in graph.node if node.op_type == "DequantizeLinear")
    return {n.output[0]: kinds[name] for n in dequantizers for name in n.input if name in kinds}


def _kernels(graph):
    return _KERNELS | ({"MatMul": "gemm"} if _other_formats(graph) else {})


def _fused_attention(engine):
    """For the second product of each FP8 attention block that fuses, the first. Mainline takes the
    head sizes of NVIDIA's guide."""
    graph, found = onnx.shape_inference.infer_shapes(engine._model).graph, {}
    makers = {node.output[0]: node for node in graph.node}
    shapes = {value.name: dimensions(value) for value in graph.value_info}
    products = [node for node in graph.node if node.op_type == "MatMul"]
    for mix in (node for node in products if node.input[1] in _other_formats(graph)):
        path = [mix]
        while (node := makers.get(path[-1].input[0])) and node.op_type != "MatMul":
            path.append(node)
        if node and any(each.op_type == "Softmax" for each in path):
            head = shapes[node.input[0]][-1]
            if head in (range(1, 257) if IS_RTX else range(32, 257, 16)):
                found[mix.name] = node
    return found


def _clamped_at_127(model):
    """As if every INT8 Q stopped one code short."""
    model, nodes = copy.deepcopy(model), []
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(-127, np.int8), "floor"))
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "QuantizeLinear":
            codes, node.output[0] = node.output[0], f"{node.output[0]}/unclipped"
            nodes.append(onnx.helper.make_node("Clip", [node.output[0], "floor"], [codes]))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


class EngineInspector(Checked):
    """Convolutions are INT8 if the flag was set and they were not pinned, or if typed so."""

    def __init__(self, engine):
        self._engine = engine

    def get_engine_information(self, format):
        if fault("inspector crashes"):
            os.kill(os.getpid(), signal.SIGSEGV)
        record, nodes = self._engine._record, self._engine._model.graph.node
        verbosity = record.get("settings", {}).get("profiling_verbosity")
        context = self.__dict__.get("execution_context")
        if fault("names only") or verbosity != "DETAILED":
            return json.dumps({"Layers": [node.name for node in nodes]})
        layers = []
        dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
        other_formats = _other_formats(self._engine._model.graph)
        kernels = _kernels(self._engine._model.graph)
        fused = _fused_attention(self._engine)
        for node in (node for node in nodes if node.op_type in kernels):
            int8 = "INT8" in record["flags"] and node.name not in record["pinned"]
            int8 |= record["strongly_typed"] and set(node.input[:2]) <= dequantized
            kind = "Int8" if int8 else "Float"
            kind = other_formats.get(node.input[1], kind)
            tensor = {"Name": node.input[0], "Format/Datatype": kind}
            name = _layer_name(node, context._profile if context else 0)
            layer = {"Name": name, "LayerType": kernels[node.op_type]}
            layer |= {"Inputs": [tensor], "Weights": {"Type": kind, "Count": 1}}
            is_8_5 = VERSION.startswith("8.5")
            notes = metadata(node) + (metadata(fused[node.name]) if node.name in fused else "")
            layers.append(layer if is_8_5 else layer | {"Metadata": notes})
        return json.dumps({"Layers": layers})


class IExecutionContext(Checked):
    def __init__(self, engine, config):
        self._engine, self._shapes, self._addresses, self._allocators = engine, {}, {}, {}
        self.nvtx_verbosity = engine.profiling_verbosity
        strategy = config.__dict__.get("dynamic_shapes_kernel_specialization_strategy")
        is_dynamic = any(-1 in engine.get_tensor_shape(name) for name in engine._inputs)
        is_eager = strategy is not None and strategy.name == "EAGER" and not fault("lazy")
        self._fallback_launches = (
            _FALLBACK_LAUNCHES if IS_RTX and is_dynamic and not is_eager else 0
        )
        if IS_RTX and engine._model.graph.name not in config._cache._graphs:
            compilations.append(engine._model.graph.name)
            config._cache._graphs.add(engine._model.graph.name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if _other_formats(engine._model.graph):  # its optimizer deletes a Relu before an FP8 Q
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(
            (
                _clamped_at_127(engine._model) if fault("clamp") else engine._model
            ).SerializeToString(),
            options,
            disabled_optimizers=["WeightBiasQuantization"],  # TensorRT adds a bias in float
        )
        self._late = {n.output[0] for n in engine._model.graph.node if n.op_type == "NonZero"}
        self._latencies = itertools.cycle(engine._record.get("latencies_ms", [1.0]))
        self._clock = Clock(engine._model)
        self._kernel = driver.Kernel(self._run)
        self._output_shapes, self._profile = None, 0
        self._profiled = None  # the number of runs that the device must finish before a report
        self._layer_times = itertools.cycle(engine._record.get("layer_times_ms", [None]))

    def set_optimization_profile_async(self, profile_index, stream_handle):
        """A profile keeps none of the shapes that were set for another."""
        if fault("profile") or profile_index >= len(self._engine._profiles):
            self._engine._logger.log(real.ILogger.ERROR, "2: OutOfMemory")
            raise RuntimeError("Error in set optimization profile async.")
        self._profile, self._shapes = profile_index, {}
        return True

    def is_stream_capturable(self, stream):
        return not fault("not capturable")

    def set_input_shape(self, name, shape):
        if bounds := self._engine._profiles[self._profile].get("shapes", {}).get(name):
            sizes = zip(bounds[0], shape, bounds[2], strict=True)
            if not all(low <= size <= high for low, size, high in sizes):
                self._engine._logger.log(real.ILogger.ERROR, "3: outside the profile")
                return False
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return bool(memory)

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return True

    def infer_shapes(self):
        engine = self._engine
        if fault("shapes"):
            raise RuntimeError("infer_shapes error code: -1")
        if missing := [name for name in engine._on_host if name not in self._addresses]:
            return missing
        for name in engine._on_host:
            low, _, high = engine._profiles[self._profile]["values"][name]
            if np.any(self._read(name) < low) or np.any(self._read(name) > high):
                engine._logger.log(real.ILogger.ERROR, f"3: {name} is outside the profile")
                raise RuntimeError("infer_shapes error code: -1")
        feed = {
            name: self._read(name)
            if name in engine._on_host
            else np.zeros(self._shapes.get(name) or dimensions(engine._tensors[name]))
            for name in engine._inputs
        }
        try:
            self._output_shapes = {name: v.shape for name, v in self._compute(feed).items()}
        except Exception:
            engine._logger.log(real.ILogger.ERROR, "7: dimensions must be equal")
            self._output_shapes = None
            raise RuntimeError("infer_shapes error code: -1") from None
        return []

    def get_tensor_shape(self, name):
        if self._output_shapes is None:
            raise ValueError("__len__() should return >= 0")
        shape = self._output_shapes[name]
        return real.Dims((shape[0], -1) if name in self._late else shape)

    def execute_async_v3(self, stream_handle):
        assert stream_handle, "the default stream makes TensorRT synchronize"
        capturing = driver.library.double_is_capturing()
        if fault("execute") or (capturing and (self._late or fault("capture"))):
            self._engine._logger.log(real.ILogger.ERROR, "1: Cuda Runtime (the launch failed)")
            return False
        if self._late:  # TensorRT has to wait for the size
            driver.library.double_wait()
            results = self._compute({name: self._read(name) for name in self._engine._inputs})
            for name in self._late:
                array = results[name]
                size = array.size * _numpy_type(self._engine._tensors[name]).itemsize
                self._addresses[name] = allocate_output(
                    self._allocators[name], name, size, array.shape, stream_handle
                )
                if not self._addresses[name]:
                    return False
        latency = self._clock.latency_ms(next(self._latencies), self._profile)
        if self._fallback_launches:
            self._fallback_launches -= 1
            latency *= _FALLBACK_FACTOR
        if self.nvtx_verbosity == real.ProfilingVerbosity.DETAILED and not capturing:
            latency += _DETAILS_COST_MS
        if "profiler" in self.__dict__:
            assert not capturing and self.__dict__.get("enqueue_emits_profile") is False
            latency += _PROFILER_COST_MS
            self._profiled = len(runs) + 1
        return driver.library.double_launch(self._kernel, latency) == 0

    def report_to_profiler(self):
        """The plan's `layer_times_ms` for each run in turn, or else 1 ms among the convolutions."""
        if fault("profiler") or self._profiled is None:
            self._engine._logger.log(real.ILogger.ERROR, "3: no profile was recorded")
            return False
        assert len(runs) >= self._profiled and isinstance(self.profiler, real.IProfiler)
        times = next(self._layer_times)
        if times is None:
            graph = self._engine._model.graph
            nodes = [node for node in graph.node if node.op_type in _kernels(graph)]
            times = [(_layer_name(node, self._profile), 1 / len(nodes)) for node in nodes]
        for name, milliseconds in times:
            report_layer_time(self.profiler, name, milliseconds)
        self._profiled = None
        return True

    def _run(self):
        engine = self._engine
        runs.append(engine._model.graph.name)
        profiles_run.append(self._profile)
        for name, array in self._compute({n: self._read(n) for n in engine._inputs}).items():
            content = array.astype(_numpy_type(engine._tensors[name])).tobytes()
            driver.write_device(self._addresses[name], content)

    def _read(self, name):
        shape, dtype = self._shapes[name], _numpy_type(self._engine._tensors[name])
        address, size = self._addresses[name], math.prod(shape) * dtype.itemsize
        if name in self._engine._on_host:
            assert not driver.library.double_on_device(address, size)
            return np.frombuffer(ctypes.string_at(address, size), dtype).reshape(shape)
        return np.frombuffer(driver.read_device(address, size), dtype).reshape(shape)

    def _compute(self, feed):
        typed = {}
        for name, array in feed.items():
            kind = self._engine._tensors[name].type.tensor_type.elem_type
            typed[name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
        return dict(zip(self._engine._outputs, self._session.run(None, typed), strict=True))
