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
from trtq.plan.attention import Block, attention_blocks
from trtq.plan.layer_formats import quantized_decision
from trtq.plan.moves import to_float, to_quantized
from trtq.plan.overrides import allowed_residuals
from trtq.plan.placement import default_decisions, quantized_edges
from trtq.plan.plan import Decision, Plan
from trtq.plan.settings import PlanSettings
from trtq.plan.token_scales import per_token_layers, with_input
from trtq.results import Move
from trtq.targets.formats import FORMATS, PER_TOKEN, SCALINGS, STATIC

FLOAT = "float"  # the precision of a move out of a quantized format
_REASON = "--tune: faster so on this GPU"

Unit = tuple[str, ...]  # layers that move together or not at all


def _attention(graph: Graph) -> list[Unit]:
    return [block.products for block in attention_blocks(graph)]


def _depthwise(graph: Graph) -> list[Unit]:
    layers = (weighted(node) for node in graph.nodes if op_of(node) == "Conv")
    return [(layer.node.name,) for layer in layers if layer and layer.is_depthwise]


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
            floats = [n for unit in units if all(map(self._can_float, unit)) for n in unit]
            to_format = [n for unit in units if all(map(self._can_quantize, unit)) for n in unit]
            if floats:
                move = Move(kind=kind, precision=FLOAT, layers=tuple(floats))
                found.setdefault(move.layers, move)
            if to_format:
                precision = self._quantized(to_format[0]).precision
                move = Move(kind=kind, precision=precision, layers=tuple(to_format))
                found.setdefault(move.layers, move)
        return [*found.values(), *self._cheaper_scalings()]

    def _cheaper_scalings(self) -> list[Move]:
        """What a scale for each token costs in time is known only on the GPU."""
        specs = {n: x for n, x in per_token_layers(self.plan).items() if n not in self.refused}
        rotated = tuple(name for name, spec in specs.items() if spec.rotated)
        moves = [
            Move(kind="rotations", precision=PER_TOKEN.scaling, layers=rotated),
            Move(kind="scales", precision=STATIC.scaling, layers=tuple(specs)),
        ]
        return [move for move in moves if move.layers]

    def moved(self, moves: Sequence[Move]) -> Plan:
        floats = [name for move in moves if move.precision == FLOAT for name in move.layers]
        others = [name for move in moves if move.precision in FORMATS for name in move.layers]
        plan = self.plan
        for move in (move for move in moves if move.precision in SCALINGS):
            spec = SCALINGS[move.precision]
            plan = plan.with_layers({n: with_input(plan.layers[n], spec) for n in move.layers})
        plan = to_quantized(self.graph, plan, {name: self._quantized(name) for name in others})
        adds = allowed_residuals(plan.residuals, self.settings.exclude, self.settings.include)
        plan = plan.with_residuals(name for name in adds if name not in self.refused)
        return to_float(self.graph, plan, dict.fromkeys(floats, _REASON))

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
        """A projection moves only with its attention block."""
        is_projection = any(name == block.projection for block in self._blocks.values())
        return self.plan.layers[name].is_quantized and not is_projection

    def _can_quantize(self, name: str) -> bool:
        decision = self.plan.layers[name]
        if decision.is_quantized or decision.float_type == "fp32":
            return False
        if name in self._blocks:
            if not self._blocks[name].can_fuse_in(self.plan):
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
    def _blocks(self) -> dict[str, Block]:
        """By each of their products."""
        return {name: block for block in attention_blocks(self.graph) for name in block.products}
