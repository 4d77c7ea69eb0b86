"""The summary that `build`, `quantize` and `calibrate` print."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from trtq.graph.signature import ENDS, shapes_at
from trtq.options.shapes import format_shapes, with_wildcards
from trtq.report.tuning import tuning_rows
from trtq.report.wording import facts, formats_of, plain, profiles_of
from trtq.results import Report, TableInfo, Tuning
from trtq.targets.format_support import SUPPORT
from trtq.targets.target import DEFAULT_TARGET, TRT8, Target, find_target


def format_facts(rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<12}{plain(text)}" for label, text in rows)


def format_summary(report: Report) -> str:
    if report.up_to_date:
        return plain(f"{report.output} is up to date: nothing was built.")
    rows = list(facts(report))
    if report.table and report.table.path:
        rows.append(("Table", f"{report.table.path}, for TensorRT {report.table.version}"))
    if report.dla:
        rows.append(("On DLA", str(report.dla)))
    summary = format_facts(rows)
    return f"{summary}\n\n{_format_tuning(report.tuning)}" if report.tuning else summary


def _format_tuning(tuning: Tuning) -> str:
    """Results come last, since they can be of any length."""
    rows = [list(map(plain, row)) for row in tuning_rows(tuning)]
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, figures, widths), result])
        for name, *figures, result in rows
    )


def format_next_step(
    report: Report,
    plugins: Sequence[str] = (),
    sparsity: str = "disable",
) -> str:
    """What takes the quantized model, and the trtexec command that builds it."""
    model = report.output or report.model
    command = ["trtexec", f"--onnx={model}", f"--saveEngine={Path(model).with_suffix('.engine')}"]
    target = find_target(report.target)
    note = _who_takes_it(target, formats_of(report))
    if report.table:
        note = _table_note(report, report.table)
        command += _table_flags(report, report.table)
    elif target.releases.rtx:
        command[0] = "tensorrt_rtx"  # its trtexec, which knows only strong typing
    elif not target.strongly_typed:
        command.append("--int8")
        if not all(map(_can_be_pinned, report.fp32_pins)):
            note += "\ntrtexec cannot pin a node with , or ' in its name, so --fp16 is left out."
        elif report.remainder != "fp32":
            command += ["--fp16", *_pin_flags(report.fp32_pins)]
    else:
        command.append("--stronglyTyped")
    if sparsity != "disable":
        command.append(f"--sparsity={sparsity}")
    if sparsity == "force":
        note += "\n--sparsity=force overwrites weights: that engine is good for timing only."
    flag = "--staticPlugins" if target.strongly_typed else "--plugins"
    command += [f"{flag}={path}" for path in plugins]
    command += _shape_flags(report, target)
    if len(report.profiles) > 1 and not target.strongly_typed:
        note += "\nIts trtexec takes only the first profile. `trtq build` gives it all of them."
    return f"{note}\nBuild it with:\n  {plain(shlex.join(command))}"


def _table_flags(report: Report, table: TableInfo) -> list[str]:
    flags = ["--int8", f"--calib={table.path}", *["--fp16"] * (report.remainder != "fp32")]
    if report.dla:
        flags += ["--useDLACore=0", "--allowGPUFallback"]
    pins = dict.fromkeys(table.fp16_pins, "fp16") | dict.fromkeys(report.fp32_pins, "fp32")
    if listed := [f"{name}:{kind}" for name, kind in pins.items() if _can_be_pinned(name)]:
        flags += ["--precisionConstraints=prefer", f"--layerPrecisions={','.join(listed)}"]
    if wide := [f"{name}:fp32" for name in report.fp32_pins if _can_be_pinned(name)]:
        flags.append(f"--layerOutputTypes={','.join(wide)}")
    return flags


def _table_note(report: Report, table: TableInfo) -> str:
    note = f"Only TensorRT {table.version} reads this table. For another, give it as --target."
    if not all(map(_can_be_pinned, (*table.fp16_pins, *report.fp32_pins))):
        note += "\ntrtexec cannot pin a node with , or ' in its name. `trtq build` pins them all."
    return note


def _can_be_pinned(name: str) -> bool:
    return not set(name) & set(",'")


def _shape_flags(report: Report, target: Target) -> list[str]:
    """--profile and wildcards came with TensorRT 10. Each --profile is followed by its shapes."""
    profiles = profiles_of(report)[: None if target.strongly_typed else 1]
    static = report.dimensions.keys() - report.profile.keys()
    flags = []
    for number, profile in enumerate(profiles):
        if len(profiles) > 1:
            flags.append(f"--profile={number}")
        if target.strongly_typed and report.dimensions:
            profile = with_wildcards(profile, static)
        for index, end in enumerate(ENDS):
            flags.append(f"--{end}Shapes={format_shapes(shapes_at(profile, index))}")
    return flags


def _who_takes_it(target: Target, formats: Sequence[str]) -> str:
    needs = [
        f"{name.upper()} takes {support.releases} or TensorRT-RTX, on {support.cards}."
        for name, support in SUPPORT.items()
        if name in formats and support.lowest_capability
    ]
    if needs and target is not DEFAULT_TARGET:
        needs.insert(0, f"This model is for {target.title}.")
    if needs:
        return "\n".join(needs)
    if target is DEFAULT_TARGET:
        return "JetPack 5 and 6.0 have TensorRT 8 and need --target trt8; 6.1 and later take this."
    if target is TRT8:
        return "This model is for TensorRT 8, as in JetPack 5 and 6.0. Later ones need no --target."
    return f"This model is for {target.title}. Another version may need another --target."


def _pin_flags(nodes: Sequence[str]) -> list[str]:
    if not nodes:
        return []
    pins = ",".join(f"{name}:fp32" for name in nodes)
    return [
        "--precisionConstraints=obey",
        f"--layerPrecisions={pins}",
        f"--layerOutputTypes={pins}",
    ]
