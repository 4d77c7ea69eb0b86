"""Polygraphy's inputs file: a JSON list of feeds whose arrays are .npy in base64.

Polygraphy's own reader is not used, because it unpickles PyTorch tensors. Nested lists work too.
"""

from __future__ import annotations

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from trtq.errors import InputError
from trtq.samples.columns import DAMAGE, check_unpacked_size
from trtq.samples.text import json_mistake, read_text


def read_feeds(path: Path) -> Any:
    unpacked = 0

    def decode(node: dict[str, Any]) -> Any:
        nonlocal unpacked
        kind = str(node.get("polygraphy_class", ""))
        if "tensor" in kind.lower():
            raise InputError(
                f"{path} holds pickled PyTorch tensors, which are never loaded. Convert them with "
                ".numpy() and save the file again."
            )
        if not isinstance(node.get("array"), str):
            return node
        array = _array(node["array"], path, unpacked)
        unpacked += np.asarray(array).nbytes
        return array

    try:
        feeds = json.loads(read_text(path), object_hook=decode)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path} is not valid JSON: {json_mistake(error)}. Mend it, or save it again with "
            "Polygraphy's --save-inputs."
        ) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not a list of feeds: {error}. Save it again.") from None
    if not isinstance(feeds, (list, dict)):
        raise InputError(f"{path} is not a list of feeds. Write [{{input name: array}}, ...].")
    return feeds


def _array(text: str, path: Path, unpacked: int) -> Any:
    try:
        raw = text.startswith(("\x93NUMPY", "PK\x03\x04"))  # as early versions wrote it
        content = text.encode("latin-1") if raw else base64.b64decode(text)
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        check_unpacked_size(loaded.zip, path, unpacked)
        first = next(name for name in loaded.zip.namelist() if name.endswith(".npy"))
        return loaded[first]
    except (*DAMAGE, StopIteration, MemoryError):
        raise InputError(
            f"{path} holds an array that is damaged, or pickled and so never loaded. Save it again "
            "with Polygraphy's --save-inputs."
        ) from None
