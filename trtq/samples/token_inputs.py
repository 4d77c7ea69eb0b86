"""What each input of a text model is for, by the names that exporters give them."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence

from trtq.graph.signature import TensorSpec


class Role(enum.Enum):
    TOKENS = enum.auto()
    MASK = enum.auto()  # 1 for each token, those in the cache included
    TOKEN_TYPES = enum.auto()
    POSITIONS = enum.auto()
    CACHE_POSITIONS = enum.auto()  # positions with no batch axis, which count padding too
    PAST_LENGTH = enum.auto()
    TOTAL_LENGTH = enum.auto()
    USES_CACHE = enum.auto()
    LOGITS_KEPT = enum.auto()  # of how many last tokens; 0 is all


# The first that is found in the name counts.
_NAMES = (
    (Role.USES_CACHE, r"use_(cache|past)"),
    (Role.LOGITS_KEPT, r"logits_to_keep"),
    (Role.PAST_LENGTH, r"past_(seq(uence)?_)?len"),
    (Role.TOTAL_LENGTH, r"total_(seq(uence)?_)?len"),
    (Role.CACHE_POSITIONS, r"cache_position"),
    (Role.POSITIONS, r"position|pos_ids"),
    (Role.TOKEN_TYPES, r"type_ids|token_type|segment"),
    (Role.MASK, r"^(?!encoder|pixel|global).*mask"),
    (Role.TOKENS, r"(^|[^a-z])(ids|idx|tokens?|text)($|[^a-z])"),
)


def roles_of(inputs: Sequence[TensorSpec]) -> dict[str, Role]:
    """By input name. An input that is none of these is left out."""
    roles = {}
    for spec in inputs:
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", spec.name).lower()
        role = next((role for role, pattern in _NAMES if re.search(pattern, name)), None)
        if role is Role.MASK or (role and spec.dtype.kind in "biu"):
            roles[spec.name] = role
    if Role.TOKENS not in roles.values():
        unnamed = [spec for spec in inputs if spec.name not in roles and _could_be_tokens(spec)]
        if len(unnamed) == 1:
            roles[unnamed[0].name] = Role.TOKENS
    return roles


def named_for(role: Role, roles: dict[str, Role]) -> list[str]:
    return [name for name, each in roles.items() if each is role]


def _could_be_tokens(spec: TensorSpec) -> bool:
    is_wide_integer = spec.dtype.kind in "iu" and spec.dtype.itemsize >= 4
    return is_wide_integer and (spec.shape is None or len(spec.shape) == 2)
