"""What a run was asked for, resolved once from its options, its data and the cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trtq.errors import InputError
from trtq.graph.constants import size_of
from trtq.graph.interface import Interface, PixelFormula
from trtq.graph.signature import Profile, TensorSpec
from trtq.graph.source import ModelSource, open_model
from trtq.options import DataOptions, QuantizeOptions
from trtq.options.shapes import ProfileFlags
from trtq.ort.runtime import require_device
from trtq.passes.normalize.freeze import freeze
from trtq.pipeline.asked_interface import asked_interface, check_interface_flags
from trtq.pipeline.model import Model
from trtq.pipeline.open_data import advice_on_use, open_data
from trtq.pipeline.output_paths import data_files, paths_among
from trtq.pipeline.profiles import choose_profiles
from trtq.pipeline.sources.planned import Source
from trtq.pipeline.sources.table import require_int8
from trtq.pipeline.stamps import has_made_up_scales
from trtq.plan.plan import AS_WRITTEN
from trtq.plan.settings import FOR_A_TABLE, UNQUANTIZED, PlanSettings, resolve_settings
from trtq.plan.size_inputs import decides_a_shape
from trtq.samples import profile
from trtq.samples.decoding import find_decoder
from trtq.samples.feedback import pair_up
from trtq.samples.pixel_shapes import in_model_layout
from trtq.samples.prompts import phases
from trtq.samples.store import Samples
from trtq.samples.synthetic import synthetic_samples
from trtq.store import cache
from trtq.store.cache import Cached, Origin
from trtq.store.current_entry import find_current
from trtq.store.plan_file import read_plan
from trtq.store.table import is_table
from trtq.system import files
from trtq.system.progress import warn
from trtq.targets.target import Target


@dataclass(frozen=True, kw_only=True)
class Request:
    source: Source  # where scales come from, if any are needed
    settings: PlanSettings
    profiles: tuple[Profile, ...]  # none if the inputs are static
    samples: Samples | None  # the user's
    table: Path | None
    origin: Origin | None  # of the samples, or without --calib of the cache entry
    cached: Cached | None
    cache_folders: list[Path]
    asked_interface: Interface = field(default_factory=Interface)
    made_up: bool = False  # the scales are, if any are needed

    @property
    def profile(self) -> Profile:
        """The first."""
        return self.profiles[0] if self.profiles else {}


def open_source(given: object, options: DataOptions) -> ModelSource:
    """Open the model, and refuse at once the options that do not fit it or this machine."""
    require_device(options.device)
    check_interface_flags(options)
    files.remove_abandoned()
    source = freeze(open_model(given), options.freeze)
    pair_up(options.feedback, source.inputs, source.outputs)  # refuses names that it lacks
    profile.check_shape_flags(source.inputs, in_model_layout(options, source.inputs))
    return source


def kind_of_calib(calib: object) -> Source | None:
    if calib is None:
        return None
    if isinstance(calib, str) and calib == "synthetic":
        return Source.SYNTHETIC
    is_path = isinstance(calib, (str, os.PathLike))
    return Source.TABLE if is_path and is_table(calib) else Source.DATA  # type: ignore[arg-type]


@contextlib.contextmanager
def open_request(model: Model, options: QuantizeOptions, *, quantizes: bool) -> Iterator[Request]:
    options = in_model_layout(options, model.source.inputs)
    calib = kind_of_calib(options.calib)
    folders = cache.cache_folders(options.cache_dir, model.source.path)
    cached = find_current(model.source, options.cache_dir, is_used=calib is None)

    format, block_size = options.format or PlanSettings.format, options.block_size
    if model.is_quantized:  # its Q/DQ decide, and what samples add to them is INT8
        format, block_size = PlanSettings.format, None
    elif not quantizes:
        format, block_size = UNQUANTIZED, None
    elif options.wants_table:
        format = FOR_A_TABLE
    if cached:
        is_needed = quantizes and calib is None and options.plan is None
        cached = _for_format(cached, format, block_size, is_needed=is_needed)

    # Without data, what the options leave open is as it was when the cache was filled.
    if calib is None and cached:
        defaults, origin = cached.entry.settings, cached.entry.origin
        if defaults.format == format:
            block_size = block_size or defaults.block_size
    else:
        defaults = PlanSettings(remainder=AS_WRITTEN) if model.is_quantized else PlanSettings()
        origin = None
    settings = resolve_settings(options, defaults, calibrates=origin is None)
    settings = replace(settings, format=format, block_size=block_size)
    if calib is Source.TABLE and not model.is_quantized:
        require_int8(f"--calib {options.calib}", options)
    if options.feedback and calib is not Source.DATA and not (origin and origin.feedback):
        warn("--feedback has no effect without samples in --calib, or an entry that had it.")

    if model.is_quantized:
        source = Source.MODEL
    else:
        source = calib or (Source.CACHE if cached or options.plan else Source.SYNTHETIC)
    with contextlib.ExitStack() as stack:
        samples = None
        if calib is Source.DATA:
            opened = open_data(options.calib, model, options, for_pixels=options.raw_images)
            samples = stack.enter_context(opened)
            advice = advice_on_use(model, samples, options)
            origin = _origin_of(model, samples, advice, options.device)
            if cached and cached.entry.origin.digest == origin.digest:
                origin = replace(origin, formula=cached.entry.origin.formula)
        interface = asked_interface(model, options, origin, samples, cached)
        if origin and samples is not None:
            formula = _formula_of(samples, interface) or origin.formula
            origin = replace(origin, formula=formula)
        profiles = choose_profiles(
            model,
            _asked_profiles(options, cached if calib is None else None),
            origin.shapes if origin else {},
            has_samples=samples is not None,
            image_size=options.size,
            phases=_phases(model.source, origin),
        )
        yield Request(
            source=source,
            settings=settings,
            profiles=profiles,
            samples=samples,
            table=Path(options.calib) if calib is Source.TABLE else None,
            origin=origin,
            cached=cached,
            cache_folders=folders,
            asked_interface=interface,
            made_up=source is Source.SYNTHETIC or _brings_made_up_scales(model, options, samples),
        )


def _for_format(
    cached: Cached, format: str, block_size: int | None, *, is_needed: bool
) -> Cached | None:
    """With that format's part in front. What was fitted and guarded in one holds in no other."""
    entry = cached.entry.for_format(format, block_size)
    name, size = entry.settings.full_format
    if name == UNQUANTIZED != format:
        return None
    if is_needed and (name != format or block_size not in (None, size)):
        known = " and ".join(dict.fromkeys(part.settings.title for part in entry.parts))
        wanted = PlanSettings(format=format, block_size=block_size).title
        raise InputError(
            f"{cached} has a result for {known}, and none for {wanted}. Run once with --calib, "
            "and the entry serves both."
        )
    return cached._replace(entry=entry)


def _brings_made_up_scales(model: Model, options: QuantizeOptions, samples: Samples | None) -> bool:
    if model.is_quantized:
        return has_made_up_scales(model.source)
    if options.plan is None or samples is not None:  # which refit such a plan
        return False
    return read_plan(options.plan, model.source).made_up


def shape_options(options: DataOptions) -> dict[str, Any]:
    """What a cache entry keeps of the shape flags. `--profile` can say all that the others do."""
    asked = options.asked_profiles()
    sections = [{name: value for name, value in vars(each).items() if value} for each in asked]
    return {"profile": sections} if any(sections) else {}


def _asked_profiles(options: DataOptions, cached: Cached | None) -> tuple[ProfileFlags, ...]:
    """With no shape flag, those of the run that filled the cache."""
    asked = options.asked_profiles()
    if any(asked) or options.size or cached is None:
        return asked
    try:
        return DataOptions(profile=cached.entry.shape_options.get("profile", ())).asked_profiles()
    except InputError as error:
        raise InputError(f"the shapes in the cache entry {cached.path}: {error}") from None


def _phases(source: ModelSource, origin: Origin | None) -> Sequence[Profile]:
    """Of a decoder that made its own samples of prompts."""
    decoder = find_decoder(source.inputs, source.outputs)
    if decoder is None or origin is None or origin.preprocessed != "text":
        return ()
    return phases(decoder, origin.shapes)


def _origin_of(model: Model, samples: Samples, advice: Sequence[str], device: str) -> Origin:
    return Origin(
        digest=samples.digest,
        description=samples.description,
        samples=samples.count,
        names=samples.names_digest(),
        preprocessing=samples.preprocessing,
        preprocessed=samples.account.kind if samples.preprocessing else Origin.preprocessed,
        device=device,
        feedback=dict(samples.stream.pairs) if samples.stream else {},
        warnings=(*samples.warnings, *advice),
        shapes=profile.seen_shapes(samples),
        values=profile.seen_values(size_inputs(model), samples),
    )


def size_inputs(model: Model) -> list[TensorSpec]:
    """The inputs whose values decide a shape, and which TensorRT must therefore be told."""
    inputs = model.source.inputs
    names = [name for name in profile.may_be_sizes(inputs) if decides_a_shape(model.standard, name)]
    return [spec for spec in inputs if spec.name in names]


def _formula_of(samples: Samples, interface: Interface) -> PixelFormula | None:
    """Of image files, or of arrays that were checked against it for --raw-images."""
    if samples.account.formula is not None:
        return samples.account.formula
    return interface.raw_images[0].formula if interface.raw_images else None


def any_samples(
    source: ModelSource, request: Request
) -> contextlib.AbstractContextManager[Samples]:
    """The user's samples, or else made-up ones of the profile's opt shapes."""
    if request.samples is not None:
        return contextlib.nullcontext(request.samples)
    shapes = {name: each.opt for name, each in request.profile.items()}
    return synthetic_samples(source.inputs, shapes)


def check_outputs(
    source: ModelSource,
    options: QuantizeOptions,
    outputs: Iterable[Path | None],
    also_read: Iterable[Path | None] = (),
) -> None:
    """Refuse, before the long work, what cannot be written or would replace an input."""
    written = [path for path in (*outputs, options.save_plan, *options.report) if path]
    read = paths_among(
        [*source.files, options.config, *options.plugins, *options.custom_ops, *also_read]
    )
    read += [each for each in (options.metric, options.labels) if isinstance(each, Path)]
    if kind_of_calib(options.calib) is not Source.SYNTHETIC:
        read += data_files(options.calib, written, options.samples)
    if options.plan and options.plan != options.save_plan:
        read.append(options.plan)
    files.check_outputs(written, read)


def check_space(source: ModelSource, output: Path, target: Target, precision: str) -> None:
    """A weight takes at least its code, and four bytes where it cannot be stored as one."""
    size = sum(map(size_of, source.weights.values()))
    if not files.is_device(output):
        if not target.takes_quantized_constants:
            size *= 4
        elif precision in ("int4", "fp4"):
            size //= 2
        files.require_space(output.parent, size, output.name)
