"""Polygraphy's inputs file: a JSON list of feeds whose arrays are .npy in base64.

Polygraphy's own reader is not used, because it unpickles PyTorch tensors. Nested lists work too.
"""

from __future__ import annotations

import base64
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from trtq.errors import InputError
from trtq.samples.text import read_text


def read_feeds(path: Path) -> Any:
    def decode(node: dict[str, Any]) -> Any:
        kind = str(node.get("polygraphy_class", ""))
        if "tensor" in kind.lower():
            raise InputError(
                f"{path} holds pickled PyTorch tensors, which are never loaded. Convert them with "
                ".numpy() and save the file again."
            )
        return _array(node["array"], path) if isinstance(node.get("array"), str) else node

    try:
        feeds = json.loads(read_text(path), object_hook=decode)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({_cause(error)}). "
            "Mend it, or save it again with Polygraphy's --save-inputs."
        ) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not a list of feeds: {error}. Save it again.") from None
    if not isinstance(feeds, (list, dict)):
        raise InputError(f"{path} is not a list of feeds. Write [{{input name: array}}, ...].")
    return feeds


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not rest.strip():
        return "the file ends early" if before else "the file is empty"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if rest.startswith("```"):
        return "remove the Markdown fence"
    if before.endswith(",") and rest[0] in "]}":
        return f"a trailing comma before {rest[0]}"
    return f"{error.msg}, found {rest[:20]!r}"


def _array(text: str, path: Path) -> Any:
    try:
        raw = text.startswith(("\x93NUMPY", "PK\x03\x04"))  # as early versions wrote it
        content = text.encode("latin-1") if raw else base64.b64decode(text)
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]]
    except (ValueError, OSError, EOFError, IndexError, MemoryError, zipfile.BadZipFile):
        raise InputError(
            f"{path} holds an array that is damaged, or pickled and so never loaded. Save it again "
            "with Polygraphy's --save-inputs."
        ) from None
