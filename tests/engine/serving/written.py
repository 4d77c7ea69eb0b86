"""Models in ONNX's text syntax."""

import numpy as np
import onnx


def save_model(text, metadata=None, **weights):
    """A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "x": 1]> g {text}')
    for name, given in weights.items():
        if isinstance(given, tuple):
            given = np.random.default_rng(0).standard_normal(given, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(given), name))
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, "m.onnx")
    return "m.onnx"
