"""Each command: a call into `trtq.api`, and its result as data and as text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trtq import api
from trtq.errors import CheckError, InputError, TrtqError
from trtq.options import QuantizeOptions
from trtq.report import tables, terminal
from trtq.report.files import write_report
from trtq.report.wording import counted, plain
from trtq.store.report_file import report_beside
from trtq.system.files import as_path, check_outputs


class Printed(NamedTuple):
    result: object  # what --json prints
    text: str
    failure: TrtqError | None = None


def _build(**arguments: Any) -> Printed:
    report = api.build(**arguments)
    parts = [terminal.format_summary(report)]
    if not report.up_to_date:
        timings = filter(None, (report.timing, report.baseline))
        parts += [tables.format_layer_times(each, each.engine) for each in timings if each.layers]
    return Printed(report, "\n\n".join(parts))


def _quantize(**arguments: Any) -> Printed:
    report = api.quantize(**arguments)
    if "config" in arguments:
        from trtq.store.config_file import with_config

        arguments = with_config(Path(arguments["config"]), "quantize", arguments)
    plugins = [str(path) for path in arguments.get("plugins", ())]
    sparsity = arguments.get("sparsity", "disable")
    advice = terminal.format_next_step(report, plugins, sparsity)
    return Printed(report, f"{terminal.format_summary(report)}\n\n{advice}")


def _calibrate(**arguments: Any) -> Printed:
    report = api.calibrate(**arguments)
    return Printed(report, terminal.format_summary(report))


def _qdq_to_dq(model: str, output: str) -> Printed:
    folded = api.qdq_to_dq(model, output)
    text = plain(f"Folded {counted(folded, 'weight')} into codes: {output}")
    return Printed({"model": model, "output": output, "folded": folded}, text)


def _check(model: str, strict: bool = False, **arguments: Any) -> Printed:
    findings = api.check(model, **arguments)
    failing = [finding for finding in findings if strict or finding.severity == "error"]
    problems = counted(len(failing), "problem")
    failure = CheckError(f"{model} fails the check, with {problems}.") if failing else None
    text = tables.format_findings(model, findings)
    if fit := getattr(findings, "dla", None):
        text += f"\nOn DLA: {fit}"
    return Printed(findings, text, failure)


def _compare(**arguments: Any) -> Printed:
    comparison = api.compare(**arguments)
    missed = comparison.missed
    failure = CheckError(f"in {comparison.other}, {missed}.") if missed else None
    return Printed(comparison, tables.format_comparison(comparison), failure)


def _bench(engines: Sequence[str], report: Sequence[str] = (), **arguments: Any) -> Printed:
    paths = QuantizeOptions(report=tuple(map(Path, report))).report
    if paths:
        read = [as_path(engine, "engine") for engine in engines]
        read += [report_beside(engine) for engine in read]
        if "config" in arguments:
            read.append(as_path(arguments["config"], "--config"))
        check_outputs(paths, read)
    timings = api.benchmark(*engines, **arguments)
    for path in paths:
        write_report(timings, path)
    return Printed(timings, tables.format_timings(timings))


def _cache(
    action: str, model: str | None = None, id: str | None = None, **keywords: Any
) -> Printed:
    if action == "use":
        if model is None or id is None:
            raise InputError("give the model and an id: trtq cache use MODEL.onnx ID.")
        entry = api.cache_use(model, id, **keywords)
        return Printed(entry, tables.format_entries([entry]))
    if id is not None:
        raise InputError(f"unexpected argument {id!r}: trtq cache {action} takes only a model.")
    if action == "list":
        entries = api.cache_list(model, **keywords)
        return Printed(entries, tables.format_entries(entries))
    removed = api.cache_prune(model, **keywords)
    return Printed(removed, f"Removed: {', '.join(entry.id for entry in removed) or 'nothing'}")


def _doctor(full: bool = False, **arguments: Any) -> Printed:
    if full:
        from trtq.cli.gpu_check.runner import check_gpu

        checkup = check_gpu(**arguments)
        return Printed(checkup, checkup.text, checkup.failure)

    from trtq.engine.tensorrt.doctor import diagnose

    diagnoses = diagnose()
    return Printed(diagnoses, tables.format_diagnoses(diagnoses))


COMMANDS: dict[str, Callable[..., Printed]] = {
    "build": _build,
    "quantize": _quantize,
    "calibrate": _calibrate,
    "qdq-to-dq": _qdq_to_dq,
    "check": _check,
    "compare": _compare,
    "bench": _bench,
    "cache": _cache,
    "doctor": _doctor,
}
