import json
import math
import shlex
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from trtq import results
from trtq.graph.signature import ShapeRange
from trtq.options.shapes import parse_shapes
from trtq.report import tables
from trtq.report.files import write_report
from trtq.report.terminal import format_next_step, format_summary
from trtq.store.report_file import read_report

ODD = '</td><script>alert("x")</script>\x1b[2J\n&amp;'


def timing(median, **changes):
    figures = dict.fromkeys(("median_ms", "p90_ms", "p95_ms", "p99_ms"), median) | {
        "throughput_qps": 1000 / median,
        "median_with_transfers_ms": 2 * median,
        "throughput_with_transfers_qps": 500 / median,
    }
    usual = {"engine": "a.engine", "gpu": "Orin", "iterations": 10, "variation": 0.01}
    usual |= {"stable": True, "cuda_graph": True, "shapes": {"x": (1, 3)}}
    return results.Timing(**figures | usual | changes)


def report(name="head"):
    output = results.OutputAccuracy(name=name, sqnr_db=41.5, cosine=0.99, max_error=0.1)
    return results.Report(
        model=f"{name}.onnx",
        output="my unet.int8.onnx",
        output_bytes=2_500_000,
        calibration=results.Calibration(source="data", data=name, samples=16, method="auto"),
        layers=(
            results.Layer(
                name="stem", op="Conv", precision="int8", reason="r", macs=9, sqnr_db=50.0
            ),
            results.Layer(
                name=name, op="Conv", precision="fp16", reason=name, sqnr_db=9.0, spared=True
            ),
        ),
        ranges=(
            results.Range(tensor=name, clip=1.0, largest=2.0, counts=(5, 0, 1)),
            results.Range(tensor="zeros", clip=0.0, largest=0.0, counts=(0, 0)),
        ),
        accuracy=results.Accuracy(
            sqnr_db=41.5, measured_with="simulation", samples=4, held_out=True, outputs=(output,)
        ),
        profile={"in:0": ShapeRange((1, 8), (1, 16), (4, 32))},
        engine=results.EngineInfo(backend="rtx", version="1.7", int8_mac_share=0.9999),
        warnings=(name,),
    )


def test_the_summary_says_what_was_done_and_what_was_not():
    summary = format_summary(report())
    for words in (
        *("16 samples from head", "1 of 2 in INT8, 1 in FP16", "Spared      head", "99.9%"),
        *("41.5 dB", "4 held-out samples", "max 'in:0':4x32", "--max-shapes", "TensorRT-RTX 1.7"),
        *("not run or timed", "2.5 MB"),
    ):
        assert words in summary
    assert len(summary.splitlines()) <= 16


def test_the_summary_does_not_pass_the_plan_off_as_what_was_compiled():
    layers = (replace(report().layers[0], compiled="fp16"),)
    assert "the compiler kept 1" in format_summary(replace(report(), layers=layers))
    assert "the compiler kept" not in format_summary(report())


def test_a_figure_from_fitted_samples_says_so():
    fitted = replace(report().accuracy, held_out=False)
    assert "fitted" in format_summary(replace(report(), accuracy=fitted))
    assert "not measured" in format_summary(replace(report(), accuracy=results.Accuracy()))


def test_the_baseline_gives_the_speed_up_or_the_suspects():
    base = replace(report(), engine=replace(report().engine, reformatted=("stem",)))
    assert "2.00x as fast" in format_summary(replace(base, timing=timing(1), baseline=timing(2)))
    slow = format_summary(replace(base, timing=timing(2), baseline=timing(1)))
    assert "not faster" in slow and "stayed float: head" in slow and "reformatted: stem" in slow


def test_the_trtexec_command_survives_a_shell():
    words = shlex.split(format_next_step(report()).splitlines()[-1])
    assert words[:2] == ["trtexec", "--onnx=my unet.int8.onnx"] and "--stronglyTyped" in words
    assert parse_shapes(words[-1].removeprefix("--maxShapes="), "") == {"in:0": (4, 32)}
    old = shlex.split(format_next_step(replace(report(), target="trt8")).splitlines()[-1])
    assert "--int8" in old and "--stronglyTyped" not in old


def comparison(name):
    source = report(name)
    return results.Comparison(
        model=name, other=name, accuracy=source.accuracy, layers=source.layers
    )


def test_names_cannot_drive_the_terminal():
    finding = results.Finding(severity="error", rule="r", node=ODD, problem=ODD, remedy=ODD)
    for text in (
        format_summary(report(ODD)),
        tables.format_comparison(comparison(ODD)),
        tables.format_findings(ODD, [finding]),
        tables.format_timings([timing(1, engine=ODD)]),
    ):
        assert "\x1b" not in text and r"\x1b[2J\n&amp;" in text


def test_bench_compares_with_the_first_and_flags_unstable_timings():
    text = tables.format_timings([timing(2), timing(1, engine="b", stable=False, variation=0.2)])
    assert text.splitlines()[2].endswith("2.00x") and "unstable (varies by 20.0%)" in text


@pytest.mark.parametrize(
    "original", [replace(report(ODD), timing=timing(1.0)), results.Report(model="m")]
)
def test_json_reads_back(original):
    write_report(original, Path("r.json"))
    assert read_report(Path("r.json")) == original


def test_json_is_strict_and_always_has_its_keys():
    layer = replace(report().layers[0], macs=np.int64(3), sqnr_db=np.float32(math.nan))
    write_report(results.Report(model="m", layers=(layer,)), Path("r.json"))
    data = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)
    assert data["layers"][0]["macs"] == 3 and data["layers"][0]["sqnr_db"] is None
    assert (
        data["calibration"]["source"] is data["engine"]["int8_mac_share"] is data["timing"] is None
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format": 1}',
        '{"format": 2, "model": "m"}',
        '{"format":1,"model":"m","layers":3}',
    ],
)
def test_a_damaged_or_later_report_is_none(text):
    Path("r.json").write_text(text)
    assert read_report(Path("r.json")) is read_report(Path("missing.json")) is None


def test_unknown_keys_are_ignored():
    Path("r.json").write_text('{"format": 1, "model": "m", "new": 1, "accuracy": {"new": 2}}')
    assert read_report(Path("r.json")) == results.Report(model="m")


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        write_report(result, Path("r.HTML"))
        self.feed(Path("r.HTML").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("make", [report, comparison])
def test_the_page_is_self_contained_and_names_stay_text(make):
    page = Page(make(ODD))
    assert page.tags == Page(make("head")).tags
    assert '<script>alert("x")</script>' in page.text
    assert "svg" in page.tags and not page.attributes & {"src", "href"}
    assert page.text.index("41.5 dB SQNR") < page.text.index("Sensitivity by layer")


def test_the_verdict_is_honest():
    low = replace(report().accuracy, sqnr_db=3.0)
    assert "below the floor" in Page(replace(report(), accuracy=low)).text
    synthetic = results.Calibration(source="synthetic")
    assert "Do not deploy" in Page(replace(report(), calibration=synthetic)).text
