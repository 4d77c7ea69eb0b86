"""The `trtq` command: run it, print its result, and turn every way of ending into an exit code."""

from __future__ import annotations

import atexit
import errno
import gc
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence

from trtq.cli import console
from trtq.cli.commands import COMMANDS
from trtq.cli.parser import parse
from trtq.errors import BuildError, MachineError, TrtqError
from trtq.report.wording import plain
from trtq.store.report_file import to_json
from trtq.system.memory import share_one_heap
from trtq.version import __version__

log = logging.getLogger("trtq")

_EXHAUSTED = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
        "the disk is full. Free space, or set TMPDIR and the outputs to another disk",
    ),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "too many files are open. Raise ulimit -n"),
    errno.ENOMEM: "out of memory. Use smaller shapes or --fast, or a machine with more",
}


def main(argv: Sequence[str] | None = None) -> int:
    # trtq has threads of its own on every core, which numpy's would spin against.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    share_one_heap()
    gc.set_threshold(50_000)  # a large graph is millions of small objects, and little garbage
    atexit.register(gc.freeze)  # or Python would spend a fifth of a second on them as it exits
    verbose, words = False, sys.argv[1:] if argv is None else argv
    try:
        try:
            invocation = parse(words)
        except SystemExit:  # --help or --version
            return 0
        arguments = dict(invocation.arguments)
        verbose, quiet, as_json = (
            arguments.pop(key, False) for key in ("verbose", "quiet", "json")
        )
        level = logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO
        with console.signals_unwind(), console.messages(level), console.stdout_to_stderr():
            for warning in invocation.warnings:
                log.warning("%s", warning)
            printed = COMMANDS[invocation.command](**arguments)
        console.write(sys.stdout, to_json(printed.result) if as_json else printed.text)
        return 0 if printed.failure is None else _fail(printed.failure, False, words)
    except console.Terminated as stop:
        console.say("trtq: terminated")
        return 128 + stop.number
    except KeyboardInterrupt:
        console.say("trtq: interrupted")
        return 128 + signal.SIGINT
    except Exception as error:
        return _fail(error, verbose, words)


def _fail(error: Exception, verbose: bool, words: Sequence[str]) -> int:
    known = _as_known(error)
    if verbose or known.exit_code == TrtqError.exit_code:
        trace = "".join(traceback.format_exception(error)).rstrip()
        console.say(trace.replace(str(error), _on_its_lines(error, words)) if str(error) else trace)
    console.say(f"error: {_on_its_lines(known, words)}")
    return known.exit_code


def _on_its_lines(error: Exception, words: Sequence[str]) -> str:
    """Only what is said of the machine or of TensorRT has lines of its own. No name adds one."""
    if not isinstance(error, (MachineError, BuildError)):
        return plain(error)
    text = str(error)
    for name in (part for word in words for part in re.split(r"[=/]", word) if "\n" in part):
        text = text.replace(name, plain(name)) if name.strip() else text
    return text


def _as_known(error: Exception) -> TrtqError:
    if isinstance(error, TrtqError):
        return error
    if isinstance(error, MemoryError):
        return MachineError(f"{_EXHAUSTED[errno.ENOMEM]}.")
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        place = f"{error.filename}: " if error.filename else ""
        return MachineError(f"{place}{_EXHAUSTED[error.errno]}.")
    return TrtqError(
        f"this is a bug in trtq {__version__}. Please report it with the traceback above and what "
        "trtq doctor prints."
    )
