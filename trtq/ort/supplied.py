"""Custom operators that the user supplies: ONNX Runtime libraries, and Python functions.

They hold for every session that is opened while a command runs, as a loaded plugin would.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime as ort
from onnx import helper, numpy_helper

from trtq.errors import InputError
from trtq.graph.ir import NOTES, is_custom
from trtq.graph.signature import Feed


@dataclass(frozen=True)
class SuppliedOperators:
    libraries: Sequence[Path] = ()
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # by operator


_supplied: contextvars.ContextVar[SuppliedOperators] = contextvars.ContextVar("supplied")


@contextlib.contextmanager
def supplying(operators: SuppliedOperators) -> Iterator[None]:
    token = _supplied.set(operators)
    try:
        register_libraries(ort.SessionOptions())  # a bad one is refused at once
        yield
    finally:
        _supplied.reset(token)


def _current() -> SuppliedOperators:
    return _supplied.get(SuppliedOperators())


def register_libraries(options: Any) -> None:
    for path in _current().libraries:
        try:
            options.register_custom_ops_library(os.path.abspath(path))
        except Exception as error:  # its errors share no base class
            raise InputError(
                f"--custom-ops {path} is no custom-op library of ONNX Runtime: {error} A plugin "
                "for TensorRT goes in --plugins."
            ) from None


def is_in_a_library(domain: str, op: str) -> bool:
    libraries = tuple(_current().libraries)
    return bool(libraries) and _is_registered(domain, op, libraries)


@functools.cache
def _is_registered(domain: str, op: str, libraries: tuple[Path, ...]) -> bool:
    """ONNX Runtime cannot list a library's operators, but says when it does not know one."""
    node = helper.make_node(op, [], ["y"], domain=domain)
    graph = helper.make_graph([node], "probe", [], [onnx.ValueInfoProto(name="y")])
    opsets = [helper.make_opsetid(name, version) for name, version in {domain: 1, "": 17}.items()]
    model, options = (
        helper.make_model(graph, opset_imports=opsets, ir_version=8),
        ort.SessionOptions(),
    )
    options.log_severity_level = 4
    register_libraries(options)
    try:
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        return "not a registered" not in str(error) and "No Op registered" not in str(error)
    return True


def is_supplied(node: gs.Node) -> bool:
    if not is_custom(node) or onnx.defs.has(node.op, node.domain or ""):
        return False
    return function_for(node) is not None or is_in_a_library(node.domain or "", node.op)


def function_for(node: gs.Node) -> Callable[..., Any] | None:
    return _current().functions.get(node.op) if is_custom(node) else None


class PythonOperator:
    """Calls `function(*inputs, **attributes)` for `node`. An omitted input is None.

    A result has the type that the model declares, or else that of the first input.
    """

    def __init__(self, node: gs.Node, function: Callable[..., Any]) -> None:
        self._function, self._label = function, f"your {node.op}(), for node {node.name!r},"
        self._inputs = [t.values if isinstance(t, gs.Constant) else t.name for t in node.inputs]
        self._attributes = {k: _plain(value) for k, value in node.attrs.items() if k != NOTES}
        usual = next((t.dtype for t in node.inputs if t.dtype is not None), np.float32)
        for tensor in node.outputs:
            tensor.dtype = np.dtype(usual) if tensor.dtype is None else tensor.dtype
        self._outputs = [(tensor.name, tensor.dtype) for tensor in node.outputs]

    def __call__(self, values: Feed) -> Feed:
        inputs = [values.get(x) if isinstance(x, str) else x for x in self._inputs]
        try:
            returned = self._function(*inputs, **self._attributes)
            results = returned if isinstance(returned, (tuple, list)) else [returned]
            return {
                name: np.asarray(result).astype(dtype, casting="same_kind")
                for (name, dtype), result in zip(self._outputs, results, strict=True)
            }
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{self._label} must return {len(self._outputs)} arrays, but it ended with "
                f"{type(error).__name__}: {error}"
            ) from error


def _plain(value: Any) -> Any:
    if not isinstance(value, onnx.AttributeProto):
        return value
    value = helper.get_attribute_value(value)
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
