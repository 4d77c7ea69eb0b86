"""Recognizing a Jetson, whose TensorRT comes with JetPack and whose power modes turn cores off."""

from __future__ import annotations

from pathlib import Path

_RELEASE = Path("/etc/nv_tegra_release")
_DEVICE_TREE = Path("/proc/device-tree/compatible")
_CPUS = Path("/sys/devices/system/cpu")


def is_jetson() -> bool:
    return _RELEASE.exists() or "nvidia,tegra" in _text(_DEVICE_TREE)


def offline_cores() -> list[int]:
    """The cores that the board has and that are switched off."""
    online = _cores(_CPUS / "online")
    if not online:
        return []
    return sorted(_cores(_CPUS / "present") - online)


def _cores(path: Path) -> set[int]:
    """Read a list such as `0-3,6`."""
    cores: set[int] = set()
    for span in _text(path).replace(",", " ").split():
        first, _, last = span.partition("-")
        cores.update(range(int(first), int(last or first) + 1))
    return cores


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
