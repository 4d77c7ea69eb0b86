"""A `torch.nn.Module` as a model: it is exported on the first sample."""

from __future__ import annotations

import inspect
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from trtq.errors import InputError, MachineError
from trtq.graph.signature import Array, Feed, TensorSpec
from trtq.options import DataOptions
from trtq.samples import objects
from trtq.samples.columns import Column, open_array_file
from trtq.samples.loading import find_samples, label_of, open_samples
from trtq.samples.readers import ARRAYS, IMAGES, TEXT, Reader
from trtq.samples.token_inputs import Role, roles_of
from trtq.system.progress import log

_Options = TypeVar("_Options", bound=DataOptions)
_ROWS = 2  # of the example; the exporter takes a size of 1 for a constant
_MOST_BYTES = 1 << 31


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def export_module(
    module: Any, data: Any, options: _Options
) -> tuple[onnx.ModelProto, Any, _Options]:
    """With the data and the options to go on with: an iterator is one sample further on, and a
    model of Transformers knows where its own processor is."""
    if data is None or (isinstance(data, str) and data == "synthetic"):
        raise InputError(
            "a torch.nn.Module is exported on its first sample, so it needs samples. Pass them as "
            "calib, or export it with torch.onnx.export."
        )
    parameters = _parameters(module)
    tokens = _inputs_for(TEXT, parameters)
    found = find_samples(data, tokens)
    if found.reader is ARRAYS:
        first, data = _first_item(data, found.files)
        example = _example_of(first, parameters, label_of(data))
    else:
        if options.preprocess is None and getattr(module, "name_or_path", None):
            options = replace(options, preprocess=module.name_or_path)
        plain = {name: getattr(options, name) for name in found.reader.options}
        inputs = _inputs_for(found.reader, parameters)
        with open_samples(data, inputs, DataOptions(samples=1, **plain)) as samples:
            example = {name: _rows_of(values) for name, values in samples[0].items()}
    return _export(module, example, parameters), data, options


def _parameters(module: Any) -> dict[str, bool]:
    """Those of `forward`, each with whether it is required."""
    found = inspect.signature(module.forward).parameters.values()
    named = [x for x in found if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    return {each.name: each.default is each.empty for each in named} or {"input": True}


def _inputs_for(reader: Reader, parameters: Mapping[str, bool]) -> list[TensorSpec]:
    first = next(iter(parameters))
    if reader is IMAGES:
        return [TensorSpec(first, np.dtype(np.float32), ("batch", 3, "height", "width"))]
    if reader is not TEXT:
        return [TensorSpec(first, np.dtype(np.float32), None)]
    specs = [TensorSpec(name, np.dtype(np.int64), ("batch", "length")) for name in parameters]
    usual = ("attention_mask", "token_type_ids")
    specs = [x for x in specs if x.name == first or parameters[x.name] or x.name in usual]
    return specs if roles_of(specs).get(first) is Role.TOKENS else specs[:1]


def _first_item(data: Any, files: Sequence[Path]) -> tuple[Any, Any]:
    """And what gives all the items from now on."""
    if files:
        with open_array_file(files[0]) as held:
            if isinstance(held, dict):
                return {name: _first_rows(each) for name, each in held.items()}, data
            return _first_rows(held), data
    if isinstance(data, (str, os.PathLike)):
        items = objects.items_in_file(Path(data))
    else:
        items = objects.items_of(data, label_of(data))
    for _, first in items:
        if isinstance(data, Iterator) or hasattr(data, "get_next"):
            return first, itertools.chain([first], (item for _, item in items))
        items.close()
        return first, data
    raise InputError(f"{label_of(data)} holds no samples. A generator may be used up.")


def _example_of(item: Any, parameters: Mapping[str, bool], where: str) -> Feed:
    required = [name for name, is_required in parameters.items() if is_required]
    names = required or [next(iter(parameters))]
    feed = objects.as_feed(item, [TensorSpec(x, np.dtype(np.float32), None) for x in names], where)
    if list(feed) == ["arr_0"]:
        feed = {names[0]: feed["arr_0"]}
    names = [name for name in parameters if name in feed and name != "labels"]
    if not names or set(required) - set(names):
        raise InputError(
            f"{where} holds {', '.join(map(repr, feed))}, and the module's forward() takes "
            f"{', '.join(map(repr, required or parameters))}. Name the arrays as it does."
        )
    return {name: _first_rows(objects.as_column(feed[name], name, where)) for name in names}


def _first_rows(column: Column) -> Array:
    shape = (min(column.shape[0], _ROWS), *column.shape[1:]) if column.shape else ()
    return _rows_of(next(column.pieces(shape, 1)).array)


def _rows_of(values: Array) -> Array:
    return np.resize(values, (_ROWS, *values.shape[1:])) if values.ndim else np.array(values)


def _export(module: Any, example: Feed, parameters: Mapping[str, bool]) -> onnx.ModelProto:
    torch, weights = sys.modules["torch"], list(module.parameters())
    if sum(each.numel() * each.element_size() for each in weights) >= _MOST_BYTES:
        raise InputError(
            "the module is over 2 GB. Export it with torch.onnx.export, and give the path."
        )
    like = next((each for each in weights if each.is_floating_point()), torch.zeros(()))
    tensors = {
        name: torch.tensor(x).to(like.device, like.dtype if x.dtype.kind == "f" else None)
        for name, x in example.items()
    }
    sizes: dict[str, Any] = {
        name: dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for name, x in example.items()
    }
    constants = {"use_cache": False} if "use_cache" in parameters else {}
    modes = {each: each.training for each in module.modules()}
    log.info("Exporting %s", type(module).__name__)
    try:
        program = torch.onnx.export(
            module.eval(),
            (),
            kwargs=tensors | constants,
            dynamic_shapes=sizes | dict.fromkeys(constants),
            input_names=list(example),
            dynamo=True,
            verbose=False,
        )
    except ImportError as error:
        raise MachineError(
            f"PyTorch's exporter lacks {error.name}. Install it with: pip install onnxscript"
        ) from error
    except Exception as error:  # the module's own code runs here
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in example.items())
        raise InputError(
            f"{type(module).__name__} cannot be exported on {shapes}: {cause.rstrip('.')}. Give "
            "samples whose axis 0 is the batch, or export it yourself with torch.onnx.export."
        ) from error
    finally:
        for each, is_training in modes.items():
            each.training = is_training
    return _with_a_named_batch(program.model_proto)


def _with_a_named_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter numbers its sizes, and --dims needs a name that can be known."""
    graph = model.graph
    firsts = (
        dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim[:1]
    )
    if symbols := set(firsts) - {""}:
        pattern = re.compile(rf"\b({'|'.join(map(re.escape, symbols))})\b")
        for value in (*graph.input, *graph.output, *graph.value_info):
            for dim in (dim for dim in value.type.tensor_type.shape.dim if dim.dim_param):
                dim.dim_param = pattern.sub("batch", dim.dim_param)
    return model
