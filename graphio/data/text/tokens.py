"""Texts as ids, which are padded a batch at a time."""

from __future__ import annotations

import copy
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl.graphio.data.examples import Examples, Need
from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.data.text.tokenizer import (
    Encoded,
    ModelTokenizer,
    Texts,
    Tokenizer,
    Vocabulary,
    learn_vocabulary,
    published_tokenizer,
)
from tfl.graphio.diagnostics import TflError, announce, counted
from tfl.graphio.syntax.classes import Classes
from tfl.graphio.syntax.data_source import Source

_TEXTS_AT_ONCE = 4096  # The library's results take about a hundred bytes a token.
_PADDED_PERCENT = 95
NO_TARGET = -1


def tokenizer_of(source: Source, classes: Classes) -> Tokenizer:
    """A tokenizer file must have been read into what the source has learnt. A vocabulary is its class list."""
    if source.tokenizer:
        return published_tokenizer(source.learnt["tokenizer"], source.tokenizer, source.learnt.get("adjustments"))
    if "0" not in classes:
        raise TflError("the model has no vocabulary yet", help="--restore the run that learnt it", code="data")
    return Vocabulary(classes["0"])


def _prefixed(texts: Texts, prefix: str) -> Texts:
    return [prefix + text if isinstance(text, str) else (prefix + text[0], text[1]) for text in texts]


def _prompt(source: Source, tokenizer: Tokenizer) -> str:
    if isinstance(tokenizer, ModelTokenizer):
        return tokenizer.prompt(source.prompt)
    if source.prompt:
        raise TflError("prompt names one of a published model's prompts, and this model has none", code="data")
    return ""


class Tokens(Examples):
    """[texts, tokens]. A batch is as long as its longest text, unless the placeholder's length is fixed."""

    def __init__(self, texts: Texts, source: Source, need: Need) -> None:
        if source.vocabulary and "0" not in need.classes:
            need.require_learning("vocabulary")
            taught = (texts[row] for row in np.arange(len(texts))[need.training_rows(len(texts))])
            joined = (text if isinstance(text, str) else " ".join(text) for text in taught)
            need.classes["0"] = learn_vocabulary(joined, source.vocabulary, source.min_count)
        tokenizer = tokenizer_of(source, need.classes)
        self.given, self.tokenizer = texts, tokenizer
        prefix = source.prefix + _prompt(source, tokenizer)
        self.length = need.shape[1] if need.shape and len(need.shape) == 2 and not source.window else None
        limits = filter(None, (self.length, source.max_length or tokenizer.longest))
        if source.overlap:  # The windows' length is only a wish, which a small model cannot grant.
            limits = filter(None, (*limits, tokenizer.longest))
        longest = None if source.window else min(limits, default=None)
        ids, types, lengths, cut = [], [], [], 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            encoded = tokenizer.encode(_prefixed(texts[start : start + _TEXTS_AT_ONCE], prefix), longest)
            ids.append(np.fromiter(itertools.chain.from_iterable(e.ids for e in encoded), np.int32))
            types.append(np.fromiter(itertools.chain.from_iterable(e.types for e in encoded), np.int32))
            lengths += [len(e.ids) for e in encoded]
            cut += sum(e.was_cut for e in encoded)
        if cut and longest != source.max_length and not source.overlap:
            help = "say where to cut with max_length in the source"
            announce(f"cut {counted(cut, 'text')} of {source} to {longest} tokens", help)
        self.flat, self.padding, self.longest = np.concatenate(ids), tokenizer.padding, longest
        self.texts = None if source.columns or source.folder else self.given  # Nothing else tells lines apart.
        self._types = np.concatenate(types) if source.types else None
        self.lengths = np.array(lengths, np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._least = self._least_length(source, need)
        self.shape = (len(texts), self.length or max(self._least or 1, *lengths))
        self.dtype: np.dtype[Any] = self.flat.dtype
        self.is_ragged = self.length is None

    def _least_length(self, source: Source, need: Need) -> int | None:
        """A graph without a mask takes padding for data. So every text gets about as much as it had in training."""
        if source.mask or source.window or source.is_prompt or self.length:
            return None
        if need.learns and len(self.lengths) > 1:
            taught = self.lengths[need.training_rows(len(self.lengths))]
            source.learnt.setdefault("length", str(max(1, np.percentile(taught, _PADDED_PERCENT, method="higher"))))
        with parsing("the model's length of a text"):
            return int(source.learnt["length"]) if "length" in source.learnt else None

    def kinds(self) -> Array | None:
        return None if self._least is None else np.maximum(self.lengths, self._least)

    def companion(self, key: str) -> Tokens:
        """The `mask` or the `types`, padded in the same way."""
        other = copy.copy(self)
        other.flat = np.ones_like(self.flat) if key == "mask" or self._types is None else self._types
        other.padding = 0 if key == "mask" else self.tokenizer.padding_type
        return other

    def holding(self, encoded: Sequence[Encoded]) -> Tokens:
        """Other tokens, which are padded in the same way."""
        other = copy.copy(self)
        other.flat, other._types = (np.concatenate([one[part] for one in encoded], dtype=np.int32) for part in (0, 1))
        other.lengths = np.array([len(one.ids) for one in encoded], np.int64)
        other.starts = np.cumsum(other.lengths) - other.lengths
        other.shape = (len(encoded), self.length or int(other.lengths.max()))
        return other

    def followed_by(self, others: Sequence[Tokens]) -> Tokens:
        """The others must have been read in the same way. Their companions are joined by themselves."""
        joined, parts = copy.copy(self), (self, *others)
        joined.flat, joined.lengths = (
            np.concatenate([t.flat for t in parts]),
            np.concatenate([t.lengths for t in parts]),
        )
        joined.starts, joined.given = np.cumsum(joined.lengths) - joined.lengths, [x for t in parts for x in t.given]
        joined.shape, joined._types = (len(joined.lengths), max(t.shape[1] for t in parts)), None
        return joined

    def checksum(self) -> int:
        return zlib.crc32(self.flat.data, zlib.crc32(self.lengths.data))

    def __getitem__(self, rows: Array) -> Array:
        places = np.arange(self.length or self.lengths[rows].max(initial=self._least or 1))
        if self.tokenizer.pads_left:
            places = places - (len(places) - self.lengths[rows, None])
        is_token = (places >= 0) & (places < self.lengths[rows, None])
        batch = np.full(is_token.shape, self.padding, self.dtype)
        batch[is_token] = self.flat[(self.starts[rows, None] + places)[is_token]]
        return batch


class NextTokens(Tokens):
    """What a language model learns from. Its `targets` are the token after each, or NO_TARGET."""

    def __init__(self, windows: Sequence[tuple[Array, Array]], tokenizer: ModelTokenizer) -> None:
        self.flat, self._targets = (np.concatenate(part, dtype=np.int32) for part in zip(*windows, strict=True))
        self.lengths = np.array([len(ids) for ids, _ in windows], np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.target_counts = np.add.reduceat(self._targets != NO_TARGET, self.starts, dtype=np.int64)
        # No token sees the padding after it, so any id will do.
        self.tokenizer, self.padding, self.length, self._least = tokenizer, 0, None, None
        self.shape, self.dtype, self.is_ragged = (len(windows), int(self.lengths.max())), self.flat.dtype, True

    def companion(self, key: str) -> Tokens:
        other = copy.copy(self)
        other.flat, other.padding = (self._targets, NO_TARGET) if key == "targets" else (np.ones_like(self.flat), 0)
        return other

    def checksum(self) -> int:
        return zlib.crc32(self._targets.data, super().checksum())
