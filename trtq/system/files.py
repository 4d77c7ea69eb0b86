"""Writing files so that they appear whole or not at all.

A temporary file or folder ends in `.partial`, and its run holds a lock on a `.partial-lock` beside
it. The system frees that lock when the run dies, which is how a later run knows what to remove.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from trtq.errors import InputError, MachineError, TrtqError, shown

_PARTIAL = re.compile(r"(\..*|trtq)\.[0-9a-f]{12}\.partial", re.DOTALL)
_LOCK_SUFFIX = "-lock"
_ABANDONED_AFTER_S = 24 * 3600  # without a lock, as earlier releases wrote them


def write_error(path: Path, error: OSError) -> TrtqError:
    """The error to raise when the system refused a write to `path`."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return MachineError(
            f"the disk is full: cannot write {path}. Free space or write elsewhere."
        )
    return InputError(f"cannot write {path}: {error.strerror or error}. Choose another path.")


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as stream:
            while block := stream.read(1 << 22):
                digest.update(block)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    return digest.hexdigest()


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path] = ()) -> None:
    """Refuse, before the long work, outputs that cannot be written or would replace an input."""
    taken = {os.path.realpath(path): "an input" for path in inputs}
    for path in filter(None, outputs):
        if owner := taken.get(os.path.realpath(path)):
            raise InputError(f"cannot write {path}: it is also {owner}. Choose another path.")
        taken[os.path.realpath(path)] = "another output"
        if os.path.isdir(path):
            raise InputError(f"cannot write {path}: it is a folder. Give a file name.")
        if not os.path.isdir(path.parent):
            raise InputError(f"cannot write {path}: there is no folder {path.parent}. Create it.")
        if not is_device(path):
            with scratch_beside(path) as probe:
                probe.touch()


def first_missing(path: Path) -> Path:
    """The first thing that writing `path`, folders and all, would have to create."""
    return next(each for each in (path, *path.parents) if os.path.lexists(each.parent))


def require_space(folder: Path, size: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise MachineError(
            f"the disk is too small: {purpose} needs {size / 1e6:,.0f} MB in {folder}, which has "
            f"{free / 1e6:,.0f} MB free. Free space or use another folder."
        )


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`; what is written there replaces `path` on success."""
    if is_device(path):  # such as /dev/null, which a rename would destroy
        yield path
        return
    with scratch_beside(path) as partial:
        yield partial
        publish(partial, path)


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`. It is deleted afterwards unless it was published."""
    real = _resolved(path)
    try:
        with _claimed(real.parent, f".{real.name[:48]}") as partial:
            yield partial
    except OSError as error:
        raise write_error(path, error) from None


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a private folder in TMPDIR. It is deleted afterwards, or else by a later run."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(_claimed(Path(tempfile.gettempdir()), "trtq"))
            folder.mkdir(0o700)
        except OSError as error:
            raise MachineError(f"cannot make a temporary folder: {error}. Set TMPDIR.") from None
        yield folder


def remove_abandoned(folder: Path | None = None) -> None:
    """Delete what killed runs left in `folder`, by default TMPDIR. A live run's files stay."""
    try:
        folder = folder or Path(tempfile.gettempdir())
        names = os.listdir(folder)
    except OSError:
        return
    for name in {name.removesuffix(_LOCK_SUFFIX) for name in names}:
        if _PARTIAL.fullmatch(name):
            with contextlib.suppress(OSError):  # it is locked, gone, or another user's
                _remove_unless_live(folder / name)


def publish(partial: Path, path: Path) -> None:
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(_resolved(path))


def write_whole(path: Path, content: bytes | str) -> None:
    with staged(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the file `path`. The system frees it if the process dies."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        try:
            descriptor = os.open(path, os.O_RDONLY)  # another user made it
        except OSError:
            raise write_error(path, error) from None
    try:
        _lock(descriptor)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Take turns at `folder`, where its file system can lock one. No file is made."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0))
            stack.callback(os.close, descriptor)
            _lock(descriptor)
        yield


def is_device(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _resolved(path: Path) -> Path:
    """Write through a symlink, not over it."""
    return Path(os.path.realpath(path))


def _lock(descriptor: int, *, wait: bool = True) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def _claimed(folder: Path, stem: str) -> Iterator[Path]:
    """Yield an unused path in `folder` that other runs leave alone, and delete it afterwards.

    The lock is a file of its own, since whoever writes to the path may replace what is there.
    """
    remove_abandoned(folder)
    partial = folder / f"{stem}.{uuid.uuid4().hex[:12]}.partial"
    lock = Path(f"{partial}{_LOCK_SUFFIX}")
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, lock)
        stream = stack.enter_context(lock.open("xb"))
        try:
            _lock(stream.fileno())
        except OSError:  # this file system has no locks, so only age can tell
            _remove(lock)
        stack.callback(_remove, partial)
        yield partial


def _remove_unless_live(partial: Path) -> None:
    """Raises OSError if the lock is held. Windows has no such lock, but deletes no open file."""
    lock = Path(f"{partial}{_LOCK_SUFFIX}")
    if not lock.is_file():
        if time.time() - partial.lstat().st_mtime > _ABANDONED_AFTER_S:
            _remove(partial)
    elif sys.platform == "win32":
        lock.unlink()
        _remove(partial)
    elif not lock.is_symlink():
        with lock.open("rb+") as stream:
            _lock(stream.fileno(), wait=False)
            _remove(partial)
            lock.unlink()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def as_path(value: object, flag: str) -> Path:
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"{flag} must be a path, not {shown(value)}.")
    return Path(text)
