"""`tfl predict` reads new data as training read its own, from a run, a frozen graph or an export."""

import csv
import io
import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest

from support import SAMPLES
from tfl.graphio import text
from tfl.graphio.data.tables import parts as table_parts

ECHO = """
nodes:
  x: placeholder(float32, [batch, n])
  loss: reduce_mean(x) * variable(0.0)
outputs: [x]
train: {loss: loss, data: {x: %s}, validation: %s, shuffle: false}
"""


def rows_of(outcome):
    assert outcome.code == 0, outcome.err
    return list(csv.reader(io.StringIO(outcome.out)))


def echo(tfl, settings, table, held_out=0):
    """Trains on a table, and gives a function that says which numbers a later one becomes."""
    Path("t.csv").write_text(table)
    trained = tfl("train", "g.yaml", graph=ECHO % (f"{{file: t.csv, {settings}}}", held_out))
    assert trained.code == 0, trained.err

    def read(content, name="new.csv"):
        Path(name).write_text(content) if content else None
        outcome = tfl("predict", "g.yaml", name, "--restore", "runs/g", "--json")
        return outcome.err if outcome.code else [line["x"] for line in outcome.lines]

    return read


def test_a_frozen_or_exported_model_predicts_what_its_run_does(tfl):
    tfl("new", "table", ".")
    assert tfl("train", "table.yaml", "--epochs", 8, "--json").json["validation"]["accuracy"] > 0.9
    rows = [row for row in csv.DictReader(Path("penguins.csv").read_text().splitlines()) if row["island"] == "Biscoe"]
    rows[3] |= {"island": "Anvers", "body_mass_g": ""}
    with open("new.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, [name for name in reversed(rows[0]) if name != "species"], extrasaction="ignore")
        writer.writerows([dict(zip(writer.fieldnames, writer.fieldnames, strict=True)), *rows])
    expected = rows_of(tfl("predict", "table.yaml", "new.csv", "--restore", "runs/table", "--keep", "tag"))
    assert expected[0] == ["tag", "answer", "confidence"]
    assert (
        np.mean([found[:2] == [row["tag"], row["species"]] for found, row in zip(expected[1:], rows, strict=True)])
        > 0.9
    )
    Path("far").mkdir()
    for line in (
        "optimize table.yaml --freeze runs/table -o far/frozen.yaml",
        "optimize table.yaml --freeze runs/table/model.safetensors -o far/frozen.json",
        "convert table.yaml --restore runs/table -o far/model.onnx",
        "convert far/model.onnx -o far/back.yaml",
    ):
        assert (made := tfl(*line.split())).code == 0, made.err
        found = rows_of(tfl("predict", line.split()[-1], "new.csv", "--keep", "tag"))
        assert [row[:2] for row in found] == [row[:2] for row in expected]
        np.testing.assert_allclose(*([float(row[2]) for row in table[1:]] for table in (found, expected)), 1e-5)
    exported = pytest.importorskip("onnxruntime").InferenceSession(
        "far/model.onnx"
    )  # The scaling and the names are in the graph itself.
    feeds = {"numbers": np.float32([[47, 14, 215, 5200]]), "categories": np.int32([[1, 1]])}
    assert exported.run(["answer"], feeds)[0].tolist() == ["Gentoo"]


@pytest.mark.parametrize(("fill", "filled"), [("mean", [3, 3]), ("median", [2, 2]), ("previous", [3, 7])])
def test_gaps_are_filled_from_the_training_rows(tfl, fill, filled):
    read = echo(tfl, f"columns: [a, kind], fill: {fill}", "a,kind\n1,p\n2,q\n6,q\n900,p\n900,p\n", held_out=0.4)
    assert read("kind,a\n,NA\np,7\np,\n") == [[filled[0], 1], [7, 0], [filled[1], 0]]
    assert "a class that training did not see" in read("a,kind\n1,r\n")
    assert "holds 'x' among numbers" in read("a,kind\nx,p\n")


def test_unseen_and_rare_classes_share_a_slot(tfl):
    read = echo(tfl, "columns: [k], unseen: other, min_count: 2", "k\nbb\nbb\naa\naa\nrare\nlate\nlate\n", held_out=0.3)
    assert read("k\nAA\nbb\nrare\nlate\nnew\n") == [[1], [2], [0], [0], [0]]


def test_columns_that_were_chosen_by_number_are_found_by_name(tfl):
    assert echo(tfl, "columns: [1, 2]", "id,a,b\n1,2,3\n4,5,6\n")("b,a\n1,2\n") == [[2, 1]]


def test_dates(tfl):
    read = echo(tfl, "columns: [on, n], dates: [year, month, weekday, hour]", "on,n\n03/04/2021,1\n25/12/2021,2\n")
    forms = ["01/02/2024 15:30", "2024-02-01T15:30:00+09:00", "1 Feb 2024 3:30 PM", '"February 1, 2024 15:30"']
    assert read("on,n\n" + "".join(f"{form},5\n" for form in forms)) == [[2024, 2, 3, 15, 5]] * 4
    assert "holds '31/02/2024' among dates" in read("on,n\n13/02/2024,1\n31/02/2024,1\n")
    Path("t.csv").write_text("on,n\n03/04/2021,1\n")
    assert "the day or the month could come first" in tfl("train", "g.yaml", "--out", "other").err


def test_parquet_and_json_lines_read_as_the_same_table(tfl):
    read = echo(tfl, "columns: [n, kind, flag], fill: mean", 'n,kind,flag\n1,aa,true\n2,"b,""b",false\n')
    records = [{"kind": 'b,"b', "n": None, "flag": True, "more": {"a": [1]}}, {"n": 0.25, "flag": False, "kind": "aa"}]
    assert read("".join(json.dumps(record) + "\r\n" for record in records), "a.jsonl") == [[1.5, 1, 1], [0.25, 0, 0]]
    duckdb.sql("COPY (FROM read_json('a.jsonl')) TO 'a.parquet'")
    Path("a.parquet").rename("a[1].parquet")
    assert read(None, "a[1].parquet") == [[1.5, 1, 1], [0.25, 0, 0]]
    assert "row 2, column n" in read(
        '{"n": 1, "kind": "aa", "flag": 1}\n{"n": "x", "kind": "aa", "flag": 1}', "b.jsonl"
    )
    for indent in (None, 2):
        assert read(json.dumps(records[1], indent=indent), "one.json") == [[0.25, 0, 0]]
    assert "b.jsonl is damaged" in read('{"n": 1}\n{"n": ', "b.jsonl")
    assert "not a Parquet file" in read("n\n1\n", "b.parquet")


def test_a_column_of_lists_is_a_vector(tfl):
    Path("v.jsonl").write_text(
        '{"id": "2020-01-02T03:04:05Z", "v": [1, 2.5]}\n{"id": "2021-01-02T00:00:00Z", "v": [3, 4]}\n'
    )
    graph = "nodes: {x: 'placeholder(float32, [b, 2])'}"
    found = rows_of(tfl("predict", "g.yaml", "{file: v.jsonl, columns: [v]}", "--keep", "id", graph=graph))
    assert found[:2] == [["id", "x_0", "x_1"], ["2020-01-02T03:04:05Z", "1.0", "2.5"]]


def test_kept_cells_stay_as_they_were_in_a_table_of_many_parts(tfl, monkeypatch):
    monkeypatch.setattr(table_parts, "PART_CHARACTERS", 100)
    monkeypatch.setattr(text, "_PIECE", 50)
    cells = ["007", " 1,50 ", "=1+1", 'say "a"\nand b', "", "é", "1e3", "NA"] * 3
    with open("t.csv", "w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter=";").writerows([["x", "note; more"], *enumerate(cells)])
    graph = "classes: {y: ['=cmd']}\nnodes:\n  x: placeholder(int32, [b])\n  y: placeholder(int32, [b])\n"
    graph += "  twice: 2 * x\n  name: class_name(0 * x, y)\ninputs: {x: {columns: [x]}}"
    found = rows_of(tfl("predict", "g.yaml", "t.csv", "--keep", "note; more", graph=graph))
    shown = [cell.replace("=", "'=") for cell in cells]
    assert found == [["note; more", "twice", "name"], *([cell, str(2 * i), "'=cmd"] for i, cell in enumerate(shown))]
    with open("t.csv", "a", newline="", encoding="utf-16") as file:
        file.write("oops;a\r\n")
    assert "row 29, column x" in tfl("predict", "g.yaml", "t.csv", "-o", "out.csv").err and not Path("out.csv").exists()


def test_a_fixed_batch_size_drops_no_row(tfl):
    graph = "nodes:\n  a: placeholder(int32, [2])\n  b: placeholder(int32, [2])\n  c: a - b"
    assert tfl("predict", "g.yaml", "{file: '-', columns: [a]}", graph=graph, stdin="").code == 1
    assert rows_of(tfl("predict", "g.yaml", "-", stdin="b,a\n1,5\n2,5\n3,5\n")) == [["c"], ["4"], ["3"], ["2"]]


SERIES = """
nodes:
  past: placeholder(float32, [batch, 4, 2])
  future: placeholder(float32, [batch, 2])
  seen: variable(0.0, trainable=false)
  note: assign(seen, maximum(seen, reduce_max(future)), collections=[updates])
  earliest: reduce_min(concat_batches(past[:, :, 0]))
  last: past[:, -1, 0]
  loss: reduce_mean(future - past[:, -2:, 0]) + 0 * variable(0.0)
outputs: [last]
train:
  loss: loss
  metrics: [earliest]
  data:
    past: {file: s.csv, columns: [t, u], window: 4, stride: %d}
    future: {file: s.csv, columns: [t], window: 2, offset: 4}
  validation: 0.25
"""


@pytest.mark.parametrize("stride", [1, 3, 7])
def test_no_row_of_a_series_is_in_both_training_and_validation(tfl, stride):
    Path("s.csv").write_text("day,t,u\n" + "".join(f"d{i},{i},0\n" for i in range(60)))
    summary = tfl("train", "g.yaml", "--json", graph=SERIES % stride).json
    seen = tfl("run", "g.yaml", "--restore", "runs/g", "--fetch", "seen", "--json").json["seen"]
    assert summary["loss"] == 2 and 0 < summary["validation"]["earliest"] - seen <= stride
    found = rows_of(tfl("predict", "g.yaml", "s.csv", "--restore", "runs/g", "--keep", "day"))
    assert found[1:] == [[f"d{i}", f"{i}.0"] for i in range(3, 60, stride)]


def test_a_series_that_begins_with_the_newest_row_gets_a_warning(tfl):
    for days, warns in ((range(1, 29), False), (range(28, 0, -1), True)):
        Path("s.csv").write_text("day,t,u\n" + "".join(f"{day}/2/2021,1,0\n" for day in days))
        assert ("not in order of time" in tfl("validate", "g.yaml", "--train", graph=SERIES % 1).err) == warns


WORDS = """
nodes:
  ids: placeholder(int32, [batch, length])
  mask: placeholder(float32, [batch, length])
  label: placeholder(int32, [batch])
  logits: dense(reduce_sum(embedding(ids, class_count(ids), 4) * mask[:, :, None], 1), 2)
  answer: class_name(argmax(logits), label)
  known: reduce_sum(cast(ids > 1, int32), 1)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [answer, known]
train:
  loss: loss
  optimizer: {name: adam, learning_rate: 0.1}
  data: {ids: {file: t.csv, columns: [text], %s, mask: mask}, label: {file: t.csv, columns: [mood]}}
  validation: 0.2
  shuffle: false
  batch_size: 2
  epochs: 15
"""


@pytest.mark.parametrize("setting", ["vocabulary: 100", "tokenizer: tokenizer.json"])
def test_a_model_keeps_its_vocabulary_or_tokenizer(tfl, setting):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["[PAD]", "?", "good", "bad"])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("t.csv").write_text("text,mood\ngood,up\nbad bad,down\ngood good good,up\nbad,down\nsecret,up\n")
    graph = WORDS.replace("class_count(ids)", "4") if "json" in setting else WORDS
    assert (trained := tfl("train", "g.yaml", graph=graph % setting)).code == 0, trained.err
    Path("tokenizer.json").unlink()
    Path("new.txt").write_text("good good secret\nbad bad\n")
    assert tfl("optimize", "g.yaml", "--freeze", "runs/g", "-o", "f.yaml").code == 0
    for model in (["g.yaml", "--restore", "runs/g"], ["f.yaml"]):
        found = rows_of(tfl("predict", *model, "new.txt"))
        assert found == [["text", "answer", "known"], ["good good secret", "up", "2"], ["bad bad", "down", "2"]]
        assert tfl("run", *model, "--text", "ids=bad", "--json").json["answer"] == ["down"]


def test_what_predict_refuses(tfl):
    tfl("new", "iris", ".")
    assert "needs --restore" in tfl("predict", "iris.yaml", "iris.csv").err
    tfl("train", "iris.yaml", "--epochs", 1)
    for flags, message in [
        (["--fetch", "loss"], "a value for each"),
        (["--keep", "speces"], "did you mean species"),
        (["-o", "iris.csv"], "would replace SOURCE"),
    ]:
        assert message in tfl("predict", "iris.yaml", "iris.csv", "--restore", "runs/iris", *flags).err


def test_a_training_folder_in_place_of_the_model(tfl):
    assert tfl("train", SAMPLES / "iris.yaml", "--steps", 1).code == 0
    expected = rows_of(tfl("predict", SAMPLES / "iris.yaml", SAMPLES / "iris.csv", "--restore", "runs/iris"))
    assert rows_of(tfl("predict", "runs/iris", SAMPLES / "iris.csv")) == expected
    shutil.rmtree("runs/iris/graph")  # As earlier releases left it.
    assert "add --restore runs/iris" in tfl("predict", "runs/iris", SAMPLES / "iris.csv").err
