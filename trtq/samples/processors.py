"""A model's own tokenizer and processor files: where they lie, and Transformers' reading of them.

Transformers is always given a local folder, and is told to run no code that it finds there.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from trtq.errors import InputError
from trtq.graph.source import ModelSource
from trtq.options import DataOptions
from trtq.options.option_types import PRESET_NAMES
from trtq.samples.text import read_text
from trtq.system import hub

PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")


def folders_to_search(options: DataOptions, model: ModelSource | None) -> tuple[Path, ...]:
    """The one that --preprocess names, or else the model's own."""
    given = options.preprocess
    if given is None:
        return model.folders if model else ()
    if given in PRESET_NAMES:
        raise InputError(
            f"--preprocess {given} is for images. Give the folder or the hub id that has the "
            "model's tokenizer or processor, or drop the flag."
        )
    if os.path.exists(given):
        return (Path(given) if os.path.isdir(given) else Path(given).parent,)
    address = None if isinstance(given, Path) else hub.HubAddress.parse(given)
    if address is None or (not hub.is_hub_address(str(given)) and address.path):
        raise InputError(
            f"--preprocess {str(given)!r} is no folder, no hub id such as ORG/NAME, and not one of "
            f"{', '.join(PRESET_NAMES)}."
        )
    inner = PurePosixPath(address.path)
    root = address.fetch(hub.processor_files_in(inner))
    return tuple(root / each for each in (inner, *inner.parents))


def read_settings(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not os.path.isfile(file):
        return {}
    try:
        settings = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Mend it, or copy it anew."
        ) from None
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise InputError(f"{file} holds no JSON object. Check that it is the right file.")
    return settings


def load_tokenizer(options: DataOptions, model: ModelSource | None) -> tuple[Any, Path]:
    """With the folder that it came from."""
    folder = _folder_with(hub.VOCABULARY_FILES, "tokenizer", options, model)
    names_a_class = "tokenizer_class" in read_settings(folder / "tokenizer_config.json")
    names_a_class |= "model_type" in read_settings(folder / "config.json")
    loader = "AutoTokenizer" if names_a_class else "PreTrainedTokenizerFast"
    return load(loader, folder, "tokenizer"), folder


def load_feature_extractor(options: DataOptions, model: ModelSource | None) -> Any:
    folder = _folder_with(PROCESSOR_CONFIGS, "feature extractor", options, model)
    return load("AutoFeatureExtractor", folder, "feature extractor")


def load(loader: str, folder: Path, what: str) -> Any:
    """`loader` is the name of one of Transformers' classes."""
    transformers = hub.import_extra("transformers", f"reading the model's {what}")
    try:
        with hub.quietly():
            return getattr(transformers, loader).from_pretrained(
                os.path.abspath(folder), trust_remote_code=False, local_files_only=True
            )
    except Exception as error:  # it raises many types, and Exception itself
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
        if "trust_remote_code" in str(error):
            cause = "it needs code that comes with the model, which trtq never runs"
        raise InputError(
            f"cannot read the {what} in {folder}: {cause.rstrip('.')}. Name another with "
            "--preprocess, or make the arrays in a .py with load_data()."
        ) from None


def _folder_with(
    names: Collection[str], what: str, options: DataOptions, model: ModelSource | None
) -> Path:
    for folder in folders_to_search(options, model):
        if any(os.path.isfile(folder / name) for name in names):
            return folder
    place = f"in --preprocess {options.preprocess}" if options.preprocess else "beside the model"
    raise InputError(
        f"the samples need the model's {what}, and there is no {next(iter(names))} {place}. Give "
        "--preprocess the folder or the hub id that has it."
    )
