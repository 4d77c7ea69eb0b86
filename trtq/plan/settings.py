"""The options that shape a plan, resolved once from this run's and the cache's."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from trtq.errors import InputError
from trtq.options import MIXED, Affects, QuantizeOptions, declared, is_given
from trtq.plan.code_digest import code_digest
from trtq.plan.plan import AS_WRITTEN
from trtq.system.files import file_digest, is_device
from trtq.targets.formats import FORMATS, INT8, Format

# Not public: the names of recovery techniques to leave out, with commas, for benchmarks.
DISABLE_VARIABLE = "TRTQ_DISABLE"
METHODS = ("auto", "max", "percentile", "entropy", "mse")
LABELS = "labels"  # how `metric` begins where the guard holds their score
UNQUANTIZED = "fp16"  # the format of a float engine's settings
FOR_A_TABLE = "int8 table"  # that of INT8 whose recovery holds with no Q/DQ


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    """A field for each option that is declared with `Affects.PLAN`, with its real default."""

    method: str = "auto"
    fast: bool = False
    min_sqnr: float | None = None  # None: that of the task
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    remainder: str = "fp16"
    static_scales: bool = False
    metric: str | None = None  # its kind or the digest of its code, with the drop allowed
    task: str | None = None  # the kind that `metric` names
    plan: str | None = None  # the digest of --plan
    custom_ops: tuple[str, ...] = ()  # the digest of each
    format: str = "int8"  # or MIXED, UNQUANTIZED or FOR_A_TABLE
    block_size: int | None = None
    disabled: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        choices = {
            "method": METHODS,
            "remainder": ("fp16", "fp32", AS_WRITTEN),
            "format": (*FORMATS, MIXED, UNQUANTIZED, FOR_A_TABLE),
        }
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise ValueError(
                    f"{name} is {getattr(self, name)!r}, not one of {', '.join(known)}"
                )

    @property
    def main_format(self) -> Format:
        """That of a layer about which nothing else is known."""
        return FORMATS.get(self.format.partition("+")[0], INT8)

    @property
    def title(self) -> str:
        """Of the format, for messages."""
        name, block_size = self.full_format
        return f"{name.upper()} in blocks of {block_size}" if block_size else name.upper()

    @property
    def full_format(self) -> tuple[str, int]:
        """With its block size, or 0. A cache entry holds one result for each."""
        return self.format, self.block_size or next(iter(self.main_format.block_sizes), 0)


def resolve_settings(
    options: QuantizeOptions, defaults: PlanSettings, *, calibrates: bool
) -> PlanSettings:
    """`defaults`, overruled by each option that was given.

    How statistics are gathered can change only in a run that `calibrates`.
    """
    given: dict[str, Any] = {
        name: getattr(options, name)
        for name, option in declared(options).items()
        if option.affects is Affects.PLAN and is_given(options, name)
    }
    if options.plan is not None:
        if is_device(options.plan):
            raise InputError(f"the plan {options.plan} is not a regular file. Save it as one.")
        given["plan"] = file_digest(options.plan)
    if options.metric is not None:
        given["metric"] = f"{code_digest(options.metric)} {options.max_drop}"
        given["task"] = options.metric if isinstance(options.metric, str) else None
    if options.labels is not None and options.max_drop is not None:
        given["metric"] = f"{LABELS} {given.get('metric', options.max_drop)}"
    if options.custom_ops:
        given["custom_ops"] = tuple(map(code_digest, options.custom_ops))
    if not calibrates:
        given.pop("fast", None)
        if given.pop("custom_ops", defaults.custom_ops) != defaults.custom_ops != ():
            raise InputError(
                "--custom-ops is not the code that the cache entry was calibrated with, so its "
                "scales may not hold. Pass --calib to calibrate again."
            )
    elif os.environ.get(DISABLE_VARIABLE):
        given["disabled"] = tuple(sorted(os.environ[DISABLE_VARIABLE].split(",")))
    return replace(defaults, **given)
