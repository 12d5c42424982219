"""A GGUF file's vocabulary, as the files of a tokenizer that gives llama.cpp's ids."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tfl.graphio.data.gguf.config import not_computed
from tfl.graphio.data.gguf.header import Header, damaged
from tfl.graphio.diagnostics import TflError, listed

Settings = dict[str, Any]
_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # The types of tokens.
_SPACE = "\u2581"  # As SentencePiece spells it.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
# A file has room for only one end of each kind, so the others are known by their spelling.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class _Splitter(NamedTuple):
    """What cuts a text into the words that byte pairs are merged within."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is a token is not merged.
    adds_bos: bool = False


_ENDINGS, _SPACES = "'s|'t|'re|'ve|'m|'ll|'d", r"\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
# To llama.cpp, a letter beyond ASCII has both cases.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"


def _gpt4_like(words: str, digits: int, after_marks: str = "") -> tuple[str]:
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|\s*[\r\n]+|{_SPACES}",)


_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_SPLITTERS = {
    "gpt-2": _Splitter((_GPT2,)),
    "smollm": _Splitter((r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitter(_gpt4_like(_WORDS, 3), True, True)),
    "smaug-bpe": _Splitter(_gpt4_like(_WORDS, 3)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitter(_gpt4_like(_WORDS, 1))),
    "tekken": _Splitter(_gpt4_like(f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*", 1, "/"), True, True),
}


def has_vocabulary(header: Header) -> bool:
    return header.get(_KEY + "model", str, "none") not in ("none", "no_vocab")


class Vocabulary:
    def __init__(self, header: Header) -> None:
        if not has_vocabulary(header):
            raise TflError(f"{header.path} holds no tokenizer", help="feed it ids with tfl run", code="data")
        self.header, self.model = header, header.get(_KEY + "model", str)
        if self.model not in ("gpt2", "llama"):
            raise not_computed(header, _KEY + "model")
        self.tokens: list[str] = self._list("tokens", str)
        usual = _SENTENCEPIECE_IDS if self.model == "llama" else {}
        ids = {role: header.get(f"{_KEY}{key}_token_id", int, usual.get(role)) for role, key in _ROLES.items()}
        self.ids: dict[str, int] = {role: id for role, id in ids.items() if id in range(len(self.tokens))}

    def _list(self, key: str, kind: type) -> list[Any]:
        items: list[Any] = self.header.require(_KEY + key, list)
        if items and not isinstance(items[0], kind):
            raise damaged(self.header.path, f"its {_KEY}{key} holds values of the wrong type")
        return items

    def _for_each_token(self, key: str, kind: type, default: Any) -> list[Any]:
        items = self._list(key, kind) if _KEY + key in self.header.keys else [default] * len(self.tokens)
        if len(items) != len(self.tokens):
            raise damaged(self.header.path, f"it has {len(self.tokens):,} tokens, and {len(items):,} of {_KEY}{key}")
        return items

    @functools.cached_property
    def _types(self) -> list[int]:
        types = self._for_each_token("token_type", int, _NORMAL)
        return [_CONTROL if token in _ENDS else kind for token, kind in zip(self.tokens, types, strict=True)]

    def generation_config(self) -> Settings:
        ends = {id for id, token in enumerate(self.tokens) if token in _ENDS}
        ends |= {self.ids[role] for role in ("eos", "eot", "eom") if role in self.ids}
        given = {name: self.header.get(f"general.sampling.{key}", float) for key, name in _SAMPLING.items()}
        sampling = {name: value for name, value in given.items() if value is not None}
        penalty = self.header.get("general.sampling.penalty_repeat", float, 1.0)
        samples = bool(sampling) and sampling.get("temperature") != 0
        config = {"eos_token_id": sorted(ends), "repetition_penalty": penalty}
        return config | (sampling | {"do_sample": True} if samples else {})

    def tokenizer_config(self) -> Settings:
        named = {f"{role}_token": self.tokens[id] for role, id in self.ids.items() if role not in ("eot", "eom")}
        template = self.header.get("tokenizer.chat_template", str)
        return {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template} | named

    def tokenizer(self) -> Settings:
        ids = {token or f"[EMPTY_{id}]": id for id, token in enumerate(self.tokens)}
        if len(ids) != len(self.tokens):
            raise damaged(self.header.path, "two of its tokens are spelled alike")
        if self.header.get(_KEY + "remove_extra_whitespaces", bool):
            raise not_computed(self.header, _KEY + "remove_extra_whitespaces")
        exact = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
        added = [
            {"id": id, "content": token, "special": kind != _USER_DEFINED} | exact
            for id, (token, kind) in enumerate(zip(self.tokens, self._types, strict=True))
            if token and kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
        parts = self._sentencepiece(ids) if self.model == "llama" else self._byte_pairs(ids)
        return {"version": "1.0", "added_tokens": added} | parts

    def _byte_pairs(self, ids: dict[str, int]) -> Settings:
        if (name := self.header.get(_KEY + "pre", str, "default")) not in _SPLITTERS:
            message = f"{self.header.path} has {_KEY}pre: {name[:60]}, a way to split words that tfl does not know"
            help = f"it knows {listed(_SPLITTERS, most=len(_SPLITTERS))}; an old file may only need converting again"
            raise TflError(message, help=help, code="unsupported")
        splitter = _SPLITTERS[name]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitter.patterns
        ]
        model = {"type": "BPE", "vocab": ids, "merges": self._list("merges", str)}
        return {
            "model": model | {"ignore_merges": splitter.takes_whole_words},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "post_processor": self._marks(splitter.adds_bos),
            "decoder": byte_level,
        }

    def _sentencepiece(self, ids: dict[str, int]) -> Settings:
        """It joins the neighbours whose token has the best score. So each way to cut a token in two is a merge.

        Among equal scores it goes from the left, and a run of spaces grows there. So longer left parts come first.
        """
        scores = self._for_each_token("scores", float, 0.0)
        merges = sorted(
            (-scores[id], -cut, cut - len(token), token[:cut], token[cut:])
            for id, token in enumerate(self.tokens)
            if self._types[id] == _NORMAL
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        has_prefix = self.header.get(_KEY + "add_space_prefix", bool, True)
        spelling = [{"type": "Prepend", "prepend": _SPACE}] * has_prefix + [_replacing(" ", _SPACE)]
        reading = [_replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        reading += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
        unknown = self.tokens[self.ids["unk"]] if "unk" in self.ids else None
        model = {"type": "BPE", "vocab": ids, "merges": [merge[-2:] for merge in merges]}
        return {
            "model": model | {"byte_fallback": True, "unk_token": unknown},
            "normalizer": {"type": "Sequence", "normalizers": spelling},
            "post_processor": self._marks(True),
            "decoder": {"type": "Sequence", "decoders": reading},
        }

    def _marks(self, adds_bos: bool) -> Settings:
        """The tokens around a text."""
        usual = {"bos": adds_bos, "eos": False}
        roles = [role for role in usual if self.header.get(f"{_KEY}add_{role}_token", bool, usual[role])]
        if lacking := [role for role in roles if role not in self.ids]:
            raise damaged(self.header.path, f"it has no valid {_KEY}{lacking[0]}_token_id")
        before, after = ([{"SpecialToken": {"id": role, "type_id": 0}}] * (role in roles) for role in usual)
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*before, first, *after],
            "pair": [*before, first, second, *after],
            "special_tokens": {
                role: {"id": role, "ids": [self.ids[role]], "tokens": [self.tokens[self.ids[role]]]} for role in roles
            },
        }


def _replacing(old: str, new: str) -> Settings:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
