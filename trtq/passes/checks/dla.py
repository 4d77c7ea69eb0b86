"""The nodes that DLA would leave to the GPU, and the regions that this cuts the model into.

A size that is not fixed passes every limit, since a profile may fix it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.constants import is_constant
from trtq.graph.disjoint_sets import DisjointSets
from trtq.graph.ir import Graph, constant_at, is_real, op_of, producers, varying_tensors
from trtq.graph.layers import layer_macs
from trtq.graph.quantizers import is_dq, is_q
from trtq.graph.signature import Shape
from trtq.graph.types import infer_types, static_shapes
from trtq.graph.windows import kernel_of, transposed_windows
from trtq.passes.checks.problem import Problem, warning
from trtq.results import DlaFit, Finding
from trtq.targets import dla

_OR_FALL_BACK = "Or build with --allowGPUFallback."
_CUTS_THE_BATCH = "it cuts the batch, and DLA only channels, height and width"


def check_dla(graph: Graph, inputs: Mapping[str, Shape]) -> tuple[list[Finding], DlaFit]:
    """At these shapes of its `inputs`. Its constants must be folded."""
    graph = graph.clone()
    for tensor in graph.inputs:
        tensor.shape = inputs.get(tensor.name, tensor.shape)
    for tensor in (each for each in graph.outputs if each.inputs):
        tensor.shape = None
    infer_types(graph, through_values=True)
    varying = varying_tensors(graph)
    nodes = [node for node in graph.nodes if any(t.name in varying for t in node.outputs)]
    nodes = [node for node in nodes if not (is_q(node) or is_dq(node))]
    problems = {node.name: found for node in nodes if (found := _problem(node))}
    findings = [Finding(node=name, **found._asdict()) for name, found in problems.items()]

    macs = layer_macs(graph, static_shapes(graph))
    on_dla = sum(count for name, count in macs.items() if name not in problems)
    is_counted = all(node.name in macs for node in nodes if op_of(node) in ops.LAYER_OPS)
    fit = DlaFit(
        regions=_count_regions(graph, {node.name: node.name not in problems for node in nodes}),
        mac_share=on_dla / sum(macs.values()) if is_counted and any(macs.values()) else None,
        gpu_nodes=tuple(problems),
    )
    if fit.regions > dla.MOST_REGIONS:
        problem = f"it has {fit.regions} regions for DLA, and a core holds {dla.MOST_REGIONS}"
        remedy = "Replace the nodes that fall back, or TensorRT moves more to the GPU."
        findings.append(Finding(node="", **warning("dla-regions", problem, remedy)._asdict()))
    return findings, fit


def dynamic_input(name: str) -> Finding:
    problem = "its shape may vary, and DLA runs only one, so every layer would run on the GPU"
    remedy = "Build it for one shape, with --shapes."
    return Finding(node=name, **warning("dla-dynamic", problem, remedy)._asdict())


def _count_regions(graph: Graph, is_on_dla: Mapping[str, bool]) -> int:
    """Two nodes share one if they are connected, and no path between them leaves DLA."""
    departures: dict[str, int] = {}  # the most on any path to a node
    sets = DisjointSets[str]()
    for node in graph.nodes:
        makers = [each.name for each in producers(node) if each.name in departures]
        if node.name not in is_on_dla and not (makers and (is_q(node) or is_dq(node))):
            continue
        is_here = is_on_dla.get(node.name, True)
        departures[node.name] = max((departures[name] for name in makers), default=0) + (
            not is_here
        )
        for name in makers if is_here else ():
            if is_on_dla.get(name, True) and departures[name] == departures[node.name]:
                sets.join(name, node.name)
    return len({sets.root(name) for name, is_here in is_on_dla.items() if is_here})


def _problem(node: gs.Node) -> Problem | None:
    op = op_of(node)
    if op not in _RULES and op not in dla.PLAIN_OPERATORS:
        remedy = f"Export the model without it, or move it to the end. {_OR_FALL_BACK}"
        return warning("dla-operator", f"DLA has no {op}", remedy)
    if op in _RULES:
        rule, check, remedy = _RULES[op]
        for problem in check(node):
            return warning(f"dla-{rule}", problem, f"{remedy} {_OR_FALL_BACK}")
    for tensor in (node.inputs[0], *node.outputs):
        if tensor.dtype is not None and not is_real(tensor):
            problem = f"DLA does not compute in {tensor.dtype}"
            return warning("dla-type", problem, f"Keep it in float. {_OR_FALL_BACK}")
        sizes = _sizes(tensor)
        batch, rest = (sizes[:-3], sizes[-3:]) if len(sizes) > 3 else (sizes[:1], sizes[1:])
        if math.prod(batch) > dla.LARGEST_BATCH or max(rest, default=0) > dla.LARGEST_SIZE:
            problem = (
                f"{tensor.name!r} is {list(tensor.shape)}, and DLA takes a batch of up to "
                f"{dla.LARGEST_BATCH} and other sizes up to {dla.LARGEST_SIZE}"
            )
            return warning("dla-size", problem, f"Use smaller inputs. {_OR_FALL_BACK}")
    return None


def _sizes(tensor: gs.Tensor) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in tensor.shape or ()]


def _above(what: str, values: Sequence[int], limit: int) -> Iterator[str]:
    if max(values, default=0) > limit:
        yield f"its {what} is {max(values)}, and DLA takes up to {limit}"


def _in_four_dimensions(node: gs.Node) -> Iterator[str]:
    shape = node.inputs[0].shape
    if shape is not None and len(shape) != 4:
        yield f"its input has {len(shape)} dimensions, and DLA's {node.op} takes 4"


def _constants(node: gs.Node) -> Iterator[str]:
    for tensor in node.inputs[1:]:
        is_weight = tensor.inputs and is_dq(tensor.inputs[0])
        if tensor.name and not (is_constant(tensor) or is_weight):
            yield f"its input {tensor.name!r} is computed, and DLA needs a constant"


def _convolution(node: gs.Node) -> Iterator[str]:
    kernel, attrs = kernel_of(node) or [], node.attrs
    yield from _in_four_dimensions(node)
    yield from _constants(node)
    yield from _above("kernel", kernel, dla.LARGEST_KERNEL)
    yield from _above("dilation", attrs.get("dilations", ()), dla.LARGEST_KERNEL)
    yield from _above("stride", attrs.get("strides", ()), dla.LARGEST_STRIDE)
    if any(pad >= size for pad, size in zip(attrs.get("pads", ()), [*kernel] * 2, strict=False)):
        yield "its padding is not below its kernel's size, which DLA needs"


def _transposed(node: gs.Node) -> Iterator[str]:
    yield from _in_four_dimensions(node)
    yield from _constants(node)
    yield from _above("kernel", kernel_of(node) or [], dla.LARGEST_KERNEL)
    yield from _above("number of groups", [node.attrs.get("group", 1)], 1)
    yield from _above("dilation", node.attrs.get("dilations", ()), 1)
    yield from _above("padding", [max(each.pads) for each in transposed_windows(node) or ()], 0)


def _pool(node: gs.Node) -> Iterator[str]:
    yield from _in_four_dimensions(node)
    yield from _above("window", node.attrs["kernel_shape"], dla.LARGEST_POOL)
    yield from _above("stride", node.attrs.get("strides", ()), dla.LARGEST_POOL_STRIDE)
    yield from _above("padding", node.attrs.get("pads", ()), dla.LARGEST_POOL_PAD)


def _clip(node: gs.Node) -> Iterator[str]:
    low, high = (constant_at(node, slot) for slot in (1, 2))
    if low is None or high is None or low.item() or not 1 <= high.item() <= dla.LARGEST_CLIP:
        yield f"DLA clips only from 0 to a constant between 1 and {dla.LARGEST_CLIP}"


def _concat(node: gs.Node) -> Iterator[str]:
    rank = len(node.inputs[0].shape or "NCHW")
    if node.attrs["axis"] % rank != max(rank - 3, 1):
        yield f"it joins along axis {node.attrs['axis']}, and DLA only along channels"


def _slice(node: gs.Node) -> Iterator[str]:
    yield from _in_four_dimensions(node)
    yield from _constants(node)
    axes, steps = constant_at(node, 3), constant_at(node, 4)
    if steps is not None and (steps != 1).any():
        yield "it has a step other than 1, which DLA lacks"
    if node.op == "Split" and node.attrs.get("axis", 0) % 4 == 0:
        yield _CUTS_THE_BATCH
    elif node.op == "Slice" and (axes is None or (axes % 4 == 0).any()):
        before, after = (_sizes(each)[:1] for each in (node.inputs[0], node.outputs[0]))
        if before and after and after < before:
            yield _CUTS_THE_BATCH


def _resize(node: gs.Node) -> Iterator[str]:
    yield from _in_four_dimensions(node)
    mode, factors = node.attrs.get("mode", "nearest"), constant_at(node, 2)
    if factors is None or not factors.size:
        sizes = zip(node.inputs[0].shape or (), node.outputs[0].shape or (), strict=False)
        known = [b / a if isinstance(a, int) and isinstance(b, int) else 1 for a, b in sizes]
    else:
        known = [1] * (4 - factors.size) + factors.tolist()
    if mode not in dla.LARGEST_FACTORS:
        yield f"DLA has no {mode} Resize"
    elif any(each != 1 for each in known[:2]) or any(each % 1 for each in known):
        yield "DLA resizes only height and width, and by whole factors"
    else:
        yield from _above("factor", [int(each) for each in known], dla.LARGEST_FACTORS[mode])


def _softmax(node: gs.Node) -> Iterator[str]:
    sizes = _sizes(node.inputs[0])
    if sizes and math.prod(sizes[1:]) > (length := sizes[node.attrs.get("axis", -1)]):
        yield from _above("axis's length", [length], dla.LONGEST_SOFTMAX)


def _lrn(node: gs.Node) -> Iterator[str]:
    if node.attrs["size"] not in dla.LRN_SIZES:
        yield f"its window is {node.attrs['size']}, and DLA takes {dla.LRN_SIZES}"


_WITHIN = "Export the model within that limit."
_RULES: dict[str, tuple[str, Callable[[gs.Node], Iterator[str]], str]] = {
    "Conv": ("conv", _convolution, _WITHIN),
    "ConvTranspose": ("convtranspose", _transposed, "Use a Resize and a Conv."),
    **dict.fromkeys(("Gemm", "MatMul"), ("matmul", _constants, "Move it to the model's end.")),
    **dict.fromkeys(("MaxPool", "AveragePool"), ("pool", _pool, "Use several smaller pools.")),
    "Clip": ("activation", _clip, "Use a Relu or a ReLU6."),
    "PRelu": ("activation", _constants, _WITHIN),
    "Concat": ("concat", _concat, "Return its inputs as outputs, if it ends the model."),
    **dict.fromkeys(("Slice", "Split"), ("slice", _slice, _WITHIN)),
    "Resize": ("resize", _resize, _WITHIN),
    "Softmax": ("softmax", _softmax, "Move it to the model's end."),
    "LRN": ("lrn", _lrn, _WITHIN),
}
