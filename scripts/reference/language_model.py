"""SmolLM2-135M with its key-value cache as inputs and outputs, distilgpt2, and their samples.

The text is Python's language reference, which every Python has.
"""

from __future__ import annotations

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

HUB = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, KEY_HEADS, HEAD_SIZE = 30, 3, 64
STATES = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
INPUTS = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{s}" for s in STATES)]
OUTPUTS = ["logits", *(f"present.{state}" for state in STATES)]


class Step(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.m = AutoModelForCausalLM.from_pretrained(
            HUB, dtype=torch.float32, attn_implementation="eager"
        )

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        is_earlier = torch.arange(mask.shape[1]) <= positions[:, None, :, None]
        is_seen = is_earlier & (mask[:, None, None] > 0)
        penalty = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)
        result = self.m(ids, penalty, positions, past_key_values=cache, use_cache=True)
        return result.logits, *(t for each in cache.layers for t in (each.keys, each.values))


def export(path: Path) -> None:
    axes = {name: {0: "batch", 1: "seq"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {name: {0: "batch", 2: "past"} for name in INPUTS[3:]}
    axes |= {name: {0: "batch", 2: "total"} for name in OUTPUTS[1:]}
    ones = torch.ones(2, 9, dtype=torch.long)
    past = torch.randn(len(STATES), 2, KEY_HEADS, 5, HEAD_SIZE)
    torch.onnx.export(
        Step().eval(),
        (ones[:, :4], ones, torch.arange(5, 9).repeat(2, 1), *past),
        path,
        input_names=INPUTS,
        output_names=OUTPUTS,
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def feed(ids: list[int], past: list[np.ndarray]) -> dict[str, np.ndarray]:
    positions = np.arange(past[0].shape[2] + len(ids))[None]
    values = np.array([ids]), np.ones_like(positions), positions[:, -len(ids) :], *past
    return dict(zip(INPUTS, values, strict=True))


def smollm2(name: str, out: Path) -> None:
    """32 prompts and 8 decoding steps to calibrate on, and 10 other prompts to evaluate on."""
    export(out / "model.onnx")
    encode = AutoTokenizer.from_pretrained(HUB).encode
    session = ort.InferenceSession(out / "model.onnx")
    paragraphs = (p for text in sorted(set(topics.values())) for p in text.split("\n\n"))
    texts = [re.sub(r"\s+", " ", p) for p in paragraphs if len(p) > 380 and p[0].isupper()]
    empty = [np.zeros((1, KEY_HEADS, 0, HEAD_SIZE), np.float32)] * len(STATES)
    for part in "calib", "eval":
        (out / part).mkdir(exist_ok=True)
    for index, ids in enumerate(map(encode, texts[:96:3])):
        length = 32 + index
        prompt = feed(ids[:length], empty)
        np.savez(out / f"calib/prefill{index:02}.npz", **prompt)
        if index % 4 == 0:
            step = feed(ids[length : length + 1], session.run(None, prompt)[1:])
            np.savez(out / f"calib/decode{index:02}.npz", **step)
    for index, ids in enumerate(map(encode, texts[100:180:8])):
        np.savez(out / f"eval/prefill{index:02}.npz", **feed(ids[:64], empty))


def distilgpt2(name: str, out: Path) -> None:
    """With no cache, by PyTorch's default exporter. Each sample is 64 tokens of one paragraph."""
    hub, length = "distilbert/distilgpt2", 64
    encode = AutoTokenizer.from_pretrained(hub).encode
    found = {re.sub(r"\s+", " ", each) for text in topics.values() for each in text.split("\n\n")}
    texts = sorted(each for each in found if len(each) > 380 and each[0].isupper())
    for start, part in enumerate(("calib", "eval")):
        long_enough = [ids for ids in map(encode, texts[start::2]) if len(ids) >= length]
        tokens = np.array([ids[:length] for ids in long_enough[::2][:32]])
        np.savez(out / f"{part}.npz", input_ids=tokens)
    torch.onnx.export(
        AutoModelForCausalLM.from_pretrained(hub, use_cache=False).eval(),
        (),
        out / "model.onnx",
        kwargs={"input_ids": torch.tensor(tokens[:2])},
        dynamic_shapes={"input_ids": dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)},
        output_names=["logits"],
        external_data=False,
    )
