"""The plan: every decision about a model, with its reason.

A `Plan` holds the choices. It serves any target, and it is what the cache keeps and users edit.
A `TargetPlan` adds all that follows from those choices on one target, so that lowering has nothing
left to decide.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from trtq.graph.operators import LAYER_OPS
from trtq.plan.checksum import checksum, leaves
from trtq.targets.formats import INT8, STATIC, Format, QuantSpec
from trtq.targets.target import Target

FloatType: TypeAlias = Literal["fp16", "fp32"]
AS_WRITTEN = "model"  # a remainder: the float types stay those of the user's file


@dataclass(frozen=True, kw_only=True)
class Decision:
    """One layer. The `float_type` fp16 means "as the remainder"; fp32 holds whatever that is."""

    op: str
    reason: str
    activations: QuantSpec | None = None
    weight: QuantSpec | None = None
    float_type: FloatType = "fp16"
    macs: int | None = None
    noise: float | None = None  # relative noise power that quantizing it adds to the outputs
    noise_by_input: dict[str, float] = field(default_factory=dict)  # with each of `SCALINGS`
    unfused: QuantSpec | None = None  # a projection's `activations`, were its attention float
    spared: bool = False  # moved to float for accuracy
    pinned: bool = False  # the user's choice, which no search may change
    from_model: bool = False  # its Q/DQ came with the model, and are in `Plan.model_pairs`
    kept_format: str | None = None  # another tool's fp8, int4 or fp4, whose Q/DQ stay as nodes

    @property
    def format(self) -> Format | None:
        spec = self.activations or self.weight
        return spec.format if spec else None

    @property
    def is_quantized(self) -> bool:
        return self.format is not None

    @property
    def precision(self) -> str:
        return self.kept_format or (self.format.name if self.format else self.float_type)

    def noise_ratio(self, spec: QuantSpec) -> float:
        """What scaling its input by `spec` is predicted to leave of its noise."""
        own = self.noise_by_input.get((self.activations or STATIC).scaling)
        return self.noise_by_input.get(spec.scaling, own) / own if own else 1.0

    def in_float(self, reason: str, **changes: Any) -> Decision:
        floated = replace(self, activations=None, weight=None, float_type="fp16", from_model=False)
        return replace(floated, reason=reason, **changes)


@dataclass(frozen=True)
class ScaleGroup:
    """Activations that share one scale: `amax` over their format's largest code.

    FP8 is best with room to spare, and INT8 with none. So an FP8 plan has a second range, for the
    layers that read these tensors in INT8.
    """

    tensors: tuple[str, ...]
    amax: float
    int8_amax: float | None = None

    def __post_init__(self) -> None:
        for amax in (self.amax, self.int8_amax or 0):
            if not 0 <= amax < np.inf:
                raise ValueError(f"the amax of {self.tensors} is {amax}, not a positive number")

    def widened(self, factor: float) -> ScaleGroup:
        int8_amax = None if self.int8_amax is None else self.int8_amax * factor
        return ScaleGroup(self.tensors, self.amax * factor, int8_amax)

    def range_in(self, format: Format) -> float:
        return self.int8_amax if format is INT8 and self.int8_amax is not None else self.amax


@dataclass(frozen=True)
class Pair:
    """A Q and its DQ on input `slot` of `node`."""

    node: str
    slot: int
    spec: QuantSpec
    scale: np.ndarray[Any, Any]


class EditKind(enum.Enum):
    SHIFT_OUTPUT = "shift_output"  # add `values` to the layer's bias
    SCALE_INPUT = "scale_input"  # multiply input `slot` by `values ** power`, in place if constant
    CHANGE_CODES = "change_codes"  # move the nearest codes of the layer's weight by `values` places
    CHANGE_CODES_DEFLATED = "change_codes_deflated"  # likewise, with `values` as a zlib stream
    NARROW_SCALES = "narrow_scales"  # make each scale of the layer's weight `values` 32nds smaller
    # These take one of `values` from each channel of input `slot`, for all who read that in INT8.
    CENTRE_INPUT = "centre_input"  # code 0 stands for `values`
    FLOOR_INPUT = "floor_input"  # code -128 does
    # For a layer with per-token scales, one of `values` for each channel of its input.
    CENTRE_TOKENS = "centre_tokens"  # is taken from it
    BALANCE_TOKENS = "balance_tokens"  # then multiplies it
    FOLD_ROTATION = "fold_rotation"  # that and the rotation go into the columns `values` of `node`


@dataclass(frozen=True)
class Edit:
    kind: EditKind
    node: str
    values: np.ndarray[Any, Any]
    slot: int = 0
    power: int = 1


@dataclass(frozen=True)
class Adjustment:
    """Edits that a recovery technique fitted, and that apply together or not at all.

    They apply while `layer` is quantized as it was fitted, or while any of `tensors` is.
    Lowering knows only the kinds of edit, so a stored plan outlives the technique that made it.
    """

    technique: str
    edits: tuple[Edit, ...]
    layer: str | None = None
    tensors: tuple[str, ...] = ()
    format: Format = INT8  # of the layer's weight
    block_size: int | None = None
    activations: QuantSpec | None = None  # of the layer, if its scales are per token
    after_a_fold: bool = False  # fitted to the layer's weight with a rotation folded into it

    def fits(self, weight: QuantSpec | None, per_token: QuantSpec | None = None) -> bool:
        """Whether the layer is quantized as this was fitted."""
        if weight is None or per_token != self.activations:
            return False
        return weight.format is self.format and weight.block_size == self.block_size


@dataclass(frozen=True)
class Shift:
    """One of `amounts` leaves each channel of a tensor before its Q, and comes back in biases.

    `returns` has the inputs that read it so, by node and slot, and what each node's result gets.
    """

    amounts: np.ndarray[Any, Any]
    is_of_a_floor: bool
    returns: dict[tuple[str, int], np.ndarray[Any, Any]]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Names are those of the simplified graph, and ranges those after smoothing and shifting."""

    model: str  # the digest of the model's content
    method: str
    remainder: str  # fp16, fp32 or AS_WRITTEN
    layers: dict[str, Decision]
    format: Format = INT8  # of a layer that is told to be quantized
    block_size: int | None = None  # likewise, if that format has blocks and it is not the default
    groups: tuple[ScaleGroup, ...] = ()
    residuals: tuple[str, ...] = ()  # Adds whose skip input is quantized
    model_pairs: tuple[Pair, ...] = ()  # those that a quantized model came with
    fp32: dict[str, str] = field(default_factory=dict)  # nodes that FP16 would harm, and why
    recovery: tuple[Adjustment, ...] = ()
    made_up: bool = False  # its ranges are from synthetic samples

    @property
    def quantized_layers(self) -> list[str]:
        return [name for name, decision in self.layers.items() if decision.is_quantized]

    @property
    def ranges(self) -> dict[str, float]:
        return {tensor: group.amax for group in self.groups for tensor in group.tensors}

    @property
    def group_of(self) -> dict[str, ScaleGroup]:
        return {tensor: group for group in self.groups for tensor in group.tensors}

    @property
    def layer_macs(self) -> dict[str, int]:
        """Of the operators that can be quantized, which a cost in speed is weighed against."""
        return {name: d.macs or 0 for name, d in self.layers.items() if d.op in LAYER_OPS}

    @property
    def quantized_share(self) -> float:
        """Of the multiply-accumulates."""
        total = sum(decision.macs or 0 for decision in self.layers.values())
        narrow = (each for each in self.layers.values() if each.is_quantized or each.kept_format)
        return sum(decision.macs or 0 for decision in narrow) / (total or 1)

    @cached_property
    def numerics(self) -> str:
        """A digest that two plans share if they lower to the same model, whatever their reasons."""
        layers = sorted(self.layers.items())
        precisions = {
            name: (each.precision, each.weight.block_size if each.weight else None)
            for name, each in layers
            if each.precision != "fp16"
        }
        nodes = sorted(self.residuals), sorted(self.fp32) if self.remainder != "fp32" else []
        scales = self.groups, self.recovery, self.model_pairs
        per_token = [
            (name, each.activations.scaling)
            for name, each in layers
            if each.activations and each.activations.per_token and not each.from_model
        ]
        return checksum(leaves([precisions, nodes, self.remainder, scales, per_token]))

    def with_layers(self, changed: Mapping[str, Decision]) -> Plan:
        """A layer that turns float loses the pairs that it came with."""
        floated = {name for name in self.quantized_layers if name in changed}
        floated -= {name for name, decision in changed.items() if decision.is_quantized}
        pairs = tuple(pair for pair in self.model_pairs if pair.node not in floated)
        return replace(self, layers={**self.layers, **changed}, model_pairs=pairs)

    def with_residuals(self, adds: Iterable[str]) -> Plan:
        return replace(self, residuals=tuple(dict.fromkeys(adds)))

    def widening(self, reasons: Mapping[str, str]) -> Plan:
        """This plan with more nodes in FP32."""
        return replace(self, fp32={**reasons, **self.fp32}) if reasons else self


@dataclass(frozen=True, kw_only=True)
class TargetPlan:
    """`choices`, worked out for `target` by `complete`."""

    choices: Plan
    target: Target
    recovery: tuple[Adjustment, ...]  # those of the choices that apply
    shifts: tuple[Shift, ...]
    activation_pairs: tuple[Pair, ...]
    weight_pairs: tuple[Pair, ...]
    float_weights: frozenset[str]  # layers whose weight is written as floats behind Q and DQ
    ranges: dict[str, float]  # of the tensors whose pairs come from `choices.groups`
    fp16: frozenset[str]  # nodes whose types become FP16; none where the builder's flags bring it
    fp32: dict[str, str]  # nodes that must not run in FP16, and why
