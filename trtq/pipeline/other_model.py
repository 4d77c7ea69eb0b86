"""Measuring a quantized model that trtq did not plan in this run."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.accuracy.evaluate.sensitivity import layer_noise
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.layers import layer_macs
from trtq.graph.types import static_shapes
from trtq.ort.runtime import RunError
from trtq.ort.survey import require_runnable
from trtq.passes.requantize.strip import regularize
from trtq.passes.requantize.twin import decisions_in
from trtq.pipeline.describe import reported_layer
from trtq.results import Accuracy, Layer
from trtq.system.progress import warn


def measure_model(graph: Graph, name: str, evaluator: Evaluator) -> tuple[Accuracy, list[Layer]]:
    """With each layer's share of the error."""
    require_runnable(graph)
    judge, samples = evaluator.judge(), evaluator.samples
    assert samples is not None
    if lost := set(judge.tensors.judged) - graph.all_tensors().keys():
        warn(f"{name} lacks the inner tensor {min(lost)!r}, at which an output is best judged.")
    try:
        accuracy = evaluator.of_another(graph)
    except RunError as error:
        raise InputError(f"{name} fails in ONNX Runtime: {error} Try `trtq check` on it.") from None

    noise = layer_noise(graph, samples, range(len(samples)), judge.readout, judge.device)
    regular = graph.clone()
    regularize(regular)
    macs = layer_macs(regular, {**static_shapes(regular), **evaluator.shapes})
    return accuracy, [
        reported_layer(layer, replace(decision, noise=noise.get(layer)))
        for layer, decision in decisions_in(regular, macs).items()
    ]
