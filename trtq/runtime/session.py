"""Running a graph in ONNX Runtime, on all cores, with results in the order of the samples."""

from __future__ import annotations

import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.constants import bytes_of, is_constant
from trtq.graph.convert import declare_as_external, declare_as_inputs, to_proto
from trtq.graph.ir import Graph, op_of, reroute
from trtq.graph.protos import onnx_type
from trtq.graph.writer import PRIME_PERIOD, Writer
from trtq.runtime.onnx import core_count, open_session, run_session
from trtq.signature import Feed

_COPY_LIMIT_BYTES = (
    1 << 29
)  # larger weights are lent to ONNX Runtime, which then cannot repack them
_IN_FLIGHT_BYTES = 3 << 28
T = TypeVar("T")
R = TypeVar("R")


class Runner(Protocol):
    """A session or an engine."""

    def __call__(self, feed: Feed) -> Feed: ...


class Session:
    """Runs `graph`, which it takes over. `workers` threads may call it at once.

    `once` skips the preparation that only pays over many runs.
    """

    def __init__(
        self,
        graph: Graph,
        device: str = "cpu",
        *,
        fuse: bool = False,
        workers: int = 1,
        once: bool = False,
    ) -> None:
        _fix_random_numbers(graph)
        graph.outputs = list({tensor.name: tensor for tensor in graph.outputs}.values())
        size = sum(bytes_of(t) for t in graph.all_tensors().values() if is_constant(t))
        lend = device == "cpu" and (once or size > _COPY_LIMIT_BYTES)
        if lend:
            _widen_while_running(graph)
        model, weights = to_proto(graph)
        for value in model.graph.output:
            value.ClearField("type")  # a declared shape may be stale
        arrays = {name: np.ascontiguousarray(weight.values) for name, weight in weights.items()}
        if lend:
            declare_as_inputs(model, weights)
        else:
            for weight in weights.values():
                declare_as_external(model, weight, location="memory")
        self._lent = arrays if lend else {}
        self._names = [tensor.name for tensor in graph.outputs]
        self._inputs = [tensor.name for tensor in graph.inputs]
        threads = max(1, core_count() - workers + 1)
        self._session = open_session(
            model, None if lend else arrays, device=device, fuse=fuse, threads=threads
        )

    def __call__(self, feed: Feed) -> Feed:
        given = {name: feed[name] for name in self._inputs}
        return dict(zip(self._names, run_session(self._session, given | self._lent), strict=True))


def worker_count(bytes_per_run: int, device: str = "cpu") -> int:
    """How many runs to have under way: one per core scales best, where memory allows."""
    most = core_count() if device == "cpu" else 2
    return max(1, min(most, _IN_FLIGHT_BYTES // max(bytes_per_run, 1)))


def in_order(work: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map` on threads, reading no further ahead than keeps them busy."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def spare_cores(workers: int) -> Iterator[Callable[[Callable[[T], None], Iterable[T]], object]]:
    """Yield a `for` loop that spreads over all cores, unless `workers` keep them busy already."""
    with ThreadPoolExecutor(core_count()) as pool:
        spread: Any = pool.map if workers < core_count() else map
        yield lambda work, items: list(spread(work, items))


def _widen_while_running(graph: Graph) -> None:
    """Hold FP16 weights as FP16, and cast each just before it is used."""
    for tensor in list(graph.all_tensors().values()):
        if (narrow := getattr(tensor, "narrow", None)) is not None:
            narrow = narrow.copy()
            narrow.name = graph.fresh(narrow.name)
            wide = graph.add("Cast", [narrow], tensor.name, to=TensorProto.FLOAT)
            reroute(tensor, wide, list(tensor.outputs))
    graph.tidy()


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
