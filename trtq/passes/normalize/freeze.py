"""--freeze: make inputs constants, and replace each If that they decide by its branch."""

from __future__ import annotations

import difflib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.branches import SIDES, is_lifted, take_branch
from trtq.graph.constants import is_constant
from trtq.graph.convert import to_proto
from trtq.graph.ir import Graph
from trtq.graph.signature import Array, Feed, TensorSpec
from trtq.graph.source import ModelSource
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.normalize.lift_branches import lift_branches
from trtq.passes.normalize.load import load_as_is
from trtq.passes.normalize.name_nodes import name_nodes


def _frozen_values(source: ModelSource, values: Mapping[str, Any]) -> Feed:
    """Each in its input's type and shape."""
    specs = {spec.name: spec for spec in source.inputs}
    for name in values.keys() - specs.keys():
        close = difflib.get_close_matches(name, specs, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(specs)}."
        raise InputError(f"--freeze: the model has no input {name!r}. {hint}")
    if specs.keys() <= values.keys():
        raise InputError("--freeze would leave the model with no input.")
    return {name: _as_input(specs[name], values[name]) for name in sorted(values)}


def freeze(source: ModelSource, given: Mapping[str, Any] | None) -> ModelSource:
    """The result is another model, with digests of its own."""
    if not given:
        return source
    values = _frozen_values(source, given)
    graph = load_as_is(source)
    name_nodes(graph)
    for tensor in [tensor for tensor in graph.inputs if tensor.name in values]:
        graph.inputs = [each for each in graph.inputs if each is not tensor]
        name = graph.fresh(tensor.name) if graph.is_output(tensor) else tensor.name
        graph.replace(tensor, gs.Constant(name, values[tensor.name]))
    _take_decided_branches(graph.tidy())
    skeleton, weights = to_proto(graph)
    frozen = tuple(f"{name}={json.dumps(value.tolist())}" for name, value in values.items())
    content, whole = (
        hashlib.sha256(json.dumps([digest, frozen]).encode()).hexdigest()
        for digest in source.digests
    )
    return replace(
        source,
        digest=whole,
        content_digest=content,
        frozen=frozen,
        inputs=tuple(spec for spec in source.inputs if spec.name not in values),
        skeleton=skeleton,
        weights={name: weight.copy() for name, weight in weights.items()},
    )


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
