"""Which runs are fitted to, and which measure the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trtq.samples.store import Samples

ENOUGH_SAMPLES = 16  # to hold a quarter out
_MOST_JUDGED = 32  # runs
_ENOUGH_PROMPTS, _MOST_PROMPTS_JUDGED = 8, 24
_STRETCHES = 4  # of a stream, that are judged
_LONGEST_STREAM = 1024  # runs, that each candidate goes through


class Split(NamedTuple):
    fitted: Sequence[int]
    judged: Sequence[int]
    held_out: bool


def judged_runs(samples: Samples) -> Sequence[int]:
    """Where none are held out."""
    if samples.stream:
        return range(len(samples))[:_LONGEST_STREAM]
    return range(len(samples))[-_MOST_JUDGED:]


def split_runs(samples: Samples) -> Split:
    """Runs come in the order of their content's hash, so the last ones are a choice by content."""
    runs = range(len(samples))
    if samples.account.decoder:
        return _split_prompts(samples)
    if samples.stream:
        return _split_stream(samples)
    judged = min(max(len(runs) // 4, 1), _MOST_JUDGED)
    start = samples.first_of(len(runs) - judged)
    if samples.distinct < ENOUGH_SAMPLES or start < 2:
        return Split(runs, judged_runs(samples), held_out=False)
    return Split(runs[:start], runs[start:][:_MOST_JUDGED], held_out=True)


def _split_prompts(samples: Samples) -> Split:
    """They come in the order of their hash. The last ones are held out, each with its steps."""
    assert samples.stream is not None
    runs, starts = range(len(samples)), [n for n, fed in enumerate(samples.stream.fed) if not fed]
    if len(starts) < _ENOUGH_PROMPTS:
        return Split(runs, judged_runs(samples), held_out=False)
    start = starts[-min(len(starts) // 4, _MOST_PROMPTS_JUDGED)]
    return Split(runs[:start], runs[start:], held_out=True)


def _split_stream(samples: Samples) -> Split:
    """Neighbours are much alike, so whole stretches are held out: the end of each quarter."""
    runs, streamed = range(len(samples)), judged_runs(samples)
    if samples.distinct < ENOUGH_SAMPLES:
        return Split(runs, streamed, held_out=False)
    judged = [run for run in streamed if run * _STRETCHES * 4 // len(streamed) % 4 == 3]
    return Split(sorted(set(runs) - set(judged)), judged, held_out=True)
