"""Published text encoders give the answers of transformers and sentence-transformers."""

import json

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


@pytest.mark.parametrize("way", ["file", "standard input"])
@pytest.mark.parametrize(
    ("saved", "count"),
    [
        (json.dumps({"text": TEXTS[0]}), 1),
        (json.dumps({"text": TEXTS[0]}, indent=2), 1),
        (json.dumps([{"text": text} for text in TEXTS[:2]], indent=2), 2),
        ("\n".join(json.dumps({"text": text}) for text in TEXTS[:2]), 2),
    ],
    ids=["record", "indented record", "indented list", "lines"],
)
def test_json_gives_its_texts_and_never_its_lines(tfl, folder, saved, count, way):
    write_case("model", "mpnet embedding")
    (folder / "t.json").write_text(saved)
    source = ["t.json"] if way == "file" else ["-"]
    rows = tfl("predict", "model", *source, "--json", "--device", "numpy", stdin=saved).lines
    assert_alike([{"embedding": row["embedding"]} for row in rows], EXPECTED["mpnet embedding"][:count])


def test_a_json_list_of_texts(tfl, folder):
    write_case("model", "mpnet embedding")
    (folder / "t.json").write_text(json.dumps(TEXTS[:2], indent=2))
    rows = tfl("predict", "model", "t.json", "--json", "--device", "numpy").lines
    assert [row["text"] for row in rows] == TEXTS[:2]
    for saved in ("[1, 2]", '{"text": ["a", "b"]}', '{"text": {"0": "a"}}'):
        (folder / "t.json").write_text(saved)
        assert tfl("predict", "model", "t.json", "--device", "numpy").code == 1
