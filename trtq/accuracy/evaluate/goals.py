"""What a result must reach."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from trtq.accuracy.evaluate.judge import Criteria
from trtq.accuracy.evaluate.user_metric import UserMetric
from trtq.errors import CheckError, InputError
from trtq.options import DEFAULT_MIN_SQNR_DB
from trtq.results import Accuracy, Agreement

MOST_DISAGREEMENT = 0.10  # beyond the FP16 model's, unless the user gives --max-drop
ALLOW_IT = "name the task with --metric and give a wider --max-drop"
_STANDARD_ERRORS = 1.645  # 95%, one-sided


@dataclass(frozen=True, kw_only=True)
class Goals:
    """`max_drop` is on `metric`, or if there is none on the agreement that `criteria` ask for."""

    criteria: Criteria = field(default_factory=Criteria)
    floor_db: float | None = None  # None: that of the task
    metric: UserMetric | None = None
    max_drop: float | None = None
    flags: tuple[str, ...] = ()  # that the user gave for them

    def missed_by(self, accuracy: Accuracy) -> str | None:
        """In words. With no figure, nothing is known to be missed."""
        floors = (self.floor_db, accuracy.min_sqnr_db, DEFAULT_MIN_SQNR_DB)
        floor_db = next(each for each in floors if each is not None)
        if accuracy.low_db is not None and accuracy.low_db < floor_db:
            return missed_floor(accuracy, floor_db)
        if self.max_drop is None or accuracy.metric is None or accuracy.float_metric is None:
            return None
        is_missed = exceeds(accuracy.float_metric - accuracy.metric, self.max_drop)
        return missed_metric(accuracy, self.max_drop) if is_missed else None

    def require(self, accuracy: Accuracy, subject: str) -> None:
        """A goal that the user set never passes for want of a figure."""
        if self.flags and accuracy.sqnr_db is None:
            raise InputError(
                f"{self.flags[0]} cannot be held, since the result could not be measured.",
                "That takes real samples in --calib, and a model that ONNX Runtime can run. "
                "Nothing was written.",
            )
        if missed := self.missed_by(accuracy):
            raise CheckError(
                f"in {subject}, {missed}.",
                "It was not written. Lower the target, or keep more in float with --exclude or "
                "--remainder fp32.",
            )


def exceeds(drop: float, allowed: float) -> bool:
    """1 - 0.98 is a hair over 0.02."""
    return drop > allowed and not math.isclose(drop, allowed)


def missed_floor(accuracy: Accuracy, floor_db: float) -> str:
    worst = min(accuracy.readouts or accuracy.outputs, key=lambda output: output.sqnr_db)
    reached = f"{worst.name!r} reaches {worst.sqnr_db:.1f} dB"
    if accuracy.sqnr_low_db is not None and worst.sqnr_db >= floor_db:
        reached += f" and on fresh data may reach only {accuracy.sqnr_low_db:.1f}"
    return f"{reached}, below --min-sqnr {floor_db:g}"


def missed_metric(accuracy: Accuracy, max_drop: float) -> str:
    return (
        f"the metric falls from {accuracy.float_metric:.6g} to {accuracy.metric:.6g}, by more than "
        f"--max-drop {max_drop:g}"
    )


def missed_agreement(value: float, in_fp16: float) -> str:
    return f"agreement with the float model is {value:.1%}, where FP16 has {in_fp16:.1%}"


def chance_in_the_metric(accuracy: Accuracy) -> tuple[float, int] | None:
    """What chance could explain of it, and its number of cases. Unknown for the user's own."""
    if accuracy.task and accuracy.task.quantized == accuracy.metric:
        return _STANDARD_ERRORS * accuracy.task.error_of_change, accuracy.task.count
    if accuracy.agreement and accuracy.agreement.value == accuracy.metric:
        return sampling_error(accuracy.agreement), accuracy.agreement.count
    return None


def sampling_error(agreement: Agreement) -> float:
    """What chance could explain. A few cases that all go one way show no spread, so it is at least
    that of as many independent ones, with Laplace's estimate of their rate."""
    rate = (agreement.value * agreement.count + 1) / (agreement.count + 2)
    independent = math.sqrt(rate * (1 - rate) / max(agreement.count, 1))
    return _STANDARD_ERRORS * max(agreement.standard_error, independent)
