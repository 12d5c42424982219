"""Reads a published model's tokenizer from all the files of its folder that have a say in it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.settings import has_settings, optional_settings, settings_text
from tfl.graphio.diagnostics import TflError

Settings = dict[str, Any]
Finder = Callable[[str], Path]  # Gives the path of a file of the folder.

_BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "unk": "[UNK]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
# The kinds of tokenizer that can be made from their vocabulary alone, with their usual special tokens.
_WORD_PIECES = {
    **dict.fromkeys(("bert", "distilbert", "electra"), _BERT_TOKENS),
    "mpnet": _ROBERTA_TOKENS | {"unk": "[UNK]"},
}
_BYTE_PAIRS = dict.fromkeys(("roberta", "bart"), _ROBERTA_TOKENS)
_IN_PYTHON = ("bertjapanese", "bertweet", "phobert")  # They split words by rules that no file holds.
_WITHOUT_TYPES = ("distilbert", "mpnet", "roberta", "xlmroberta")
_ADDED_KEYS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_UNLIMITED = 10**9  # transformers writes an enormous number where a tokenizer has no limit.


def folder_tokenizer(find: Finder, first_position: int) -> tuple[str, str]:
    """What a tokenizer.json would hold, and as JSON the adjustments that the other files make to that."""
    path, model = find("tokenizer_config.json"), optional_settings(find("config.json"))
    config = optional_settings(path)
    with parsing(f"the tokenizer in {path.parent}"):
        if "added_tokens_decoder" not in config:
            config |= optional_settings(find("special_tokens_map.json"))
        name = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type", "")
        kind = str(name).removesuffix("Fast").removesuffix("Tokenizer").replace("-", "").lower()
        if kind in _IN_PYTHON or config.get("auto_map"):
            key = "auto_map" if config.get("auto_map") else f"tokenizer_class: {name}"
            raise TflError(f"{path} has {key}, a tokenizer in Python, which tfl never runs", code="unsupported")
        adjustments = _adjustments(kind, config, find) | _sentence_adjustments(find) | _chat(config, find)
        key = "n_positions" if model.get("model_type") == "gpt2" else "max_position_embeddings"
        positions = model.get(key, _UNLIMITED) - first_position
        usual = config.get("model_max_length") or config.get("max_len") or _UNLIMITED
        longest = min(adjustments.pop("max_seq_length") or usual, positions)
        adjustments["longest"] = int(longest) if longest < _UNLIMITED - first_position else None
        ends = _special_tokens("", config).get("eos", {}).get("content", model.get("eos_token_id"))
        adjustments["ending"] = ends[0] if isinstance(ends, list) and ends else ends  # A token, or its id.
        return _definition(kind, name, config, find), json.dumps(adjustments)


def _special_tokens(kind: str, config: Settings) -> dict[str, Settings]:
    """By role. A file gives each as its text, or as a mapping that says how it is matched."""
    usual = (_WORD_PIECES | _BYTE_PAIRS).get(kind, {})
    given = {role: config.get(f"{role}_token") or usual.get(role) for role in (*_BERT_TOKENS, "bos", "eos")}
    return {role: _added(token, special=True) for role, token in given.items() if token}


def _added(token: str | Settings, special: bool) -> Settings:
    given = {"content": token} if isinstance(token, str) else {key: token[key] for key in _ADDED_KEYS if key in token}
    return {"special": special, "normalized": not special} | given


def _adjustments(kind: str, config: Settings, find: Finder) -> Settings:
    special = _special_tokens(kind, config)
    numbered = {int(id): _added(token, False) for id, token in dict(config.get("added_tokens_decoder") or {}).items()}
    others = [_added(token, True) for token in config.get("additional_special_tokens") or ()]
    marked = {token["content"] for token in (*special.values(), *others)}
    if not numbered:
        numbered = {
            id: _added(text, text in marked) for text, id in optional_settings(find("added_tokens.json")).items()
        }
    found = {
        "added": [*(numbered[id] for id in sorted(numbered)), *special.values(), *others],
        "padding": special.get("pad", {}).get("content"),
        "cuts_left": config.get("truncation_side") == "left",
        "splits_special": bool(config.get("split_special_tokens")),
        "has_types": "token_type_ids" in names
        if (names := config.get("model_input_names"))
        else kind not in _WITHOUT_TYPES,
    }
    if kind in _WORD_PIECES:
        found["normalizer"] = {
            "lowercase": bool(config.get("do_lower_case", True)),
            "strip_accents": config.get("strip_accents"),
            "handle_chinese_chars": bool(config.get("tokenize_chinese_chars", True)),
        }
    if kind in _BYTE_PAIRS:
        found["add_prefix_space"] = bool(config.get("add_prefix_space"))
    return found


def _chat(config: Settings, find: Finder) -> Settings:
    """The chat template, if there is one, and the special tokens by the names that it knows them by."""
    template = settings_text(file) if (file := find("chat_template.jinja")).exists() else config.get("chat_template")
    if isinstance(template, list):  # Further templates, such as one for tools.
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    tokens = {f"{role}_token": token["content"] for role, token in _special_tokens("", config).items()}
    return {"chat_template": str(template), "chat_tokens": tokens} if template else {}


def _sentence_adjustments(find: Finder) -> Settings:
    """Those of sentence-transformers."""
    own = optional_settings(path := find("sentence_bert_config.json"))
    for key in ("processing_kwargs", "tokenizer_args", "processor_kwargs", "query_length", "document_length"):
        if own.get(key):
            raise TflError(f"{path} sets {key}, which tfl does not compute", code="unsupported")
    general = optional_settings(find("config_sentence_transformers.json"))
    return {
        "max_seq_length": own.get("max_seq_length"),
        "lowercase": bool(own.get("do_lower_case")),
        "prompts": {name: str(text or "") for name, text in dict(general.get("prompts") or {}).items()},
        "prompt": general.get("default_prompt_name"),
        "pools_prompt": optional_settings(find("1_Pooling/config.json")).get("include_prompt", True),
    }


def _definition(kind: str, name: str, config: Settings, find: Finder) -> str:
    if has_settings(whole := find("tokenizer.json")):
        return settings_text(whole)
    tokens = {role: token["content"] for role, token in _special_tokens(kind, config).items()}
    if kind in _WORD_PIECES and find("vocab.txt").exists():
        lines = settings_text(find("vocab.txt")).removesuffix("\n").split("\n")
        ids = {word: id for id, word in enumerate(lines)}
        parts = {
            "model": {"type": "WordPiece", "vocab": ids, "unk_token": tokens["unk"]}
            | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "lowercase": True,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        }
    elif (kind in _BYTE_PAIRS or kind == "whisper") and find("vocab.json").exists():
        ids = optional_settings(find("vocab.json"))
        merges = [
            line for line in settings_text(find("merges.txt")).split("\n") if line and not line.startswith("#version")
        ]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        parts = {
            "model": {"type": "BPE", "vocab": ids, "merges": merges},
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
        }
    else:
        help = "write it once with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        message = f"{whole} does not exist, and tfl cannot make the tokenizer {name} from the other files"
        raise TflError(message, help=help, code="file")
    if kind == "whisper":  # It only spells the model's answers, so it adds no tokens around a text.
        return json.dumps({"version": "1.0", "added_tokens": [], **parts})
    if lacking := [tokens[role] for role in ("cls", "sep") if tokens[role] not in ids]:
        raise TflError(f"the vocabulary in {whole.parent} lacks the token {lacking[0]}", code="damaged")
    marks: Settings = {role: [tokens[role], ids[tokens[role]]] for role in ("cls", "sep")}
    as_roberta = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    marks |= {"type": "BertProcessing"} if _WORD_PIECES.get(kind) is _BERT_TOKENS else as_roberta
    return json.dumps({"version": "1.0", "added_tokens": [], "post_processor": marks, **parts})
