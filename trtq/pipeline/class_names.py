"""What a model's classes and tokens are called, for showing its answers."""

from __future__ import annotations

import functools
from typing import Any

from trtq.accuracy.tasks.task import Namer
from trtq.errors import TrtqError
from trtq.graph.source import ModelSource
from trtq.options import DataOptions
from trtq.samples.labels import class_names_of
from trtq.samples.processors import load_tokenizer


def namer_for(source: ModelSource, options: DataOptions) -> Namer:
    """What the model does not name goes by its number."""

    @functools.cache
    def tokenizer() -> Any:
        try:
            return load_tokenizer(options, source)[0]
        except TrtqError:
            return None

    def text(tokens: list[int]) -> str:
        if tokenizer() is None or not all(0 <= each < len(tokenizer()) for each in tokens):
            return " ".join(f"#{each}" for each in tokens)
        return str(tokenizer().decode(tokens))

    names = class_names_of(source) or {}
    return Namer(lambda number: names.get(number, f"class {number}"), text)
