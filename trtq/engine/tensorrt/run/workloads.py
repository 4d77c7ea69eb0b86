"""What `bench` runs: for each engine, a profile and the shapes of its inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtq.engine.tensorrt.run.engine_file import EngineFile
from trtq.engine.tensorrt.run.execution import Execution
from trtq.errors import InputError
from trtq.graph.signature import Feed, Shape
from trtq.options import BenchOptions
from trtq.options.shapes import Dims, expand_dims, expand_patterns

_MOST_ELEMENTS = 2**31


@dataclass(frozen=True)
class Workload:
    """An input that `shapes` leaves out has the profile's opt shape. For a shape tensor whose
    bounds the engine does not tell, `shapes` has its values, as in trtexec."""

    execution: Execution
    profile: int
    shapes: dict[str, Shape]

    def random_feed(self) -> Feed:
        """Integers may be indices, so they are 0 or 1."""
        random, feed = np.random.default_rng(0), {}
        ranges = self.execution.profiles[self.profile]
        for spec in self.execution.inputs:
            fixed = tuple(size if isinstance(size, int) else -1 for size in spec.shape or ())
            if spec.name in self.execution.shape_tensors:
                feed[spec.name] = np.array(self._values(spec.name, fixed), spec.dtype).reshape(
                    fixed
                )
                continue
            shape = self.shapes.get(spec.name, ranges[spec.name].opt if spec.is_dynamic else fixed)
            if math.prod(shape) > _MOST_ELEMENTS:
                raise InputError(f"{spec.name!r} would be {list(shape)}, which is too large.")
            noise = random.random(shape, np.float32)
            values = noise < 0.5 if spec.dtype.kind in "biu" else 2 * noise - 1
            feed[spec.name] = np.asarray(values).astype(spec.dtype)
        return feed

    def _values(self, name: str, shape: Shape) -> Shape:
        ranges = self.execution.profiles[self.profile]
        values = ranges[name].opt if name in ranges else self.shapes.get(name, ())
        if len(values) != math.prod(shape):
            example = "x".join(["N"] * math.prod(shape))
            raise InputError(
                f"the values of input {name!r} are sizes, and TensorRT 8 does not tell those that "
                f"{self.execution.path} was built for. Give them, as in --shapes {name}:{example}."
            )
        return values


def rounds_of(
    plans: Sequence[EngineFile], executions: Sequence[Execution], options: BenchOptions
) -> list[list[Workload]]:
    """The workloads of one round are timed side by side."""
    inputs = [spec for execution in executions for spec in execution.inputs]
    shapes, known = expand_patterns(options.shapes or {}, inputs), {spec.name for spec in inputs}
    if unknown := sorted(set(shapes) - known):
        raise InputError(f"--shapes names {unknown}, and the inputs are {sorted(known)}.")
    for execution in executions:
        if (options.use_profile or 0) >= len(execution.profiles):
            raise InputError(
                f"--useProfile={options.use_profile}: the profiles of {execution.path} are "
                f"numbered from 0 to {len(execution.profiles) - 1}."
            )
    if not shapes and not options.dims and options.use_profile is None:
        return [
            [Workload(each, number, {}) for each in executions if number < len(each.profiles)]
            for number in range(max(len(each.profiles) for each in executions))
        ]
    return [
        [
            _workload(plan, execution, shapes, dims, options.use_profile)
            for plan, execution in zip(plans, executions, strict=True)
        ]
        for dims in options.dims or [{}]
    ]


def _workload(
    plan: EngineFile, execution: Execution, shapes: dict[str, Shape], dims: Dims, only: int | None
) -> Workload:
    """In the profile that takes what was asked, and whose opt shapes are nearest to it."""
    sizes = _sizes_by_axis(plan, dims)
    settled = execution.shape_tensors & execution.profiles[0].keys()
    own = {name: shape for name, shape in shapes.items() if name not in settled}
    fitting, refusals = [], []
    for number, profile in enumerate(execution.profiles):
        if only not in (None, number):
            continue
        named = {
            name: tuple(sizes[name].get(axis, size) for axis, size in enumerate(ranges.opt))
            for name, ranges in profile.items()
            if name in sizes
        }
        wanted = named | own
        try:
            execution.best_profile(wanted, number)
        except InputError as refusal:
            refusals.append(refusal)
            continue
        distance = sum(math.dist(profile[n].opt, wanted[n]) for n in wanted if n in profile)
        fitting.append((distance, number, wanted))
    if not fitting:
        others = " No other profile takes these shapes either." if len(refusals) > 1 else ""
        raise InputError(f"{refusals[0]}{others}")
    _, number, wanted = min(fitting, key=lambda each: each[:2])
    return Workload(execution, number, wanted)


def _sizes_by_axis(plan: EngineFile, dims: Dims) -> dict[str, dict[int, int]]:
    """Of a range, the opt size is timed."""
    if not dims:
        return {}
    if plan.dimensions is None:
        raise InputError(
            f"--dims: an engine does not keep the names of its dimensions, and {plan.path} has no "
            "report beside it that does. Use --shapes, or build it again with trtq."
        )
    names = {dim for shape in plan.dimensions.values() for dim in shape if isinstance(dim, str)}
    known = sorted(names - {"?"})
    dims = expand_dims(dims, known)
    if unknown := sorted(set(dims) - set(known)):
        raise InputError(f"--dims names {unknown}, and the dimensions of {plan.path} are {known}.")
    return {
        name: {axis: dims[str(dim)][1] for axis, dim in enumerate(shape) if dim in dims}
        for name, shape in plan.dimensions.items()
    }
