"""Flags, made from the declarations in `options`."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from trtq.cli.shape_flags import AddToProfile, StartProfile
from trtq.options import Group, Option, declared, flag_of
from trtq.options.option_types import BOOLEAN, Repeat

_GROUP_NOTES = {
    Group.IMAGES: "Images become (pixel * pixel-scale - mean) / std, in the model's layout.",
    Group.SHAPES: "For dynamic inputs, as in x:1x3x224x224,mask:1x64. Default: batch 1, and the "
    "sizes seen in the samples.",
}


_ACTIONS: Mapping[Repeat, Any] = {
    Repeat.LAST_WINS: "store",
    Repeat.APPEND: "append",
    Repeat.ADD_TO_PROFILE: AddToProfile,
    Repeat.START_PROFILE: StartProfile,
}


class Flags:
    """Adds flags to one command's parser, under their headings."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        # argparse leaves out the headings that stay empty.
        self._groups = {
            group: parser.add_argument_group(group.value, _GROUP_NOTES.get(group))
            for group in Group
        }

    def add(self, group: Group, *names: str, **settings: Any) -> None:
        self._groups[group].add_argument(*names, **settings)

    def add_options(self, kind: type, only: Iterable[str] | None = None) -> None:
        """A flag for each option of the class `kind`, or for `only` these."""
        options = declared(kind)
        for name in only or options:
            self._add_option(name, options[name], getattr(kind, name))

    def _add_option(self, name: str, option: Option, default: object) -> None:
        flag = flag_of(name)
        settings: dict[str, Any] = {"dest": name, "help": option.help}
        if option.type is BOOLEAN and default:
            flag = flag_of(f"no_{name}")
            settings |= {"action": "store_false", "help": f"do not {option.help}"}
        elif option.type is BOOLEAN:
            settings |= {"action": "store_true"}
        else:
            settings |= {
                "action": _ACTIONS[option.type.repeat],
                "type": option.type.parse,
                "choices": option.type.choices,
                "metavar": option.metavar,
            }
        self.add(option.group, flag, *option.aliases, **settings)
