"""Getting an engine from TensorRT: the first attempt, the float model's verdict, the fallbacks."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trtq.engine import compiling, fallbacks
from trtq.engine.tensorrt.build.builder import Compiled
from trtq.engine.tensorrt.compat import Backend
from trtq.engine.tensorrt.cuda import gpu_name
from trtq.errors import BuildError, TrtqError
from trtq.pipeline.job import BuildJob
from trtq.pipeline.prepare import Prepared
from trtq.results import Fallback
from trtq.store.remembered import BuildKey, find_fallback, write_fallback
from trtq.system.files import write_error
from trtq.system.progress import log, warn


class Built(NamedTuple):
    """The model that became the engine."""

    prepared: Prepared
    compiled: Compiled
    fallback: Fallback | None


@dataclass(frozen=True)
class Attempts:
    """The ONNX files that TensorRT reads go in the folder `scratch`."""

    job: BuildJob
    backend: Backend
    scratch: Path

    def build_float(self, prepared: Prepared, precision: str, engine: Path) -> Built:
        """With no Q/DQ there is no other form to try. TensorRT's own INT8 counts as such."""
        try:
            return Built(prepared, self.compile(prepared, precision, engine), None)
        except BuildError as error:
            if precision == "fp32":
                raise
            self._require_float_builds(prepared, error)
            raise BuildError(f"{error} The model builds in FP32.") from None

    def build_quantized(self, usual: Prepared, precision: str, engine: Path) -> Built:
        """Starts from the fallback that worked last time, if one was needed."""
        job = self.job
        fallback, path = find_fallback(job.request.cache_folders, self.key) or (Fallback(), None)
        prepared = fallbacks.with_fallback(job, usual, fallback)
        try:
            compiled = self.compile(prepared, precision, engine)
        except BuildError as error:
            self._require_float_builds(usual, error)
            fallback, prepared, compiled = fallbacks.climb(
                job, usual, fallback, error, lambda each: self.compile(each, precision, engine)
            )
            path = self._remember(fallback)
        if path is None and fallback == Fallback() and fallbacks.overruled(prepared, compiled):
            fallback, prepared, compiled = fallbacks.as_the_compiler_runs_it(
                job, usual, compiled, lambda each: self._compile_over(each, precision, engine)
            )
            path = self._remember(fallback) if fallback != Fallback() else None
        if fallback == Fallback():
            return Built(prepared, compiled, None)
        forget = f" To try the usual model again, delete {path}." if path else ""
        warn(f"{self.backend} {fallback.cause}, and builds it with {fallback}.{forget}")
        return Built(prepared, compiled, fallback)

    @property
    def key(self) -> BuildKey:
        digest, asked = self.job.model.source.content_digest, self.job.request.settings.format
        return BuildKey(digest, str(self.backend), gpu_name(), asked)

    def _remember(self, fallback: Fallback) -> Path | None:
        if not self.job.options.cache:
            return None
        try:
            return write_fallback(self.job.request.cache_folders[0], self.key, fallback)
        except TrtqError as error:
            warn(f"the next build will have to find this fallback again: {error}")
            return None

    def compile(self, prepared: Prepared, precision: str, engine: Path) -> Compiled:
        return compiling.compile_engine(
            self.job,
            prepared,
            backend=self.backend,
            precision=precision,
            scratch=self.scratch,
            engine=engine,
        )

    def _compile_over(self, prepared: Prepared, precision: str, engine: Path) -> Compiled:
        """`engine` stays as it is if this fails."""
        compiled = self.compile(prepared, precision, self.scratch / "another.engine")
        try:
            shutil.copyfile(self.scratch / "another.engine", engine)
        except OSError as error:
            raise write_error(engine, error) from None
        return compiled

    def _require_float_builds(self, failed: Prepared, error: BuildError) -> None:
        log.info("Trying the float model, to tell whether quantization is the cause")
        on_the_gpu = replace(
            self.job.options,
            implicit=False,
            as_table=False,
            dla=False,
            use_dla_core=None,
            allow_gpu_fallback=False,
        )
        try:
            replace(self, job=replace(self.job, options=on_the_gpu)).compile(
                fallbacks.in_fp32(self.job, failed), "fp32", self.scratch / "float.engine"
            )
        except BuildError as refusal:
            log.debug("the float model failed with: %s", refusal)
            raise BuildError(
                f"{error} TensorRT refuses the float model too, so quantization is not the cause."
            ) from None
