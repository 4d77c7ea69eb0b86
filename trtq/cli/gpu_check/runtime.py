"""Checks of copies, and of the shapes that an engine takes and gives."""

from __future__ import annotations

import numpy as np

import trtq
from trtq.cli.gpu_check import models
from trtq.cli.gpu_check.verdicts import Lacking, judge, needs_backend, needs_gpu
from trtq.engine.tensorrt.run.cuda_memory import Buffer, Gpu


def copies() -> str:
    needs_gpu()
    gpu, values = Gpu("this check"), models.noise(1 << 20)
    with gpu.current():
        stream, buffer = gpu.api.stream(), Buffer(gpu)
        buffer.reserve(values.nbytes)
        pinned = buffer.view(values.dtype, values.shape)
        pinned[:] = values
        buffer.upload(stream)
        stream.synchronize()
        pinned[:] = 0
        buffer.download(stream)
        stream.synchronize()
    differing = np.count_nonzero(pinned != values)
    return judge(
        not differing, f"{differing} of {values.size} values changed, through {gpu.api.library}"
    )


def profiles() -> str:
    """Only the second profile leaves a size open. Triton's config rests on the report's shapes
    being the engine's, and Ultralytics' header on a size that no profile varies being static."""
    needs_backend()
    dims = ["n=1,h=8,w=8", "n=2:3:4,h=8,w=8"]
    report = trtq.build(models.upscaler(), "profiles.engine", dims=dims, skip_inference=True)
    batches, right = (1, 4, 1, 2), 0
    with trtq.Engine("profiles.engine") as engine:
        shapes = {spec.name: spec.shape for spec in (*engine.inputs, *engine.outputs)}
        for batch in batches:
            x = np.arange(batch * 256, dtype=np.float32).reshape(batch, 4, 8, 8)
            wanted = x.reshape(batch, 2, 2, 8, 8).transpose(0, 3, 1, 4, 2).reshape(-1, 1, 16, 16)
            right += np.array_equal(engine({"x": x})["y"], wanted)
    reported = {
        tensor.name: tuple("?" if size is None else size for size in tensor.shape or ())
        for tensor in (report.engine.tensors if report.engine else ())
    }
    pairs = zip(reported["y"], shapes["y"] or (), strict=True)  # Triton takes an open size for any
    agrees = reported["x"] == shapes["x"] and all("?" in {a, b} or a == b for a, b in pairs)
    return judge(
        right == len(batches) and agrees,
        f"{right} of {len(batches)} feeds right across two profiles; the engine has {shapes}, "
        f"and the report {reported}",
    )


def shape_tensors() -> str:
    needs_backend()
    x, size = models.noise(12), (3, 4)
    feed = {"x": x, "size": np.array(size)}
    trtq.build(models.reshaper(), "reshaper.engine", calib=[feed], skip_inference=True)
    with trtq.Engine("reshaper.engine") as engine:
        bounds, y = engine.profiles[0].get("size"), engine(feed)["y"]
    told = bounds.opt if bounds else None
    return judge(
        told == size and np.array_equal(y, x.reshape(size)),
        f"built for the sizes {size}, it tells {told} and reshapes to {y.shape}",
    )


def data_dependent_shapes() -> str:
    backend = needs_backend()
    if backend.name == "rtx":
        raise Lacking(f"{backend} does not read NonZero")
    trtq.build(models.finder(), "finder.engine", skip_inference=True)
    inputs = (np.eye(2, 3), np.ones((2, 3)), np.zeros((2, 3)))
    with trtq.Engine("finder.engine") as engine:
        right = sum(np.array_equal(engine({"x": x})["y"], np.nonzero(x)) for x in inputs)
    return judge(right == len(inputs), f"NonZero is right on {right} of {len(inputs)} inputs")
