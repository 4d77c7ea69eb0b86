"""Each release's entries and plans open, whatever normalizing does to their models today.

The examples were written by the releases themselves, with `stored/normalized/make.py`.
"""

import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import Result, worst_sqnr
from tests.stored.normalized.make import CALIBRATED_BY_MAX, HERE, OPTIONS, samples
from trtq.passes import normalize

# A model, and the passes that change it. Release 0.1.0 could not calibrate those from `legacy` on.
EXAMPLES = {
    "attention_by_head": ["expand_attention"],
    "attention_by_token": ["expand_attention"],
    "optimized_transformer": ["expand_attention", "expand_fused", "expand_transformer"],
    "sequences": ["unroll_sequences"],
    "branches": ["lift_branches"],
    "guarded_softmax": ["unguard_softmax"],
    "einsum": ["einsum_to_matmul"],
    "doubles": ["narrow_doubles"],
    "nameless_halves": ["fold_constants", "inline_functions", "name_nodes", "widen_floats"],
    "folded_convolutions": ["fold_affine", "fold_padding", "unflatten_softmax"],
    "four_bits": ["expand_nbits"],
    "legacy": ["expand_legacy"],
    "half_clip": ["retype_bounds"],
    "resize": ["restate_resize"],
    "last_state": ["regularize_recurrent"],
    "dynamic": ["expand_quantized"],
    "clipped_codes": ["move_code_clips"],
    "clamped": ["clamps"],
    "frozen": ["freeze"],
}
EXEMPT = {
    "expand_tables": "no release wrote a model with its operators",
    "load": "it only calls the passes",
    "expansion": "it only serves the passes",
}
QUANTIZED = ("four_bits", "clipped_codes", "clamped")  # --method does not apply to these
STORED = [f"{path.parent.parent.name}/{path.parent.name}" for path in HERE.glob("*/*/plan.json")]


def quantized(example, **options):
    """The report, and the SQNR of the model written, by a run of its own."""
    model = (HERE / example).with_name("model.onnx")
    options |= OPTIONS.get(model.parent.name, {})
    report = trtq.quantize(model, "int8.onnx", **options)
    return report, worst_sqnr(model, data=samples(model, options.get("freeze", {})))


def assert_as_released(example, least_db=None, **options):
    released = json.loads((HERE / example / "released.json").read_text())
    report, sqnr_db = quantized(example, **options)
    assert sorted(Result().int8) == sorted(released["int8"])
    assert sqnr_db > (least_db or released["sqnr_db"] - 1.5)
    assert [warning for warning in report.warnings if "no such node" in warning] == []


def test_every_pass_has_an_example():
    """For a new pass, add a model to `make.py`, and run that with each release that takes it."""
    passes = {module.name for module in pkgutil.iter_modules(normalize.__path__)}
    assert passes == {name for names in EXAMPLES.values() for name in names} | EXEMPT.keys()
    assert {Path(example).parent.name for example in STORED} == EXAMPLES.keys()


@pytest.mark.parametrize("example", sorted(STORED))
def test_a_plan_gives_what_its_release_wrote(example):
    assert_as_released(example, plan=HERE / example / "plan.json")


@pytest.mark.parametrize("example", sorted(STORED))
def test_an_entry_serves_any_target_and_method(example):
    shutil.copytree(HERE / example, "calib_cache")
    assert_as_released(example)
    assert_as_released(example, target="8.6")
    if not example.startswith(QUANTIZED):
        other = "auto" if example.startswith(CALIBRATED_BY_MAX) else "max"
        assert_as_released(example, least_db=18, method=other)


@pytest.mark.parametrize("example", ["attention_by_head/0.1.0", "sequences/0.1.0"])
def test_a_migrated_plan_is_saved_with_todays_names(example):
    shutil.copytree(HERE / example, "calib_cache")
    quantized(example, save_plan="plan.json")
    shutil.rmtree("calib_cache")
    assert_as_released(example, plan="plan.json")


def test_an_attention_keeps_the_float_type_that_it_had():
    quantized("attention_by_head/0.1.0", plan=HERE / "attention_by_head/0.1.0/plan.json")
    result = Result()
    softmaxes = [name for name, node in result.nodes.items() if node.op_type == "Softmax"]
    assert [result.type_of(name) for name in softmaxes] == [np.float32, np.float16]


@pytest.mark.parametrize("model", ["optimized_transformer", "branches", "einsum", "doubles"])
def test_layers_that_the_first_release_did_not_see_are_named(model):
    shutil.copytree(HERE / model / "0.1.0", "calib_cache")
    report, _ = quantized(f"{model}/0.1.0")
    assert any("has no ranges for" in warning for warning in report.warnings)
