"""Text files as editors save them: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

from __future__ import annotations

import json
import re
from pathlib import Path

from trtq.errors import InputError
from trtq.samples.limits import MAX_TEXT_BYTES


def read_error(path: object, error: OSError) -> InputError:
    return InputError(f"cannot read {path}: {error.strerror or error}. Check the path.")


def decode(content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        encoding = json.detect_encoding(content)
        text = content.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    return text.lstrip("\ufeff").rstrip("\x1a")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB for a text file. "
                "Save large data as .npz."
            )
        return decode(path.read_bytes())
    except OSError as error:
        raise read_error(path, error) from None


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, numbered as an editor shows them."""
    lines = enumerate(re.split(r"\r*\n|\r", text), 1)
    return [(number, line.lstrip("\ufeff")) for number, line in lines if line.strip()]
