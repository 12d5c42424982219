"""What a language model learns from a file: which tokens it is given, and which of them are targets."""

import csv
import json
from pathlib import Path

import duckdb
import numpy as np
import pytest

from support.tiny_adapters import chat, write_lines
from support.tiny_language_models import TEMPLATE, tokenizer_files
from support.tiny_models import write_files
from tfl.graphio.data.next_tokens import read_next_tokens
from tfl.graphio.data.sources import Reader
from tfl.graphio.diagnostics import TflError, recording_notices
from tfl.graphio.syntax.data_source import Source

pytestmark = pytest.mark.usefixtures("folder")
ASKED = "<s><|start|>user\nQ<|end|>\n<|start|>assistant\n"


def shown(file, template=TEMPLATE, **settings):
    """Each example as text, with its targets in brackets."""
    write_files("model", tokenizer_files(template))
    source = Source(file, tokenizer="model/tokenizer_config.json", targets="next_ids", **settings)
    tokens, texts = read_next_tokens(Reader(Path()), source), []
    for row in np.arange(len(tokens))[:, None]:
        ids, targets = tokens[row][0].tolist(), tokens.companion("targets")[row][0].tolist()
        assert all(target in (-1, following) for target, following in zip(targets, ids[1:], strict=False))
        words = [tokens.tokenizer.inner.decode([id], skip_special_tokens=False) for id in (*ids, targets[-1])]
        marked = (word if target < 0 else f"[{word}]" for word, target in zip(words, [-1, *targets], strict=True))
        texts.append("".join(marked).replace("][", ""))
    return texts


def of_chats(*chats, **options):
    return shown(write_lines("chats.jsonl", [{"messages": messages} for messages in chats]), **options)


def test_every_answer_and_its_end_are_learnt_and_nothing_else():
    assert of_chats(chat("Q", "A", "R", "B", "unanswered")) == [
        ASKED + "[A<|end|>]\n<|start|>user\nR<|end|>\n<|start|>assistant\n[B<|end|>]"
    ]


def test_an_answer_follows_the_tokens_that_its_prompt_has_alone():
    assert of_chats(chat("Q", "\n")) == [ASKED + "[\n<|end|>]"]  # Two line breaks would be one token.


def test_a_spelled_special_token_stays_text():
    of_chats(chat("Q", "a<|end|>b"))
    source = Source("chats.jsonl", tokenizer="model/tokenizer_config.json", targets="next_ids")
    assert read_next_tokens(Reader(Path()), source).companion("targets").flat.tolist().count(2) == 1


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_its_own_example():
    template = TEMPLATE.replace("message.content", "message.content if loop.last else message.content.split(';')[-1]")
    assert of_chats(chat("Q", "hm;A", "R", "so;B"), template=template) == [
        ASKED + "[hm;A<|end|>]",
        ASKED + "A<|end|>\n<|start|>user\nR<|end|>\n<|start|>assistant\n[so;B<|end|>]",
    ]


def test_a_template_that_opens_a_new_answer_in_its_own_way():
    template = TEMPLATE.replace("assistant\n{% endif", "assistant\nWell: {% endif")
    assert of_chats(chat("Q", "A"), template=template) == [ASKED + "Well: [A<|end|>]"]


def test_only_a_completion_is_learnt_and_no_turn_of_weight_0():
    turns = chat("Q", "A", "R", "B")
    expected = [ASKED + "A<|end|>\n<|start|>user\nR<|end|>\n<|start|>assistant\n[B<|end|>]"]
    assert shown(write_lines("rows.jsonl", [{"prompt": turns[:3], "completion": turns[3:]}])) == expected
    assert of_chats([turns[0], turns[1] | {"weight": 0}, *turns[2:]]) == expected


@pytest.mark.filterwarnings("ignore:1 example")
@pytest.mark.parametrize("limit", [1, 2, 7, 16, 40, 64])
def test_a_chat_that_is_too_long_loses_no_token_of_an_answer(limit):
    with recording_notices() as notices:
        texts = of_chats(chat("x" * 50, "ABCDEFGHIJKLMNOPQRS", "y" * 9, "TUV", "z", "WXYZ"), max_length=limit)
    learnt = "".join(part.partition("]")[0] for text in texts for part in text.split("[")[1:])
    assert learnt == "ABCDEFGHIJKLMNOPQRS<|end|>TUV<|end|>WXYZ<|end|>"
    assert "row 1 of chats.jsonl" in notices[0].message
    assert limit < 40 or texts[0].endswith("xx<|end|>\n<|start|>assistant\n[ABCDEFGHIJKLMNOPQRS<|end|>]")


def test_plain_text_becomes_windows():
    Path("book.txt").write_text("ABCDE\nFG")
    assert shown("book.txt", max_length=3) == ["<s>[ABC]", "C[DE\n]", "\n[FG]"]
    assert shown(write_lines("rows.jsonl", [{"text": "AB"}, {"text": "C"}])) == ["<s>[AB<|end|>]", "<s>[C<|end|>]"]


def test_a_prompt_is_a_turn_unless_there_is_no_template_or_it_is_raw():
    write_lines("rows.jsonl", [{"id": 1, "prompt": "Q", "completion": " A"}])
    assert shown("rows.jsonl") == [ASKED + "[ A<|end|>]"]
    assert shown("rows.jsonl", raw=True) == shown("rows.jsonl", template=None) == ["<s>Q[ A<|end|>]"]


def test_every_format_gives_the_same():
    chats = [chat("Q", 'a "b",\nc'), chat("R", "007", system="S")]
    expected, records = of_chats(*chats), [{"messages": messages} for messages in chats]
    Path("list.json").write_text(json.dumps(records, indent=1))
    write_lines("lines.json", records)
    with open("chats.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(messages)] for messages in chats)])
    duckdb.sql("COPY (FROM 'chats.jsonl') TO 'chats.parquet'")
    assert [shown(file) for file in ("list.json", "lines.json", "chats.csv", "chats.parquet")] == [expected] * 4


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"messages": chat("Q")}, "row 2 of rows.jsonl has no answer"),
        ({"messages": [{"role": "bot", "content": "A"}]}, "message 1 of row 2 of rows.jsonl has the role 'bot'"),
        ({"text": "Q"}, "row 2 of rows.jsonl has no messages"),
    ],
)
def test_a_bad_record_is_named(second, message):
    with pytest.raises(TflError, match=message):
        shown(write_lines("rows.jsonl", [{"messages": chat("Q", "A")}, second]))


def test_other_columns_are_chosen_and_never_guessed():
    write_lines("rows.jsonl", [{"question": "Q", "reply": "A"}])
    with pytest.raises(TflError, match="has question and reply"):
        shown("rows.jsonl")
    assert shown("rows.jsonl", columns=("question", "reply")) == [ASKED + "[A<|end|>]"]
