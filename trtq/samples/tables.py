"""Lines and rows of text files, as editors and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from trtq.errors import InputError
from trtq.samples.text import numbered_lines, read_text

Row = tuple[int, list[str]]  # the number of its first line, and its cells


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    lines = numbered_lines(read_text(path))
    for number, line in lines:
        if re.search("[\0-\x08]", line):
            raise InputError(f"{path}, line {number}: this is not text. Save the file as UTF-8.")
    return [(number, line) for number, line in lines if not re.fullmatch(r"sep=.|[\s,;\"]*", line)]


def split_rows(lines: Sequence[tuple[int, str]], separator: str, path: Path) -> list[Row]:
    """A quoted cell may go on over several lines."""
    texts = (f"{line}\n" for _, line in lines)
    reader = csv.reader(texts, delimiter=separator, strict=True)
    rows, done = [], 0
    try:
        for cells in reader:
            rows.append((lines[done][0], cells))
            done = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {lines[done][0]}: this row cannot be read ({error}). Check its "
            "quotation marks."
        ) from None
    return rows


def is_a_number(cell: str) -> bool:
    return re.fullmatch(r"\s*[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?\s*", cell) is not None
