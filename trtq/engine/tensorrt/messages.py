"""TensorRT's logger. The first one made stays registered, so a process has exactly one."""

from __future__ import annotations

import collections
import functools
import re
from typing import Any

from trtq.system.progress import log

# With no driver, TensorRT-RTX follows every real error with this one.
_NO_DRIVER = re.compile(r"cudaError 35|CUDA driver version is insufficient")
_PREFIX = re.compile(r"^(\[[\w.]+::\w+::\d+\] )?([\w:]+: )?Error Code \d+: ")
_SOURCE_LINE = re.compile(r" ?In \S+ at /\S+:\d+")


class Messages:
    """What TensorRT has said. `logger` is the object to hand to it."""

    def __init__(self, trt: Any) -> None:
        self.warnings: dict[str, None] = {}
        self.layer_list: str | None = None
        self._errors: collections.deque[str] = collections.deque(maxlen=100)
        self._error = int(trt.ILogger.Severity.ERROR)
        self._warning = int(trt.ILogger.Severity.WARNING)
        self._info = int(trt.ILogger.Severity.INFO)
        record = self._record

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                record(int(severity), message)

        self.logger = Logger()

    def take_errors(self) -> str:
        """The errors since the last call, the first of which is usually the cause."""
        errors = list(dict.fromkeys(self._errors))
        self._errors.clear()
        relevant = [error for error in errors if not _NO_DRIVER.search(error)] or errors
        return "\n".join(_tidy(error) for error in relevant[:4])

    def _record(self, severity: int, message: str) -> None:
        if severity <= self._error:
            self._errors.append(message.strip())
        elif severity == self._warning and len(self.warnings) < 1000:
            self.warnings[message.strip()] = None
        elif message.startswith("Layers:"):
            self.layer_list = message
        if severity <= self._info:
            log.debug("TensorRT: %s", message.strip())


@functools.cache
def messages_of(trt: Any) -> Messages:
    return Messages(trt)


def _tidy(error: str) -> str:
    return _SOURCE_LINE.sub("", _PREFIX.sub("", error))[:800]
