"""The builder's process: one path from ONNX to a plan for every backend.

The plan is written and announced before anything is read from it, so that a crash while
inspecting costs only the report.
"""

from __future__ import annotations

import contextlib
import glob
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trtq.engine.tensorrt import api_differences, compat, cuda, lean, remedies
from trtq.engine.tensorrt.build import kernels
from trtq.engine.tensorrt.build.monitor import make_monitor
from trtq.engine.tensorrt.build.network import (
    beyond_dla,
    count_macs,
    engine_tensors,
    input_ranges,
    inputs_of,
    on_one_line,
    parse,
    pin,
    set_scales,
)
from trtq.engine.tensorrt.build.order import BuildOrder
from trtq.engine.tensorrt.build.timing_cache import TimingCache
from trtq.engine.tensorrt.child import Send
from trtq.engine.tensorrt.messages import messages_of
from trtq.engine.tensorrt.shape_values import record_values
from trtq.errors import BuildError, MachineError
from trtq.graph.signature import Profile, ShapeRange
from trtq.store.engine_header import pack_header
from trtq.system.files import write_error
from trtq.system.progress import log


def run_parse(fields: Mapping[str, Any], send: Send) -> str | None:
    return _Build(BuildOrder.from_json(fields), send).complaint


def run_build(fields: Mapping[str, Any], send: Send) -> None:
    """Sends `built` with TensorRT's warnings, `tensors`, `macs`, and `layers` or `unreadable`."""
    build = _Build(BuildOrder.from_json(fields), send)
    if build.complaint is not None:
        other = "a later TensorRT"
        if build.order.backend.name == "rtx":
            other = "mainline TensorRT on a GPU, which reads more than TensorRT-RTX"
        raise BuildError(
            f"{build.order.backend} cannot read the model: {build.complaint}",
            "If the model is valid, export it without that construct, load a plugin for it with "
            f"--staticPlugins, or try {other}.",
        )
    build.inspect(build.compile())


class _Forward(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", record.getMessage())


class _Build:
    """Parses on construction."""

    def __init__(self, order: BuildOrder, send: Send) -> None:
        self.order, self._send = order, send
        if order.verbose:
            log.setLevel(logging.DEBUG)
            log.addHandler(_Forward(send))
        trt, backend = compat.load(order.backend.name)
        self._trt, self._messages = trt, messages_of(trt)
        if order.version_compatible:
            lean.load_lean_wheel()
        api_differences.load_plugins(trt, backend, self._messages.logger, map(Path, order.plugins))
        try:
            self._builder = trt.Builder(self._messages.logger)
        except TypeError:  # how the bindings report a null builder
            raise compat.cannot_start(backend, self._messages.take_errors()) from None
        flags = api_differences.network_flags(trt, backend, order.strongly_typed)
        self._network = self._builder.create_network(flags)
        portable = order.version_compatible or order.hardware_compatibility_level != "none"
        self._parser, self.complaint = parse(
            trt, backend, self._network, self._messages, order.onnx, portable
        )
        self._profiles: list[Profile] = []
        self._beyond_dla: list[str] = []

    def compile(self) -> Any:
        order, messages = self.order, self._messages
        self._profiles = [
            input_ranges(self._network, shapes, order.shape_values)
            for shapes in order.profiles or [{}]
        ]
        sizes = [tensor.name for tensor in inputs_of(self._network) if tensor.is_shape_tensor]
        record_values(
            order.backend, self._network, {name: self._profiles[0][name] for name in sizes}
        )
        with self._polygraphy():
            config = self._configure()
        monitor = (
            make_monitor(self._trt, self._send) if order.backend.has_progress_monitor else None
        )
        if monitor is not None:
            config.progress_monitor = monitor
        cache = TimingCache(Path(order.timing_cache), config) if order.timing_cache else None
        with contextlib.ExitStack() as stack:  # leaving it raises what the calibrator kept
            if order.spool is not None or order.table is not None:
                stack.enter_context(self._attach_calibrator(config))
            messages.take_errors()
            plan = self._builder.build_serialized_network(self._network, config)
        if plan is None:
            reason = on_one_line(messages.take_errors()) or "it gave no reason"
            if "unable to load library" in reason.lower():
                raise MachineError(
                    f"{order.backend} lacks one of its own libraries: {reason}\nReinstall it: "
                    f"{remedies.reinstall(order.backend.name, cuda.ask_driver())}"
                )
            memory = "workspace" in reason.lower() or "memory" in reason.lower()
            remedy = (
                "Raise --workspace, free the GPU, or lower --max-shapes."
                if memory
                else "Check that the model accepts the min, opt and max shapes; -v shows the log."
            )
            if self._beyond_dla and not order.gpu_fallback:
                remedy = (
                    f"DLA cannot run {self._beyond_dla[0]!r}. Add --allowGPUFallback; "
                    "`trtq check --dla` lists such nodes."
                )
            raise BuildError(f"{order.backend} could not build the engine: {reason}", remedy)
        try:
            with open(order.output, "wb") as file:
                file.write(pack_header(order.header) if order.header else b"")
                file.write(memoryview(plan))
        except OSError as error:
            raise write_error(Path(order.output).parent, error) from None
        self._send("built", list(messages.warnings))
        if cache is not None:
            cache.save()
            self._send("warnings", cache.warnings)
        return plan

    def inspect(self, plan: Any) -> None:
        try:
            self._send("tensors", list(map(asdict, engine_tensors(self._network, self._profiles))))
            macs = count_macs(self._trt, self.order.backend, self._network, self._profiles[0])
            self._send("macs", macs)
            listed = self._kernels(plan)
            precisions = kernels.node_precisions(listed, macs)
            self._send("layers", [precisions, kernels.reformatted_nodes(listed, macs)])
        except Exception as error:  # the engine is good whatever became of its description
            self._send("unreadable", str(error))

    @contextlib.contextmanager
    def _polygraphy(self) -> Iterator[None]:
        """Silence Polygraphy, and explain a configuration that TensorRT refuses."""
        from polygraphy.exception import PolygraphyException
        from polygraphy.logger import G_LOGGER

        G_LOGGER.module_severity = G_LOGGER.CRITICAL
        try:
            yield
        except (PolygraphyException, RuntimeError, ValueError) as error:
            reason = on_one_line(self._messages.take_errors()) or str(error).split("\n")[0]
            raise BuildError(
                f"{self.order.backend} refuses the build's settings: {reason}",
                "Check that the shapes fit the inputs, with min <= opt <= max in each dimension.",
            ) from None

    def _configure(self) -> Any:
        from polygraphy.backend.trt import CreateConfig

        trt, order = self._trt, self.order
        if order.dla_core is not None and order.dla_core >= self._builder.num_DLA_cores:
            raise MachineError(
                f"--useDLACore={order.dla_core}: this machine has {self._builder.num_DLA_cores} "
                "DLA cores, numbered from 0. Drop the flag to build for the GPU."
            )
        constraints = None
        if pin(trt, order.backend, self._network, set(order.fp32_nodes), trt.float32):
            constraints = "obey" if order.dla_core is None else "prefer"
        if pin(trt, order.backend, self._network, set(order.fp16_nodes), trt.float16):
            constraints = "prefer"  # some layers have no FP16 kernel
        if order.scales:
            set_scales(self._network, order.scales)
        pools = None
        if order.workspace_bytes is not None:
            pools = {trt.MemoryPoolType.WORKSPACE: order.workspace_bytes}
        hardware = None
        if order.hardware_compatibility_level == "ampere+":
            hardware = trt.HardwareCompatibilityLevel.AMPERE_PLUS
        elif order.hardware_compatibility_level != "none":
            hardware = trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY
        config = CreateConfig(
            tf32=True,  # TensorRT's default, which Polygraphy turns off
            int8=order.int8_flag,
            fp16=order.fp16_flag,
            sparse_weights=order.sparse_weights,
            profiles=[_profile(ranges) for ranges in self._profiles],
            precision_constraints=constraints,
            memory_pool_limits=pools,
            profiling_verbosity=trt.ProfilingVerbosity.DETAILED,
            builder_optimization_level=order.optimization_level,
            hardware_compatibility_level=hardware,
            version_compatible=order.version_compatible,
            use_dla=order.dla_core is not None,
            allow_gpu_fallback=order.gpu_fallback,
        )(self._builder, self._network)
        if order.dla_core is not None:
            config.DLA_core = order.dla_core
            self._beyond_dla = beyond_dla(order.backend, self._network, config)
            self._send("not on DLA", self._beyond_dla)
        if order.capabilities:
            self._send(
                "capabilities", api_differences.name_capabilities(trt, config, order.capabilities)
            )
        return config

    def _attach_calibrator(self, config: Any) -> Any:
        """TensorRT calibrates at one shape: the samples', whatever the engine's opt shape is."""
        from trtq.engine.tensorrt.implicit.calibrator import calibrator_for_build
        from trtq.engine.tensorrt.implicit.spool import SpooledRuns

        spool = (
            None if self.order.spool is None else SpooledRuns(Path(self.order.spool), self._send)
        )
        calibrator = calibrator_for_build(spool, self.order.table)
        config.int8_calibrator = calibrator
        fixed = {}
        for tensor in inputs_of(self._network):
            shape = self._profiles[0][tensor.name].opt
            if spool is not None and not tensor.is_shape_tensor:
                shape = spool.shapes[tensor.name]
            fixed[tensor.name] = ShapeRange(shape, shape, shape)
        if self.order.profiles or self.order.shape_values:
            config.set_calibration_profile(_profile(fixed).to_trt(self._builder, self._network))
        return calibrator

    def _kernels(self, plan: Any) -> list[kernels.Kernel]:
        trt, backend, messages = self._trt, self.order.backend, self._messages
        if backend.logs_its_layers and messages.layer_list is not None:
            return kernels.kernels_from_log(messages.layer_list)
        runtime = api_differences.create_runtime(trt, backend, messages.logger)
        if self.order.dla_core is not None:
            runtime.DLA_core = self.order.dla_core
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise ValueError(f"the plan does not load here: {messages.take_errors()}")
        inspector = engine.create_engine_inspector()
        # With dynamic shapes the inspector names no types until it has a context with a shape.
        context = engine.create_execution_context() if self.order.profiles else None
        if context is not None:
            first = self.order.profiles[0]
            for name in first.keys() & self._profiles[0].keys():
                context.set_input_shape(name, first[name].opt)
            with contextlib.suppress(RuntimeError):  # it rejects the shapes: read without them
                if not context.infer_shapes():
                    inspector.execution_context = context
        text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        del inspector, context, engine  # each must go before what made it
        return kernels.kernels_from_inspector(text)


def _profile(ranges: Profile) -> Any:
    from polygraphy.backend.trt import Profile as PolygraphyProfile

    profile = PolygraphyProfile()
    for name, bounds in ranges.items():
        profile.add(glob.escape(name), *bounds)  # Polygraphy reads names as patterns
    return profile
