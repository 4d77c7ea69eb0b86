from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import trtq
from tests.token_models import save_decoder, save_tokenizer, sentences
from trtq.graph.signature import TensorSpec
from trtq.graph.source import open_model
from trtq.options import DataOptions
from trtq.pipeline.model import load_model
from trtq.pipeline.open_data import open_data
from trtq.samples.decoding import find_decoder
from trtq.samples.split import split_runs
from trtq.samples.token_inputs import TokenizedText


def spec(name, dtype, *shape):
    return TensorSpec(name, np.dtype(dtype), shape)


def opened(texts, **options):
    save_tokenizer()
    return open_data(texts, load_model(open_model(save_decoder())), DataOptions(**options))


def test_each_step_follows_from_the_run_before_it():
    with opened(sentences(40)) as samples:
        session = onnxruntime.InferenceSession("model.onnx")
        steps = [run for run, fed in enumerate(samples.stream.fed) if fed]
        assert len(steps) == 8 * 4 and len(samples) == 40 + len(steps)
        for run in steps:
            before, feed = samples[run - 1], samples[run]
            logits, present = session.run(None, before)
            np.testing.assert_allclose(feed["past_key"], present, atol=1e-5)
            assert feed["input_ids"].item() == logits[0, -1].argmax()
            assert feed["position_ids"].item() == present.shape[1]
            assert feed["attention_mask"].tolist() == [[1] * (present.shape[1] + 1)]
        split = split_runs(samples)
        assert not samples.stream.fed[split.judged[0]] and set(steps) & set(split.judged)


def test_the_order_of_the_prompts_changes_nothing():
    with opened(sentences(12)) as one, opened(sentences(12)[::-1]) as other:
        assert one.digest == other.digest


@pytest.mark.parametrize(
    ("dims", "longest", "most_past"),
    [
        (["seq=1:4:6,past=0", "seq=1,past=1:4:20"], 6, 9),
        ("seq=1:2:8,past=0", 8, 0),
        ("seq=1,past=0:4:12", 1, 12),
    ],
)
def test_prompts_and_steps_stay_inside_the_profiles(dims, longest, most_past):
    with opened(["a cat " * 9], dims=dims) as samples:
        assert max(samples.shapes["input_ids"])[1] == longest
        assert max(samples.shapes["past_key"])[1] == most_past


def test_a_decoder_is_judged_on_its_own_cache_and_gets_a_profile_for_each_phase():
    save_tokenizer()
    Path("prompts.txt").write_text("\n".join(sentences(20)))
    report = trtq.quantize(save_decoder(), calib="prompts.txt")
    assert report.accuracy.streamed and report.accuracy.held_out and report.accuracy.sqnr_db > 25
    prefill, decode = report.profiles
    assert (prefill["input_ids"].max, prefill["past_key"].max) == ((1, 14), (1, 0, 32))
    assert (decode["input_ids"].max, decode["attention_mask"].max) == ((1, 1), (1, 18))
    assert not any("--feedback" in warning for warning in report.warnings)
    assert trtq.quantize("model.onnx").profiles == report.profiles


def test_a_merged_decoder_with_a_stacked_cache():
    inputs = [
        spec("input_ids", "int32", "b", "s"),
        spec("cache_position", "int64", "s"),
        spec("use_cache_branch", "bool", 1),
        spec("past_0", "float16", 2, "b", 4, "p", 8),
    ]
    outputs = [
        spec("logits", "float32", "b", "s", 9),
        spec("present_0", "float16", 2, "b", 4, "t", 8),
    ]
    decoder = find_decoder(inputs, outputs)
    first = decoder.first_feed(TokenizedText(np.array([5, 6, 7]), np.zeros(3), np.ones(3)), batch=2)
    assert first["past_0"].shape == (2, 2, 4, 0, 8) and first["use_cache_branch"].tolist() == [
        False
    ]
    second = decoder.next_feed(first, {"present_0": np.ones((2, 2, 4, 3, 8))}, [1, 2])
    assert second["input_ids"].tolist() == [[1], [2]] and second["cache_position"].tolist() == [3]
    assert second["use_cache_branch"].all() and second["past_0"].dtype == np.float16
    assert find_decoder(inputs[:3], outputs) is None
