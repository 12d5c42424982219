"""A training folder is a model by itself, and gives the same answers by every way in."""

import contextlib
import csv
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tfl import api
from tfl.cli.main import invoke

# The settings that make each sample small, and its new data.
SAMPLES = {
    "table": ({}, "new_penguins.csv"),
    "forecast": ({}, "recent.csv"),
    "pictures": ({"side": 8}, "new_clothes"),
    "messages": ({"width": 12}, "new_messages.txt"),
}


def make_small(name):
    if name == "forecast":
        Path("recent.csv").write_text("".join(Path("weather.csv").read_text().splitlines(True)[:18]))
    elif name == "pictures":
        graph = Path("pictures.yaml").read_text()
        for filters in (128, 256, 512):
            graph = graph.replace(f", {filters}, 2)", ", 8, 2)")
        Path("pictures.yaml").write_text(graph)
    elif name == "messages":
        words = ["?", *sorted(set(Path("new_messages.txt").read_text().split()) - {"?"})]
        tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        os.mkdir("minilm")
        tokenizer.save("minilm/tokenizer.json")
        graph = Path("messages.yaml").read_text().replace("vocabulary: 20000", "tokenizer: minilm/tokenizer.json")
        Path("messages.yaml").write_text(graph.replace("class_count(ids)", "99"))


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """Gives a folder with only `model` and the new data, and the answers that the model gave where it was trained."""
    made = {}

    def make(name):
        if name not in made:
            settings, new = SAMPLES[name]
            first, second = tmp_path_factory.mktemp("trained"), tmp_path_factory.mktemp("moved")
            with contextlib.chdir(first):
                assert invoke(["new", name, "."]) == 0
                make_small(name)
                api.train(f"{name}.yaml", steps=2, batch_size=8, set=settings, device="numpy")
                rows = api.load(f"{name}.yaml", restore=f"runs/{name}", set=settings, device="numpy").predict(new)
            shutil.move(first / "runs" / name, second / "model")
            shutil.move(first / new, second / new)
            shutil.rmtree(first)
            made[name] = second, rows
        return made[name]

    return make


@pytest.fixture
def enter(moved, tfl, capsys, monkeypatch):
    def enter(name):
        folder, rows = moved(name)
        shutil.copytree(folder, ".", dirs_exist_ok=True)
        capsys.readouterr()
        return rows

    monkeypatch.setenv("TFL_DEVICE", "numpy")
    return enter


def records_of(new):
    if new.endswith(".csv"):
        return list(csv.DictReader(Path(new).read_text().splitlines()))
    if new.endswith(".txt"):
        return [{"message": line} for line in Path(new).read_text().splitlines()]
    return [{"path": str(path)} for path in sorted(Path(new).iterdir())]


def about(value):
    return value if isinstance(value, str) else pytest.approx(value, rel=1e-5)


def served(tfl, *requests):
    return tfl("run", "model", "--session", stdin="\n".join(map(json.dumps, requests))).lines


@pytest.mark.filterwarnings("ignore:using --set")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_moved_folder_gives_the_same_answers_by_every_way_in(tfl, enter, name):
    expected, new = enter(name), SAMPLES[name][1]
    session, records = api.load("model", device="numpy"), records_of(new)
    assert len({json.dumps([row[key] for key in session.outputs]) for row in expected}) > 1
    assert tfl("predict", "model", new, "--json").lines == expected == session.predict(Path(new))
    frame = pandas.read_csv(new) if new.endswith(".csv") else pandas.DataFrame(records)
    one = records[:14] if name == "forecast" else records[:1]
    whole, single = (answer["predictions"] for answer in served(tfl, {"records": records}, {"records": one}))
    for rows in (whole, single + whole[1:], session.predict(records), session.predict(frame)):
        for row, wanted in zip(rows, expected, strict=True):
            assert all(row[key] == about(wanted[key]) for key in session.outputs)


def test_every_command_takes_a_folder(tfl, enter):
    expected, new = enter("table"), "new_penguins.csv"
    confidences = pytest.approx([row["confidence"] for row in expected], rel=1e-5)
    feeds = [word for name in ("numbers", "categories") for word in ("--feed", f"{name}=@{new}")]
    assert tfl("run", "model", *feeds, "--json").json["confidence"] == confidences
    for output in ("m.onnx", "m.yaml"):
        assert "warning" not in tfl("convert", "model", "-o", output).err
        assert [row["confidence"] for row in tfl("predict", output, new, "--json").lines] == confidences
    pandas.read_csv(new).assign(species=[row["answer"] for row in expected]).to_csv("labelled.csv", index=False)
    figures = tfl("eval", "model", "labelled.csv", "--json").json
    assert (figures["examples"], figures["accuracy"]) == (len(expected), 1)
    assert "penguins.csv does not exist" in tfl("eval", "model").err
    assert tfl("show", "model", "--json").json["state"]["step"] == 2
    assert tfl("bench", "model", "--seconds", 0, "--json").json["results"][0]["median_ms"] > 0
    outcome = tfl("compile", "model", "-o", "m.c", "--json")
    assert [x["name"] for x in outcome.json["outputs"]] == ["answer", "confidence"] and "warning" not in outcome.err


def test_a_session_keeps_columns_and_survives_bad_records(tfl, enter):
    expected, (record, *_) = enter("table"), records_of("new_penguins.csv")
    lacking = {key: cell for key, cell in record.items() if key != "body_mass_g"}
    bad = [[lacking], [record | {"body_mass_g": "heavy"}], [record | {"body_mass_g": "inf"}], [7], [{}], {"a": 1}]
    *refused, none, kept = served(
        tfl, *({"records": x} for x in bad), {"records": []}, {"id": 1, "records": [record], "keep": "tag"}
    )
    assert all("error" in answer for answer in refused) and none == {"predictions": []}
    assert kept == {
        "id": 1,
        "predictions": [{"tag": record["tag"]} | {key: about(x) for key, x in expected[0].items()}],
    }


def test_threads_share_a_session_that_predicts(enter):
    expected, records = enter("table"), records_of("new_penguins.csv")
    session = api.load("model", device="numpy")
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda count: session.predict(records[:count]), counts := [1, 2, 5, 10] * 4)
    for rows, count in zip(found, counts, strict=True):
        np.testing.assert_allclose(*([row["confidence"] for row in x] for x in (rows, expected[:count])), 1e-5)


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_a_kept_cell_or_heading_is_never_a_formula(tfl, enter, suffix, delimiter):
    enter("table")
    texts, record = ["=A1", "@A1", "+A1", "-A1", "-1.5", "x;=A1"], records_of("new_penguins.csv")[0]
    Path("new.json").write_text(json.dumps([record | {"=note": text} for text in texts]))
    assert tfl("predict", "model", "new.json", "--keep", "=note", "-o", f"out.{suffix}").code == 0
    rows = csv.reader(Path(f"out.{suffix}").read_text().splitlines(), delimiter=delimiter)
    assert [row[0] for row in rows] == ["'=note", "'=A1", "'@A1", "'+A1", "'-A1", "-1.5", "x;=A1"]
    assert [row["=note"] for row in tfl("predict", "model", "new.json", "--keep", "=note", "--json").lines] == texts
