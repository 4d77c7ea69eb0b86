"""What a rule reports, and the remedies that several rules share."""

from __future__ import annotations

from typing import NamedTuple

from trtq.targets.target import Target

REPAIR = "`trtq quantize` repairs this."
FROM_FLOAT = "Give `trtq quantize` the float model."


class Problem(NamedTuple):
    severity: str
    rule: str
    problem: str
    remedy: str


def error(rule: str, problem: str, remedy: str = REPAIR) -> Problem:
    return Problem("error", rule, problem, remedy)


def warning(rule: str, problem: str, remedy: str = REPAIR) -> Problem:
    return Problem("warning", rule, problem, remedy)


def repair_for(target: Target) -> str:
    return f"`trtq quantize --target {target.name}` repairs this."
