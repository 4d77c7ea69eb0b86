"""The user's own choices: --exclude and --include, which are globs over the names, operators and
modules of nodes, and a plan from a file."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.modules import modules_of
from trtq.options import QuantizeOptions
from trtq.plan.attention import attention_blocks
from trtq.plan.layer_formats import can_be_quantized, quantized_decision, why_not
from trtq.plan.moves import to_float, to_quantized, with_fusable_projections
from trtq.plan.placement import (
    default_decisions,
    edge_formats,
    planned_edges,
    residual_adds,
    residual_branch,
)
from trtq.plan.plan import Decision, Plan
from trtq.plan.settings import PlanSettings
from trtq.plan.stored_arrays import check_pairs, check_recovery
from trtq.plan.token_scales import why_not_per_token, with_static_scales
from trtq.system.progress import warn
from trtq.targets.formats import INT8, Format


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What this run's own flags ask of a stored plan."""

    method: str | None = None
    remainder: str | None = None
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    static_scales: bool = False

    @staticmethod
    def of(options: QuantizeOptions) -> Changes:
        return Changes(**{name: getattr(options, name) for name in vars(Changes())})


def starting_decisions(graph: Graph, settings: PlanSettings) -> dict[str, Decision]:
    """The default placement, with --exclude and --include."""
    format, block_size = settings.main_format, settings.block_size
    defaults = default_decisions(graph, format, block_size)
    return overruled(graph, defaults, format, settings.exclude, settings.include, block_size)


def overruled(
    graph: Graph,
    decisions: Mapping[str, Decision],
    format: Format,
    exclude: Sequence[str],
    include: Sequence[str],
    block_size: int | None = None,
) -> dict[str, Decision]:
    """Apply the patterns to layers. `include` wins, so that it can make exceptions to `exclude`."""
    result, nodes = dict(decisions), graph.by_name()
    ops = {name: d.op for name, d in decisions.items()} | {n.name: n.op for n in graph.nodes}
    modules = modules_of(graph)
    for pattern in exclude:
        for name in _required(pattern, ops, modules, "--exclude") & decisions.keys():
            if result[name].kept_format:
                raise InputError(
                    f"--exclude {pattern!r}: {name!r} came in {result[name].precision.upper()}, "
                    "which trtq cannot undo. Start from the float model."
                )
            result[name] = result[name].in_float(f"--exclude {pattern}", pinned=True, spared=False)
    for pattern in include:
        names = _required(pattern, ops, modules, "--include")
        matched = [nodes[name] for name in names & nodes.keys()]
        layers = [node for node in matched if can_be_quantized(node, format)]
        if not layers and (format.is_for_weights_alone or not any(map(residual_branch, matched))):
            name = min(names)
            reason = decisions[name].reason if name in decisions else f"it is a {ops[name]}"
            raise InputError(
                f"--include {pattern!r}: {name!r} cannot be {format} ({reason}). Drop the pattern."
            )
        for node in layers:
            if decisions[node.name].from_model:
                result[node.name] = decisions[node.name]
                continue
            pinned = replace(decisions[node.name], reason=f"--include {pattern}", pinned=True)
            if not decisions[node.name].is_quantized:  # or it keeps its format, in a mix
                pinned = quantized_decision(pinned, node, format, block_size)
            result[node.name] = pinned
    changed = {name for name in result if result[name] is not decisions[name]}
    return _with_whole_blocks(graph, result, changed, format) if changed else result


def _with_whole_blocks(
    graph: Graph, decisions: dict[str, Decision], changed: set[str], format: Format
) -> dict[str, Decision]:
    """A product that is included takes its attention block along, unless a part is excluded."""
    nodes, result = graph.by_name(), dict(decisions)
    for block in attention_blocks(graph):
        names = [n for n in block.parts(format) if n and not decisions[n].from_model]
        quantized = [n for n in block.products if n in names and decisions[n].is_quantized]
        if not (quantized and changed.intersection(names)):
            continue
        floats = [n for n in names if decisions[n].pinned and not decisions[n].is_quantized]
        if floats and changed.issuperset(floats):
            reason = f"attention is {format} whole or not at all, and {floats[0]!r} is float"
            result |= {name: decisions[name].in_float(reason) for name in quantized}
        elif changed.intersection(quantized):
            for name in (name for name in names if name not in changed):
                reason = f"its attention block is {format}"
                result[name] = replace(decisions[name], reason=reason, pinned=True)
                if not decisions[name].is_quantized:
                    result[name] = quantized_decision(result[name], nodes[name], format)
    return result


def warn_of_idle_excludes(
    graph: Graph, changes: Changes, stored: Plan | None = None, format: Format = INT8
) -> None:
    """Of each --exclude that names no quantized layer, by default or in the `stored` plan."""
    if not changes.exclude:
        return
    defaults = default_decisions(graph, stored.format if stored else format)
    layers = [name for name, decision in defaults.items() if decision.is_quantized]
    if not format.is_for_weights_alone:
        layers += [name for block in attention_blocks(graph) for name in block.products]
    layers += stored.quantized_layers if stored else []
    quantized = {*layers, *(() if format.is_for_weights_alone else residual_adds(graph, layers))}
    ops = {name: d.op for name, d in defaults.items()} | {n.name: n.op for n in graph.nodes}
    modules = modules_of(graph)
    included = {name for pattern in changes.include for name in _matches(pattern, ops, modules)}
    for pattern in changes.exclude:
        names = _required(pattern, ops, modules, "--exclude")
        if not names & quantized:
            first = next(name for name in ops if name in names)
            reason = defaults[first].reason if first in defaults else f"it is a {ops[first]}"
            warn(
                f"--exclude {pattern!r} changes nothing: none of the {len(names)} node(s) that it "
                f"matches would be quantized ({first!r}: {reason}). Name a Conv, ConvTranspose, "
                "Gemm or MatMul."
            )
        elif names & quantized <= included:
            warn(
                f"--exclude {pattern!r} changes nothing: --include takes back all that it matches."
            )


def allowed_residuals(
    adds: Iterable[str], exclude: Sequence[str], include: Sequence[str]
) -> tuple[str, ...]:
    """`adds` without those that the patterns leave in float."""
    ops = dict.fromkeys(adds, "Add")
    excluded = {name for pattern in exclude for name in _matches(pattern, ops, {})}
    included = {name for pattern in include for name in _matches(pattern, ops, {})}
    return tuple(name for name in ops if name in included or name not in excluded)


def amended(graph: Graph, plan: Plan, changes: Changes) -> Plan:
    """A finished plan with other patterns, remainder or scales."""
    exclude, include = changes.exclude, changes.include
    plan = with_static_scales(plan) if changes.static_scales else plan
    layers = overruled(graph, plan.layers, plan.format, exclude, include, plan.block_size)
    changed = {name: each for name, each in layers.items() if each is not plan.layers[name]}
    floats = {name: each for name, each in changed.items() if not each.is_quantized}
    plan = to_quantized(graph, plan, {n: each for n, each in changed.items() if n not in floats})
    plan = to_float(graph, plan, {name: each.reason for name, each in floats.items()})
    plan = replace(plan.with_layers(floats), remainder=changes.remainder or plan.remainder)
    return plan.with_residuals(allowed_residuals(plan.residuals, exclude, include))


def checked_against(graph: Graph, plan: Plan, origin: str) -> Plan:
    """A stored plan, once it is known to name only what `graph` has. Layers left out stay float."""
    defaults = default_decisions(graph, plan.format)
    if plan.method == "model":  # a quantized model's plan also lists other work, such as an LSTM
        others = (n for n in graph.nodes if n.name in plan.layers and n.name not in defaults)
        defaults |= {n.name: Decision(op=n.op, reason=f"it is a {n.op}") for n in others}
    _require_known_names(graph, plan, defaults, origin)
    check_recovery(graph, plan.recovery, origin)
    check_pairs(graph, plan.model_pairs, origin)
    nodes, layers = graph.by_name(), {}
    for name, default in defaults.items():
        if name not in plan.layers:
            layers[name] = default.in_float("not in the plan")
            continue
        decision = replace(plan.layers[name], op=default.op)
        if decision.from_model and plan.method != "model":
            raise InputError(f"{origin}: {name!r} is `from_model`, and the model has no Q/DQ.")
        if decision.format and not decision.from_model:
            is_layer = name in nodes and can_be_quantized(nodes[name])
            if objection := why_not(nodes[name], decision.format) if is_layer else default.reason:
                raise InputError(f"{origin}: {name!r} cannot be {decision.format} ({objection}).")
            spec = decision.unfused or decision.activations
            if spec and spec.per_token and (objection := why_not_per_token(nodes[name], spec)):
                raise InputError(f"{origin}: {name!r} cannot be {spec.scaling} ({objection}).")
            block_size = decision.weight.block_size if decision.weight else plan.block_size
            decision = quantized_decision(decision, nodes[name], decision.format, block_size)
        layers[name] = decision
    plan = with_fusable_projections(graph, replace(plan, layers=layers))
    ranges = plan.ranges
    for edge in planned_edges(graph, plan):
        if edge.tensor not in ranges:
            format = edge_formats(graph, layers, [edge], plan.format)[edge]
            raise InputError(
                f"{origin} has no range for {edge.tensor!r}, so {edge.node!r} cannot be "
                f"{format}. Calibrate again with --calib and --include for that layer."
            )
    return plan


def _require_known_names(
    graph: Graph, plan: Plan, defaults: Mapping[str, Decision], origin: str
) -> None:
    nodes = graph.by_name()
    named = [*plan.residuals, *(edit.node for each in plan.recovery for edit in each.edits)]
    unknown = [name for name in plan.layers if name not in defaults]
    unknown += [name for name in named if name not in nodes]
    for pair in plan.model_pairs:
        if pair.node not in nodes or not 0 <= pair.slot < len(nodes[pair.node].inputs):
            unknown.append(pair.node)
    if unknown:
        close = difflib.get_close_matches(unknown[0], list(defaults), 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"{origin} names {unknown[0]!r}, which the model does not have.{hint}")
    for name in plan.residuals:
        if not residual_branch(nodes[name]):
            raise InputError(f"{origin} has {name!r} in `residuals`, and it is no residual Add.")
    for name in (name for name in plan.fp32 if name not in nodes):
        warn(f"{origin} keeps {name!r} in FP32, and the model has no such node.")


def _matches(pattern: str, ops: Mapping[str, str], modules: Mapping[str, str]) -> set[str]:
    """A name also matches itself, whatever brackets it holds, and a module all that is in it."""
    return {
        name
        for name, op in ops.items()
        if name == pattern
        or any(fnmatch.fnmatchcase(text, pattern) for text in (name, op))
        or (name in modules and fnmatch.fnmatchcase(f"{modules[name]}.", f"{pattern}.*"))
    }


def _required(
    pattern: str, ops: Mapping[str, str], modules: Mapping[str, str], flag: str
) -> set[str]:
    if names := _matches(pattern, ops, modules):
        return names
    known = list(dict.fromkeys([*ops.values(), *modules.values(), *ops]))
    close = [name for name in known if pattern.strip("*").lower() in name.lower()][:3]
    close = close or difflib.get_close_matches(pattern, known, 3, 0.5) or list(ops)[:3]
    kinds = "name, operator or module" if modules else "name or operator"
    raise InputError(
        f"{flag} {pattern!r} matches no node's {kinds}. Did you mean {', '.join(map(repr, close))}?"
    )
