"""A OneHot or a ScatterND that decides a shape, in operators that TensorRT lets do so.

PyTorch exports `repeat_interleave` with the first, and an assignment to a list of sizes with the
second. In both the places are fixed and only the values are computed, so each is a Gather.
"""

from __future__ import annotations

import math

import numpy as np

from trtq.graph.known_values import known_values
from trtq.graph.types import static_shapes
from trtq.passes.lower.rewriter import Rewriter


def gather_sizes(write: Rewriter) -> bool:
    return _one_hot(write) if write.node.op == "OneHot" else _scatter(write)


def _one_hot(write: Rewriter) -> bool:
    indices, depth, values = write.node.inputs
    known = known_values(write.graph, [indices, depth])
    if depth.name not in known or indices.shape is None:
        return False
    count = int(known[depth.name].item())
    rank = len(indices.shape) + 1
    axis = write.node.attrs.get("axis", -1) % rank
    classes = np.arange(count).reshape(-1, *[1] * (rank - 1 - axis))
    if indices.name in known:
        chosen = np.expand_dims(known[indices.name].astype(np.int64), axis)
        is_hot = write.tensor(((chosen == classes) | (chosen == classes - count)).astype(np.int64))
    else:
        chosen = write("Unsqueeze", write.cast(indices, np.int64), write.ints(axis))
        matches = write(
            "Or", *(write("Equal", chosen, each) for each in (classes, classes - count))
        )
        is_hot = write("Where", matches, 1, 0)
    write.become("Gather", values, is_hot)
    return True


def _scatter(write: Rewriter) -> bool:
    data, indices, updates = write.node.inputs
    places = known_values(write.graph, [indices]).get(indices.name)
    shape = static_shapes(write.graph).get(data.name)
    if places is None or shape is None or write.node.attrs.get("reduction", "none") != "none":
        return False
    sizes = np.array(shape[: places.shape[-1]])
    if ((places < -sizes) | (places >= sizes)).any():
        return False
    picks = np.arange(math.prod(shape)).reshape(shape)
    targets = tuple(np.moveaxis(places, -1, 0))
    replaced = picks[targets]
    picks[targets] = picks.size + np.arange(replaced.size).reshape(replaced.shape)
    flat = [write("Reshape", tensor, write.ints(-1)) for tensor in (data, updates)]
    write.become("Gather", write("Concat", *flat, axis=0), picks)
    return True
