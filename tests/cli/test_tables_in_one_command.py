"""`tfl train TABLE --target COLUMN`, and what `eval` says of its model."""

import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas
import pytest
from sklearn import metrics

from support import program
from tfl import api
from tfl.engine.training.tables.leaks import gives_away

pytestmark = pytest.mark.filterwarnings("ignore:using --set")
SMALL = ["--device", "numpy", "--set", "members=2", "--set", "units=16", "--set", "rate=0.02"]


def customers(count=300, seed=0):
    """`churn` follows from `age` and `plan` with some noise, and `spend` from `age`."""
    random = np.random.default_rng(seed)
    age, plan = random.integers(18, 80, count), random.choice(["basic", "plus", "Plus"], count)
    words = ["slow", "kind", "staff", "price", "was", "too", "high", "very", "good", "late"]
    table = {
        "customer_id": random.permutation(10**6)[:count],
        "age": np.where(random.random(count) < 0.05, "unknown", age.astype(str)),
        "plan": plan,
        "zip": random.choice(["01067", "80331", "20095"], count),
        "joined": pandas.Timestamp("2020-01-01") + pandas.to_timedelta(random.integers(0, 900, count), "D"),
        "note": [" ".join(random.choice(words, 6)) if random.random() < 0.9 else None for _ in age],
        "noise": np.where(random.random(count) < 0.2, np.nan, random.normal(size=count).round(3)),
        "country": "DE",
        "churn": np.where((age > 50) + (plan == "basic") * 0.8 + random.normal(0, 0.3, count) > 0.9, "yes", "no, <b>"),
    }
    return pandas.DataFrame(table), 1000 + 10 * np.abs(age - 50) + random.normal(0, 5, count).round(2)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data + "|"


def test_classes_from_a_messy_table_to_answers_and_a_report(tfl):
    (table, _), (new, _) = customers(600), customers(200, 1)
    table.loc[[3, 7], "churn"] = None
    table.to_excel("customers.xlsx", index=False), new.to_csv("new.csv", index=False)
    outcome = tfl("train", "customers.xlsx", "--target", "churn", "--out", "churn", "--epochs", 6, "--json", *SMALL)
    kinds = {"churn": "target", "customer_id": "ignore", "age": "number", "plan": "category", "zip": "category"}
    kinds |= {"joined": "date", "note": "text", "noise": "number", "country": "ignore"}
    assert outcome.json["columns"] == kinds
    assert "'unknown' as a gap" in outcome.err and "left out 2 rows with no churn" in outcome.err
    assert "alone gives" not in outcome.err
    assert outcome.json["validation"]["log_loss"] < 0.8 * outcome.json["baseline"]["log_loss"]

    rows = pandas.DataFrame(tfl("predict", "churn", "new.csv", "--keep", "customer_id", "--json").lines)
    assert list(rows) == ["customer_id", "churn", "probability_no, <b>", "probability_yes"]
    assert (rows.churn == "yes").tolist() == (rows.probability_yes > 0.5).tolist()
    found = tfl("eval", "churn", "new.csv", "--importance", "-o", "report.html", "--json", "--device", "numpy").json
    assert found["log_loss"] == pytest.approx(metrics.log_loss(new.churn == "yes", rows.probability_yes), 1e-4)
    precisions, recalls, _, counts = metrics.precision_recall_fscore_support(new.churn, rows.churn)
    assert [list(scores.values()) for scores in found["classes"].values()] == np.c_[
        precisions, recalls, counts
    ].tolist()
    assert set(list(costs := found["importance"]["costs"])[:2]) == {"age", "plan"} and len(costs) == 6
    page = Page("report.html")
    assert page.tags.count("svg") == 2 and not {"b", "script", "link", "img"} & set(page.tags)
    assert f"no, <b>|{precisions[0]:.1%}|{recalls[0]:.1%}" in page.text and "Importance" in page.text


@pytest.mark.slow
def test_a_number_whose_name_a_node_has_and_the_edit_and_run_loop(tfl):
    table, spend = customers()
    table[["age", "plan"]].assign(rate=spend).to_csv("spend.csv", index=False, sep=";", decimal=",")
    small = [word.replace("rate=", "rate_=") for word in SMALL]
    train = ["train", "spend.csv", "--target", "rate", "--epochs", 12, "--json", *small]
    summary = tfl(*train).json
    assert summary["validation"]["rmse"] < 0.6 * summary["baseline"]["rmse"]
    model = api.load("runs/spend")
    assert (
        model.predict([{"age": 50, "plan": "new"}])[0]["rate"]
        < model.predict([{"age": 20, "plan": None}])[0]["rate"] - 100
    )
    assert tfl("eval", "runs/spend", "-o", "report.html").code == 0 and "Residuals" in Page("report.html").text

    assert "--overwrite" in tfl(*train).err
    graph, again = Path("runs/spend/model.yaml"), ["--out", "runs/spend", "--overwrite", "--epochs", 1, *small]
    graph.write_text((text := graph.read_text()).replace("[plan]", "[plain]"))
    assert "no column called plain" in tfl("train", graph, *again).err
    assert api.load("runs/spend").evaluate()["rmse"] == pytest.approx(summary["validation"]["rmse"], 1e-4)
    assert "would remove the weights" in tfl("train", "runs/spend", *again).err
    graph.write_text(text.replace("columns: [plan]", "columns: [plan, age]"))
    Path("runs/spend/notes.txt").write_text("mine")
    steps = tfl("train", graph, *again, "--json").json["steps"]
    assert steps == len(Path("runs/spend/metrics.jsonl").read_text().splitlines()) < summary["steps"]
    assert api.load("runs/spend").variables()["features.embedded_1.sizes"].shape == (2,)
    assert Path("runs/spend/notes.txt").exists() and len(list(Path("runs/spend/checkpoints").iterdir())) == 1


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        ({}, [], "nothing says which column to learn; t.csv has age, plan and churn"),
        ({}, ["--target", "chrun"], "did you mean churn"),
        ({}, ["--target", "churn", "--column", "age=numeric"], "did you mean number"),
        ({"churn": "yes"}, ["--target", "churn"], "nothing to learn"),
        ({"churn": [f"c{i}" for i in range(99)]}, ["--target", "churn"], "churn has 99 classes"),
        ({"age": [f"${i}.50" for i in range(99)]}, ["--target", "churn"], "holds amounts or times such as '$0.50'"),
        ({"age": 1, "plan": None}, ["--target", "churn"], "no column to learn from"),
    ],
)
def test_a_table_that_cannot_be_learnt_is_refused_with_the_cause(tfl, change, flags, words):
    customers(99)[0][["age", "plan", "churn"]].assign(**change).to_csv("t.csv", index=False)
    outcome = tfl("train", "t.csv", *flags)
    assert outcome.code == 1 and words in outcome.err and not Path("runs").exists()


def test_a_column_that_gives_the_target_away_is_named_and_flags_override(tfl):
    table = customers()[0][["age", "zip", "churn"]]
    table["left_on"] = np.where(table.churn == "yes", "2024-03-01", "")
    table.to_csv("t.csv", index=False)
    train = ["train", "t.csv", "--target", "churn", "--steps", 1, "--overwrite", "--json", *SMALL]
    assert "left_on alone gives churn away" in tfl(*train).err
    outcome = tfl(*train, "--column", "left_on=ignore", "--column", "ZIP=number")
    assert "alone gives" not in outcome.err and outcome.json["columns"]["zip"] == "number"


def test_only_a_column_that_decides_the_target_gives_it_away():
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    assert gives_away(x, np.exp(x), False) and gives_away(x, (x > 2) * 1.0, True)
    assert not gives_away(x, x + noise / 4, False) and not gives_away(noise, (x > 2) * 1.0, True)


@pytest.mark.parametrize("form", ["onnx", pytest.param("c", marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["churn", pytest.param("spend", marks=pytest.mark.slow)])
def test_the_folder_is_shipped_with_the_same_answers(tfl, form, target):
    table, spend = customers()
    table[["age", "plan", "noise", "churn"]].assign(spend=spend).to_csv("t.csv", index=False)
    assert tfl("train", "t.csv", "--target", target, "--out", "run", "--epochs", 2, *SMALL).code == 0
    feeds = {"numbers": np.float32([[30, np.nan, 1100], [np.nan, 9, 0]])[:, : 2 + (target == "churn")]}
    feeds["categories"] = np.int32([[1, 2], [0, 1]])[:, : 1 + (target == "spend")]
    output = "probability_yes" if target == "churn" else "spend"
    if form == "onnx":
        assert tfl("convert", "run", "-o", "m.onnx").code == 0
        (found,) = pytest.importorskip("onnxruntime").InferenceSession("m.onnx").run([output], feeds)
        ours, theirs = (pandas.DataFrame(tfl("predict", model, "t.csv", "--json").lines) for model in ("run", "m.onnx"))
        pandas.testing.assert_frame_equal(ours, theirs, atol=1e-5)
    else:
        assert tfl("compile", "run", "-o", "m.c", "--main", "--fetch", output).code == 0
        subprocess.run([program("cc"), "-O1", "m.c", "-o", "m", "-lm", "-lpthread"], check=True)
        for name, values in feeds.items():
            np.save(name, values)
        subprocess.run(["./m", "numbers.npy", "categories.npy", "out.npy"], check=True)
        found = np.load("out.npy")
    np.testing.assert_allclose(found, api.load("run").run(feeds)[output], 1e-5, 1e-6)


def test_any_placeholder_may_take_its_width_from_its_source(tfl):
    tfl("new", "table")
    graph = Path("table/table.yaml")
    graph.write_text(re.sub(r"\[batch, ([24])\]", r"[batch, width_\1]", graph.read_text()))
    assert tfl("train", graph, "--epochs", 1, "--out", "run", "--device", "numpy").code == 0
    assert "numbers: float32 [batch, 4]" in tfl("compile", "run", "-o", "m.c").err
    assert tfl("train", graph, "--epochs", 2, "--out", "run", "--resume", "--json").json["steps"] == 18


def test_a_run_keeps_the_users_graphs_and_resumes_only_with_its_own_columns(tfl):
    table = customers(60)[0][["age", "plan", "churn"]]
    table.assign(plan=table.plan.replace("Plus", "NA")).to_csv("t.csv", index=False)
    train, graph = ["train", "t.csv", "--steps", 1, *SMALL], Path("run/model.yaml")
    Path("model.yaml").write_text("mine")
    assert "model.yaml is in the way" in tfl(*train, "--target", "churn", "--out", ".", "--overwrite").err
    assert "'NA' in plan is taken as a gap" in tfl(*train, "--target", "plan", "--out", "run").err
    for other in (["churn"], ["plan", "--column", "age=ignore"]):
        assert "another table, target or columns" in tfl(*train, "--out", "run", "--resume", "--target", *other).err
    graph.write_text(edited := graph.read_text() + "# mine\n")
    assert tfl(*train, "--target", "plan", "--column", "plan=category", "--out", "run", "--overwrite").code == 0
    assert Path("run/model.previous.yaml").read_text() == edited and "probability_NA" in graph.read_text()

    graph.write_text(graph.read_text().replace("label: [NA, basic, plus]", "label: [plus, NA, basic]"))
    assert "[plus, NA" in graph.read_text() and tfl("train", graph, "--out", "a/b", "--steps", 1, *SMALL).code == 0
    for row in tfl("predict", "a/b", "t.csv", "--json", "--device", "numpy").lines:
        assert row[f"probability_{row.pop('plan')}"] == max(row.values())
    graph.write_text(graph.read_text().replace("class_number(label, 'NA')", "class_number(label, 'N')"))
    assert "finds no class N" in tfl("validate", graph, "--root", ".").err
    Path("run").rename("a/run")
    assert tfl("eval", "a/run", "--data-dir", ".", "--device", "numpy").code == 0


def test_a_target_that_float32_cannot_tell_apart_is_learnt(tfl):
    x = np.random.default_rng(0).normal(size=200)
    pandas.DataFrame({"x": x, "y": 1.7e9 + 77 + 300 * x}).to_csv("t.csv", index=False)
    assert tfl("train", "t.csv", "--target", "y", "--epochs", 6, *SMALL).code == 0
    errors = [row["y"] for row in tfl("predict", "runs/t", "t.csv", "--json").lines] - (1.7e9 + 77 + 300 * x)
    assert tfl("eval", "runs/t", "t.csv", "--json").json["mae"] == pytest.approx(np.abs(errors).mean(), 1e-3)
    assert np.abs(errors).mean() < 60


def trained_on_customers(tfl, *flags):
    table = customers(90)[0]
    table.to_csv("t.csv", index=False)
    assert tfl("train", "t.csv", "--target", "churn", "--steps", 2, *SMALL, *flags).code == 0
    return table


def test_new_rows_as_other_programs_save_them_get_the_same_answers(tfl):
    table = trained_on_customers(tfl, "--out", "run")[:12]

    def answers(source):
        return tfl("predict", "run", source, "--device", "numpy")

    table.to_csv("plain.csv", index=False)
    table.assign(zip=table.zip.astype(float)).to_csv("no zeros.csv", index=False)
    table.to_csv("excel.txt", sep="\t", encoding="utf-16", index=False)
    table.to_csv("us.csv", date_format="%m|%d|%Y", index=False)
    expected = answers("plain.csv")
    assert expected.code == 0 and "never saw" not in expected.err
    for source in ("no zeros.csv", "excel.txt", "{file: us.csv, date_format: '%m|%d|%Y'}"):
        assert answers(source).out == expected.out, source
    assert "takes the dates [days, " in answers("{file: plain.csv, dates: [year, month, day, weekday, hour]}").err
    table.assign(plan="gold").to_csv("renamed.csv", index=False)
    assert "in 12 of 12 rows, column plan of renamed.csv holds what training" in answers("renamed.csv").err
    assert "this command or its model reads" in tfl("predict", "run", "plain.csv", "-o", "t.csv").err
    Path("run/model.safetensors").unlink()
    assert "run is a run that has not finished, at step 2" in answers("plain.csv").err


def test_a_date_format_of_the_table_goes_to_its_dates(tfl):
    customers(60)[0].to_csv("t.csv", date_format="%m|%d|%Y", index=False)
    source = "{file: t.csv, date_format: '%m|%d|%Y'}"
    assert tfl("train", source, "--target", "churn", "--steps", 1, "--json", *SMALL).json["columns"]["joined"] == "date"


def test_overwriting_a_named_run_replaces_no_other_and_loses_no_edit(tfl):
    trained_on_customers(tfl)
    first = Path("runs/t/model.safetensors").read_bytes()
    train = ["train", "t.csv", "--target", "noise", "--out", "other", "--overwrite", "--steps", 1, *SMALL]
    assert tfl(*train).code == 0
    assert "would remove the weights that the run starts from" in tfl("train", "other", "--overwrite").err
    graph = Path("other/model.yaml")
    graph.write_text(edited := graph.read_text() + "# mine\n")
    assert tfl("train", graph, "--overwrite", "--steps", 1, "--json", *SMALL).json["folder"] == "other"
    assert Path("runs/t/model.safetensors").read_bytes() == first
    assert tfl("optimize", graph, "--check").code == 0
    assert [tfl(*train, "--column", f"{name}=ignore").code for name in ("plan", "note")] == [0, 0]
    assert Path("other/model.previous.yaml").read_text() == edited and Path("other/model.previous-2.yaml").exists()


def test_the_c_header_names_each_inputs_columns(tfl):
    table = customers(60)[0][["age", "joined", "plan", "churn"]]
    table.to_csv("t.csv", index=False)
    assert tfl("train", "t.csv", "--target", "churn", "--out", "run", "--steps", 1, *SMALL).code == 0
    assert tfl("show", "run", "--json").json["dimensions"]["number_count"] == 6
    assert tfl("compile", "run", "-o", "m.c").code == 0
    lists = re.findall(r"m_columns_\d\[\] = \{(.*?)\}", Path("m.h").read_text(), re.DOTALL)
    dates = [f"joined.{part}" for part in ("days", "month", "day", "weekday", "hour")]
    assert [re.findall('"(.*)"', names) for names in lists] == [["age", *dates], ["plan"]]


@pytest.mark.parametrize("target", ["loss", "rmse", "it's (net)"])
def test_a_number_may_have_any_name(tfl, target):
    pandas.DataFrame({"x": np.arange(40) % 7, target: np.arange(40) / 3}).to_csv("t.csv", index=False)
    figures = tfl("train", "t.csv", "--target", target, "--steps", 1, "--json", *SMALL).json["validation"]
    assert 1 < figures["mae"] < 10 and list(tfl("predict", "runs/t", "t.csv", "--json").lines[0]) == [target]


def test_an_old_workbook_is_named_as_one(tfl):
    Path("t.xls").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    assert "t.xls is no table that tfl reads" in tfl("train", "t.xls", "--target", "y").err
    assert (
        "save it as .xlsx" in tfl("run", "g.yaml", "--feed", "x=@t.xls", graph="nodes: {x: placeholder(float32)}").err
    )
