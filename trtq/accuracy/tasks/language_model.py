"""A language model: its logits, and its cache by what that does to the next step's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from trtq.accuracy.tasks.class_scores import ClassScores, DivergenceTally, log_chances
from trtq.accuracy.tasks.sampling_error import Ratio
from trtq.accuracy.tasks.task import Case, Clues, Namer, Task, TaskTally, counted
from trtq.graph.ir import op_of, producer
from trtq.graph.operators import RESHAPES
from trtq.graph.signature import Feed, TensorSpec
from trtq.ort.runtime import RunError
from trtq.results import Accuracy, TaskScore
from trtq.samples.decoding import Decoder, find_decoder

_MOST_SPARE_ROWS = 0.01  # a table or a head may be padded to a round size
_TOKENS_OF_CONTEXT = 10


@dataclass(kw_only=True)
class LanguageModel(ClassScores):
    """Its logits have a column for each row of the table that `token_ids` index."""

    rank = 20
    may_be_read_raw = False

    token_ids: str
    is_causal: bool = False
    decoder: Decoder | None = None
    unread: tuple[str, ...] = ()

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        logits = clues.values[name]
        if logits.dtype.kind != "f" or logits.ndim not in (2, 3) or name not in clues.judged:
            return None
        token_ids = _token_ids(clues, logits.shape[-1])
        if token_ids is None:
            return None
        task = cls(
            outputs=(name,),
            axis=logits.ndim - 1,
            reads=(name,),
            token_ids=token_ids,
            is_causal=_is_causal(clues, name, token_ids),
            description="logits less their mean",
        )
        return _with_its_cache(task, clues)

    def next_feed(self, feed: Feed, own: Feed, want: Feed) -> Feed | None:
        if self.decoder is None:
            return None
        logits = want[self.outputs[0]]
        tokens = logits.reshape(len(logits), -1, logits.shape[-1])[:, -1].argmax(-1)
        return self.decoder.next_feed(feed, own, tokens)

    def words(self, value: float, count: int) -> str:
        return f"the same next token as the float model at {value:.1%} of {counted(count, 'place')}"

    def tally(self) -> TaskTally:
        return _PerplexityTally(self) if self.is_causal else super().tally()

    def name_of(self, answer: int, namer: Namer) -> str:
        return namer.of_tokens([answer])

    def place(self, case: Case, row: int, position: int, namer: Namer) -> str:
        context = case.feed[self.token_ids][row, : position + 1][-_TOKENS_OF_CONTEXT:]
        return namer.of_tokens(context.tolist())


class _PerplexityTally(DivergenceTally):
    """On the samples' own next tokens."""

    def __init__(self, task: LanguageModel) -> None:
        super().__init__(task)
        self._token_ids, self._losses = task.token_ids, (Ratio(), Ratio())

    def add(self, case: Case) -> None:
        super().add(case)
        ids, name = case.feed[self._token_ids], self.task.outputs[0]
        if case.want[name].shape[:-1] != ids.shape:
            return
        real = np.broadcast_to(case.counted.mask(case.counted.layout(ids.shape, None)), ids.shape)
        known = real[:, :-1] & real[:, 1:] & (ids[:, 1:] < case.want[name].shape[-1])
        following = ids[:, 1:][known]
        for losses, outputs in zip(self._losses, (case.want, case.got), strict=True):
            chances = log_chances(outputs[name][:, :-1][known], -1) if known.any() else None
            if chances is not None:
                losses.add(
                    -float(chances[np.arange(len(following)), following].sum()), len(following)
                )

    def added_to(self, accuracy: Accuracy) -> Accuracy:
        accuracy, (before, after) = super().added_to(accuracy), self._losses
        if not before.count:
            return accuracy
        float_perplexity, perplexity = (math.exp(min(each.value, 80)) for each in (before, after))
        changes = Ratio(list(np.subtract(after.totals, before.totals)), before.counts)
        score = TaskScore(
            name="perplexity",
            float=float_perplexity,
            quantized=perplexity,
            count=before.count,
            standard_error=perplexity * after.standard_error,
            error_of_change=perplexity * changes.standard_error,
        )
        return replace(accuracy, task=score)


def _token_ids(clues: Clues, width: int) -> str | None:
    """The input that indexes a table of about `width` rows."""
    inputs = {tensor.name for tensor in clues.graph.inputs}
    for node in (
        node for node in clues.graph.nodes if node.op in ("Gather", "GatherBlockQuantized")
    ):
        table, index = node.inputs[:2]
        while op_of(producer(index)) in RESHAPES | {"Cast"}:
            index = producer(index).inputs[0]
        rows = table.shape[0] if table.shape and len(table.shape) == 2 else None
        if index.name not in inputs or not isinstance(rows, int) or rows == table.shape[1]:
            continue
        if abs(rows - width) <= _MOST_SPARE_ROWS * width and clues.feed[index.name].ndim == 2:
            return str(index.name)
    return None


def _is_causal(clues: Clues, name: str, token_ids: str) -> bool:
    """Whether the first token's logits ignore the later ones, as a masked model's do not."""
    ids, logits = clues.feed[token_ids], clues.values[name]
    if logits.shape[:-1] != ids.shape or ids.shape[1] < 2:
        return True
    others = ids.copy()
    others[:, 1:] = np.maximum(ids[:, 1:] - 1, 0)
    try:
        again = clues.run(clues.feed | {token_ids: others})[name]
    except RunError:
        return False
    return bool(np.allclose(again[:, 0], logits[:, 0], rtol=1e-3, atol=1e-3))


def _with_its_cache(task: LanguageModel, clues: Clues) -> LanguageModel:
    """Unchanged if the model has no cache, or cannot take the next step from it."""
    inputs, outputs = (
        [TensorSpec(each.name, np.dtype(each.dtype), each.shape) for each in tensors]
        for tensors in (clues.graph.inputs, clues.graph.outputs)
    )
    decoder = find_decoder(inputs, outputs)
    if decoder is None:
        return task
    cached = replace(task, decoder=decoder, unread=tuple(decoder.pairs))
    try:
        clues.run(cached.next_feed(clues.feed, clues.values, clues.values) or {})
    except RunError:
        return task
    return replace(cached, description=f"{task.description}, and the cache by the next step")
