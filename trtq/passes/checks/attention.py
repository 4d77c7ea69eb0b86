"""The rules for attention, which TensorRT runs as one kernel only in some forms.

A block fuses in INT8 or FP8 if Q, K, V and the probabilities all have that format, and in float if
neither product has two quantized operands. Otherwise its scores are written to memory.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, made_by, op_of, producer
from trtq.graph.operators import MOVES
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.passes.checks.operands import quantized_operand, scaled_operand
from trtq.passes.checks.parser import label_of
from trtq.passes.checks.problem import Problem, warning
from trtq.plan.attention import KERNELS, attention_blocks
from trtq.targets.formats import FP8
from trtq.targets.target import Target

_FEWEST_FP8_KEYS = KERNELS[FP8].fewest_keys
_PARTS = ("Q", "K", "the probabilities", "V")
_APART = "so TensorRT runs the two products apart and writes the scores to memory"
_TAKE_OFF = "Take the pairs off Q, K, V and the probabilities."


def attention_problems(graph: Graph, target: Target) -> Iterator[tuple[str, Problem]]:
    """Each with the name of the block's first node."""
    if not target.fuses_int8_attention or not any(map(is_dq, graph.nodes)):
        return
    for node in graph.nodes:
        if op_of(node) == "Attention" and any(map(quantized_operand, node.inputs[:3])):
            problem = "an Attention node runs in float, whatever pairs stand before it"
            remedy = "Take them off, or write it as MatMuls with a pair after the Softmax too."
            yield label_of(node), warning("attention-operator", problem, remedy)
    for scores, mix in _products(graph):
        for found in _block_problems(scores, mix, target):
            yield label_of(scores), found


def _products(graph: Graph) -> list[tuple[gs.Node, gs.Node]]:
    """The two of each block. Blocks are found in a copy without pairs, as in a float model."""
    if not any(op_of(node) == "Softmax" for node in graph.nodes):
        return []
    bare = graph.clone()
    nodes = {}
    for index, copy in enumerate(bare.nodes):  # the model's own names may be missing or repeated
        copy.name = str(index)
        nodes[copy.name] = graph.nodes[index]
    for node in list(filter(is_dq, bare.nodes)):
        bare.replace(node.outputs[0], (Quantizer(node).q or node).inputs[0])
    for node in list(filter(_is_nan_guard, bare.nodes)):
        bare.replace(node.outputs[0], node.inputs[2])
    return [(nodes[block.scores], nodes[block.mix]) for block in attention_blocks(bare.tidy())]


def _is_nan_guard(node: gs.Node | None) -> bool:
    """PyTorch exports scaled_dot_product_attention with Where(IsNaN(p), 0, p) after the Softmax."""
    if node is None or op_of(node) != "Where" or made_by(node.inputs[0]) != "IsNaN":
        return False
    return producer(node.inputs[0]).inputs[0] is node.inputs[2]


def _is_guarded(probabilities: gs.Tensor) -> bool:
    node = producer(probabilities)
    while is_q(node) or is_dq(node) or op_of(node) in MOVES | {"Cast"}:
        node = producer(node.inputs[0])
    return _is_nan_guard(node)


def _block_problems(scores: gs.Node, mix: gs.Node, target: Target) -> Iterator[Problem]:
    operands = [scaled_operand(tensor) for tensor in (*scores.inputs, *mix.inputs)]
    if any(each.is_weight for each in operands if each is not None):
        return
    if not (all(operands[:2]) or all(operands[2:])):
        return
    formats = sorted({each.format for each in operands if each is not None})
    bare = [part for part, each in zip(_PARTS, operands, strict=True) if each is None]
    remedy = "Give Q, K, V and the probabilities pairs of one format, or none."
    if _is_guarded(mix.inputs[0]):
        problem = f"its attention block has a test for NaN after the Softmax, {_APART}"
        remedy = "Quantize the float model with trtq, which takes that test out."
        yield warning("attention-guarded", problem, remedy)
    elif bare:
        problem = f"its attention block has no pair on {' or '.join(bare)}, {_APART}"
        yield warning("attention-partial", problem, remedy)
    elif len(formats) > 1:
        problem = f"its attention block mixes {' and '.join(formats)}, {_APART}"
        yield warning("attention-partial", problem, remedy)
    elif formats == ["INT8"] and not _is_quantized(mix.outputs[0]):
        problem = f"its INT8 attention block has no pair on its result, {_APART}"
        yield warning("attention-partial", problem, "Put a pair there, or none in the block.")
    elif formats == ["FP8"]:
        yield from _fp8_size_problems(scores, target.fp8_head_sizes)


def _fp8_size_problems(scores: gs.Node, heads: range) -> Iterator[Problem]:
    """A dynamic number of keys is judged by the profile's minimum, which a model does not hold."""
    shape = tuple(scores.inputs[1].shape or ())
    if len(shape) < 2:
        return
    head, keys = shape[-2:]
    if isinstance(head, int) and head not in heads:
        fused = f"{heads[0]} to {heads[-1]} in steps of {heads.step}"
        problem = f"its FP8 attention has heads of {head}, not {fused}, {_APART}"
        yield warning("attention-size", problem, _TAKE_OFF)
    elif isinstance(keys, int) and keys < _FEWEST_FP8_KEYS:
        problem = f"its FP8 attention has {keys} keys, under {_FEWEST_FP8_KEYS}, {_APART}"
        yield warning("attention-size", problem, _TAKE_OFF)


def _is_quantized(result: gs.Tensor) -> bool:
    """Whether a Q reads it, perhaps after it is moved about."""
    tensors = [result]
    while tensors:
        for reader in tensors.pop().outputs:
            if is_q(reader):
                return True
            if op_of(reader) in MOVES | {"Cast"}:
                tensors += reader.outputs
    return False
