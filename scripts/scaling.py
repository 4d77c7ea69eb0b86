#!/usr/bin/env python3
"""How `trtq quantize` scales with the samples, the depth, the width and the size of a model.

    python scripts/scaling.py [samples] [layers] [width] [size] [int4] [--lab LAB]

Makes its own models and data in the temporary folder, which needs 8 GB free. LAB, from
scripts/reference/setup, adds ResNet-50 on real photos to `samples`.
"""

from __future__ import annotations

import argparse
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from reference.processes import TRTQ, Cost, measure, print_table

RNG = np.random.default_rng(0)


def write_model(
    folder: Path, shape: Sequence[int], weights: Sequence[Sequence[int]], **attrs: object
) -> Path:
    """A chain of Conv or MatMul layers with ReLU, its weights written one by one to a side file."""
    nodes, constants, name = [], [], "x"
    with (folder / "weights.data").open("wb") as stream:
        for index, dims in enumerate(weights):
            is_conv = len(dims) == 4
            values = RNG.standard_normal(dims, np.float32)
            values *= np.sqrt(2 / (np.prod(dims[1:]) if is_conv else dims[0]))
            if len(weights) > 100:  # near the identity, so that a signal survives thousands
                values = values / 300 + np.eye(dims[0], dtype=np.float32).reshape(dims)
            tensor = TensorProto(name=f"w{index}", dims=dims, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            where = {"location": "weights.data", "offset": stream.tell(), "length": values.nbytes}
            for key, value in where.items():
                tensor.external_data.add(key=key, value=str(value))
            stream.write(values.tobytes())
            constants.append(tensor)
            op = "Conv" if is_conv else "MatMul"
            nodes.append(
                helper.make_node(op, [name, tensor.name], [f"y{index}"], f"l{index}", **attrs)
            )
            nodes.append(
                helper.make_node("Relu", [f"y{index}"], [name := f"z{index}"], f"r{index}")
            )
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * len(shape))
    graph = helper.make_graph(nodes, "chain", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def write_samples(path: Path, count: int, shape: Sequence[int]) -> Path:
    array = np.lib.format.open_memmap(
        npy := path.with_suffix(".npy"), "w+", np.float32, (count, *shape[1:])
    )
    offset = array.offset
    del array  # written by plain writes, so that this process stays smaller than those it measures
    with npy.open("r+b") as stream:
        stream.seek(offset)
        for _ in range(count):
            stream.write(RNG.standard_normal(shape, np.float32).tobytes())
    if path != npy:
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(npy, "x.npy")
        npy.unlink()
    return path


def quantize(model: Path, data: Path, *flags: str) -> Cost:
    return measure([*TRTQ, "quantize", model, "--calib", data, "-o", "out.onnx", *flags])


def ratios(label: str, small: Cost, large: Cost) -> list[object]:
    time, memory = large.seconds / small.seconds, large.gigabytes / small.gigabytes
    return [label, small, large, f"time {time:.1f}x, memory {memory:.2f}x"]


def samples(folder: Path) -> Iterator[list[object]]:
    shape = (1, 3, 256, 256)
    model = write_model(
        folder, shape, [(16, 3, 3, 3), (32, 16, 3, 3), (32, 32, 3, 3)], strides=[2, 2]
    )
    for suffix in ".npy", ".npz":
        data = [write_samples(folder / f"{n}{suffix}", n, shape) for n in (270, 2700)]
        yield ratios(
            f"270 and 2,700 samples (2.1 GB {suffix})", *(quantize(model, d) for d in data)
        )
        data[1].unlink()


def photos(folder: Path, lab: Path) -> list[object]:
    """The larger set is the calibration and evaluation photos, as they are and flipped."""
    resnet, many = lab / "models/resnet50", folder / "many.npy"
    with ProcessPoolExecutor(1) as pool:  # or each later child would start with its peak memory
        count = pool.submit(write_ten_times, resnet, many).result()
    costs = [quantize(resnet / "model.onnx", data) for data in (resnet / "calib.npz", many)]
    return ratios(f"ResNet-50 on {count:,} and {10 * count:,} photos", *costs)


def write_ten_times(folder: Path, path: Path) -> int:
    few, others = (np.load(folder / name)["pixels"] for name in ("calib.npz", "eval.npz"))
    every = np.concatenate([few, others])
    views = every, every[..., ::-1], every[..., ::-1, :], every[..., ::-1, ::-1]
    np.save(path, np.resize(np.concatenate(views), (10 * len(few), *few.shape[1:])))
    return len(few)


def layers(folder: Path) -> Iterator[list[object]]:
    shape = (1, 16, 8, 8)
    data, costs = write_samples(folder / "x.npy", 16, shape), []
    for depth in 500, 5000:
        model = write_model(folder, shape, [(16, 16, 1, 1)] * depth)
        costs.append([quantize(model, data, *flags) for flags in (["--fast"], [])])
    for label, pair in zip((", --fast", ""), zip(*costs, strict=True), strict=True):
        yield ratios(f"500 and 5,000 layers{label}", *pair)


def write_branches(folder: Path, shape: Sequence[int], count: int) -> Path:
    """So many convolutions of one input, joined by a Concat and read by one more."""
    channels, branches = shape[1], [f"branch{index}" for index in range(count)]
    sizes = dict.fromkeys(branches, channels) | {"last": channels * count}
    constants = [
        numpy_helper.from_array(
            RNG.standard_normal((channels, size, 1, 1), np.float32) / size**0.5, f"{name}/weight"
        )
        for name, size in sizes.items()
    ]
    nodes = [helper.make_node("Conv", ["x", f"{name}/weight"], [name]) for name in branches]
    nodes += [helper.make_node("Relu", [name], [f"{name}/relu"]) for name in branches]
    nodes.append(helper.make_node("Concat", [f"{name}/relu" for name in branches], ["all"], axis=1))
    nodes.append(helper.make_node("Conv", ["all", "last/weight"], ["y"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    graph = helper.make_graph(nodes, "branches", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def width(folder: Path) -> Iterator[list[object]]:
    shape = (1, 16, 8, 8)
    data = write_samples(folder / "x.npy", 16, shape)
    costs = [quantize(write_branches(folder, shape, count), data) for count in (100, 1000)]
    yield ratios("100 and 1,000 branches into one Concat", *costs)
    costs = []
    for channels in 200, 2000:
        shape = (1, 64, channels)
        model = write_model(folder, shape, [(channels, channels)] * 4)
        costs.append(quantize(model, write_samples(folder / "x.npy", 64, shape)))
    yield ratios("200 and 2,000 channels, so 100 times the weights", *costs)


def size(folder: Path) -> Iterator[list[object]]:
    shape = (1, 8, 4096)
    model, data = (
        write_model(folder, shape, [(4096, 4096)] * 45),
        write_samples(folder / "x.npy", 16, shape),
    )
    gigabytes = (folder / "weights.data").stat().st_size / 1e9
    cache = "--cache-dir", str(folder / "cache")
    cost = quantize(model, data, *cache)
    yield [
        f"A {gigabytes:.1f} GB model",
        "",
        cost,
        f"memory {cost.gigabytes / gigabytes:.2f}x its size",
    ]
    built = measure([*TRTQ, "build", model, "--int8", "-o", "out.engine", *cache])
    yield ["Its engine, from the cache", "", built, "built"]


def int4(folder: Path) -> Iterator[list[object]]:
    """Random weights have nothing for rounding to cancel, so the floor is off."""
    shape = (1, 64, 2048)
    model = write_model(folder, shape, [(2048, 2048)] * 128)
    gigabytes = (folder / "weights.data").stat().st_size / 1e9
    cost = quantize(model, write_samples(folder / "x.npy", 16, shape), "--int4", "--min-sqnr", "0")
    ratio = f"memory {cost.gigabytes / gigabytes:.2f}x its size"
    yield [f"A {gigabytes:.1f} GB model, --int4", "", cost, ratio]


def main() -> None:
    parts = {part.__name__: part for part in (samples, layers, width, size, int4)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--lab", type=lambda text: Path(text).resolve())
    arguments = parser.parse_args()
    rows: list[list[object]] = [["", "Small", "Large", "Ratio"]]
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            rows += parts[name](Path(folder))
            if name == "samples" and arguments.lab:
                rows.append(photos(Path(folder), arguments.lab))
    print_table(rows)


if __name__ == "__main__":
    main()
