"""What a caller may ask for.

Each option is declared here once. Its flag, its validation, its line in `--help` and in `help()`,
and whether `--if-stale` and the cache take note of it all follow from that declaration.
"""

from trtq.options.bench import BenchOptions
from trtq.options.build import BuildOptions
from trtq.options.data import DATA_HELP, DataOptions
from trtq.options.declaring import (
    Affects,
    Group,
    Option,
    declared,
    flag_of,
    given_flags,
    is_given,
    make_options,
)
from trtq.options.quantize import DEFAULT_MIN_SQNR_DB, MIXED, RAW, CompareOptions, QuantizeOptions

__all__ = [
    "DATA_HELP",
    "DEFAULT_MIN_SQNR_DB",
    "MIXED",
    "RAW",
    "Affects",
    "BenchOptions",
    "BuildOptions",
    "CompareOptions",
    "DataOptions",
    "Group",
    "Option",
    "QuantizeOptions",
    "declared",
    "flag_of",
    "given_flags",
    "is_given",
    "make_options",
]
