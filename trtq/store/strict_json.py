"""Reading the JSON of a plan or an entry: within limits, and with each mistake located."""

from __future__ import annotations

import json
from collections import Counter
from typing import IO, Any

from trtq.samples.text import json_mistake
from trtq.store.codec import Malformed

MOST_BYTES = 128 << 20  # and twice the file's size, since a large model has a large plan
MOST_VALUES = 2_000_000  # each takes up to 200 bytes in memory, however short its text
_BLOCK_BYTES = 1 << 20


def read_json(stream: IO[bytes], file_size: int = 0) -> Any:
    """Raises Malformed, and whatever reading `stream` raises."""
    content, values = bytearray(), 0
    while block := stream.read(_BLOCK_BYTES):
        content += block
        values += count_values(block)
        check_limits(len(content), values, file_size)
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise Malformed(json_mistake(error)) from None
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    except ValueError as error:  # bytes that are not text, or a number of thousands of digits
        raise Malformed(str(error).partition(";")[0]) from None


def count_values(text: bytes) -> int:
    """No fewer than `text` has, since each but the first follows one of these marks."""
    return sum(map(text.count, (b",", b"[", b"{")))


def check_limits(size: int, values: int, file_size: int) -> None:
    most = MOST_BYTES + 2 * file_size
    if size > most or values > MOST_VALUES:
        raise Malformed(
            f"it is over the limit of {most >> 20} MiB or {MOST_VALUES:,} values of JSON"
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise Malformed(f"an object has the key {key[:80]!r} twice")
    return record
