"""Time by layer, as it is printed and drawn."""

import json
from dataclasses import replace
from pathlib import Path

import markupsafe
import pytest

from tests.report.test_reports import report, timing
from trtq.report.files import write_report
from trtq.report.tables import format_timings
from trtq.results import LayerTime
from trtq.store.report_file import read_report

MARKUP = '</title><script>alert("x")</script>'
NAME = f"{MARKUP}\x1b[2J\nforged"


def layer(name, milliseconds=1.0, nodes=()):
    return LayerTime(name=name, nodes=nodes, median_ms=milliseconds, mean_ms=1.0, share=0.01)


def profiled(*layers, **changes):
    return replace(timing(1.0), layers=layers, layer_iterations=10, **changes)


def test_the_terminal_shows_the_slowest_and_the_page_all():
    timings = [profiled(*(layer(f"k{n}", n, (f"node{n}.",)) for n in range(25)))]
    text = format_timings(timings)
    assert text.index("node24.") < text.index("node5.") and "node4." not in text
    assert "and 5 more, with 5.0% of the time" in text and "25 layers, 300.000 ms in all" in text
    write_report(timings, Path("t.html"))
    page = Path("t.html").read_text()
    assert all(f"<td>node{n}.</td>" in page for n in range(25)) and page.count("<rect") == 25


def test_a_large_fusion_fits_a_line():
    nodes = tuple(f"/block/node{n}" for n in range(300))
    text = format_timings([profiled(layer("k", nodes=nodes), layer("x" * 999))])
    assert "/block/node4 and 295 more" in text and f"({'x' * 68}...)" in text


@pytest.mark.parametrize("in_a_build", [False, True])
def test_names_stay_text(in_a_build):
    timed = profiled(layer(NAME, 0), layer("k", 0, (NAME,)), engine=NAME)
    text = format_timings([timed])
    assert "\x1b" not in text and "\nforged" not in text and MARKUP in text
    write_report(replace(report(), timing=timed) if in_a_build else [timed], Path("t.html"))
    page = Path("t.html").read_text()
    assert "<script" not in page and "\x1b" not in page
    assert f"<td>{markupsafe.escape(MARKUP)}" in page and "<h2>Time by layer: &lt;" in page


def test_a_report_reads_back_with_layers_and_from_before_them():
    original, path = replace(report(), timing=profiled(layer(NAME, 1, (NAME,)))), Path("r.json")
    write_report(original, path)
    assert read_report(path) == original
    data = json.loads(path.read_text())
    del data["timing"]["layers"], data["timing"]["layer_iterations"]
    path.write_text(json.dumps(data))
    assert read_report(path).timing == timing(1.0)
