"""Which tasks a model's outputs make plain. An output that could be anything is judged as it is."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterator

from trtq.accuracy import tasks
from trtq.accuracy.tasks.task import Clues, Task
from trtq.errors import InputError
from trtq.options import RAW


@functools.cache
def task_types() -> list[type[Task]]:
    """Those of every file in this folder, in the order that they are looked for."""
    for module in pkgutil.iter_modules(tasks.__path__):
        importlib.import_module(f"{tasks.__name__}.{module.name}")

    def descendants(base: type[Task]) -> Iterator[type[Task]]:
        for each in base.__subclasses__():
            yield from (each, *descendants(each))

    return sorted(descendants(Task), key=lambda each: each.rank)  # type: ignore[type-abstract]


def require_kind(kind: str, *, needs_agreement: bool) -> None:
    types = [each for each in task_types() if each.can_be_asked]
    kinds = [*dict.fromkeys(each.kind for each in types), RAW]
    if kind not in kinds:
        raise InputError(f"--metric {kind!r} is no file, and not one of {', '.join(kinds)}.")
    if needs_agreement and not any(each.has_agreement for each in types if each.kind == kind):
        raise InputError(
            f"--metric {kind} has no agreement to drop. Use --min-sqnr, not --max-drop."
        )


def find_tasks(clues: Clues, asked: str | None) -> list[Task]:
    """Each output has at most one. Those of the kind that is `asked` for come first."""
    if asked == RAW:
        return []
    found: list[Task] = []

    def claim(types: list[type[Task]], *, is_asked: bool) -> None:
        for kind in types:
            for name in (tensor.name for tensor in clues.graph.outputs):
                is_taken = any(name in (*each.outputs, *each.unread) for each in found)
                if is_taken or (is_asked and found):
                    continue
                if kind.needs_equal_shapes and not clues.values[name].size:
                    continue
                if task := kind.find(clues, name, is_asked=is_asked):
                    found.append(task)

    if asked is not None:
        wanted = [each for each in task_types() if each.kind == asked]
        claim(wanted, is_asked=False)
        claim(wanted, is_asked=True)
        if not found:
            shapes = ", ".join(
                f"{t.name} {list(clues.values[t.name].shape)}" for t in clues.graph.outputs
            )
            raise InputError(
                f"--metric {asked} needs an output of {wanted[-1].form}, and the model has "
                f"{shapes[:300]}. Choose another kind, or define agreement(want, got) in a file."
            )
    claim(task_types(), is_asked=False)
    return found
