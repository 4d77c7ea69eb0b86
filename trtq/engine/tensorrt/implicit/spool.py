"""Samples on their way to the builder's process, as one .npz per run."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from trtq.engine.tensorrt.child import Send
from trtq.errors import InputError
from trtq.graph.signature import Feed, Shape
from trtq.options.shapes import format_shapes
from trtq.system.files import write_error


def write_spool(folder: Path, feeds: Iterable[Feed]) -> list[str]:
    """Keep the runs of the commonest shape, since TensorRT calibrates at one. Returns warnings."""
    runs: dict[tuple[tuple[str, Shape], ...], list[int]] = collections.defaultdict(list)
    try:
        for index, feed in enumerate(feeds):
            names = sorted(feed)
            runs[tuple((name, feed[name].shape) for name in names)].append(index)
            np.savez(folder / f"{index}.npz", *(feed[name] for name in names))
        if not runs:
            raise InputError("the calibration data holds no samples. Pass others with --calib.")
        shapes, kept = max(runs.items(), key=lambda item: len(item[1]))
        (folder / "index.json").write_text(json.dumps({"shapes": shapes, "runs": kept}))
    except OSError as error:
        raise write_error(folder, error) from None
    total = sum(map(len, runs.values()))
    if len(kept) == total:
        return []
    return [
        f"TensorRT calibrates at one shape, so only the {len(kept)} of {total} runs that are "
        f"{format_shapes(dict(shapes))} were used. Drop --implicit to use them all."
    ]


class SpooledRuns:
    """Reads what `write_spool` kept, and reports each read as progress."""

    def __init__(self, folder: Path, send: Send) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.shapes: dict[str, Shape] = {name: tuple(shape) for name, shape in index["shapes"]}
        self._folder, self._runs, self._send = folder, index["runs"], send

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: int) -> Feed:
        if index:
            self._send("progress", ["Calibrating in TensorRT", index + 1, len(self)])
        with np.load(self._folder / f"{self._runs[index]}.npz") as arrays:
            return {name: arrays[f"arr_{place}"] for place, name in enumerate(self.shapes)}
