"""Text becomes ids, and ids are printed as text."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PAIR = "nodes:\n  ids: placeholder(int32, [b, n])\n  mask: placeholder(int32, [b, n])"
# Says the ids in `script`, one a step.
PARROT = """
nodes:
  tokens: placeholder(int32, [null])
  script: placeholder(int32, [null])
  next: gather(script, [global_step()]) + 0 * tokens[-1]
  done: global_step() == size(script) - 1
"""


def word_tokenizer():
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "good", "bad", "film", ","]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_padding(pad_id=3, length=64)
    tokenizer.save("tokenizer.json")


def byte_tokenizer(as_llama):
    if as_llama:
        vocabulary = {f"<0x{i:02X}>": i for i in range(256)} | {"\u2581": 256}
        tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    else:
        tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.save("tokenizer.json")


@pytest.mark.parametrize("as_llama", [False, True])
def test_generated_ids_are_printed_as_whole_characters(tfl, as_llama):
    byte_tokenizer(as_llama)
    text = " café 日本語 🙂\nend"
    flags = ["--tokenizer", "tokenizer.json", "--text", "tokens=[INST] a: b", "--text", f"script={text}"]
    flags += ["--carry", "tokens=next", "--until", "done", "--decode", "next"]
    assert tfl("run", "g.yaml", *flags, graph=PARROT).out == text + "\n"
    pieces = [line["next"][0] for line in tfl("run", "g.yaml", *flags, "--json").lines]
    assert pieces[:7] == [" ", "c", "a", "f", "", "é", " "] and "".join(pieces) == text


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("t.txt", "good film , good\r\n\r\nbad\r\n", ""),
        ("t.csv", 'id,text\n1,"good film,\ngood"\n2,bad\n', ", columns: [text]"),
        ("t.jsonl", '{"text": "good film, good"}\n{"id": 2, "text": "bad"}\n', ", columns: [text]"),
    ],
)
def test_texts_are_padded_to_the_longest_with_a_mask(tfl, name, content, settings):
    word_tokenizer()
    Path(name).write_bytes(content.encode())
    feed = f"ids=@{{file: {name}, tokenizer: tokenizer.json, mask: mask{settings}}}"
    assert tfl("run", "g.yaml", "--feed", feed, "--json", graph=PAIR).json == {
        "ids": [[1, 4, 6, 7, 4, 2], [1, 5, 2, 3, 3, 3]],
        "mask": [[1] * 6, [1, 1, 1, 0, 0, 0]],
    }


def test_a_text_that_is_cut_keeps_its_last_special_token_and_is_reported(tfl):
    word_tokenizer()
    graph = "inputs: {ids: {tokenizer: tokenizer.json}}\nnodes: {ids: 'placeholder(int32, [b, 4])'}"
    outcome = tfl("run", "g.yaml", "--text", "ids=good bad film", "--json", graph=graph)
    assert outcome.json == {"ids": [[1, 4, 5, 2]]} and "cut 1 text" in outcome.err


def test_a_file_that_is_no_tokenizer_is_named(tfl):
    Path("config.json").write_text("{}")
    assert (
        "config.json is no tokenizer"
        in tfl("run", "g.yaml", "--tokenizer", "config.json", "--text", "ids=a", graph=PAIR).err
    )
    assert "--tokenizer FILE" in tfl("run", "g.yaml", "--text", "ids=a").err
