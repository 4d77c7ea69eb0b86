"""Warnings about a result that passed: what its figure does not cover."""

from __future__ import annotations

from trtq.graph.signature import Profile
from trtq.results import Accuracy
from trtq.system.progress import warn

_FAR_BELOW_DB = 10.0
_FINE_ANYWAY_DB = 35.0
_FAR_BEYOND = 2  # times a dimension's size


def warn_of_the_worst_sample(accuracy: Accuracy) -> None:
    usual, worst = accuracy.sqnr_db, accuracy.worst_sample_db
    if usual is None or worst is None or worst >= min(usual - _FAR_BELOW_DB, _FINE_ANYWAY_DB):
        return
    warn(
        f"one sample reaches only {worst:.1f} dB, far below the {usual:.1f} dB of all together: "
        f"{accuracy.worst_sample}. If inputs like it matter, calibrate on more of them, and check "
        "them with `trtq compare`."
    )


def warn_of_unseen_shapes(profile: Profile, seen: Profile) -> None:
    """Ranges change with a sequence's length or an image's size, but not with the batch."""
    for name, wanted in profile.items():
        if name not in seen or len(seen[name].max) != len(wanted.max):
            continue
        sizes = list(zip(wanted.max, seen[name].min, seen[name].max, strict=True))[1:]
        if any(size > _FAR_BEYOND * high or _FAR_BEYOND * size < low for size, low, high in sizes):
            warn(
                f"input {name!r} is built for up to {list(wanted.max)}, far from the samples' "
                f"{list(seen[name].max)}. The ranges and the accuracy figure may not hold there: "
                "calibrate on samples of that size too."
            )
            return
