"""A cell means the same wherever it stands, in whichever format and time zone, and by whichever way it comes in."""

import json
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import random_tables as tables
from support.random_tables import CLASSES, NUMBERS, TEXT_FORMATS, TYPED_FORMATS, Dialect, write_table
from support.seeds import seeds
from tfl import api
from tfl.graphio import text
from tfl.graphio.data.tables import parts

FORMATS = [*TEXT_FORMATS, *TYPED_FORMATS]
NUMPY = ("--device", "numpy")
WEIGHTS = np.array([1, 1e3, 3, 1e4, 1e5, 2e4, 3e3, 7e2])  # So that a wrong cell of any column shows in one sum.
ECHO = f"""
nodes:
  numbers: placeholder(float64, [batch, 8])
  kinds: placeholder(int32, [batch, 2])
  words: placeholder(int32, [batch, 4])
  same: numbers + 0
  classes: kinds + 0
  tokens: words + 0
  total: reduce_sum(numbers * {WEIGHTS.tolist()}) + cast(reduce_sum(kinds * [100, 1000]) + reduce_sum(words), float64)
  loss: reduce_mean(numbers) * variable(zeros([], float64))
outputs: [same, classes, tokens]
train:
  loss: loss
  metrics: [total]
  steps: 1
  batch_size: 64
  data:
    numbers: {{file: FILE, columns: {NUMBERS}, dates: [month, day, weekday, hour], fill: mean, missing: [-999]}}
    kinds: {{file: FILE, columns: {CLASSES}, classes: true, unseen: other}}
    words: {{file: FILE, columns: [note], vocabulary: 20}}
"""


class Trained:
    """A model that gives back what it is fed, and what that must be."""

    def __init__(self, tfl, rng, suffix):
        self.rows = rows = tables.random_rows(rng, 30)
        self.suffix = suffix
        # Typed cells show no conventions, so text that comes later must be plain.
        self.dialect = tables.random_dialect(rng) if suffix in TEXT_FORMATS else Dialect()
        name = write_table(f"train.{suffix}", tables.shuffled_columns(rng, rows), self.dialect)
        self.summary = tfl("train", "g.yaml", "--out", "model", "--json", *NUMPY, graph=ECHO.replace("FILE", name)).json
        Path(name).unlink()
        self.means = np.nanmean(tables.numbers_of(rows), 0)
        counts = Counter(word for row in rows for word in row["note"].split())
        self.words = [None, None, *sorted(counts, key=lambda word: (-counts[word], word))]

    def expected(self, rows):
        def number(column, row):
            known = sorted({row[column] for row in self.rows} - {None})
            return known.index(row[column]) + 1 if row[column] in known else 0

        numbers = tables.numbers_of(rows)
        return {
            "same": np.where(np.isnan(numbers), self.means, numbers),
            "classes": np.array([[number(column, row) for column in CLASSES] for row in rows]),
            "tokens": np.array([[*map(self.words.index, row["note"].split()), 0, 0, 0][:4] for row in rows]),
        }

    def total(self, rows):
        numbers, classes, tokens = self.expected(rows).values()
        return pytest.approx((numbers * WEIGHTS).sum() + (classes * [100, 1000]).sum() + tokens.sum(), abs=1e-2)

    def check(self, found, rows, note):
        for name, expected in self.expected(rows).items():
            actual = found[name] if isinstance(found, dict) else [row[name] for row in found]
            np.testing.assert_allclose(actual, expected, 1e-12, err_msg=f"{name} by {note} in {self.dialect}")


@pytest.fixture
def rng(seed, monkeypatch):
    """The machine's time zone is random too."""
    rng = random.Random(seed)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", rng.choice(["UTC", "Asia/Tokyo", "America/Los_Angeles", "Europe/Berlin"]))
        time.tzset()
        yield rng
    time.tzset()


@pytest.fixture
def cut_into(monkeypatch):
    """Makes tables come in parts of about so many rows."""

    def cut(rows):
        monkeypatch.setattr(parts, "PART_ROWS", rows)
        monkeypatch.setattr(parts, "PART_CHARACTERS", 80 * rows)
        monkeypatch.setattr(text, "_PIECE", 40 * rows)

    return cut


@seeds(4, 40)
def test_every_format_and_part_size_gives_the_true_values(tfl, seed, rng, cut_into):
    model = Trained(tfl, rng, FORMATS[seed * 2 % len(FORMATS)])
    assert model.summary["metrics"]["total"] == model.total(model.rows)
    session, rows = api.load("model", device="numpy"), tables.random_rows(rng, 12)
    for suffix in FORMATS:
        # Another separator means another program, so such a table needs the row that shows its conventions.
        count = 12 if (suffix == "tsv") != (model.suffix == "tsv") else rng.choice([1, 2, 12])
        some = tables.shuffled_columns(rng, rng.sample(rows, count))
        cut_into(rng.choice([3, 5, 1000]))
        found = session.predict(write_table(f"new.{suffix}", some, model.dialect, zoned=seed % 2), keep="id")
        model.check(found, some, suffix)
        assert [row["id"] for row in found] == [row["id"] for row in some]


@seeds(3, 40)
def test_every_way_in_gives_the_true_values(tfl, seed, rng):
    model = Trained(tfl, rng, FORMATS[seed * 2 % len(FORMATS)])
    rows = tables.shuffled_columns(rng, tables.random_rows(rng, 9)[:6])
    suffix = rng.choice([model.suffix, *TYPED_FORMATS])
    name, spelled = write_table(f"new.{suffix}", rows, model.dialect), model.dialect.spelled(rows)
    model.check(tfl("predict", "model", name, "--json", *NUMPY).lines, rows, f"predict {name}")
    assert tfl("eval", "model", name, "--json", *NUMPY).json["total"] == model.total(rows)
    feeds = [word for node in ("numbers", "kinds", "words") for word in ("--feed", f"{node}=@{name}")]
    model.check(tfl("run", "model", *feeds, "--json", *NUMPY).json, rows, f"--feed {name}")

    requests = [spelled, tables.as_json(rows), *([record] for record in spelled)]
    lines = "".join(json.dumps({"records": records}) + "\n" for records in requests)
    answers = tfl("run", "model", "--session", *NUMPY, stdin=lines).lines
    model.check([row for answer in answers for row in answer.get("predictions", [answer])], rows * 3, "--session")

    session, frame = api.load("model", device="numpy"), pd.DataFrame(rows)
    zoned = frame.assign(day=pd.to_datetime(frame["day"]).dt.tz_localize("Asia/Kolkata"))
    mixed = [rng.choice(pair) for pair in zip(rows, spelled, strict=True)]
    ways = {"records": rows, "mixed": mixed, "frame": frame, "nullable": frame.convert_dtypes(), "zoned": zoned}
    for way, records in ways.items():
        model.check(session.predict(records), rows, way)
    assert session.evaluate(frame)["total"] == model.total(rows)

    for command, option, made in [("optimize", "--freeze", "frozen.yaml"), ("convert", "--restore", "m.onnx")]:
        assert (outcome := tfl(command, "g.yaml", option, "model", "-o", made)).code == 0, outcome.err
        model.check(tfl("predict", made, name, "--json", *NUMPY).lines, rows, f"{made} on {name}")


@seeds(4, 40)
def test_a_table_in_other_conventions_is_read_rightly_or_refused_whatever_its_parts(tfl, seed, rng, cut_into):
    model = Trained(tfl, rng, "csv")
    session, rows = api.load("model", device="numpy"), tables.random_rows(rng, 12)
    name, refusals = write_table("new.csv", rows, tables.random_dialect(rng)), []
    for size in (1000, 4):
        cut_into(size)
        try:
            model.check(session.predict(name), rows, f"parts of {size}")
        except api.TflError as error:
            refusals.append(error.first.help)
    assert len(refusals) != 1 and all("decimal:" in help or "date_format:" in help for help in refusals), refusals
