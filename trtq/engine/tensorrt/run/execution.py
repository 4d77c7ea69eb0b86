"""A loaded engine with its buffers and stream, run one step at a time: bind, upload, enqueue,
download. `Engine` takes the steps together, and the benchmark times them apart.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtq.engine.tensorrt import api_differences, compat, cuda
from trtq.engine.tensorrt.data_types import NUMPY_NAMES
from trtq.engine.tensorrt.messages import messages_of
from trtq.engine.tensorrt.run.contexts import ContextMaker
from trtq.engine.tensorrt.run.cuda_memory import Buffer, Gpu, copy_into
from trtq.engine.tensorrt.run.engine_file import EngineFile
from trtq.engine.tensorrt.shape_values import read_values
from trtq.errors import BuildError, InputError, MachineError
from trtq.graph.signature import Array, Feed, Profile, Shape, ShapeRange, TensorSpec, covers
from trtq.options import BenchOptions
from trtq.targets.format_support import RTX_CARDS


class Execution:
    """Every method but `close` needs `gpu.current()`.

    Each of `profiles` holds the shapes of the dynamic inputs, and the values of those
    `shape_tensors` whose bounds the engine tells. `profile` is the number of the one in use.
    """

    def __init__(
        self, plan: EngineFile, gpu: Gpu, options: BenchOptions, *, for_timing: bool
    ) -> None:
        trt, backend = compat.load(plan.backend_name(options.backend))
        self.path, self.gpu, self.profile = plan.path, gpu, 0
        self._trt, self._backend, self._messages = trt, backend, messages_of(trt)
        self._maker = ContextMaker(trt, backend, gpu.name, for_timing=for_timing)
        self._buffers: dict[str, Buffer] = {}
        self._bound: dict[str, Shape] = {}
        self._late: set[str] = set()  # outputs whose shape only the run decides
        self._failure: BaseException | None = None
        self._runtime: Any = None
        self._engine: Any = None
        self._context: Any = None
        self._allocator: Any = None
        self._profiler: Any = None
        self._layer_times: list[tuple[str, float]] = []
        self.stream: Any = None
        try:
            api_differences.load_plugins(trt, backend, self._messages.logger, options.plugins)
            self._load(plan, backend, options.use_dla_core)
            self._describe(backend)
            self.stream = gpu.api.stream()
        except BaseException:
            self.close()
            raise

    @property
    def can_be_captured(self) -> bool:
        """In a CUDA graph, with the shapes that are bound. A late shape needs a wait."""
        if self._late:
            return False
        return api_differences.can_capture(self._backend, self._context, self.stream.handle)

    def best_profile(self, sizes: Mapping[str, Shape], only: int | None = None) -> int:
        """Of the profiles that take these shapes, or values, the one whose opt is nearest."""
        numbers = range(len(self.profiles)) if only is None else [only]
        outside, distances = {}, {}
        for number in numbers:
            ranges = {name: each for name, each in self.profiles[number].items() if name in sizes}
            missed = [name for name, each in ranges.items() if not covers(each, sizes[name])]
            if missed:
                outside[number] = missed[0]
            else:
                distances[number] = sum(math.dist(ranges[n].opt, sizes[n]) for n in ranges)
        if not distances:
            raise self._outside(outside, sizes)
        return min(distances, key=distances.__getitem__)

    def bind(self, feed: Mapping[str, Any], profile: int | None = None) -> None:
        """Check `feed`, choose its profile, copy it to pinned memory, and size the outputs."""
        names = [spec.name for spec in self.inputs]
        if not isinstance(feed, Mapping) or set(feed) != set(names):
            given = list(feed) if isinstance(feed, Mapping) else f"a {type(feed).__name__}"
            raise InputError(f"{self.path} takes a dict of arrays named {names}, and got {given}.")
        self._messages.take_errors()
        arrays = {spec.name: self._checked(spec, feed[spec.name]) for spec in self.inputs}
        sizes = {
            name: tuple(values.ravel().tolist()) if name in self.shape_tensors else values.shape
            for name, values in arrays.items()
        }
        self._use_profile(self.best_profile(sizes, profile))
        for spec in self.inputs:
            values = arrays[spec.name]
            copy_into(self._place(spec, values.shape), values, spec.name)
            if not self._context.set_input_shape(spec.name, values.shape):
                raise self._rejected()
        try:
            unspecified = self._context.infer_shapes()
        except RuntimeError:  # the inputs contradict each other
            raise self._rejected() from None
        if unspecified:
            raise self._rejected()
        for spec in self.outputs:
            shape = self._output_shape(spec.name)
            if spec.name in self._late or min(shape, default=0) < 0:
                self._allocate_late(spec.name)
            else:
                self._place(spec, shape)

    def upload(self) -> None:
        for spec in self.inputs:
            if spec.name not in self._on_host:
                self._buffers[spec.name].upload(self.stream)

    def enqueue(self) -> None:
        started = self._context.execute_async_v3(self.stream.handle)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        if not started:
            raise BuildError(
                f"running {self.path} failed: {self._messages.take_errors() or 'no reason given'}\n"
                "Check the inputs' shapes and values, and the GPU's free memory."
            )

    def download(self) -> Feed:
        """Views of pinned memory, valid once the stream is done and until the next `bind`."""
        views = {}
        for spec in self.outputs:
            buffer = self._buffers[spec.name]
            views[spec.name] = buffer.view(spec.dtype, self._bound[spec.name])
            if spec.name not in self._on_host:
                buffer.download(self.stream)
        return views

    def run_profiled(self) -> list[tuple[str, float]]:
        """Run once, and return each layer's name and milliseconds. Later runs stay slowed."""
        if self._profiler is None:
            self._profiler = self._make_profiler()
            self._context.profiler = self._profiler
            self._context.enqueue_emits_profile = False  # as trtexec: then a failure is told
        self._layer_times.clear()
        self._messages.take_errors()
        try:
            self.enqueue()
        finally:
            self.stream.synchronize()
        if not self._context.report_to_profiler():
            raise BuildError(
                f"TensorRT cannot time the layers of {self.path}: "
                f"{self._messages.take_errors() or 'no reason given'}\nDrop --layers."
            )
        return list(self._layer_times)

    def layer_information(self) -> str:
        """The inspector's JSON, for the profile and the shapes that are bound."""
        inspector = self._engine.create_engine_inspector()
        if inspector is None:
            raise ValueError(f"there is no inspector: {self._messages.take_errors()}")
        try:
            inspector.execution_context = self._context
            return str(inspector.get_engine_information(self._trt.LayerInformationFormat.JSON))
        finally:
            del inspector  # it must go before the engine, even if a traceback holds this frame

    def close(self) -> None:
        if self._runtime is None:
            return
        with self.gpu.current():
            # In this order: each object must go before the one that made it.
            self._context = self._allocator = self._profiler = None
            self._maker.close()
            self._engine = None
            self._runtime = self.stream = None
            for buffer in self._buffers.values():
                buffer.free()

    def _load(self, plan: EngineFile, backend: compat.Backend, dla_core: int | None) -> None:
        messages = self._messages
        messages.take_errors()
        try:
            self._runtime = api_differences.create_runtime(self._trt, backend, messages.logger)
        except TypeError:  # how the bindings report a null runtime
            raise compat.cannot_start(backend, messages.take_errors()) from None
        if dla_core is not None:
            cores = self._runtime.num_DLA_cores
            if dla_core >= cores:
                raise MachineError(
                    f"--useDLACore={dla_core}: this machine has {cores} DLA cores, numbered from "
                    "0. Drop the flag to run on the GPU."
                )
            self._runtime.DLA_core = dla_core
        content = plan.read()
        self._engine = self._runtime.deserialize_cuda_engine(content) if content else None
        if self._engine is not None:
            self._context = self._maker.make(self._engine)
        if self._context is None:
            said = messages.take_errors()
            _require_rtx_runs_here(backend)
            if self._engine is None and "outofmemory" not in said.lower().replace(" ", ""):
                raise plan.refusal(content[:4], backend, self.gpu.name, said)
            raise MachineError(
                f"{self.gpu.name} cannot hold {self.path}: {said}\nFree GPU memory, or build it "
                "with smaller --max-shapes."
            )

    def _describe(self, backend: compat.Backend) -> None:
        trt, engine = self._trt, self._engine
        inputs: list[TensorSpec] = []
        outputs: list[TensorSpec] = []
        self.profiles: list[Profile] = [{} for _ in range(engine.num_optimization_profiles)]
        self.shape_tensors: set[str] = set()
        self._on_host: set[str] = set()
        for index in range(engine.num_io_tensors):
            name = engine.get_tensor_name(index)
            kind, layout = engine.get_tensor_dtype(name).name, engine.get_tensor_format(name)
            if kind not in NUMPY_NAMES or layout != trt.TensorFormat.LINEAR:
                raise InputError(
                    f"{self.path}: {name!r} is {kind} in the layout {layout.name}, which no NumPy "
                    "array matches. Build the engine with plain inputs and outputs."
                )
            shape = tuple("?" if size < 0 else size for size in engine.get_tensor_shape(name))
            spec = TensorSpec(name, _numpy_type(kind), shape)
            self._buffers[name] = Buffer(self.gpu)
            if engine.get_tensor_location(name) == trt.TensorLocation.HOST:
                self._on_host.add(name)
            if engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT:
                outputs.append(spec)
                continue
            inputs.append(spec)
            if engine.is_shape_inference_io(name):
                self.shape_tensors.add(name)
            for number, profile in enumerate(self.profiles):
                if name in self.shape_tensors:
                    if values := read_values(backend, engine, name, number):
                        profile[name] = values
                elif spec.is_dynamic:
                    bounds = engine.get_tensor_profile_shape(name, number)
                    profile[name] = ShapeRange(*map(tuple, bounds))
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)

    def _checked(self, spec: TensorSpec, given: Any) -> Array:
        where = f"input {spec.name!r} of {self.path}"
        try:
            values = np.asarray(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{where} must be an array in host memory: {error}") from None
        kinds = "b" if spec.dtype.kind == "b" else "biu" if spec.dtype.kind in "iu" else "biuf"
        fits = values.dtype == spec.dtype or values.dtype.kind in kinds
        if not fits or not spec.accepts(values.shape):
            raise InputError(f"{where} is {spec}, and got {values.dtype} {list(values.shape)}.")
        return values

    def _outside(self, missed: Mapping[int, str], sizes: Mapping[str, Shape]) -> InputError:
        """`missed` has, for each profile tried, an input that lies outside it."""
        parts = []
        for number, name in missed.items():
            bounds = self.profiles[number][name]
            what = "values" if name in self.shape_tensors else "shapes"
            where = f"in profile {number}, " if len(self.profiles) > 1 else ""
            parts.append(
                f"{where}input {name!r} of {self.path} takes {what} from {list(bounds.min)} to "
                f"{list(bounds.max)}, and got {list(sizes[name])}"
            )
        return InputError(
            f"{'; '.join(parts)}. Build the engine with wider --min-shapes and --max-shapes, or "
            "--dims."
        )

    def _use_profile(self, number: int) -> None:
        """The switch is queued on the stream that runs the engine, so it needs no wait."""
        if number == self.profile:
            return
        try:
            self._context.set_optimization_profile_async(number, self.stream.handle)
        except RuntimeError:
            raise BuildError(
                f"{self.path} cannot switch to its profile {number}: "
                f"{self._messages.take_errors() or 'no reason given'}\nCheck the GPU's free memory."
            ) from None
        self.profile = number

    def _place(self, spec: TensorSpec, shape: Shape) -> Array:
        buffer = self._buffers[spec.name]
        buffer.reserve(math.prod(shape) * spec.dtype.itemsize)
        address = buffer.host_address if spec.name in self._on_host else buffer.device_address
        if not self._context.set_tensor_address(spec.name, address):
            raise self._rejected()
        self._bound[spec.name] = shape
        return buffer.view(spec.dtype, shape)

    def _output_shape(self, name: str) -> Shape:
        try:
            return tuple(self._context.get_tensor_shape(name))
        except ValueError:  # a length of -1: the inputs contradict each other
            raise self._rejected() from None

    def _rejected(self) -> InputError:
        said = " ".join(self._messages.take_errors().split()).rstrip(".")
        return InputError(
            f"{self.path} rejects these inputs: {said}. "
            "Check that their shapes agree with each other."
        )

    def _allocate_late(self, name: str) -> None:
        if name not in self._late:
            self._allocator = self._allocator or self._make_allocator()
            self._context.set_output_allocator(name, self._allocator)
            self._late.add(name)

    def _make_allocator(self) -> Any:
        execution, trt = self, self._trt

        def reallocate(name: str, size: int, alignment: int) -> int:
            buffer = execution._buffers[name]
            try:
                buffer.reserve(size, max(alignment, 1))
            except BaseException as error:  # TensorRT would swallow it
                execution._failure = error
                return 0
            return buffer.host_address if name in execution._on_host else buffer.device_address

        class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined]
            def reallocate_output(
                self, tensor_name: str, memory: int, size: int, alignment: int
            ) -> int:
                return reallocate(tensor_name, size, alignment)

            def reallocate_output_async(
                self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
            ) -> int:
                return reallocate(tensor_name, size, alignment)

            def notify_shape(self, tensor_name: str, shape: Any) -> None:
                execution._bound[tensor_name] = tuple(shape)

        return Allocator()

    def _make_profiler(self) -> Any:
        trt, times = self._trt, self._layer_times

        class Profiler(trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times.append((layer_name, ms))

        return Profiler()


def _require_rtx_runs_here(backend: compat.Backend) -> None:
    """Building again would not help on a GPU that TensorRT-RTX cannot be told of."""
    driver = cuda.ask_driver()
    if backend.name == "rtx" and driver.capability and driver.capability < min(RTX_CARDS):
        raise MachineError(
            f"{backend} runs engines on Turing and later GPUs, and this is {driver.gpu}. Run the "
            "engine on one of those, or build it here with mainline TensorRT."
        )


def _numpy_type(kind: str) -> np.dtype[Any]:
    import ml_dtypes  # onnx depends on it

    name = NUMPY_NAMES[kind]
    return np.dtype(getattr(ml_dtypes, name, name))
