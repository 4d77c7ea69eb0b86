"""The changes to a plan that are worth timing: each kind of layer in `KINDS`, each way.

These are the layers whose quantized kernels win on one GPU and lose on another.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trtq.graph.ir import Graph, op_of, producers
from trtq.graph.layers import weighted
from trtq.graph.operators import LAYER_OPS
from trtq.plan.attention import attention_blocks
from trtq.plan.by_target import with_floats
from trtq.plan.layer_formats import quantized_decision
from trtq.plan.overrides import allowed_residuals
from trtq.plan.placement import default_decisions, quantized_edges, residual_adds
from trtq.plan.plan import Decision, Plan
from trtq.plan.settings import PlanSettings
from trtq.results import Move

FLOAT = "float"  # the precision of a move out of a quantized format
_REASON = "--tune: faster so on this GPU"
_DEPTHWISE_BELOW = 4  # input channels in a group

Unit = tuple[str, ...]  # layers that move together or not at all


def _attention(graph: Graph) -> list[Unit]:
    return [block.products for block in attention_blocks(graph)]


def _depthwise(graph: Graph) -> list[Unit]:
    layers = (weighted(node) for node in graph.nodes if op_of(node) == "Conv")
    return [
        (layer.node.name,)
        for layer in layers
        if layer and layer.groups > 1 and layer.weight.shape[1] < _DEPTHWISE_BELOW
    ]


def _stem(graph: Graph) -> list[Unit]:
    """The convolutions that no other layer comes before."""
    stems: list[Unit] = []
    past_a_layer: set[str] = set()
    for node in graph.nodes:
        is_later = any(each.name in past_a_layer for each in producers(node))
        if op_of(node) == "Conv" and not is_later:
            stems.append((node.name,))
        if is_later or op_of(node) in LAYER_OPS:
            past_a_layer.add(node.name)
    return stems


def _transposed(graph: Graph) -> list[Unit]:
    return [(node.name,) for node in graph.nodes if op_of(node) == "ConvTranspose"]


KINDS: dict[str, Callable[[Graph], list[Unit]]] = {
    "attention": _attention,
    "depthwise": _depthwise,
    "stem": _stem,
    "ConvTranspose": _transposed,
}


@dataclass(frozen=True)
class Mover:
    """Moves the layers of `plan`. `unplaced` is that plan before its target took any to float, and
    `refused` names the nodes that the builder does not take quantized."""

    graph: Graph
    plan: Plan
    unplaced: Plan
    settings: PlanSettings
    refused: Collection[str] = ()

    def moves(self) -> list[Move]:
        """None is empty, and no two move the same layers."""
        found: dict[Unit, Move] = {}
        for kind, find in KINDS.items():
            units = [unit for unit in find(self.graph) if all(map(self._is_free, unit))]
            to_float = [n for unit in units if all(map(self._can_float, unit)) for n in unit]
            to_format = [n for unit in units if all(map(self._can_quantize, unit)) for n in unit]
            if to_float:
                move = Move(kind=kind, precision=FLOAT, layers=tuple(to_float))
                found.setdefault(move.layers, move)
            if to_format:
                precision = self._quantized(to_format[0]).precision
                move = Move(kind=kind, precision=precision, layers=tuple(to_format))
                found.setdefault(move.layers, move)
        return list(found.values())

    def moved(self, moves: Sequence[Move]) -> Plan:
        """A residual Add follows its convolution."""
        to_float = [name for move in moves if move.precision == FLOAT for name in move.layers]
        to_format = [name for move in moves if move.precision != FLOAT for name in move.layers]
        plan = self.plan.with_layers({name: self._quantized(name) for name in to_format})
        adds = allowed_residuals(
            residual_adds(self.graph, to_format), self.settings.exclude, self.settings.include
        )
        edges, ranges = quantized_edges(self.graph, (), adds), plan.ranges
        gained = [e.node for e in edges if e.tensor in ranges and e.node not in self.refused]
        plan = replace(plan, residuals=tuple(dict.fromkeys([*plan.residuals, *gained])))
        if to_float:
            plan = with_floats(self.graph, plan, dict.fromkeys(to_float, _REASON))
        return plan

    @property
    def has_pinned_quantization(self) -> bool:
        """Whether the user or the model chose any of what is quantized."""
        is_chosen = any(
            each.kept_format or (each.is_quantized and (each.pinned or each.from_model))
            for each in self.plan.layers.values()
        )
        return is_chosen or bool(self.plan.model_pairs)

    def _is_free(self, name: str) -> bool:
        decision = self.plan.layers.get(name)
        if decision is None or decision.pinned or decision.from_model or decision.kept_format:
            return False
        has_own_pair = any(pair.node == name for pair in self.plan.model_pairs)
        return not has_own_pair and name not in self.refused

    def _can_float(self, name: str) -> bool:
        """A projection holds the fifth pair of its attention block."""
        return self.plan.layers[name].is_quantized and name not in self._projections.values()

    def _can_quantize(self, name: str) -> bool:
        decision = self.plan.layers[name]
        if decision.is_quantized or decision.float_type == "fp32":
            return False
        if name in self._projections:
            has_fifth_pair = self._projections[name] in self.plan.quantized_layers
            if not has_fifth_pair or name in self.plan.fp32:
                return False
        elif not self._defaults[name].is_quantized:
            return False
        ranges = self.plan.ranges
        has_ranges = all(e.tensor in ranges for e in quantized_edges(self.graph, [name], ()))
        return has_ranges and self._quantized(name).is_quantized

    def _quantized(self, name: str) -> Decision:
        known = self.unplaced.layers[name]
        if not known.is_quantized:
            known = quantized_decision(known, self.graph.by_name()[name], self.plan.format)
        return replace(known, reason=_REASON)

    @cached_property
    def _defaults(self) -> dict[str, Decision]:
        return default_decisions(self.graph, self.plan.format)

    @cached_property
    def _projections(self) -> dict[str, str | None]:
        """Of each product in an attention block."""
        blocks = attention_blocks(self.graph)
        return {name: block.projection for block in blocks for name in block.products}
