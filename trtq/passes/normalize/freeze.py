"""--freeze: make inputs constants, and replace each If that they decide by its branch.

A value keeps the dynamic sizes that its input shares with another. With `ids[batch, seq]`, a frozen
`mask[batch, seq]` is expanded to the shape of `ids` at run time, so that its sum is still `seq`.
"""

from __future__ import annotations

import difflib
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.branches import SIDES, is_lifted, take_branch
from trtq.graph.constants import is_constant
from trtq.graph.convert import to_proto
from trtq.graph.ir import Graph
from trtq.graph.signature import Array, TensorSpec
from trtq.graph.source import FrozenInput, ModelSource
from trtq.graph.writer import Writer
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.normalize.lift_branches import lift_branches
from trtq.passes.normalize.load import load_as_is
from trtq.passes.normalize.name_nodes import name_nodes


def _frozen_inputs(source: ModelSource, values: Mapping[str, Any]) -> tuple[FrozenInput, ...]:
    specs = {spec.name: spec for spec in source.inputs}
    for name in values.keys() - specs.keys():
        close = difflib.get_close_matches(name, specs, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(specs)}."
        raise InputError(f"--freeze: the model has no input {name!r}. {hint}")
    if specs.keys() <= values.keys():
        raise InputError("--freeze would leave the model with no input.")
    others = [spec for spec in source.inputs if spec.name not in values]
    return tuple(_frozen_input(specs[name], values[name], others) for name in sorted(values))


def _frozen_input(spec: TensorSpec, given: Any, others: Sequence[TensorSpec]) -> FrozenInput:
    named_axes: dict[int | str, tuple[str, int]] = {}
    for other in others:
        for axis, size in enumerate(other.shape or ()):
            if isinstance(size, str) and size != "?":
                named_axes.setdefault(size, (other.name, axis))
    value, follows = _as_input(spec, given), {}
    for axis, size in enumerate(spec.shape or ()):
        if size in named_axes and value.shape[axis] == 1:
            follows[axis] = named_axes[size]
    return FrozenInput(spec, value, follows)


def freeze(source: ModelSource, given: Mapping[str, Any] | None) -> ModelSource:
    """The result is another model, with digests of its own."""
    if not given:
        return source
    frozen = _frozen_inputs(source, given)
    graph = load_as_is(source)
    name_nodes(graph)
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    graph.inputs = [tensor for tensor in graph.inputs if tensor.name not in given]
    for each in frozen:
        graph.replace(inputs[each.spec.name], _stand_in(graph, each, inputs))
    _take_decided_branches(graph.tidy())
    skeleton, weights = to_proto(graph)
    content, whole = (
        hashlib.sha256(json.dumps([digest, list(map(str, frozen))]).encode()).hexdigest()
        for digest in source.digests
    )
    return replace(
        source,
        digest=whole,
        content_digest=content,
        frozen=frozen,
        unfrozen=source,
        inputs=tuple(spec for spec in source.inputs if spec.name not in given),
        skeleton=skeleton,
        weights={name: weight.copy() for name, weight in weights.items()},
    )


def _stand_in(graph: Graph, frozen: FrozenInput, inputs: Mapping[str, gs.Variable]) -> gs.Tensor:
    name = frozen.spec.name
    if graph.is_output(inputs[name]):
        name = graph.fresh(name)
    if not frozen.follows:
        return gs.Constant(name, frozen.value)
    write = Writer(graph, f"{name}/frozen")
    repeats = [write.ints(1) for _ in frozen.value.shape]
    for axis, (other, other_axis) in frozen.follows.items():
        repeats[axis] = write("Gather", write("Shape", inputs[other]), write.ints(other_axis))
    op = "Expand" if graph.opset >= 8 else "Tile"  # which are the same on axes of size 1
    result = write(op, frozen.value, write("Concat", *repeats, axis=0))
    result.name = name
    return result


def _take_decided_branches(graph: Graph) -> None:
    """All are lifted, since a condition inside one branch may be decided too."""
    lift_branches(graph, lambda _: True)
    while True:
        fold_constants(graph, feeding=is_lifted)
        decided = [n for n in graph.nodes if is_lifted(n) and is_constant(n.inputs[0])]
        if not decided:
            return
        take_branch(graph, decided[-1], SIDES[not decided[-1].inputs[0].values.all()])


def _as_input(spec: TensorSpec, value: Any) -> Array:
    problem = InputError(f"--freeze: {value!r} is no value for {spec.name!r}, which is {spec}.")
    try:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            array = given.astype(spec.dtype)
    except (TypeError, ValueError, OverflowError):
        raise problem from None
    is_exact = spec.dtype.kind not in "iub" or np.array_equal(array, given)
    if given.dtype.kind not in "fiub" or not is_exact or not np.isfinite(array).all():
        raise problem
    if spec.accepts(array.shape):
        return array
    assert spec.shape is not None
    shape = [size if isinstance(size, int) else 1 for size in spec.shape]
    try:
        return np.array(np.broadcast_to(array, shape))
    except ValueError:
        raise problem from None
