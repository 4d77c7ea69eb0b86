"""The optimization profiles of a run, checked against the model before any long work."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence

from trtq.errors import InputError, MachineError
from trtq.graph.convert import nested
from trtq.graph.ir import Graph
from trtq.graph.signature import (
    ENDS,
    Profile,
    Shape,
    TensorSpec,
    covers,
    declared_shapes,
    shapes_at,
)
from trtq.graph.source import MAX_ELEMENTS
from trtq.options.shape_lines import describe_shapes
from trtq.options.shapes import MAX_SIZE, ProfileFlags
from trtq.ort.session import Session
from trtq.passes.checks.shape_trace import Misfit, ShapeTracer
from trtq.pipeline.model import Model
from trtq.samples.joint_shapes import fit_together
from trtq.samples.profile import draft_profile, shapes_to_fill_in, with_names
from trtq.samples.synthetic import synthetic_samples
from trtq.system.progress import warn

_MOST_ELEMENTS_TO_RUN = 1 << 27  # in all tensors together, which is at most 1 GiB


def choose_profiles(
    model: Model,
    asked: Sequence[ProfileFlags],
    seen: Profile,
    *,
    has_samples: bool,
    image_size: Shape | None = None,
    phases: Sequence[Profile] = (),
) -> tuple[Profile, ...]:
    """One for each of `asked`, or none if the model's inputs are static.

    `seen` are the shapes of the samples, or without `has_samples` those that the cache remembers.
    Where nothing is asked, each of a decoder's `phases` gets a profile.
    """
    inputs = model.source.inputs
    named = [with_names(flags, inputs) for flags in asked]
    for flags in named:
        _warn_of_overruled_shapes(flags)
    if not any(spec.is_dynamic for spec in inputs):
        if len(named) > 1:
            warn(f"the inputs of {model.source.name} are static, so the engine has one profile.")
        return ()
    if phases and not any(named):
        return tuple(
            _ProfileChooser(model, phase, has_samples).choose(
                named[0], None, f" of profile {number}"
            )
            for number, phase in enumerate(phases)
        )
    chooser = _ProfileChooser(model, seen, has_samples)
    profiles = []
    for number, flags in enumerate(named):
        where = f" of profile {number}" if len(named) > 1 else ""
        profiles.append(chooser.choose(flags, image_size, where))
    return tuple(profiles)


def _warn_of_overruled_shapes(flags: ProfileFlags) -> None:
    for name, shape in flags.shapes.items():
        if flags.opt_shapes.get(name, shape) != shape:
            warn(
                f"--shapes is not used for {name!r}, since --opt-shapes gives its shape too. "
                "`trtq bench --shapes` times an engine at other shapes."
            )
            return


def _is_usable(spec: TensorSpec, seen: Profile) -> bool:
    """An edited cache entry may hold anything."""
    shapes = seen.get(spec.name)
    if shapes is None or not spec.is_dynamic or not all(map(spec.accepts, shapes)):
        return False
    is_rising = len(shapes.max) == len(shapes.min) and covers(shapes, shapes.opt)
    return is_rising and all(0 <= size <= MAX_SIZE for shape in shapes for size in shape)


class _ProfileChooser:
    def __init__(self, model: Model, seen: Profile, has_samples: bool) -> None:
        self._model, self._inputs = model, model.source.inputs
        seen = {spec.name: seen[spec.name] for spec in self._inputs if _is_usable(spec, seen)}
        self._seen, self._sample = seen, shapes_at(seen, 1)
        self._has_samples = has_samples
        self._misfits: dict[tuple[Shape, ...], Misfit | None] = {}

    def choose(self, flags: ProfileFlags, image_size: Shape | None, where: str) -> Profile:
        draft = draft_profile(self._inputs, flags, self._seen, image_size)
        profile = draft.profile
        self._require_sane(profile, where)
        self._require_one_size_a_name(flags, where)
        if self._seen and not any(self._misfit(shapes_at(profile, end)) for end in range(3)):
            return profile
        if self._misjudges_the_sample:
            return profile
        profile = fit_together(self._inputs, draft, self._seen, self._reach)
        for end in (1, 0, 2):
            shapes = shapes_at(profile, end)
            misfit = self._misfit(shapes)
            if misfit is not None and not self._runs_after_all(shapes, misfit):
                raise self._refusal(flags, shapes, f"the {ENDS[end]} shapes{where}", misfit)
        if not flags:
            self._warn_of_samples_left_out(profile)
        return profile

    @functools.cached_property
    def _graph(self) -> Graph:
        """With branches in their bodies, since no one run must suit both."""
        return nested(self._model.standard)

    @functools.cached_property
    def _tracer(self) -> ShapeTracer:
        return ShapeTracer(self._graph)

    def _misfit(self, shapes: Mapping[str, Shape]) -> Misfit | None:
        key = tuple(shapes.values())
        if key not in self._misfits:
            self._misfits[key] = self._tracer.misfit(shapes)
        return self._misfits[key]

    def _reach(self, shapes: Mapping[str, Shape]) -> int | None:
        misfit = self._misfit(shapes)
        return None if misfit is None else misfit.position

    @functools.cached_property
    def _misjudges_the_sample(self) -> bool:
        """If so, either inference is wrong for this model, or the samples are, which their first
        run will say. An early cache entry's opt shapes need not be any sample's."""
        is_whole = len(self._sample) == sum(spec.is_dynamic for spec in self._inputs)
        misfit = self._misfit(self._sample) if is_whole else None
        if misfit is None:
            return False
        return self._has_samples or self._runs_after_all(self._sample, misfit)

    def _runs_after_all(self, shapes: Mapping[str, Shape], misfit: Misfit) -> bool:
        """ONNX Runtime has the last word, on the model up to that node, if that is small."""
        if misfit.elements > _MOST_ELEMENTS_TO_RUN:
            return False
        graph = self._graph.clone()
        graph.outputs = [each for each in graph.nodes[misfit.position].outputs if each.name]
        with (
            contextlib.suppress(InputError, MachineError),
            synthetic_samples(self._inputs, shapes) as samples,
        ):
            Session(graph.tidy(), once=True)(samples[0])
            return True
        return False

    def _require_sane(self, profile: Profile, where: str) -> None:
        for name, shapes in profile.items():
            if math.prod(shapes.max) > MAX_ELEMENTS:
                raise InputError(
                    f"the max shapes{where} make {name!r} {list(shapes.max)}, over the limit of "
                    f"{MAX_ELEMENTS:,} elements. Give smaller ones."
                )

    def _require_one_size_a_name(self, flags: ProfileFlags, where: str) -> None:
        """Whatever the model would take, the builder refuses opt sizes that differ, but for 1."""
        sizes: dict[int | str, tuple[int, str]] = {}
        for spec in self._inputs:
            for dim, size in zip(spec.shape or (), flags.ends[1].get(spec.name, ()), strict=False):
                if dim == "?" or size == 1:
                    continue
                earlier, owner = sizes.setdefault(dim, (size, spec.name))
                if size != earlier:
                    raise InputError(
                        f"the opt shapes{where} give {dim!r} the size {earlier} in {owner!r} and "
                        f"{size} in {spec.name!r}, and TensorRT holds a name to one size. Give it "
                        "one, or export the model with two names."
                    )

    def _refusal(
        self, flags: ProfileFlags, shapes: Mapping[str, Shape], which: str, misfit: Misfit
    ) -> InputError:
        declared = declared_shapes(self._inputs)
        if flags:
            used = "--dims" if flags.dims else "the shape flags"
            remedy = f"Change {used} so that min, opt and max are each a feed that it takes"
        else:
            which = which.replace("the ", "the default ", 1)
            remedy = f"Give the sizes with --dims, or fill in {shapes_to_fill_in(self._inputs)}"
        if self._sample and self._misfit(self._sample) is None:
            remedy += f". A sample has {describe_shapes(self._sample, declared)}"
        return InputError(
            f"{which}, {describe_shapes(shapes, declared)}, do not suit {self._model.source.name}: "
            f"{misfit}. {remedy}."
        )

    def _warn_of_samples_left_out(self, profile: Profile) -> None:
        for name, seen in self._seen.items():
            if not (covers(profile[name], seen.min) and covers(profile[name], seen.max)):
                warn(
                    f"no single profile was found that takes every sample: {name!r} goes from "
                    f"{list(profile[name].min)} to {list(profile[name].max)}, and in the samples "
                    f"from {list(seen.min)} to {list(seen.max)}. Give one --dims for each kind."
                )
                return
