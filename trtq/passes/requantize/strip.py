"""Take Q/DQ out of a graph, and note the grid that each tensor was rounded to.

A grid also clips. ONNX Runtime deletes every ReLU and lets the zero point do its work, so where a
grid's ends look like an activation function's, that function is put back.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import Graph, constant_at, op_of, producer
from trtq.graph.protos import onnx_type
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.graph.signature import Array
from trtq.graph.types import infer_types
from trtq.graph.writer import Writer
from trtq.passes.checks.dialects import type_fp4_codes
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.normalize.move_code_clips import move_code_clips
from trtq.passes.requantize.operators import expand_integer_operators
from trtq.passes.requantize.other_formats import strip_other_formats

_ON_CODES = ops.MOVES | {"MaxPool", "Resize", "Concat"}
_LOPSIDED = 3.0


@dataclass(frozen=True)
class Grid:
    """The values `step * k`, for k from `low` to `high`."""

    step: float
    low: int
    high: int
    unsigned: bool

    @property
    def reach(self) -> float:
        return self.step * max(-self.low, self.high)

    def rounded(self, values: Array) -> Array:
        return np.clip(np.rint(values / self.step), self.low, self.high) * self.step


@dataclass(frozen=True)
class WeightGrid:
    """`scale` and `zero` broadcast against the weight. `limits` are those of its codes."""

    scale: Array
    axis: int | None
    zero: Array
    limits: tuple[int, int]

    def rounded(self, weight: Array) -> Array:
        """Where a scale is unusable, the weight stays as it is."""
        with np.errstate(all="ignore"):
            codes = np.clip(np.rint(weight / self.scale) + self.zero, *self.limits)
            usable = np.isfinite(self.scale) & (np.abs(self.scale) > 1e-30)
            return np.where(usable, (codes - self.zero) * self.scale, weight)


@dataclass
class Stripped:
    activations: dict[str, Grid] = field(default_factory=dict)
    weights: dict[str, WeightGrid] = field(default_factory=dict)
    clips: int = 0
    biases: int = 0
    per_channel: bool = False  # whether any weight of the model, sound ones included, is


def code_limits(dtype: Any) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


def is_integer(quantizer: Quantizer) -> bool:
    return "int" in quantizer.code_type.name and not quantizer.is_blocked


def _parameters(quantizer: Quantizer, shape: tuple[int, ...]) -> tuple[Array, Array, int | None]:
    """Scale, zero point and axis. Scales that do not fit their axis go on one that they do fit."""
    scale, zero = np.asarray(quantizer.scale, np.float32), np.asarray(quantizer.zero, np.float32)
    rank, axis = len(shape), quantizer.axis
    fits = [i for i in (axis, *range(rank)) if -rank <= i < rank and shape[i] == scale.size]
    if scale.size == 1 or not fits:
        return np.asarray(scale.max()), np.asarray(zero.flat[0]), None
    view = (-1, *[1] * (rank - 1 - fits[0] % rank))
    return scale.reshape(view), np.resize(zero, scale.size).reshape(view), fits[0] % rank


def real_weight(graph: Graph, dq: Quantizer) -> gs.Constant:
    """The float weight behind a DQ: the one that its Q reads, if it has one."""
    if dq.q is not None and is_constant(dq.q.inputs[0]):
        weight = dq.q.inputs[0].copy()
        weight.name = graph.fresh(weight.name)
        return weight
    codes = dq.node.inputs[0]
    scale, zero, _ = _parameters(dq, tuple(codes.shape))
    scale = np.nan_to_num(scale, posinf=0, neginf=0)
    name, dtype = graph.fresh(f"{codes.name}/real"), dq.node.inputs[1].dtype
    return derive(name, codes, lambda w: (w.astype(np.float32) - zero) * scale, dtype=dtype)


def regularize(graph: Graph) -> int:
    """Fold constants, take Clips off codes, and expand integer operators. Returns how many of
    those operators there were."""
    type_fp4_codes(graph)
    fold_constants(graph)
    move_code_clips(graph)
    count = expand_integer_operators(graph)
    infer_types(graph)
    return count


def without_quantization(source: Graph) -> Graph:
    graph = source.clone()
    regularize(graph)
    strip_other_formats(graph)
    strip(graph, lambda _: True)
    return graph


def strip(graph: Graph, chosen: Callable[[Quantizer], bool]) -> Stripped:
    """Remove each `chosen` DQ of a regularized graph, and the Q nodes that only served those."""
    found = Stripped()
    done: dict[str, gs.Tensor] = {}
    picked = {id(n) for n in graph.nodes if (is_q(n) or is_dq(n)) and chosen(Quantizer(n))}
    for node in list(graph.nodes):
        dq = Quantizer(node)
        found.per_channel |= is_dq(node) and dq.scale is not None and dq.scale.size > 1
        if not (is_dq(node) and id(node) in picked and is_integer(dq)):
            continue
        static = dq.scale is not None and dq.zero is not None
        if static and is_constant((dq.q or node).inputs[0]):
            real = real_weight(graph, dq)
            if dq.code_type == np.int32:
                found.biases += 1
            else:
                scale, zero, axis = _parameters(dq, tuple(real.shape))
                found.weights[real.name] = WeightGrid(scale, axis, zero, code_limits(dq.code_type))
        else:
            real = _real(graph, node.inputs[0], dq, found, done)
        graph.replace(node.outputs[0], real)
    for node in list(graph.tidy().nodes):
        if is_q(node) and id(node) in picked and is_integer(Quantizer(node)):
            _spell_out(graph, Quantizer(node))
    infer_types(graph.tidy())
    return found


def _grid(quantizer: Quantizer) -> Grid | None:
    scale, zero = quantizer.scale, quantizer.zero
    if scale is None or zero is None:
        return None
    step = float(np.abs(scale).max())
    if not 1e-30 < step < np.inf:
        return None
    (low, high), shift = code_limits(quantizer.code_type), int(zero.flat[0])
    return Grid(step, low - shift, high - shift, unsigned=low == 0)


def _real(
    graph: Graph, codes: gs.Tensor, dq: Quantizer, found: Stripped, done: dict[str, gs.Tensor]
) -> gs.Tensor:
    """The float tensor that `codes` stand for, doing in float whatever was done to the codes."""
    if codes.name in done:
        return done[codes.name]
    node, write, grid = producer(codes), Writer(graph, dq.node.name), _grid(dq)
    dtype = dq.node.inputs[1].dtype
    if op_of(node) == "Clip" and is_q(producer(node.inputs[0])) and grid:  # PyTorch's 7 bits
        low, high = (constant_at(node, slot) for slot in (1, 2))
        shift = code_limits(dq.code_type)[0] - grid.low
        grid = replace(grid, low=grid.low if low is None else int(low.item()) - shift)
        grid = replace(grid, high=grid.high if high is None else int(high.item()) - shift)
        node = node.inputs[0].inputs[0]
    if is_q(node):
        real, own = node.inputs[0], _grid(Quantizer(node))
        if own and grid and abs(grid.step / own.step - 1) > 1e-3:
            real = write("Mul", real, np.asarray(grid.step / own.step, dtype))
        real = _clipped(write, real, grid, dtype, found) if grid else real
    elif op_of(node) == "Cast" and _stems_from_q(node.inputs[0]):
        real = _real(graph, node.inputs[0], dq, found, done)
    elif op_of(node) in _ON_CODES and _stems_from_q(codes):
        count = len(node.inputs) if node.op == "Concat" else 1
        inputs = [_real(graph, t, dq, found, done) for t in node.inputs[:count]]
        rest = node.inputs[count : 2 if node.op == "Pad" else None]
        outputs = [gs.Variable(graph.fresh(f"{t.name}/real")) for t in node.outputs]
        graph.add_node(node.op, [*inputs, *rest], outputs, **node.attrs)
        real = outputs[[tensor.name for tensor in node.outputs].index(codes.name)]
    else:  # codes that come from outside
        real, shape = write("Cast", codes, to=onnx_type(dtype)), codes.shape
        for op, slot in ("Sub", 2), ("Mul", 1):
            if slot < len(dq.node.inputs) and dq.node.inputs[slot].name:
                operand = write("Cast", dq.node.inputs[slot], to=onnx_type(dtype))
                if dq.scale is not None and dq.scale.size > 1 and shape:
                    operand = write(
                        "Reshape", operand, write.ints(*dq.shaped(dq.scale, len(shape)).shape)
                    )
                real = write(op, real, operand)
    if grid:
        found.activations.setdefault(real.name, grid)
    done[codes.name] = real
    return real


def _stems_from_q(codes: gs.Tensor) -> bool:
    while op_of(producer(codes)) in _ON_CODES | {"Cast"}:
        codes = producer(codes).inputs[0]
    return is_q(producer(codes))


def _clipped(write: Writer, real: gs.Tensor, grid: Grid, dtype: Any, found: Stripped) -> gs.Tensor:
    """A range that was only observed clips nothing, and a Clip there would cost a fusion."""
    low, high = grid.low * grid.step, grid.high * grid.step

    def is_round(value: float) -> bool:
        return (
            abs(value) < 6.5
            and abs(value - round(value)) <= 0.51 * grid.step
            and bool(round(value))
        )

    if real.name in found.activations or (not real.inputs and grid.low):
        return real
    if grid.low == 0 and not is_round(high):
        if _is_never_negative(real):
            return real
        found.clips += 1
        return write("Relu", real)
    lopsided = max(-low, high) > _LOPSIDED * min(-low, high)
    if (lopsided or (is_round(low) and is_round(high))) and _may_hide_activation(real):
        found.clips += 1
        return write("Clip", real, np.asarray(low, dtype), np.asarray(high, dtype))
    return real


def _may_hide_activation(tensor: gs.Tensor) -> bool:
    passes = ops.MOVES | ops.POOLS | {"Concat", "Resize"}
    return op_of(producer(tensor)) not in passes | ops.UNIT_RANGE | {"Clip"}


def _is_never_negative(tensor: gs.Tensor, depth: int = 8) -> bool:
    node, op = producer(tensor), op_of(producer(tensor))
    if op in ("Relu", "Sigmoid", "HardSigmoid", "Softmax", "Abs", "Exp"):
        return True
    if op == "Clip":
        low = constant_at(node, 1)
        return low is not None and low.item() >= 0
    if node is None or not depth or op not in ops.MOVES | ops.POOLS | {"Concat"}:
        return False
    return all(
        _is_never_negative(t, depth - 1) for t in node.inputs[: None if op == "Concat" else 1]
    )


def _spell_out(graph: Graph, q: Quantizer) -> None:
    """Codes that something other than a DQ reads, such as an output, are computed in float."""
    node, write = q.node, Writer(graph, q.node.name)
    if any(map(is_dq, node.outputs[0].outputs)):
        return
    values = write("Round", write("Div", node.inputs[0], node.inputs[1]))
    values = write("Cast", values, to=onnx_type(np.float32))
    if len(node.inputs) > 2 and node.inputs[2].name:
        values = write("Add", values, write("Cast", node.inputs[2], to=onnx_type(np.float32)))
    values = write("Clip", values, *map(float, code_limits(q.code_type)))
    dtype = q.code_type
    graph.add_node("Cast", [values], [node.outputs.pop()], to=onnx_type(dtype))
