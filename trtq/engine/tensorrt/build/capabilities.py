"""The GPUs that TensorRT-RTX is told to build for.

Left to itself it builds for compute capability 8.6 and later, whatever GPU the machine has. If some
of those lack a format, it succeeds all the same, and says so only below the level of a warning.
"""

from __future__ import annotations

from collections.abc import Collection

from trtq.targets.format_support import RTX_CARDS, RTX_DEFAULT_LOWEST, SUPPORT, TURING, Capability


def capabilities_to_name(formats: Collection[str], here: Capability | None) -> list[Capability]:
    """None where the builder's own choice is right. That is also the only one that may serve a
    GPU `here` which cannot be named, such as an H100."""
    if here is not None and here not in RTX_CARDS:
        return []
    if here == TURING:  # alone, since NVIDIA warns that it slows an engine on the later GPUs
        return [TURING]
    limits = [SUPPORT[name] for name in formats if SUPPORT[name].lowest_capability]
    if not limits and (here is None or here >= RTX_DEFAULT_LOWEST):
        return []
    later = [each for each in RTX_CARDS if each != TURING]
    return [each for each in later if all(limit.runs_on(each) for limit in limits)]
