"""Whether the first axis of a model's inputs is a batch, shown by running the float model.

A server joins its clients' requests along that axis. If it is time, or the model takes a statistic
over it, each client's result then depends on the others' data. A name says nothing of that.

So made-up rows run together, and some of them again alone. The results must be the same.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.ir import Graph, is_float, producer
from trtq.graph.signature import Array, Feed, Profile, Shape
from trtq.graph.source import ModelSource
from trtq.ort.session import Session
from trtq.pipeline.model import float_graph, load_model
from trtq.samples.synthetic import synthetic_samples

_MOST_VALUES = 1 << 20  # in the rows that run together, unless two rows have more
_TOLERANCE = 1e-3  # FP16's own rounding; FP32 sums in another order differ by about 1e-6


def why_rows_cannot_be_joined(source: ModelSource, profile: Profile, largest: int) -> str | None:
    """None if they can. `profile` has every input, and `largest` is the most rows in a batch."""
    row_shapes = {name: shapes.opt[1:] for name, shapes in profile.items()}
    values_in_a_row = max(1, sum(map(math.prod, row_shapes.values())))
    count = min(largest, max(2, _MOST_VALUES // values_in_a_row))
    rows = sorted({0, 1, count // 2, count - 1})
    try:
        feed = _unlike_rows(source, row_shapes, count)
        graph = float_graph(load_model(source))
        outputs = [tensor.name for tensor in graph.outputs]
        graph.outputs = [*graph.outputs, *_floats_behind_decisions(graph)]
        session = Session(graph, once=True)
        together = session(feed)
        alone = [session({name: x[row : row + 1] for name, x in feed.items()}) for row in rows]
    except InputError as error:
        return f"the float model does not run on a batch here ({error.problem.splitlines()[0]})"

    rows_differ = False
    for name, joined in together.items():
        singles = [results[name] for results in alone]
        has_rows = joined.shape[:1] == (count,)
        if not has_rows or any(each.shape != (1, *joined.shape[1:]) for each in singles):
            if name in outputs:
                return f"output {name!r} does not have one row for each row of the inputs"
        elif not _is_close(joined[rows], np.concatenate(singles)):
            return f"a row of {name!r} depends on the other rows"
        elif not _is_close(joined[0], joined[-1]):
            rows_differ = True
    return None if rows_differ else "made-up rows all give one result, which shows nothing"


def _unlike_rows(source: ModelSource, row_shapes: Mapping[str, Shape], count: int) -> Feed:
    """Each has another magnitude, since rows of the same noise have the same statistics."""
    shapes = {name: (count, *shape) for name, shape in row_shapes.items()}
    with synthetic_samples(source.inputs, shapes) as samples:
        feed = {name: np.array(values) for name, values in samples[0].items()}
    for name, values in feed.items():
        if values.dtype.kind == "f" and np.ptp(values) > 0:  # a mask of ones stays one
            gains = np.linspace(1, 0.25, count).reshape(-1, *[1] * (values.ndim - 1))
            feed[name] = (values * gains).astype(values.dtype)
    return feed


def _floats_behind_decisions(graph: Graph) -> list[gs.Tensor]:
    """A label or a mask can stay the same while the scores that decide it move."""
    found, seen, waiting = [], set(), [each for each in graph.outputs if not is_float(each)]
    while waiting:
        tensor = waiting.pop()
        if tensor.name in seen or not tensor.inputs:
            continue
        seen.add(tensor.name)
        if is_float(tensor):
            found.append(tensor)
        elif producer(tensor).op not in ("If", "Loop", "Scan"):  # their tensors may be a branch's
            waiting += producer(tensor).inputs
    return found


def _is_close(ours: Array, theirs: Array) -> bool:
    """A value near 0 is held to the usual magnitude. The largest could be a mask's -1e9."""
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    magnitudes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
    usual = float(np.median(magnitudes)) if magnitudes.size else 0.0
    return np.allclose(ours, theirs, rtol=_TOLERANCE, atol=_TOLERANCE * usual)
