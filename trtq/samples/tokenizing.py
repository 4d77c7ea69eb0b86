"""A model's own tokenizer, with the limits and the padding that calibration needs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trtq.errors import InputError
from trtq.samples.limits import DEFAULT_TOKENS, MAX_CHARACTERS_PER_TOKEN
from trtq.samples.processors import load_tokenizer, read_settings
from trtq.samples.reading import Reading
from trtq.samples.text_files import Text
from trtq.samples.token_inputs import TokenizedText
from trtq.system.hub import quietly

_MOST_UNKNOWN = 0.3  # of the tokens; a text in the model's own language has next to none


class Tokenizer:
    """`most_tokens` is the length that texts are cut to where no shape says."""

    def __init__(self, reading: Reading) -> None:
        self._own, folder = load_tokenizer(reading.options, reading.model)
        config = read_settings(folder / "config.json")
        limits = [config.get(key) for key in ("max_position_embeddings", "n_positions")]
        limits += [self._own.model_max_length, DEFAULT_TOKENS]
        self.most_tokens = min(each for each in limits if isinstance(each, int) and each > 0)
        self._texts = self._pairs = self._cut = self._tokens = self._unknown = 0
        self._with_one_semicolon = 0

    def __str__(self) -> str:
        cut = f", {self._cut} cut short" if self._cut else ""
        pairs = "pairs, " if self._pairs else ""
        return f"{pairs}by {type(self._own).__name__}{cut}"

    def encode(self, text: Text, longest: int, where: str) -> TokenizedText:
        parts = [part[: MAX_CHARACTERS_PER_TOKEN * longest] for part in text]
        try:
            with quietly():
                encoded = self._own(
                    *parts, truncation=True, max_length=longest, return_token_type_ids=True
                )
                is_cut = len(encoded["input_ids"]) >= longest < len(self._own(*parts)["input_ids"])
        except Exception as error:  # the tokenizers library raises Exception itself
            raise InputError(
                f"{where}: the tokenizer fails: {str(error)[:200].rstrip('.')}. Remove the text, "
                "or name the model's own tokenizer with --preprocess."
            ) from None
        ids = np.array(encoded["input_ids"][:longest], np.int32)
        if not ids.size:
            raise InputError(f"{where}: this text gives no tokens. Remove it.")
        self._texts += 1
        self._pairs += len(text) == 2
        self._with_one_semicolon += len(text) == 1 and text[0].count(";") == 1
        self._cut += is_cut
        self._tokens += ids.size
        self._unknown += int((ids == self._own.unk_token_id).sum())
        types = np.array(encoded["token_type_ids"][:longest], np.int8)
        return TokenizedText(ids, types, np.ones_like(types))

    def lengthened(self, tokens: TokenizedText, length: int, has_mask: bool) -> TokenizedText:
        """Padded. Where the model knows no padding, the text is repeated instead."""
        pad_id = self._own.pad_token_id
        if pad_id is None and not has_mask:
            return tokens.repeated(length)
        missing = length - len(tokens.ids)
        sides = (missing, 0) if self._own.padding_side == "left" else (0, missing)
        pad_id = (self._own.eos_token_id or 0) if pad_id is None else pad_id
        return TokenizedText(
            np.pad(tokens.ids, sides, constant_values=pad_id),
            np.pad(tokens.types, sides, constant_values=self._own.pad_token_type_id),
            np.pad(tokens.mask, sides),
        )

    def doubts(self) -> Iterator[str]:
        """Of the texts so far."""
        if self._unknown > _MOST_UNKNOWN * self._tokens:
            yield (
                f"{self._unknown / self._tokens:.0%} of the tokens are unknown to the tokenizer. "
                "Check that it is the model's own, and the language of the texts."
            )
        if self._with_one_semicolon == self._texts > 1:
            yield (
                "every text has one semicolon, and was taken whole. If they are pairs, part them "
                "with a tab, or add the title row text;text_pair."
            )
