"""What the benchmark compares, for each format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from reference.processes import MODELS

MIN_MAX = "ONNX Runtime"  # on its quickest setting, which times are given against
RIVALS = (MIN_MAX, "ModelOpt", "NNCF")
TITLES = {
    "unet": "UNet",
    "resnet50": "ResNet-50",
    "efficientnet": "EfficientNet-Lite0",
    "vit": "ViT-B/16",
    "minilm": "MiniLM",
    "distilgpt2": "distilgpt2",
    "yolo": "YOLOv8n",
    "smollm2": "SmolLM2",
}
TRANSFORMERS = ("vit", "minilm", "distilgpt2")
# In INT8, by rival_settings.py on each model. A rival that is not named is best on its defaults.
_PERCENTILE, _LAYERS_ONLY = {"ONNX Runtime": "percentile"}, {"ModelOpt": "max layers fp32"}
BEST = {
    "unet": _PERCENTILE | {"NNCF": "minmax full"},
    "resnet50": _PERCENTILE,
    "efficientnet": _PERCENTILE | {"NNCF": "minmax full"},
    "vit": _PERCENTILE | _LAYERS_ONLY | {"NNCF": "alpha=-1"},
    "minilm": _PERCENTILE | _LAYERS_ONLY,
    "distilgpt2": _PERCENTILE | _LAYERS_ONLY | {"NNCF": "folded"},
    "yolo": _LAYERS_ONLY | {"NNCF": "minmax full"},
}


class Suite(NamedTuple):
    models: Sequence[str]
    tools: Sequence[str]
    techniques: Sequence[str]


SUITES = {
    "int8": Suite(
        (*MODELS, "distilgpt2", "yolo"),
        (*RIVALS, "trtq --fast", "trtq"),
        (
            "shifting",
            "smoothing",
            "rounding",
            "bias_correction",
            "rotation",
            "rotation,token_scales",
        ),
    ),
    "fp8": Suite(
        ("resnet50", "vit", "minilm"),
        ("ModelOpt", "trtq"),
        ("smoothing", "rounding", "bias_correction"),
    ),
    "int4": Suite(
        ("minilm", "smollm2"),
        (MIN_MAX, "ModelOpt", "trtq"),
        ("smoothing", "range_search", "rounding", "bias_correction"),
    ),
}
