import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.token_models import WORDS, save_encoder, save_tokenizer, sentences
from trtq.errors import InputError, MachineError
from trtq.graph.signature import TensorSpec
from trtq.options import DataOptions
from trtq.samples.loading import open_samples
from trtq.samples.text_files import read_texts

NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def load(source, names=NAMES, shape=("batch", "seq"), **options):
    save_tokenizer("own")
    inputs = [TensorSpec(name, np.dtype(np.int64), shape) for name in names]
    return open_samples(source, inputs, DataOptions(**{"preprocess": "own"} | options))


def write(text, name="texts.txt", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Path(name)


def words(feed):
    return " ".join(WORDS[index] for index in feed["input_ids"][0])


def test_a_pair_gets_its_mask_types_and_positions():
    feed = load(write("a cat\tnaps\n"))[0]
    assert words(feed) == "[CLS] a cat [SEP] naps [SEP] [PAD] [PAD]"
    assert feed["attention_mask"].tolist() == [[1, 1, 1, 1, 1, 1, 0, 0]]
    assert feed["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 0, 0]]
    assert feed["position_ids"].tolist() == [list(range(8))]


@pytest.mark.parametrize(
    ("shape", "options", "wanted"),
    [
        (("batch", "seq"), {}, {(1, 8), (1, 24)}),
        ((2, 10), {}, {(2, 10)}),
        (("batch", "seq"), {"dims": "batch=4,seq=12"}, {(4, 12)}),
        (("batch", "seq"), {"dims": "seq=9:12:20"}, {(1, 9), (1, 20)}),
        (("batch", "seq"), {"max_shapes": "input_ids:1x16"}, {(1, 8), (1, 16)}),
    ],
)
def test_lengths_follow_the_model_and_the_profile(shape, options, wanted):
    samples = load(["a cat", "dog " * 20], shape=shape, **options)
    assert set(samples.shapes["input_ids"]) == wanted


def test_a_long_text_is_cut_at_the_limit_and_keeps_its_end_mark():
    samples = load(["cat " * 100_000], names=NAMES[:1])
    assert samples[0]["input_ids"].shape == (1, 512) and words(samples[0]).endswith("cat [SEP]")
    assert "1 cut short" in samples.preprocessing


SINGLE, PAIRS = [("a café, naps",), ("dog",)], [("a café", "naps"), ("dog", "eats")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("t.txt", "a café, naps\r\n\r\n  \r\ndog", SINGLE),
        ("t.txt", "text\na café, naps\ndog\n", SINGLE),
        ("t.txt", "a café, naps\t1\ndog\t0\n", SINGLE),
        ("t.csv", 'Reviews\nid,text,label\n1,"a café, naps",0\n,,\n2,dog,1\n', SINGLE),
        ("t.jsonl", '{"text": "a café, naps", "label": "x"}\n\n"dog"\n', SINGLE),
        ("t.txt", '{"line": "a café, naps"}\n{"messages": [{"content": "dog"}]}', SINGLE),
        ("t.tsv", '"a café"\t"naps"\n"dog"\t"eats"\n', PAIRS),
        ("t.tsv", '"a" café\tnaps\n', [('"a" café', "naps")]),
        ("t.txt", "a café\tnaps\ndog\teats\n", PAIRS),
        ("t.tsv", "sentence1\tsentence2\na café\tnaps\ndog\teats\n", PAIRS),
        ("t.txt", "Text;Text pair\na café;naps\ndog;eats\n", PAIRS),
        ("t.jsonl", '["a café", "naps"]\n{"premise": "dog", "hypothesis": "eats"}', PAIRS),
    ],
)
def test_texts_as_people_save_them(name, text, wanted, encoding):
    assert [each for _, each in read_texts(write(text, name, encoding))] == wanted


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.jsonl", '"a"\n\n{"text": \n', "t.jsonl, line 3: not valid JSON"),
        ("t.jsonl", '{"a": "x", "b": "y"}', "line 1: it is not clear which is the text"),
        ("t.txt", "My pairs\na\tb\nc\td\n", "t.txt, line 1: there are 0 tab"),
        ("t.csv", "text,label\na,b,c\n", "t.csv, line 2: there are 3 column"),
        ("t.csv", "a,1\n", "no row of titles"),
        ("t.txt", "cat\n\x01\x02\n", "line 2: this is not text"),
        ("t.txt", "\n\n", "holds no text"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, text, cause):
    with pytest.raises(InputError, match=cause):
        load(write(text, name))


def test_a_list_of_arrays_is_still_a_list():
    np.savez("one.npz", input_ids=[[5, 6]])
    assert words(load(write("one.npz\n"), NAMES[:1], preprocess=None)[0]) == "big cat"


def test_doubtful_texts_get_a_warning():
    assert "unknown to the tokenizer" in load(["ein kleiner Hund"]).warnings[0]
    assert "one semicolon" in load(write("a cat;naps\na dog;eats")).warnings[0]


def test_what_text_cannot_give_is_refused():
    with pytest.raises(InputError, match=r"'speaker' .* cannot be made from text"):
        load(["a cat"], names=("input_ids", "speaker"))
    with pytest.raises(InputError, match=r"no tokenizer\.json beside the model.*--preprocess"):
        load(["a cat"], preprocess=None)
    with pytest.raises(InputError, match="--preprocess imagenet is for images"):
        load(["a cat"], preprocess="imagenet")


def test_code_that_comes_with_a_model_is_never_run():
    code = {"AutoTokenizer": ["custom.Custom", "custom.Custom"]}
    save_tokenizer("remote", tokenizer_class="Custom", auto_map=code)
    Path("remote/custom.py").write_text("open('ran', 'w').close()")
    with pytest.raises(InputError, match="never runs"):
        load(["a cat"], preprocess="remote")
    assert not Path("ran").exists()


def test_without_the_extra_the_error_has_the_install_line(monkeypatch):
    save_tokenizer()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MachineError, match=r'pip install "trtq\[hub\]"'):
        trtq.quantize(save_encoder(), calib=["a cat"])


def test_a_folder_and_sentences_are_enough_and_the_entry_holds_neither(tmp_path):
    save_encoder("e/onnx/model.onnx"), save_tokenizer("e")
    texts = write("\n".join(sentences(24))).absolute()
    report = trtq.quantize(tmp_path / "e", calib=texts)
    assert report.accuracy.sqnr_db > 25 and report.calibration.preprocessed == "text"
    entry = json.dumps(
        json.loads(gzip.decompress(Path(report.calibration.cache_entry).read_bytes()))
    )
    assert str(tmp_path) not in entry and not any(text in entry for text in sentences(24))
