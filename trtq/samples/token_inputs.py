"""What each input of a text model is for, by the names that exporters give them."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtq.graph.signature import Array, Shape, TensorSpec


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


class TokenizedText(NamedTuple):
    """One text. Each array has a value for each token."""

    ids: Array
    types: Array
    mask: Array

    def repeated(self, length: int) -> TokenizedText:
        return TokenizedText(*(np.resize(each, length) for each in self))


# The first that is found in the name counts.
_NAMES = (
    (Role.USES_CACHE, r"use_(cache|past)"),
    (Role.LOGITS_KEPT, r"logits_to_keep"),
    (Role.PAST_LENGTH, r"past_(seq(uence)?_)?len"),
    (Role.TOTAL_LENGTH, r"total_(seq(uence)?_)?len"),
    (Role.CACHE_POSITIONS, r"cache_position"),
    (Role.POSITIONS, r"position|pos_ids"),
    (Role.TOKEN_TYPES, r"type_ids|token_type|segment"),
    (Role.MASK, r"^(?!encoder|pixel|global|.*padding).*mask"),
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


def named_for(role: Role, roles: Mapping[str, Role]) -> list[str]:
    return [name for name, each in roles.items() if each is role]


def shape_for(spec: TensorSpec, role: Role, batch: int, new: int, past: int = 0) -> Shape:
    """In a run of `new` tokens, after `past` that are in a cache."""
    if role in (Role.TOKENS, Role.TOKEN_TYPES, Role.POSITIONS, Role.MASK, Role.CACHE_POSITIONS):
        declared = spec.shape or ("?",) * (1 if role is Role.CACHE_POSITIONS else 2)
        length = past + new if role is Role.MASK else new
        length = declared[-1] if isinstance(declared[-1], int) else length
        return (batch, length)[-len(declared) :]
    return tuple(size if isinstance(size, int) else batch for size in spec.shape or ())


def first_value(spec: TensorSpec, role: Role, tokens: TokenizedText, batch: int) -> Array:
    """For `batch` rows of one text, with nothing in a cache."""
    count = len(tokens.ids)
    shape = shape_for(spec, role, batch, count)
    values: Array | int = 0
    if role is Role.TOKENS:
        values = tokens.ids
    elif role is Role.TOKEN_TYPES:
        values = tokens.types
    elif role is Role.MASK:  # longer than the text beside a cache that is filled in place
        values = np.pad(tokens.mask, (0, max(0, shape[-1] - count)))
    elif role is Role.POSITIONS:
        values = np.maximum(np.arange(count) - tokens.mask.argmax(), 0)  # from the first token
    elif role is Role.CACHE_POSITIONS:
        values = np.arange(count)
    elif role is Role.TOTAL_LENGTH:
        values = count
    return np.broadcast_to(values, (*shape[:-1], *np.shape(values)) if np.ndim(values) else shape)


def _could_be_tokens(spec: TensorSpec) -> bool:
    is_wide_integer = spec.dtype.kind in "iu" and spec.dtype.itemsize >= 4
    return is_wide_integer and (spec.shape is None or len(spec.shape) == 2)
