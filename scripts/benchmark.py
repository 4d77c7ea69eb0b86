#!/usr/bin/env python3
"""Time, peak memory and accuracy of trtq beside ONNX Runtime, ModelOpt and one bare float pass.

    python scripts/benchmark.py LAB [MODEL ...] [--format fp8] [--accuracy] [--without TOOL]
    python scripts/benchmark.py LAB [MODEL ...] --techniques | --constants

LAB comes from scripts/reference/setup. Every figure is of a whole process, and all are from this
one run. With --accuracy each result is also scored on the evaluation arrays, and trtq's is built.
--techniques scores trtq with each of its recovery techniques switched off in turn, and
--constants with other values of its policy constants.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reference.processes import HERE, MODELS, TRTQ, Cost, measure, print_table, quantizer, score

FLOAT_PASS = "Float pass"
RIVALS = ("ONNX Runtime", "ModelOpt")
Column = dict[str, str]


class Suite(NamedTuple):
    models: Sequence[str]
    tools: Sequence[str]
    techniques: Sequence[str]


SUITES = {
    "int8": Suite(
        MODELS,
        (FLOAT_PASS, *RIVALS, "trtq --fast", "trtq"),
        ("shifting", "smoothing", "rounding", "bias_correction"),
    ),
    "fp8": Suite(
        ("resnet50", "vit", "minilm"),
        ("ModelOpt", "trtq"),
        ("smoothing", "rounding", "bias_correction"),
    ),
    "int4": Suite(
        ("minilm", "smollm2"),
        (*RIVALS, "trtq"),
        ("smoothing", "range_search", "rounding", "bias_correction"),
    ),
}
CANNOT = {("ModelOpt", "smollm2"), (FLOAT_PASS, "smollm2")}  # its samples differ in shape


class Trial(NamedTuple):
    lab: Path
    model: str
    format: str
    scratch: Path

    def result(self, tool: str) -> Path:
        return self.scratch / f"{tool}.onnx"

    def run(self, tool: str) -> Cost:
        if tool == FLOAT_PASS:
            folder = self.lab / "models" / self.model
            return measure([sys.executable, HERE / "float_pass.py", folder])
        return measure(quantizer(tool, self.lab, self.model, self.result(tool), self.format))


def cost_column(costs: dict[str, Cost]) -> Column:
    column = {tool: str(each) for tool, each in costs.items()}
    rivals = [tool for tool in RIVALS if tool in costs]
    for ours in (tool for tool in costs if tool.startswith("trtq")) if rivals else ():
        for rival in rivals:
            column[f"{ours}: time / {rival}"] = f"{costs[ours].seconds / costs[rival].seconds:.2f}"
        leanest = min(costs[rival].gigabytes for rival in rivals)
        column[f"{ours}: memory / leaner rival"] = f"{costs[ours].gigabytes / leanest:.2f}"
    return column


def accuracy_column(trial: Trial, costs: dict[str, Cost]) -> Column:
    tools = [tool for tool in costs if tool != FLOAT_PASS]
    scores = {tool: score(trial.lab, trial.model, trial.result(tool)) for tool in tools}
    column = {"Float metric": f"{scores['trtq']['float_metric']:.4f}"}
    column |= {tool: f"{each['sqnr_db']} dB, {each['metric']:.4f}" for tool, each in scores.items()}
    facts = json.loads(costs["trtq"].output)
    shapes = ",".join(f"{k}:{'x'.join(map(str, v['max']))}" for k, v in facts["profile"].items())
    built = measure([*TRTQ, "build", trial.result("trtq"), "--shapes", shapes, "--json"])
    share = json.loads(built.output)["engine"]["mac_share"].get(trial.format, 0)
    sizes = facts["model_weight_bytes"] / 1e6, facts["weight_bytes"] / 1e6
    return column | {
        "trtq: SQNR that it printed": f"{facts['accuracy']['sqnr_db']:.1f} dB",
        "trtq: low end that it printed": f"{facts['accuracy']['sqnr_low_db']:.1f} dB",
        "trtq: layers spared": str(sum(layer["spared"] for layer in facts["layers"])),
        f"trtq: MACs compiled to {trial.format.upper()}": f"{share:.1%}",
        "trtq: weights": "{:.0f} to {:.0f} MB".format(*sizes),
        "trtq: cache entry": f"{facts['calibration']['cache_entry_bytes'] / 1e6:.1f} MB",
    }


def outcome(trial: Trial, program: Sequence[object] = TRTQ) -> str:
    """The SQNR and the planned share of the MACs. With no floor, so that none makes up a loss."""
    result = trial.result("trtq")
    command = quantizer("trtq --min-sqnr 0", trial.lab, trial.model, result, trial.format)
    facts = json.loads(measure([*program, *command[len(TRTQ) :]]).output)
    sqnr_db = score(trial.lab, trial.model, result)["sqnr_db"]
    return f"{sqnr_db} dB, {facts['planned_mac_share']:.0%}"


def technique_column(trial: Trial) -> Column:
    """A run that is worse for a missing technique may make up for it by sparing more layers."""
    column = {}
    for technique in ("", *SUITES[trial.format].techniques):
        os.environ["TRTQ_DISABLE"] = technique
        label = f"Without {technique.replace('_', ' ')}" if technique else "With all"
        column[label] = outcome(trial)
    return column


def constant_column(trial: Trial) -> Column:
    from reference.other_constant import CHANGES  # imports trtq, which timed runs must not inherit

    script = sys.executable, HERE / "other_constant.py"
    return {change: outcome(trial, [*script, change]) for change in CHANGES}


def columns(trial: Trial, arguments: argparse.Namespace) -> list[Column]:
    """One for each table."""
    if arguments.techniques:
        return [technique_column(trial)]
    if arguments.constants:
        return [constant_column(trial)]
    tools = [tool for tool in SUITES[trial.format].tools if tool not in arguments.without]
    costs = {tool: trial.run(tool) for tool in tools if (tool, trial.model) not in CANNOT}
    return [cost_column(costs), *([accuracy_column(trial, costs)] if arguments.accuracy else [])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lab", type=lambda text: Path(text).resolve())
    parser.add_argument("models", nargs="*", help="by default, all of the format's that LAB has")
    parser.add_argument("--format", choices=SUITES, default="int8")
    tables = parser.add_mutually_exclusive_group()
    for flag in "--accuracy", "--techniques", "--constants":
        tables.add_argument(flag, action="store_true")
    parser.add_argument(
        "--without", action="append", default=[], choices=(FLOAT_PASS, *RIVALS, "trtq --fast")
    )
    arguments = parser.parse_args()
    present = {path.parent.name for path in arguments.lab.glob("models/*/model.onnx")}
    models = arguments.models or [m for m in SUITES[arguments.format].models if m in present]
    if not models or not present.issuperset(models):
        has = ", ".join(sorted(present)) or "no models"
        parser.error(f"{arguments.lab} has {has}. scripts/reference/setup makes them.")
    compileall.compile_dir(HERE.parents[1] / "trtq", quiet=1)  # as pip did for the rivals
    results = []
    for model in models:
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(arguments.lab, model, arguments.format, Path(scratch))
            results.append(columns(trial, arguments))
        print(model, results[-1], file=sys.stderr, flush=True)
    for table in zip(*results, strict=True):
        labels = dict.fromkeys(label for column in table for label in column)
        rows = [[label, *(column.get(label, "") for column in table)] for label in labels]
        print_table([["", *models], *rows])
        print()


if __name__ == "__main__":
    main()
