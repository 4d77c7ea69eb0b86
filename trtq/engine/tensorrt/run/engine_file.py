"""A plan file, and what is known of the TensorRT that built it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from trtq.engine.tensorrt import compat
from trtq.errors import InputError, TrtqError
from trtq.graph.signature import Declared
from trtq.store.engine_header import skip_header
from trtq.store.report_file import read_engine_notes, read_report, report_beside


@dataclass(frozen=True)
class EngineFile:
    """All but the path comes from the report beside the plan, and is None without one."""

    path: Path
    built_by: compat.Backend | None = None
    gpu: str | None = None
    dimensions: Declared | None = None  # an engine does not keep their names

    def backend_name(self, choice: str) -> str:
        """`auto` prefers the backend that built the plan."""
        if choice == "auto" and self.built_by and compat.is_installed(self.built_by.name):
            return self.built_by.name
        return compat.choose(choice)

    def read(self) -> bytes:
        """The plan, without the metadata that Ultralytics puts before it."""
        try:
            with self.path.open("rb") as stream:
                skip_header(stream)
                return stream.read()
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}.") from None

    def known_nodes(self) -> tuple[str, ...]:
        """The model's convolutions and matrix products, if the report is this plan's."""
        report = read_report(report_beside(self.path)) if self.built_by else None
        return tuple(each.name for each in report.layers) if report else ()

    def refusal(self, start: bytes, running: compat.Backend, gpu: str, said: str) -> TrtqError:
        """Why `running` did not load this plan, which begins with `start`."""
        rebuild = "Build it again on this machine with `trtq build`."
        said = f" TensorRT said: {' '.join(said.split())}" if said else ""
        if not re.match(rb"[a-z]trt", start):
            return InputError(
                f"{self.path} is not a TensorRT engine. Give the file that `trtq build` wrote."
            )
        if self.built_by and self.built_by.name != running.name:
            other = f", or pass --backend {self.built_by.name}."
            if not compat.is_installed(self.built_by.name):
                steps = compat.how_to_load_a_plan_of(self.built_by)
                other = f", or install that one and leave out --backend: {steps}" if steps else "."
            return InputError(
                f"{self.path} was built by {self.built_by}, and {running} cannot load it: their "
                f"engines are not interchangeable. Build it again with this backend{other}"
            )
        if re.search("plugin|creator", said, re.IGNORECASE):
            return InputError(
                f"{self.path} needs a plugin that is not loaded. Give its library with "
                f"--staticPlugins, or plugins= in Python.{said}"
            )
        if self.built_by and self.built_by.version != running.version:
            return InputError(
                f"{self.path} was built by {self.built_by}, and this is {running}: an engine only "
                f"loads in the version that built it. {rebuild}{said}"
            )
        if self.gpu and self.gpu != gpu:
            return InputError(f"{self.path} was built for {self.gpu}, not {gpu}. {rebuild}{said}")
        return InputError(
            f"{running} cannot load {self.path}. It is damaged, or was built by another TensorRT "
            f"version, by the other backend (see --backend) or for another GPU. {rebuild}{said}"
        )


def open_engine_file(path: Path) -> EngineFile:
    if not path.is_file():
        raise InputError(f"there is no engine file {path}. Check the path, or run `trtq build`.")
    notes = read_engine_notes(report_beside(path))  # the report is only a hint
    if notes is None or notes.output_bytes not in (None, path.stat().st_size):
        return EngineFile(path)
    built = notes.engine
    if built.backend not in compat.MODULES:
        return EngineFile(path)
    return EngineFile(
        path, compat.Backend(built.backend, built.version), built.gpu, notes.dimensions
    )
