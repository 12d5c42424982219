"""A text gets the ids that the tokenizers library gives it."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.random_tables import write_table

GRAPH = "nodes: {ids: 'placeholder(int32, [batch, length])'}"


def tokenizer_of(*words):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", *words])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def ids_of(tfl, tokenizer, name, texts):
    tokenizer.save("words.json")
    write_table(name, [{"n": 1, "text": text} for text in texts])
    feed = f"ids=@{{file: {name}, columns: [text], tokenizer: words.json}}"
    return tfl("run", "g.yaml", "--feed", feed, "--json", "--device", "numpy", graph=GRAPH)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet", "t.xlsx"])
def test_spaces_around_a_text_are_part_of_it(tfl, name):
    tokenizer, texts = tokenizer_of("up", "\u0120up", "\u0120"), [" up up", "up up", "up "]
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert ids_of(tfl, tokenizer, name, texts).json["ids"] == [[2, 2], [1, 2], [1, 3]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_are_cut_and_padded_on_the_side_that_the_file_says(tfl, side):
    tokenizer, texts = tokenizer_of("one", "two", "three", "_"), ["one two three", "two"]
    tokenizer.enable_truncation(2, direction=side)
    tokenizer.enable_padding(direction=side, pad_id=4)
    assert ids_of(tfl, tokenizer, "t.csv", texts).json["ids"] == [text.ids for text in tokenizer.encode_batch(texts)]


def test_a_text_that_spells_its_opening_token_gets_it_once(tfl):
    tokenizer = tokenizer_of("[go]", "now")
    tokenizer.add_special_tokens(["[go]"])
    tokenizer.post_processor = processors.TemplateProcessing("[go] $A", special_tokens=[("[go]", 1)])
    assert ids_of(tfl, tokenizer, "t.csv", ["now", "[go]now"]).json["ids"] == [[1, 2], [1, 2]]


@pytest.mark.parametrize("cell", [[{"role": "user", "content": "now"}], {"content": "now"}, ["now", "now"]])
def test_a_list_or_a_mapping_is_no_text(tfl, cell):
    outcome = ids_of(tfl, tokenizer_of("now"), "t.jsonl", [cell])
    assert outcome.code == 1 and "holds a list or a mapping" in outcome.err
