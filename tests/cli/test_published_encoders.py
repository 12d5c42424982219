"""Published text encoders give the answers of transformers and sentence-transformers."""

import json
import os

import pytest
from encoder_answers import FIXTURE, REFERENCES, tiny_answers

from support.tiny_encoders import CASES, LONG, PAIRS, TEXTS, assert_alike, write_case
from tfl import api
from tfl.graphio.importers.published.hub import hub_folder

EXPECTED = json.loads(FIXTURE.read_text("utf-8"))
_STORY = "Angela Merkel met José Álvarez of Siemens in São Paulo. "
PUBLISHED = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "label",
    "distilbert/distilbert-base-cased-distilled-squad": "answer",
    "dslim/bert-base-NER": "entities",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "rerank",
    "sentence-transformers/all-MiniLM-L6-v2": "embedding",
    "sentence-transformers/all-mpnet-base-v2": "embedding",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "embedding",
    "intfloat/e5-small-v2": "embedding",
    "google-bert/bert-base-uncased": "embedding",
    "FacebookAI/roberta-base": "embedding",
    "FacebookAI/xlm-roberta-base": "embedding",
}


@pytest.mark.parametrize("name", CASES)
def test_a_tiny_model_gives_the_recorded_answers(folder, name):
    write_case("model", name)
    assert_alike(api.load("model", device="numpy").predict(CASES[name].inputs), EXPECTED[name])


@pytest.mark.parametrize(
    "name", [name if name == "mpnet embedding" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_kernels_give_them_too_in_any_batches(folder, name):
    write_case("model", name)
    model = api.load("model", device="cpu")
    for batch_size in (None, 2):
        assert_alike(model.predict(CASES[name].inputs, batch_size=batch_size), EXPECTED[name])


@pytest.mark.oracle
def test_the_recorded_answers_are_those_of_transformers():
    pytest.importorskip("sentence_transformers")
    assert_alike(EXPECTED, tiny_answers())


@pytest.mark.oracle
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model(name):
    pytest.importorskip("sentence_transformers")
    task, texts = PUBLISHED[name], [*TEXTS, _STORY, _STORY * 60]
    pairs = [*PAIRS, ["Whom did Merkel meet?", f"{LONG}. {_STORY}"]]
    inputs = pairs if task in ("rerank", "answer") else texts
    expected = REFERENCES[task](str(hub_folder(f"hf:{name}")), inputs)
    assert_alike(api.load(f"hf:{name}").predict(inputs), expected, 2e-4)


SAVED = {
    "record": (json.dumps({"text": TEXTS[0]}), 1),
    "indented record": (json.dumps({"text": TEXTS[0]}, indent=2), 1),
    "indented records": (json.dumps([{"text": text} for text in TEXTS[:2]], indent=2), 2),
    "records on lines": ("\n".join(json.dumps({"text": text}) for text in TEXTS[:2]), 2),
    "texts": (json.dumps(TEXTS[:2], indent=2), 2),
}


def embeddings(tfl, source, stdin=""):
    rows = tfl("predict", "model", source, "--json", "--device", "numpy", stdin=stdin).lines
    return [{"embedding": row["embedding"]} for row in rows]


@pytest.mark.parametrize("source", ["t.json", "-", "pipe"])
@pytest.mark.parametrize("layout", SAVED)
def test_json_gives_its_texts_and_never_its_lines(tfl, folder, layout, source):
    write_case("model", "mpnet embedding")
    saved, count = SAVED[layout]
    (folder / "t.json").write_text(saved)
    if source == "pipe":  # As the shell's <(...) makes one.
        reading, writing = os.pipe()
        os.write(writing, saved.encode()), os.close(writing)
        source = f"/dev/fd/{reading}"
    assert_alike(embeddings(tfl, source, saved), EXPECTED["mpnet embedding"][:count])


@pytest.mark.parametrize("header", ["Order ID,text", "Order ID,What they said", ",Review"])
def test_a_piped_table_is_no_lines_of_text(tfl, header):
    write_case("model", "mpnet embedding")
    table = f'{header}\n1,"{TEXTS[0]}"\n2,"{TEXTS[1]}"\n'
    assert_alike(embeddings(tfl, "-", table), EXPECTED["mpnet embedding"][:2])
    assert len(embeddings(tfl, "-", "Good, cheap\nBad, slow\n")) == 2


def test_texts_within_a_json_file(tfl, folder):
    write_case("model", "mpnet embedding")
    records = [{"stars": 3, "review": text} for text in TEXTS[:2]]
    (folder / "t.json").write_text(json.dumps({"data": records, "texts": TEXTS[:2]}))
    for source in ("t.json:data", "t.json:texts"):
        assert_alike(embeddings(tfl, source), EXPECTED["mpnet embedding"][:2])
    for saved, advice in (("[1, 2]", "no list of texts"), ('{"text": ["a", "b"]}', "t.json:text")):
        (folder / "t.json").write_text(saved)
        assert advice in tfl("predict", "model", "t.json", "--device", "numpy").err


def test_a_name_without_its_prefix_and_a_text_without_its_quotes(tfl):
    for name in ("org/tiny-1.5B", "https://huggingface.co/org/tiny-1.5B"):
        assert "write hf:org/tiny-1.5B" in tfl("predict", name, "-").err
    assert "hf:" not in tfl("predict", "models/tiny.yaml", "-").err + tfl("predict", "runs/tiny", "-").err
    assert "in quotes" in tfl("predict", "model", "{text: Good, but dear}").err
