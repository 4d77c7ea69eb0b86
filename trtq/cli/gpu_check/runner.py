"""Runs the checks, each in a process of its own, within five minutes.

This process loads no native library, so there is a report whatever crashes or hangs.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
import subprocess
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from trtq.cli.gpu_check.verdicts import Lacking, Missed
from trtq.engine.tensorrt import compat, wheels
from trtq.engine.tensorrt.child import ChildDied, ChildHung, Send, call_in_child
from trtq.engine.tensorrt.doctor import Diagnosis, diagnose
from trtq.errors import CheckError, InputError, MachineError, TrtqError
from trtq.system.files import temporary_folder
from trtq.system.progress import log
from trtq.system.threads import core_count
from trtq.version import __version__

# Each title and its function, the most telling first. These may share the GPU.
UNTIMED_CHECKS = {
    "Engine": "arithmetic.int8",
    "Clamp at -128": "arithmetic.clamp",
    "FP8": "arithmetic.fp8",
    "FP8 with INT8": "arithmetic.fp8_with_int8",
    "FP8 attention": "arithmetic.fp8_attention",
    "INT4": "arithmetic.int4",
    "Copies": "runtime.copies",
    "Profiles": "runtime.profiles",
    "Shape tensors": "runtime.shape_tensors",
    "Data-dependent shapes": "runtime.data_dependent_shapes",
    "Streaming": "calibration.streaming",
    "Calibrator": "calibration.calibrator",
    "--implicit": "calibration.implicit",
    "--device cuda": "calibration.device_cuda",
    "--version-compatible": "arithmetic.version_compatible",
    "Table": "tables.on_the_gpu",
    "DLA with a table": "tables.on_dla",
    "DLA with Q/DQ": "arithmetic.dla_with_pairs",
}
TIMED_CHECKS = {
    "INT8 against FP16": "speed.int8_against_fp16",
    "Per-token scales": "speed.per_token_scales",
    "Settled kernels": "speed.settled_kernels",
    "Timing noise": "speed.timing_noise",
    "bench": "speed.bench",
    "--layers": "speed.layers",
    "--tune": "speed.tune",
    "--device cuda against the CPU": "calibration.device_speed",
}
PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
BUDGET_S = 285.0  # which leaves time to start, and to clean up
_CHECK_SHARE = 0.4  # of the budget, for one among several: so a hang cannot cost all the rest
_CORES_FOR_A_CHECK, _MOST_AT_ONCE = 2, 4
_MOST_LINES = 12


@dataclass(frozen=True)
class CheckOutcome:
    title: str
    status: str
    detail: str


@dataclass(frozen=True)
class Checkup:
    """Field names are the keys of `trtq doctor --full --json`."""

    machine: dict[str, str]
    checks: list[CheckOutcome]

    def count(self, status: str) -> int:
        return sum(each.status == status for each in self.checks)

    @property
    def text(self) -> str:
        """One block, to paste into a bug report."""
        width = max(map(len, self.machine)) + 2
        lines = ["```text", *(f"{name:<{width}}{row}" for name, row in self.machine.items()), ""]
        for each in self.checks:
            first, *rest = each.detail.strip().splitlines() or [""]
            lines.append(f"{each.status:<9}{each.title}: {first}")
            lines += [" " * 9 + line for line in rest[-_MOST_LINES:]]
        summary = (
            f"{self.count(PASSED)} passed, {self.count(FAILED)} failed, "
            f"{self.count(SKIPPED)} skipped and so not verified."
        )
        return "\n".join([*lines, "", summary, "```"])

    @property
    def failure(self) -> TrtqError | None:
        if self.count(FAILED):
            return CheckError("a check failed. Please report it, with the block above.")
        if not self.count(PASSED):
            return MachineError("nothing could be checked. `trtq doctor` says how to mend that.")
        return None


def check_gpu(word: str = "", speed_shape: Sequence[int] = (16, 56, 56)) -> Checkup:
    """Run the checks that have `word` in their title."""
    deadline, every = time.monotonic() + BUDGET_S, UNTIMED_CHECKS | TIMED_CHECKS
    titles = [title for title in every if word.lower() in title.lower()]
    if not titles:
        raise InputError(f"-k {word!r} is in no check's title. They are: {', '.join(every)}.")
    diagnoses = diagnose()
    machine = _describe_machine(diagnoses)
    if not any(each.ok for each in diagnoses if each.name == "GPU"):
        return Checkup(machine, [CheckOutcome(title, SKIPPED, "no GPU") for title in titles])

    limit_s = BUDGET_S * (_CHECK_SHARE if len(titles) > 1 else 1)
    untimed = [title for title in titles if title in UNTIMED_CHECKS]
    timed = [title for title in titles if title in TIMED_CHECKS]
    with temporary_folder() as scratch:
        runner = _CheckRunner(scratch, tuple(speed_shape), limit_s)
        # The timed checks get at least half of the time, however slow the builder is.
        halfway = (time.monotonic() + deadline) / 2 if timed else deadline
        outcomes = runner.run_side_by_side(untimed, halfway)
        outcomes += [runner.run(title, deadline) for title in timed]
    return Checkup(machine, outcomes)


@dataclass(frozen=True)
class _CheckRunner:
    scratch: Path
    speed_shape: tuple[int, ...]
    limit_s: float  # for one check

    def run_side_by_side(self, titles: Sequence[str], deadline: float) -> list[CheckOutcome]:
        at_once = min(_MOST_AT_ONCE, max(1, core_count() // _CORES_FOR_A_CHECK))
        # Its threads are daemons, so Ctrl-C does not wait for them. Their children die with them.
        with ThreadPool(at_once) as pool:
            return pool.map(lambda title: self.run(title, deadline), titles, chunksize=1)

    def run(self, title: str, deadline: float) -> CheckOutcome:
        left_s = deadline - time.monotonic()
        alone = f"-k '{title.lstrip('-')}'"
        out_of_time = CheckOutcome(title, SKIPPED, f"out of time; {alone} gives it more")
        if left_s <= 0:
            return out_of_time
        log.info("Checking: %s", title)
        function = (UNTIMED_CHECKS | TIMED_CHECKS)[title]
        folder = self.scratch / ("timed" if title in TIMED_CHECKS else function)
        folder.mkdir(exist_ok=True)
        arguments = [self.speed_shape] if title == "INT8 against FP16" else []
        order = {"function": function, "arguments": arguments, "folder": str(folder)}
        # What is timed on a shared GPU stays out of the user's timing cache, and the timed checks'.
        environment = dict.fromkeys(("XDG_CACHE_HOME", "TMPDIR"), str(folder))
        try:
            status, detail = call_in_child(
                f"{__name__}:_run_in_child",
                order,
                environment=environment,
                timeout_s=min(self.limit_s, left_s),
            )
        except ChildDied as death:
            if isinstance(death, ChildHung) and left_s < self.limit_s:
                return out_of_time
            status, detail = FAILED, f"the process {death.how}\n{death.output}"
        except (RuntimeError, TrtqError) as error:  # trtq itself did not import, or start
            status, detail = FAILED, str(error).strip().splitlines()[-1]
        return CheckOutcome(title, status, detail)


def _run_in_child(order: dict[str, Any], send: Send) -> tuple[str, str]:
    os.chdir(order["folder"])
    module, name = order["function"].split(".")
    try:
        check = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        return PASSED, check(*order["arguments"])
    except Lacking as reason:
        return SKIPPED, str(reason)
    except (Missed, TrtqError) as error:
        return FAILED, str(error)
    except Exception as error:
        return FAILED, f"{error!r}\n{traceback.format_exc(limit=-3)}"


def _describe_machine(diagnoses: Sequence[Diagnosis]) -> dict[str, str]:
    checkout, commit = Path(__file__).resolve().parents[3], ""
    if (checkout / ".git").exists():
        commit = _first_line_of("git", "-C", str(checkout), "describe", "--always", "--dirty")
    driver = _first_line_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    rows = {
        "trtq": f"{__version__} ({commit})" if commit else __version__,
        "System": platform.platform(),
        "Driver": driver or "not reported by nvidia-smi",
    }
    with contextlib.suppress(OSError):
        rows["JetPack"] = Path("/etc/nv_tegra_release").read_text().partition("\n")[0]
    rows |= {found.name: found.detail for found in diagnoses if not found.name.startswith("trtq ")}
    installed = [wheel for backend in compat.MODULES for wheel in wheels.installed(backend)]
    rows["Wheels"] = ", ".join(f"{wheel.name} {wheel.version}" for wheel in installed) or "none"
    return rows


def _first_line_of(*command: str) -> str:
    """Nothing if the command fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip().partition("\n")[0]
