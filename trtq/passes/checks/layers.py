"""The rules for one layer, by the formats of its two operands."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.passes.checks.blocks import lone_weight_problems, mxfp8_problem
from trtq.passes.checks.fp8 import fp8_layer_problems
from trtq.passes.checks.operands import (
    QuantizedOperand,
    operands_of,
    scaled_operand,
    slot_to_change,
)
from trtq.passes.checks.problem import REPAIR, Problem, error, warning
from trtq.targets.target import Target

_KERNEL_FORMATS = {"INT8", "FP8", "INT4"}


def layer_problems(node: gs.Node, target: Target) -> Iterator[Problem]:
    operands = operands_of(node)
    found = [each for each in operands if each is not None]
    formats = {each.format for each in found}
    if "MXFP8" in formats:
        if target.releases.rtx:
            yield mxfp8_problem()
    elif len(found) == 1 and len(operands) == 2:
        yield from _one_operand_problems(node, int(operands[0] is None), found[0])
    elif len(formats) == 2 and formats <= _KERNEL_FORMATS:
        problem = (
            f"its operands are {found[0].format} and {found[1].format}. TensorRT has no kernel "
            "for that, and its build can fail with an internal error"
        )
        by_hand = "Give both operands one format, or an INT4 weight a float input."
        yield error("mixed-formats", problem, by_hand if slot_to_change(node) is None else REPAIR)
    elif formats == {"FP8"} and len(found) == 2:
        yield from fp8_layer_problems(node, found, target)


def _one_operand_problems(node: gs.Node, slot: int, operand: QuantizedOperand) -> Iterator[Problem]:
    if operand.is_packed_weight:
        yield from lone_weight_problems(node, slot, operand)
        return
    bare = node.inputs[1 - slot]
    if node.op == "MatMul" and not operand.is_weight and scaled_operand(bare) is not None:
        return  # attention's 1/√d may follow a pair
    kind = "weight" if is_constant(bare) else "input"
    problem = f"only one operand is quantized, not its {kind} {bare.name!r}, so it runs in float"
    yield warning("one-operand", problem, "Quantize both operands, or neither.")
