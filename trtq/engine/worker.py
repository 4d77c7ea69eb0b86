"""The builder's process: one path from ONNX to a plan for every backend.

The plan is written and announced before anything is read from it, so that a crash while
inspecting costs only the report.
"""

from __future__ import annotations

import contextlib
import glob
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trtq.engine import compat, kernels
from trtq.engine.child import Send
from trtq.engine.job import Job
from trtq.engine.monitor import make_monitor
from trtq.engine.network import count_macs, input_ranges, inputs_of, parse, pin_to_fp32
from trtq.engine.timing_cache import TimingCache
from trtq.errors import BuildError, MachineError
from trtq.files import write_error
from trtq.progress import log
from trtq.runtime.engine_log import messages_of
from trtq.signature import Profile, ShapeRange


def run_parse(fields: Mapping[str, Any], send: Send) -> str | None:
    return _Build(Job.from_json(fields), send).complaint


def run_build(fields: Mapping[str, Any], send: Send) -> None:
    """Sends `built` with TensorRT's warnings, then `macs`, then `layers` or `unreadable`."""
    build = _Build(Job.from_json(fields), send)
    if build.complaint is not None:
        raise BuildError(
            f"{build.job.backend} cannot read the model: {build.complaint}\n"
            "If the model is valid, export it without that construct, load a plugin for it with "
            "--staticPlugins, or try another TensorRT: mainline reads more than TensorRT-RTX."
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

    def __init__(self, job: Job, send: Send) -> None:
        self.job, self._send = job, send
        if job.verbose:
            log.setLevel(logging.DEBUG)
            log.addHandler(_Forward(send))
        trt, backend = compat.load(job.backend.name)
        self._trt, self._messages = trt, messages_of(trt)
        compat.load_plugins(trt, backend, self._messages.logger, map(Path, job.plugins))
        try:
            self._builder = trt.Builder(self._messages.logger)
        except TypeError:  # how the bindings report a null builder
            raise MachineError(
                f"{backend} cannot start: {self._messages.take_errors() or 'it gave no reason'}\n"
                "The driver may be older than its CUDA version. Run `trtq doctor`."
            ) from None
        flags = compat.network_flags(trt, backend, job.strongly_typed)
        self._network = self._builder.create_network(flags)
        portable = job.version_compatible or job.hardware_compatibility_level != "none"
        self._parser, self.complaint = parse(
            trt, backend, self._network, self._messages, job.onnx, portable
        )
        self._ranges: Profile = {}

    def compile(self) -> Any:
        job, messages = self.job, self._messages
        self._ranges = input_ranges(self._network, job.profile, job.shape_values)
        with self._polygraphy():
            config = self._configure()
        monitor = make_monitor(self._trt, self._send) if job.backend.has_progress_monitor else None
        if monitor is not None:
            config.progress_monitor = monitor
        cache = TimingCache(Path(job.timing_cache), config) if job.timing_cache else None
        with contextlib.ExitStack() as stack:  # leaving it raises what the calibrator kept
            if job.spool is not None or job.table is not None:
                stack.enter_context(self._attach_calibrator(config))
            messages.take_errors()
            plan = self._builder.build_serialized_network(self._network, config)
        if plan is None:
            reason = messages.take_errors() or "it gave no reason"
            memory = "workspace" in reason.lower() or "memory" in reason.lower()
            remedy = (
                "Raise --workspace, free the GPU, or lower --max-shapes."
                if memory
                else "Check that the model accepts the min, opt and max shapes; -v shows the log."
            )
            raise BuildError(f"{job.backend} could not build the engine: {reason}\n{remedy}")
        try:
            Path(job.output).write_bytes(memoryview(plan))
        except OSError as error:
            raise write_error(Path(job.output).parent, error) from None
        self._send("built", list(messages.warnings))
        if cache is not None:
            cache.save()
            self._send("warnings", cache.warnings)
        return plan

    def inspect(self, plan: Any) -> None:
        try:
            macs = count_macs(self._trt, self.job.backend, self._network, self._ranges)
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
            reason = self._messages.take_errors() or str(error).split("\n")[0]
            raise BuildError(
                f"{self.job.backend} refuses the build's settings: {reason}\n"
                "Check that the shapes fit the inputs, with min <= opt <= max in each dimension."
            ) from None

    def _configure(self) -> Any:
        from polygraphy.backend.trt import CreateConfig

        trt, job = self._trt, self.job
        if job.dla_core is not None and job.dla_core >= self._builder.num_DLA_cores:
            raise MachineError(
                f"--useDLACore={job.dla_core}: this machine has {self._builder.num_DLA_cores} DLA "
                "cores, numbered from 0. Drop the flag to build for the GPU."
            )
        constraints = None
        if pin_to_fp32(trt, job.backend, self._network, set(job.fp32_nodes)):
            constraints = "obey" if job.dla_core is None else "prefer"
        pools = None
        if job.workspace_bytes is not None:
            pools = {trt.MemoryPoolType.WORKSPACE: job.workspace_bytes}
        hardware = None
        if job.hardware_compatibility_level == "ampere+":
            hardware = trt.HardwareCompatibilityLevel.AMPERE_PLUS
        elif job.hardware_compatibility_level != "none":
            hardware = trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY
        config = CreateConfig(
            tf32=True,  # TensorRT's default, which Polygraphy turns off
            int8=job.int8_flag,
            fp16=job.fp16_flag,
            profiles=[_profile(self._ranges)],
            precision_constraints=constraints,
            memory_pool_limits=pools,
            profiling_verbosity=trt.ProfilingVerbosity.DETAILED,
            builder_optimization_level=job.optimization_level,
            hardware_compatibility_level=hardware,
            version_compatible=job.version_compatible,
            use_dla=job.dla_core is not None,
            allow_gpu_fallback=job.gpu_fallback,
        )(self._builder, self._network)
        if job.dla_core is not None:
            config.DLA_core = job.dla_core
        return config

    def _attach_calibrator(self, config: Any) -> Any:
        """TensorRT calibrates at one shape: the samples', whatever the engine's opt shape is."""
        from trtq.engine.calibrator import calibrator_for_build
        from trtq.engine.spool import Spool

        spool = None if self.job.spool is None else Spool(Path(self.job.spool), self._send)
        calibrator = calibrator_for_build(spool, self.job.table)
        config.int8_calibrator = calibrator
        fixed = {}
        for tensor in inputs_of(self._network):
            shape = self._ranges[tensor.name].opt
            if spool is not None and not tensor.is_shape_tensor:
                shape = spool.shapes[tensor.name]
            fixed[tensor.name] = ShapeRange(shape, shape, shape)
        if self.job.profile or self.job.shape_values:
            config.set_calibration_profile(_profile(fixed).to_trt(self._builder, self._network))
        return calibrator

    def _kernels(self, plan: Any) -> list[kernels.Kernel]:
        trt, backend, messages = self._trt, self.job.backend, self._messages
        if backend.logs_its_layers and messages.layer_list is not None:
            return kernels.kernels_from_log(messages.layer_list)
        runtime = compat.create_runtime(trt, backend, messages.logger)
        if self.job.dla_core is not None:
            runtime.DLA_core = self.job.dla_core
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise ValueError(f"the plan does not load here: {messages.take_errors()}")
        inspector = engine.create_engine_inspector()
        # With dynamic shapes the inspector names no types until it has a context with a shape.
        context = engine.create_execution_context() if self.job.profile else None
        if context is not None:
            for name in self.job.profile.keys() & self._ranges.keys():
                context.set_input_shape(name, self.job.profile[name].opt)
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
