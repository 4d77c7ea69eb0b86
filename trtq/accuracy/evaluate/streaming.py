"""Running a model on its own state, as --feedback says that it is used."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtq.graph.signature import Feed
from trtq.ort.blame import blaming_the_model
from trtq.ort.session import Runner
from trtq.samples.columns import Piece
from trtq.samples.feedback import Stream
from trtq.samples.provenance import Provenance
from trtq.samples.store import Samples, Store
from trtq.system.progress import track


def streamed_samples(samples: Samples, reference: Runner, pairs: Mapping[str, str]) -> Samples:
    """`samples`, which are in their files' order, with the states that `reference` gives them.

    So zeros will do for every state. Where the samples do have states, one that is all zeros
    begins a new stream. A sample also keeps a state whose shape is not the one fed back.
    """
    are_blank = [not any(feed[name].any() for name in pairs.values()) for feed in samples]
    store, fed = Store(samples.inputs, samples.frozen), []
    state: Feed = {}
    try:
        for run, feed in enumerate(track(samples, "Streaming the samples", len(samples))):
            if are_blank[run] and not all(are_blank):
                state = {}
            state = {name: x for name, x in state.items() if x.shape == feed[name].shape}
            feed = _with_state(feed, state)
            fed.append(frozenset(state))
            origin = samples.provenances_in(run)[0] or Provenance("")
            store.add([Piece(feed[spec.name]) for spec in store.columns], 1, False, origin)
            with blaming_the_model(feed):
                outputs = reference(feed)
            state = {name: outputs[output] for output, name in pairs.items()}
    except BaseException:
        store.close()
        raise
    account = replace(samples.account, stream=Stream(pairs, fed))
    return Samples(store, samples.description, account, samples.warnings)


def stream_through(runner: Runner, samples: Samples, runs: Sequence[int]) -> Iterator[Feed]:
    """The outputs of `runs`, which rise, from a model that has been fed its own state all along."""
    assert samples.stream is not None
    pairs, fed = samples.stream
    outputs: Feed = {}
    done = -1
    for wanted in runs:
        start = next((run for run in range(wanted, done, -1) if not fed[run]), done + 1)
        for run in range(start, wanted + 1):
            state = {name: outputs[output] for output, name in pairs.items() if name in fed[run]}
            outputs = runner(_with_state(samples[run], state))
        done = wanted
        yield outputs


def _with_state(feed: Feed, state: Feed) -> Feed:
    return feed | {name: np.array(values, feed[name].dtype) for name, values in state.items()}
