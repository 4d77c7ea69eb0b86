"""Texts as a model's inputs, through its own tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import TensorSpec
from trtq.samples import profile
from trtq.samples.decoding import find_decoder
from trtq.samples.matching import describe_inputs
from trtq.samples.prompts import add_prompts
from trtq.samples.provenance import Provenance
from trtq.samples.reading import Reading
from trtq.samples.store import Account
from trtq.samples.text_files import Text, read_texts
from trtq.samples.token_inputs import Role, first_value, named_for, roles_of
from trtq.samples.tokenizing import Tokenizer
from trtq.system.progress import track

_PADDED_TO = 8  # so that the samples hold some padding, as batches do, and few lengths
_Texts = Iterator[tuple[Provenance, Text]]


def takes_text(inputs: Sequence[TensorSpec]) -> bool:
    return Role.TOKENS in roles_of(inputs).values()


def add_text_files(files: Sequence[Path], reading: Reading) -> Account:
    """Each file is read twice, so that memory holds only one."""
    read = functools.lru_cache(maxsize=1)(read_texts)

    def texts() -> _Texts:
        for path in files:
            for number, text in read(path):
                yield Provenance(f"{path}, line {number}", path), text

    total = sum(len(read(path)) for path in files)
    return _add(texts(), total, reading)


def add_texts(texts: Sequence[str], reading: Reading) -> Account:
    """From a list in Python."""
    names = (Provenance(f"{reading.label}, item {n}") for n in range(1, len(texts) + 1))
    return _add(zip(names, ((text,) for text in texts), strict=True), len(texts), reading)


def _add(texts: _Texts, total: int, reading: Reading) -> Account:
    if not total:
        raise InputError(f"{reading.label} holds no text. Write one text a line.")
    decoder = find_decoder(reading.inputs, reading.model.outputs if reading.model else ())
    roles = decoder.roles if decoder else roles_of(reading.inputs)
    ids = _token_input(reading, roles, decoder.pairs.values() if decoder else ())
    tokenizer, places = Tokenizer(reading), set(reading.chosen(total))
    chosen = ((x._replace(place=n), text) for n, (x, text) in enumerate(texts) if n in places)
    chosen_texts = track(chosen, "Reading texts", len(places))
    if decoder:
        return add_prompts(chosen_texts, total, decoder, tokenizer, reading)

    shortest, longest = profile.length_range(reading.inputs, reading.options, ids, -1)
    longest = longest or max(tokenizer.most_tokens, shortest)
    has_mask, batch = Role.MASK in roles.values(), reading.batch_of(ids)
    lengths = set()
    for origin, text in chosen_texts:
        tokens = tokenizer.encode(text, longest, origin.name)
        length = len(tokens.ids) + (-len(tokens.ids) % _PADDED_TO if has_mask else 0)
        tokens = tokenizer.lengthened(tokens, min(max(length, shortest), longest), has_mask)
        feed = {x.name: first_value(x, roles[x.name], tokens, 1) for x in reading.inputs}
        reading.add(feed, batch if len(ids.shape or "??") > 1 else 1, origin)
        lengths.add(len(tokens.ids))
    reading.warnings.extend(tokenizer.doubts())
    span = " to ".join(map(str, np.unique([min(lengths), max(lengths)])))
    return Account(total=total, kind="text", preprocessing=f"{tokenizer}, {span} tokens")


def _token_input(
    reading: Reading, roles: Mapping[str, Role], states: Collection[str]
) -> TensorSpec:
    """Refuses a model that needs more than text can give."""
    names = named_for(Role.TOKENS, roles)
    if not names:
        raise InputError(
            f"{reading.label} holds text, and the model takes no token ids: it has "
            f"{describe_inputs(reading.inputs)}. Give arrays, images or sound."
        )
    for spec in reading.inputs:
        is_known = spec.name in roles and spec.name not in names[1:] and len(spec.shape or ()) <= 2
        if not is_known and spec.name not in states:
            raise InputError(
                f"input {spec.name!r} ({spec}) cannot be made from text. If it is always the same, "
                "give it with --freeze. Else make the arrays in a .py with load_data()."
            )
    return next(spec for spec in reading.inputs if spec.name == names[0])
