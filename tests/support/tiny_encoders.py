"""Tiny text encoders with unusual settings, and awkward inputs for them."""

import string
from pathlib import Path
from typing import NamedTuple

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.tiny_models import random_tensor, write_files, write_model

LONG = " ".join(f"the {word} is in town {i}" for i, word in enumerate(["cat", "dog", "Zoë"] * 60))
TEXTS = ["The cat is in Zürich, naïve!", "", "I 😀 中文 dogs.", LONG, " a\tdog  ", "[CLS] the <pad> cat [SEP]"]
PAIRS = [["Who is in town?", "The dog is in town, Zoë is not."], ["where is the cat", LONG], ["é?", "😀 the dog"]]

_WORDS = ["the", "The", "cat", "dog", "is", "in", "town", "é", "ë", "ü", "##ë", "##ü", "中"]
_CHARACTERS = [*string.ascii_letters, *string.digits]
_PIECES = [*_WORDS, *_CHARACTERS, *",.!?", *(f"##{character}" for character in _CHARACTERS)]
_ROBERTA_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_MERGES = ["t h", "th e", "Ġ the", "i s", "Ġ is", "d o", "do g"]
_BYTES = [*_ROBERTA_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(m.replace(" ", "") for m in _MERGES)]


def _unigram():
    pieces = [*_ROBERTA_SPECIAL, "▁", "▁the", "▁cat", "▁is", "dog", *_CHARACTERS, *",.!?ü"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1 - i / 50) for i, piece in enumerate(pieces)], 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.enable_truncation(5)  # Folders often have what their last use left here, and transformers ignores it.
    return tokenizer.to_str()


_BERT_VOCABULARY = {"vocab.txt": "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_PIECES]) + "\n"}
_VOCABULARIES = {
    "bert": _BERT_VOCABULARY,
    "distilbert": _BERT_VOCABULARY,
    "mpnet": {"vocab.txt": "\n".join([*_ROBERTA_SPECIAL, "[UNK]", *_PIECES]) + "\n"},
    "roberta": {
        "vocab.json": {piece: i for i, piece in enumerate(_BYTES)},
        "merges.txt": "\n".join(["#version: 0.2", *_MERGES]) + "\n",
    },
    "xlm-roberta": {"tokenizer.json": _unigram()},
}
_SIZES = {"hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 20}
_DISTILBERT_SIZES = {"dim": 12, "n_heads": 2, "n_layers": 2, "hidden_dim": 20}


def _labels(*names):
    return {"id2label": dict(enumerate(names))}


def _modules(*kinds):
    paths = ["", *(f"{i}_{kind}" for i, kind in enumerate(kinds, 1))]
    return [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(zip(("Transformer", *kinds), paths, strict=True))
    ]


class Case(NamedTuple):
    task: str
    model_type: str
    architecture: str
    config: dict
    tokenizer: dict
    files: dict | None = None

    @property
    def inputs(self):
        return PAIRS if self.task in ("pairs", "rerank", "answer") else TEXTS


_TAGS = _labels("O", "B-PER", "I-PER", "B-LOC", "I-LOC", "MISC")
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
CASES = {
    "bert pairs": Case(
        "pairs",
        "bert",
        "BertForSequenceClassification",
        _labels(*"abcdefghijk") | {"hidden_act": "gelu_new", "layer_norm_eps": 1e-2},
        {"do_lower_case": False, "strip_accents": True, "truncation_side": "left"},
    ),
    "bert reranker": Case(
        "rerank",
        "bert",
        "BertForSequenceClassification",
        _labels("LABEL_0") | {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {},
    ),
    "bert entities": Case("entities", "bert", "BertForTokenClassification", _TAGS, {"do_lower_case": False}),
    "bert dense": Case(
        "embedding",
        "bert",
        "BertModel",
        {"hidden_act": "relu"},
        {"do_lower_case": False, "tokenize_chinese_chars": False},
        {
            "modules.json": _modules("Pooling", "Dense", "Normalize"),
            "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
            "config_sentence_transformers.json": {"prompts": {"query": "the dog: "}, "default_prompt_name": "query"},
            "1_Pooling/config.json": {"word_embedding_dimension": 12} | {f"pooling_mode_{f}": True for f in _FLAGS},
            "2_Dense/config.json": {"in_features": 72, "out_features": 5},
            "2_Dense/model.safetensors": {
                "linear.weight": random_tensor("dense", (5, 72)) / 4,
                "linear.bias": random_tensor("bias", (5,)),
            },
        },
    ),
    "distilbert labels": Case(
        "label",
        "distilbert",
        "DistilBertForSequenceClassification",
        _labels("no", "so-so", "'yes': 1") | {"activation": "relu", "problem_type": "multi_label_classification"},
        {"added_tokens_decoder": {str(5 + len(_PIECES)): {"content": "dogs", "special": False, "normalized": True}}},
    ),
    "distilbert answers": Case("answer", "distilbert", "DistilBertForQuestionAnswering", {}, {}),
    "roberta regression": Case(
        "label", "roberta", "RobertaForSequenceClassification", _labels("x") | {"problem_type": "regression"}, {}
    ),
    "roberta entities": Case("entities", "roberta", "RobertaForTokenClassification", _TAGS, {"add_prefix_space": True}),
    "xlm-roberta pairs": Case(
        "pairs", "xlm-roberta", "XLMRobertaForSequenceClassification", {"hidden_act": "silu"}, {}
    ),
    "mpnet embedding": Case(
        "embedding",
        "mpnet",
        "MPNetModel",
        {"max_position_embeddings": 132},
        {"model_max_length": 130},
        {
            "modules.json": _modules("Pooling"),
            "1_Pooling/config.json": {"embedding_dimension": 12, "pooling_mode": ["mean", "cls"]},
            "config_sentence_transformers.json": {"truncate_dim": 17},
        },
    ),
}


def write_case(folder, name, config=None, files=None):
    """`config` and `files` are changes that the weights do not follow. Gives the weights."""
    case = CASES[name]
    sizes = _DISTILBERT_SIZES if case.model_type == "distilbert" else _SIZES
    own = {"model_type": case.model_type, "architectures": [case.architecture], "vocab_size": 280, **sizes}
    own |= {"max_position_embeddings": 50} | case.config
    tokenizer = {"tokenizer_config.json": {"model_max_length": 48} | case.tokenizer}
    weights = write_model(Path(folder), own, 0, _VOCABULARIES[case.model_type] | tokenizer | (case.files or {}))
    write_files(folder, {"config.json": own | (config or {}), **(files or {})})
    return weights


def assert_alike(found, expected, tolerance=1e-4):
    """Nested lists and mappings, whose floats may differ a little."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        assert len(found) == len(expected), (found, expected)
        for one, other in zip(found, expected, strict=True):
            assert_alike(one, other, tolerance)
    else:
        assert found == (pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected)
