"""Replacing one node by several, under the old names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.convert import rewrite_bodies
from trtq.graph.ir import Graph, bodies, given, op_of, reroute
from trtq.graph.protos import all_nodes
from trtq.graph.types import infer_types

TO_THE_END = np.iinfo(np.int32).max  # of a Slice


class Expansion:
    """Writes the nodes that stand for `node`: `write("Mul", x, 0.5)`.

    A float becomes a constant of the type of the node's first input. An int or a list of ints
    becomes an INT64 constant.
    """

    def __init__(self, graph: Graph, node: gs.Node) -> None:
        self.graph, self.node = graph, node

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> gs.Variable:
        stem = f"{self.node.name}/{op}"
        return self.graph.add(op, [self._tensor(each, stem) for each in inputs], stem, **attrs)

    def layer(self, op: str, *inputs: Any, **attrs: Any) -> gs.Variable:
        """The node that carries on the old node's name."""
        result = self(op, *inputs, **attrs)
        result.inputs[0].name = self.node.name
        return result

    def biased(self, tensor: gs.Tensor, slot: int) -> gs.Tensor:
        bias = given(self.node, slot)
        return tensor if bias is None else self("Add", tensor, bias)

    def split(self, tensor: gs.Tensor, sizes: Any, count: int, axis: int) -> list[gs.Variable]:
        stem = f"{self.node.name}/Split"
        parts = [gs.Variable(self.graph.fresh(stem)) for _ in range(count)]
        self.graph.add_node("Split", [tensor, self._tensor(sizes, stem)], parts, axis=axis)
        return parts

    def size(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        """The length of an axis as a vector of one, which is a constant if it can be."""
        length = static_size(tensor, axis)
        if length is not None:
            return self._tensor([length], f"{self.node.name}/size")
        return self("Gather", self("Shape", tensor), [axis])

    def positions(self, length: gs.Tensor) -> gs.Variable:
        """From 0 up to `length`, which is a vector of one."""
        return self("Range", 0, self("Squeeze", length, [0]), 1)

    def refusal(self, problem: str, remedy: str) -> InputError:
        return InputError(f"node {self.node.name!r} ({self.node.op}): {problem}. {remedy}")

    def _tensor(self, value: Any, stem: str) -> gs.Tensor:
        if isinstance(value, gs.Tensor):
            return value
        if value is None:
            return gs.Variable.empty()
        if np.asarray(value).dtype.kind != "f" or not np.size(value):
            return self.graph.constant(stem, value, np.int64)
        constant = self.graph.constant(stem, value, np.float32)
        return self.graph.add("CastLike", [constant, self.node.inputs[0]], stem)


# What stands for the node's first output, or for each of them. None leaves the node as it is.
Rule: TypeAlias = Callable[[Expansion, gs.Node], gs.Tensor | Sequence[gs.Tensor | None] | None]


def static_size(tensor: gs.Tensor, axis: int) -> int | None:
    shape = tensor.shape
    if shape is None or not -len(shape) <= axis < len(shape):
        return None
    return int(shape[axis]) if isinstance(shape[axis], (int, np.integer)) else None


def is_read(graph: Graph, node: gs.Node, slot: int) -> bool:
    """Whether anything needs an optional output."""
    if slot >= len(node.outputs):
        return False
    return bool(node.outputs[slot].outputs) or graph.is_output(node.outputs[slot])


def everywhere(graph: Graph, ops: Collection[str], rewrite: Callable[[Graph], int]) -> int:
    """Apply `rewrite`, which counts its changes, to `graph` and each body that has `ops`."""
    count = rewrite(graph) if any(op_of(node) in ops for node in graph.nodes) else 0
    inner = (each for node in graph.nodes for body in bodies(node) for each in all_nodes(body))
    if any(_qualified(node) in ops for node in inner):
        count += rewrite_bodies(graph, lambda body: everywhere(body, ops, rewrite))
    return count


def expand(graph: Graph, rules: Mapping[str, Rule], *, typed: bool = False) -> int:
    """Apply each operator's rule, in bodies too. Returns how many nodes were replaced.

    Rules that are `typed` look at their inputs' ranks. Inference stops at an operator that it does
    not know, so such a node waits until those before it are replaced.
    """

    def rewrite(each: Graph) -> int:
        count, waiting = 0, [node for node in each.nodes if op_of(node) in rules]
        while waiting:
            ready = waiting
            if typed:
                infer_types(each)
                ready = [node for node in waiting if _has_ranks(node)] or waiting
            count += sum(replace_node(each, node, rules[op_of(node)]) for node in ready)
            done = set(map(id, ready))
            waiting = [node for node in waiting if id(node) not in done]
            each.tidy()
        return count

    return everywhere(graph, rules, rewrite)


def replace_node(graph: Graph, node: gs.Node, rule: Rule) -> bool:
    """The graph needs tidying afterwards."""
    first_new, write = len(graph.nodes), Expansion(graph, node)
    found = rule(write, node)
    if found is None:
        return False
    results = [found] if isinstance(found, gs.Tensor) else list(found)
    results += [None] * (len(node.outputs) - len(results))
    for slot, result in enumerate(results):
        if result is None and is_read(graph, node, slot):
            raise write.refusal(
                f"its output {node.outputs[slot].name!r} is read, and TensorRT cannot compute it",
                "Export the model for inference, without that output.",
            )
    originals, new_nodes = list(node.outputs), set(map(id, graph.nodes[first_new:]))
    node.outputs.clear()
    for original, result in zip(originals, results, strict=False):
        if result is None or not original.name:
            continue
        if result.inputs and id(result.inputs[0]) in new_nodes:
            maker = result.inputs[0]
            maker.outputs = [original if each is result else each for each in maker.outputs]
            reroute(result, original, list(result.outputs))
        else:
            graph.add_node("Identity", [result], [original])
    return True


def _has_ranks(node: gs.Node) -> bool:
    return all(tensor.shape is not None for tensor in node.inputs if tensor.name)


def _qualified(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
