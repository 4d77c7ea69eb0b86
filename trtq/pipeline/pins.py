"""The nodes that a table's model keeps out of INT8, in its metadata: a table cannot say that."""

from __future__ import annotations

import json
from collections.abc import Sequence

import msgspec

from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.source import ModelSource, metadata_of

_KEY = "trtq.float_nodes"
PINNED = "trtq left it in float when it made the model"


def stamp_pins(graph: Graph, nodes: Sequence[str]) -> None:
    """`graph` must have a header of its own."""
    entries = graph.header.metadata_props
    for each in [each for each in entries if each.key == _KEY]:
        entries.remove(each)
    if nodes:
        entries.add(key=_KEY, value=json.dumps(list(nodes)))


def pins_of(source: ModelSource) -> list[str]:
    try:
        return msgspec.json.decode(metadata_of(source).get(_KEY, "[]"), type=list[str])
    except msgspec.DecodeError as error:
        raise InputError(f"{source.name}: its {_KEY} is damaged: {error}.") from None
