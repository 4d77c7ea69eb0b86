"""Count the kernels that TensorRT-RTX plans for a model, and the bytes that they move.

    python kernel_count.py MODEL.onnx NAME:8x3x224x224,... SM

Prints JSON. The builder's log gives sizes only for fixed shapes, so the inputs are fixed first.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections import Counter
from typing import Any, NamedTuple

import tensorrt_rtx as trt

BYTES = {"Bool": 1, "Int8": 1, "UInt8": 1, "Half": 2, "Float": 4, "Int32": 4, "Int64": 8}
ON_THE_HOST = ("shape_call", "signal", "wait", "NoOp")
MULTIPLYING = ("correlation", "deconv", "gemm", "attention", "fusion", "runtime_fusion")


class Operand(NamedTuple):
    name: str
    elements: int
    width: int  # in bytes


class Launch(NamedTuple):
    kind: str
    reads: list[Operand]
    writes: list[Operand]


class LayerLog(trt.ILogger):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers: str | None = None
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if message.startswith("Layers:"):
            self.layers = message
        elif int(severity) <= int(trt.ILogger.ERROR):
            self.errors.append(message)


def layer_list(model: str, shapes: dict[str, list[int]], sm: str) -> str:
    log = LayerLog()
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if parser.parse_from_file(model):
        for tensor in map(network.get_input, range(network.num_inputs)):
            tensor.shape = shapes[tensor.name]
        config = builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), 0)
        builder.build_serialized_network(network, config)
    if log.layers is None:
        sys.exit(f"TensorRT-RTX listed no layers for {model}: {log.errors[-1:]}")
    return log.layers


def operands(text: str) -> list[Operand]:
    found = re.findall(
        r"Name: ([^{}]*?), [^{}]*?Dimensions: \[([\d,]*)\][^{}]*?Datatype: (\w+)", text
    )
    return [
        Operand(name, math.prod(map(int, re.findall(r"\d+", sizes))), BYTES[kind])
        for name, sizes, kind in found
    ]


def launches(layers: str) -> list[Launch]:
    found = []
    for line in layers.split("\n\n")[0].split("\n")[1:]:
        kind, _, rest = line.partition(", LayerType: ")[2].partition(",")
        if line and kind not in ON_THE_HOST:
            tensors, _, tactic = rest.partition(", TacticName: ")
            reads, _, writes = tensors.partition("Outputs: ")
            if "_mha" in tactic.partition(",")[0]:  # which is listed as a pointwise kernel
                kind = "attention"
            found.append(Launch(kind, operands(reads), operands(writes)))
    return found


def bytes_moved(kernels: list[Launch]) -> int:
    """As if each product's kernel also did the pointwise work that alone reads its result, as
    mainline TensorRT's do. That result is then neither written nor read."""
    total = sum(x.elements * x.width for each in kernels for x in (*each.reads, *each.writes))
    products = {x.name for each in kernels if each.kind in MULTIPLYING for x in each.writes}
    readers = Counter(name for each in kernels for name in {x.name for x in each.reads})
    for kernel in (each for each in kernels if each.kind == "kgen" and each.writes):
        results = [x for x in dict.fromkeys(kernel.reads) if x.name in products]
        results = [x for x in results if readers[x.name] == 1]
        sizes, width = {x.elements for x in kernel.writes}, max(x.width for x in kernel.writes)
        absorbed = next((x for x in results if x.elements in sizes), None)
        for result in results:  # any other is written in the narrower type
            saved = result.width if result is absorbed else max(result.width - width, 0)
            total -= 2 * result.elements * saved
    return total


def main() -> None:
    model, written, sm = sys.argv[1:]
    pairs = (each.rsplit(":", 1) for each in written.split(","))
    shapes = {name: [*map(int, sizes.split("x"))] for name, sizes in pairs}
    kernels = launches(layer_list(model, shapes, sm))
    print(json.dumps({"kernels": len(kernels), "bytes": bytes_moved(kernels)}))


if __name__ == "__main__":
    main()
