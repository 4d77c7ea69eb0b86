"""The files of one cache folder: which entries a model has there, and which of them were replaced.

    NAME-KEY-ID.json.gz    an entry. KEY is from the model's content, and ID from the entry's bytes.
    NAME-KEY-ID.replaced   empty: that entry is no longer current.
    DIGEST.json.gz         an entry of an earlier release, named for the bytes of the model's file.
    NAME-KEY-ID.alias      empty: such an entry, with this ID, is for the model KEY.

Files are added and removed, but never changed, and one name always has one content. So git merges
any two states without a conflict, and nothing depends on file times. An entry is current unless it
is marked, so after a merge a model may have several current entries, or none.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trtq.errors import InputError
from trtq.graph.source import ModelSource
from trtq.store.cache import Entry, EntryFault, UnusableEntry, joined, read_entry
from trtq.system import files

_ENTRY, _REPLACED, _ALIAS = ".json.gz", ".replaced", ".alias"
_NAME = re.compile(r"(.*)-([0-9a-f]{12})-([0-9a-f]{8})(\.json\.gz|\.replaced|\.alias)")
_OLD_NAME = re.compile(r"([0-9a-f]{20})\.json\.gz")


@dataclass(frozen=True, kw_only=True)
class EntryFile:
    path: Path
    name: str  # the model's, as file names show it
    key: str  # equal for the entries of one model
    id: str
    is_replaced: bool = False
    has_alias: bool = False

    @property
    def has_old_name(self) -> bool:
        return _OLD_NAME.fullmatch(self.path.name) is not None

    def read(self, source: ModelSource | None) -> Entry:
        """Raises UnusableEntry. With `source`, the entry is checked to be that model's."""
        if source is None:
            return read_entry(self.path)
        entry = read_entry(self.path, () if self.has_alias else source.digests)
        specs = {spec.name: spec for spec in source.inputs}
        for name, ends in (item for part in entry.parts for item in part.origin.shapes.items()):
            is_known = name in specs and all(map(specs[name].accepts, ends))
            if not is_known or any(size < 0 for shape in ends for size in shape):
                raise UnusableEntry(
                    self.path, EntryFault.DAMAGED, f"{name!r} has impossible shapes"
                )
        if any(each.follows for each in source.frozen):  # format 2 measured those at a size of 1
            entry = joined([replace(part, placements=()) for part in entry.parts])
        return entry.for_model(source.digest)


def entry_files(folder: Path, source: ModelSource | None = None) -> list[EntryFile]:
    """Those of `source`, or else all. Raises InputError if `folder` cannot be read."""
    names = _names_in(folder)
    parts = [match.groups() for match in map(_NAME.fullmatch, names) if match]
    if source is not None:
        parts = [each for each in parts if each[1] == _key(source)]
    replaced = {(key, id) for _, key, id, suffix in parts if suffix == _REPLACED}
    aliases = {id: (name, key) for name, key, id, suffix in parts if suffix == _ALIAS}
    found = [
        EntryFile(path=folder / f"{name}-{key}-{id}{suffix}", name=name, key=key, id=id)
        for name, key, id, suffix in parts
        if suffix == _ENTRY
    ]
    for match in filter(None, map(_OLD_NAME.fullmatch, names)):
        path, digest = folder / match[0], match[1]
        is_wanted = source is None or source.digest.startswith(digest)
        id = _id_of_old(path) if is_wanted or aliases else ""
        if is_wanted or id in aliases:
            name, key = (_name(source), _key(source)) if source else aliases.get(id, (digest,) * 2)
            found.append(EntryFile(path=path, name=name, key=key, id=id))
    return [
        replace(each, is_replaced=(each.key, each.id) in replaced, has_alias=each.id in aliases)
        for each in found
        if not files.is_device(each.path)  # reading a pipe would never end
    ]


def entries_of_its_model(entry: Path) -> list[EntryFile]:
    """Those in the folder of `entry`, itself included."""
    found = entry_files(entry.parent)
    keys = {file.key for file in found if file.path == entry}
    return [file for file in found if file.key in keys]


@contextlib.contextmanager
def changing(folder: Path) -> Iterator[None]:
    """Make `folder` if need be, and keep other runs out of it meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with files.locked_folder(folder):
            yield
    except OSError as error:
        raise files.write_error(folder, error) from None


def add_entry(folder: Path, source: ModelSource, content: bytes) -> EntryFile:
    """Only a damaged file is ever overwritten: if another has the name, the ID changes."""
    digest = hashlib.sha256(content)
    while True:
        file = _named(folder, source, digest.hexdigest()[:8])
        if not os.path.lexists(file.path) or _is_damaged(file, source):
            files.write_whole(file.path, content)
            return file
        with contextlib.suppress(OSError):
            if file.path.stat().st_size == len(content) and file.path.read_bytes() == content:
                return file
        digest.update(b"again")


def copy_entry(file: EntryFile, folder: Path, source: ModelSource) -> EntryFile:
    """Into another folder, under the same ID. What that folder has under it is kept if whole."""
    there = [each for each in entry_files(folder, source) if each.id == file.id]
    if there and not _is_damaged(there[0], source):
        return there[0]
    copy = _named(folder, source, file.id)
    if file.has_old_name or file.has_alias:
        _marker(copy, _ALIAS).touch()
    files.write_whole(copy.path, file.path.read_bytes())
    return copy


def make_current(chosen: EntryFile, source: ModelSource) -> None:
    """Mark the model's other entries in that folder. A kill on the way leaves `chosen` current."""
    _remove_markers(chosen, _REPLACED)
    for file in entry_files(chosen.path.parent, source):
        if file.has_old_name and not file.has_alias:
            _marker(file, _ALIAS).touch()
        if file.id != chosen.id and not file.is_replaced:
            _marker(file, _REPLACED).touch()


def remove_entry(file: EntryFile) -> None:
    file.path.unlink()
    left = entry_files(file.path.parent)
    if not any((each.key, each.id) == (file.key, file.id) for each in left):
        _remove_markers(file, _REPLACED, _ALIAS)


def remove_stray_markers(folder: Path) -> None:
    """A merge leaves these when one branch replaced an entry and the other removed it."""
    present = {(file.key, file.id) for file in entry_files(folder)}
    for match in filter(None, map(_NAME.fullmatch, _names_in(folder))):
        if match[4] != _ENTRY and (match[2], match[3]) not in present:
            (folder / match[0]).unlink()


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"cannot read the cache folder {folder}: {error.strerror}.") from None


def _key(source: ModelSource) -> str:
    return source.content_digest[:12]


def _name(source: ModelSource) -> str:
    """Short, not hidden, and allowed on every system."""
    return re.sub(r"[^\w.+-]", "_", source.stem).lstrip(".-")[:40] or "model"


def _named(folder: Path, source: ModelSource, id: str) -> EntryFile:
    name, key = _name(source), _key(source)
    return EntryFile(path=folder / f"{name}-{key}-{id}{_ENTRY}", name=name, key=key, id=id)


def _id_of_old(path: Path) -> str:
    """From its bytes, so that what an earlier release writes there later is another entry."""
    with contextlib.suppress(InputError):
        if os.path.isfile(path):
            return files.file_digest(path)[:8]
    return path.name[:8]


def _marker(file: EntryFile, suffix: str) -> Path:
    return file.path.with_name(f"{file.name}-{file.key}-{file.id}{suffix}")


def _remove_markers(file: EntryFile, *suffixes: str) -> None:
    """Under any of the names that the model has had."""
    endings = tuple(f"-{file.key}-{file.id}{suffix}" for suffix in suffixes)
    for name in _names_in(file.path.parent):
        if name.endswith(endings):
            file.path.with_name(name).unlink(missing_ok=True)


def _is_damaged(file: EntryFile, source: ModelSource) -> bool:
    if files.is_device(file.path):
        return False
    try:
        file.read(source)
    except UnusableEntry as error:
        return error.fault is EntryFault.DAMAGED
    return False
