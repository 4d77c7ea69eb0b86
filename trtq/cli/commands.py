"""Each command: a call into `trtq.api`, and its result as data and as text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trtq import api
from trtq.errors import CheckError, InputError
from trtq.files import check_outputs
from trtq.options import QuantizeOptions
from trtq.report import tables, terminal
from trtq.report.files import write_report
from trtq.report.wording import counted, plain


class Outcome(NamedTuple):
    result: object  # what --json prints
    text: str
    failure: CheckError | None = None


def _build(**arguments: Any) -> Outcome:
    report = api.build(**arguments)
    return Outcome(report, terminal.format_summary(report))


def _quantize(**arguments: Any) -> Outcome:
    report = api.quantize(**arguments)
    advice = terminal.format_next_step(report, arguments.get("remainder"))
    return Outcome(report, f"{terminal.format_summary(report)}\n\n{advice}")


def _calibrate(**arguments: Any) -> Outcome:
    if "table_version" in arguments and "export_table" not in arguments:
        raise InputError("--table-version is the version for --export-table FILE. Give both.")
    report = api.calibrate(**arguments)
    return Outcome(report, terminal.format_summary(report))


def _qdq_to_dq(model: str, output: str) -> Outcome:
    folded = api.qdq_to_dq(model, output)
    text = plain(f"Folded {counted(folded, 'weight')} into INT8: {output}")
    return Outcome({"model": model, "output": output, "folded": folded}, text)


def _check(model: str, strict: bool = False, **arguments: Any) -> Outcome:
    findings = api.check(model, **arguments)
    failing = [finding for finding in findings if strict or finding.severity == "error"]
    problems = counted(len(failing), "problem")
    failure = CheckError(f"{model} fails the check, with {problems}.") if failing else None
    return Outcome(findings, tables.format_findings(model, findings), failure)


def _compare(report: Sequence[str] = (), **arguments: Any) -> Outcome:
    paths = QuantizeOptions(report=tuple(map(Path, report))).report
    check_outputs(paths, [Path(arguments[name]) for name in ("model", "other", "data")])
    comparison = api.compare(**arguments)
    for path in paths:
        write_report(comparison, path)
    return Outcome(comparison, tables.format_comparison(comparison))


def _bench(engines: Sequence[str], **arguments: Any) -> Outcome:
    timings = api.benchmark(*engines, **arguments)
    return Outcome(timings, tables.format_timings(timings))


def _doctor() -> Outcome:
    from trtq.engine.doctor import diagnose

    diagnoses = diagnose()
    return Outcome(diagnoses, tables.format_diagnoses(diagnoses))


COMMANDS: dict[str, Callable[..., Outcome]] = {
    "build": _build,
    "quantize": _quantize,
    "calibrate": _calibrate,
    "qdq-to-dq": _qdq_to_dq,
    "check": _check,
    "compare": _compare,
    "bench": _bench,
    "doctor": _doctor,
}
