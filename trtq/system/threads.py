"""Spreading work over the cores."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
R = TypeVar("R")
ForEach: TypeAlias = Callable[[Callable[[Any], None], Iterable[Any]], object]
_USUAL_NUMPY_WORKERS = 4  # few, since each holds a weight, which may be huge


def core_count() -> int:
    """The cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(count or 1, _quota() or count or 1))


@functools.cache
def _quota() -> int | None:
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return None
    return -(-quota // period)


def in_order(work: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """`map` on threads. Unlike `Executor.map`, it reads only far enough ahead to keep them busy."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers + workers // 4:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def each_layer(
    work: Callable[[T], R], items: Iterable[T], affordable: int = 0
) -> Generator[R, None, None]:
    """`map`, for NumPy's work on one layer or tensor at a time. The caller may know that memory
    makes more workers `affordable` than the usual few."""
    return in_order(work, items, min(core_count(), max(affordable, _USUAL_NUMPY_WORKERS)))


@contextlib.contextmanager
def spare_cores(workers: int) -> Iterator[ForEach]:
    """Yield a `for` loop that spreads over all cores, unless `workers` keep them busy already."""
    with ThreadPoolExecutor(core_count()) as pool:
        spread: Any = pool.map if workers < core_count() else map
        yield lambda work, items: list(spread(work, items))


@contextlib.contextmanager
def meanwhile(work: Callable[[], R]) -> Iterator[Future[R]]:
    """Do `work` on another thread during the block."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(work)
