"""Reports on disk: JSON, or an HTML page."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from trtq.results import Comparison, Report, Timing
from trtq.store.report_file import is_a_page, to_json
from trtq.system.files import write_whole


def write_report(result: Report | Comparison | list[Timing], path: Path) -> None:
    """HTML if the name ends in .html or .htm, and JSON otherwise."""
    if is_a_page(path):
        from trtq.report.page import render_page, render_timings

        page = render_timings(result) if isinstance(result, list) else render_page(result)
        write_whole(path, page)
    else:
        write_whole(path, to_json(result) + "\n")


def write_reports(report: Report, paths: Iterable[Path]) -> Report:
    for path in paths:
        write_report(report, path)
    return report
