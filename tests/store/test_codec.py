"""Stored files validate as they are read, and ignore keys that they do not know."""

import base64
import gzip
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import trtq
from tests.nets import quantize, small_cnn
from trtq.store import codec


@dataclass
class Holder:
    first: np.ndarray[Any, Any]
    second: np.ndarray[Any, Any]


@settings(derandomize=True, database=None, max_examples=40, deadline=None)
@given(
    arrays.arrays(
        arrays.floating_dtypes() | arrays.integer_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_arrays_come_back_bit_for_bit_and_are_stored_once(array):
    data = json.loads(json.dumps(codec.to_data(Holder(array, array.copy()))))
    back = codec.from_data(Holder, data).second
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert len(np.load(io.BytesIO(base64.b64decode(data["arrays"]))).files) == 1


@pytest.mark.parametrize("array", [np.array([None]), np.array(["text"]), np.zeros(999)])
def test_pickles_text_and_huge_arrays_are_refused(array, monkeypatch):
    monkeypatch.setattr(codec, "MOST_ARRAY_BYTES", 500)
    with pytest.raises(codec.Malformed, match="arrays"):
        codec.from_data(Holder, codec.to_data(Holder(array, np.ones(1))))


def with_new_keys(data):
    """In every record. Tables by name are not records."""
    if isinstance(data, list):
        return list(map(with_new_keys, data))
    if not isinstance(data, dict):
        return data
    is_record = data.keys() & {"format", "precision", "kind", "amax", "digest", "sqnr_db", "counts"}
    return {k: with_new_keys(v) for k, v in data.items()} | ({"new": [1]} if is_record else {})


def test_unknown_keys_are_ignored_in_plans_and_entries():
    small_cnn(runs=24)
    entry = Path(quantize(save_plan="plan.json").calibration.cache_entry)
    Path("plan.json").write_text(
        json.dumps(with_new_keys(json.loads(Path("plan.json").read_text())))
    )
    data = with_new_keys(json.loads(gzip.decompress(entry.read_bytes())))
    entry.write_bytes(gzip.compress(json.dumps(data).encode()))
    for options in {}, {"plan": "plan.json"}:
        assert quantize(output="again.onnx", calib=None, **options).warnings == ()
        assert Path("again.onnx").read_bytes() == Path("int8.onnx").read_bytes()


def test_a_wrong_type_anywhere_in_a_plan_is_named():
    small_cnn(runs=24)
    quantize(save_plan="plan.json")
    plan = json.loads(Path("plan.json").read_text())
    for key, value in plan.items():
        wrong = 7.5 if isinstance(value, (list, dict)) else [[]]
        Path("plan.json").write_text(json.dumps(plan | {key: wrong}))
        with pytest.raises(trtq.InputError, match=f"not a usable plan.*{key}"):
            quantize(plan="plan.json")
    plan["groups"][1]["amax"] = float("nan")
    Path("plan.json").write_text(json.dumps(plan))
    with pytest.raises(trtq.InputError, match=r"is nan.*groups\[1\]"):
        quantize(plan="plan.json")
