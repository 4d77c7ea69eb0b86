#!/usr/bin/env python3
"""ONNX's node tests, as a check of trtq's rewrites.

    python scripts/node_tests.py [PATTERN ...] [--target 8.6 10.3 rtx] [--sample N] [-v]

Each test is normalized and lowered for each target, in FP32 and in FP16. It must either be refused
with a reason, or give valid ONNX that computes the test's own results. What is written for `rtx`
must also pass TensorRT-RTX's parser, with outputs of the right shapes.

A test with several inputs runs twice: as it is, and with all but the first as constants. For FP16
a layer that changes nothing goes before the first input, since trtq narrows only what follows one.
"""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import json
import random
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.protos import all_nodes
from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.graph.types import static_shapes
from trtq.ort.runtime import RunError, open_session, run_session
from trtq.ort.session import Session
from trtq.passes.lower.lowering import lower
from trtq.pipeline.importable import lasting_obstacles
from trtq.pipeline.model import Model, float_graph, for_target, load_model
from trtq.plan.complete import complete
from trtq.plan.exact import exact_nodes
from trtq.plan.plan import Plan
from trtq.plan.precision import complete_peaks, fp32_nodes, tensors_to_watch
from trtq.targets.target import Target, find_target

TARGETS = ("8.6", "10.3", "rtx")
SOUND = ("right", "refused", "quantized")
FAULTY = ("wrong", "invalid", "does not run", "does not parse", "crash")
# Of the largest value in an output. FP16 has 11 bits, and a test may be many operators deep.
TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}
OWN_TOLERANCE = 1e-3  # of each value: ONNX's, to which some tests round their results
RANDOM = ("Random", "Bernoulli", "Multinomial")

PARSE_EACH_LINE = """
import json, sys, tensorrt_rtx as trt
class Log(trt.ILogger):
    def log(self, severity, text):
        if severity <= trt.ILogger.ERROR:
            errors.append(text)
logger, errors = Log(), []
trt.init_libnvinfer_plugins(logger, "")
builder = trt.Builder(logger)
for path in sys.stdin:
    errors.clear()
    network, shapes = builder.create_network(0), None
    parser = trt.OnnxParser(network, logger)
    if parser.parse_from_file(path.strip()):
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        shapes = {t.name: list(t.shape) for t in outputs if t.shape.__len__() >= 0}
        errors = errors[:1] if len(shapes) < len(outputs) else []
    said = [parser.get_error(index).desc() for index in range(parser.num_errors)]
    print("answer", json.dumps([shapes, errors[:1] + said[:1]]), flush=True)
"""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict[str, Any]
    expected: dict[str, Any]
    precision: str = "fp32"


class Outcome(NamedTuple):
    case: str
    target: str
    precision: str
    verdict: str
    detail: str


class Verdict(Exception):
    """One of `FAULTY`, and the detail."""


class RtxParser(contextlib.AbstractContextManager):
    """In a process of its own, which is started again if a model ends it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.communicate()
        self._process = None

    def output_shapes(self, path: Path) -> dict[str, list[int]]:
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(
                [sys.executable, "-c", PARSE_EACH_LINE], text=True, **pipes
            )
        print(path, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("answer "):
                shapes, complaints = json.loads(line.removeprefix("answer "))
                if shapes is None or complaints:
                    raise Verdict("does not parse", " | ".join(complaints))
                return shapes
        self.__exit__()
        raise Verdict("does not parse", "the parser's process ended")


def node_tests() -> list[Case]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        tests = collect_testcases()
    cases = []
    for test in tests:
        (inputs, outputs), graph = test.data_sets[0], test.model.graph
        name = test.name.removeprefix("test_")
        cases.append(
            Case(name, test.model, _named(graph.input, inputs), _named(graph.output, outputs))
        )
    return sorted(cases, key=lambda case: case.name)


def _named(values: Sequence[onnx.ValueInfoProto], data: Sequence[Any]) -> dict[str, Any]:
    def as_array(each: Any) -> Any:
        if isinstance(each, onnx.TensorProto):
            return numpy_helper.to_array(each)
        return np.asarray(each) if isinstance(each, (np.generic, int, float)) else each

    return {value.name: as_array(each) for value, each in zip(values, data, strict=False)}


def forms_of(case: Case) -> Iterator[Case]:
    forms = [case]
    if len(case.feed) > 1 and all(isinstance(x, np.ndarray) for x in case.feed.values()):
        forms.append(with_constants(case))
    yield from forms
    first = next(iter(case.feed.values()), None)
    if isinstance(first, np.ndarray) and first.size and first.dtype in (np.float32, np.float16):
        yield from map(behind_a_layer, forms)


def with_constants(case: Case) -> Case:
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    first, *others = case.feed
    model.graph.initializer.extend(numpy_helper.from_array(case.feed[n], n) for n in others)
    del model.graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    return replace(case, name=f"{case.name}+constants", model=model, feed={first: case.feed[first]})


def behind_a_layer(case: Case) -> Case:
    """The first input is multiplied, as a column, by the matrix [[1]]."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    name, values = next(iter(case.feed.items()))
    constants = {
        "layer/column": np.array([-1, 1], np.int64),
        "layer/one": np.ones((1, 1), values.dtype),
        "layer/shape": np.array(values.shape, np.int64),
    }
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    nodes = [
        helper.make_node("Reshape", ["layer/input", "layer/column"], ["layer/rows"]),
        helper.make_node("MatMul", ["layer/rows", "layer/one"], ["layer/product"]),
        helper.make_node("Reshape", ["layer/product", "layer/shape"], [name]),
    ]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    model.graph.input[0].name, model.ir_version = "layer/input", max(model.ir_version, 4)
    if not any(entry.domain == "" for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 17))
    feed = {"layer/input" if key == name else key: each for key, each in case.feed.items()}
    return replace(case, model=model, feed=feed, precision="fp16")


def outcomes(cases: Sequence[Case], targets: Sequence[str]) -> Iterator[Outcome]:
    with tempfile.TemporaryDirectory() as folder, RtxParser() as parser:
        for case in (form for each in cases for form in forms_of(each)):
            trial = Trial(case, Path(folder, "model.onnx"), parser)
            for target in targets:
                verdict, detail = trial.verdict_for(find_target(target))
                yield Outcome(case.name, target, case.precision, verdict, " ".join(detail.split()))


class Trial:
    """One form of one test. What does not depend on the target is done once."""

    def __init__(self, case: Case, path: Path, parser: RtxParser) -> None:
        self._case, self._path, self._parser = case, path, parser
        self._model: Model | None = None
        self._plan: Plan | None = None
        self._known_right: set[bytes] = set()

    def verdict_for(self, target: Target) -> tuple[str, str]:
        try:
            return self._try(target)
        except InputError as error:
            return "refused", str(error)
        except Verdict as verdict:
            return verdict.args
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return "crash", f"{error!r} at {Path(place.filename).name}:{place.lineno}"

    def _try(self, target: Target) -> tuple[str, str]:
        self._model = model = self._model or load_model(open_model(self._case.model))
        if model.is_quantized or model.was_dynamic:
            return "quantized", "its conversion is not meant to be exact"
        if obstacles := lasting_obstacles(model, target):
            return "refused", obstacles[0].problem
        self._plan = self._plan or float_plan(float_graph(model), self._case)
        graph = float_graph(for_target(model, target))
        save_graph(lower(graph, complete(graph, self._plan, target)), self._path)
        written = self._path.read_bytes()
        if written not in self._known_right:
            require_the_results(onnx.load_from_string(written), self._case)
            self._known_right.add(written)
        if target.releases.rtx:
            require_the_shapes(self._parser.output_shapes(self._path), self._case)
        return "right", ""


def float_plan(graph: Graph, case: Case) -> Plan:
    fp32 = {}
    if case.precision == "fp16":
        peaks, shapes = complete_peaks(graph, measured_peaks(graph, case)), static_shapes(graph)
        fp32 = exact_nodes(graph, peaks, shapes) | fp32_nodes(graph, peaks, shapes)
    return Plan(model=case.name, method="none", remainder=case.precision, layers={}, fp32=fp32)


def measured_peaks(graph: Graph, case: Case) -> dict[str, float]:
    probe = graph.clone()
    tensors = probe.all_tensors()
    probe.outputs = [tensors[name] for name in tensors_to_watch(graph)]
    try:
        results = Session(probe.tidy(), once=True)(case.feed)
    except RunError as error:
        if isinstance(in_onnx_runtime(case.model, case), list):
            raise Verdict("does not run", f"once normalized: {error}") from None
        return {}
    magnitudes = {name: np.nan_to_num(np.abs(x)) for name, x in results.items()}
    return {name: float(x.max(initial=0)) for name, x in magnitudes.items()}


def in_onnx_runtime(model: onnx.ModelProto, case: Case) -> list[Any] | Exception:
    try:
        return run_session(open_session(model), case.feed)
    except RunError as error:
        return error


def in_the_reference(model: onnx.ModelProto, case: Case) -> list[Any] | Exception:
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return ReferenceEvaluator(model).run(None, case.feed)
    except Exception as error:  # its errors share no base class
        return error


def require_the_results(model: onnx.ModelProto, case: Case) -> None:
    """ONNX Runtime judges, since trtq measures with it. ONNX's reference does where that cannot
    run the test itself. Where one gets the test itself wrong, the result must do just the same."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Verdict("invalid", str(error)) from None
    for run in in_onnx_runtime, in_the_reference:
        results = run(model, case)
        if isinstance(results, Exception):
            fault = Verdict("does not run", str(results))
        elif problem := difference(results, case):
            fault = Verdict("wrong", problem)
        else:
            return
        original = run(case.model, case)
        if isinstance(original, Exception):
            continue
        as_it_runs = dict(zip(case.expected, map(np.asarray, original), strict=True))
        if isinstance(results, list) and not difference(
            results, replace(case, expected=as_it_runs)
        ):
            return
        break
    raise fault


def difference(results: Sequence[Any], case: Case) -> str | None:
    is_random = any(node.op_type.startswith(RANDOM) for node in all_nodes(case.model.graph))
    for (name, want), got in zip(case.expected.items(), map(np.asarray, results), strict=True):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
        tolerance = TOLERANCES.get(want.dtype.name, 0.0)
        if tolerance and case.precision == "fp16":
            tolerance = max(tolerance, TOLERANCES["float16"])
        if tolerance:
            want, got = want.astype(np.float64), got.astype(np.float64)
            allowed = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
            is_close = np.isclose(got, want, rtol=OWN_TOLERANCE, atol=allowed, equal_nan=True)
        else:
            is_close = (got == want) | ((got != got) & (want != want))
        if not (is_random or is_close.all()):
            return f"{name} has {got[~is_close][0]} for {want[~is_close][0]}"
    return None


def require_the_shapes(parsed: dict[str, list[int]], case: Case) -> None:
    for name, want in case.expected.items():
        sizes = zip(parsed[name], want.shape, strict=False)
        if len(parsed[name]) != want.ndim or any(got not in (-1, size) for got, size in sizes):
            raise Verdict("wrong", f"the parser makes {name} {parsed[name]}, not {want.shape}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs over the tests' names")
    parser.add_argument("--target", nargs="+", default=TARGETS)
    parser.add_argument("--sample", type=int, help="only so many tests, always the same ones")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the refusals too")
    args = parser.parse_args()
    cases = [c for c in node_tests() if any(fnmatch.fnmatch(c.name, p) for p in args.patterns)]
    if args.sample:
        cases = random.Random(0).sample(cases, min(args.sample, len(cases)))

    counts: Counter[tuple[str, str, str]] = Counter()
    for each in outcomes(cases, args.target):
        counts[each.target, each.precision, each.verdict] += 1
        if each.verdict in FAULTY or (args.verbose and each.verdict != "right"):
            place = f"{each.case} ({each.target}, {each.precision})"
            print(f"{each.verdict}: {place}: {each.detail[:400]}", flush=True)

    verdicts = (*SOUND, *FAULTY)
    print(f"\n{len(cases)} tests of onnx {onnx.__version__}\n")
    print("| Target | Type |", " | ".join(verdicts), "|")
    print("|---" * (2 + len(verdicts)) + "|")
    for row in ((target, precision) for target in args.target for precision in ("fp32", "fp16")):
        print("|", " | ".join([*row, *(str(counts[(*row, each)]) for each in verdicts)]), "|")
    return int(any(verdict in FAULTY for _, _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
