"""A GGUF file's tokenizer gives llama.cpp's ids, and its model llama.cpp's logits."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from support.gguf_files import CONFIGS, byte_pair_keys, write_twins
from tfl import api
from tfl.graphio.data.tensors.settings import read_settings
from tfl.graphio.data.text.published import folder_tokenizer
from tfl.graphio.data.text.tokenizer import ModelTokenizer

PIECES = [
    *("the", "The", "THE", "theater", "an", "a", "aa", "I'm", "WE'LL", "don't", "'s", "CamelCase", "naïve", "e\u0301"),
    *(
        "1",
        "12345",
        "3.14",
        "٣٤",
        "½",
        "日本語",
        "привет",
        "🙂",
        "👩\u200d💻",
        "\0",
        "!",
        "?!",
        "...",
        "//",
        "_",
        "<",
        "|>",
    ),
    *(" ", " ", " ", "  ", " " * 19, "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\u2581", "<s>", "</s>", "<think>"),
]


def awkward_texts(count, seed=0):
    rng = random.Random(seed)
    return ["", " ", *("".join(rng.choices(PIECES, k=rng.randint(1, 9))) for _ in range(count))]


def ours(keys):
    write_twins("m", "qwen3", keys=dict.fromkeys(["tokenizer.ggml.add_bos_token", "tokenizer.ggml.pre"]) | keys)
    definition, adjustments = folder_tokenizer(lambda name: Path("m.gguf", name), 0)
    return ModelTokenizer(definition, "m.gguf", adjustments)


def trained(splitter, texts, **options):
    """Its merges cross the borders of words, so that a wrong border shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options))
    return tokenizer


def byte_pairs(pre):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = trained(splitter, awkward_texts(2000, 1), initial_alphabet=splitter.alphabet())
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<think>"])
    return byte_pair_keys(json.loads(tokenizer.to_str()), pre, "<s>", "</s>")


def sentencepiece(pieces, scores, **keys):
    tokens = ["<unk>", "<s>", "</s>", "<think>", *(f"<0x{byte:02X}>" for byte in range(256))]
    own = {"model": "llama", "tokens": tokens + pieces, "scores": [0.0] * len(tokens) + scores, "merges": None}
    own |= {"token_type": [2, 3, 3, 4] + [6] * 256 + [1] * len(pieces), "bos_token_id": 1, "eos_token_id": 2} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(folder):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "<": -9, "s": -9, ">": -9, "<s": -1}
    tokenizer = ours(sentencepiece(list(pieces), list(map(float, pieces.values()))))
    ids = tokenizer.encode_prompt("abc é<think>ab")
    spelled = ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "<think>", "▁", "ab"]
    assert list(map(tokenizer.inner.id_to_token, ids)) == spelled
    assert tokenizer.decode(ids[:6]) == "abc é"
    assert 1 not in tokenizer.encode_marked("x", lambda text: "<s>")  # A user's text stays text.


def test_ends_of_turns_and_sampling_come_from_the_file(folder):
    keys = sentencepiece(["<end_of_turn>", "a"], [0.0, 0.0], eom_token_id=3)
    assert "<end_of_turn>" in ours(keys | {"general.sampling.temp": 0.5}).special_ids
    config = read_settings(Path("m.gguf/generation_config.json"))
    assert config == {"eos_token_id": [2, 3, 260], "repetition_penalty": 1, "temperature": 0.5, "do_sample": True}


def _compare_ids(keys):
    llama_cpp = pytest.importorskip("llama_cpp")
    tokenizer, theirs = ours(keys), llama_cpp.Llama("m.gguf", vocab_only=True, verbose=False)
    for text in awkward_texts(3000):
        if not text.startswith("<s>"):  # tfl gives such a text no second one.
            assert tokenizer.encode_prompt(text) == theirs.tokenize(text.encode(), special=True), repr(text)


@pytest.mark.oracle
@pytest.mark.parametrize("pre", ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "deepseek-r1-qwen", "tekken"])
def test_byte_pairs_as_in_llama_cpp(folder, pre):
    _compare_ids(byte_pairs(pre))


@pytest.mark.oracle
@pytest.mark.parametrize("has_prefix", [True, False])
def test_sentencepiece_as_in_llama_cpp(folder, has_prefix):
    texts = [text for text in awkward_texts(2000, 1) if not {*"<🙂\n語\0"} & {*text}]
    ids = trained(pre_tokenizers.Metaspace(prepend_scheme="never"), texts).get_vocab()
    pieces = sorted(ids, key=ids.get)
    spaces = ["▁" * count for count in range(2, 17)]  # They all have one score, as in Llama 2.
    scores = [-float(rank) for rank in range(len(pieces))] + [-1e9] * len(spaces)
    _compare_ids(sentencepiece(pieces + spaces, scores, add_space_prefix=has_prefix))


@pytest.mark.oracle
@pytest.mark.parametrize("family", CONFIGS)
def test_logits_as_in_llama_cpp(folder, family):
    llama_cpp = pytest.importorskip("llama_cpp")
    write_twins("m", family, types=["F32"])
    ids = np.random.default_rng(0).integers(0, 260, 7 if family == "mistral" else 40)  # It has no window for those.
    theirs = llama_cpp.Llama("m.gguf", logits_all=True, type_k=0, type_v=0, verbose=False)
    theirs.eval(ids.tolist())
    logits = api.load("m.gguf", device="numpy").run({"input_ids": ids[None]})["logits"][0]
    most = {"gpt2": 3e-3, "gemma 3": 3e-2}.get(family, 1e-4)  # Its GELU has 16 bits.
    np.testing.assert_allclose(logits, theirs.scores[: len(ids)], atol=most)
