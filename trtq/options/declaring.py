"""How an option is declared, validated and named."""

from __future__ import annotations

import difflib
import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from trtq.errors import InputError
from trtq.options.option_types import BOOLEAN, PATH, OptionType


class Group(enum.Enum):
    """A heading in `--help`."""

    CONFIG = "options from a file"
    FORMAT = "number format"
    ENGINE = "engine"
    SCALES = "scales"
    SAMPLES = "samples"
    IMAGES = "images"
    SHAPES = "shapes"
    USE = "state, constant inputs and custom operators"
    ACCURACY = "accuracy and placement"
    INTERFACE = "inputs and outputs"
    TARGET = "the TensorRT to write for"
    RUNTIME = "TensorRT and timing"
    PRINTING = "printing"


class Affects(enum.Enum):
    """What must be made again when an option changes, other than through the samples or shapes."""

    NOTHING = enum.auto()
    PLAN = enum.auto()  # it is a field of `PlanSettings` too, and the cache remembers it
    ENGINE = enum.auto()


@dataclass(frozen=True)
class Option:
    """`aliases` are trtexec's spellings. A `steering` option acts on trtq's own quantization."""

    type: OptionType
    group: Group
    help: str
    metavar: str | None = None
    aliases: tuple[str, ...] = ()
    affects: Affects = Affects.NOTHING
    steering: bool = False


def option(default: Any, *arguments: Any, **keywords: Any) -> Any:
    """A dataclass field with this default. The other arguments are those of `Option`."""
    return field(default=default, metadata={"option": Option(*arguments, **keywords)})


def declared(kind: Any) -> dict[str, Option]:
    """The options of an options class or object, by name."""
    return {each.name: each.metadata["option"] for each in fields(kind)}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Validated:
    """Brings each field to its annotated type. None means the default, or for a boolean False."""

    config: Path | None = option(
        None, PATH, Group.CONFIG, "a TOML file of options, which flags overrule", "FILE.toml"
    )

    def __post_init__(self) -> None:
        for name, declaration in declared(self).items():
            value = getattr(self, name)
            if value is None:
                value = False if declaration.type is BOOLEAN else getattr(type(self), name)
            else:
                value = declaration.type.read(value, flag_of(name))
            object.__setattr__(self, name, value)


OptionsT = TypeVar("OptionsT", bound=Validated)


def is_given(options: object, name: str) -> bool:
    """Whether an option differs from its default."""
    value, default = getattr(options, name), getattr(type(options), name)
    return value is not None if default is None else bool(value != default)


def given_flags(options: object, *names: str) -> list[str]:
    """The flags of those `names` that were given."""
    return [flag_of(name) for name in names if is_given(options, name)]


def make_options(kind: type[OptionsT], keywords: Mapping[str, Any]) -> OptionsT:
    known = declared(kind)
    for name in keywords:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"unknown option {name!r}.{hint}")
    return kind(**keywords)
