"""Simulating a plan only from the first layer at which it differs from an earlier one.

A tensor's digest covers all that it is computed from: operators, attributes and constants, but no
names. So two tensors with one digest have the same values, whichever plan they are in. Each
simulation keeps what crosses a few narrow places in its graph, and a later one starts from there.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import LazyConstant, is_constant
from trtq.graph.identity import digest_of_array
from trtq.graph.ir import Graph, is_opaque, op_of
from trtq.graph.operators import LAYER_OPS, READ_ONLY_SHAPE
from trtq.graph.signature import Feed, Shape
from trtq.samples.storage import Spool
from trtq.system.threads import each_layer

_STRETCHES = 8  # of equally many layers, each of which may end in a checkpoint
_WORTH_KEEPING = 32  # elements that are not computed again, for each one that is kept
_WORTH_KEEPING_FOR_SURE = 4  # if it is known that they will be needed
_MOST_BYTES = 1 << 28


class Resumption(NamedTuple):
    """Tensors' names, each with its digest."""

    restored: Mapping[str, str]
    kept: Mapping[str, str]


class _Stored(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: Shape


class Checkpoints:
    """Of so many `runs`, which are the same in every simulation. `shapes` are the float model's."""

    def __init__(self, runs: int, shapes: Mapping[str, Shape]) -> None:
        self._runs, self._shapes = runs, shapes
        self._spool, self._bytes = Spool(), 0
        self._stored: dict[str, dict[int, _Stored]] = {}  # by digest and run

    def close(self) -> None:
        self._spool.close()

    def resume(self, graph: Graph) -> Resumption:
        """Make inputs of `graph`'s tensors that are stored, and outputs of those to keep."""
        _compute_constants(graph)
        digests, sizes = _digests(graph), _sizes(graph, self._shapes)
        whole = {digest for digest, runs in self._stored.items() if len(runs) == self._runs}
        made = [t for node in graph.nodes for t in node.outputs if t.name]
        given = [tensor for tensor in made if digests[tensor.name] in whole]
        for tensor in given:
            _detach(graph, tensor)
        graph.tidy()
        restored = [tensor for tensor in given if tensor.outputs or graph.is_output(tensor)]
        graph.inputs += restored

        kept: dict[str, gs.Tensor] = {}
        for crossing in _narrow_places(graph, sizes):
            new = {digests[t.name]: t for t in crossing if digests[t.name] not in kept}
            size = self._runs * sum(
                sizes[t.name] * np.dtype(t.dtype).itemsize for t in new.values()
            )
            if self._bytes + size <= _MOST_BYTES:
                self._bytes += size
                kept |= new
        graph.outputs += list(kept.values())
        return Resumption(
            restored={tensor.name: digests[tensor.name] for tensor in restored},
            kept={tensor.name: digest for digest, tensor in kept.items()},
        )

    def restore(self, resumption: Resumption, run: int) -> Feed:
        stored = {name: self._stored[digest][run] for name, digest in resumption.restored.items()}
        return {name: self._spool.read(*each) for name, each in stored.items()}

    def keep(self, resumption: Resumption, run: int, results: Feed) -> None:
        """Several threads may call this at once."""
        for name, digest in resumption.kept.items():
            values = results[name]
            stored = _Stored(self._spool.append(values), values.dtype, values.shape)
            self._stored.setdefault(digest, {})[run] = stored


def _detach(graph: Graph, tensor: gs.Tensor) -> None:
    """From the node that makes it."""
    node = tensor.inputs[0]
    unused = gs.Variable(graph.fresh(tensor.name), tensor.dtype)
    node.outputs = [unused if each is tensor else each for each in node.outputs]
    tensor.shape = None


def _compute_constants(graph: Graph) -> None:
    """Once, for their digests and the session alike."""
    lazy = [t for t in graph.all_tensors().values() if isinstance(t, LazyConstant) and not t.narrow]
    for tensor, values in zip(lazy, each_layer(lambda each: each.values, lazy), strict=True):
        if not graph.is_output(tensor):
            graph.replace(tensor, gs.Constant(tensor.name, values))


def _digests(graph: Graph) -> dict[str, str]:
    def of_constant(tensor: gs.Constant) -> str:
        values = (getattr(tensor, "narrow", None) or tensor).values
        content = values.tolist() if values.dtype == object else digest_of_array(values)
        return _digest(str(tensor.dtype), str(values.dtype), values.shape, content)

    digests = {"": ""} | {tensor.name: _digest("input", tensor.name) for tensor in graph.inputs}
    constants = [tensor for tensor in graph.all_tensors().values() if is_constant(tensor)]
    digests |= {t.name: of_constant(t) for t in constants}
    for node in graph.nodes:
        attrs = [(name, _attribute(node.attrs[name])) for name in sorted(node.attrs)]
        inputs = [digests[tensor.name] for tensor in node.inputs]
        # Random numbers are seeded by the node's name.
        seed = node.name if op_of(node).startswith(("Random", "Bernoulli")) else ""
        of_node = _digest(op_of(node), graph.opset, seed, attrs, inputs, len(node.outputs))
        for slot, tensor in enumerate(node.outputs):
            if tensor.name:
                digests[tensor.name] = f"{of_node}:{slot}"
    return digests


def _attribute(value: Any) -> object:
    return value.SerializeToString() if hasattr(value, "SerializeToString") else value


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _sizes(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The elements of each tensor that depends on an input. One that lowering added, such as a
    Q's result, is taken to be as large as what it is made from."""
    sizes = {tensor.name: math.prod(shapes.get(tensor.name, ())) for tensor in graph.inputs}
    for node in graph.nodes:
        read = [sizes[tensor.name] for tensor in node.inputs if tensor.name in sizes]
        usual = 1 if op_of(node) in READ_ONLY_SHAPE else max(read, default=0)
        for tensor in node.outputs if read else ():
            if tensor.name:
                shape = shapes.get(tensor.name)
                sizes[tensor.name] = usual if shape is None else math.prod(shape)
    return sizes


def _narrow_places(graph: Graph, sizes: Mapping[str, int]) -> Iterator[list[gs.Tensor]]:
    """For the narrowest place in each stretch, the tensors that are made before it and needed
    after it. None that would cost more to keep than to compute again. The place before the first
    ConvTranspose comes first, since other targets' variants differ from there on."""
    end = len(graph.nodes)
    last_use = {t.name: index for index, node in enumerate(graph.nodes) for t in node.inputs}
    last_use |= {tensor.name: end for tensor in graph.outputs}
    lives = [
        (tensor, index, last_use[tensor.name])
        for index, node in enumerate(graph.nodes)
        for tensor in node.outputs
        if tensor.name in sizes and tensor.name in last_use
    ]
    # Place i is just after node i.
    changes, made, blocked = np.zeros((3, end + 1), np.int64)
    for tensor, first, last in lives:
        made[first] += sizes[tensor.name]
        changes[[first, last]] += sizes[tensor.name], -sizes[tensor.name]
        if not _can_be_stored(tensor):
            blocked[[first, last]] += 1, -1
    widths = np.where(blocked.cumsum() > 0, np.inf, changes.cumsum())
    work, saved = made.cumsum(), 0

    def crossing(place: int) -> list[gs.Tensor]:
        return [tensor for tensor, first, last in lives if first <= place < last]

    layers = [index for index, node in enumerate(graph.nodes) if op_of(node) in LAYER_OPS]
    for place in [index - 1 for index in layers[1:] if graph.nodes[index].op == "ConvTranspose"][
        :1
    ]:
        if _WORTH_KEEPING_FOR_SURE * widths[place] <= work[place]:
            yield crossing(place)
    for stretch in filter(len, np.array_split(layers, _STRETCHES)):
        backwards = np.arange(stretch[-1], stretch[0] - 1, -1)  # of equal places, the latest
        place = backwards[np.argmin(widths[backwards])]
        if _WORTH_KEEPING * widths[place] <= work[place] - saved:
            saved = work[place]
            yield crossing(place)


def _can_be_stored(tensor: gs.Tensor) -> bool:
    """Whether ONNX Runtime gives it and takes it as a plain array."""
    if tensor.dtype is None or is_opaque(tensor.inputs[0]):
        return False
    return np.dtype(tensor.dtype).isbuiltin == 1 and np.dtype(tensor.dtype).kind in "biuf"
