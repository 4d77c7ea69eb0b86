"""`trtq cache list`, `use` and `prune`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from trtq.errors import InputError
from trtq.graph.source import ModelSource, open_model
from trtq.passes.normalize.freeze import freeze
from trtq.results import CacheEntry
from trtq.store import cache_folder
from trtq.store.cache import EntryFault, UnusableEntry, cache_folders, is_newer
from trtq.store.cache_folder import EntryFile
from trtq.store.current_entry import FolderState, state_of
from trtq.store.remembered import prune_tunings
from trtq.system import files
from trtq.system.progress import warn

Frozen: TypeAlias = Mapping[str, Any] | None  # with --freeze it is another model


def run_cache_list(
    given: object | None = None, cache_dir: Path | None = None, frozen: Frozen = None
) -> list[CacheEntry]:
    """The entries of one model, or of all. Each model's current entry comes first."""
    source = None if given is None else freeze(open_model(given), frozen)
    by_model: dict[str, list[FolderState]] = {}
    for folder in _folders(source, cache_dir):
        with files.locked_folder(folder):
            for state in _states(folder, source):
                by_model.setdefault(state.files[0].key, []).append(state)
    listed = []
    for states in by_model.values():
        current = [each.file for state in states for each in state.current][:1]
        by_id: dict[str, EntryFile] = {}
        for file in (*current, *(file for state in states for file in state.files)):
            by_id.setdefault(file.id, file)
        listed += [_describe(file, source, current=file in current) for file in by_id.values()]
    return listed


def run_cache_use(
    given: object, id: str, cache_dir: Path | None = None, frozen: Frozen = None
) -> CacheEntry:
    """Make an entry current in each folder that has entries of the model. `id` may be cut short."""
    source = freeze(open_model(given), frozen)
    folders = _folders(source, cache_dir)
    found = [file for folder in folders for file in cache_folder.entry_files(folder, source)]
    chosen = _chosen(found, id, source, folders)
    for folder in dict.fromkeys(file.path.parent for file in found):
        with cache_folder.changing(folder):
            cache_folder.make_current(cache_folder.copy_entry(chosen, folder, source), source)
    return _describe(chosen, source, current=True)


def run_cache_prune(
    given: object | None = None, cache_dir: Path | None = None, frozen: Frozen = None
) -> list[CacheEntry]:
    """Remove the entries that are not current, of one model or of all, and return them. What
    --tune chose for them goes too."""
    source = None if given is None else freeze(open_model(given), frozen)
    removed, folders = [], list(filter(os.path.isdir, _folders(source, cache_dir)))
    for folder in folders:
        with cache_folder.changing(folder):
            for state in _states(folder, source):
                for file in _prunable(state, source):
                    removed.append(_describe(file, source))
                    cache_folder.remove_entry(file)
            cache_folder.remove_stray_markers(folder)
            files.remove_abandoned(folder)
    for folder in folders:  # a choice may lie in another folder than its entry
        with cache_folder.changing(folder):
            prune_tunings(folder, {Path(entry.path).name for entry in removed})
    return removed


def _folders(source: ModelSource | None, cache_dir: Path | None) -> list[Path]:
    if cache_dir is not None and not os.path.isdir(cache_dir):
        cache_folder.entry_files(cache_dir)  # says so if it may not be read
        raise InputError(f"there is no cache folder {cache_dir}. Check --cache-dir.")
    return cache_folders(cache_dir, source.path if source else None)


def _states(folder: Path, source: ModelSource | None) -> list[FolderState]:
    by_model: dict[str, list[EntryFile]] = {}
    for file in cache_folder.entry_files(folder, source):
        by_model.setdefault(file.key, []).append(file)
    return [state_of(found, source) for found in by_model.values()]


def _describe(file: EntryFile, source: ModelSource | None, *, current: bool = False) -> CacheEntry:
    name = source.path.name if source and source.path else file.name
    try:
        entry = file.read(source)
    except UnusableEntry as error:
        return CacheEntry(id=file.id, model=name, path=str(file.path), problem=error.fault.value)
    return CacheEntry(
        id=file.id,
        model=entry.model_name or name,
        data=entry.origin.description,
        samples=entry.origin.samples,
        sqnr_db=entry.accuracy.sqnr_db,
        formats=tuple(dict.fromkeys(part.settings.format for part in entry.parts)),
        current=current,
        path=str(file.path),
        warnings=(*entry.origin.warnings, *entry.warnings),
    )


def _chosen(
    found: Sequence[EntryFile], id: object, source: ModelSource, folders: Sequence[Path]
) -> EntryFile:
    if not isinstance(id, str) or not id:
        raise InputError("an entry's id must be text, as `trtq cache list` shows it.")
    places = " or ".join(map(str, folders))
    if not found:
        raise InputError(f"{places} has no entry for {source.name}. Calibrate it with --calib.")
    matching = [file for file in found if file.id.startswith(id.lower())]
    if len({file.id for file in matching}) != 1:
        count, ids = "more than one" if matching else "no", sorted({file.id for file in found})
        raise InputError(
            f"{places} has {count} entry {id[:40]!r} for {source.name}. Give one of "
            f"{', '.join(ids)}; `trtq cache list` describes them."
        )
    for file in matching:  # each folder may have a copy
        try:
            file.read(source)
            return file
        except UnusableEntry as error:
            problem = error
    raise InputError(f"{problem}, so it cannot be made current.")


def _prunable(state: FolderState, source: ModelSource | None) -> list[EntryFile]:
    """Never a model's last usable entries, nor a file that this trtq cannot judge."""
    first = state.files[0]
    where = f"{first.name} in {first.path.parent}"
    if not state.current:
        warn(
            f"no usable entry of {where} is current, so all are kept. Choose one with `trtq cache "
            "use`, or calibrate again."
        )
        return []
    if len(state.current) > 1:
        warn(
            f"{len(state.current)} entries of {where} are current, so those are kept. Choose one "
            "with `trtq cache use`."
        )
    kept, found = {each.file.id for each in state.current}, []
    for file in (file for file in state.files if file.id not in kept):
        try:
            fault = EntryFault.NEWER if is_newer(file.read(source).trtq_version) else None
        except UnusableEntry as error:
            fault = error.fault
        if fault in (None, EntryFault.DAMAGED):
            found.append(file)
        elif fault:
            warn(f"the cache entry {file.path} is {fault.value}, so it is kept.")
    return found
