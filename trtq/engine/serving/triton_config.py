"""The text of Triton's `config.pbtxt`, and what keeps Triton from loading an engine."""

from __future__ import annotations

from collections.abc import Sequence

from trtq.engine.tensorrt.compat import Backend
from trtq.graph.signature import Profile, covers, envelope
from trtq.options import BuildOptions
from trtq.results import EngineTensor

_TYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    **{name: name.upper() for name in ("bool", "int8", "uint8", "int32", "int64")},
}


def config_text(
    name: str,
    tensors: Sequence[EngineTensor],
    profile_count: int,
    batch: int,
    dla_core: int | None,
) -> str:
    """With a `batch` of 0 the shapes are whole, from which Triton knows not to join requests.
    With a larger one it would join them even if it were not told to."""
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {batch}"]
    for tensor in tensors:
        lines += ["input {" if tensor.is_input else "output {", f"  name: {_quoted(tensor.name)}"]
        lines.append(f"  data_type: TYPE_{_TYPES.get(tensor.dtype, 'INVALID')}")
        if tensor.shape is not None:  # else Triton takes the shape from the engine
            dims = [size or -1 for size in tensor.shape[1 if batch else 0 :]]  # it refuses a 0
            lines.append(f"  dims: {dims or [1]}")
            if not dims:
                lines.append("  reshape { shape: [] }")
        if tensor.is_shape_tensor:
            lines.append("  is_shape_tensor: true")
        lines.append("}")
    instance = []
    if profile_count > 1:  # unless they are named, Triton uses only the first
        numbers = ", ".join(f'"{number}"' for number in range(profile_count))
        instance.append(f"  profile: [{numbers}]")
    if dla_core is not None:
        instance.append(f"  secondary_devices {{ kind: KIND_NVDLA device_id: {dla_core} }}")
    if instance:
        lines += ["instance_group {", "  kind: KIND_GPU", *instance, "}"]
    if batch:
        lines.append("dynamic_batching {}")
    return "\n".join(lines) + "\n"


def load_problems(
    tensors: Sequence[EngineTensor], backend: Backend, options: BuildOptions
) -> list[str]:
    """Each is a whole message, with its remedy."""
    problems = []
    if backend.name == "rtx":
        problems.append(
            f"Triton cannot load this engine: it runs mainline TensorRT, and not {backend}. Build "
            "with --backend tensorrt, in the version of your Triton release."
        )
    for tensor in tensors:
        if tensor.shape == ():
            problems.append(
                f"Triton cannot load this engine: {tensor.name!r} is a scalar. Export it with "
                f"shape [1]{', or --freeze it' if tensor.is_input else ''}."
            )
        if tensor.dtype not in _TYPES:
            problems.append(
                f"Triton cannot load this engine: {tensor.name!r} is {tensor.dtype}, a type that "
                "it lacks. Export the model with a Cast there."
            )
    settings = ["version-compatible=true"] if options.version_compatible else []
    if options.plugins:
        settings.append(f"plugins='{';'.join(map(str, options.plugins))}'")
    for setting in settings:
        problems.append(
            "Triton loads this engine only if it is started with "
            f"--backend-config=tensorrt,{setting}."
        )
    return problems


def largest_batch(tensors: Sequence[EngineTensor], profiles: Sequence[Profile]) -> int:
    """As far as shapes tell. 0 unless the first axis of every tensor is open, and every batch that
    Triton could form has a profile."""
    if any(each.is_shape_tensor or not each.shape or each.shape[0] is not None for each in tensors):
        return 0
    widest = envelope(profiles)
    if any(each.name not in widest for each in tensors if each.is_input):
        return 0
    largest = min((shapes.max[0] for shapes in widest.values()), default=0)
    return largest if largest > 1 and _takes_every_batch(profiles, largest) else 0


def _takes_every_batch(profiles: Sequence[Profile], largest: int) -> bool:
    """Whether requests that each fit some profile still fit one when the batcher joins them."""

    def is_within(inner: Profile, outer: Profile) -> bool:
        return all(
            covers(outer[name], (outer[name].min[0], *shape[1:]))
            for name, shapes in inner.items()
            for shape in (shapes.min, shapes.max)
        )

    for profile in profiles:
        batches = []
        for other in (other for other in profiles if is_within(profile, other)):
            ranges = other.values()
            batches.append((max(x.min[0] for x in ranges), min(x.max[0] for x in ranges)))
        reached = 0
        for low, high in sorted(batches):
            reached = max(reached, high) if low <= reached + 1 else reached
        if reached < largest:
            return False
    return True


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    content = text.encode("utf-8", "replace")
    escaped = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in content)
    return f'"{"".join(escaped)}"'
