"""Writing a graph, with its weights in a side file when they are too large for one message."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant, stored_bytes, stored_size
from trtq.graph.convert import declare_as_external, to_proto
from trtq.graph.ir import Graph
from trtq.graph.protos import onnx_type
from trtq.system import files
from trtq.system.threads import each_layer

INLINE_LIMIT_BYTES = 1 << 30  # half of protobuf's limit: every reader copies a message twice
_ALIGNMENT = 4096


def save_graph(graph: Graph, path: Path, keep: Collection[Path] = ()) -> list[Path]:
    """Write `graph` whole or not at all, and return its files. `keep` is never deleted.

    A side file is named for its content. An earlier model at `path` therefore stays whole until
    the one rename that replaces it, and its side file is deleted only afterwards.
    """
    model, weights = to_proto(graph)
    model.graph.input.extend(_shielded_constants(graph))
    size = sum(map(stored_size, weights.values()))
    if not files.is_device(path):
        files.require_space(path.parent, size + model.ByteSize(), path.name)
    earlier = _side_files(path)
    side = [_write_side_file(model, weights, path)] if size > INLINE_LIMIT_BYTES else []
    try:
        with files.staged(path) as partial, partial.open("wb") as stream:
            stream.write(_serialized(model, {} if side else weights))
    except BaseException:
        for file in set(side) - earlier:
            file.unlink()
        raise
    for file in earlier - set(side):
        if not any(file.resolve() == kept.resolve() for kept in keep):
            with contextlib.suppress(OSError):
                file.unlink()
    return [path, *side]


def _shielded_constants(graph: Graph) -> list[onnx.ValueInfoProto]:
    """Those that `lower/ort_defaults.py` declares as inputs: of a symbolic size, or in FP8."""
    tensors, found = graph.all_tensors(), []
    for value in graph.header.graph.input:
        kind = value.type.tensor_type
        is_open_ended = any(dim.dim_param for dim in kind.shape.dim)
        is_zero_point = kind.elem_type == onnx.TensorProto.FLOAT8E4M3FN and not kind.shape.dim
        if is_constant(tensors.get(value.name)) and (is_open_ended or is_zero_point):
            found.append(value)
    return found


def _serialized(model: onnx.ModelProto, weights: Mapping[str, gs.Constant]) -> bytes:
    contents = each_layer(stored_bytes, weights.values())
    for (name, weight), content in zip(weights.items(), contents, strict=True):
        model.graph.initializer.add(
            name=name,
            data_type=onnx_type(weight.dtype),
            dims=weight.shape,
            raw_data=content.tobytes(),
        )
    return model.SerializeToString()


def _side_files(path: Path) -> set[Path]:
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{12}}\.data")
    return {file for file in path.parent.glob("*.data") if pattern.fullmatch(file.name)}


def _write_side_file(
    model: onnx.ModelProto, weights: Mapping[str, gs.Constant], path: Path
) -> Path:
    digest, offsets = hashlib.sha256(), {}
    with files.scratch_beside(path) as partial:
        with partial.open("wb") as stream:
            for name, weight in weights.items():
                stream.write(bytes(-stream.tell() % _ALIGNMENT))
                offsets[name] = stream.tell()
                values = stored_bytes(weight)
                digest.update(values.data)
                stream.write(values.data)
        side = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
        files.publish(partial, side)
    for name, weight in weights.items():
        declare_as_external(
            model, weight, location=side.name, offset=offsets[name], length=stored_size(weight)
        )
    return side
