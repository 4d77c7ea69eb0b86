"""TensorRT's nested build phases, as one percentage."""

from __future__ import annotations

from typing import Any

from trtq.engine.tensorrt.child import Send

BUILDING = "Building the engine"


class Phases:
    """Each open phase subdivides the current step of the one that was open before it."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[int, int]] = {}
        self.percent = 0

    def start(self, name: str, steps: int) -> None:
        self._open[name] = (0, max(steps, 1))

    def finish(self, name: str) -> None:
        self._open.pop(name, None)

    def complete(self, name: str, step: int) -> bool:
        """Returns whether the percentage rose. It never falls."""
        if name in self._open:
            self._open[name] = (step + 1, self._open[name][1])
        fraction = 0.0
        for done, steps in reversed(list(self._open.values())):
            fraction = min((done + fraction) / steps, 1.0)
        before, self.percent = self.percent, max(self.percent, int(100 * fraction))
        return self.percent > before


def make_monitor(trt: Any, send: Send) -> Any:
    phases = Phases()

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases.start(phase_name, num_steps)

        def phase_finish(self, phase_name: str) -> None:
            phases.finish(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phases.complete(phase_name, step):
                send("progress", [BUILDING, phases.percent, 100])
            return True

    return Monitor()
