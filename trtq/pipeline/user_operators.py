"""What holds while a command works on a model: its warnings, and the user's own operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trtq.errors import InputError
from trtq.graph.protos import all_nodes
from trtq.graph.source import ModelSource
from trtq.options import DataOptions
from trtq.ort.runtime import has_operator
from trtq.ort.supplied import SuppliedOperators, supplying
from trtq.pipeline.model import blaming_fairly
from trtq.samples.scripts import forget_helpers, importing_beside, load_script
from trtq.system.progress import collected_warnings


@contextlib.contextmanager
def working_on(source: ModelSource, options: DataOptions) -> Iterator[list[str]]:
    """Yields the warnings so far."""
    with contextlib.ExitStack() as stack:
        warnings = stack.enter_context(collected_warnings())
        stack.callback(forget_helpers)
        libraries: list[Path] = []
        functions: dict[str, Callable[..., Any]] = {}
        for each in options.custom_ops:
            if isinstance(each, Path) and each.suffix.lower() != ".py":
                libraries.append(each)
            elif isinstance(each, Path):
                stack.enter_context(importing_beside(each))
                functions |= _for_the_model(source, vars(load_script(each, "operators")), str(each))
            else:
                functions |= _for_the_model(source, each, "custom_ops")
        stack.enter_context(supplying(SuppliedOperators(libraries, functions)))
        stack.enter_context(blaming_fairly(source))
        yield warnings


def _for_the_model(
    source: ModelSource, defined: Mapping[str, Any], label: str
) -> dict[str, Callable[..., Any]]:
    """The functions that are named after one of its custom operators."""
    skeleton = source.skeleton
    nodes = [*all_nodes(skeleton.graph), *(n for each in skeleton.functions for n in each.node)]
    custom = sorted({n.op_type for n in nodes if not has_operator(n.domain, n.op_type)})
    found = {op: defined[op] for op in custom if callable(defined.get(op))}
    if not found:
        wanted = f"Name it {' or '.join(custom)}." if custom else "The model has none: drop it."
        raise InputError(f"{label} has no function that is named after a custom operator. {wanted}")
    return found
