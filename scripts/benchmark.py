#!/usr/bin/env python3
"""Accuracy, time and peak memory of trtq beside ONNX Runtime, ModelOpt and NNCF, each at its best.

    python scripts/benchmark.py LAB [MODEL ...] [--format fp8] [--accuracy [--picture FILE.svg]]
    python scripts/benchmark.py LAB [MODEL ...] --techniques | --constants | --rounds N

LAB comes from scripts/reference/setup. Every figure is of a whole process, and all are from this
one run. With --accuracy each result is also scored on the evaluation arrays, and trtq's is built.
--techniques scores trtq with each of its recovery techniques switched off in turn, and
--constants with other values of its policy constants. --rounds times trtq and ONNX Runtime's
min-max in turn, so many times, since single runs vary.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from reference import metrics
from reference.processes import HERE, TRTQ, Cost, measure, print_table, quantizer, score
from reference.suites import BEST, MIN_MAX, RIVALS, SUITES, TITLES

Column = dict[str, str]
BASELINE = "ONNX Runtime's min-max"
CANNOT = {("ModelOpt", "smollm2")}  # its samples differ in shape
QUICK_SAMPLES = 100  # that score a technique or a constant


@dataclass
class Trial:
    """One model's."""

    lab: Path
    model: str
    format: str
    scratch: Path
    costs: dict[str, Cost] = field(default_factory=dict)
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)

    def result(self, tool: str) -> Path:
        return self.scratch / f"{tool}.onnx"

    def run(self, tool: str) -> None:
        """A rival that fails gets no figures."""
        best = BEST.get(self.model, {}).get(tool) if self.format == "int8" else None
        if tool == MIN_MAX and best:
            self.costs[BASELINE] = self.quantize(tool)
        cost = self.quantize(f"{tool}: {best}" if best else tool)
        if cost.code:
            print(f"{tool} fails on {self.model}: {cost.errors[-300:]}", file=sys.stderr)
        else:
            self.costs[tool] = cost

    def quantize(self, named: str) -> Cost:
        tool = named.partition(":")[0]
        command = quantizer(named, self.lab, self.model, self.result(tool), self.format)
        return measure(command, check=tool not in RIVALS)


def cost_column(costs: dict[str, Cost]) -> Column:
    column = {tool: str(each) for tool, each in costs.items()}
    rivals = [each for tool, each in costs.items() if not tool.startswith("trtq")]
    for ours in (tool for tool in costs if tool.startswith("trtq")) if rivals else ():
        leanest = min(each.gigabytes for each in rivals)
        column[f"{ours}: memory / leanest rival"] = f"{costs[ours].gigabytes / leanest:.2f}"
    return column


def rounds_column(trial: Trial, rounds: int) -> Column:
    """The ratios of the medians."""
    costs: dict[str, list[Cost]] = {MIN_MAX: [], "trtq --fast": [], "trtq": []}
    for _ in range(rounds):
        for tool, each in costs.items():
            each.append(trial.quantize(tool))
    medians = {
        tool: (median(x.seconds for x in each), median(x.gigabytes for x in each))
        for tool, each in costs.items()
    }
    theirs = medians.pop(MIN_MAX)
    return {
        f"{tool}: {what}": f"{ours[index] / theirs[index]:.2f}"
        for index, what in enumerate(("time", "memory"))
        for tool, ours in medians.items()
    }


def metric_column(trial: Trial) -> Column:
    model, scores = trial.model, trial.scores
    column = {"Metric": metrics.name_of(model)}
    column["Float"] = str(metrics.estimate(model, scores["trtq"]["float_terms"]))
    column |= {tool: str(metrics.estimate(model, each["terms"])) for tool, each in scores.items()}
    rivals = [each["terms"] for tool, each in scores.items() if tool in RIVALS]
    if leads := [metrics.lead(model, scores["trtq"]["terms"], each) for each in rivals]:
        least = min(leads)
        is_chance = abs(least.value) <= metrics.STANDARD_ERRORS * least.error
        column["Lead over the best rival"] = f"{least}{', within error' if is_chance else ''}"
    return column


def decibel_column(trial: Trial) -> Column:
    figures = {tool: each["task_db"] for tool, each in trial.scores.items()}
    column = {tool: f"{each}" for tool, each in figures.items()}
    if rivals := [each for tool, each in figures.items() if tool in RIVALS]:
        column["Lead over the best rival"] = f"{figures['trtq'] - max(rivals):.1f}"
    facts = json.loads(trial.costs["trtq"].output)
    shapes = ",".join(f"{k}:{'x'.join(map(str, v['max']))}" for k, v in facts["profile"].items())
    built = measure([*TRTQ, "build", trial.result("trtq"), "--shapes", shapes, "--json"])
    share = json.loads(built.output)["engine"]["mac_share"].get(trial.format, 0)
    sizes = facts["model_weight_bytes"] / 1e6, facts["weight_bytes"] / 1e6
    return column | {
        "trtq printed": f"{facts['accuracy']['sqnr_db']:.1f}",
        "and as the low end": f"{facts['accuracy']['sqnr_low_db']:.1f}",
        "Layers spared": str(sum(layer["spared"] for layer in facts["layers"])),
        f"MACs compiled to {trial.format.upper()}": f"{share:.1%}",
        "Weights": "{:.0f} to {:.0f} MB".format(*sizes),
        "Cache entry": f"{facts['calibration']['cache_entry_bytes'] / 1e6:.1f} MB",
    }


def outcome(trial: Trial, program: Sequence[object] = TRTQ) -> str:
    """The SQNR and the planned share of the MACs. With no floor, so that none makes up a loss."""
    result = trial.result("trtq")
    command = quantizer("trtq --min-sqnr 0", trial.lab, trial.model, result, trial.format)
    facts = json.loads(measure([*program, *command[len(TRTQ) :]]).output)
    sqnr_db = score(trial.lab, trial.model, result, QUICK_SAMPLES)["task_db"]
    return f"{sqnr_db} dB, {facts['planned_mac_share']:.0%}"


def technique_column(trial: Trial) -> Column:
    """A run that is worse for a missing technique may make up for it by sparing more layers."""
    column = {}
    for technique in ("", *SUITES[trial.format].techniques):
        os.environ["TRTQ_DISABLE"] = technique
        label = (
            f"Without {technique.replace('_', ' ').replace(',', ' or ')}"
            if technique
            else "With all"
        )
        column[label] = outcome(trial)
    return column


def constant_column(trial: Trial) -> Column:
    from reference.other_constant import CHANGES  # imports trtq, which timed runs must not inherit

    script = sys.executable, HERE / "other_constant.py"
    return {change: outcome(trial, [*script, change]) for change in CHANGES}


def columns(trial: Trial, arguments: argparse.Namespace) -> list[Column]:
    """One for each table."""
    if arguments.rounds:
        return [rounds_column(trial, arguments.rounds)]
    if arguments.techniques:
        return [technique_column(trial)]
    if arguments.constants:
        return [constant_column(trial)]
    tools = [tool for tool in SUITES[trial.format].tools if tool not in arguments.without]
    tools = [tool for tool in tools if (tool, trial.model) not in CANNOT]
    for tool in tools:
        trial.run(tool)
    if not arguments.accuracy:
        return [cost_column(trial.costs)]
    for tool in filter(trial.costs.__contains__, tools):
        trial.scores[tool] = score(trial.lab, trial.model, trial.result(tool))
    return [metric_column(trial), decibel_column(trial), cost_column(trial.costs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lab", type=lambda text: Path(text).resolve())
    parser.add_argument("models", nargs="*", help="by default, all of the format's that LAB has")
    parser.add_argument("--format", choices=SUITES, default="int8")
    tables = parser.add_mutually_exclusive_group()
    for flag in "--accuracy", "--techniques", "--constants":
        tables.add_argument(flag, action="store_true")
    tables.add_argument("--rounds", type=int)
    parser.add_argument("--without", action="append", default=[], choices=(*RIVALS, "trtq --fast"))
    parser.add_argument("--picture", type=Path, help="with --accuracy: draw it against time")
    arguments = parser.parse_args()
    present = {path.parent.name for path in arguments.lab.glob("models/*/model.onnx")}
    models = arguments.models or [m for m in SUITES[arguments.format].models if m in present]
    if not models or not present.issuperset(models):
        has = ", ".join(sorted(present)) or "no models"
        parser.error(f"{arguments.lab} has {has}. scripts/reference/setup makes them.")
    compileall.compile_dir(HERE.parents[1] / "trtq", quiet=1)  # as pip did for the rivals
    results, points = [], {}
    for model in models:
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(arguments.lab, model, arguments.format, Path(scratch))
            results.append(columns(trial, arguments))
        points[TITLES[model]] = {
            tool: (trial.costs[tool].seconds, each["task_db"])
            for tool, each in trial.scores.items()
        }
        print(model, results[-1], file=sys.stderr, flush=True)
    for table in zip(*results, strict=True):
        labels = dict.fromkeys(label for column in table for label in column)
        rows = [[label, *(column.get(label, "") for column in table)] for label in labels]
        print_table([["", *map(TITLES.get, models)], *rows])
        print()
    if arguments.picture:
        from reference.picture import draw  # Matplotlib would add to each child's peak memory

        draw(points, arguments.picture)


if __name__ == "__main__":
    main()
