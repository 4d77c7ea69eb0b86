"""What an engine was built from, so that --if-stale can tell whether it still holds.

The key `build` of a fingerprint decides: it covers the graph and the settings that TensorRT is
given. Working that out means planning, so `request` and `cache` cover all that a plan follows from,
and while they are unchanged no plan is made. The other keys say what changed. They are also all
that the first release wrote.

With --tune, `build` covers the default plan and all that the choice among candidates depends on,
and `kept` is the graph that was chosen.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trtq.engine.compiling import shape_values
from trtq.engine.serving.serve import engine_header
from trtq.engine.tensorrt.compat import Backend
from trtq.engine.tensorrt.cuda import gpu_name, why_cannot_run
from trtq.graph.convert import to_proto
from trtq.graph.identity import WeightDigest, content_digest, digest_of_array
from trtq.graph.ir import Graph
from trtq.graph.protos import onnx_type
from trtq.graph.source import ModelSource, metadata_of
from trtq.options import Affects, BuildOptions, declared, given_flags, is_given
from trtq.pipeline.prepare import Prepared
from trtq.pipeline.request import Request
from trtq.pipeline.sources.planned import Source
from trtq.plan.plan import AS_WRITTEN
from trtq.results import FLOAT_PRECISIONS, Report
from trtq.store.cache_folder import entries_of_its_model
from trtq.store.report_file import read_report, report_beside
from trtq.system.files import file_digest
from trtq.targets.target import Target

_CHANGES = {
    "model": "the model",
    "scales": "the scales",
    "options": "the options",
    "tensorrt": "the TensorRT version",
    "gpu": "the GPU",
}
_ENGINE_KEYS = ("engine", "fallback", "tuning")
# The first release hashed these whatever their values. Later options count only when they are
# given, so that adding one makes no engine stale.
_ALWAYS_HASHED = {
    *("implicit", "baseline", "workspace", "builder_optimization_level", "version_compatible"),
    *("hardware_compatibility_level", "use_dla_core", "allow_gpu_fallback"),
    *("method", "fast", "min_sqnr", "exclude", "include", "remainder", "metric", "plan"),
}
_ENGINE_OPTIONS = [
    name for name, option in declared(BuildOptions).items() if option.affects is Affects.ENGINE
]
# These only say where results go, or count through what they resolve to.
_NOT_IN_THE_REQUEST = {
    *("report", "save_plan", "save_onnx", "triton_repo", "triton_name", "triton_version"),
    *("if_stale", "timing_cache", "config", "calib", "metric"),
}


def fingerprint(
    digest: str,
    request: Request,
    options: BuildOptions,
    backend: Backend,
    precision: str,
    target: Target,
) -> dict[str, str]:
    """The same whether the data is given or comes through the cache."""
    scales = request.origin.digest if request.origin else "none"
    if request.table:
        scales = file_digest(request.table)
    settings = _hashed(request.settings, list(asdict(request.settings)))
    if settings["remainder"] == AS_WRITTEN:
        settings["remainder"] = "fp16"  # as the first release had it
    elif request.source is Source.MODEL and settings["remainder"] == "fp16":
        settings["narrowed"] = True
    if precision in FLOAT_PRECISIONS and given_flags(options, "min_sqnr", "metric"):
        engine_goals = {"goals": [request.settings.min_sqnr, request.settings.metric]}
    else:
        engine_goals = {}
    chosen = (
        _hashed(options, _ENGINE_OPTIONS)
        | engine_goals
        | {
            "precision": precision,
            "target": target.name,
            "profile": request.profile,
            "request": None if precision in FLOAT_PRECISIONS else settings,
            "plugins": [file_digest(path) for path in options.plugins],
        }
    )
    if request.asked_interface:
        chosen["interface"] = asdict(request.asked_interface)
    if len(request.profiles) > 1:
        chosen["profiles"] = request.profiles
    return {
        "model": digest,
        "scales": scales,
        "options": digest_of(chosen),
        "tensorrt": str(backend),
        "gpu": gpu_name() or "none",
    }


def _hashed(values: object, names: list[str]) -> dict[str, Any]:
    counted = [name for name in names if name in _ALWAYS_HASHED or is_given(values, name)]
    return {name: getattr(values, name) for name in counted}


def request_digest(source: ModelSource, request: Request, options: BuildOptions) -> str:
    """Of what is in the report or decides it, beyond the keys of `fingerprint`."""
    given = {
        name: getattr(options, name)
        for name in declared(options)
        if name not in _NOT_IN_THE_REQUEST and is_given(options, name)
    }
    origin = asdict(request.origin) if request.origin else None
    measures = request.samples is not None and why_cannot_run() is None
    scales = [request.source.value, request.samples is not None, origin, asdict(request.settings)]
    return digest_of([source.name, metadata_of(source), given, scales, measures])


def entry_digest(entry: Path | None) -> str:
    """Also of the model's other entries in that folder, since a report's warnings name them."""
    if entry is None or not entry.is_file():
        return "none"
    listing = [(file.path.name, file.is_replaced) for file in entries_of_its_model(entry)]
    return digest_of([file_digest(entry), listing])


def build_digest(
    source: ModelSource, request: Request, options: BuildOptions, prepared: Prepared, precision: str
) -> str:
    """Of all that TensorRT is given. A model's metadata counts only where the engine holds it."""
    settings = _hashed(options, _ENGINE_OPTIONS) | {
        "precision": precision,
        "profiles": request.profiles,
        "values": shape_values(source, request),
        "plugins": [file_digest(path) for path in options.plugins],
        "header": engine_header(source, options),
    }
    if not prepared.plan.fp16:  # then it is the builder's flags that bring FP16, if anything does
        settings |= {"pins": prepared.fp32_nodes, "fp32": options.remainder == "fp32"}
    if request.interface:
        settings["interface"] = asdict(request.interface)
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


def stored_report(engine: Path, wanted: dict[str, str], source: ModelSource) -> Report | str:
    """The report beside `engine`, or else why the engine is stale whatever the plan may be."""
    if not engine.is_file():
        return "it does not exist"
    report = read_report(report_beside(engine))
    if report is None or report.engine is None:
        return f"its report {report_beside(engine)} is missing or unreadable"
    if report.fingerprint.get("model") == source.digest:  # earlier releases knew the file's bytes
        report = replace(report, fingerprint=report.fingerprint | {"model": source.content_digest})
    decisive = ("tensorrt", "gpu") if "build" in report.fingerprint else _CHANGES
    if any(report.fingerprint.get(key) != wanted[key] for key in decisive):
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


def is_same_build(stored: Report, planned: Report, digest: str) -> bool:
    """The first release kept no digest of its graph, so there its report's account must agree."""
    if "build" in stored.fingerprint:
        return stored.fingerprint["build"] == digest

    def account(report: Report) -> object:
        quantized = [layer.name for layer in report.layers if layer.precision == "int8"]
        return quantized, {each.tensor: each.clip for each in report.ranges}

    return stored.calibration is None or not planned.ranges or account(stored) == account(planned)
