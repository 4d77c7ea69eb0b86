"""Running a graph in ONNX Runtime, on all cores, with results in the order of the samples."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.constants import bytes_of, is_constant
from trtq.graph.convert import can_be_lent, declare_as_external, declare_as_inputs, nested, to_proto
from trtq.graph.ir import Graph, op_of
from trtq.graph.protos import onnx_type
from trtq.graph.signature import Array, Feed
from trtq.graph.writer import PRIME_PERIOD, Writer
from trtq.ort import on_device
from trtq.ort.bfloat16 import compute_bf16_in_fp32, is_bf16_array
from trtq.ort.runtime import element_type, open_session, run_session
from trtq.ort.supplied import PythonOperator, function_for
from trtq.ort.widening import widen_while_running
from trtq.system.threads import core_count, each_layer

BYTES_PER_ELEMENT = 16  # of the largest tensor: a plain run holds about four such tensors at once
# Larger weights are lent to ONNX Runtime, which then cannot repack them.
_COPY_LIMIT_BYTES = 1 << 29
_LARGE_BYTES = 1 << 19
_RUNS_TO_REPACK = 20  # copying and packing a matrix once costs as much as packing it in so many
_SEGMENT_NODES = 2000
_IN_FLIGHT_BYTES = 5 << 27


class Runner(Protocol):
    """A session or an engine."""

    def __call__(self, feed: Feed) -> Feed: ...


class Session:
    """Runs `graph`, which it takes over. `workers` threads may call it at once.

    `once` skips all preparation that only pays over many runs, and a small number of `runs` some.
    The outputs that are `kept` may stay on a GPU, as `OnDevice`.
    """

    def __init__(
        self,
        graph: Graph,
        device: str = "cpu",
        *,
        fuse: bool = False,
        workers: int = 1,
        once: bool = False,
        runs: int | None = None,
        kept: Collection[str] = (),
    ) -> None:
        _fix_random_numbers(graph)
        compute_bf16_in_fp32(graph)
        graph = nested(graph)
        graph.outputs = list({tensor.name: tensor for tensor in graph.outputs}.values())
        lend = device == "cpu" and (once or constant_bytes(graph) > _COPY_LIMIT_BYTES)
        if lend:
            widen_while_running(graph)
        as_they_are = _not_worth_copying(graph, runs) if device == "cpu" else set()
        self._names = [tensor.name for tensor in graph.outputs]
        self._inputs = [tensor.name for tensor in graph.inputs]
        self._lent: Feed = {}
        self._stages: list[_Stage] = []
        parts = _segments(graph)
        threads = max(1, core_count() - workers + 1)
        for index, part in enumerate(parts):
            later = {tensor.name for each in parts[index + 1 :] for tensor in each.inputs}
            if part.nodes and (function := function_for(part.nodes[0])):
                self._stages.append(_Stage(PythonOperator(part.nodes[0], function), later))
                continue
            model, weights = to_proto(part, can_be_lent)
            for value in model.graph.output:
                value.ClearField("type")  # a declared shape may be stale
            arrays = dict(zip(weights, each_layer(self._values, weights.values()), strict=True))
            lent = {name: each for name, each in weights.items() if lend or name in as_they_are}
            declare_as_inputs(model, lent)
            self._lent |= {name: arrays.pop(name) for name in lent}
            for name in arrays:
                declare_as_external(model, weights[name], location="memory")
            session = open_session(
                model,
                arrays,
                device=device,
                fuse=fuse,
                threads=threads,
                pool=len(parts) == 1,
            )
            for tensor, declared in zip(part.outputs, session.get_outputs(), strict=True):
                if index < len(parts) - 1 and not is_constant(tensor):
                    tensor.dtype, tensor.shape = element_type(declared.type), None
            reads = [value.name for value in model.graph.input]
            left = _left_on(device, session, set(kept) - later)
            writes = [tensor.name for tensor in part.outputs]
            run = functools.partial(_run, session, reads, writes, self._lent, left, device)
            self._stages.append(_Stage(run, later))

    def _values(self, weight: gs.Constant) -> Array:
        is_lent = weight.name in self._lent
        return self._lent[weight.name] if is_lent else np.ascontiguousarray(weight.values)

    def __call__(self, feed: Feed) -> Feed:
        values, wanted = {name: feed[name] for name in self._inputs}, set(self._names)
        values |= {name: x.astype(np.float32) for name, x in values.items() if is_bf16_array(x)}
        for run, later in self._stages:
            values |= run(values)
            values = {
                name: each for name, each in values.items() if name in later or name in wanted
            }
        return {name: values[name] for name in self._names}


class _Stage(NamedTuple):
    run: Callable[[Feed], Feed]
    later: set[str]  # what the stages after it read


def _left_on(device: str, session: Any, kept: set[str]) -> set[str]:
    types = {each.name: each.type for each in session.get_outputs()}
    can_bind = all(kind.startswith("tensor(") for kind in types.values())
    if device not in on_device.SEPARATE_MEMORY or not can_bind:
        return set()
    return {name for name in kept if types.get(name) == "tensor(float)"}


def _run(
    session: Any,
    reads: list[str],
    writes: list[str],
    lent: Feed,
    left: set[str],
    device: str,
    values: Feed,
) -> dict[str, Any]:
    given = {name: values[name] if name in values else lent[name] for name in reads}
    if left:
        results = on_device.run_leaving(session, given, writes, left, device)
        return dict(zip(writes, results, strict=True))
    return dict(zip(writes, run_session(session, given), strict=True))


def _segments(graph: Graph) -> list[Graph]:
    """Consecutive parts. A Python operator is one by itself, and a long graph is cut too, as ONNX
    Runtime's loading is quadratic in its length."""
    containers = any("Sequence" in node.op or "Optional" in node.op for node in graph.nodes)
    count, cuts = len(graph.nodes), set[int]()
    if count > 2 * _SEGMENT_NODES and not containers:
        cuts.update(range(0, count, _SEGMENT_NODES))
    for index, node in enumerate(graph.nodes):
        if function_for(node):
            cuts.update((index, index + 1))
    if not cuts:
        return [graph]
    parts: list[Graph] = []
    needed = {tensor.name: tensor for tensor in graph.outputs}
    for start, end in reversed(list(itertools.pairwise([0, *sorted(cuts), count]))):
        part = Graph(graph.header, graph.opset)
        part.nodes = graph.nodes[start:end]
        made = {tensor.name for node in part.nodes for tensor in node.outputs}
        part.outputs = [
            t for t in needed.values() if t.name in made or (is_constant(t) and not parts)
        ]
        read = (t for node in part.nodes for t in node.inputs if t.name and not is_constant(t))
        part.inputs = list({t.name: t for t in read if t.name not in made}.values())
        needed |= {tensor.name: tensor for tensor in part.inputs}
        if part.outputs:
            parts.append(part)
    return parts[::-1]


def constant_bytes(graph: Graph) -> int:
    return sum(bytes_of(t) for t in graph.all_tensors().values() if is_constant(t))


def worker_count(bytes_per_run: int, device: str = "cpu", *, beside: int = 0) -> int:
    """How many runs to have under way: one per core scales best, where memory allows. A model
    with many bytes of weights `beside` its runs needs a large machine, and is allowed more."""
    most = core_count() if device == "cpu" else 2
    allowed = min(max(_IN_FLIGHT_BYTES, 4 * beside), 2 * _IN_FLIGHT_BYTES)
    return max(1, min(most, allowed // max(bytes_per_run, 1)))


def _not_worth_copying(graph: Graph, runs: int | None) -> set[str]:
    """The large weights that are embeddings, or matrices of which there are only a few `runs`."""
    are_few = runs is not None and runs < _RUNS_TO_REPACK
    readers = {"Gather", "MatMul", "Gemm"} if are_few else {"Gather"}
    return {
        name
        for name, tensor in graph.all_tensors().items()
        if is_constant(tensor) and bytes_of(tensor) >= _LARGE_BYTES
        if readers.issuperset(map(op_of, tensor.outputs))
    }


def _fix_random_numbers(graph: Graph) -> None:
    """Read random operators' results from a table, so that every model and run gets the same."""
    nodes = [node for node in graph.nodes if op_of(node).startswith(("Random", "Bernoulli"))]
    for node in nodes:
        _replace_random(graph, node)
    if nodes:
        graph.tidy()


def _replace_random(graph: Graph, node: gs.Node) -> None:
    output, attrs = node.outputs[0], node.attrs
    generator = np.random.default_rng(zlib.crc32(node.name.encode()))
    if "Normal" in node.op:
        table = generator.normal(attrs.get("mean", 0), attrs.get("scale", 1), PRIME_PERIOD)
    else:
        table = generator.uniform(attrs.get("low", 0), attrs.get("high", 1), PRIME_PERIOD)

    write = Writer(graph, "random")
    shape = write("Shape", node.inputs[0]) if node.inputs else write.ints(*attrs["shape"])
    values = write.repeated(table, shape)
    if node.op == "Bernoulli":
        values = write("Less", values, write("Cast", node.inputs[0], to=TensorProto.FLOAT))
    node.outputs.clear()
    dtype = np.float32 if output.dtype is None else output.dtype
    graph.add_node("Cast", [values], [output], to=onnx_type(dtype))
