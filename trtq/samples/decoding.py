"""A decoder with a KV cache: which output feeds which input, and the feed of each step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import Array, Feed, Shape, TensorSpec
from trtq.samples.feedback import likely_pairs
from trtq.samples.token_inputs import (
    Role,
    TokenizedText,
    first_value,
    named_for,
    roles_of,
    shape_for,
)


@dataclass(frozen=True)
class Decoder:
    """`pairs` gives the input that each output feeds. `token_ids` is an input's name."""

    pairs: Mapping[str, str]
    token_ids: str
    roles: Mapping[str, Role]
    inputs: tuple[TensorSpec, ...]

    def spec(self, name: str) -> TensorSpec:
        return next(spec for spec in self.inputs if spec.name == name)

    def length_axis(self, state: TensorSpec) -> int | None:
        """The axis along which a state grows. None for one of a fixed size."""
        others = [axis for axis in _dynamic_axes(state) if axis != self._batch_axis(state)]
        return others[-1] if others else None

    def _batch_axis(self, state: TensorSpec) -> int | None:
        shape, (batch, *rest) = state.shape or (), self.spec(self.token_ids).shape or "??"
        dynamic = _dynamic_axes(state)
        if batch != "?" and isinstance(batch, str) and rest and batch in shape:
            return shape.index(batch)
        could_be_one = len(dynamic) > 1 or (dynamic == [0] and isinstance(batch, str) and rest)
        return dynamic[0] if could_be_one else None

    def shape_of(self, spec: TensorSpec, batch: int, new: int, past: int) -> Shape:
        """In a run of `new` tokens, after `past` that are in the cache."""
        if spec.name in self.roles:
            return shape_for(spec, self.roles[spec.name], batch, new, past)
        known = {self._batch_axis(spec): batch, self.length_axis(spec): past}
        sizes = [known.get(axis, size) for axis, size in enumerate(spec.shape or "?")]
        if any(isinstance(size, str) for size in sizes):
            raise InputError(
                f"the cache {spec.name!r} is {spec}, so its size at the start is not known. Export "
                "the model with only its batch and its length dynamic, or give arrays."
            )
        return tuple(map(int, sizes))

    def first_feed(self, tokens: TokenizedText, batch: int) -> Feed:
        """Of a prompt in each of `batch` rows, with an empty cache."""
        feed = {}
        for spec in self.inputs:
            if spec.name in self.roles:
                value = first_value(spec, self.roles[spec.name], tokens, batch)
            else:
                value = np.zeros(self.shape_of(spec, batch, len(tokens.ids), 0))
            feed[spec.name] = value.astype(spec.dtype)
        return feed

    def next_feed(self, feed: Feed, outputs: Feed, tokens: Array | Sequence[int]) -> Feed:
        """The step after `feed`, which gave `outputs`. `tokens` has the next one for each row."""
        following = dict(feed)
        for output, name in self.pairs.items():
            if outputs[output].size:  # a merged decoder returns cross-attention's cache only once
                following[name] = np.array(outputs[output], feed[name].dtype)
        for spec in self.inputs:
            if spec.name in self.roles and spec.name in feed:
                value = self._next_value(spec, feed, np.asarray(tokens))
                following[spec.name] = np.array(value, feed[spec.name].dtype)
        return following

    def _next_value(self, spec: TensorSpec, feed: Feed, tokens: Array) -> Array:
        value, ids = feed[spec.name], feed[self.token_ids]
        role = self.roles[spec.name]
        if role is Role.TOKENS:
            return tokens.reshape(*ids.shape[:-1], 1)
        if role is Role.MASK:
            return _longer_mask(value, spec)
        if role is Role.TOKEN_TYPES:
            return value[..., -1:]
        if role in (Role.POSITIONS, Role.CACHE_POSITIONS):
            return np.asarray(value.max(-1, keepdims=True) + 1)
        if role is Role.PAST_LENGTH:
            return value + ids.shape[-1]
        if role is Role.TOTAL_LENGTH:
            return value + 1
        if role is Role.USES_CACHE:
            return np.ones_like(value)
        return value


def find_decoder(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Decoder | None:
    """None unless the model takes token ids and a state, and returns the next state."""
    pairs = likely_pairs(inputs, outputs)
    roles = roles_of([spec for spec in inputs if spec.name not in pairs.values()])
    tokens = named_for(Role.TOKENS, roles)
    if not pairs or len(tokens) != 1:
        return None
    return Decoder(pairs, tokens[0], roles, tuple(inputs))


def _dynamic_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)]


def _longer_mask(mask: Array, spec: TensorSpec) -> Array:
    """With one more token to attend to."""
    if mask.ndim > 2:  # a row for each new token; the last row ends in the value for "attend"
        row = mask[..., -1:, :]
        return np.concatenate([row, row.max(-1, keepdims=True)], -1)
    if spec.shape and isinstance(spec.shape[-1], int):  # of a cache that is filled in place
        return np.maximum(mask, np.concatenate([mask[..., :1], mask[..., :-1]], -1))
    return np.concatenate([mask, np.ones_like(mask[..., :1])], -1)
