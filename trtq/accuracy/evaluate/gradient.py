"""How much an error in each tensor matters to the outputs, for all tensors in one pass.

Project what the task reads on a random direction and differentiate: g = d(r . y) / dx. An error e
in x then adds about sum(g**2 * e**2) to its noise. It is weighted so that this is a fraction of its
signal. Averaged over random signs r, g**2 is the diagonal of J'J for the Jacobian J: this is
Hutchinson's estimator. Trying layers one at a time would cost a pass for each.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.accuracy.calibration.collect import ADVICE, Observations, Observer, Wanted
from trtq.accuracy.calibration.padding import Counted
from trtq.accuracy.evaluate.derivatives import Step, derivative, knows_shapes
from trtq.accuracy.evaluate.parts import label_parts
from trtq.accuracy.evaluate.readout import Readout
from trtq.graph.ir import Graph, op_of
from trtq.graph.layers import weighted
from trtq.graph.operators import READ_ONLY_SHAPE
from trtq.graph.signature import Feed, Shape
from trtq.graph.writer import PRIME_PERIOD, Writer
from trtq.ort.blame import blaming_the_model
from trtq.ort.plugins import runnable_part
from trtq.ort.routes import Route, find_routes
from trtq.ort.runtime import RunError
from trtq.ort.session import Session, constant_bytes, worker_count
from trtq.ort.survey import element_count
from trtq.plan.placement import Edge
from trtq.samples.store import Samples
from trtq.system.progress import track, warn
from trtq.system.threads import in_order, spare_cores

_USUAL_RUNS = 32
_MOST_ELEMENTS = 350e6  # of activations, over all runs
_BYTES_PER_ELEMENT = 16  # of the quantized tensors, that a run holds
_LABEL = "Weighing each layer's error"
R = TypeVar("R")


@dataclass
class Gradients:
    """One run's worth. A tensor that no output depends on has no gradient."""

    values: Feed = field(default_factory=dict)  # each tensor on an edge
    slopes: Feed = field(default_factory=dict)  # its gradient, through those edges alone
    edges: dict[Edge, float] = field(default_factory=dict)  # sum(g**2) through each
    squares: Feed = field(default_factory=dict)  # by layer, as [row, output channel]: sum(g**2)
    sums: Feed = field(default_factory=dict)  # likewise: sum(g)
    signals: Feed = field(default_factory=dict)  # by judged tensor: 1 in a typical run
    observed: Observations = field(default_factory=Observations)  # of the forward pass
    counted: Counted = field(default_factory=Counted)


class Thinning(NamedTuple):
    """Of a tensor flattened to [channels and all before them, position], keep every `stride`-th
    position. The first is the run's own position, modulo the stride."""

    leading_axes: int
    stride: int


def probe_runs(
    runs: Sequence[int], shapes: Mapping[str, Shape], edges: Sequence[Edge], most: int = _USUAL_RUNS
) -> list[int]:
    """The first few of `runs`: fewer where each is large, since its errors then average out."""
    size = element_count(shapes, {edge.tensor for edge in edges})
    return list(runs[: max(4, min(most, int(_MOST_ELEMENTS / max(size, 1)) // 2 * 2))])


def gradient_workers(
    graph: Graph, shapes: Mapping[str, Shape], edges: Sequence[Edge], device: str
) -> int:
    elements = element_count(shapes, {edge.tensor for edge in edges})
    return worker_count(_BYTES_PER_ELEMENT * elements, device, beside=constant_bytes(graph))


def map_gradients(
    reduce: Callable[[int, Gradients], R],
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    *,
    shapes: Mapping[str, Shape],
    readout: Readout,
    edges: Sequence[Edge],
    device: str = "cpu",
    thinning: Mapping[str, Thinning] | None = None,
    wanted: Wanted | None = None,
    likely_enough: int = 0,
) -> Generator[R, None, None]:
    """Yield `reduce(position, gradients)` for each run.

    The slopes of the tensors in `thinning` are thinned as they are made, which saves their memory.
    What is `wanted` of the forward pass is observed on the way, so that it need not run again.
    Those tensors' values may then be `OnDevice`.
    The runs after the first `likely_enough` are not begun until the caller asks for one.
    """
    workers = gradient_workers(graph, shapes, edges, device)
    routes, done = find_routes(runnable_part(graph), samples, runs, device), 0

    def prepare(route: Route, exact: bool) -> _Pass:
        nodes, extended = route.graph.by_name(), route.graph.clone()
        extended.outputs = []
        observer = Observer(extended, wanted or Wanted(tensors=()), samples)
        present = [edge for edge in edges if edge.node in nodes]
        try:
            backward = _Backward(extended, shapes, readout, present, exact, thinning)
        except Exception:  # the derivative rules are only for a graph that runs
            _require_forward_pass(graph, samples[route.runs[0]], device)
            raise
        count, kept = len(route.runs), observer.tensors
        session = Session(extended, device, fuse=True, workers=workers, runs=count, kept=kept)
        return _Pass(backward, observer, session)

    def work(job: tuple[int, Feed]) -> R:
        position, feed = job
        backward, observer, session = passes[runs[position]]
        feed = readout.padding.shortened(feed, position)
        counted = readout.padding.counted(samples, runs[position], feed)
        results = session(feed | backward.own_feed(position, counted))
        gradients = replace(backward.read(results), counted=counted)
        gradients.observed = observer.reduce(position, results, counted, for_each)
        return reduce(position, gradients)

    def results(first: int) -> Generator[R, None, None]:
        for start, end in itertools.pairwise([first, max(first, likely_enough), len(runs)]):
            yield from in_order(work, enumerate(samples.feeds(runs[start:end]), start), workers)

    passes: dict[int, _Pass] = {}  # by run
    for exact in (True, False):
        try:
            for route in routes:
                passes |= dict.fromkeys(route.runs, prepare(route, exact))
            with spare_cores(workers) as for_each, contextlib.closing(results(done)) as pending:
                for result in track(pending, _LABEL, len(runs) - done, ADVICE):
                    done += 1
                    yield result
            return
        except RunError as error:
            passes.clear()
            if wanted is not None:
                _require_forward_pass(graph, samples[runs[done]], device)
            outcome = "more coarsely" if exact else "not at all, and little can be recovered"
            warn(f"the gradient pass failed, so layers' errors are weighed {outcome}: {error}")


def _require_forward_pass(graph: Graph, feed: Feed, device: str) -> None:
    """The model has not run on this sample before, so the fault may be its own."""
    with blaming_the_model(feed):
        Session(runnable_part(graph).clone(), device, once=True)(feed)


class _Pass(NamedTuple):
    backward: _Backward
    observer: Observer
    session: Session


class _Backward:
    """Extends `graph` by its own backward pass, and adds to its outputs."""

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[str, Shape],
        readout: Readout,
        edges: Sequence[Edge],
        exact: bool,
        thinning: Mapping[str, Thinning] | None = None,
    ) -> None:
        read, shapes = readout.attach(graph), {**readout.shapes, **shapes}
        self.graph, self._shapes, self._write = graph, shapes, Writer(graph, "gradient")
        self._readout, self._masks = readout, dict[str, str]()
        self._judged = {name for each in readout.sources.values() for name in each}
        self.seed = gs.Variable(graph.fresh("seed"), np.dtype(np.int64), ())
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], PRIME_PERIOD)
        self._draws, self._thinning = 0, thinning or {}
        self._edges = {(edge.node, edge.slot): edge for edge in edges}
        self._names: dict[str, dict[str | Edge, str]] = {"edges": {}}
        forward, known = list(graph.nodes), graph.all_tensors()
        graph.inputs.append(self.seed)
        tensors = dict.fromkeys(edge.tensor for edge in edges)
        for name in tensors:
            self._expose("values", name, known[name])

        pending: dict[str, list[gs.Tensor]] = {}
        masks = {title: self._mask_input(title) for title in read}
        for title, tensor in read.items():
            pending.setdefault(tensor.name, []).append(self._direction(title, tensor, masks[title]))
        for name in (name for name in readout.raw_weights if name in read):
            factor = self._write("Mul", masks[name], readout.raw_weights[name])
            direction = self._write("Mul", self._noise_like(known[name]), factor)
            pending.setdefault(name, []).append(direction)
        through_edges: dict[str, list[gs.Tensor]] = {}
        needed = _downstream(forward, tensors)
        for node in reversed(forward):
            for tensor in node.outputs:
                self._expose_slopes(tensor.name, through_edges.pop(tensor.name, []))
            gradients = [self._total(pending.pop(tensor.name, [])) for tensor in node.outputs]
            if not any(gradients):
                continue
            if gradients[0] and any((node.name, slot) in self._edges for slot in (0, 1)):
                self._reduce_layer(node, gradients[0])
            is_exact = exact and knows_shapes(node, shapes)
            shared: dict[str, Any] = {}
            for slot, tensor in enumerate(node.inputs):
                if tensor.name in needed and self._is_differentiable(tensor):
                    step = Step(
                        self._write, shapes, self._noise_like, node, slot, gradients, shared
                    )
                    gradient = derivative(step, exact=is_exact)
                    pending.setdefault(tensor.name, []).append(gradient)
                    if edge := self._edges.get((node.name, slot)):
                        through_edges.setdefault(tensor.name, []).append(gradient)
                        self._expose("edges", edge, self._write("ReduceSumSquare", gradient))
        for name, parts in through_edges.items():
            self._expose_slopes(name, parts)
        graph.tidy()

    def own_feed(self, position: int, counted: Counted) -> Feed:
        masks = {name: self._readout.mask(title, counted) for title, name in self._masks.items()}
        feed = {name: mask.astype(np.float32) for name, mask in masks.items()}
        return feed | {self.seed.name: np.array(position)}

    def read(self, results: Feed) -> Gradients:
        found = {
            kind: {key: results[name] for key, name in names.items()}
            for kind, names in self._names.items()
        }
        found["edges"] = {edge: total.item() for edge, total in found["edges"].items()}
        return Gradients(**found)  # type: ignore[arg-type]

    def _is_differentiable(self, tensor: gs.Tensor) -> bool:
        """One of no known type has a shape only past an operator that the user supplied."""
        is_fp32 = tensor.dtype is None or tensor.dtype == np.float32
        return tensor.name in self._judged or (tensor.name in self._shapes and is_fp32)

    def _expose(self, kind: str, key: str | Edge, tensor: gs.Tensor) -> None:
        self._names.setdefault(kind, {})[key] = tensor.name
        self.graph.outputs.append(tensor)

    def _expose_slopes(self, name: str, parts: list[gs.Tensor]) -> None:
        if not parts:
            return
        if name in self._thinning:
            write, (leading_axes, stride) = self._write, self._thinning[name]
            start = write("Mod", self.seed, write.ints(stride))
            every_few = start, write.ints(2**62), write.ints(1), write.ints(stride)
            rows = [write("Flatten", each, axis=leading_axes) for each in parts]
            parts = [write("Slice", each, *every_few) for each in rows]
        self._expose("slopes", name, self._total(parts))

    def _total(self, parts: list[gs.Tensor]) -> gs.Tensor | None:
        return self._write("Sum", *parts) if len(parts) > 1 else next(iter(parts), None)

    def _noise_like(self, tensor: gs.Tensor) -> gs.Tensor:
        self._draws += 1
        start = self._write("Add", self._write("Mul", self.seed, 7919), self._draws * 104729)
        return self._write.repeated(self._signs, self._write("Shape", tensor), start)

    def _mask_input(self, title: str) -> gs.Tensor:
        self._masks[title] = self.graph.fresh("counted")
        self.graph.inputs.append(gs.Variable(self._masks[title], np.dtype(np.float32)))
        return self.graph.inputs[-1]

    def _direction(self, title: str, tensor: gs.Tensor, mask: gs.Tensor) -> gs.Tensor:
        write, weights = self._write, self._readout.weights[title]
        parts = None if self._readout.is_made(title) else label_parts(self.graph, tensor)
        if parts and len(parts[1]) == len(weights):
            factor = write("Gather", weights, write("Cast", parts[0], to=TensorProto.INT64))
        else:  # one part; or the user's file, which `weights` are of, is assembled otherwise
            factor = write.tensor(np.float32(min(weights[weights > 0], default=0)))
        factor = write("Mul", factor, mask)
        weighted_output = write("Mul", write("Cast", tensor, to=TensorProto.FLOAT), factor)
        self._expose("signals", title, write("ReduceSumSquare", weighted_output))
        return write("Mul", self._noise_like(tensor), factor)

    def _reduce_layer(self, node: gs.Node, gradient: gs.Tensor) -> None:
        if (layer := weighted(node)) and layer.is_plain:
            rank = len(self._shapes[node.outputs[0].name])
            rows = self._write("Flatten", gradient, axis=2 if layer.is_convolution else rank - 1)
            axes = self._write.ints(1 if layer.is_convolution else 0)
            squared = self._write("Mul", rows, rows)  # ReduceSumSquare is slow along an axis
            for kind, terms in ("squares", squared), ("sums", rows):
                reduced = self._write("ReduceSum", terms, axes)
                shape = self._write.ints(-1, layer.output_channels)
                self._expose(kind, node.name, self._write("Reshape", reduced, shape))


def _downstream(nodes: Sequence[gs.Node], tensors: Collection[str]) -> set[str]:
    reached = set(tensors)
    for node in nodes:
        if op_of(node) not in READ_ONLY_SHAPE and any(t.name in reached for t in node.inputs):
            reached.update(tensor.name for tensor in node.outputs if tensor.name)
    return reached
