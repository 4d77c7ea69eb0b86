"""The public functions. Each validates its keywords and hands over to a command.

A model is the path of an ONNX file or of its folder, an `hf://` address, the file's bytes, an
`onnx.ModelProto`, a GraphSurgeon graph, or beside samples a `torch.nn.Module`. It is never
modified.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, get_type_hints

from trtq.errors import InputError
from trtq.options import (
    BenchOptions,
    BuildOptions,
    CompareOptions,
    QuantizeOptions,
    declared,
    is_given,
    make_options,
)
from trtq.options.keywords import (
    BenchKeywords,
    BuildKeywords,
    CompareKeywords,
    PathLike,
    QuantizeKeywords,
)
from trtq.results import CacheEntry, Comparison, Finding, Report, Timing
from trtq.system.files import as_path
from trtq.system.progress import log

if TYPE_CHECKING:
    import onnx
    import onnx_graphsurgeon as gs
    from typing_extensions import Unpack

    class _TorchModule(Protocol):
        def named_modules(self) -> Any: ...

    ModelLike: TypeAlias = PathLike | bytes | onnx.ModelProto | gs.Graph | _TorchModule
else:  # naming the classes would load onnx
    ModelLike = Any

Frozen: TypeAlias = Any  # as the keyword `freeze` of `build`
F = TypeVar("F", bound=Callable[..., Any])
_Options = TypeVar("_Options", bound=QuantizeOptions)


def _lists_keywords(options: type, keywords: type) -> Callable[[F], F]:
    """Spell out a function's `**keywords` in its signature and its docstring, for `help()`."""

    def decorate(function: Any) -> Any:
        signature, hints = inspect.signature(function), get_type_hints(keywords)
        parameters = list(signature.parameters.values())[:-1]
        lines = [inspect.getdoc(function) or "", "", "Keywords:"]
        for name, option in declared(options).items():
            default, kind = getattr(options, name), inspect.Parameter.KEYWORD_ONLY
            parameters.append(
                inspect.Parameter(name, kind, default=default, annotation=hints[name])
            )
            choices = f"; one of {', '.join(option.type.choices)}" if option.type.choices else ""
            text = f"{name}: {option.help}{choices}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        function.__signature__ = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        del function.__annotations__["keywords"]  # Python 3.10 has no Unpack to evaluate
        function.__annotations__ |= hints
        return function

    return decorate


@_lists_keywords(BuildOptions, BuildKeywords)
def build(
    model: ModelLike,
    output: PathLike | None = None,
    *,
    options: BuildOptions | None = None,
    **keywords: Unpack[BuildKeywords],
) -> Report:
    """Build a TensorRT engine, and write its report beside it.

    Args:
        model: an ONNX file's path, folder, `hf://` address or bytes, an `onnx.ModelProto`, a
            GraphSurgeon graph, or with `calib` a `torch.nn.Module`
        output: the engine (default: MODEL.int8.engine, or named after another format)
        options: a set of keywords; those given beside it overrule it
    """
    given = _merged("build", options, {**keywords, "output": output})
    output = given.pop("output", None)
    chosen = make_options(BuildOptions, given)
    model, chosen = _as_onnx(model, chosen)
    from trtq.commands.build import run_build

    report = run_build(model, _optional_path(output, "output"), chosen)
    if chosen.layers and not (report.timing and report.timing.layers):
        log.warning("no layer was timed. On a GPU, run: trtq bench %s --layers", report.output)
    return report


@_lists_keywords(QuantizeOptions, QuantizeKeywords)
def quantize(
    model: ModelLike,
    output: PathLike | None = None,
    *,
    options: QuantizeOptions | None = None,
    **keywords: Unpack[QuantizeKeywords],
) -> Report:
    """Write a Q/DQ model. This needs no TensorRT.

    Args:
        model: an ONNX file's path, folder, `hf://` address or bytes, an `onnx.ModelProto`, a
            GraphSurgeon graph, or with `calib` a `torch.nn.Module`
        output: the Q/DQ model (default: MODEL.int8.onnx, or named after another format)
        options: a set of keywords; those given beside it overrule it
    """
    given = _merged("quantize", options, {**keywords, "output": output})
    output = given.pop("output", None)
    chosen = make_options(QuantizeOptions, given)
    if chosen.sparsity != "disable" and chosen.chosen_target().releases.rtx:
        raise InputError(
            f"TensorRT-RTX does not support --sparsity={chosen.sparsity}. Drop it, or give a "
            "--target of mainline TensorRT."
        )
    model, chosen = _as_onnx(model, chosen)
    from trtq.commands.quantize import run_quantize

    return run_quantize(model, _optional_path(output, "output"), chosen)


@_lists_keywords(QuantizeOptions, QuantizeKeywords)
def calibrate(
    model: ModelLike,
    *,
    export_table: PathLike | None = None,
    table_version: str | None = None,
    options: QuantizeOptions | None = None,
    **keywords: Unpack[QuantizeKeywords],
) -> Report:
    """Fill the cache from `calib`, so that later builds need no data.

    Args:
        model: an ONNX file's path, folder, `hf://` address or bytes, an `onnx.ModelProto`, a
            GraphSurgeon graph, or with `calib` a `torch.nn.Module`
        export_table: also write TensorRT's text cache here
        table_version: the TensorRT that it is for, as in "10.3.0" (default: the one installed)
        options: a set of keywords; those given beside it overrule it
    """
    arguments = {"export_table": export_table, "table_version": table_version}
    given = _merged("calibrate", options, {**keywords, **arguments})
    export_table, table_version = (given.pop(name, None) for name in arguments)
    chosen = make_options(QuantizeOptions, given)
    model, chosen = _as_onnx(model, chosen)
    from trtq.commands.calibrate import run_calibrate

    table = _optional_path(export_table, "--export-table")
    return run_calibrate(model, chosen, table, table_version)


def qdq_to_dq(model: ModelLike, output: PathLike) -> int:
    """Fold each weight's Q node into a constant of its codes. Returns how many were folded.

    Args:
        model: any tool's Q/DQ model, in any form that `build` takes
        output: the folded model
    """
    from trtq.commands.qdq_to_dq import run_qdq_to_dq

    return run_qdq_to_dq(model, as_path(output, "output"))


def check(model: ModelLike, *, target: str = "trt10", dla: bool = False) -> list[Finding]:
    """List what TensorRT would mishandle in a quantized model, errors first.

    Args:
        model: any tool's quantized model, in any form that `build` takes
        target: a TensorRT version such as "10.3", or "trt8", "trt10" or "rtx"
        dla: also list what DLA would leave to the GPU; the list's `dla` then sums that up
    """
    chosen = QuantizeOptions(target=target).chosen_target()
    chosen = chosen.for_dla() if dla else chosen
    from trtq.commands.check import run_check

    return run_check(model, chosen)


@_lists_keywords(CompareOptions, CompareKeywords)
def compare(
    model: ModelLike,
    other: ModelLike,
    *,
    data: Any,
    report: PathLike | Sequence[PathLike] = (),
    **keywords: Unpack[CompareKeywords],
) -> Comparison:
    """Measure a Q/DQ model or an engine against the float model. A goal that it misses is in the
    result's `missed`.

    Args:
        model: the float model, in any form that `build` takes
        other: a Q/DQ model in any such form, or the path of an engine
        data: the samples, in any form that `calib` takes
        report: also write the result to these .json or .html files
    """
    chosen = make_options(CompareOptions, _merged("compare", None, keywords))
    reports = make_options(QuantizeOptions, {"report": report}).report
    from trtq.commands.compare import run_compare
    from trtq.pipeline.torch_module import export_module, is_module

    if is_module(model):
        model, data, chosen = export_module(model, data, chosen)
    return run_compare(model, other, data, chosen, reports)


@_lists_keywords(BenchOptions, BenchKeywords)
def benchmark(*engines: PathLike, **keywords: Unpack[BenchKeywords]) -> list[Timing]:
    """Time engines side by side on the GPU, and with `layers` each of their layers.

    Args:
        engines: their paths
    """
    chosen = make_options(BenchOptions, _merged("bench", None, keywords))
    from trtq.engine.tensorrt.run.bench import time_engines

    return time_engines([as_path(engine, "engine") for engine in engines], chosen)


def cache_list(
    model: ModelLike | None = None, *, cache_dir: PathLike | None = None, freeze: Frozen = None
) -> list[CacheEntry]:
    """List the cache's entries, each model's current one first.

    Args:
        model: only this model's, in any form that `build` takes
        cache_dir: where calibrations are kept (default: calib_cache)
        freeze: as it was given when calibrating
    """
    from trtq.commands.cache import run_cache_list

    return run_cache_list(
        model, _optional_path(cache_dir, "--cache-dir"), CompareOptions(freeze=freeze).freeze
    )


def cache_use(
    model: ModelLike, id: str, *, cache_dir: PathLike | None = None, freeze: Frozen = None
) -> CacheEntry:
    """Make an entry the model's current one.

    Args:
        model: in any form that `build` takes
        id: the entry's, or the start of it
        cache_dir: where calibrations are kept (default: calib_cache)
        freeze: as it was given when calibrating
    """
    from trtq.commands.cache import run_cache_use

    return run_cache_use(
        model, id, _optional_path(cache_dir, "--cache-dir"), CompareOptions(freeze=freeze).freeze
    )


def cache_prune(
    model: ModelLike | None = None, *, cache_dir: PathLike | None = None, freeze: Frozen = None
) -> list[CacheEntry]:
    """Remove the entries that are not current, and return them.

    Args:
        model: only this model's, in any form that `build` takes
        cache_dir: where calibrations are kept (default: calib_cache)
        freeze: as it was given when calibrating
    """
    from trtq.commands.cache import run_cache_prune

    return run_cache_prune(
        model, _optional_path(cache_dir, "--cache-dir"), CompareOptions(freeze=freeze).freeze
    )


def _merged(
    command: str, options: QuantizeOptions | None, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """`keywords` overrule `options`, and both overrule the file that either names."""
    given = vars(options) if options else {}
    given = {name: value for name, value in given.items() if is_given(options, name)}
    given |= keywords
    if given.get("config") is None:
        return given
    from trtq.store.config_file import with_config

    return with_config(as_path(given["config"], "--config"), command, given)


def _as_onnx(model: ModelLike, options: _Options) -> tuple[ModelLike, _Options]:
    from trtq.pipeline.torch_module import export_module, is_module

    if not is_module(model):
        return model, options
    exported, calib, options = export_module(model, options.calib, options)
    return exported, replace(options, calib=calib)


def _optional_path(value: PathLike | None, name: str) -> Path | None:
    return None if value is None else as_path(value, name)
