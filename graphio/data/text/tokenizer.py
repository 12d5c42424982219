"""Turns text into ids and back: by a `tokenizer.json` file, or by a vocabulary learnt from the training text."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.extras import needing_extra

TextStream = Callable[[Sequence[int]], str]  # Gives the text that further ids add.
Texts = Sequence[str | tuple[str, str]]
_PADDING, _UNKNOWN = "[PAD]", "[UNK]"
_PADDING_TOKENS = (_PADDING, "<pad>", "<|pad|>")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, where a character is a token.
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # Vowel signs, which \w leaves out.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+(?:'[a-z]+)?|\S")


class Encoded(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int]
    was_cut: bool


class Tokenizer(Protocol):
    padding: int
    padding_type: int
    pads_left: bool
    size: int
    is_bpe: bool
    longest: int | None  # Where it cuts a text unless it is told otherwise.

    def encode(self, texts: Texts, longest: int | None) -> list[Encoded]: ...

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""

    def stream(self, prompt: Sequence[int]) -> TextStream:
        """A token's spelling depends on what precedes it, such as whether its leading space is dropped."""


class _Published:
    def __init__(self, definition: str, name: str) -> None:
        with needing_extra(f"reading {name}", "text"):
            import tokenizers
        try:
            self.inner = inner = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            help = "name the model's tokenizer.json, and not tokenizer_config.json, vocab.txt or tokenizer.model"
            raise TflError(f"{name} is no tokenizer, or is damaged: {error}", help=help, code="damaged") from None
        named = (found for token in _PADDING_TOKENS if (found := inner.token_to_id(token)) is not None)
        self.name, self.size = name, inner.get_vocab_size()
        self.is_bpe = isinstance(inner.model, tokenizers.models.BPE)
        padding, self._truncation = inner.padding or {}, inner.truncation or {}
        self.padding: int = padding["pad_id"] if padding else next(named, 0)
        self.padding_type: int = padding.get("pad_type_id", 0)
        self.pads_left: bool = padding.get("direction") == "left"
        self.longest: int | None = self._truncation.get("max_length")
        self._turn = threading.Lock()  # The library keeps where to cut in the tokenizer.
        inner.no_padding()
        inner.no_truncation()
        self._opening, self._closing = self._added_around()

    def _added_around(self) -> tuple[str, str]:
        """The special tokens that it puts before and after a single text, as they are spelled."""
        with contextlib.suppress(Exception):  # It may have no token for this text.
            encoded = self.inner.encode("a")
            own = [i for i, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
            return "".join(encoded.tokens[: own[0]]), "".join(encoded.tokens[own[-1] + 1 :])
        return "", ""

    def encode(self, texts: Texts, longest: int | None) -> list[Encoded]:
        """A text that spells out the tokens which would be added, as a chat template does, gets them only once."""
        bare = [t.removeprefix(self._opening).removesuffix(self._closing) if isinstance(t, str) else t for t in texts]
        try:
            with self._turn:
                cut: dict[str, Any] = self._truncation | {"max_length": longest, "stride": 0}
                self.inner.enable_truncation(**cut) if longest else self.inner.no_truncation()
                is_one = len(bare) == 1 and isinstance(bare[0], str)  # A batch would wake the library's threads.
                found = [self.inner.encode(bare[0])] if is_one else self.inner.encode_batch_fast(bare)
                return [Encoded(e.ids, e.type_ids, bool(e.overflowing)) for e in found]
        except Exception as error:
            raise TflError(f"{self.name} cannot encode this text: {error}", code="data") from None

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.inner.decode(list(ids)))

    def stream(self, prompt: Sequence[int]) -> TextStream:
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(list(prompt), skip_special_tokens=True)

        def add(ids: Sequence[int]) -> str:
            try:
                return "".join(stream.step(self.inner, token) or "" for token in ids)
            except Exception as error:
                raise TflError(f"{self.name} cannot decode these ids: {error}", code="data") from None

        return add


class Passage(NamedTuple):
    """A text or a pair, or a window of one, with each token's place in it."""

    ids: list[int]
    types: list[int]
    spans: list[tuple[int, int]]  # In characters.
    parts: list[int | None]  # Which text of a pair each token comes from. A special token comes from none.
    words: list[int | None]  # Tokens of one word have one number.


class ModelTokenizer(_Published):
    """That of a published model's folder. `adjustments` are from published.py."""

    def __init__(self, definition: str, name: str, adjustments: str) -> None:
        super().__init__(definition, name)
        self._opening = self._closing = ""
        self.settings: dict[str, Any] = json.loads(adjustments)
        try:
            self._adjust(self.settings)
        except Exception as error:  # The library raises nothing narrower.
            raise TflError(f"{name} has a setting that is not valid: {error}", code="damaged") from None

    def _adjust(self, settings: dict[str, Any]) -> None:
        from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

        inner = self.inner
        if isinstance(inner.normalizer, normalizers.BertNormalizer) and "normalizer" in settings:
            inner.normalizer = normalizers.BertNormalizer(**settings["normalizer"])
        if isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
            inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings["add_prefix_space"])
            if isinstance(marks := inner.post_processor, processors.RobertaProcessing):  # It corrects the offsets.
                marks.add_prefix_space = settings["add_prefix_space"]
        if settings["lowercase"]:
            inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [inner.normalizer])])
        known = {token.content for token in inner.get_added_tokens_decoder().values()}
        for token in settings["added"]:
            if token["content"] not in known:
                known.add(token["content"])
                inner.add_tokens([AddedToken(**token)])
        inner.encode_special_tokens = settings["splits_special"]
        if settings["padding"] and (padding := inner.token_to_id(settings["padding"])) is not None:
            self.padding = padding
        # Padding on the left would move a text's positions, and so make its result depend on its batch.
        self.size, self.longest, self.pads_left = inner.get_vocab_size(), settings["longest"], False
        self._truncation = {"direction": "left" if settings["cuts_left"] else "right"}

    def prompt(self, name: str | None) -> str:
        """What goes before each text: the prompt of that name, or else the model's usual one."""
        prompts, name = self.settings["prompts"], name or self.settings["prompt"]
        if name and name not in prompts:
            help = f"it has {listed(prompts) or 'none'}"
            raise TflError(f"the model has no prompt called {name}", help=help, code="data")
        if prompts.get(name) and not self.settings["pools_prompt"]:
            message = "the model's pooling has include_prompt: false, which tfl does not compute"
            raise TflError(message, code="unsupported")
        return str(prompts.get(name, ""))

    def encode(self, texts: Texts, longest: int | None) -> list[Encoded]:
        found = super().encode(texts, longest)
        return found if self.settings["has_types"] else [one._replace(types=[0] * len(one.ids)) for one in found]

    def encode_prompt(self, text: str) -> list[int]:
        """A text that is to be continued. It gets the opening tokens unless it spells them, and no closing ones."""
        opening, _ = self._added_around()
        return self._plain(opening if not text.startswith(opening) else "") + self._plain(text)

    def encode_marked(self, text: str, restored: Callable[[str], str]) -> list[int]:
        """Only the special tokens that `text` spells exactly are such. The stretches between them are `restored`, and
        then stay text whatever they spell."""
        ids, spelled = self._plain(text), self.special_spelling.findall(text)
        if restored(text) == text and sum(map(set(self.special_ids.values()).__contains__, ids)) == len(spelled):
            return ids
        stretches = [self._plain(restored(one), as_text=True) for one in self.special_spelling.split(text)]
        marks = [[self.special_ids[token]] for token in spelled]
        return [id for stretch, mark in zip(stretches, [*marks, []], strict=True) for id in stretch + mark]

    def _plain(self, text: str, as_text: bool = False) -> list[int]:
        with self._turn:
            self.inner.no_truncation()
            self.inner.encode_special_tokens = as_text
            try:
                return list(self.inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)
            except Exception as error:  # The library raises nothing narrower.
                raise TflError(f"{self.name} cannot encode this text: {error}", code="data") from None
            finally:
                self.inner.encode_special_tokens = self.settings["splits_special"]

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        return {token.content: id for id, token in self.inner.get_added_tokens_decoder().items() if token.special}

    @functools.cached_property
    def special_spelling(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def passages(self, text: str | tuple[str, str], longest: int | None, overlap: int | None = None) -> list[Passage]:
        """With an `overlap`, windows cover all of a pair's second text. Otherwise the one passage is cut short."""
        windows = {} if overlap is None else {"stride": overlap, "strategy": "only_second", "direction": "right"}
        with self._turn:
            cut: dict[str, Any] = self._truncation | {"max_length": longest} | windows
            self.inner.enable_truncation(**cut) if longest else self.inner.no_truncation()
            first = self.inner.encode(text) if isinstance(text, str) else self.inner.encode(*text)
        return [
            Passage(
                e.ids, e.type_ids if self.settings["has_types"] else [0] * len(e), e.offsets, e.sequence_ids, e.word_ids
            )
            for e in (first, *(first.overflowing if windows else ()))
        ]

    @property
    def knows_words(self) -> bool:
        """Whether its tokens tell where a word begins."""
        return bool(getattr(self.inner.model, "continuing_subword_prefix", None))


@functools.cache
def published_tokenizer(definition: str, name: str, adjustments: str | None = None) -> Tokenizer:
    return _Published(definition, name) if adjustments is None else ModelTokenizer(definition, name, adjustments)


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'"))


def learn_vocabulary(texts: Iterable[str], size: int, min_count: int) -> list[str]:
    """Padding, the unknown word, and then the commonest words and signs, in lower case."""
    counts = Counter(word for text in texts for word in _words(text))
    common = sorted((word for word in counts if counts[word] >= min_count), key=lambda word: (-counts[word], word))
    return [_PADDING, _UNKNOWN, *common][:size]


class Vocabulary:
    padding, padding_type, pads_left, is_bpe = 0, 0, False, False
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

    def stream(self, prompt: Sequence[int]) -> TextStream:
        shown = [word for word in prompt if 0 < word < self.size]

        def add(ids: Sequence[int]) -> str:
            text = self.decode(ids)
            spaced = " " * bool(shown and text) + text
            shown.extend(ids if text else ())
            return spaced

        return add
