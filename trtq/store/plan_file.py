"""A plan as JSON: for people to edit, and inside cache entries."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.source import ModelSource
from trtq.plan.plan import AS_WRITTEN, Adjustment, Decision, Pair, Plan, ScaleGroup, TargetPlan
from trtq.plan.settings import METHODS
from trtq.store import codec, first_release, format1, integrity, strict_json
from trtq.system import files
from trtq.targets.formats import FORMATS, INT8, SCALINGS, Format, QuantSpec

PLAN_FORMAT = 2
_FLOAT_TYPES = ("fp16", "fp32")
_METHODS = (*METHODS, "model", "table", "none")
_DIGEST = re.compile("[0-9a-f]{64}")
_LARGEST_FP32 = 3.4028235e38
# A `StoredPlan` has these fields of a `Plan` as they are.
_UNCHANGED = [each.name for each in fields(Plan) if each.name not in ("format", "layers")]


@dataclass(frozen=True, kw_only=True)
class StoredLayer:
    """A `Decision`, with its `precision` spelled out as the one key to edit."""

    name: str
    op: str = ""
    precision: str
    reason: str = ""
    activations: QuantSpec | None = None
    weight: QuantSpec | None = None
    macs: int | None = None
    noise: float | None = None
    noise_by_input: dict[str, float] = field(default_factory=dict)
    unfused: QuantSpec | None = None
    spared: bool = False
    pinned: bool = False
    from_model: bool = False
    kept_format: str | None = None

    def __post_init__(self) -> None:
        if self.kept_format not in (None, self.precision.lower()):
            raise ValueError(
                f"layer {self.name!r} is {self.kept_format} by the model's own Q/DQ, which a plan "
                "cannot change"
            )
        if self.precision.lower() not in (*FORMATS, *_FLOAT_TYPES, self.kept_format):
            raise ValueError(
                f"layer {self.name!r} has precision {self.precision!r}, not one of "
                f"{', '.join((*FORMATS, *_FLOAT_TYPES))}"
            )
        if min(self.macs or 0, self.noise or 0) < 0:
            raise ValueError(f"layer {self.name!r} has negative macs or noise")
        spec = self.activations
        if spec and spec not in (QuantSpec(spec.format), *SCALINGS.values()):
            raise ValueError(
                f"the activations of layer {self.name!r} can have only one scale, or in INT8 be "
                "`per_token` and then also `rotated`"
            )
        if not self.noise_by_input.keys() <= SCALINGS.keys():
            raise ValueError(f"the `noise_by_input` of {self.name!r} is by {', '.join(SCALINGS)}")
        if self.unfused not in (None, *SCALINGS.values()):
            raise ValueError(f"`unfused` of layer {self.name!r} is no way to scale an INT8 input")
        if self.weight and (self.weight.per_token or self.weight.rotated):
            raise ValueError(f"only the activations of layer {self.name!r} can be `per_token`")
        if self.weight and self.weight.block_size not in (None, *self.weight.format.block_sizes):
            raise ValueError(
                f"layer {self.name!r} has blocks of {self.weight.block_size}, which "
                f"{self.weight.format} does not come in"
            )


@dataclass(frozen=True, kw_only=True)
class StoredConsequences:
    """What `complete` made of the plan on one target. It is there to be read, not followed."""

    target: str
    weights: dict[str, QuantSpec]  # where they differ from the layer's own
    fp32: dict[str, str]  # besides the plan's own
    unused_recovery: tuple[int, ...]  # positions in `recovery`


@dataclass(frozen=True, kw_only=True)
class StoredPlan:
    format: int = PLAN_FORMAT
    model: str  # the digest of its file, or in an entry of its content
    model_content: str = ""
    method: str
    remainder: str
    quantized_format: Format = INT8
    block_size: int | None = None
    layers: tuple[StoredLayer, ...]
    groups: tuple[ScaleGroup, ...]
    residuals: tuple[str, ...]
    fp32: dict[str, str] = field(default_factory=dict)
    consequences: StoredConsequences | None = None
    model_pairs: tuple[Pair, ...] = ()
    recovery: tuple[Adjustment, ...] = ()
    made_up: bool = False

    def __post_init__(self) -> None:
        if self.remainder not in (*_FLOAT_TYPES, AS_WRITTEN):
            raise ValueError(f"its remainder is {self.remainder!r}, not fp16 or fp32")
        if self.method not in _METHODS:
            raise ValueError(f"its method is {self.method!r}, not one of {', '.join(METHODS)}")
        if not all(map(_DIGEST.fullmatch, (self.model, self.model_content or self.model))):
            raise ValueError(
                "its `model` or `model_content` is not a SHA-256. To carry a plan over to another "
                "model, leave them as they are and add --calib"
            )
        _refuse_repeats("layer", (layer.name for layer in self.layers))
        _refuse_repeats("tensor", (name for group in self.groups for name in group.tensors))
        _refuse_repeats("pair", ((pair.node, pair.slot) for pair in self.model_pairs))
        if self.quantized_format.is_for_weights_alone and self.groups:
            raise ValueError(f"it has `groups`, which {self.quantized_format.name} has no use for")
        if self.block_size not in (None, *self.quantized_format.block_sizes):
            raise ValueError(f"{self.quantized_format} has no block_size of {self.block_size}")
        for group in self.groups:
            if (amax := max(group.amax, group.int8_amax or 0)) > _LARGEST_FP32:
                raise ValueError(f"the amax of {group.tensors} is {amax}, beyond FP32")


def _refuse_repeats(what: str, names: Iterable[object]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"it lists the {what} {name!r} twice")


def to_stored(plan: Plan) -> StoredPlan:
    layers = []
    for name, decision in plan.layers.items():
        shared = {key: value for key, value in vars(decision).items() if key != "float_type"}
        if not math.isfinite(decision.noise or 0):  # JSON has no such number
            shared["noise"] = None
        layers.append(StoredLayer(name=name, precision=decision.precision, **shared))
    unchanged = {name: getattr(plan, name) for name in _UNCHANGED}
    return StoredPlan(quantized_format=plan.format, layers=tuple(layers), **unchanged)


def from_stored(stored: StoredPlan) -> Plan:
    """A layer whose `precision` no longer matches its specs was edited, and follows the edit."""
    layers, edited = {}, {}
    for layer in stored.layers:
        precision = layer.precision.lower()
        # Not `vars`, which lacks the keys that the file left to their defaults.
        shared = {each.name: getattr(layer, each.name) for each in fields(layer)}
        del shared["name"], shared["precision"]
        decision = Decision(float_type="fp32" if precision == "fp32" else "fp16", **shared)
        layers[layer.name] = decision
        if precision in FORMATS and decision.precision != precision:
            spec = QuantSpec(FORMATS[precision])  # its granularity follows from the graph
            edited[layer.name] = decision.in_float("--plan", activations=spec, spared=False)
        elif decision.precision != precision:
            edited[layer.name] = decision.in_float("--plan", float_type=precision)
    unchanged = {name: getattr(stored, name) for name in _UNCHANGED}
    return Plan(format=stored.quantized_format, layers=layers, **unchanged).with_layers(edited)


def write_plan(path: Path, plan: TargetPlan, content_digest: str = "") -> None:
    """With the model's `content_digest`, the plan also holds for another export of it."""
    stored = to_stored(plan.choices)
    stored = replace(stored, model_content=content_digest, consequences=_consequences(plan))
    text = json.dumps(codec.to_data(stored), indent=2, ensure_ascii=False) + "\n"
    files.write_whole(path, text.encode(errors="backslashreplace"))  # JSON's own for a surrogate


def _consequences(plan: TargetPlan) -> StoredConsequences:
    choices, used = plan.choices, set(map(id, plan.recovery))
    chosen = {name: decision.weight for name, decision in choices.layers.items()}
    return StoredConsequences(
        target=plan.target.name,
        weights={p.node: p.spec for p in plan.weight_pairs if p.spec != chosen.get(p.node)},
        fp32={name: reason for name, reason in plan.fp32.items() if name not in choices.fp32},
        unused_recovery=tuple(i for i, each in enumerate(choices.recovery) if id(each) not in used),
    )


def read_plan(path: Path, source: ModelSource, graph: Graph | None = None) -> Plan:
    """The result's `model` is the digest of `source` if the plan is for that model.

    With the model's simplified float `graph`, an older plan gets the names that it has today.
    """
    try:
        with path.open("rb") as stream:
            data, arrays = strict_json.read_json(stream, path.stat().st_size), None
        if codec.format_of(data, PLAN_FORMAT) == 1:
            data, arrays = format1.migrate_plan(data)
        stored = codec.from_data(StoredPlan, data, arrays)
        integrity.check_numbers(stored)
    except OSError as error:
        raise InputError(f"cannot read the plan {path}: {error.strerror}.") from None
    except codec.NewerFormat as error:
        raise InputError(f"the plan {path} is from a newer trtq: {error}. Upgrade trtq.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a usable plan: {error}. Start from --save-plan.") from None
    is_same = source.content_digest in (stored.model, stored.model_content)
    plan = from_stored(replace(stored, model=source.digest) if is_same else stored)
    if stored.format == 1 and graph is not None:
        return first_release.migrated_plan(source, graph, plan)
    return plan
