"""Union-find."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T", int, str)


class DisjointSets(Generic[T]):
    """Everything starts in a set of its own. A set's root is its least member."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def root(self, member: T) -> T:
        while (parent := self._parent.get(member, member)) != member:
            self._parent[member] = self._parent.get(parent, parent)
            member = parent
        return member

    def join(self, first: T, second: T) -> None:
        first, second = self.root(first), self.root(second)
        self._parent[max(first, second)] = min(first, second)

    def partition(self, members: Iterable[T]) -> list[list[T]]:
        """`members` by set, in their own order."""
        sets: dict[T, list[T]] = {}
        for member in members:
            sets.setdefault(self.root(member), []).append(member)
        return list(sets.values())
