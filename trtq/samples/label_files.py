"""The rows of a file of classes: a class for each file, or one for each sample in order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtq.errors import InputError
from trtq.samples.columns import open_array_file
from trtq.samples.limits import MAX_TEXT_BYTES
from trtq.samples.tables import Row, is_a_number, read_lines, split_rows

_FILE_TITLES = ("file", "filename", "filepath", "path", "image", "imagename", "imageid", "audio")
_CLASS_TITLES = (
    *("label", "labels", "labelid", "class", "classes", "classid", "classindex", "target"),
    *("category", "categoryid", "classname", "labelname", "y"),
)
_MOST_TITLE_ROWS = 5


class LabelRow(NamedTuple):
    where: str
    file: str | None
    name: str  # of the class, or its number


def read_label_rows(path: Path, is_a_sample: Callable[[str], bool]) -> list[LabelRow]:
    """`is_a_sample` tells whether a cell names one of the samples' files."""
    if path.suffix.lower() == ".npy":
        return _from_array(path)
    lines = [each for each in read_lines(path) if not each[1].lstrip().startswith("#")]
    if not lines:
        raise InputError(f"{path} holds no labels. Write a file and its class on each line.")
    rows = _cells(lines, path, is_a_sample)
    titles, rows = _without_titles(rows)
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0
    classes = _column(titles, _CLASS_TITLES)
    scores = {x: _file_score(rows, x, is_a_sample) for x in range(width) if x != classes}
    files = max(scores, key=lambda column: scores[column], default=None)
    if files is None or not any(scores[files]):
        files = _column(titles, _FILE_TITLES)  # they match nothing, as the caller will say
    if classes is None:
        others = [x for x in range(width) if x != files]
        if len(others) != 1:
            raise _unclear(path, rows, files)
        classes = others[0]
    if not titles:
        rows = _without_heading(rows, files, classes, is_a_sample)
    result, have_suffixes = [], files in scores and scores[files][0]
    for number, cells in rows:
        if len(cells) <= max(classes, files or 0) or not cells[classes]:
            raise InputError(f"{path}, line {number}: there is no class. Add it, or drop the line.")
        if len(cells) > max(width, len(titles)):
            raise InputError(
                f"{path}, line {number}: there are {len(cells)} columns, and other lines have "
                f"{width}. Put a name that holds the separator in double quotes."
            )
        file = None if files is None else cells[files]
        if file is not None and have_suffixes and not (_has_a_suffix(file) or is_a_sample(file)):
            continue  # a row of units, or a total
        result.append(LabelRow(f"{path}, line {number}", file, cells[classes]))
    return result


def _cells(
    lines: Sequence[tuple[int, str]], path: Path, is_a_sample: Callable[[str], bool]
) -> list[Row]:
    """By the separator that most lines have. Spaces count only after a file's name, or before a
    number, since a class may be called `tabby cat`."""
    spaced = [re.fullmatch(r"(.+?\.\w{2,4})\s+(.+)|(.+)\s+(\d+)", x.strip()) for _, x in lines]
    pairs = [[cell for cell in match.groups() if cell] if match else [] for match in spaced]
    are_pairs = any(cells and is_a_sample(cells[0]) for cells in pairs)
    for separator in "\t;,":
        if 2 * sum(separator in line for _, line in lines) > len(lines):
            rows = [(n, _stripped(cells)) for n, cells in split_rows(lines, separator, path)]
            if not are_pairs or any(is_a_sample(cell) for _, cells in rows for cell in cells):
                return rows
    if are_pairs or all(cells and "." in cells[0] for cells in pairs[1:] or pairs):
        return [
            (number, _stripped(cells or line.split()))
            for (number, line), cells in zip(lines, pairs, strict=True)
        ]
    return [(number, _stripped([line])) for number, line in lines]


def _stripped(cells: Sequence[str]) -> list[str]:
    result = [cell.strip().strip("\"'").strip() for cell in cells]
    while result and not result[-1]:
        result.pop()
    return result


def _without_titles(rows: list[Row]) -> tuple[list[str], list[Row]]:
    for start, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        titles = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
        if _column(titles, _CLASS_TITLES[:-1] if len(titles) == 1 else _CLASS_TITLES) is not None:
            names_a_file = any("." in cell for cell in cells)
            if not names_a_file:
                return titles, rows[start + 1 :]
    return [], rows


def _without_heading(
    rows: list[Row], files: int | None, classes: int, is_a_sample: Callable[[str], bool]
) -> list[Row]:
    """Titles that are not known by their words: they name no file, or no number as the rest do."""

    def is_a_label(cells: Sequence[str]) -> bool:
        if files is None:
            return is_a_number(cells[classes]) if len(cells) > classes else False
        return len(cells) > files and (is_a_sample(cells[files]) or _has_a_suffix(cells[files]))

    start = next((n for n, (_, cells) in enumerate(rows) if is_a_label(cells)), 0)
    is_a_heading = files is not None or all(is_a_label(cells) for _, cells in rows[start:])
    return rows[start:] if start <= _MOST_TITLE_ROWS and is_a_heading else rows


def _column(titles: Sequence[str], known: Sequence[str]) -> int | None:
    return next((titles.index(name) for name in known if name in titles), None)


def _file_score(
    rows: Sequence[Row], column: int, is_a_sample: Callable[[str], bool]
) -> tuple[bool, int]:
    """A suffix counts first: the classes 0 to 9 also name the files 0.png to 9.png."""
    cells = {cells[column] for _, cells in rows if len(cells) > max(column, 1)}
    with_suffix = sum(map(_has_a_suffix, cells))
    return 2 * with_suffix > len(cells), sum(map(is_a_sample, cells))


def _has_a_suffix(cell: str) -> bool:
    return re.search(r"\.[a-zA-Z]\w{1,3}$", cell) is not None


def _unclear(path: Path, rows: Sequence[Row], files: int | None) -> InputError:
    if not rows:
        return InputError(f"{path} holds no labels. Write a file and its class on each line.")
    where = f"{path}, line {rows[0][0]}"
    if files is None:
        return InputError(
            f"{where}: no column names the samples' files. Write a file and its class on each "
            "line, or only the classes, in the samples' order."
        )
    return InputError(f"{where}: it is not clear which is the class. Add the titles file,label.")


def _from_array(path: Path) -> list[LabelRow]:
    with open_array_file(path) as column:
        is_a_list = not isinstance(column, dict) and column.shape[1:] in ((), (1,))
        if isinstance(column, dict) or not is_a_list or column.dtype.kind not in "iuf":
            raise InputError(f"{path} is no list of classes. Save one number for each sample.")
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB for labels.")
        values = np.array(next(column.pieces(column.shape, 1)).array).ravel().tolist()
    return [LabelRow(f"{path}, item {n}", None, str(value)) for n, value in enumerate(values, 1)]
