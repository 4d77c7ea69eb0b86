"""Reading layer lists in the forms that mainline's inspector gives, and build progress."""

import json

import pytest

from trtq.engine.tensorrt.build import kernels
from trtq.engine.tensorrt.build.monitor import Phases

INT8_ON_8 = "Thirty-two wide channel vectorized row major Int8 format"
HALF_ON_8 = "Channel major FP16 format where channel % 8 == 0"
NOT_GIVEN = "N/A due to dynamic shapes"
PACKED = [{"Format/Datatype": "Int4"}, {"Format/Datatype": "Half"}]


def layer(name, kind, *inputs, key="Format/Datatype", **more):
    tensors = [{"Name": f"{name}:in", key: description} for description in inputs]
    return {"Name": name, "LayerType": kind, "Inputs": tensors, **more}


def read(*layers):
    return kernels.kernels_from_inspector(json.dumps({"Layers": layers}))


@pytest.mark.parametrize(
    ("entry", "precision"),
    [
        (layer("w + w_q + n + relu", "CaskConvolution", INT8_ON_8), "int8"),
        (layer("m + relu || n + relu", "CaskConvActPool", HALF_ON_8), "fp16"),
        (layer("n", "CaskConvolution", NOT_GIVEN, Weights={"Type": "Int8", "Count": 9}), "int8"),
        (layer("n", "CaskDeconvolutionV2", "Int8", Weights={"Type": "Half", "Count": 9}), "fp16"),
        (layer("n", "CaskGemmMatrixMultiply", "Row major linear FP32"), "fp32"),
        (layer("n", "CaskConvolution", NOT_GIVEN), None),
        (layer("n", "gemm", "Int8", "Float"), "fp32"),
        (layer("n", "gemm", "Half", key="Datatype"), "fp16"),
        (layer("n", "gemm", "BFloat16"), None),
        (layer("n", "fusion", "Int8", TacticName="sm80_xmma_gemm_i8f32_i8i32_f32_tn"), "int8"),
        (layer("n", "fusion", "Int8", "Int8", "Half"), "fp16"),
        (layer("n", "kgen", "Int8", "Int8", TacticName="_gemm_mha_v2"), "int8"),
        (layer("k", "kgen", "Int8", "Half", Metadata="[ONNX Layer: m][ONNX Layer: n]"), "fp16"),
        (layer("{ForeignNode[m...n]}", "Myelin", "Half", Metadata="[ONNX Layer: n]"), None),
        (layer("n", "DLA", "Int8"), None),
        (layer("n", "correlation", "FP8", "FP8", "Half"), "fp8"),
        (layer("n", "gemm", "FP8"), "fp8"),
        (layer("n", "fusion", "FP8", TacticName="sm89_xmma_gemm_e4m3f16_e4m3f32_f32_tn"), "fp8"),
        (layer("n", "runtime_fusion", "FP8", "Half"), "fp16"),
        (layer("n", "kgen", "FP8", "FP8", "FP8", TacticName="_gemm_mha_v2"), "fp8"),
        (layer("n", "runtime_fusion", "Half", Constants=PACKED), "int4"),
        (layer("n", "kgen", "Half", Constants=PACKED), "int4"),
        (layer("n", "gemm", "FP4E2M1", "FP4E2M1", "FP8", "FP8"), "fp4"),
        (layer("n", "gemm", "Half", "Half", "FP8UE8M0", "FP8UE8M0"), "fp16"),
    ],
)
def test_precision_of_a_node(entry, precision):
    assert kernels.node_precisions(read(entry), ["n"]).get("n") == precision


def test_an_epilogue_does_not_decide_the_precision():
    metadata = "[ONNX Layer: a[0]]\x1f[ONNX Layer: relu]"
    listed = read(
        layer("epilogue", "kgen", "Float", Metadata=metadata),
        layer("product", "correlation", "Int8", "Int8", Metadata=metadata),
    )
    assert kernels.node_precisions(listed, ["a[0]"]) == {"a[0]": "int8"}


def test_weights_that_are_only_expanded_count_as_nothing():
    listed = read(layer("n", "kgen", Constants=PACKED), layer("n", "gemm", "Half", "Half"))
    assert kernels.mac_share({"n": 1}, kernels.node_precisions(listed, "n")) == {}


def test_each_format_has_its_share():
    precisions = {"a": "int8", "b": "fp8", "c": "fp16", "d": "int4"}
    shares = kernels.mac_share({"a": 2, "b": 7, "c": 1, "d": 0}, precisions)
    assert shares == {"fp8": 0.7, "int8": 0.2}


def test_what_is_unknown_is_not_zero():
    assert kernels.mac_share({"a": 99, "b": 1}, {"a": "int8"}) == {"int8": 0.99}
    assert kernels.mac_share({"a": 1, "b": 1}, {"a": "fp16"}) is None
    assert kernels.mac_share({}, {}) is None
    with pytest.raises(ValueError, match="not understood"):
        kernels.kernels_from_log("Layers:\nsomething new")
    with pytest.raises(ValueError, match="not understood"):
        read("only a name")


def test_reformatted_layers_are_those_beside_a_conversion():
    def conversion(to, origin):
        outputs = [{"Name": f"{to}:in", "Format/Datatype": "Half"}]
        return layer("copy", "Reformat", "Float", Outputs=outputs, Origin=origin)

    convs = [layer(name, "CaskConvolution", "Half") for name in "abc"]
    listed = read(conversion("a", "REFORMAT"), conversion("b", "QDQ"), *convs)
    assert kernels.reformatted_nodes(listed, "abc") == ("a",)


def test_nested_phases_make_one_rising_percentage():
    phases = Phases()
    phases.start("build", 2)
    assert phases.complete("build", 0) and phases.percent == 50
    phases.start("tactics", 5)
    assert phases.complete("tactics", 3) and phases.percent == 90
    phases.finish("tactics")
    phases.start("more tactics", 5)
    assert not phases.complete("more tactics", 0) and phases.percent == 90


@pytest.mark.parametrize(
    ("metadata", "names"),
    [
        ("[ONNX Layer: a | net.py(3): x[0] | y[1]]\x1e[ONNX Layer: b[0]]", ["a", "b[0]"]),
        ("[ONNX Layer: a | Local Function: Block]\x1f[ONNX Layer: c | d | note]", ["a", "c | d"]),
        ("[ONNX Layer: a | two\nlines]", ["a"]),
    ],
)
def test_notes_after_a_nodes_name_are_left_out(metadata, names):
    assert kernels.nodes_in(metadata, {"c | d"}) == names
