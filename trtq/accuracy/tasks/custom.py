"""The user's own `agreement(want, got)`, which may take the run's inputs as well."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from trtq.accuracy.tasks.task import Case, Clues, Task, counted
from trtq.graph.signature import Feed


@dataclass(kw_only=True)
class UserAgreement(Task):
    """The mean of `function` over the runs. The readouts are still those that trtq finds."""

    kind = "custom"
    rank = 0
    can_be_asked = needs_equal_shapes = False

    outputs: tuple[str, ...]
    function: Callable[[Feed, Feed, Feed], float]

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        return None

    def compare(self, case: Case) -> tuple[float, int]:
        want, got = ({name: each[name] for name in self.outputs} for each in (case.want, case.got))
        return self.function(*map(case.rows_of, (want, got, case.feed))), 1

    def words(self, value: float, count: int) -> str:
        return f"{value:.6g} by your agreement(), over {counted(count, 'run')}"
