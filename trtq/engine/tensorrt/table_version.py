"""The version for a table's header. TensorRT passes over a table that has another."""

from __future__ import annotations

import re

from trtq.engine.tensorrt.compat import Backend, mainline_version
from trtq.targets.target import Target

_ON_JETSON = {(8, 5): "8.5.2", (8, 6): "8.6.2", (10, 3): "10.3.0"}  # JetPack 5.1, 6.0, and 6.1 on


def table_version(asked: str | None, target: Target) -> str:
    """A --target with three numbers; or the installed one, if it is of `target`; or a Jetson's."""
    if exact := re.search(r"\d+\.\d+\.\d+", asked or ""):
        return exact[0]
    if installed := mainline_version():
        backend = Backend("tensorrt", installed)
        if backend.has_calibrator and target.releases.covers(backend.target.releases):
            return installed
    first, last = target.releases.first, target.releases.last
    if first is None or first != last:
        return _ON_JETSON[last or (10, 3)]
    return _ON_JETSON.get(first, f"{first[0]}.{first[1]}.0")
