"""Before the long work: say what the target cannot import, even once it is rewritten."""

from __future__ import annotations

from trtq.errors import InputError
from trtq.graph.convert import nested
from trtq.graph.ir import Graph
from trtq.graph.protos import default_opset
from trtq.options import QuantizeOptions
from trtq.passes.checks.parser import Obstacle, find_obstacles
from trtq.passes.lower.for_parser import fit_to_parser
from trtq.pipeline.model import Model, float_graph, for_target
from trtq.system.progress import warn
from trtq.targets.target import Target

_NODES_SHOWN = 3


def require_importable(model: Model, target: Target, options: QuantizeOptions) -> None:
    """Refuse only what surely cannot build. A plugin may supply any operator."""
    obstacles = lasting_obstacles(model, target)
    certain = [each for each in obstacles if each.is_certain]
    if options.plugins:
        certain = [each for each in certain if each.rule != "operator"]
    if certain and not target.is_newer_than_known:
        remedy = "Export the model without that, or choose another --target"
        if any(each.rule == "operator" for each in certain):
            remedy += ", or name a plugin library for it with --plugins"
        raise InputError(f"{model.source.name} would not build: {_listed(certain)}. {remedy}.")
    _warn_of(obstacles)


def warn_of_unimportable(model: Model, target: Target) -> None:
    """For a calibration, which serves any target."""
    _warn_of(lasting_obstacles(model, target))


def lasting_obstacles(model: Model, target: Target) -> list[Obstacle]:
    own_opset = default_opset(model.source.skeleton) or 1
    if target.parses_opset(own_opset) and not find_obstacles(model.standard, target):
        return []
    return find_obstacles(float_graph_for_parser(model, target), target)


def float_graph_for_parser(model: Model, target: Target) -> Graph:
    """What the parser of `target` will get, but for Q/DQ and FP16."""
    return fit_to_parser(nested(float_graph(for_target(model, target))), target)


def _warn_of(obstacles: list[Obstacle]) -> None:
    if obstacles:
        warn(f"the result may not build, or not compute the same: {_listed(obstacles)}.")


def _listed(obstacles: list[Obstacle]) -> str:
    """Each problem once, with the first node that has it."""
    nodes: dict[str, list[str]] = {}
    for each in obstacles:
        nodes.setdefault(each.problem, []).append(each.node)
    parts = []
    for problem, (first, *others) in list(nodes.items())[:_NODES_SHOWN]:
        more = f" and {len(others)} more" if others else ""
        parts.append(f"at {first!r}{more}, {problem}")
    if len(nodes) > _NODES_SHOWN:
        parts.append("`trtq check` lists the rest")
    return "; ".join(parts)
