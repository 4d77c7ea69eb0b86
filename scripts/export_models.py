#!/usr/bin/env python3
"""Export real models, each as OUT/NAME/{model.onnx,calib.npz}, for scripts/real_models.py.

    python scripts/export_models.py OUT --photos FOLDER [NAME ...]

Needs torch, transformers, diffusers, onnxscript, onnx and pillow, for DETR also timm and
torchvision, and downloads from huggingface.co.
The detector and the diffusion UNet have real architectures but random weights.
Text is this repository's documentation, and sound is made of tones.
"""

from __future__ import annotations

import argparse
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from torch import nn

COUNT = 16
ROOT = Path(__file__).resolve().parents[1]
Arrays = dict[str, Any]


class Call(nn.Module):
    """`model` with positional inputs and a tuple of outputs, as the exporter wants."""

    def __init__(self, model: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(result[name] for name in self.outputs)


def export(
    model: nn.Module, data: Arrays, outputs: list[str], out: Path, dynamo: bool = False
) -> None:
    example = tuple(
        torch.from_numpy(values[:1] if values.ndim > 1 else values[0, ...])
        for values in data.values()
    )
    torch.onnx.export(
        Call(model, list(data), outputs).eval(),
        example,
        out / "model.onnx",
        input_names=list(data),
        output_names=[f"out_{name}" if name in data else name for name in outputs],
        opset_version=None if dynamo else 17,
        dynamo=dynamo,
    )
    np.savez(out / "calib.npz", **data)


def pictures(photos: Path, size: int, normalized: bool = True) -> Any:
    paths = sorted(photos.iterdir())[:COUNT]
    images = [ImageOps.fit(Image.open(path).convert("RGB"), (size, size)) for path in paths]
    pixels = np.stack(images) / 255
    if normalized:
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def text() -> str:
    return " ".join(" ".join(p.read_text() for p in sorted(ROOT.glob("docs/*.md"))).split())


def tokens(hub: str) -> Any:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(hub)(text()[:20000])["input_ids"]
    return np.array(ids[: 64 * COUNT], np.int64).reshape(COUNT, 64)


def detr(out: Path, photos: Path) -> None:
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    export(model, {"pixel_values": pictures(photos, 320)}, ["logits", "pred_boxes"], out)


def dinov2(out: Path, photos: Path) -> None:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small")
    export(model, {"pixel_values": pictures(photos, 224)}, ["pooler_output"], out, dynamo=True)


def whisper(out: Path, photos: Path) -> None:
    from transformers import AutoFeatureExtractor, WhisperModel

    rng, times = np.random.default_rng(0), np.arange(4000) / 16000
    sounds = [
        np.concatenate([np.sin(f * times) * rng.random() for f in rng.uniform(600, 9000, 40)])
        for _ in range(COUNT)
    ]
    extract = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extract(sounds, sampling_rate=16000, return_tensors="np")["input_features"]
    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(model, {"input_features": features}, ["last_hidden_state"], out)


def bert(out: Path, photos: Path) -> None:
    from transformers import AutoModel

    ids = tokens("google-bert/bert-base-uncased")
    ids[:, 0], ids[:, -1] = 101, 102  # [CLS] and [SEP]
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    export(
        AutoModel.from_pretrained("google-bert/bert-base-uncased"), data, ["last_hidden_state"], out
    )


def gpt2(out: Path, photos: Path) -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", use_cache=False)
    export(model, {"input_ids": tokens("openai-community/gpt2")}, ["logits"], out, dynamo=True)


def piper(out: Path, photos: Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), out / "model.onnx")
    config = Path(hf_hub_download("rhasspy/piper-voices", voice + ".json"))
    table = json.loads(config.read_text("utf-8"))["phoneme_id_map"]
    ids = [i for letter in text().lower() if letter in table for i in (table[letter][0], 0)]
    np.savez(
        out / "calib.npz",
        input=np.array(ids[: 48 * COUNT]).reshape(COUNT, 48),
        input_lengths=np.full(COUNT, 48),
        scales=np.tile(np.float32([0.667, 1, 0.8]), COUNT),
    )


class Unit(nn.Sequential):
    def __init__(self, cin: int, cout: int, size: int = 3, stride: int = 1) -> None:
        conv = nn.Conv2d(cin, cout, size, stride, size // 2, bias=False)
        super().__init__(conv, nn.BatchNorm2d(cout, momentum=None), nn.SiLU())


class Stage(nn.Module):
    """Split, a residual bottleneck, and a concatenation of all three."""

    def __init__(self, cin: int, cout: int, stride: int) -> None:
        super().__init__()
        self.enter, self.leave = Unit(cin, cout, 3, stride), Unit(cout // 2 * 3, cout, 1)
        self.inner = nn.Sequential(Unit(cout // 2, cout // 2), Unit(cout // 2, cout // 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        left, right = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([left, right, right + self.inner(right)], 1))


class Detector(nn.Module):
    """One output of boxes in pixels and scores from 0 to 1, from a two-level pyramid."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(Unit(3, 16, 3, 2), Stage(16, 32, 2), Stage(32, 64, 2))
        self.coarse, self.merge = Stage(64, 128, 2), Stage(192, 64, 1)
        self.heads = nn.ModuleList(
            nn.Sequential(Unit(c, 64), nn.Conv2d(64, 84, 1)) for c in (64, 128)
        )

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        coarse = self.coarse(fine := self.fine(images))
        fine = self.merge(torch.cat([nn.functional.interpolate(coarse, scale_factor=2), fine], 1))
        raw = torch.cat(
            [h(x).flatten(2) for h, x in zip(self.heads, (fine, coarse), strict=True)], 2
        )
        boxes, scores = raw.split([4, 80], 1)
        return {"detections": torch.cat([320 * boxes.sigmoid(), (scores - 3).sigmoid()], 1)}


def yolo(out: Path, photos: Path) -> None:
    model, images = Detector(), pictures(photos, 320, normalized=False)
    model(torch.from_numpy(images))  # sets the BatchNorm statistics
    export(model, {"images": images}, ["detections"], out)


def diffusion(out: Path, photos: Path) -> None:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=96,
        layers_per_block=1,
    )
    rng = np.random.default_rng(0)
    data = {
        "sample": rng.standard_normal((COUNT, 4, 32, 32), np.float32),
        "timestep": np.linspace(999, 1, COUNT, dtype=np.float32),
        "encoder_hidden_states": rng.standard_normal((COUNT, 77, 96), np.float32),
    }
    export(model, data, ["sample"], out)


MODELS: dict[str, Callable[[Path, Path], None]] = {
    make.__name__: make for make in (detr, dinov2, whisper, bert, gpt2, piper, yolo, diffusion)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--photos", type=Path, required=True, help=f"{COUNT} or more photos")
    arguments = parser.parse_intermixed_args()
    for name in arguments.names or MODELS:
        folder = arguments.out / name
        if not (folder / "calib.npz").exists():
            folder.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            with torch.no_grad():
                MODELS[name](folder, arguments.photos)


if __name__ == "__main__":
    main()
