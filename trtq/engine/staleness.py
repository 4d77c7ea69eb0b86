"""What an engine was built from, so that --if-stale can tell whether it still holds.

The key `build` of a fingerprint decides: it covers the graph and the settings that TensorRT is
given. Working that out means planning, so the other keys cover all that a plan follows from. While
they are unchanged no plan is made, and otherwise they say what changed.

With --tune, `build` covers the default plan and all that the choice among candidates depends on.
`variant` is the key of the variant that became the engine.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trtq.engine.compiling import shape_values
from trtq.engine.serving.ultralytics import engine_header
from trtq.engine.tensorrt.compat import Backend
from trtq.engine.tensorrt.cuda import gpu_name, why_cannot_run
from trtq.graph.convert import to_proto
from trtq.graph.identity import WeightDigest, content_digest, digest_of_array
from trtq.graph.ir import Graph
from trtq.graph.protos import onnx_type
from trtq.graph.source import metadata_of
from trtq.options import Affects, BuildOptions, declared, is_given
from trtq.pipeline.job import BuildJob
from trtq.pipeline.prepare import Prepared
from trtq.results import Report
from trtq.store.cache_folder import entries_of_its_model
from trtq.store.format2 import ALWAYS_HASHED
from trtq.store.report_file import read_report, report_beside
from trtq.system.files import file_digest
from trtq.targets.target import Target
from trtq.version import __version__

_CHANGES = {
    "model": "the model",
    "scales": "the scales",
    "options": "the options",
    "tensorrt": "the TensorRT version",
    "gpu": "the GPU",
}
_ENGINE_KEYS = ("engine", "fallback", "tuning")
_ENGINE_OPTIONS = [
    name for name, option in declared(BuildOptions).items() if option.affects is Affects.ENGINE
]
# These only say where results go, or count through what they resolve to.
_NOT_IN_THE_REQUEST = {
    *("report", "save_plan", "save_onnx", "triton_repo", "triton_name", "triton_version"),
    *("if_stale", "timing_cache", "config", "calib", "metric"),
}


def fingerprint(job: BuildJob, backend: Backend, precision: str, target: Target) -> dict[str, str]:
    """`scales` and `options` are the same whether the data is given or comes through the cache."""
    request, options = job.request, job.options
    scales = request.origin.digest if request.origin else "none"
    chosen = _engine_settings(options) | {
        "precision": precision,
        "target": target.name,
        "profiles": request.profiles,
        "settings": asdict(request.settings),
        "interface": asdict(request.asked_interface),
    }
    return {
        "model": job.model.source.content_digest,
        "scales": file_digest(request.table) if request.table else scales,
        "options": digest_of(chosen),
        "tensorrt": str(backend),
        "gpu": gpu_name() or "none",
        "request": _request_digest(job),
    }


def _engine_settings(options: BuildOptions) -> dict[str, Any]:
    names = [name for name in _ENGINE_OPTIONS if name in ALWAYS_HASHED or is_given(options, name)]
    plugins = [file_digest(path) for path in options.plugins]
    return {name: getattr(options, name) for name in names} | {"plugins": plugins}


def _request_digest(job: BuildJob) -> str:
    """Of all else that is in the report or decides it."""
    source, request, options = job.model.source, job.request, job.options
    given = {
        name: getattr(options, name)
        for name in declared(options)
        if name not in _NOT_IN_THE_REQUEST and is_given(options, name)
    }
    origin = asdict(request.origin) if request.origin else None
    measures = request.samples is not None and why_cannot_run() is None
    scales = [request.source.value, request.samples is not None, origin]
    return digest_of([__version__, source.name, metadata_of(source), given, scales, measures])


def entry_digest(entry: Path | None) -> str:
    """Also of the model's other entries in that folder, since a report's warnings name them."""
    if entry is None or not entry.is_file():
        return "none"
    listing = [(file.path.name, file.is_replaced) for file in entries_of_its_model(entry)]
    return digest_of([file_digest(entry), listing])


def build_digest(job: BuildJob, prepared: Prepared, precision: str) -> str:
    """Of all that TensorRT is given. A model's metadata counts only where the engine holds it."""
    request, options = job.request, job.options
    settings = _engine_settings(options) | {
        "precision": precision,
        "profiles": request.profiles,
        "values": shape_values(job),
        "header": engine_header(job.model.source, options, request.profiles),
    }
    if not prepared.plan.fp16:  # then it is the builder's flags that bring FP16, if anything does
        settings |= {"pins": prepared.fp32_nodes, "fp32": prepared.variant.plan.remainder == "fp32"}
    if prepared.table or prepared.fp16_nodes:
        settings["table"] = [prepared.table, prepared.fp16_nodes]
    if prepared.interface:
        settings["interface"] = asdict(prepared.interface)
    if options.implicit:
        origin = request.origin.digest if request.origin else None
        settings["scales"] = file_digest(request.table) if request.table else origin
    return digest_of([graph_digest(prepared.graph), settings])


def graph_digest(graph: Graph) -> str:
    model, weights = to_proto(graph)
    digests = {
        name: WeightDigest(onnx_type(each.dtype), tuple(each.shape), digest_of_array(each.values))
        for name, each in weights.items()
    }
    return content_digest(model, digests)


def digest_of(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()


def stored_report(engine: Path, wanted: dict[str, str]) -> Report | str:
    """The report beside `engine`, or else why the engine is stale whatever the plan may be."""
    if not engine.is_file():
        return "it does not exist"
    report = read_report(report_beside(engine))
    if report is None or report.engine is None:
        return f"its report {report_beside(engine)} is missing or unreadable"
    if any(report.fingerprint.get(key) != wanted[key] for key in ("tensorrt", "gpu")):
        return what_changed(report, wanted)
    described = {key: value for key, value in report.fingerprint.items() if key in _ENGINE_KEYS}
    if described != engine_keys(engine, report):
        return "the file is not the one that its report describes"
    return report


def engine_keys(engine: Path, report: Report) -> dict[str, str]:
    """A report's fallback and tuning are followed when the engine holds, so they must not have been
    edited."""
    keys = {"engine": file_digest(engine)}
    if report.fallback:
        keys["fallback"] = digest_of(asdict(report.fallback))
    if report.tuning:
        kept = report.tuning.winner
        keys["tuning"] = digest_of([kept.name, kept.precision, list(map(asdict, kept.moves))])
    return keys


def what_changed(stored: Report, wanted: dict[str, str]) -> str:
    changed = [what for key, what in _CHANGES.items() if stored.fingerprint.get(key) != wanted[key]]
    return f"{' and '.join(changed) or 'the plan'} changed"
