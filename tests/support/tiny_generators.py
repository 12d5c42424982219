"""Tiny encoder-decoders with seeded weights and unusual settings, and awkward inputs for them."""

import string
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.tiny_models import write_files, write_model

TEXTS = ["the cat sat", "Zoë's café 😀 is open, is it not?", "", "a long story about it " * 12, "b"]
# Seconds, samples a second, channels and loudness. The models' window is one second.
SOUNDS = {
    "empty.wav": (0, 16_000, 1, 0),
    "long.flac": (3.4, 16_000, 1, 0.3),
    "short.wav": (0.6, 16_000, 1, 0.1),
    "silence.wav": (1, 16_000, 1, 0),
    "stereo.wav": (1.7, 44_100, 2, 0.3),
}
_LETTERS = list(string.ascii_lowercase)


def _t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *_LETTERS, "▁the", "▁it", "▁a", ",", "?", ".", "'"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1 - i / 50) for i, piece in enumerate(pieces)], 2))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    tokenizer.decoder = decoders.Metaspace()
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0, "model_max_length": 48}
    config |= {"clean_up_tokenization_spaces": True, "pad_token": "<pad>"}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config}


def _byte_pairs(tokens, config):
    numbered = {token: i for i, token in enumerate(tokens)}
    return {"vocab.json": numbered, "merges.txt": "#version: 0.2\n", "tokenizer_config.json": config}


_BART_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
_WHISPER_MARKS = [f"<|{mark}|>" for mark in ("endoftext", "startoftranscript", "en", "de", "fr", "translate")]
_WHISPER_MARKS += [f"<|{mark}|>" for mark in ("transcribe", "startofprev", "nospeech", "notimestamps")]
_WHISPER_TOKENS = [*_LETTERS, "Ġ", ".", ",", "?", *_WHISPER_MARKS]  # The 51 timestamps follow, from id 40.
_WHISPER_FILES = _byte_pairs(
    _WHISPER_TOKENS, {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": _WHISPER_MARKS}
) | {
    "preprocessor_config.json": {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 20}
    | {"chunk_length": 1, "n_fft": 256}
}
_FILES = {
    "t5": _t5_tokenizer(),
    "bart": _byte_pairs(_BART_TOKENS, {"tokenizer_class": "BartTokenizer", "model_max_length": 40}),
    "whisper": _WHISPER_FILES,
}

_T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "vocab_size": 37, "d_model": 16}
_T5 |= {"d_kv": 16, "num_heads": 2, "d_ff": 24, "num_layers": 2, "decoder_start_token_id": 0, "eos_token_id": 1}
_LAYERS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 40}
_LAYERS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2}
_BART = {"model_type": "bart", "architectures": ["BartForConditionalGeneration"], "vocab_size": len(_BART_TOKENS)}
_BART |= _LAYERS | {"max_position_embeddings": 40, "decoder_start_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}
_WHISPER = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], "vocab_size": 91}
_WHISPER |= _LAYERS | {"num_mel_bins": 20, "max_source_positions": 50, "max_target_positions": 24}
_SPEECH = {"decoder_start_token_id": 31, "eos_token_id": 30, "pad_token_id": 30, "bos_token_id": 30}
_WHISPER |= _SPEECH
_SPEECH |= {"no_timestamps_token_id": 39, "max_length": 24, "max_initial_timestamp_index": 10}
_SPEECH |= {"suppress_tokens": [3, *range(31, 39)], "begin_suppress_tokens": [26, 30]}
_MULTILINGUAL = _SPEECH | {"is_multilingual": True, "task_to_id": {"translate": 35, "transcribe": 36}}
_MULTILINGUAL |= {"lang_to_id": {"<|en|>": 32, "<|de|>": 33, "<|fr|>": 34}}


class Case(NamedTuple):
    config: dict
    generation: dict | None = None  # None for an older model, which has those settings in its config.

    @property
    def is_speech(self):
        return self.config["model_type"] == "whisper"


_FLAN = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}
_FLAN |= {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}
_ENDS = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": [1, 9, 20]}
_BART_IDS = {"decoder_start_token_id": 2, "pad_token_id": 1, "eos_token_id": [2, *range(60, 260, 12)]}
CASES = {
    "t5 of old": Case(_T5 | {"max_length": 20, "repetition_penalty": 3.0, "no_repeat_ngram_size": 2}),
    "flan greedy": Case(_FLAN, _ENDS | {"max_new_tokens": 70, "min_new_tokens": 67, "bad_words_ids": [[7], [12, 12]]}),
    "flan beams": Case(_FLAN, _ENDS | {"max_length": 16, "num_beams": 3, "length_penalty": 2.0}),
    "flan beams that stop early": Case(
        _FLAN, _ENDS | {"max_length": 16, "num_beams": 3, "length_penalty": 2.0, "early_stopping": True}
    ),
    "gated silu beams that never stop early": Case(
        _FLAN | {"feed_forward_proj": "gated-silu", "layer_norm_epsilon": 0.01},
        _ENDS | {"max_length": 12, "num_beams": 2, "early_stopping": "never", "repetition_penalty": 1.5},
    ),
    "bart beams": Case(
        _BART,
        _BART_IDS
        | {"num_beams": 4, "min_length": 6, "max_length": 12, "no_repeat_ngram_size": 2, "length_penalty": 0.5}
        | {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "begin_suppress_tokens": list(range(100))},
    ),
    "bart untied": Case(
        _BART | {"tie_word_embeddings": False, "scale_embedding": True, "activation_function": "relu"},
        _BART_IDS
        | {"max_length": 10, "num_beams": 2, "renormalize_logits": True}
        | {"suppress_tokens": [*range(99, 261)]},
    ),
    "bart classifier": Case(
        _BART | {"architectures": ["BartForSequenceClassification"], "id2label": {"0": "no", "1": "so", "2": "yes"}}
    ),
    "whisper": Case(_WHISPER, _MULTILINGUAL | {"forced_decoder_ids": [[1, None], [2, 36]]}),
    "whisper translating with beams": Case(
        _WHISPER | {"tie_word_embeddings": False},
        _MULTILINGUAL | {"language": "german", "task": "translate", "num_beams": 2, "max_length": 9},
    ),
    "whisper in one language": Case(
        _WHISPER | {"activation_function": "relu", "tie_word_embeddings": False, "scale_embedding": True},
        _SPEECH | {"is_multilingual": False, "forced_decoder_ids": [[1, 39]], "no_repeat_ngram_size": 3},
    ),
}


def write_case(folder, name, **settings):
    """`settings` are added to its generation_config.json."""
    config, generation = CASES[name]
    write_model(folder, config, files=_FILES[config["model_type"]])
    if generation is not None:
        write_files(folder, {"generation_config.json": generation | settings})


def write_sounds(folder):
    """Rising tones in noise."""
    Path(folder).mkdir()
    for name, (seconds, rate, channels, loudness) in SOUNDS.items():
        times = np.arange(int(seconds * rate))[:, None] / rate
        noise = np.random.default_rng(0).normal(0, 0.02, (len(times), channels))
        tones = np.sin(2 * np.pi * times * (200 + 900 * times) * np.arange(1, channels + 1)) * np.cos(5 * times)
        soundfile.write(Path(folder, name), loudness * (tones + noise), rate)
