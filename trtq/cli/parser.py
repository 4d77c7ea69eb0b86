"""From a command line to a command and the flags that were given."""

from __future__ import annotations

import argparse
import difflib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from trtq.cli import shape_flags, trtexec
from trtq.cli.flags import Flags
from trtq.errors import InputError
from trtq.options import (
    DATA_HELP,
    BenchOptions,
    BuildOptions,
    CompareOptions,
    Group,
    QuantizeOptions,
)
from trtq.version import __version__

_EPILOG = """\
example:
  trtq build unet.onnx --int8 --calib images/

exit codes:
  0 done, 1 a check or an accuracy target failed, 2 wrong input or usage,
  3 the machine lacks something, 4 TensorRT failed, 70 a bug in trtq"""
_PRINTING = {
    ("--json",): "print the result as JSON",
    ("-q", "--quiet"): "no progress; warnings and the result stay",
    ("-v", "--verbose"): "more detail, and tracebacks",
}
_NUMBER = re.compile(r"[\[(]?(-?(\d+\.?\d*|\.\d+)(e-?\d+)?,?)+[\])]?")


@dataclass(frozen=True)
class Invocation:
    command: str
    arguments: dict[str, Any]  # only what was given
    warnings: tuple[str, ...]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(\S{80})\S{80,}", r"\1...", message)  # argparse quotes a value whole
        raise InputError(f"{message}. See {self.prog} --help.")


class _Pools(argparse.Action):
    """Keeps every pool, and sets the workspace as --workspace does."""

    def __call__(self, _: Any, namespace: argparse.Namespace, pools: Any, __: Any = None) -> None:
        namespace.pools = getattr(namespace, "pools", {}) | pools
        if "workspace" in pools:
            namespace.workspace = pools["workspace"]


def make_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The top parser, and each command's."""
    top = _Parser(
        prog="trtq",
        description="Turn a float ONNX model into a TensorRT engine in INT8, FP8 or INT4.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"trtq {__version__}")
    chooser = top.add_subparsers(dest="command", title="commands", metavar="COMMAND", required=True)
    commands: dict[str, argparse.ArgumentParser] = {}
    flags: dict[str, Flags] = {}

    def command(name: str, usage: str, text: str) -> Any:
        commands[name] = chooser.add_parser(
            name,
            prog=f"trtq {name}",
            usage=f"trtq {name} {usage}[flags]",
            help=text,
            description=f"{text[0].upper()}{text[1:]}.",
        )
        flags[name] = Flags(commands[name])
        return commands[name].add_argument

    model = {"metavar": "MODEL.onnx", "help": "the model; it is never modified"}
    add = command("build", "MODEL.onnx --int8 ", "build a TensorRT engine")
    add("model", nargs="?", default=None, **model)
    add("--onnx", metavar="MODEL.onnx", help="the model, as trtexec names it")
    add("-o", "--output", "--saveEngine", metavar="FILE", help="default: MODEL.FORMAT.engine")
    flags["build"].add_options(BuildOptions)
    flags["build"].add(
        Group.ENGINE,
        "--memPoolSize",
        dest="pools",
        action=_Pools,
        type=trtexec.parse_pools,
        metavar="workspace:MIB",
        help="the same as --workspace",
    )

    add = command("quantize", "MODEL.onnx ", "write a Q/DQ model for trtexec, Triton or a Jetson")
    add("model", **model)
    add("-o", "--output", metavar="OUT.onnx", help="default: MODEL.FORMAT.onnx")
    flags["quantize"].add_options(QuantizeOptions)

    add = command("calibrate", "MODEL.onnx --calib DATA ", "fill the cache, for later builds")
    add("model", **model)
    add("--export-table", metavar="FILE", help="also write TensorRT's text cache")
    add("--table-version", metavar="10.3.0", help="its TensorRT (default: the one installed)")
    flags["calibrate"].add_options(QuantizeOptions)

    add = command(
        "qdq-to-dq", "MODEL.onnx -o OUT.onnx ", "fold weights' Q nodes into quantized constants"
    )
    add("model", **model)
    add("-o", "--output", metavar="OUT.onnx", required=True, help="the folded model")

    add = command("check", "MODEL.onnx ", "find what TensorRT would mishandle in a quantized model")
    add("model", **model)
    add("--strict", action="store_true", help="exit 1 on warnings too")
    flags["check"].add_options(QuantizeOptions, only=["target", "dla"])

    add = command("compare", "FLOAT.onnx OTHER --data DATA ", "measure accuracy against float")
    add("model", metavar="FLOAT.onnx", help="the float model")
    add("other", metavar="OTHER", help="a Q/DQ model or an engine")
    add("--data", metavar="DATA", required=True, help=DATA_HELP)
    flags["compare"].add_options(CompareOptions)
    flags["compare"].add_options(QuantizeOptions, only=["report"])

    add = command("bench", "ENGINE... ", "time engines side by side")
    add("engines", nargs="*", default=[], metavar="ENGINE", help="the engines")
    add("--loadEngine", action="append", metavar="ENGINE", help="an engine, as trtexec names it")
    flags["bench"].add_options(BenchOptions)
    flags["bench"].add_options(QuantizeOptions, only=["report"])

    usage = "list [MODEL.onnx] | use MODEL.onnx ID | prune [MODEL.onnx] "
    add = command("cache", usage, "list the cache's entries, make one current, or remove the rest")
    add("action", choices=("list", "use", "prune"), help="what to do")
    add("model", nargs="?", default=None, **model)
    add("id", nargs="?", default=None, metavar="ID", help="an entry, as `list` shows it")
    flags["cache"].add_options(QuantizeOptions, only=["cache_dir", "freeze"])

    add = command("doctor", "", "say what works on this machine, and how to mend what does not")
    add("--full", action="store_true", help="also build, run and time engines, for five minutes")
    add("-k", dest="word", metavar="WORD", help="with --full: only the checks with it in the title")
    add(
        "--speed-shape",
        type=_three_sizes,
        metavar="BATCHxHEIGHTxWIDTH",
        help="with --full: the size at which INT8 and FP16 are timed (default: 16x56x56)",
    )

    for each in flags.values():
        for names, text in _PRINTING.items():
            each.add(Group.PRINTING, *names, action="store_true", help=text)
    return top, commands


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    return [flag for action in parser._actions for flag in action.option_strings]


def parse(argv: Sequence[str]) -> Invocation:
    top, commands = make_parser()
    words = _join_numbers([trtexec.SPELLINGS.get(word, word) for word in argv])
    if not words or words[0] not in commands:
        named = next((word for word in words if word in commands), None)
        if named and set(words[: words.index(named)]) <= set(flags_of(commands["doctor"])):
            words.insert(0, words.pop(words.index(named)))  # trtq -v build ...
        elif any(word.startswith(("--onnx", "--loadEngine")) for word in words):
            guess = "build" if any(word.startswith("--onnx") for word in words) else "bench"
            top.error(f"a command comes first: trtq {guess} {shlex.join(words)}")
        elif not words:
            top.error(f"give a command: {', '.join(commands)}")
    namespace, extras = top.parse_known_args(words)
    arguments = vars(namespace)
    name = arguments.pop("command")
    for option in trtexec.UNSET_AS_MINUS_ONE:
        if arguments.get(option) == -1:
            del arguments[option]
    if arguments.get("int4") and "--best" in words and "--int8" not in words:
        del arguments["int8"]  # trtexec's --best only allows INT8, which INT4 weights rule out
    if "profile" in arguments:
        arguments["profile"] = shape_flags.in_order(arguments["profile"])
    formats = [word for word in extras if name == "build" and _is_io_format(word)]
    extras = [word for word in extras if word not in formats]
    warnings, positionals = _sort_extras(name, extras, commands)
    if name == "bench":
        arguments["engines"] = [
            *arguments["engines"],
            *positionals,
            *arguments.pop("loadEngine", ()),
        ]
        if not arguments["engines"]:
            commands[name].error("give one or more engines")
    elif name == "cache" and len(positionals) <= 2 - bool(arguments["model"]) - bool(
        arguments["id"]
    ):
        for word in positionals:  # argparse leaves over those that follow a flag
            arguments["id" if arguments["model"] else "model"] = word
    elif positionals:
        commands[name].error(f"unexpected argument {positionals[0]!r}; quote paths and patterns")
    if name == "doctor" and arguments.keys() & {"word", "speed_shape"} and "full" not in arguments:
        commands[name].error("-k and --speed-shape need --full")
    if name == "build":
        models = {arguments["model"], arguments.pop("onnx", None)} - {None}
        if len(models) != 1:
            commands[name].error("give one model, as MODEL.onnx or as --onnx=MODEL.onnx")
        arguments["model"] = models.pop()
        arguments |= trtexec.io_options(formats, arguments)
        pools = arguments.pop("pools", {})
        warnings += trtexec.pool_warnings(pools, on_dla="use_dla_core" in arguments)
    return Invocation(name, arguments, tuple(warnings))


def _three_sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,5}(x[1-9]\d{0,5}){2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, as in 16x56x56")
    return tuple(map(int, text.split("x")))


def _is_io_format(word: str) -> bool:
    return word.partition("=")[0] in trtexec.IO_FORMATS


def _join_numbers(argv: Sequence[str]) -> list[str]:
    """Let `--mean 0.5 0.4 0.3` and `--mean -1,-1,-1` through argparse."""
    words: list[str] = []
    joining = False
    for word in argv:
        if joining and _NUMBER.fullmatch(word):
            words[-1] += ("," if "=" in words[-1] else "=") + word.rstrip(",")
        else:
            words.append(word)
            joining = word in ("--mean", "--std")
    return words


def _sort_extras(
    name: str, extras: list[str], commands: dict[str, argparse.ArgumentParser]
) -> tuple[list[str], list[str]]:
    """Warnings for the trtexec flags that are passed over, and the words that are no flags."""
    parser, like_trtexec = commands[name], name in ("build", "bench")
    harmless = set(trtexec.HARMLESS)
    if name == "bench":
        harmless.update(trtexec.HARMLESS_IN_BENCH)
    warnings, positionals = [], []
    for word in extras:
        flag = word.partition("=")[0]
        changes_nothing = flag in harmless or word in trtexec.DEFAULTS
        if not word.startswith("-"):
            positionals.append(word)
        elif word in ("--", "--sparsity=disable") or (like_trtexec and changes_nothing):
            continue
        elif like_trtexec and flag in trtexec.IGNORED:
            warnings.append(f"{flag} is ignored: {trtexec.IGNORED[flag]}.")
        elif like_trtexec and flag in trtexec.UNSUPPORTED:
            raise trtexec.unsupported(name, flag)
        elif owners := [other for other in commands if flag in flags_of(commands[other])]:
            twin = {"--calib": "--data", "--data": "--calib"}.get(flag)
            hint = f"; here it is {twin}" if twin in flags_of(parser) else ""
            parser.error(f"{flag} belongs to trtq {' and '.join(owners)}, not to {name}{hint}")
        else:
            close = difflib.get_close_matches(flag, flags_of(parser), 1)
            parser.error(f"unknown flag {flag}" + (f"; the nearest is {close[0]}" if close else ""))
    return warnings, positionals
