"""Getting an engine from TensorRT: the first attempt, the float model's verdict, and the ladder."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trtq.engine import compiling, fallbacks
from trtq.engine.tensorrt.build.builder import Compiled
from trtq.engine.tensorrt.compat import Backend
from trtq.engine.tensorrt.cuda import gpu_name
from trtq.errors import BuildError, TrtqError
from trtq.options import BuildOptions
from trtq.pipeline.model import Model
from trtq.pipeline.prepare import Prepared, measured_anew, require_measured
from trtq.pipeline.request import Request
from trtq.results import Fallback
from trtq.store.fallback_file import BuildKey, find_fallback, write_fallback
from trtq.system.progress import log, warn


class Shipped(NamedTuple):
    """The model that became the engine, with its own accuracy."""

    prepared: Prepared
    compiled: Compiled
    fallback: Fallback | None


@dataclass(frozen=True)
class Attempts:
    """The ONNX files that TensorRT reads go in the folder `scratch`."""

    model: Model
    request: Request
    options: BuildOptions
    backend: Backend
    scratch: Path

    def build_float(self, prepared: Prepared, precision: str, engine: Path) -> Shipped:
        """With no Q/DQ there is no other form to try. TensorRT's own INT8 counts as such."""
        try:
            return Shipped(prepared, self.compile(prepared, precision, engine), None)
        except BuildError as error:
            if precision == "fp32":
                raise
            self._require_float_builds(prepared, error)
            raise BuildError(f"{error} The model builds in FP32.") from None

    def build_quantized(self, usual: Prepared, precision: str, engine: Path) -> Shipped:
        """Starts from the fallback that worked last time, if one was needed."""
        fallback, path = find_fallback(self.request.cache_folders, self.key) or (Fallback(), None)
        prepared = fallbacks.with_fallback(usual, fallback)
        try:
            compiled = self.compile(prepared, precision, engine)
        except BuildError as error:
            self._require_float_builds(usual, error)
            fallback, prepared, compiled = fallbacks.climb(
                usual, fallback, error, lambda each: self.compile(each, precision, engine)
            )
            path = self._remember(fallback)
        if fallback == Fallback():
            return Shipped(prepared, compiled, None)

        change = str(fallback)
        forget = f" To try the usual model again, delete {path}." if path else ""
        warn(f"{self.backend} refused the usual model, and builds it with {change}.{forget}")
        if fallback.fp32_scales or fallback.float_nodes:  # Q+DQ weights have the very same codes
            prepared = measured_anew(self.model, self.request, prepared, self.options, change)
            require_measured(prepared.accuracy, self.options)
        return Shipped(prepared, compiled, fallback)

    @property
    def key(self) -> BuildKey:
        digest, asked = self.model.source.content_digest, self.request.settings.format
        return BuildKey(digest, str(self.backend), gpu_name(), asked)

    def _remember(self, fallback: Fallback) -> Path | None:
        if not self.options.cache:
            return None
        try:
            return write_fallback(self.request.cache_folders[0], self.key, fallback)
        except TrtqError as error:
            warn(f"the next build will have to find this fallback again: {error}")
            return None

    def compile(self, prepared: Prepared, precision: str, engine: Path) -> Compiled:
        return compiling.compile_engine(
            self.model,
            self.request,
            prepared,
            self.options,
            backend=self.backend,
            precision=precision,
            scratch=self.scratch,
            engine=engine,
        )

    def _require_float_builds(self, failed: Prepared, error: BuildError) -> None:
        log.info("Trying the float model, to tell whether quantization is the cause")
        on_the_gpu = replace(
            self.options, implicit=False, use_dla_core=None, allow_gpu_fallback=False
        )
        try:
            replace(self, options=on_the_gpu).compile(
                fallbacks.in_fp32(failed), "fp32", self.scratch / "float.engine"
            )
        except BuildError as refusal:
            log.debug("the float model failed with: %s", refusal)
            raise BuildError(
                f"{error} TensorRT refuses the float model too, so quantization is not the cause."
            ) from None
