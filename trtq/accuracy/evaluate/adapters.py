"""Feeding a result of another interface with the model's own samples, so that it can be judged."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.interface import Interface, RawImage
from trtq.graph.ir import Graph
from trtq.graph.protos import onnx_type
from trtq.graph.signature import Feed, TensorSpec
from trtq.ort.session import Runner
from trtq.passes.lower.interface import apply_constant, with_interface
from trtq.samples.pixels import to_pixels


def adapted_engine(engine: Runner, interface: Interface) -> Runner:
    """It takes and gives what the model does. An engine rounds its FP16 inputs by itself."""

    def run(feed: Feed) -> Feed:
        pixels = {image.name: to_pixels(feed[image.name], image) for image in interface.raw_images}
        outputs = engine(feed | pixels)
        widened = {n: x.astype(np.float32) for n, x in outputs.items() if n in interface.fp16}
        return outputs | widened

    return run if interface else engine


def adapted_graph(graph: Graph, interface: Interface, inputs: Sequence[TensorSpec]) -> Graph:
    """`graph` has `interface`, and is left as it is. `inputs` are the model's."""
    if not interface:
        return graph
    result, specs = graph.clone(), {spec.name: spec for spec in inputs}
    images = {image.name: image for image in interface.raw_images}
    for slot, inner in enumerate(result.inputs):
        if inner.name in images or inner.name in interface.fp16:
            spec = specs[inner.name]
            values = result.inputs[slot] = gs.Variable(spec.name, spec.dtype, spec.shape)
            if spec.name in images:
                values = _nearest_pixels(result, values, images[spec.name])
            inner.name = result.fresh(f"{spec.name}/fed")
            result.add_node("Cast", [values], [inner], to=onnx_type(inner.dtype))
    for name in interface.fp16:
        for inner in [each for each in result.outputs if each.name == name][:1]:
            outer = gs.Variable(name, np.dtype(np.float32), inner.shape)
            inner.name = result.fresh(f"{name}/given")
            result.add_node("Cast", [inner], [outer], to=TensorProto.FLOAT)
            result.outputs = [outer if each is inner else each for each in result.outputs]
    return result.tidy()


def rounding_to_fp16(graph: Graph, names: Sequence[str]) -> Graph:
    """`graph` with these inputs and outputs in FP16, behind Casts from and to the model's FP32."""
    interface = Interface(fp16=tuple(names))
    inputs = [TensorSpec(each.name, each.dtype, each.shape) for each in graph.inputs]
    return adapted_graph(with_interface(graph, interface), interface, inputs) if names else graph


def _nearest_pixels(graph: Graph, fed: gs.Variable, image: RawImage) -> gs.Variable:
    """As `to_pixels`, but for its last Cast."""
    stem, formula = f"{image.name}/pixels", image.formula
    values = graph.add("Cast", [fed], stem, np.float32, to=TensorProto.FLOAT)
    values = graph.add("Transpose", [values], stem, np.float32, perm=image.axes_from_model)
    if fed.dtype == np.uint8:  # any formula is inside the model
        return values
    values = apply_constant(graph, "Mul", values, formula.std, stem)
    values = apply_constant(graph, "Add", values, formula.mean, stem)
    values = apply_constant(graph, "Div", values, formula.pixel_scale, stem)
    values = apply_constant(graph, "Max", values, 0, stem)
    values = apply_constant(graph, "Min", values, 255, stem)
    return graph.add("Round", [values], stem, np.float32)
