"""Prompts as a decoder's samples: it is run on each, and goes on from some for a few steps.

A prompt's first run has an empty cache, so it is small to keep. Only the steps hold a cache, and
there are at most `_DECODED * STEPS` of those, however many prompts there are.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import Array, Feed, Profile, ShapeRange, TensorSpec
from trtq.samples import profile
from trtq.samples.decoding import Decoder
from trtq.samples.feedback import Stream
from trtq.samples.provenance import Provenance
from trtq.samples.reading import Reading
from trtq.samples.store import Account
from trtq.samples.text_files import Text
from trtq.samples.token_inputs import Role, TokenizedText, named_for
from trtq.samples.tokenizing import Tokenizer
from trtq.system.progress import track

STEPS = 4
_DECODED = 8  # prompts
_FED_SINGLY = 16  # tokens of a prompt, to a model that takes only one at a time


def add_prompts(
    texts: Iterable[tuple[Provenance, Text]],
    total: int,
    decoder: Decoder,
    tokenizer: Tokenizer,
    reading: Reading,
) -> Account:
    if reading.run_model is None:
        raise InputError(
            "a decoder is run on its own cache to make samples of text, which only trtq's "
            "commands do. Give arrays here."
        )
    ids, options = decoder.spec(decoder.token_ids), reading.options
    shortest, at_once = profile.length_range(reading.inputs, options, ids, -1)
    steps, room = _steps_and_room(decoder, tokenizer, reading)
    longest = max(shortest, min(_FED_SINGLY if at_once == 1 else at_once or room, room))
    prompts = [(tokenizer.encode(text, longest, origin.name), origin) for origin, text in texts]
    prompts.sort(key=lambda each: hashlib.sha256(each[0].ids.tobytes()).digest())
    reading.warnings.extend(tokenizer.doubts())

    # Counted from the end, since the last prompts are held out and must have steps among them.
    stride = min(max(len(prompts) // _DECODED, 1), _DECODED)
    decoded = range(len(prompts))[::-stride][: _DECODED if steps else 0]
    fed: list[frozenset[str]] = []
    for number, (tokens, origin) in enumerate(track(prompts, "Running the prompts", len(prompts))):
        tokens = tokens.repeated(max(shortest, len(tokens.ids)))
        first = 1 if at_once == 1 else len(tokens.ids)
        feed = decoder.first_feed(
            TokenizedText(*(x[:first] for x in tokens)), reading.batch_of(ids)
        )
        following = [*tokens.ids[first:], *[None] * steps] if number in decoded else []
        reading.add(feed, 1, origin)
        fed.append(frozenset())
        for step, token in enumerate(following, 1):
            outputs = reading.run_model(feed)
            likeliest = _likeliest(outputs, decoder, feed[ids.name])
            chosen = likeliest if token is None else np.full_like(likeliest, token)
            feed = decoder.next_feed(feed, outputs, chosen)
            reading.add(feed, 1, origin._replace(name=f"{origin.name}, step {step}"))
            fed.append(frozenset(decoder.pairs.values()))

    lengths = np.unique([len(tokens.ids) for tokens, _ in prompts])
    span = " to ".join(map(str, np.unique(lengths[[0, -1]])))
    text = f"{tokenizer}, {len(prompts)} prompts of {span} tokens"
    if decoded:
        text += f"; {len(decoded)} decoded for {steps} steps"
    stream = Stream(decoder.pairs, fed)
    return Account(total=total, kind="text", preprocessing=text, stream=stream, decoder=decoder)


def _steps_and_room(decoder: Decoder, tokenizer: Tokenizer, reading: Reading) -> tuple[int, int]:
    """How many steps the shapes allow, and how many tokens that leaves for a prompt."""
    inputs, options = reading.inputs, reading.options
    ids = decoder.spec(decoder.token_ids)
    ranges = profile.size_ranges(inputs, options, ids, -1)
    steps = STEPS if min(shortest for shortest, _ in ranges) <= 1 else 0
    asked = max(longest or 0 for _, longest in ranges)
    limit = max(tokenizer.most_tokens, asked)
    for name in named_for(Role.MASK, decoder.roles):
        if isinstance(size := (decoder.spec(name).shape or "?")[-1], int):
            limit = size
    state = decoder.spec(next(iter(decoder.pairs.values())))
    if (axis := decoder.length_axis(state)) is not None:
        most = profile.length_range(inputs, options, state, axis)[1]
        if most == 0:
            steps = 0
        elif most is not None:
            limit = min(limit, most + 1)
    steps = min(steps, limit - 1)
    return steps, limit - steps


def _likeliest(outputs: Feed, decoder: Decoder, ids: Array) -> Array:
    """The next token of each row."""
    rows = len(ids) if ids.ndim > 1 else 1
    names = [name for name in outputs if name not in decoder.pairs]
    if not names:
        raise InputError("the decoder returns only its cache. Export it with its logits.")
    values = outputs[next((name for name in names if "logit" in name.lower()), names[0])]
    if values.dtype.kind in "iu":  # it chose for itself
        return values.reshape(rows, -1)[:, -1]
    return np.asarray(values.reshape(rows, -1, values.shape[-1])[:, -1].argmax(-1))


def phases(decoder: Decoder, seen: Profile) -> Sequence[Profile]:
    """A profile for the prompts and one for the steps, from the shapes that both had together.

    None if the samples had only one of them.
    """
    state = decoder.spec(next(iter(decoder.pairs.values())))
    axis, ids = decoder.length_axis(state), seen.get(decoder.token_ids)
    is_usable = all(x.name in seen and x.accepts(seen[x.name].max) for x in decoder.inputs)
    if not is_usable or ids is None or axis is None:
        return ()
    longest, batch = ids.max[-1], ids.max[0] if len(ids.max) > 1 else 1
    if longest == 1 or seen[state.name].max[axis] == 0:
        return ()
    usual = (longest + 1) // 2
    prefill = [(new, 0) for new in (1, usual, longest)]
    decode = [(1, past) for past in (1, usual, longest + STEPS - 1)]
    return [
        {x.name: _range(x, decoder, batch, ends) for x in decoder.inputs}
        for ends in (prefill, decode)
    ]


def _range(
    spec: TensorSpec, decoder: Decoder, batch: int, ends: Sequence[tuple[int, int]]
) -> ShapeRange:
    return ShapeRange(*(decoder.shape_of(spec, batch, new, past) for new, past in ends))
