"""What a run says on its way: warnings, and the progress of long steps.

Progress is a bar with the time left on a terminal, and plain lines in a log. Both follow the `trtq`
logger, so they are silent unless it is enabled for INFO.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger("trtq")

_LINE_EVERY_S = 10.0
_LONG_S = 180.0
T = TypeVar("T")

_warnings: contextvars.ContextVar[list[str]] = contextvars.ContextVar("warnings")
_recorded: contextvars.ContextVar[list[str]] = contextvars.ContextVar("recorded")


def warn(message: str) -> None:
    """Log a warning once, and keep it for the report of the run that is under way."""
    kept, recorded = _warnings.get([]), _recorded.get([])
    if message not in recorded:
        recorded.append(message)
    if message not in kept:
        kept.append(message)
        log.warning("%s", message)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield the list that `warn` adds to, in this thread, until the block ends."""
    token = _warnings.set([])
    try:
        yield _warnings.get()
    finally:
        _warnings.reset(token)


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yield a list of the warnings of one step. They still reach the log and the report."""
    token = _recorded.set([])
    try:
        yield _recorded.get()
    finally:
        _recorded.reset(token)


@contextlib.contextmanager
def withheld_warnings() -> Iterator[list[str]]:
    """Yield the warnings of this thread, which reach neither the log nor the report."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or record.thread != thread

    log.addFilter(is_shown)
    try:
        with collected_warnings() as warnings:
            yield warnings
    finally:
        log.removeFilter(is_shown)


class Progress:
    """Counts towards `total`. `advice` is logged once, as soon as the step looks long."""

    def __init__(self, label: str, total: int, advice: str = "") -> None:
        self._label, self._total, self._advice = label, total, advice
        self._done = 0
        self._start = self._last_line = time.monotonic()
        drawn = log.isEnabledFor(logging.INFO) and sys.stderr is not None and sys.stderr.isatty()
        self._bar = tqdm(desc=label, total=total, leave=False, delay=0.5) if drawn else None

    def advance(self, count: int = 1) -> None:
        self._done += count
        now = time.monotonic()
        left = (now - self._start) * max(self._total - self._done, 0) / max(self._done, 1)
        if self._advice and left > _LONG_S and now - self._start > 3:
            log.warning("%s will take about %.0f minutes. %s", self._label, left / 60, self._advice)
            self._advice = ""
        if self._bar is not None:
            self._bar.update(count)
        elif now - self._last_line >= _LINE_EVERY_S:
            log.info("%s: %d of %d, %.0f s left", self._label, self._done, self._total, left)
            self._last_line = now

    def __enter__(self) -> Progress:
        if self._bar is None:
            log.info("%s", self._label)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def track(items: Iterable[T], label: str, total: int, advice: str = "") -> Iterator[T]:
    with Progress(label, total, advice) as progress:
        for item in items:
            yield item
            progress.advance()
