"""ONNX Runtime, set up for our purposes, and its errors in the user's terms."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state

from trtq.errors import InputError, MachineError, TrtqError
from trtq.graph.signature import Array, Feed
from trtq.ort.bfloat16 import is_bf16_array
from trtq.ort.supplied import register_libraries
from trtq.system.progress import log

_CUDA = "CUDAExecutionProvider"
_CUDA_REMEDY = (
    "Run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu` on a "
    "machine with an NVIDIA GPU, or drop --device cuda. `trtq doctor` says what is missing."
)


class RunError(InputError):
    """ONNX Runtime could not load or run a model."""


class LoadError(RunError):
    """It could not load it, whatever the data."""


def require_device(device: str) -> None:
    """Fail now, and not after loading the data, if `device` cannot run a model."""
    if device == "cuda":
        if _CUDA not in ort.get_available_providers():
            raise MachineError(f"--device cuda: ONNX Runtime has no CUDA provider. {_CUDA_REMEDY}")
        text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Abs(x)}'
        try:
            session = open_session(onnx.parser.parse_model(text), device=device)
            run_session(session, {"x": np.ones(1, np.float32)})
        except RunError as error:
            raise MachineError(f"--device cuda does not work: {error} {_CUDA_REMEDY}") from None


def open_session(
    model: onnx.ModelProto,
    external: Mapping[str, Array] | None = None,
    *,
    device: str = "cpu",
    fuse: bool = False,
    threads: int = 1,
    pool: bool = True,
) -> Any:
    """Nodes run in the order given. Without `fuse`, each means exactly what it says.

    With `pool`, the session keeps its memory between runs.
    """
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = pool
    options.enable_mem_pattern = False
    options.use_deterministic_compute = True
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    register_libraries(options)
    if not fuse:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    values = [_as_value(array) for array in (external or {}).values()]
    if external:
        options.add_external_initializers(list(external), values)
    providers: list[Any] = ["CPUExecutionProvider"]
    if device == "cuda":
        ort.preload_dlls()
        providers = [(_CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})]
    try:
        session = ort.InferenceSession(
            model.SerializeToString(), options, providers=providers, enable_fallback=0
        )
    except Exception as error:  # its errors share no base class
        if not fuse:
            raise _explain(error, LoadError) from None
        log.debug("ONNX Runtime's fusions failed, so it runs without them: %s", error)
        return open_session(model, external, device=device, threads=threads, pool=pool)
    if device == "cuda" and _CUDA not in session.get_providers():
        raise MachineError(f"--device cuda: the CUDA provider did not start. {_CUDA_REMEDY}")
    return session


def element_type(declared: str) -> np.dtype[Any]:
    """Of a session's `tensor(float)`."""
    code = onnx.TensorProto.DataType.Value(declared.removeprefix("tensor(")[:-1].upper())
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def run_session(session: Any, feed: Feed) -> list[Array]:
    given = {name: _as_value(x) if is_bf16_array(x) else x for name, x in feed.items()}
    try:
        return list(session.run(None, given))
    except Exception as error:
        raise _explain(error) from None


def run_bound(session: Any, feed: Feed, places: Mapping[str, str]) -> Any:
    """The binding that holds the outputs in `places`, each on the device that is given there."""
    binding = session.io_binding()
    try:
        for name, array in feed.items():
            binding.bind_cpu_input(name, np.asarray(array, order="C"))
        for name, device in places.items():
            binding.bind_output(name, device)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
    except Exception as error:
        raise _explain(error) from None
    return binding


def _as_value(array: Array) -> Any:
    """It shares the array's memory. ONNX Runtime takes BF16 only as bits."""
    if not is_bf16_array(array):
        return ort.OrtValue.ortvalue_from_numpy(array)
    bits = np.asarray(array, order="C").view(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)


def evaluate_once(model: onnx.ModelProto, feed: Feed) -> list[Array]:
    """The outputs of a small model, or nothing if ONNX Runtime cannot give them as arrays."""
    feed = {name: np.asarray(array, order="C") for name, array in feed.items()}
    try:
        results = run_session(open_session(model), feed)
    except RunError:
        return []
    return results if all(isinstance(r, np.ndarray) and r.dtype != object for r in results) else []


def _explain(error: Exception, kind: type[RunError] = RunError) -> TrtqError:
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate|out of mem", text):
        return MachineError(
            "ONNX Runtime ran out of memory. Use smaller samples or a smaller batch."
        )
    text = re.sub(
        r"\S+\.(?:cc|h|cpp):\d+ (?:.*?onnxruntime::\S+\(.*?\)(?: const)?(?: \[with .*?\])? )?",
        "",
        text,
    )
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message:",
        r"node '\2' (\1):",
        text,
    )
    return kind(" ".join(text.split())[:600].rstrip(".") + ".")


def has_operator(domain: str, op: str) -> bool:
    domain = "" if domain == "ai.onnx" else domain
    standard = domain in ("", "ai.onnx.ml") and onnx.defs.has(op, domain)
    kernels = onnxruntime_pybind11_state.get_all_opkernel_def
    return standard or any((k.domain, k.op_name) == (domain, op) for k in kernels())
