"""A model's current entry: finding it, and replacing it so that nothing is lost or left stale."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trtq.errors import InputError, TrtqError
from trtq.graph.source import ModelSource
from trtq.plan.settings import UNQUANTIZED
from trtq.store import cache_folder
from trtq.store.cache import (
    Cached,
    Entry,
    EntryFault,
    UnusableEntry,
    cache_folders,
    encode_entry,
    is_newer,
    joined,
)
from trtq.store.cache_folder import EntryFile
from trtq.store.privacy import shareable, with_shareable_sample
from trtq.system import files
from trtq.system.progress import warn
from trtq.targets.formats import FORMATS

_REMEDIES = {
    EntryFault.DAMAGED: "A run with --calib replaces it.",
    EntryFault.UNREADABLE: "Check its permissions.",
    EntryFault.NEWER: "Upgrade trtq. A run with --calib adds an entry, and leaves this one.",
}


class OpenedEntry(NamedTuple):
    file: EntryFile
    entry: Entry

    def __str__(self) -> str:
        origin, sqnr = self.entry.origin, self.entry.accuracy.sqnr_db
        figure = "not measured" if sqnr is None else f"{sqnr:.1f} dB"
        return f"{self.file.id} ({origin.description!r}, {origin.samples} samples, {figure})"


class FolderState(NamedTuple):
    """One model's entries in one folder. The first of `current` is the one that a build uses."""

    files: list[EntryFile]
    current: list[OpenedEntry]
    errors: list[UnusableEntry]  # of those that would be current


def state_of(found: Iterable[EntryFile], source: ModelSource | None) -> FolderState:
    """Where a merge left several current, the one with the most samples comes first."""
    state = FolderState(list(found), [], [])
    for file in state.files:
        if not file.is_replaced and all(file.id != each.file.id for each in state.current):
            try:
                state.current.append(OpenedEntry(file, file.read(source)))
            except UnusableEntry as error:
                state.errors.append(error)
    state.current.sort(key=lambda each: (-each.entry.origin.samples, each.file.id))
    return state


def read_state(folder: Path, source: ModelSource) -> FolderState:
    with files.locked_folder(folder):
        return state_of(cache_folder.entry_files(folder, source), source)


def find_current(
    source: ModelSource, cache_dir: Path | None, *, is_used: bool = True
) -> Cached | None:
    """Warns of each entry that cannot be read. If the result `is_used`, as it is without --calib,
    also warns wherever another entry could be the one that is meant."""
    candidates: list[OpenedEntry] = []
    for folder in cache_folders(cache_dir, source.path):
        try:
            state = read_state(folder, source)
        except InputError as error:
            warn(f"{error} It is not used.")
            continue
        for problem in state.errors:
            warn(f"{problem}, so it is not used. {_REMEDIES[problem.fault]}")
        kept = [file for file in state.files if file.is_replaced]
        if is_used and kept and not state.current:
            warn(
                f"{folder} has only replaced entries for this model. `trtq cache list` shows them. "
                f"To use one: {use_command(source, cache_dir, kept[0].id)}"
            )
        candidates += state.current
    if not candidates:
        return None
    first = candidates[0]
    for other in candidates[1:] if is_used else ():
        if not _covers(first.entry, other.entry):
            warn(
                f"this model has more than one current cache entry: {first} in "
                f"{first.file.path.parent} is used, and {other} in {other.file.path.parent} is "
                f"not. To choose, run `{use_command(source, cache_dir, first.file.id)}` or "
                f"`{use_command(source, cache_dir, other.file.id)}`."
            )
    return Cached(first.entry, first.file.path, source)


def keep_entry(source: ModelSource, cache_dir: Path | None, entry: Entry) -> Path:
    """Make `entry` current, also beside the model if it has entries there. Those that it replaces
    are kept, and a warning says how to go back. Raises TrtqError if the first folder refuses."""
    entry = replace(entry, model_name=source.path.name if source.path else source.stem)
    first, *others = cache_folders(cache_dir, source.path)
    earlier = []
    for folder in others:
        with contextlib.suppress(InputError):
            earlier += read_state(folder, source).current
    with cache_folder.changing(first):  # so that runs in two formats both end up in the entry
        before = state_of(cache_folder.entry_files(first, source), source).current
        entry = _with_other_formats(entry, [*before, *earlier])
        entry = joined(list(map(_shareable, entry.parts))).for_model(source.content_digest)
        content = encode_entry(entry)
        path, found = _store(first, source, entry, content, before)
    replaced = {each.file.id: (each, [first]) for each in found}
    for folder in others:
        try:
            if cache_folder.entry_files(folder, source):
                with cache_folder.changing(folder):
                    before = state_of(cache_folder.entry_files(folder, source), source).current
                    found = _store(folder, source, entry, content, before)[1]
                for each in found:
                    replaced.setdefault(each.file.id, (each, []))[1].append(folder)
        except TrtqError as error:
            warn(f"{folder}, beside the model, was not brought up to date: {error}")
    for each, folders in replaced.values():
        warn(
            f"this run replaced the cache entry {each} in {' and '.join(map(str, folders))}. It is "
            f"kept. To go back: {use_command(source, cache_dir, each.file.id)}"
        )
    if cache_dir is not None and source.path is not None:
        _warn_if_stale(cache_folders(None, source.path)[-1], source, entry)
    return path


def use_command(source: ModelSource, cache_dir: Path | None, id: str) -> str:
    def argument(path: Path) -> str:
        return f"./{path}" if str(path).startswith("-") else str(path)

    words = ["trtq", "cache", "use", argument(source.path or Path("MODEL.onnx")), id]
    if cache_dir is not None:
        words += ["--cache-dir", argument(cache_dir)]
    words += [f"--freeze={each}" for each in source.frozen]
    return shlex.join(words)


def _with_other_formats(entry: Entry, current: Sequence[OpenedEntry]) -> Entry:
    """What the same data gave in other formats stays in the entry, in an order of its own. A float
    engine's data says nothing against any of it."""
    parts, is_float = {entry.settings.full_format: entry}, entry.settings.format == UNQUANTIZED
    for part in (part for each in current[:1] for part in each.entry.parts):
        is_same_data = part.origin.digest == entry.origin.digest
        if is_same_data:  # an earlier release kept more of it
            part = replace(
                part,
                origin=replace(
                    part.origin, values=entry.origin.values, warnings=entry.origin.warnings
                ),
            )
        if (is_same_data or is_float) and not is_newer(part.trtq_version):
            parts.setdefault(part.settings.full_format, part)

    def place(part: Entry) -> tuple[object, ...]:
        order = list(FORMATS.values()).index(part.settings.main_format)
        return part.settings.format == UNQUANTIZED, order, part.settings.full_format

    return joined(sorted(parts.values(), key=place))


def _shareable(part: Entry) -> Entry:
    figures = {
        key: replace(each, accuracy=with_shareable_sample(each.accuracy))
        for key, each in part.figures.items()
    }
    placements = [replace(x, accuracy=with_shareable_sample(x.accuracy)) for x in part.placements]
    origin = replace(part.origin, description=shareable(part.origin.description))
    return replace(part, origin=origin, figures=figures, placements=tuple(placements))


def _store(
    folder: Path, source: ModelSource, entry: Entry, content: bytes, before: Sequence[OpenedEntry]
) -> tuple[Path, list[OpenedEntry]]:
    """The entry's file, and those of the entries that were current `before` with another result."""
    file = cache_folder.add_entry(folder, source, content)
    cache_folder.make_current(file, source)
    replaced = []
    for each in before:
        if not _covers(entry, each.entry):
            replaced.append(each)
        elif each.file.id != file.id and _is_redundant(each):
            cache_folder.remove_entry(each.file)
    return file.path, replaced


def _covers(entry: Entry, other: Entry) -> bool:
    """Whether `entry` has every result that `other` has."""
    return all(any(_is_same_result(mine, part) for mine in entry.parts) for part in other.parts)


def _is_same_result(first: Entry, second: Entry) -> bool:
    """They may still call the model or the data by other names."""

    def asked(entry: Entry) -> tuple[object, ...]:
        shape_options = json.dumps(entry.shape_options, sort_keys=True)  # a tuple equals a list
        settings = replace(entry.settings, block_size=entry.settings.full_format[1])
        return entry.origin.digest, settings, shape_options

    return asked(first) == asked(second) and first.plan.numerics == second.plan.numerics


def _is_redundant(twin: OpenedEntry) -> bool:
    """Not if another release may still need the file."""
    return not twin.file.has_old_name and not is_newer(twin.entry.trtq_version)


def _warn_if_stale(beside: Path, source: ModelSource, entry: Entry) -> None:
    """--cache-dir confines a run to one folder, but other runs still find the one by the model."""
    try:
        current = read_state(beside, source).current
    except InputError:
        return
    if current and not _covers(entry, current[0].entry):
        warn(
            f"{beside}, beside the model, still has the entry {current[0]}, and a build without "
            f"--cache-dir uses it. To replace it, run this again with --cache-dir "
            f"{shlex.quote(str(beside))}."
        )
