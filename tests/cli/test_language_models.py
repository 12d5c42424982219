"""Language models give the answers of transformers, through `predict`, `chat` and the API."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pandas
import pytest
from language_model_answers import CHATS, FIXTURE, GENERATION, TEXTS, greedy_answers, tiny_answers

from support import TFL
from support.tiny_language_models import CONFIGS, write_language_model
from tfl import api
from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.published.hub import hub_folder

pytestmark = pytest.mark.filterwarnings("ignore:the limit on tokens")
EXPECTED = json.loads(FIXTURE.read_text("utf-8"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    write_language_model(folder := tmp_path_factory.mktemp("llama"), generation=GENERATION)
    return folder


@pytest.fixture(scope="module")
def model(llama):
    return api.load(llama, device="numpy")


@pytest.fixture
def predict(tfl, llama):
    def run(source, *flags, **options):
        return tfl("predict", llama, source, "--device", "numpy", "--json", *flags, **options)

    return run


def answers(model, texts=TEXTS, chats=CHATS, **options):
    return [row["answer"] for row in model.predict(texts, raw=True, **options) + model.predict(chats, **options)]


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_gives_the_recorded_answers(folder, name):
    """There are more prompts than rows, so some join as others end."""
    write_language_model("model", name, generation=GENERATION)
    assert answers(api.load("model", device="numpy"), batch_size=4) == EXPECTED[name]


@pytest.mark.parametrize(
    ("name", "device", "rows"),
    [
        pytest.param(name, device, rows, marks=[pytest.mark.slow] * ((name, device, rows) != ("mistral", "cpu", 3)))
        for name in CONFIGS
        for device, rows in (("cpu", 1), ("cpu", 3), ("opencl", 8))
    ],
)
def test_kernels_give_them_too(folder, name, device, rows):
    write_language_model("model", name, generation=GENERATION)
    assert answers(api.load("model", device=device), batch_size=rows) == EXPECTED[name]


def test_generate_streams_the_same_answers_to_many_threads(model):
    def answer(prompt):
        return "".join(model.generate(prompt, stream=True, raw=isinstance(prompt, str)))

    with ThreadPoolExecutor(7) as threads:
        assert list(threads.map(answer, [*TEXTS, *CHATS])) == EXPECTED["llama"]


def test_a_text_is_a_users_turn_and_system_goes_before_it(model):
    assert model.generate("Why?", system="Be brief.") == EXPECTED["llama"][len(TEXTS)]
    assert model.generate(CHATS[0], system="It has its own.") == EXPECTED["llama"][len(TEXTS)]


def test_a_rows_own_system_comes_before_the_option(model):
    rows = [{"system": "Be brief.", "prompt": "Why?"}, {"system": "Be brief.", "messages": CHATS[0][1:]}]
    rows += [{"system": "Be brief.", "messages": CHATS[0]}, {"prompt": "Why?"}]
    *own, other = [row["answer"] for row in model.predict(rows, system="Be long.")]
    assert own == [EXPECTED["llama"][len(TEXTS)]] * 3 and other == model.generate("Why?", system="Be long.")
    with pytest.raises(TflError, match="another system message"):
        model.predict([{"system": "Be long.", "messages": CHATS[0]}])


def test_options_that_leave_no_token_out_do_not_switch_sampling_on(model):
    assert model.generate(TEXTS[2], raw=True, top_p=1, top_k=0) == EXPECTED["llama"][2]


def test_a_spelled_start_token_is_not_doubled(model):
    assert model.generate("<s>a", raw=True) == EXPECTED["llama"][0]


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.json", "chats.csv", "chats.parquet", "-"])
def test_chats_in_any_table(predict, name):
    import duckdb

    write_lines("chats.jsonl", records := [{"id": f"00{i}", "messages": chat} for i, chat in enumerate(CHATS)])
    Path("chats.json").write_text(json.dumps(records, indent=1))
    pandas.DataFrame([one | {"messages": json.dumps(one["messages"])} for one in records]).to_csv("chats.csv")
    duckdb.sql("COPY (FROM 'chats.jsonl') TO 'chats.parquet'")
    rows = predict(name, "--keep", "id", stdin=Path("chats.jsonl").read_text()).lines
    assert rows == [{"id": f"00{i}", "answer": answer} for i, answer in enumerate(EXPECTED["llama"][len(TEXTS) :])]


def test_prompts_lines_and_a_mixed_file(predict):
    Path("lines.txt").write_bytes(b"\xef\xbb\xbfa\r\n b\r\n")
    Path("prompts.csv").write_text("id,Prompt,answer\n1,a,x\n")
    write_lines("mixed.jsonl", [{"prompt": "Why?"}, {"messages": [*CHATS[0], {"role": "assistant", "content": "So."}]}])
    first, *_, last, why, _ = EXPECTED["llama"]
    assert predict("lines.txt", "--no-template").lines == [
        {"text": "a", "answer": first},
        {"text": " b", "answer": last},
    ]
    assert predict("prompts.csv", "--no-template", "--keep", "answer").lines == [
        {"answer": "x", "predicted_answer": first}
    ]
    outcome = predict("mixed.jsonl", "--system", "Be brief.")
    assert outcome.lines == [{"answer": why}] * 2 and "answers in place of that" in outcome.err


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [{"role": "human", "content": "Hi"}]}, "message 1 of row 10 of bad.jsonl has the role 'human'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "has a part that is not text"),
        ({"messages": "Hi"}, "row 10 of bad.jsonl is no list of messages"),
        ({"messages": CHATS[0], "prompt": "Hi"}, "row 10 of bad.jsonl has both"),
        ({"promt": "Hi"}, "row 10 of bad.jsonl has no prompt"),
        ({"prompt": "x" * 300}, "no room for an answer within the model's 256 tokens\nnote: for row 10 of bad.jsonl"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_answered(predict, record, words):
    write_lines("bad.jsonl", [{"prompt": "a"}] * 9 + [record])
    outcome = predict("bad.jsonl")
    assert (outcome.code, outcome.out) == (1, "") and words in outcome.err


def test_a_cut_answer_is_announced(predict):
    outcome = predict("{text: a}", "--no-template", "--max-tokens", 2)
    assert "cut off 1 answer" in outcome.err and len(outcome.json["answer"]) <= 8


def test_a_stop_ends_an_answer_wherever_its_tokens_break(model):
    whole = max(EXPECTED["llama"][: len(TEXTS)], key=len)
    text = TEXTS[EXPECTED["llama"].index(whole)]
    for start in range(1, len(whole) - 3, 4):
        stop = whole[start : start + 3]
        assert model.generate(text, raw=True, stop=[stop, whole[:2] + "never"]) == whole[: whole.index(stop)]


def test_a_seed_gives_the_same_draws_in_any_batch_and_each_row_its_own(predict):
    Path("same.txt").write_text("a\n" * 5)
    drawn = [predict("same.txt", "--temperature", 2, *flags).lines for flags in (["--seed", 1], ["--seed", 2], [])]
    assert predict("same.txt", "--temperature", 2, "--seed", 1, "--batch-size", 2).lines == drawn[0]
    assert len({row["answer"] for rows in drawn for row in rows}) >= 12


def test_the_folder_says_how_to_draw_unless_an_option_does(folder):
    write_language_model("model", generation=GENERATION | {"do_sample": True, "temperature": 3.0})
    model, greedy = api.load("model", device="numpy"), EXPECTED["llama"][2]
    assert model.generate(TEXTS[2], raw=True, seed=0) != greedy
    for option in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}):
        assert model.generate(TEXTS[2], raw=True, **option) == greedy


def test_even_random_weights_keep_to_a_schema(tfl):
    write_language_model("model")
    command = ["predict", "model", "lines.txt", "--device", "numpy", "--json", "--schema", "schema.json"]
    fields = {"size": {"type": "integer", "minimum": 3, "maximum": 40}, "kind": {"enum": ["süß", "sour"]}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    Path("schema.json").write_text(json.dumps(schema))
    Path("lines.txt").write_text("a\nb\nc\n")
    for row in tfl(*command, "--temperature", 3, "--max-tokens", 60).lines:
        jsonschema.validate(json.loads(row["answer"]), schema)
    Path("schema.json").write_text('{"type": "array", "uniqueItems": true}')
    assert "uniqueItems" in tfl(*command).err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "finds no rope_scaling.factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a LlamaForSequenceClassification"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused(folder, settings, words):
    with pytest.raises(TflError, match=words):
        write_language_model("model", **settings)


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_p": "1"}, {"stop": [""]}, {"beams": 2}, {"seed": 0.5}])
def test_a_bad_option_is_named(model, options):
    with pytest.raises(TflError, match=next(iter(options))):
        model.generate("a", **options)


@pytest.mark.parametrize("command", ["convert", "optimize"])
def test_a_rewritten_graph_generates(tfl, llama, command):
    assert tfl(command, llama, "-o", "model.yaml").code == 0
    assert tfl("validate", "model.yaml").err == ""
    assert answers(api.load("model.yaml", device="numpy"), TEXTS[:1], CHATS[:1]) == EXPECTED["llama"][:: len(TEXTS)]


def test_a_piped_chat_remembers_its_turns_and_takes_commands(tfl, llama, model):
    lines = "Why?\r\n\nAnd?\n/clear\nWhy?\n/exit\nAnd?\n"
    outcome = tfl("chat", llama, "--device", "numpy", "--system", "Be brief.", stdin=lines)
    first = EXPECTED["llama"][len(TEXTS)]
    second = model.generate([*CHATS[0], {"role": "assistant", "content": first}, {"role": "user", "content": "And?"}])
    assert (outcome.code, outcome.out) == (0, f"{first}\n{second}\n{first}\n")


def test_a_model_without_a_template_only_continues_texts(tfl):
    write_language_model("model", template=None, generation=GENERATION)
    assert "has no chat template" in tfl("chat", "model").err
    model = api.load("model", device="numpy")
    assert model.generate("a") == EXPECTED["llama"][0]
    with pytest.raises(TflError, match="no chat template"):
        model.generate(CHATS[0])


def test_ctrl_c_stops_an_answer_and_not_the_chat(folder):
    pty = pytest.importorskip("pty")
    write_language_model(
        "model", generation={"min_new_tokens": 10**5, "max_new_tokens": 10**5}, max_position_embeddings=10**6
    )
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*TFL, "chat", "model", "--device", "numpy"], stdin=theirs, stdout=theirs, stderr=theirs
    ) as chat:

        def read_until(is_enough):
            seen = b""
            while not is_enough(seen):
                seen += os.read(ours, 4096)

        os.close(theirs)
        read_until(lambda seen: seen.endswith(b"> "))
        for _ in range(2):
            os.write(ours, b"Hello\n")
            read_until(lambda seen: len(seen) > 60)
            chat.send_signal(signal.SIGINT)
            read_until(lambda seen: b"\n" in seen and seen.endswith(b"> "))
        os.write(ours, b"/exit\n")
        assert chat.wait(60) == 0


@pytest.mark.oracle
def test_the_recorded_answers_are_those_of_transformers():
    pytest.importorskip("transformers")
    assert tiny_answers() == EXPECTED


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_published_model_answers_as_in_transformers(name):
    pytest.importorskip("transformers")
    folder = hub_folder(f"hf:{name}")
    texts, chats = ["Gravity is", "Zoë's café 😀 opens at", "The roof leaked. " * 70], CHATS * ("Instruct" in name)
    expected, model = greedy_answers(folder, texts + chats, max_new_tokens=40), api.load(folder)
    for rows in (1, 8):
        assert answers(model, texts, chats, max_tokens=40, batch_size=rows) == expected
