"""The compiler's own list of kernels, and the precision in which it runs each ONNX node.

TensorRT-RTX prints the list in its log, and mainline's engine inspector gives it as JSON. Neither
is a stable interface, so what is not understood is unknown: it never counts as float.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtq.results import FLOAT_PRECISIONS

_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\s*\[ONNX Layer|\s*$)", re.DOTALL)
_NOTE = " | "
_LOG_LINE = re.compile(
    r"Name: (.*?), LayerType: (\w+), Inputs: (.*?)(?:, Constants: (.*?))?, Outputs: (.*?), "
    r"TacticName: (.*?), .*?Metadata: (.*)"
)
_LOG_TENSOR = re.compile(r"\{ Name: (.*?), Dimensions: .*?Datatype: (\w+)")
_TYPES = (  # "Half", and 8.x's "Channel major FP16 format where channel % 8 == 0"
    ("int8", re.compile(r"\bint8\b", re.IGNORECASE)),
    ("fp8", re.compile(r"\bfp8\b", re.IGNORECASE)),
    ("int4", re.compile(r"\bint4\b", re.IGNORECASE)),
    ("fp4", re.compile(r"\bfp4(e2m1)?\b", re.IGNORECASE)),
    ("fp16", re.compile(r"\b(half|fp16)\b", re.IGNORECASE)),
    ("fp32", re.compile(r"\b(float|fp32)\b", re.IGNORECASE)),
)
_INT8_TACTIC = re.compile(r"(^|_)(i8(i8|i32|f16|f32)|int8|i88(16|32))")
_FP8_TACTIC = re.compile(r"(^|_)e4m3(e4m3|f16|bf16|f32)")
_MULTIPLYING = re.compile(r"conv|correlation|gemm|matrixmultiply|fullyconnected|attention")
_FUSED = ("fusion", "runtime_fusion")  # these may read INT8 or FP8 and still multiply in float
_GENERATED = ("kgen", "pointwise", "pointwisev2")
_HOST = re.compile(
    r"LayerType: (shape_call|signal|wait|NoOp|TrainStation|DeviceToShapeHost|ShapeHostToDevice),"
)
_CONVERSION = re.compile(r"__myl_(Tran|Move|Cast)+_")
_MOST_UNKNOWN = 0.05


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """Tensors are (name, precision) pairs, where the precision is None for any other type."""

    name: str
    kind: str
    tactic: str
    metadata: str
    inputs: tuple[tuple[str, str | None], ...]
    outputs: tuple[tuple[str, str | None], ...]
    constants: tuple[str | None, ...] | None  # None where the list leaves them out
    weights: str | None = None
    quantizes: bool = False

    @property
    def multiplies(self) -> bool:
        if _MULTIPLYING.search(self.kind) or "_mha" in self.tactic or self.kind in _FUSED:
            return True
        # One row by INT4 weights is a generated kernel. One with no input only expands them.
        has_float_input = any(precision != "int4" for _, precision in self.inputs)
        return self.kind in _GENERATED and has_float_input and "int4" in (self.constants or ())

    @property
    def converts(self) -> bool:
        if self.kind == "reformat":
            return not self.quantizes
        return not self.metadata and bool(_CONVERSION.match(self.name))

    @property
    def precision(self) -> str | None:
        inputs = [precision for _, precision in self.inputs]
        operands = [*inputs, *(self.constants or ())]
        if self.multiplies:
            if _INT8_TACTIC.search(self.tactic):
                return "int8"
            if self.kind not in _FUSED and operands.count("fp4") >= 2:
                return "fp4"  # its two FP8 operands are scales
            if _FP8_TACTIC.search(self.tactic):
                return "fp8"
            if self.weights:
                return self.weights
            if "int4" in operands:  # a format for weights alone
                return "int4"
            for name in () if self.kind in _FUSED else ("fp8", "int8"):
                if operands.count(name) >= 2 or (self.constants is None and set(inputs) == {name}):
                    return name
        types = (*operands, *(precision for _, precision in self.outputs))
        return next((precision for precision in types if precision in FLOAT_PRECISIONS), None)


def nodes_in(metadata: str, known: Collection[str] = ()) -> list[str]:
    """The ONNX nodes that the parser recorded in a layer's metadata.

    After a name come notes, each behind " | ": the lines of the node's doc string on 8.6, and its
    local function later. A name that holds that separator itself is found among the `known`.
    """
    names = []
    for entry in _NODE.findall(metadata):
        parts = entry.split(_NOTE)
        longest_first = (_NOTE.join(parts[:count]) for count in range(len(parts), 0, -1))
        names.append(next((name for name in longest_first if name in known), parts[0]))
    return names


def kernels_from_log(message: str) -> list[Kernel]:
    """Read the builder's "Layers:" message. Raises ValueError on a line it does not know."""
    kernels = []
    for line in message.split("\n\n")[0].split("\n")[1:]:  # splitlines() would split at \x1e
        if not line or _HOST.search(line):
            continue
        if not (match := _LOG_LINE.fullmatch(line)):
            raise ValueError(f"a layer line is not understood: {line[:200]}")
        name, kind, inputs, constants, outputs, tactic, metadata = match.groups("")
        kernels.append(
            Kernel(
                name=name,
                kind=kind.lower(),
                tactic=tactic,
                metadata=metadata,
                inputs=_logged_tensors(inputs),
                outputs=_logged_tensors(outputs),
                constants=tuple(precision for _, precision in _logged_tensors(constants)),
            )
        )
    return kernels


def kernels_from_inspector(text: str) -> list[Kernel]:
    """Read the engine inspector's JSON. Raises ValueError if it holds no details."""
    try:
        return [_inspected(entry) for entry in json.loads(text, strict=False)["Layers"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the inspector's JSON is not understood: {error!r}") from None


def node_precisions(kernels: Sequence[Kernel], nodes: Collection[str]) -> dict[str, str]:
    """The precision of each of `nodes` that the list shows.

    A node appears in its epilogue's kernels too, so those only count for a product so small
    that no other kernel computes it. Opaque blocks (DLA, and Myelin on 8.x) show nothing.
    """
    found: dict[str, str] = {}
    multiplied: set[str] = set()
    for kernel in (kernel for kernel in kernels if kernel.multiplies):
        for node in _nodes_of(kernel, nodes):
            multiplied.add(node)
            if kernel.precision and found.get(node) in (None, *FLOAT_PRECISIONS):
                found[node] = kernel.precision
    for kernel in (kernel for kernel in kernels if kernel.kind in _GENERATED):
        for node in _nodes_of(kernel, nodes):
            if kernel.precision and node not in multiplied:
                found.setdefault(node, kernel.precision)
    return {node: found[node] for node in nodes if node in found}


def mac_share(macs: Mapping[str, int], precisions: Mapping[str, str]) -> dict[str, float] | None:
    """Of each quantized format that does any of the work.

    None if there is nothing to share, or more than a sliver of it is of unknown precision.
    """
    total = sum(macs.values())
    unknown = sum(count for node, count in macs.items() if node not in precisions)
    if not total or unknown > _MOST_UNKNOWN * total:
        return None
    work: Counter[str] = Counter()
    for node, count in macs.items():
        if count and precisions.get(node) not in (None, *FLOAT_PRECISIONS):
            work[precisions[node]] += count
    return {name: count / total for name, count in work.most_common()}


def reformatted_nodes(kernels: Sequence[Kernel], nodes: Collection[str]) -> tuple[str, ...]:
    """Those of `nodes` whose kernel reads from or writes to a mere format conversion."""
    conversions = [kernel for kernel in kernels if kernel.converts]
    written = {name for kernel in conversions for name, _ in kernel.outputs}
    read = {name for kernel in conversions for name, _ in kernel.inputs}
    beside = {
        node
        for kernel in kernels
        if kernel.multiplies
        and (written & dict(kernel.inputs).keys() or read & dict(kernel.outputs).keys())
        for node in _nodes_of(kernel, nodes)
    }
    return tuple(node for node in nodes if node in beside)


def _nodes_of(kernel: Kernel, nodes: Collection[str]) -> list[str]:
    """8.5 has no metadata, and names a fused kernel "a + b || c" after its layers."""
    named = nodes_in(kernel.metadata, nodes) or [
        kernel.name,
        *re.split(r" \+ | \|\| ", kernel.name),
    ]
    return [node for node in named if node in nodes]


def _precision(description: str) -> str | None:
    return next((name for name, pattern in _TYPES if pattern.search(description)), None)


def _logged_tensors(text: str) -> tuple[tuple[str, str | None], ...]:
    tensors = tuple((name, _precision(kind)) for name, kind in _LOG_TENSOR.findall(text))
    if len(tensors) != text.count("{ Name: "):
        raise ValueError(f"a tensor list is not understood: {text[:200]}")
    return tensors


def _inspected(entry: Mapping[str, Any]) -> Kernel:
    def tensors(key: str) -> tuple[tuple[str, str | None], ...]:
        return tuple(
            (item.get("Name", ""), _precision(item.get("Datatype") or item["Format/Datatype"]))
            for item in entry.get(key, ())
        )

    weights = entry.get("Weights") or {}
    return Kernel(
        name=entry["Name"],
        kind=entry["LayerType"].lower(),
        tactic=entry.get("TacticName", ""),
        metadata=entry.get("Metadata", ""),
        inputs=tensors("Inputs"),
        outputs=tensors("Outputs"),
        constants=tuple(p for _, p in tensors("Constants")) if "Constants" in entry else None,
        weights=_precision(weights.get("Type", "")) if weights.get("Count") else None,
        quantizes=entry.get("Origin") == "QDQ",
    )
