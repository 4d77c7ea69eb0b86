"""Attention blocks, which are quantized whole or not at all.

TensorRT runs a block as one INT8 kernel if Q, K, V, the softmax's result and the block's own result
each have a pair. With fewer it runs the two products apart and writes the scores to memory, which
is worse than the one FP16 kernel that it gives a block with no pair. The fifth pair is that of the
output projection, and FP8 can do without it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, made_by, op_of, producer
from trtq.graph.operators import LAYER_OPS, READ_ONLY_SHAPE, RESHAPES
from trtq.graph.signature import Profile, Shape
from trtq.plan.plan import Plan
from trtq.targets.formats import FP8, INT8, Format


class FusedKernel(NamedTuple):
    """What one format's fused kernel takes."""

    head_sizes: Collection[int]
    fewest_keys: int  # at the profile's smallest shapes
    most_tokens: int
    needs_fifth_pair: bool


# In NVIDIA's guide and on TensorRT-RTX 1.7.
KERNELS: dict[Format, FusedKernel] = {
    INT8: FusedKernel((16, 32, 64), fewest_keys=0, most_tokens=512, needs_fifth_pair=True),
    FP8: FusedKernel(range(1, 257), fewest_keys=32, most_tokens=4096, needs_fifth_pair=False),
}
_MOVES = RESHAPES | {"Transpose", "Cast"}
_SCALES_AND_MASKS = _MOVES | {"Add", "Sub", "Mul", "Div", "Where"}
_FROM_A_PROJECTION = _MOVES | {"Split", "Slice", "Gather", "Add", "Mul", "Div"}
_MOST_STEPS = 8  # from the first product to the softmax


class Block(NamedTuple):
    scores: str  # the MatMul of Q and K
    mix: str  # that of the probabilities and V
    projection: str | None  # the layer that alone reads the result
    zeroing: str | None = None  # a Mul between them, for rows whose keys are all masked

    @property
    def products(self) -> tuple[str, str]:
        return self.scores, self.mix

    def parts(self, format: Format) -> tuple[str | None, ...]:
        """The layers that must all be quantized for the block to fuse."""
        needs_projection = format not in KERNELS or KERNELS[format].needs_fifth_pair
        return (*self.products, self.projection) if needs_projection else self.products

    def can_fuse_in(self, plan: Plan) -> bool:
        """Whether it would, were its products quantized."""
        rest = set(self.parts(plan.format)) - set(self.products)
        return rest <= set(plan.quantized_layers) and plan.fp32.keys().isdisjoint(self.products)


class Tokens(NamedTuple):
    queries: int
    keys: int


@dataclass(frozen=True)
class Surveyed:
    """The most tokens and fewest keys of any fusable block, when the inputs had these shapes."""

    tokens: int
    inputs: dict[str, Shape]
    keys: int = 0


def attention_blocks(graph: Graph) -> list[Block]:
    blocks = []
    for softmax in (node for node in graph.nodes if op_of(node) == "Softmax"):
        scores, mix = product_before(softmax.inputs[0]), _reader_past_moves(graph, softmax)
        if scores is not None and mix is not None and is_product(mix):
            reader = _reader_past_moves(graph, mix)
            zeroing = reader.name if reader is not None and _zeroes_rows(reader) else None
            reader = _reader_past_moves(graph, reader) if zeroing else reader
            projection = reader.name if reader is not None and _has_weight(reader) else None
            blocks.append(Block(scores.name, mix.name, projection, zeroing))
    return blocks


def packed_projections(graph: Graph) -> set[str]:
    """The layers that make a block's keys, and its queries or values too, for a Split to part."""
    nodes, found = graph.by_name(), set()
    for block in attention_blocks(graph):
        queries, keys = map(_layer_before, nodes[block.scores].inputs)
        values = _layer_before(nodes[block.mix].inputs[1])
        found |= {keys} & {queries, values}
    return {name for name in found if name}


def _layer_before(tensor: gs.Tensor) -> str | None:
    """The weighted layer whose result this is, moved about, scaled and with its bias."""
    while op_of(node := producer(tensor)) in _FROM_A_PROJECTION:
        is_first = not is_constant(node.inputs[0])
        tensor = node.inputs[0 if is_first or len(node.inputs) < 2 else 1]
    return node.name if node is not None and _has_weight(node) else None


def fusable_blocks(
    graph: Graph, shapes: Mapping[str, Shape], format: Format = INT8
) -> dict[Block, Tokens]:
    """Those that the fused kernel takes at these shapes."""
    nodes, kernel, found = graph.by_name(), KERNELS[format], {}
    for block in attention_blocks(graph):
        tensors = (*nodes[block.scores].inputs, nodes[block.mix].inputs[1])
        known = [shapes[tensor.name] for tensor in tensors if tensor.name in shapes]
        if None in block.parts(format) or len(known) < 3 or min(map(len, known)) < 3:
            continue
        queries, keys, values = known
        head, tokens = queries[-1], Tokens(queries[-2], keys[-1])
        fits = kernel.fewest_keys <= tokens.keys and max(tokens) <= kernel.most_tokens
        if fits and head == values[-1] and head in kernel.head_sizes:
            found[block] = tokens
    return found


def surveyed(blocks: Collection[Tokens], inputs: Mapping[str, Shape]) -> Surveyed:
    return Surveyed(max(map(max, blocks)), dict(inputs), min(each.keys for each in blocks))


def stays_fused(seen: Surveyed | None, profiles: Sequence[Profile], format: Format = INT8) -> bool:
    """Whether no profile can bring too many tokens or too few, were they to change as an input
    does."""
    if seen is None:
        return True
    factors = [1.0]
    for name, shapes in (item for profile in profiles for item in profile.items()):
        for end in (shapes.min, shapes.max):
            sizes = list(zip(end, seen.inputs.get(name, end), strict=False))
            if sizes and sizes[0][1] == 1:  # the batch
                del sizes[0]
            factors.append(math.prod(size / max(surveyed, 1) for size, surveyed in sizes))
    kernel = KERNELS[format]
    has_enough = round(seen.keys * min(factors)) >= kernel.fewest_keys
    return has_enough and round(seen.tokens * max(factors)) <= kernel.most_tokens


def is_product(node: gs.Node) -> bool:
    return op_of(node) == "MatMul" and not any(map(is_constant, node.inputs))


def _zeroes_rows(node: gs.Node) -> bool:
    """Whether it multiplies by 0 or 1, as `unguard_softmax` leaves it."""
    factor = node.inputs[1] if op_of(node) == "Mul" else None
    while factor is not None and made_by(factor) in ("Cast", "ReduceMax"):
        factor = producer(factor).inputs[0]
    return factor is not None and factor.dtype == bool


def _has_weight(node: gs.Node) -> bool:
    return op_of(node) in LAYER_OPS and any(map(is_constant, node.inputs[:2]))


def product_before(tensor: gs.Tensor) -> gs.Node | None:
    tensors = [tensor]
    for _ in range(_MOST_STEPS):
        makers = [producer(each) for each in tensors if each.inputs]
        for maker in filter(is_product, makers):
            return maker
        passed = [maker for maker in makers if op_of(maker) in _SCALES_AND_MASKS]
        tensors = [t for node in passed for t in node.inputs[: 1 if node.op in _MOVES else None]]
    return None


def _reader_past_moves(graph: Graph, node: gs.Node) -> gs.Node | None:
    """The one node that computes with the result of `node`, as its first operand."""
    while not graph.is_output(node.outputs[0]):
        result = node.outputs[0]
        readers = [reader for reader in result.outputs if op_of(reader) not in READ_ONLY_SHAPE]
        if len(readers) != 1 or readers[0].inputs[0] is not result:
            return None
        node = readers[0]
        if op_of(node) not in _MOVES:
            return node
    return None
