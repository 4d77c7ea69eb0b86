"""Calling a function in a child process, so that a crash in a native library is only an error.

Arguments, events and the result travel as lines of JSON. The child is a fresh interpreter that
never imports the caller's script, and it dies with its parent.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from trtq import errors

Send = Callable[[str, Any], None]

# The path is replaced before anything is imported, because -c puts the current folder on it.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from trtq.engine.tensorrt.child import serve; serve()"
)
_PR_SET_PDEATHSIG = 1


class ChildDied(Exception):
    """The child ended without an answer. `how` completes the sentence "The process ..."."""

    def __init__(self, status: int, output: str) -> None:
        self.killed = status == -9
        self.output = output
        try:
            self.how = f"was killed by {signal.Signals(-status).name}"
        except ValueError:
            self.how = f"exited with status {status}"
        super().__init__(self.how)


class ChildHung(ChildDied):
    """The child was stopped, since its time was up."""

    def __init__(self, timeout_s: float, output: str) -> None:
        self.killed, self.output = False, output
        self.how = f"gave no answer in {timeout_s:.0f} s"
        Exception.__init__(self, self.how)


def call_in_child(
    function: str,
    argument: Any,
    on_event: Send = lambda kind, value: None,
    environment: Mapping[str, str] | None = None,
    timeout_s: float | None = None,
) -> Any:
    """Return `function(argument, send)`, where `function` is written `module:name`.

    Each `send(kind, value)` there calls `on_event` here. trtq's own errors keep their type.
    """
    request = json.dumps({"function": function, "argument": argument})
    with _scratch_file() as output:
        try:
            child = subprocess.Popen(
                [sys.executable, "-c", _START, *_import_path()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={**os.environ, **(environment or {})},
                bufsize=0,
            )
        except OSError as error:
            raise errors.MachineError(f"cannot start {sys.executable}: {error}.") from None
        is_late = threading.Event()

        def stop() -> None:
            is_late.set()
            child.kill()

        timer = threading.Timer(timeout_s or 0, stop)
        with child:
            try:
                if timeout_s is not None:
                    timer.start()
                return _converse(child, request, on_event)
            except EOFError:
                status = child.wait()
                output.seek(max(0, output.seek(0, os.SEEK_END) - 1500))
                last_words = output.read().decode(errors="replace").strip()
                if is_late.is_set():
                    raise ChildHung(timer.interval, last_words) from None
                raise ChildDied(status, last_words) from None
            finally:
                timer.cancel()
                child.kill()
                child.wait()


def _converse(child: subprocess.Popen[bytes], request: str, on_event: Send) -> Any:
    assert child.stdin is not None and child.stdout is not None
    with (
        contextlib.suppress(BrokenPipeError),
        open(child.stdin.fileno(), "wb", closefd=False) as pipe,
    ):
        pipe.write(request.encode() + b"\n")
    with open(child.stdout.fileno(), "rb", closefd=False) as lines:
        for line in lines:
            _, marked, message = line.partition(b"\x1e")  # site hooks may print at start-up
            if not marked or not message.endswith(b"\n"):
                continue
            kind, value = json.loads(message)
            if kind == "result":
                return value
            if kind == "error":
                raise getattr(errors, value[0])(*value[1:])
            if kind == "bug":
                raise RuntimeError(f"in a child process:\n{value}")
            on_event(kind, value)
    raise EOFError


def _scratch_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError:  # a read-only container: only the child's last words are lost
        return open(os.devnull, "rb+")


def _import_path() -> list[str]:
    """This process's path without the current folder, where a stray onnx.py would shadow."""
    paths = [entry for entry in sys.path if isinstance(entry, str) and entry not in ("", ".")]
    with contextlib.suppress(OSError):
        if sys.path[:1] == [os.getcwd()]:
            del paths[0]
    home = str(Path(__file__).resolve().parents[3])
    return paths if home in paths else [*paths, home]


def serve() -> None:
    """The child's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    request = json.loads(sys.stdin.buffer.readline())
    _die_with_parent()
    lock = threading.Lock()

    def send(kind: str, value: Any) -> None:
        with lock:
            channel.write(b"\x1e" + json.dumps([kind, value]).encode() + b"\n")
            channel.flush()

    try:
        module, name = request["function"].split(":")
        send("result", getattr(importlib.import_module(module), name)(request["argument"], send))
    except errors.TrtqError as error:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        send("error", [public.__name__, error.problem, error.remedy])
    except Exception:
        send("bug", traceback.format_exc())
    os._exit(0)  # the libraries' destructors are one more chance to crash


def _die_with_parent() -> None:
    """The parent's pipe moves off standard input first. On Windows, a library that looks at that
    as it loads, as NumPy's does, waits for any read of it that is under way."""
    parent = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait_for_hangup() -> None:
        os.read(parent, 1)
        os._exit(1)

    threading.Thread(target=wait_for_hangup, daemon=True).start()
    if sys.platform == "linux":  # works even while native code holds the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
