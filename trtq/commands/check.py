"""`trtq check`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from trtq.errors import InputError
from trtq.graph.convert import body_graphs
from trtq.graph.ir import Graph
from trtq.graph.opset import needs_its_opset
from trtq.graph.quantizers import Quantizer, is_dq
from trtq.graph.source import ModelSource, open_model
from trtq.passes.checks.dla import check_dla, dynamic_input
from trtq.passes.checks.parser import find_obstacles
from trtq.passes.checks.problem import FROM_FLOAT, error, repair_for
from trtq.passes.checks.rules import check_quantization
from trtq.passes.lower.for_dla import fit_to_dla
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.normalize.load import load_as_is
from trtq.pipeline.importable import lasting_obstacles
from trtq.pipeline.model import float_graph, load_model
from trtq.results import DlaFit, Finding
from trtq.targets.dla import WEAKLY_TYPED
from trtq.targets.target import Target

_EXPORT_AGAIN = "Export the model without that, or use another TensorRT."
_NOMINAL_SIZE = 256  # of an axis that is not fixed, for counting the work


def run_check(model: object, target: Target) -> list[Finding]:
    source = open_model(model)
    graph = load_as_is(source)
    findings = [
        *_opset_findings(graph, target),
        *check_quantization(graph, target),
        *_parser_findings(source, graph, target),
    ]
    findings.sort(key=lambda finding: finding.severity != "error")
    return _with_dla(findings, source, target) if target.on_dla else findings


class DlaFindings(list[Finding]):
    dla: DlaFit


def _with_dla(findings: list[Finding], source: ModelSource, target: Target) -> DlaFindings:
    """The remedy is found by trying it. A batch that is not fixed is taken to be 1."""
    model, result = load_model(source), DlaFindings(findings)
    if model.is_quantized and target.releases.overlaps(WEAKLY_TYPED):
        problem = f"the model has Q/DQ, which DLA does not run in {WEAKLY_TYPED}"
        remedy = "Give `trtq quantize --dla` the float model."
        result.insert(0, Finding(node="", **error("dla-qdq", problem, remedy)._asdict()))
    graph, inputs, nominal = model.standard.clone(), {}, {}
    for tensor in graph.inputs:
        sizes = list(tensor.shape or ())
        if not all(isinstance(size, int) for size in sizes):
            result.append(dynamic_input(tensor.name))
            inputs[tensor.name] = (sizes[0] if isinstance(sizes[0], int) else 1, *sizes[1:])
            nominal[tensor.name] = tuple(
                size if isinstance(size, int) else _NOMINAL_SIZE for size in inputs[tensor.name]
            )
    fold_constants(graph)
    found, result.dla = check_dla(graph, inputs)
    if result.dla.mac_share is None:
        result.dla = replace(result.dla, mac_share=check_dla(graph, nominal)[1].mac_share)
    rewritten = float_graph(model)
    fit_to_dla(rewritten)
    lasting = {each.node for each in check_dla(rewritten, inputs)[0]}
    remedy = "`trtq quantize --dla` rewrites it, and so does `trtq build --useDLACore`."
    result += [each if each.node in lasting else replace(each, remedy=remedy) for each in found]
    return result


def _opset_findings(graph: Graph, target: Target) -> Iterator[Finding]:
    """From 10.0 the parser takes 4-bit types, though its documented opset has none."""
    highest = target.highest_opset
    if highest is None or graph.opset <= highest:
        return
    dequantizers = list(_dequantizers(graph))
    has_blocks = any(each.is_blocked for each in dequantizers)  # which no opset before 21 has
    if target.strongly_typed and (has_blocks or needs_its_opset(graph, highest)):
        return
    has_float_codes = any("float" in each.code_type.name for each in dequantizers)
    is_beyond_repair = not target.strongly_typed and (has_blocks or has_float_codes)
    yield Finding(
        severity="warning" if target.strongly_typed else "error",
        rule="opset",
        node="",
        problem=f"the model is opset {graph.opset}, and {target.title} may stop at {highest}",
        remedy=FROM_FLOAT if is_beyond_repair else repair_for(target),
    )


def _dequantizers(graph: Graph) -> Iterator[Quantizer]:
    yield from map(Quantizer, filter(is_dq, graph.nodes))
    for body in body_graphs(graph):
        yield from _dequantizers(body)


def _parser_findings(source: ModelSource, graph: Graph, target: Target) -> Iterator[Finding]:
    """The remedy is found by trying it."""
    obstacles = find_obstacles(graph, target)
    if not obstacles:
        return
    try:
        lasting = {each.problem for each in lasting_obstacles(load_model(source), target)}
    except InputError:
        lasting = {each.problem for each in obstacles}
    for each in obstacles:
        remedy = _EXPORT_AGAIN if each.problem in lasting else repair_for(target)
        yield Finding(
            severity="error", rule=each.rule, node=each.node, problem=each.problem, remedy=remedy
        )
