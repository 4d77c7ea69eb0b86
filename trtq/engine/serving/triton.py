"""An entry in a Triton model repository: `NAME/config.pbtxt` and `NAME/VERSION/model.plan`."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from trtq.errors import InputError
from trtq.store.engine_header import skip_header
from trtq.system.files import check_outputs, first_missing, staged, write_error, write_whole
from trtq.system.progress import log

_PLAN = "model.plan"
_BLOCK_BYTES = 1 << 22
_LONGEST_NAME_BYTES = 255


@dataclass(frozen=True)
class TritonEntry:
    """A `version` of None is the one after the highest that is there."""

    repo: Path
    name: str
    version: int | None = 1

    def __post_init__(self) -> None:
        name = self.name
        suits_a_folder = name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME_BYTES
        if not suits_a_folder or name.startswith(".") or set(name) & {"/", os.sep}:
            raise InputError(
                f"--triton-repo: Triton cannot serve a model named {name[:80]!r}. Give another in "
                "--triton-name."
            )

    @property
    def folder(self) -> Path:
        return self.repo / self.name

    @property
    def config(self) -> Path:
        return self.folder / "config.pbtxt"

    def read_config(self) -> str:
        try:
            return self.config.read_text("utf-8", "replace") if self.config.exists() else ""
        except OSError as error:
            raise write_error(self.folder, error) from None

    def unedited_config(self) -> str:
        """The text that trtq gave for the config, or nothing if that is not what is there."""
        signed = self.read_config()
        text = signed.partition("\n")[2]
        return text if signed == _signed(text) else ""

    def plan(self, version: int) -> Path:
        return self.folder / str(version) / _PLAN

    def highest_version(self) -> int:
        """0 if there is none. Triton passes over a name that starts with a zero."""
        try:
            names = [each.name for each in os.scandir(self.folder) if each.is_dir()]
        except OSError:
            return 0
        numbers = [name for name in names if name.isascii() and name.isdigit() and name[0] != "0"]
        return max(map(int, numbers), default=0)

    def files(self) -> list[Path]:
        """What writing the entry now would write."""
        return [self.config, self.plan(self.version or self.highest_version() + 1)]


def check_triton_entry(entry: TritonEntry) -> None:
    """Refuse, before the long work, an entry that cannot be written. Creates nothing."""
    for path in entry.files():
        first_new = first_missing(path)
        if not os.path.isdir(first_new.parent):
            raise InputError(f"--triton-repo: {first_new.parent} is not a folder. Choose another.")
        check_outputs([first_new])


def write_triton_entry(
    entry: TritonEntry, engine: Path, config: str, *, is_new: bool = True
) -> Path:
    """Bring the plan and the config up to date, and return the plan. An edited config is kept.

    An engine that is not new gets no new version if the highest one holds it already.
    """
    config = _signed(config)
    highest = entry.highest_version()
    plan = entry.plan(entry.version or highest)
    try:
        if is_new or not _holds(plan, engine):
            check_triton_entry(entry)
            plan = _copy_plan(entry, engine)
    except OSError as error:
        raise write_error(entry.folder, error) from None
    before = entry.read_config()
    if before.strip() and not entry.unedited_config():
        log.warning(
            "%s was edited, so it is kept. Delete it to have it written again.", entry.config
        )
    elif before != config:
        write_whole(entry.config, config)
    if entry.version is not None and entry.version < highest:
        log.warning(
            "%s also has version %d, which Triton serves by default in place of version %d. Pass "
            "--triton-version next, or set a version_policy.",
            *(entry.folder, highest, entry.version),
        )
    return plan


def _holds(plan: Path, engine: Path) -> bool:
    if not plan.is_file():
        return False
    with plan.open("rb") as served, engine.open("rb") as built:
        skip_header(built)
        while block := built.read(_BLOCK_BYTES):
            if served.read(len(block)) != block:
                return False
        return not served.read(1)


def _copy_plan(entry: TritonEntry, engine: Path) -> Path:
    plan = entry.plan(entry.version or _claim_next_version(entry))
    plan.parent.mkdir(parents=True, exist_ok=True)
    try:
        with staged(plan) as partial, engine.open("rb") as built, partial.open("wb") as copy:
            skip_header(built)  # Triton takes the bare plan
            shutil.copyfileobj(built, copy, _BLOCK_BYTES)
    except BaseException:
        with contextlib.suppress(OSError):
            plan.parent.rmdir()  # Triton would fail to load an empty version
        raise
    return plan


def _claim_next_version(entry: TritonEntry) -> int:
    """Making the folder is what claims it, so that two builds never share one."""
    entry.folder.mkdir(parents=True, exist_ok=True)
    for version in itertools.count(entry.highest_version() + 1):
        with contextlib.suppress(FileExistsError):
            entry.plan(version).parent.mkdir()
            break
    return version


def _signed(body: str) -> str:
    digest = hashlib.sha256(body.encode()).hexdigest()[:12]
    return f"# Written by trtq ({digest}). Once edited, it is not replaced.\n{body}"
