"""A decoder with a KV cache: which output feeds which input, and the feed of its next step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtq.graph.signature import Array, Feed, TensorSpec
from trtq.samples.feedback import likely_pairs
from trtq.samples.token_inputs import Role, named_for, roles_of


@dataclass(frozen=True)
class Decoder:
    """`pairs` gives the input that each output feeds. `token_ids` is an input's name."""

    pairs: Mapping[str, str]
    token_ids: str
    roles: Mapping[str, Role]
    inputs: tuple[TensorSpec, ...]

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


def _longer_mask(mask: Array, spec: TensorSpec) -> Array:
    """With one more token to attend to."""
    if mask.ndim > 2:  # a row for each new token; the last row ends in the value for "attend"
        row = mask[..., -1:, :]
        return np.concatenate([row, row.max(-1, keepdims=True)], -1)
    if spec.shape and isinstance(spec.shape[-1], int):  # of a cache that is filled in place
        return np.maximum(mask, np.concatenate([mask[..., :1], mask[..., :-1]], -1))
    return np.concatenate([mask, np.ones_like(mask[..., :1])], -1)
