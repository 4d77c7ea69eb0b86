"""The manual's examples run and print what it shows, and its links and names are the code's."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trtq
from tests import stand_ins
from tests.written_out import needs_rtx
from trtq.passes.checks import dla
from trtq.targets.faults import Fault

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DECIMAL = re.compile(r"\d+\.\d+")


def blocks(text, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def examples(page):
    return blocks(page.read_text(), "sh|python")


def copy_the_example():
    for folder in "examples", "calib_cache":
        shutil.copytree(ROOT / folder, folder)


def run(language, code):
    """As on a machine with no GPU. Returns what it printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
    done = subprocess.run(
        [*command, code],
        env=os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, f"{code}\n{done.stderr}"
    return done.stdout


@pytest.mark.parametrize("page", list(filter(examples, PAGES[1:])), ids=lambda page: page.name)
def test_examples(page):
    copy_the_example()
    for language, code in examples(page):
        run(language, code)


def without_the_machine(output):
    output = re.sub(r"TensorRT-RTX [\d.]+", "TensorRT-RTX VERSION", output)
    output = re.sub(r"[\d.]+ [kM]B", "SIZE", output)
    return re.sub(r"-\w{8}\.json\.gz", "-ID.json.gz", output)


@needs_rtx
def test_the_readme_shows_what_its_command_prints():
    copy_the_example()
    command, (_, shown) = blocks(PAGES[0].read_text(), "sh|python|text")
    shown, printed = without_the_machine(shown), without_the_machine(run(*command))
    assert DECIMAL.sub("X", shown) == DECIMAL.sub("X", printed)
    for old, new in zip(DECIMAL.findall(shown), DECIMAL.findall(printed), strict=True):
        last_digit = 10.0 ** -len(old.partition(".")[2])
        assert float(new) == pytest.approx(float(old), abs=5 * last_digit), printed


def without_numbers(output):
    return re.sub(r"[-+]?\d[\d.]*( [kM]B)?", "N", output).splitlines()


@needs_rtx
@pytest.mark.parametrize(
    ("task", "make"),
    [
        ("A classifier", stand_ins.classifier),
        ("A detector", stand_ins.detector),
        ("A text model", stand_ins.text_models),
        ("A language model", stand_ins.text_models),
        ("A container", copy_the_example),
        ("A Jetson", copy_the_example),
    ],
)
def test_a_task_prints_the_lines_that_it_shows(task, make):
    """The figures of random weights mean nothing, so only the words are compared."""
    make()
    section = (ROOT / "docs/tasks.md").read_text().split(f"## {task}\n")[1].split("\n## ")[0]
    for language, code in blocks(section, "sh|console"):
        if language == "sh":
            run(language, code)
            continue
        command, _, shown = code.removeprefix("$ ").partition("\n")
        if "--if-stale" in command:  # what it shows is of a later start
            run("sh", command)
        printed = without_numbers(run("sh", command))
        assert [line for line in without_numbers(shown) if line not in printed] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert [link for link in links if not exists(link)] == []


def rules_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if not isinstance(node, ast.Call):
            continue
        names = [each.value for each in node.keywords if each.arg == "rule"]
        if re.fullmatch(r"error|warning|error if .* else warning|_lacking", ast.unparse(node.func)):
            names += node.args[:1]
        yield from (name.value for name in names if isinstance(name, ast.Constant))


def test_every_rule_of_check_is_on_its_page_and_no_other():
    files = [*(ROOT / "trtq/passes/checks").glob("*.py"), ROOT / "trtq/commands/check.py"]
    rules = {rule for path in files for rule in rules_in(path)}
    rules |= {fault.rule for fault in Fault} | {f"dla-{rule}" for rule, *_ in dla._RULES.values()}
    listed = set(re.findall(r"`([a-z][\w-]*)`", (ROOT / "docs/check.md").read_text()))
    assert rules - listed == set()
    assert {name for name in listed if "-" in name} - rules == set()


def test_the_messages_on_the_errors_page_are_the_codes():
    said = " ".join(
        node.value
        for path in (ROOT / "trtq").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    quoted = re.findall(r"`(.*?)`", " ".join(cells))
    assert quoted and [words for words in quoted if words not in said] == []


def test_the_example_builds_from_its_committed_entry():
    report = trtq.build(ROOT / "examples/unet.onnx", int8=True, cache_dir=ROOT / "calib_cache")
    assert report.calibration.source == "cache"
    assert report.engine.int8_mac_share > 0.95
