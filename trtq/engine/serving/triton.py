"""An entry in a Triton model repository: `NAME/config.pbtxt` and `NAME/VERSION/model.plan`."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import Profile, TensorSpec, covers, envelope
from trtq.store.engine_header import skip_header
from trtq.system.files import check_outputs, first_missing, staged, write_error, write_whole
from trtq.system.progress import log

_FLOATS = {"float16": "FP16", "float32": "FP32", "bfloat16": "BF16"}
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
    entry: TritonEntry,
    engine: Path,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    *,
    has_int64: bool = True,
    is_new: bool = True,
) -> Path:
    """Bring the plan and the config up to date, and return the plan. An edited config is kept.

    `inputs` and `outputs` are the model's. `has_int64` is False for an engine of TensorRT 8. An
    engine that is not new gets no new version if the highest one holds it already.
    """
    inputs = [_as_in_the_engine(spec, has_int64) for spec in inputs]
    outputs = [_as_in_the_engine(spec, has_int64) for spec in outputs]
    config = _signed(_config(entry.name, inputs, outputs, profiles))
    highest = entry.highest_version()
    plan = entry.plan(entry.version or highest)
    try:
        before = entry.config.read_text("utf-8", "replace") if entry.config.exists() else ""
        if is_new or not _holds(plan, engine):
            check_triton_entry(entry)
            plan = _copy_plan(entry, engine)
    except OSError as error:
        raise write_error(entry.folder, error) from None
    if before.strip() and before != _signed(before.partition("\n")[2]):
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


def _as_in_the_engine(spec: TensorSpec, has_int64: bool) -> TensorSpec:
    """The parser narrows the types that TensorRT lacks, and Triton wants the engine's own."""
    if spec.dtype == np.float64:
        narrow = "float32"
    elif spec.dtype == np.int64 and not has_int64:
        narrow = "int32"
    else:
        return spec
    log.warning(
        "this TensorRT has no %s, so Triton serves %r as %s. Clients must use that type.",
        spec.dtype,
        spec.name,
        narrow,
    )
    return replace(spec, dtype=np.dtype(narrow))


def _signed(body: str) -> str:
    digest = hashlib.sha256(body.encode()).hexdigest()[:12]
    return f"# Written by trtq ({digest}). Once edited, it is not replaced.\n{body}"


def _config(
    name: str,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
) -> str:
    profile = envelope(profiles)
    batch = _largest_batch(inputs, outputs, profile)
    pinned = {  # TensorRT makes a dimension static when the profile allows one size
        size: low
        for spec in inputs
        if spec.shape and (shapes := profile.get(spec.name))
        for size, low, high in zip(spec.shape, shapes.min, shapes.max, strict=True)
        if low == high and size != "?"
    }
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {batch}"]
    for section, specs in (("input", inputs), ("output", outputs)):
        for spec in specs:
            if shapes := profile.get(spec.name):
                dims = [a if a == b else -1 for a, b in zip(shapes.min, shapes.max, strict=True)]
            elif spec.shape is not None:
                dims = [
                    size if isinstance(size, int) else pinned.get(size, -1) for size in spec.shape
                ]
            else:
                continue  # Triton fills it in from the engine
            if not dims:
                log.warning(
                    "%s %r is a scalar, which Triton does not serve. Export it with shape [1].",
                    section,
                    spec.name,
                )
            dims = dims[1:] if batch else dims
            kind = _FLOATS.get(spec.dtype.name, spec.dtype.name.upper())
            lines += [f"{section} {{", f"  name: {_quoted(spec.name)}", f"  data_type: TYPE_{kind}"]
            lines.append(f"  dims: {dims or [1]}")
            if batch and not dims:
                lines.append("  reshape { shape: [] }")
            lines.append("}")
    if len(profiles) > 1:  # unless they are named, Triton uses only the first
        numbers = ", ".join(f'"{number}"' for number in range(len(profiles)))
        lines += ["instance_group {", "  kind: KIND_GPU", f"  profile: [{numbers}]", "}"]
    if batch and _takes_every_batch(profiles, batch):
        lines.append("dynamic_batching {}")
    return "\n".join(lines) + "\n"


def _largest_batch(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], profile: Profile
) -> int:
    """0 unless every tensor starts with the same named dimension, and it runs from 1 upwards."""
    leads = {spec.shape[0] if spec.shape else "?" for spec in (*inputs, *outputs)}
    ranges = [profile[spec.name] for spec in inputs if spec.name in profile]
    if len(leads) != 1 or leads == {"?"} or len(ranges) != len(inputs):
        return 0
    largest = min(shapes.max[0] for shapes in ranges)
    return largest if largest > 1 and all(shapes.min[0] == 1 for shapes in ranges) else 0


def _takes_every_batch(profiles: Sequence[Profile], largest: int) -> bool:
    """Whether requests that each fit some profile still fit one when the batcher joins them."""

    def is_within(inner: Profile, outer: Profile) -> bool:
        return all(
            covers(outer[name], (outer[name].min[0], *shape[1:]))
            for name, shapes in inner.items()
            for shape in (shapes.min, shapes.max)
        )

    for profile in profiles:
        batches = []
        for other in (other for other in profiles if is_within(profile, other)):
            ranges = other.values()
            batches.append((max(x.min[0] for x in ranges), min(x.max[0] for x in ranges)))
        reached = 0
        for low, high in sorted(batches):
            reached = max(reached, high) if low <= reached + 1 else reached
        if reached < largest:
            return False
    return True


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    content = text.encode("utf-8", "replace")
    escaped = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in content)
    return f'"{"".join(escaped)}"'
