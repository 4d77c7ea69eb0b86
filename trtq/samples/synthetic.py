"""Made-up samples that ordinary models accept. Scales fitted to them are good for timing only."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import Array, Shape, TensorSpec
from trtq.samples.columns import Piece
from trtq.samples.limits import MAX_SAMPLE_BYTES
from trtq.samples.matching import is_float
from trtq.samples.provenance import Provenance
from trtq.samples.store import Account, Samples, Store

_RUNS = 2


def synthetic_samples(inputs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> Samples:
    """Two seeded runs. `shapes` gives the shape of every dynamic input."""
    fed = [
        shapes[spec.name] if spec.is_dynamic else tuple(map(int, spec.shape or ()))
        for spec in inputs
    ]
    for spec, shape in zip(inputs, fed, strict=True):
        if math.prod(shape) * max(spec.dtype.itemsize, 4) > MAX_SAMPLE_BYTES:
            raise InputError(
                f"input {spec.name!r} would be {list(shape)}, over the limit of "
                f"{MAX_SAMPLE_BYTES >> 30} GiB for one run. Use a smaller shape."
            )
    length = min((shape[1] for shape in fed if len(shape) > 1), default=1)
    generator, store = np.random.default_rng(0), Store(inputs)
    for _ in range(_RUNS):
        pieces = [
            Piece(np.asarray(_values(spec, shape, length, generator)).astype(spec.dtype))
            for spec, shape in zip(inputs, fed, strict=True)
        ]
        store.add(pieces, 1, True, Provenance("synthetic data"))
    return Samples(store, "synthetic data", Account(), is_synthetic=True)


def _values(spec: TensorSpec, shape: Shape, length: int, generator: np.random.Generator) -> Array:
    name = spec.name.lower()
    if spec.dtype.kind == "b" or ("mask" in name and len(shape) <= 3):
        return np.full(shape, "padding" not in name and "use_cache" not in name)
    if is_float(spec.dtype):  # positive, so that a Log, a Sqrt or a division gives no NaN
        return 1 - generator.random(shape, np.float32)
    if spec.dtype.itemsize == 1 and len(shape) >= 3:
        limits = np.iinfo(spec.dtype)
        return generator.integers(limits.min, limits.max + 1, shape, np.int16)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if re.search(r"len(gth)?s?($|_)", name):
        return np.full(shape, min(length, np.iinfo(spec.dtype).max))
    if re.search(r"size|shape|mask|step", name):
        return np.ones(shape, np.int8)
    if re.search(r"type|segment", name) or len(shape) < 2:
        return np.zeros(shape, np.int8)
    return generator.integers(0, 2, shape, np.int8)  # valid in the smallest of vocabularies
