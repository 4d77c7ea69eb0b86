"""Narrow each block's scale while finer steps win more than clipping its largest weights loses.

With sixteen codes, that is up to a quarter of the range. Each error counts by the power of the
input that it multiplies, as far as rounding cannot cancel it.
"""

from __future__ import annotations

import numpy as np

from trtq.accuracy.recover.technique import Evidence, Recovered, Technique
from trtq.graph.layers import Weighted
from trtq.graph.signature import Array
from trtq.plan.plan import Edit, EditKind
from trtq.plan.scales import scales_for_peaks
from trtq.system.progress import track
from trtq.system.threads import each_layer
from trtq.targets.formats import QuantSpec

_NARROWINGS = range(0, 10, 2)  # in 32nds
_AT_ONCE = 1 << 16  # weights, which stay in the processor's cache


class RangeSearch(Technique):
    name = "range_search"
    summary = "weight ranges narrowed"

    def fit(self, evidence: Evidence, recovered: Recovered) -> None:
        specs = evidence.formats.weights
        layers = recovered.scaled_layers(evidence)
        blocked = [(layer, tensor) for layer, tensor in layers if specs[layer.node.name].block_size]
        if not blocked:
            return

        def search(job: tuple[Weighted, Array]) -> tuple[str, Array, float]:
            layer, power = job
            return layer.node.name, *_best_narrowing(layer, specs[layer.node.name], power)

        jobs = ((x, evidence.uncancelled(name) * recovered.gains[name] ** 2) for x, name in blocked)
        found = each_layer(search, jobs, evidence.workers)
        for name, narrowing, noise_left in track(found, "Searching ranges", len(blocked)):
            if narrowing.any():
                edit = Edit(EditKind.NARROW_SCALES, name, narrowing)
                recovered.add(self, specs[name], edit, noise_left)


def _best_narrowing(layer: Weighted, spec: QuantSpec, power: Array) -> tuple[Array, float]:
    """For each scale, and the fraction of the rounding noise that is then left."""
    assert spec.block_size is not None

    def by_input(values: Array) -> Array:
        """To [input or block, output], and back."""
        return values.T if spec.axis else values

    weight, format = layer.weight.values, spec.format
    peaks = by_input(spec.peaks(weight))
    blocks = by_input(weight).reshape(len(peaks), spec.block_size, -1)
    importance = (power / max(power.max(), 1e-60)).astype(np.float32).reshape(len(peaks), 1, -1)
    scales = np.stack([scales_for_peaks(peaks, format, each) for each in _NARROWINGS])
    noise = np.empty(scales.shape)
    outputs = min(peaks.shape[1], _AT_ONCE // spec.block_size)
    count = _AT_ONCE // (spec.block_size * outputs)
    for block in range(0, len(peaks), count):
        for output in range(0, peaks.shape[1], outputs):
            rows, columns = slice(block, block + count), slice(output, output + outputs)
            values = np.ascontiguousarray(blocks[rows, :, columns])
            for index, steps in enumerate(scales[:, rows, columns]):
                errors = values / steps[:, None]
                errors -= format.rounded(format.in_range(errors))
                in_steps = (importance[rows] @ np.square(errors, out=errors))[:, 0]
                noise[index, rows, columns] = in_steps * np.square(steps, dtype=np.float64)
    narrowing = np.array(_NARROWINGS, np.int8)[noise.argmin(0)]
    noise_left = noise.min(0).sum() / noise[0].sum() if noise[0].any() else 1.0
    return np.ascontiguousarray(by_input(narrowing)), float(noise_left)
