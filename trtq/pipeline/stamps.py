"""What a written model says of its own plan, in its metadata, for when trtq reads it again."""

from __future__ import annotations

import copy
import json
from dataclasses import replace

import msgspec

from trtq.errors import InputError
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph
from trtq.graph.source import ModelSource, metadata_of
from trtq.plan.plan import Plan

_SCALES_KEY, _MADE_UP = "trtq.scales", "synthetic"
_FLOAT_LAYERS_KEY = "trtq.float_layers"


def stamp(graph: Graph, source: Graph, plan: Plan) -> None:
    """`graph` is what `plan` made of `source`."""
    is_open = plan.method == "model" and not plan.groups  # samples may yet quantize the rest
    weighted = {node.name for node in source.nodes if any(map(is_constant, node.inputs[:2]))}
    floats = [
        name
        for name, each in plan.layers.items()
        if name in weighted and not (each.is_quantized or each.kept_format)
        if each.pinned or not is_open
    ]
    stamps = {}
    if floats and plan.quantized_layers and not plan.format.is_for_weights_alone:
        stamps[_FLOAT_LAYERS_KEY] = json.dumps(floats)
    if plan.made_up:
        stamps[_SCALES_KEY] = _MADE_UP
    graph.header = copy.deepcopy(graph.header)
    entries = graph.header.metadata_props
    for each in [each for each in entries if each.key in (_SCALES_KEY, _FLOAT_LAYERS_KEY)]:
        entries.remove(each)
    for key, value in stamps.items():
        entries.add(key=key, value=value)


def has_made_up_scales(source: ModelSource) -> bool:
    return metadata_of(source).get(_SCALES_KEY) == _MADE_UP


def with_stamps_of(source: ModelSource, plan: Plan) -> Plan:
    """`plan` holds the Q/DQ of `source`. Of its float layers, those that trtq chose are pinned."""
    try:
        text = metadata_of(source).get(_FLOAT_LAYERS_KEY, "[]")
        listed = msgspec.json.decode(text, type=set[str])
    except msgspec.DecodeError as error:
        raise InputError(f"{source.name}: its {_FLOAT_LAYERS_KEY} is damaged: {error}.") from None
    layers = {}
    for name, each in plan.layers.items():
        if not (each.is_quantized or each.kept_format):
            is_chosen = name in listed
            reason = "trtq left it in float when it made the model" if is_chosen else each.reason
            layers[name] = replace(each, pinned=is_chosen, reason=reason)
    return replace(plan.with_layers(layers), made_up=has_made_up_scales(source))
