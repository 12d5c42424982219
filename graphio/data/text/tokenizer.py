"""Turns text into ids and back: by a `tokenizer.json` file, or by a vocabulary learnt from the training text."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from tfl.graphio.diagnostics import TflError

Texts = Sequence[str] | Sequence[tuple[str, str]]
_PADDING, _UNKNOWN = "[PAD]", "[UNK]"
_PADDING_TOKENS = (_PADDING, "<pad>", "<|pad|>")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, where a character is a token.
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # Vowel signs, which \w leaves out.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+(?:'[a-z]+)?|\S")
_LONGEST_CHARACTER = 4  # In tokens, as UTF-8 has at most four bytes.


class Encoded(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int]
    was_cut: bool


class Tokenizer(Protocol):
    padding: int
    size: int
    longest: int | None  # Where it cuts a text unless it is told otherwise.

    def encode(self, texts: Texts, longest: int | None) -> list[Encoded]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class _Published:
    def __init__(self, definition: str, name: str) -> None:
        try:
            import tokenizers
        except ImportError:
            help = 'install the extra, in the folder of tfl\'s source: pip install ".[text]"'
            raise TflError(f"reading {name} needs the tokenizers package", help=help, code="extra") from None
        try:
            self.inner = inner = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            help = "name the model's tokenizer.json, and not tokenizer_config.json, vocab.txt or tokenizer.model"
            raise TflError(f"{name} is no tokenizer, or is damaged: {error}", help=help, code="damaged") from None
        named = (found for token in _PADDING_TOKENS if (found := inner.token_to_id(token)) is not None)
        self.name, self.size = name, inner.get_vocab_size()
        self.padding: int = inner.padding["pad_id"] if inner.padding else next(named, 0)
        self.longest: int | None = inner.truncation["max_length"] if inner.truncation else None
        inner.no_padding()

    def encode(self, texts: Texts, longest: int | None) -> list[Encoded]:
        try:
            self.inner.enable_truncation(longest) if longest else self.inner.no_truncation()
            return [Encoded(e.ids, e.type_ids, bool(e.overflowing)) for e in self.inner.encode_batch_fast(list(texts))]
        except Exception as error:
            raise TflError(f"{self.name} cannot encode this text: {error}", code="data") from None

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.inner.decode(list(ids)))


@functools.cache
def published_tokenizer(definition: str, name: str) -> Tokenizer:
    return _Published(definition, name)


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'"))


def learn_vocabulary(texts: Iterable[str], size: int, min_count: int) -> list[str]:
    """Padding, the unknown word, and then the commonest words and signs, in lower case."""
    counts = Counter(word for text in texts for word in _words(text))
    common = sorted((word for word in counts if counts[word] >= min_count), key=lambda word: (-counts[word], word))
    return [_PADDING, _UNKNOWN, *common][:size]


class Vocabulary:
    padding = 0
    longest: int | None = None

    def __init__(self, words: Sequence[str]) -> None:
        self.words, self.size = words, len(words)
        self._ids = {word: i for i, word in enumerate(words)}

    def encode(self, texts: Texts, longest: int | None) -> list[Encoded]:
        found = []
        for text in texts:
            parts = [_words(part) for part in ([text] if isinstance(text, str) else text)]
            ids = [self._ids.get(word, 1) for part in parts for word in part]
            types = [index for index, part in enumerate(parts) for _ in part]
            found.append(Encoded(ids[:longest], types[:longest], len(ids) > (longest or len(ids))))
        return found

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.words[i] for i in ids if 0 < i < self.size)


class TextStream:
    """Gives the text that further ids add. A character whose bytes span several tokens waits for the last of them."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        # A token's spelling depends on what precedes it, such as whether its leading space is dropped.
        self._shown, self._waiting = list(prompt), list[int]()

    def add(self, ids: Sequence[int]) -> str:
        self._waiting += ids
        text = self._new_text()
        # Bytes that are no character at all must not hold up the rest for good.
        if not text or (text.endswith("\ufffd") and len(self._waiting) < 2 * _LONGEST_CHARACTER):
            return ""
        self._shown, self._waiting = self._waiting, []
        return text

    def finish(self) -> str:
        return self._new_text()

    def _new_text(self) -> str:
        before, now = self.tokenizer.decode(self._shown), self.tokenizer.decode([*self._shown, *self._waiting])
        kept = next((i for i, (old, new) in enumerate(zip(before, now, strict=False)) if old != new), len(before))
        return now[kept:]
