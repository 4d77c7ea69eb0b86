"""The command that makes an ONNX model of a folder or a repository that has none."""

from __future__ import annotations

import json
import posixpath
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Optimum asks the hub for a model's task, and must be told that of a folder.
_TASKS = (
    ("ForCausalLM|LMHeadModel", "text-generation-with-past"),
    ("ForImageClassification", "image-classification"),
    ("ForObjectDetection", "object-detection"),
    ("ForSemanticSegmentation", "semantic-segmentation"),
    ("ForDepthEstimation", "depth-estimation"),
    ("ForCTC|^Whisper", "automatic-speech-recognition"),
    ("ForAudioClassification|(Wav2Vec2|Hubert|WavLM)ForSequence", "audio-classification"),
    ("ForSequenceClassification", "text-classification"),
    ("ForTokenClassification", "token-classification"),
    ("ForQuestionAnswering", "question-answering"),
    ("ForMaskedLM", "fill-mask"),
    ("VisionEncoderDecoder", "image-to-text"),
    ("ForConditionalGeneration", "text2text-generation"),
    ("", "feature-extraction"),
)


def how_to_export(
    model: str, files: Sequence[str], config_file: Path, *, is_local: bool = True
) -> str:
    """`model` is a folder or a repository's id, and `files` are the names in it."""
    config, quoted = _settings(config_file), shlex.quote(model)
    if "pretrained_cfg" in config:
        return _with_optimum(quoted, "timm", "image-classification")
    if "model_index.json" in files:
        return _with_optimum(quoted, "diffusers", "text-to-image" if is_local else None)
    if "model_type" in config:
        names = config.get("architectures")
        architecture = str(names[0]) if isinstance(names, list) and names else ""
        task = next(task for pattern, task in _TASKS if re.search(pattern, architecture))
        return _with_optimum(quoted, "transformers", task)
    fetch = "" if is_local else f"hf download {quoted} --local-dir {quoted} && "
    if "saved_model.pb" in files:
        return (
            f"Export it with: pip install tensorflow tf2onnx && {fetch}python -m tf2onnx.convert "
            f"--saved-model {quoted} --output model.onnx"
        )
    for name in files:
        if re.fullmatch(r"(best|last|yolo.*|rtdetr.*)\.pt", posixpath.basename(name)):
            return (
                f"Export it with: pip install ultralytics && {fetch}yolo export "
                f"model={shlex.quote(f'{model}/{name}')} format=onnx"
            )
    return (
        "Give an .onnx file. A PyTorch model is exported by torch.onnx.export, or by passing the "
        "module to trtq.quantize()."
    )


def _with_optimum(model: str, library: str, task: str | None) -> str:
    packages = "optimum-onnx" if library == "transformers" else f"optimum-onnx {library}"
    flags = f"--library-name {library}" + (f" --task {task}" if task else "")
    return (
        f"Export it with: pip install {packages} && optimum-cli export onnx --model {model} "
        f"{flags} exported/"
    )


def _settings(file: Path) -> dict[str, Any]:
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return settings if isinstance(settings, dict) else {}
