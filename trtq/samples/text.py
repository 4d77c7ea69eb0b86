"""Text files as editors save them."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path

import charset_normalizer

from trtq.errors import InputError
from trtq.samples.limits import MAX_TEXT_BYTES

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_WIDE_ENCODINGS = [  # which put a zero byte beside each space and each line's end
    *_ENCODINGS,
    *("utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
]
_END_OF_FILE = "\x1a"  # Windows's `copy` appends it
# A text cache's first line. The legacy calibrator writes 0 and the bits of its quantile and cutoff.
TABLE_HEADER = r"TRT-\w+-\w*Calibration\w*|\d[ \t]+[0-9a-fA-F]{16}[ \t]+[0-9a-fA-F]{1,16}"
_PREAMBLE = rb"(?:[\s\xef\xbb\xbf\xfe\xff]|#[^\r\n]*[\r\n])*"  # byte order marks, blanks, comments
_TABLE_START = re.compile(_PREAMBLE + rf"(?:{TABLE_HEADER})[ \t]*(?:[\r\n]|$)".encode())


def read_error(path: object, error: OSError) -> InputError:
    return InputError(f"cannot read {path}: {error.strerror or error}. Check the path.")


def decode(content: bytes) -> str:
    """The text in `content`, or "" if it is not text."""
    # Paths and tensor names are not prose, so no amount of odd characters rules an encoding out.
    encodings = _WIDE_ENCODINGS if b"\0" in content else _ENCODINGS
    match = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=math.inf)
    return str(match.best() or "").rstrip(_END_OF_FILE)


def starts_like_a_table(start: bytes) -> bool:
    """Whether a file that starts so is TensorRT's text cache, in any of the encodings."""
    return _TABLE_START.match(start.replace(b"\0", b"")) is not None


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


def json_mistake(error: json.JSONDecodeError) -> str:
    """Its line and column, and what is wrong there."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    cause = f"{error.msg}, found {rest[:20]!r}"
    if not rest.strip():
        cause = "the file ends early" if before else "the file is empty"
    elif rest.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif rest.startswith("```"):
        cause = "remove the Markdown fence"
    elif re.match(r"<{7}|={7}|>{7}", rest):
        cause = "a merge conflict"
    elif before.endswith(",") and rest[0] in "]}":
        cause = "a trailing comma"  # Python points at the bracket, which may be lines further down
        error = json.JSONDecodeError(cause, error.doc, len(before) - 1)
    return f"line {error.lineno}, column {error.colno}: {cause}"
