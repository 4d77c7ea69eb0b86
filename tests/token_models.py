"""A tokenizer of single words, and small models that take its ids."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "big", "cat", "dog", "eats", "naps", "café"]


def save_tokenizer(folder=".", **settings):
    tokenizers = pytest.importorskip("tokenizers")
    pytest.importorskip("transformers")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    settings = {"pad_token": "[PAD]", "unk_token": "[UNK]"} | settings
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def sentences(count):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS[4:], 4 + index % 9)) for index in range(count)]


def save_model(text, path="model.onnx", **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def save_encoder(path="model.onnx"):
    text = """(int64[batch,seq] input_ids) => (float[batch,seq,32] hidden) {
        e = Gather(table, input_ids)  a = MatMul(e, w)  r = Relu(a)  hidden = MatMul(r, v) }"""
    return save_model(text, path, table=(len(WORDS), 32), w=(32, 32), v=(32, 32))


def save_decoder():
    text = f"""(int64[batch,seq] input_ids, int64[batch,total] attention_mask,
        int64[batch,seq] position_ids, float[batch,past,32] past_key) =>
        (float[batch,seq,{len(WORDS)}] logits, float[batch,total,32] present_key) {{
        e = Gather(table, input_ids)  n = Gather(places, position_ids)  x = Add(e, n)
        q = MatMul(x, wq)  k = MatMul(x, wk)  present_key = Concat<axis=1>(past_key, k)
        t = Transpose<perm=[0,2,1]>(present_key)  s = MatMul(q, t)
        one = Constant<value_ints=[1]>()  f = Cast<to=1>(attention_mask)  m = Unsqueeze(f, one)
        z = Mul(s, m)  p = Softmax(z)  a = MatMul(p, present_key)  y = Add(a, x)
        logits = MatMul(y, head) }}"""
    weights = {"wq": (32, 32), "wk": (32, 32), "head": (32, len(WORDS))}
    return save_model(text, table=(len(WORDS), 32), places=(24, 32), **weights)
