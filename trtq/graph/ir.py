"""The graph that every pass works on: GraphSurgeon's, without its recursion and name clashes.

Bodies stay ONNX messages, unless they are lifted as in `branches.py`. The outer tensors that they
read are appended to the node's inputs, so passes treat it like any node that they do not know.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.constants import is_constant
from trtq.graph.operators import LAYER_OPS, READ_ONLY_SHAPE
from trtq.graph.protos import subgraphs
from trtq.graph.signature import Array

CAPTURES = "trtq.captures"  # attribute: the bodies' names for the node's last inputs
LIFTED = "trtq.lifted"  # attribute of a lifted If: the tensors that its bodies captured
NOTES = "trtq.notes"  # attribute: a NodeProto with the doc string and the metadata


class Graph(gs.Graph):
    """`header` is the model without its nodes and weights: opsets, metadata, declared types."""

    def __init__(self, header: onnx.ModelProto, opset: int, taken: Iterable[str] = ()) -> None:
        super().__init__(opset=opset)
        self.nodes: list[gs.Node] = []
        self.header = header
        self.taken = dict.fromkeys(taken, 0)

    def fresh(self, stem: str) -> str:
        """`stem`, with a number after it if a node or a tensor has that name."""
        name = stem
        while name in self.taken:
            self.taken[stem] += 1
            name = f"{stem}_{self.taken[stem]}"
        self.taken[name] = 0
        return name

    def constant(self, stem: str, values: Any, dtype: Any = None) -> gs.Constant:
        return gs.Constant(self.fresh(stem), np.asarray(values, dtype))

    def add(
        self,
        op: str,
        inputs: Sequence[gs.Tensor],
        stem: str,
        dtype: Any = None,
        **attrs: Any,
    ) -> gs.Variable:
        """Append a node with one new output, and return that."""
        output = gs.Variable(self.fresh(stem), None if dtype is None else np.dtype(dtype))
        self.add_node(op, inputs, [output], **attrs)
        return output

    def add_node(
        self, op: str, inputs: Sequence[gs.Tensor], outputs: Sequence[gs.Tensor], **attrs: Any
    ) -> gs.Node:
        name = self.fresh(f"{outputs[0].name}/{op}")
        self.nodes.append(gs.Node(op, name, attrs, list(inputs), list(outputs)))
        return self.nodes[-1]

    def all_tensors(self) -> dict[str, gs.Tensor]:
        linked = (t for node in self.nodes for t in (*node.inputs, *node.outputs))
        return {t.name: t for t in (*self.inputs, *linked, *self.outputs) if t.name}

    def by_name(self) -> dict[str, gs.Node]:
        return {node.name: node for node in self.nodes}

    def is_output(self, tensor: gs.Tensor) -> bool:
        return any(tensor is output for output in self.outputs)

    def sole_reader(self, tensor: gs.Tensor) -> Any:
        """The one node that reads `tensor`, or None if anything else does too."""
        only = len(tensor.outputs) == 1 and not self.is_output(tensor)
        return tensor.outputs[0] if only else None

    def replace(self, old: gs.Variable, new: gs.Tensor) -> None:
        """Make everything that reads `old` read `new`. A graph output keeps its name."""
        if self.is_output(old):
            for node in list(old.inputs):
                node.outputs = [
                    gs.Variable(self.fresh(t.name), t.dtype) if t is old else t
                    for t in node.outputs
                ]
            self.add_node("Identity", [new], [old])
        reroute(old, new, list(old.outputs))

    def tidy(self) -> Graph:
        """Drop what no output needs, and sort, moving as few nodes as possible.

        A node that a pass appended comes right before its first reader, or, if it only feeds an
        output, where it is.
        """
        live: dict[int, gs.Node] = {}
        stack = [node for tensor in self.outputs for node in tensor.inputs]
        while stack:
            node = stack.pop()
            if id(node) not in live:
                live[id(node)] = node
                stack += producers(node)
        for node in self.nodes:
            if id(node) not in live:
                node.inputs.clear()
        self.nodes = _sorted([node for node in self.nodes if id(node) in live])
        return self

    def clone(self) -> Graph:
        """A copy that shares only the values of constants."""
        twin = Graph(self.header, self.opset)
        twin.taken = dict(self.taken)
        copies = {name: tensor.copy() for name, tensor in self.all_tensors().items()}

        def mapped(tensors: Sequence[gs.Tensor]) -> list[gs.Tensor]:
            return [copies[t.name] if t.name else gs.Variable.empty() for t in tensors]

        twin.nodes = [
            gs.Node(n.op, n.name, dict(n.attrs), mapped(n.inputs), mapped(n.outputs), n.domain)
            for n in self.nodes
        ]
        twin.inputs, twin.outputs = mapped(self.inputs), mapped(self.outputs)
        return twin


def _sorted(nodes: list[gs.Node]) -> list[gs.Node]:
    """Kahn's algorithm from the outputs back, always taking the latest node that is free."""
    position = {id(node): index for index, node in enumerate(nodes)}
    parents = [{position[id(parent)] for parent in producers(node)} for node in nodes]
    readers = [0] * len(nodes)
    for indices in parents:
        for index in indices:
            readers[index] += 1
    free = [-index for index, count in enumerate(readers) if not count]
    heapq.heapify(free)
    order = []
    while free:
        index = -heapq.heappop(free)
        order.append(nodes[index])
        for parent in parents[index]:
            readers[parent] -= 1
            if not readers[parent]:
                heapq.heappush(free, -parent)
    if len(order) < len(nodes):
        stuck = nodes[max(index for index, count in enumerate(readers) if count)]
        raise InputError(f"the graph has a cycle at node {stuck.name!r}. Export the model again.")
    return order[::-1]


def reroute(old: gs.Tensor, new: gs.Tensor, readers: Iterable[gs.Node]) -> None:
    for node in readers:
        for slot, tensor in enumerate(node.inputs):
            if tensor is old:
                node.inputs[slot] = new


def producer(tensor: gs.Tensor) -> Any:
    """The node that makes `tensor`, or None. `op_of` takes either."""
    return tensor.inputs[0] if tensor.inputs else None


def producers(node: gs.Node) -> list[gs.Node]:
    return [tensor.inputs[0] for tensor in node.inputs if tensor.inputs]


def op_of(node: gs.Node | None) -> str:
    """The standard operator that `node` is; a custom one is qualified by its domain."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op}" if node.domain else str(node.op)


def is_custom(node: gs.Node) -> bool:
    return bool(node.domain) or not onnx.defs.has(node.op)


def is_opaque(node: gs.Node) -> bool:
    """Whether the types that `node` takes are beyond our changing."""
    containers = any(word in node.op for word in ("Sequence", "Optional", "BitCast"))
    return is_custom(node) or CAPTURES in node.attrs or LIFTED in node.attrs or containers


def made_by(tensor: gs.Tensor) -> str:
    return op_of(producer(tensor))


def given(node: gs.Node, slot: int) -> gs.Tensor | None:
    """An optional input."""
    return node.inputs[slot] if slot < len(node.inputs) and node.inputs[slot].name else None


def constant_at(node: gs.Node, slot: int) -> Array | None:
    tensor = given(node, slot)
    return tensor.values if tensor is not None and is_constant(tensor) else None


def constant_slot(node: gs.Node) -> int | None:
    """For a node with one constant and one variable operand, the constant's position."""
    slots = [slot for slot, tensor in enumerate(node.inputs) if is_constant(tensor)]
    return slots[0] if len(slots) == 1 and len(node.inputs) == 2 else None


def is_float(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype in (np.float32, np.float16)


def is_real(tensor: gs.Tensor) -> bool:
    """Of any float type."""
    return tensor.dtype is not None and "float" in np.dtype(tensor.dtype).name


def varying_tensors(graph: Graph) -> set[str]:
    """Those that carry data: all that follows from a float input, a table look-up or a layer."""
    varying = {tensor.name for tensor in graph.inputs if is_real(tensor)}
    for node in graph.nodes:
        op, reads_data = op_of(node), any(tensor.name in varying for tensor in node.inputs)
        looks_up = op == "Gather" and is_real(node.inputs[0]) and is_constant(node.inputs[0])
        if op in LAYER_OPS or looks_up or (reads_data and op not in READ_ONLY_SHAPE):
            varying.update(tensor.name for tensor in node.outputs)
    return varying


def bodies(node: gs.Node) -> Iterator[onnx.GraphProto]:
    return subgraphs(a for a in node.attrs.values() if isinstance(a, onnx.AttributeProto))
