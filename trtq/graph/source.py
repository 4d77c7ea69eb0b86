"""Opening a user's model: validated, identified by its content, with external weights unread."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError
from onnx import TensorProto

from trtq.errors import InputError
from trtq.graph import protos
from trtq.graph.constants import LazyConstant
from trtq.graph.convert import LARGE_ELEMENTS
from trtq.graph.identity import WeightDigest, content_digest, digest_of_array, digest_of_range
from trtq.graph.model_files import find_model_file
from trtq.graph.signature import Array, Feed, TensorSpec
from trtq.graph.stored_tensors import (
    check_sparse_sizes,
    constant_value,
    dense,
    inline_values,
    numpy_dtype,
)
from trtq.system.files import as_path
from trtq.system.hub import HubAddress
from trtq.system.threads import each_layer, meanwhile

IN_MEMORY = "the model in memory"
MAX_NESTING = 24
MAX_ELEMENTS = 1 << 34


@dataclass(frozen=True)
class FrozenInput:
    """An input that --freeze removed. Along each axis in `follows`, `value` has a size of 1 and is
    repeated to the size of another input's axis."""

    spec: TensorSpec
    value: Array
    follows: Mapping[int, tuple[str, int]]

    def value_for(self, feed: Feed) -> Array:
        """At the shape that goes with the other inputs in `feed`."""
        shape = list(self.value.shape)
        for axis, (name, other_axis) in self.follows.items():
            shape[axis] = feed[name].shape[other_axis]
        return np.array(np.broadcast_to(self.value, shape))

    def __str__(self) -> str:
        """As the flag takes it."""
        return f"{self.spec.name}={json.dumps(self.value.tolist())}"


@dataclass(frozen=True)
class ModelSource:
    """`skeleton` is the model without `weights`. `files` are the model and its external data.

    `content_digest` is of the graph and the weights, however they are stored. `digest` is of the
    bytes of `files`, which is all that earlier releases knew a model by.
    """

    path: Path | None  # None for a model in memory
    files: tuple[Path, ...]
    digest: str
    content_digest: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    skeleton: onnx.ModelProto
    weights: dict[str, gs.Constant]
    frozen: tuple[FrozenInput, ...] = ()
    unfrozen: ModelSource | None = None  # the user's model, if --freeze made this one of it
    address: HubAddress | None = None  # if `path` is a copy of a file on the hub
    stem: str = "model"  # for the names of outputs

    @property
    def digests(self) -> tuple[str, str]:
        """A stored file that holds either one is for this model."""
        return self.content_digest, self.digest

    @property
    def name(self) -> str:
        """For messages and reports."""
        return IN_MEMORY if self.path is None else str(self.address or self.path)

    @property
    def folders(self) -> tuple[Path, ...]:
        """Where its tokenizer and processor files may lie. Repositories keep theirs above onnx/."""
        if self.path is None:
            return ()
        folder = self.path.parent
        return (folder, folder / os.pardir) if folder.absolute().name == "onnx" else (folder,)


def open_model(given: object, argument: str = "model") -> ModelSource:
    """`given` is a path, a folder, an `hf://` address, a file's bytes, a ModelProto or a
    GraphSurgeon graph. It is only read.

    A model in memory has the digest of the file that `onnx.save` would write, and its external
    data is looked for in the current folder.
    """
    if isinstance(given, (str, os.PathLike)):
        found = find_model_file(as_path(given, argument))
        path, address, name, folder = found.path, found.address, found.name, found.path.parent
        (model, digest), stem = _parse(_read(path), name), found.stem
        found.fetch_beside(_external_locations(model) if address else ())
    else:
        path, address, name, folder = None, None, IN_MEMORY, Path()
        (model, digest), stem = _parse(_serialized(given, argument), name), ModelSource.stem
    try:
        _check_nesting(model.graph, 0)
        check_sparse_sizes(model)
        _hoist_constants(model.graph)
        files: dict[Path, None] = {}
        weights, weight_digests = _take_weights(model, folder, files)
        content = content_digest(model, weight_digests)
        constants = set(weights) | {tensor.name for tensor in model.graph.initializer}
        inputs = tuple(_input_spec(v) for v in model.graph.input if v.name not in constants)
        for file in files:
            with file.open("rb") as stream:
                while block := stream.read(1 << 22):
                    digest.update(block)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    outputs = tuple(filter(None, map(protos.spec_of, model.graph.output)))
    skeleton = onnx.ModelProto.FromString(model.SerializeToString())  # frees the parsed weights
    read = tuple(files) if path is None else (path, *files)
    return ModelSource(
        path,
        read,
        digest.hexdigest(),
        content,
        inputs,
        outputs,
        skeleton,
        weights,
        address=address,
        stem=stem,
    )


def _serialized(given: object, argument: str) -> bytes:
    if isinstance(given, (bytes, bytearray, memoryview)):
        return bytes(given)
    if not isinstance(given, (onnx.ModelProto, gs.Graph)):
        raise InputError(
            f"{argument} must be a path, bytes, an onnx.ModelProto or a GraphSurgeon graph, not "
            f"{type(given).__name__}."
        )
    try:
        model = gs.export_onnx(given) if isinstance(given, gs.Graph) else given
        return bytes(model.SerializeToString())
    except Exception as error:  # GraphSurgeon's and protobuf's errors share no base class
        raise InputError(
            f"{IN_MEMORY} cannot be written as ONNX: {str(error)[:300]}. If it is over 2 GB, save "
            "it with external data and give the path."
        ) from None


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            could_be_an_id = len(path.parts) == 2 and not os.path.exists(path.parent)
            hint = f" For a model on the hub, write hf://{path}." if could_be_an_id else ""
            raise InputError(f"there is no model file {path}. Check the path.{hint}")
        if path.stat().st_size >= 1 << 31:
            raise InputError(
                f"{path} is not an ONNX model: those end at 2 GB. If it holds a model's external "
                "data, give the .onnx file beside it."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def _parse(content: bytes, name: str) -> tuple[onnx.ModelProto, hashlib._Hash]:
    with meanwhile(lambda: hashlib.sha256(content)) as digest:
        try:
            model = onnx.ModelProto.FromString(content)
        except (DecodeError, UnicodeDecodeError):
            model = onnx.ModelProto()
    if not model.graph.output or not (model.ir_version and model.opset_import):
        raise InputError(f"{name} is not a whole ONNX model: {_diagnose(content)}")
    return model, digest.result()


def _diagnose(content: bytes) -> str:
    if not content:
        return "the file is empty. Export or download it again."
    if content.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`."
    if content.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04")):
        return "it looks like a PyTorch checkpoint or an archive. Export it with torch.onnx.export."
    if content.startswith((b"ftrt", b"ptrt")):
        return "it is a TensorRT engine. Give the ONNX file that it was built from."
    if content.startswith(b"\x08"):
        return (
            f"it is truncated or damaged, or nests graphs deeper than {MAX_NESTING}. "
            "Export or download it again."
        )
    return "it is in some other format. Export the model to ONNX."


def _check_nesting(graph: onnx.GraphProto, depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"its subgraphs nest deeper than the limit of {MAX_NESTING}.")
    for node in graph.node:
        for inner in protos.subgraphs(node.attribute):
            _check_nesting(inner, depth + 1)


def _input_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    if (spec := protos.spec_of(value)) is None:
        raise InputError(f"input {value.name!r} is not a tensor, and TensorRT takes only tensors.")
    _element_count(value.name, [size for size in spec.shape or () if isinstance(size, int)])
    return spec


def _element_count(name: str, dims: list[int]) -> int:
    if any(size < 0 for size in dims) or math.prod(dims) > MAX_ELEMENTS:
        raise InputError(
            f"tensor {name!r} is declared as {dims}, outside the limit of {MAX_ELEMENTS:,} "
            "elements. Export the model again."
        )
    return math.prod(dims)


def _hoist_constants(graph: onnx.GraphProto) -> None:
    """Turn the main graph's Constant nodes and sparse initializers into initializers."""
    names = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.node))):
        tensor = constant_value(graph.node[index])
        if tensor is not None:
            tensor.name = graph.node[index].output[0]
            if tensor.name in names:  # runtimes disagree on which one counts
                raise InputError(
                    f"tensor {tensor.name!r} is defined twice. Export the model again."
                )
            names.add(tensor.name)
            graph.initializer.append(tensor)
            del graph.node[index]
    graph.initializer.extend(map(dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]


def _take_weights(
    model: onnx.ModelProto, folder: Path, files: dict[Path, None]
) -> tuple[dict[str, gs.Constant], dict[str, WeightDigest]]:
    """Move the main graph's large initializers out of `model`; inline all other external data."""
    weights, initializers = {}, model.graph.initializer
    digest_once = functools.cache(digest_of_range)  # tied weights share their bytes

    def taken() -> Iterator[tuple[gs.Constant, int, tuple[Path, int, int] | None]]:
        for index in reversed(range(len(initializers))):
            tensor = initializers[index]
            count = _element_count(tensor.name, list(tensor.dims))
            if count < LARGE_ELEMENTS or not protos.has_plain_bytes(numpy_dtype(tensor)):
                continue
            if tensor.data_location == TensorProto.EXTERNAL:
                place = _locate(tensor, folder, files)
                yield _external_constant(tensor, *place), tensor.data_type, place
            else:
                yield gs.Constant(tensor.name, inline_values(tensor)), tensor.data_type, None
            del initializers[index]

    def digested(
        job: tuple[gs.Constant, int, tuple[Path, int, int] | None],
    ) -> tuple[gs.Constant, WeightDigest]:
        weight, data_type, place = job
        values = digest_once(*place) if place else digest_of_array(weight.values)
        return weight, WeightDigest(data_type, tuple(weight.shape), values)

    digests = {}
    for weight, digest in each_layer(digested, taken()):
        weights[weight.name], digests[weight.name] = weight, digest
    for tensor in _remaining_tensors(model):
        _element_count(tensor.name, list(tensor.dims))
        if tensor.data_location == TensorProto.EXTERNAL:
            file, offset, length = _locate(tensor, folder, files)
            tensor.raw_data = np.fromfile(file, np.uint8, length, offset=offset).tobytes()
            tensor.ClearField("data_location")
            del tensor.external_data[:]
        inline_values(tensor)
    return weights, digests


def _remaining_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    function_nodes = [node for function in model.functions for node in function.node]
    roots = [model.graph, *(g for n in function_nodes for g in protos.subgraphs(n.attribute))]
    graphs = [graph for root in roots for graph in protos.all_graphs(root)]
    for graph in graphs:
        yield from graph.initializer
    for node in function_nodes + [node for graph in graphs for node in graph.node]:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _external_locations(model: onnx.ModelProto) -> set[str]:
    entries = (entry for tensor in _remaining_tensors(model) for entry in tensor.external_data)
    return {str(entry.value) for entry in entries if entry.key == "location"}


def _external_constant(tensor: TensorProto, file: Path, offset: int, length: int) -> gs.Constant:
    dtype, shape = numpy_dtype(tensor), tuple(tensor.dims)
    count = math.prod(shape)
    if length != count * dtype.itemsize:
        raise InputError(
            f"tensor {tensor.name!r} is declared as {list(shape)}, but {file} holds {length:,} "
            "bytes for it. Export the model again."
        )
    file = file.absolute()
    return LazyConstant(
        tensor.name,
        shape,
        dtype,
        lambda: np.fromfile(file, dtype, count, offset=offset).reshape(shape),
    )


def _locate(tensor: TensorProto, folder: Path, files: dict[Path, None]) -> tuple[Path, int, int]:
    """The file, offset and length of external data. The path is judged as written, so that a
    symlinked file works but no name can leave the model's folder."""
    where = {entry.key: entry.value for entry in tensor.external_data}
    location = where.get("location", "")
    relative = os.path.normpath(location.replace("\\", "/"))
    if PureWindowsPath(location).anchor or relative.split(os.sep)[0] == ".." or "\0" in location:
        raise InputError(
            f"the external data of {tensor.name!r} is at {location!r}, outside the model's folder. "
            "Save the model again with its data beside it."
        )
    file = folder / relative
    if not file.is_file():
        raise InputError(f"its external data file {file} is missing. Copy it beside the model.")
    size = file.stat().st_size
    try:
        offset = int(where.get("offset") or 0)
        whole = min(size - offset, math.prod(tensor.dims) * numpy_dtype(tensor).itemsize)
        length = int(where.get("length") or whole)
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or offset + length > size:
        raise InputError(
            f"its external data file {file} is truncated: {tensor.name!r} does not fit in its "
            f"{size:,} bytes. Copy or download it again."
        )
    files[file] = None
    return file, offset, length


def metadata_of(source: ModelSource) -> dict[str, str]:
    """Protobuf gives bytes for a string that is not UTF-8."""

    def text(value: str | bytes) -> str:
        return value if isinstance(value, str) else value.decode(errors="replace")

    return {text(each.key): text(each.value) for each in source.skeleton.metadata_props}
