"""What a recovery technique is given, and what it gives back."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from trtq.accuracy.calibration.collect import ChannelStats
from trtq.accuracy.recover.fitted_formats import FittedFormats
from trtq.accuracy.recover.input_rows import InputRows
from trtq.accuracy.recover.layer_inputs import LayerInputs, Rotate
from trtq.accuracy.recover.noise import ActivationNoise, WeightNoise
from trtq.accuracy.recover.probe import Probe
from trtq.graph.constants import bytes_of
from trtq.graph.ir import Graph
from trtq.graph.layers import Weighted
from trtq.graph.signature import Array, Shape
from trtq.ort.session import worker_count
from trtq.plan.edits import bias_input, scale_inputs
from trtq.plan.placement import Edge
from trtq.plan.plan import Adjustment, Edit, EditKind
from trtq.plan.token_scales import Balance
from trtq.targets.formats import UNSIGNED, QuantSpec

_COPIES_OF_A_WEIGHT = 4  # that fitting it holds at once
MOST_LAYERS = 6  # that the guard spares by default
_OFFSET_BITS = 11  # as many as the tensor itself has in FP16


def shortened(values: Array, bits: int) -> Array:
    """In FP32 with so many significant bits, which makes a cache entry smaller."""
    dropped, whole = 24 - bits, values.astype(np.float32).view(np.uint32)
    return np.asarray((whole + (1 << dropped - 1)) >> dropped << dropped).view(np.float32)


@dataclass(frozen=True)
class Needs:
    """Statistics that are gathered only if a technique asks for them."""

    rows: Sequence[tuple[Weighted, int]] = ()  # so many of each of these layers' inputs
    tokens: Collection[str] = ()  # tensors of which some tokens are kept, with their gradients


class TokenNoise(NamedTuple):
    """Of one layer with per-token scales."""

    input: float
    weight: float


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What the samples showed about the float `graph`, before any adjustment.

    Statistics come in two halves, of alternate runs: one to fit to, and one to check the fit on.
    """

    graph: Graph
    formats: FittedFormats
    edges: Sequence[Edge]
    groups: Sequence[tuple[str, ...]]  # the tensors on those edges, by shared scale
    axes: Mapping[str, int | None]  # the channel axis of each
    readers: Mapping[str, Sequence[Weighted]]  # the layers that read each, and have a format
    shapes: Mapping[str, Shape]
    peaks: Mapping[str, float]
    fixed: Collection[str]  # tensors that must keep their values
    locked: Collection[str]  # nodes that read a pair of the model's own, and take no edit
    halves: Mapping[str, Sequence[ChannelStats]]
    probe: Probe
    rows: InputRows
    activations: Mapping[str, ActivationNoise]
    may_add_nodes: bool = True  # with a table, what such a node reads is quantized already
    _uncancelled: dict[str, Array] = field(default_factory=dict, init=False)

    @cached_property
    def workers(self) -> int:
        """How many layers may be fitted at once."""
        layers = [layer for each in self.readers.values() for layer in each]
        largest = max((bytes_of(layer.weight) for layer in layers), default=0)
        return worker_count(_COPIES_OF_A_WEIGHT * largest)

    def has_bias(self, layer: Weighted) -> bool:
        """Whether a layer of `graph` has a place for a correction."""
        return bias_input(self.graph, layer.node) is not None

    def layer_inputs(
        self, layer: Weighted, tensor: str, mean: Array, gains: Array, rotate: Rotate | None = None
    ) -> LayerInputs | None:
        """Its rows of `tensor`, less `mean` and times `gains`. None if it has too few."""
        rows, (first, second) = self.rows.read(layer), self.halves[tensor]
        if rows is None:
            return None
        return LayerInputs(rows, layer.groups, mean, gains, (first + second).largest, rotate)

    @cached_property
    def shares(self) -> dict[str, dict[str, float]]:
        """By node and tensor: how each tensor's noise divides among the nodes that read it."""
        squares = {edge: float(self.probe.edges.get(edge, 0)) for edge in self.edges}
        totals: dict[str, float] = {}
        for edge, each in squares.items():
            totals[edge.tensor] = totals.get(edge.tensor, 0.0) + each
        shares: dict[str, dict[str, float]] = {}
        for edge, each in squares.items():
            shares.setdefault(edge.node, {})[edge.tensor] = each / (totals[edge.tensor] or 1)
        return shares

    def uncancelled(self, tensor: str) -> Array:
        """For each channel of a matrix product's input, the power that its weights' errors count
        by once rounding has cancelled what it can."""
        if tensor not in self._uncancelled:
            source, layers = self.activations[tensor], self.readers[tensor]
            mean = source.mean * all(map(self.has_bias, layers))
            inputs = self.layer_inputs(layers[0], tensor, mean, np.ones(len(mean)))
            self._uncancelled[tensor] = source.power if inputs is None else inputs.uncancelled[0]
        return self._uncancelled[tensor]

    def weight_noise(self, layer: Weighted) -> WeightNoise:
        spec, source = self.formats.weights[layer.node.name], self.activations[layer.data.name]
        return WeightNoise.of(layer, spec, source, self.probe, has_bias=self.has_bias(layer))


@dataclass
class Recovered:
    """The adjustments so far, and the noise that is predicted with them."""

    activations: dict[str, ActivationNoise]  # as they are shifted
    adjustments: list[Adjustment] = field(default_factory=list)
    gains: dict[str, Array] = field(default_factory=dict)  # by tensor: each channel's factor
    units: dict[str, float] = field(default_factory=dict)  # the largest value of its group
    curves: dict[str, Array] = field(default_factory=dict)  # its noise at THRESHOLDS * unit
    weight_noise: dict[str, float] = field(default_factory=dict)  # by layer
    # By layer and way to scale its input, for those that read tokens.
    balances: dict[tuple[str, QuantSpec], Balance] = field(default_factory=dict)
    token_noise: dict[tuple[str, QuantSpec], TokenNoise] = field(default_factory=dict)
    inputs: dict[str, QuantSpec] = field(default_factory=dict)  # those per token by default
    _shifted: list[tuple[str, Edge]] = field(default_factory=list)  # by which technique

    def predict_unsmoothed(self, group: Sequence[str]) -> None:
        unit = float(max(self.activations[name].peak.max() for name in group))
        for name in group:
            activation = self.activations[name]
            ones = np.ones(len(activation.peak))
            self.gains[name], self.units[name] = ones, unit
            self.curves[name] = np.add(
                *(activation.curve(half, ones, unit, np.inf) for half in (0, 1))
            )

    def noises(self, evidence: Evidence) -> list[float]:
        """Of each tensor and weight, with the scales that the layers have by default."""
        readers = evidence.readers.items()
        per_token = {n for n, layers in readers if all(x.node.name in self.inputs for x in layers)}
        return [
            *(float(each.min()) for name, each in self.curves.items() if name not in per_token),
            *(each for name, each in self.weight_noise.items() if name not in self.inputs),
            *(each for key in self.inputs.items() for each in self.token_noise[key]),
        ]

    def shift(self, by: Technique, edge: Edge, shifted: ActivationNoise) -> None:
        """Of the tensor on `edge`, which has a scale of its own."""
        self.activations[edge.tensor] = shifted
        self._shifted.append((by.name, edge))
        self.predict_unsmoothed([edge.tensor])

    def with_shifts(self) -> tuple[Adjustment, ...]:
        """All adjustments. A shift is stored as it is after smoothing, so it is made last."""
        shifts = []
        for technique, (node, slot, tensor) in self._shifted:
            shifted = self.activations[tensor]
            values = shortened(shifted.offsets * self.gains[tensor], _OFFSET_BITS)
            values = values[:1] if (values == values[0]).all() else values
            kind = EditKind.FLOOR_INPUT if shifted.format is UNSIGNED else EditKind.CENTRE_INPUT
            shifts.append(Adjustment(technique, (Edit(kind, node, values, slot),), None, (tensor,)))
        return (*shifts, *self.adjustments)

    @property
    def folds(self) -> dict[str, Balance]:
        """Those that are made by default, by the layer that takes each."""
        balances = (self.balances[key] for key in self.inputs.items())
        return {each.fold.layer: each for each in balances if each.fold}

    def add(self, by: Technique, spec: QuantSpec, edit: Edit, noise_left: float = 1.0) -> None:
        """An edit that serves one layer, whose weight is quantized by `spec`."""
        fitted_to = spec.format, spec.block_size
        self.adjustments.append(Adjustment(by.name, (edit,), edit.node, (), *fitted_to))
        self.weight_noise[edit.node] *= noise_left

    def add_as_scaled(self, by: Technique, spec: QuantSpec, edit: Edit, noise_left: float) -> None:
        """Like `add`, for the layer as it is by default: per token, or with a fold."""
        per_token = self.inputs.get(edit.node)
        self.add(by, spec, edit, 1.0 if per_token else noise_left)
        self.adjustments[-1] = replace(
            self.adjustments[-1], activations=per_token, after_a_fold=edit.node in self.folds
        )
        if per_token:
            before = self.token_noise[edit.node, per_token]
            after = before._replace(weight=before.weight * noise_left)
            self.token_noise[edit.node, per_token] = after

    def scaled_layers(self, evidence: Evidence) -> list[tuple[Weighted, str]]:
        """Each layer with the gains folded into its weight, and the tensor that it read before."""
        scaled = evidence.graph.clone()
        scale_inputs(scaled, self.adjustments)
        nodes = scaled.by_name()
        return [
            (Weighted(nodes[layer.node.name], layer.slot), tensor)
            for tensor, layers in evidence.readers.items()
            for layer in layers
        ]


class Technique(abc.ABC):
    """A way to win accuracy by changing constants. Add one to `recovery.TECHNIQUES`."""

    name: ClassVar[str]  # in stored plans, and in TRTQ_DISABLE
    summary: ClassVar[str]  # what a report counts

    def needs(self, layers: Sequence[Weighted], specs: Mapping[str, QuantSpec]) -> Needs:
        return Needs()

    @abc.abstractmethod
    def fit(self, evidence: Evidence, recovered: Recovered) -> None:
        """Add to `recovered` the adjustments that hold on samples which they were not fitted to,
        and bring its predictions up to date. Lowering applies their edits."""
