"""The texts in a file: one a line, pairs with a tab, a table with titles, or JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtq.errors import InputError
from trtq.samples.tables import Row, is_a_number, read_lines, split_rows

Text = tuple[str, ...]  # one, or a pair
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
# What data sets call their texts. Pairs come first.
_FIELDS = (
    *(("text", "textpair"), ("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb")),
    *(("premise", "hypothesis"), ("question", "context"), ("question", "sentence")),
    *(("question1", "question2"), ("query", "passage"), ("query", "document")),
    *(("question", "answer"), ("text",), ("sentence",), ("prompt",), ("content",), ("query",)),
    *(("question",), ("review",), ("instruction",), ("input",), ("texts",), ("sentences",)),
    ("prompts",),
)
_MOST_TITLE_LINES = 5


def read_texts(path: Path) -> list[tuple[int, Text]]:
    """Each with its line's number."""
    lines = read_lines(path)
    suffix = path.suffix.lower()
    if suffix in JSON_LINES_SUFFIXES or (lines and _is_a_json_object(lines[0][1])):
        return [(number, _from_json(line, f"{path}, line {number}")) for number, line in lines]
    for start, (_, line) in enumerate(lines[:_MOST_TITLE_LINES]):
        for separator in "\t;,":
            titles = [cell.strip(" \"'").lower() for cell in line.split(separator)]
            is_a_row_of_titles = all(re.fullmatch(r"[\w:. -]{0,24}", each) for each in titles)
            titles = list(map(_key, titles))
            fields = _text_fields(titles)
            if fields and is_a_row_of_titles and (len(titles) > 1 or start == 0):
                if len(titles) == 1 and suffix != ".csv":
                    return list(_plain(lines[1:], path))
                rows = _rows(lines[start + 1 :], separator, path)
                return list(_from_table(rows, titles, fields, path))
    if suffix == ".csv":
        raise InputError(
            f"{path} has no row of titles that names its texts. Call that column text, or a pair "
            "text and text_pair."
        )
    return list(_plain(lines, path))


def _rows(lines: Sequence[tuple[int, str]], separator: str, path: Path) -> list[Row]:
    """Spreadsheets quote cells. Scripts that write tabs do not, whatever a text begins with."""
    try:
        return split_rows(lines, separator, path)
    except InputError:
        if separator != "\t":
            raise
        return [(number, line.split("\t")) for number, line in lines]


def _key(title: str) -> str:
    return re.sub(r"[\s_-]", "", title.lower())


def _text_fields(names: Sequence[str]) -> tuple[str, ...] | None:
    return next((fields for fields in _FIELDS if set(fields) <= set(names)), None)


def _from_table(
    rows: Sequence[Row], titles: Sequence[str], fields: Sequence[str], path: Path
) -> Iterator[tuple[int, Text]]:
    columns = [titles.index(name) for name in fields]
    for number, cells in rows:
        if len(titles) == 1:  # its commas are a part of the text
            cells = [",".join(cells)]
        if len(cells) <= max(columns) or any(cells[len(titles) :]):
            raise InputError(
                f"{path}, line {number}: there are {len(cells)} column(s), and the titles name "
                f"{len(titles)}. Put a text that holds the separator in double quotes."
            )
        if any(text := tuple(cells[column].strip() for column in columns)):
            yield number, text


def _plain(lines: Sequence[tuple[int, str]], path: Path) -> Iterator[tuple[int, Text]]:
    """Tabs part the texts of a pair if half of the lines have one. Labels are left out."""
    lines = [(number, line.strip()) for number, line in lines]
    if 2 * sum("\t" in line for _, line in lines) < len(lines) or not lines:
        yield from ((number, (line,)) for number, line in lines)
        return
    rows = _rows(lines, "\t", path)
    width = max(len(cells) for _, cells in rows[: 2 * _MOST_TITLE_LINES])
    for number, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"{path}, line {number}: there are {len(cells) - 1} tab(s), and other lines have "
                f"{width - 1}. Write one text a line, or on every line two with a tab between."
            )
    columns = [x for x in range(width) if not all(is_a_number(cells[x]) for _, cells in rows)]
    if not 0 < len(columns) <= 2:
        raise InputError(
            f"{path}, line {rows[0][0]}: there are {len(columns)} columns of text, and a model "
            "takes one or two. Add a row of titles with text, or text and text_pair."
        )
    yield from ((number, tuple(cells[x].strip() for x in columns)) for number, cells in rows)


def _is_a_json_object(line: str) -> bool:
    return re.match(r'\s*\{\s*"[^"]*"\s*:.*\}\s*$', line[:100] + line[100:][-100:]) is not None


def _from_json(line: str, where: str) -> Text:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too deep or too long")
        raise InputError(f"{where}: not valid JSON ({cause}). Write one record a line.") from None
    parts = _parts_of(record) if isinstance(record, dict) else record
    parts = [parts] if isinstance(parts, str) else parts
    is_text = isinstance(parts, list) and all(isinstance(each, str) for each in parts)
    if not is_text or not 0 < len(parts) <= 2:
        raise InputError(
            f'{where}: it is not clear which is the text. Write {{"text": ...}}, and for a pair '
            'add "text_pair".'
        )
    return tuple(each.strip() for each in parts)


def _parts_of(record: dict[str, Any]) -> Any:
    """A chat's template is a program that comes with the model, so its turns are only joined."""
    if isinstance(turns := record.get("messages"), list):
        said = (turn.get("content") for turn in turns if isinstance(turn, dict))
        return "\n".join(each for each in said if isinstance(each, str)) or None
    texts = {_key(key): value for key, value in record.items() if isinstance(value, str)}
    fields = _text_fields(list(texts)) or (list(texts) if len(texts) == 1 else [])
    return [texts[name] for name in fields]
