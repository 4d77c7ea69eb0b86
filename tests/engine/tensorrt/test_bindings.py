"""Every TensorRT name and call in trtq's source, against the real bindings of each version.

TensorRT's objects have no type annotations, so the source keeps a convention instead: a variable
is named for its class, as in `RECEIVERS`. The double checks the same at run time, with values.
"""

import ast
from pathlib import Path

import pytest

import trtq
from tests.doubles.remote import EVERY, on
from tests.doubles.signatures import bind, overloads

PACKAGE = Path(trtq.__file__).parent
LAYERS = ("ILayer", "IConvolutionLayer", "IDeconvolutionLayer", "IMatrixMultiplyLayer")
RECEIVERS = {
    "builder": ("Builder",),
    "complaint": ("ParserError",),
    "config": ("IBuilderConfig",),
    "context": ("IExecutionContext",),
    "engine": ("ICudaEngine",),
    "inspector": ("EngineInspector",),
    "layer": LAYERS,
    "network": ("INetworkDefinition",),
    "parser": ("OnnxParser",),
    "registry": ("IPluginRegistry",),
    "runtime": ("Runtime",),
    "runtime_cache": ("IRuntimeCache",),
    "runtime_config": ("IRuntimeConfig",),
    "tensor": ("ITensor",),
    "timings": ("ITimingCache",),
}
WEAK_TYPING = {
    "config.int8_calibrator",
    "config.set_calibration_profile",
    "layer.precision",
    "layer.set_output_type",
    "tensor.set_dynamic_range",
    "trt.IInt8EntropyCalibrator2",
    "trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH",
}
ONLY_8 = {"engine.get_profile_shape_input"}
FROM_10_9 = {"trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY"}
FROM_10 = {
    "complaint.node_name",
    "complaint.node_operator",
    "config.progress_monitor",
    "engine.get_tensor_profile_values",
    "trt.IProgressMonitor",
    "trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED",
}
ONLY_RTX = {
    "config.num_compute_capabilities",
    "config.set_compute_capability",
    "context.is_stream_capturable",
    "runtime_cache.deserialize",
    "runtime_cache.serialize",
    "runtime_config.create_runtime_cache",
    "runtime_config.dynamic_shapes_kernel_specialization_strategy",
    "runtime_config.set_runtime_cache",
    "trt.ComputeCapability",
    "trt.DynamicShapesKernelSpecializationStrategy",
    "trt.DynamicShapesKernelSpecializationStrategy.EAGER",
}
FROM_10_11 = {"engine.create_runtime_config"}
NOT_IN_8 = {"engine.create_execution_context(self._runtime_config)"}
# Exactly these are missing, and tensorrt/compat keeps each from being reached on that version.
MISSING = {
    "8.6": ONLY_RTX | NOT_IN_8 | FROM_10 | FROM_10_9 | FROM_10_11,
    "10.3": ONLY_RTX | ONLY_8 | FROM_10_9 | FROM_10_11,
    "10.16": ONLY_RTX | ONLY_8,
    "11.4": ONLY_RTX | ONLY_8 | WEAK_TYPING,
    "rtx": ONLY_8 | WEAK_TYPING,
}


def sources():
    paths = [path for path in PACKAGE.glob("engine/tensorrt/**/*.py") if "cuda" not in path.name]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def dotted(node):
    """`self._trt.A.B` as `trt.A.B`."""
    parts = [part.lstrip("_") for part in ast.unparse(node).split(".")]
    return ".".join(parts[1:] if parts[0] == "self" else parts)


def resolve(real, name):
    """The bindings' object for a dotted name, False if there is none, or None if not theirs."""
    first, *rest = name.split(".")
    if first == "trt" and rest:
        owners = [real]
    elif first in RECEIVERS and len(rest) == 1:
        owners = [getattr(real, kind, None) for kind in RECEIVERS[first]]
    else:
        return None
    for found in owners:
        try:
            for part in rest:
                found = getattr(found, part)
        except AttributeError:
            continue
        return (found,)
    return False


@on(*EVERY)
def test_every_name_and_call_is_in_the_real_bindings(version):
    from tests.doubles.checked import real

    missing, calls = set(), 0
    for node in sources():
        if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
            found = resolve(real, dotted(node))
            if found is False:
                missing.add(dotted(node))
            elif found and isinstance(node.ctx, ast.Store):
                assert found[0].fset is not None, f"{dotted(node)} is read-only"
        if isinstance(node, ast.Call) and (found := resolve(real, dotted(node.func))):
            function, name = found[0], node.func.attr
            if isinstance(function, type):
                function, name = function.__init__, "__init__"
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            fits = (bind(each, node.args, keywords) for each in overloads(function, name))
            if all(pairs is None for pairs in fits):
                missing.add(ast.unparse(node))
            calls += 1
    assert missing == MISSING[version], missing ^ MISSING[version]
    assert calls > 40


@on("10.16")
def test_no_tensorrt_object_escapes_the_naming_convention():
    from tests.doubles.checked import real

    kinds = [getattr(real, kind, None) for names in RECEIVERS.values() for kind in names]
    telling = {name for kind in kinds for name in dir(kind) if "_" in name.strip("_")}
    escaped = {
        dotted(node)
        for node in sources()
        if isinstance(node, ast.Attribute)
        and node.attr in telling
        and resolve(real, dotted(node)) is None
    }
    assert {name for name in escaped if not name.startswith(("options.", "order."))} == set(), (
        escaped
    )


@on(*EVERY)
def test_names_held_as_text_are_real(version):
    from tests.doubles.checked import real
    from trtq.engine.tensorrt.build import network
    from trtq.engine.tensorrt.data_types import NUMPY_NAMES

    layer_types = {*network._NOT_PINNED, *network._COUNTED, *network._UNCOUNTED}
    later = {"ATTENTION_INPUT"} if version in ("8.6", "10.3") else set()
    assert layer_types - set(real.LayerType.__members__) == later
    later = {"BF16", "INT64"} if version == "8.6" else set()
    assert set(NUMPY_NAMES) - set(real.DataType.__members__) == later


@on("11.4")
def test_the_double_refuses_what_the_bindings_lack():
    import tensorrt

    config = tensorrt.Builder(tensorrt.Logger()).create_builder_config()
    with pytest.raises(AttributeError):
        config.set_calibration_profile(None)
    with pytest.raises(AttributeError):
        config.max_workspace_size = 1
    with pytest.raises(TypeError):
        config.set_flag("TF32")
    with pytest.raises(TypeError):
        config.set_timing_cache(config.create_timing_cache(b""), ignore=True)
