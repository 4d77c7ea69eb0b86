"""Whether the arrays of a stored plan fit the nodes that they are for.

NumPy would broadcast many a wrong shape without a word, and give a wrong model.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, given
from trtq.graph.layers import Weighted, weighted
from trtq.graph.rotation import block_size
from trtq.graph.signature import Array, Shape
from trtq.plan.biases import channels_read, returning_bias
from trtq.plan.plan import Adjustment, Edit, EditKind, Pair
from trtq.plan.scales import NARROWING_STEPS
from trtq.plan.shifts import SHIFTING
from trtq.targets.formats import ROTATED

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Sum", "LayerNormalization", "RMSNormalization")


def check_recovery(graph: Graph, recovery: Iterable[Adjustment], origin: str) -> None:
    nodes, tensors = graph.by_name(), graph.all_tensors()
    for adjustment in recovery:
        problems = [
            _edit_problem(graph, e, nodes.get(e.node), adjustment) for e in adjustment.edits
        ]
        problems += [f"there is no tensor {t!r}" for t in adjustment.tensors if t not in tensors]
        if adjustment.layer is None and not adjustment.tensors:
            problems.append("it serves no layer and no tensor")
        own = [edit for edit in adjustment.edits if edit.kind is not EditKind.FOLD_ROTATION]
        if adjustment.layer and any(edit.node != adjustment.layer for edit in own):
            problems.append(f"it serves {adjustment.layer!r} and edits another node")
        for problem in filter(None, problems):
            raise InputError(
                f"{origin} has a {adjustment.technique!r} in its recovery that does not fit the "
                f"model: {problem}. Undo the edit, or make it anew with --calib."
            )


def check_pairs(graph: Graph, pairs: Iterable[Pair], origin: str) -> None:
    nodes = graph.by_name()
    for pair in pairs:
        tensor, axis = nodes[pair.node].inputs[pair.slot], pair.spec.axis
        if axis is None:
            fits = pair.scale.shape == ()
        else:
            has_axis = is_constant(tensor) and 0 <= axis < len(tensor.shape)
            fits = has_axis and pair.scale.shape == (tensor.shape[axis],)
        is_usable = pair.scale.dtype == np.float32 and pair.spec.block_size is None
        if not (fits and is_usable and tensor.name):
            raise InputError(
                f"{origin} has a scale of {pair.scale.dtype} {list(pair.scale.shape)} that does "
                f"not fit input {pair.slot} of {pair.node!r}. Undo the edit, or save it anew."
            )


def _edit_problem(graph: Graph, edit: Edit, node: gs.Node | None, within: Adjustment) -> str | None:
    if node is None:
        return f"there is no node {edit.node!r}"
    values, layer = edit.values, weighted(node)
    if edit.kind is EditKind.SCALE_INPUT:
        if not 0 <= edit.slot <= max(len(node.inputs) - 1, 2 if layer else 0):
            return f"{edit.node!r} has no input {edit.slot}"
        if edit.power not in (1, -1):
            return f"the power for {edit.node!r} is {edit.power}, not 1 or -1"
        is_gains = values.dtype.kind == "f" and values.size > 0 and values.min() > 0
        fits = is_gains and _can_scale(values.shape, node, edit.slot)
    elif edit.kind in SHIFTING:
        bias = returning_bias(graph, node, edit.slot)
        if bias is None or within.tensors != (node.inputs[edit.slot].name,):
            return f"{edit.node!r} cannot undo a shift of {', '.join(within.tensors)}"
        fits = values.dtype.kind == "f" and values.shape in ((1,), (channels_read(node, bias),))
    elif layer is None:
        return f"{edit.node!r} is not a layer with a weight"
    elif edit.kind is EditKind.SHIFT_OUTPUT:
        fits = values.dtype.kind == "f" and values.shape == (layer.output_channels,)
    elif edit.kind in (EditKind.CENTRE_TOKENS, EditKind.BALANCE_TOKENS):
        fits = values.dtype.kind == "f" and layer.is_plain and within.activations is not None
        fits = fits and values.shape == (layer.input_channels,)
        fits = fits and (edit.kind is EditKind.CENTRE_TOKENS or values.min() > 0)
    elif edit.kind is EditKind.FOLD_ROTATION:
        fits = layer.is_plain and _can_fold(values, layer, within)
    elif edit.kind is EditKind.NARROW_SCALES:
        is_in_range = values.dtype.kind == "i" and np.isin(values, range(NARROWING_STEPS)).all()
        fits = bool(is_in_range) and values.shape == _blocks_of(layer, within)
    elif edit.kind is EditKind.CHANGE_CODES_DEFLATED:  # its length shows once it is inflated
        fits = values.dtype == np.int8 and values.ndim == 1
    else:
        fits = values.dtype.kind == "i" and values.shape == tuple(layer.weight.shape)
    if fits:
        return None
    return f"{edit.node!r} cannot take these {values.dtype} {list(values.shape)} as its values"


def _can_fold(columns: Array, layer: Weighted, within: Adjustment) -> bool:
    sizes = [each.values.size for each in within.edits if each.kind is EditKind.BALANCE_TOKENS]
    if within.activations != ROTATED or columns.ndim != 2 or sizes != [columns.size]:
        return False
    are_outputs = columns.dtype.kind == "i" and np.isin(columns, range(layer.output_channels)).all()
    are_distinct = len(np.unique(columns)) == columns.size
    return bool(are_outputs and are_distinct and block_size(columns.shape[1]) == columns.shape[1])


def _blocks_of(layer: Weighted, adjustment: Adjustment) -> Shape | None:
    """The shape of the scales that `adjustment` was fitted to, if they are of blocks."""
    if (adjustment.block_size or 0) < 1 or layer.is_convolution or not layer.is_plain:
        return None
    sizes = enumerate(layer.weight.shape)
    return tuple(n if axis == layer.axis else n // adjustment.block_size for axis, n in sizes)


def _can_scale(gains: Shape, node: gs.Node, slot: int) -> bool:
    layer, tensor = weighted(node), given(node, slot)
    if layer is not None and slot == layer.slot:
        return _broadcasts(gains, layer.weight.shape)
    if sum(size > 1 for size in gains) > 1:  # anything else has one gain for each channel
        return False
    if layer is not None and slot == 2:
        return gains == (layer.output_channels,)
    if node.op in _BROADCASTING:  # a constant may be one number, which the gains spread
        tensor = node.outputs[0]
    return tensor is None or tensor.shape is None or _broadcasts(gains, tensor.shape)


def _broadcasts(gains: Shape, shape: Sequence[int | str]) -> bool:
    sizes = zip(reversed(gains), reversed(shape), strict=False)
    fit = all(gain in (1, size) or isinstance(size, str) for gain, size in sizes)
    return fit and len(gains) <= len(shape)
