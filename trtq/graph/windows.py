"""How the kernel of a ConvTranspose or a pool lies on each axis, however its attributes say so."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs


@dataclass(frozen=True)
class Window:
    """The full result is `stride * (size - 1) + reach + output_padding` long, and `pads` are what
    is cut off that."""

    taps: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    output_padding: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def kernel_of(node: gs.Node) -> list[int] | None:
    """Of a Conv or a ConvTranspose, if it is fixed."""
    kernel = node.attrs.get("kernel_shape") or list(node.inputs[1].shape or ())[2:]
    return kernel if kernel and all(isinstance(size, int) for size in kernel) else None


def transposed_windows(node: gs.Node) -> list[Window] | None:
    """None if they depend on a size that is not fixed."""
    attrs, kernel = node.attrs, kernel_of(node)
    if kernel is None:
        return None
    rank, mode = len(kernel), attrs.get("auto_pad", "NOTSET")
    pads = attrs.get("pads", [0] * 2 * rank) if mode == "NOTSET" else [0] * 2 * rank
    sizes, windows = list(node.inputs[0].shape or ())[2:], []
    for axis, taps in enumerate(kernel):
        window = Window(
            taps=taps,
            stride=attrs.get("strides", [1] * rank)[axis],
            dilation=attrs.get("dilations", [1] * rank)[axis],
            pads=(pads[axis], pads[rank + axis]),
            output_padding=attrs.get("output_padding", [0] * rank)[axis],
        )
        beyond = window.reach + window.output_padding - window.stride  # `stride * size`
        if "output_shape" in attrs:
            if not sizes or not isinstance(sizes[axis], int):
                return None
            wanted = attrs["output_shape"][axis - rank]
            cut = window.stride * sizes[axis] + beyond - wanted
            longer = replace(window, output_padding=window.output_padding + max(-cut, 0))
            window = _cut_by(longer, cut, mode)
        elif mode.startswith("SAME"):
            window = _cut_by(window, beyond, mode)
        windows.append(window)
    return windows


def _cut_by(window: Window, total: int, mode: str) -> Window:
    total = max(total, 0)
    start = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return replace(window, pads=(start, total - start))


def pads_for_floor_mode(pool: gs.Node) -> list[int] | None:
    """For a pool whose `ceil_mode` would start a window in the padding, which is then left out:
    the pads that give the same windows without that mode. None for any other."""
    attrs, sizes = pool.attrs, list(pool.inputs[0].shape or ())[2:]
    is_rounded_up = attrs.get("ceil_mode") and attrs.get("auto_pad", "NOTSET") == "NOTSET"
    if not is_rounded_up or not sizes or not all(isinstance(size, int) for size in sizes):
        return None
    rank = len(sizes)
    pads, leaves_one_out = list(attrs.get("pads", [0] * 2 * rank)), False
    for axis, size in enumerate(sizes):
        stride = attrs.get("strides", [1] * rank)[axis]
        reach = (attrs["kernel_shape"][axis] - 1) * attrs.get("dilations", [1] * rank)[axis] + 1
        room = size + pads[axis] + pads[rank + axis] - reach
        missing = -room % stride
        if missing and room + missing >= size + pads[axis]:
            leaves_one_out = True
        else:
            pads[rank + axis] += missing
    return pads if leaves_one_out else None
