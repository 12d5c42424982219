"""Windows of one series line up, and no row of it serves both training and validation."""

import datetime
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support.random_tables import TEXT_FORMATS, TYPED_FORMATS, write_table
from support.seeds import seeds
from tfl import api

NUMPY = ("--device", "numpy")
# Column t counts the rows, so each figure says which rows were read.
FORECAST = """
nodes:
  past: placeholder(float32, [batch, null, 2])
  future: placeholder(float32, [batch, null])
  latest: variable(-1.0, trainable=false)
  note: assign(latest, maximum(latest, maximum(reduce_max(future), reduce_max(past[:, :, 0]))), collections=[updates])
  lead: future[:, 0] - past[:, 0, 0]
  least_lead: reduce_min(lead)
  most_lead: reduce_max(lead)
  earliest: reduce_min(past[:, :, 0])
  levels: past[:, :, 1]
  total: reduce_sum(levels)
  loss: reduce_mean(lead) * variable(0.0)
outputs: [levels]
train:
  loss: loss
  metrics: [least_lead, most_lead, earliest, total]
  data:
    past: {file: %s, columns: [t, level], fill: %s, window: %d%s}
    future: {file: %s, columns: [t], window: %d, offset: %d%s}
  validation: 0.3
  batch_size: 4
"""


@seeds(7, 60)
def test_windows_line_up_and_are_split_in_time(tfl, seed):
    rng, suffix = random.Random(seed), [*TEXT_FORMATS, *TYPED_FORMATS][seed % 7]
    past, future, given = rng.randint(1, 6), rng.randint(1, 6), rng.choice([None, None, 1, 2, 7])
    offset, stride, fill = rng.randint(1, past + 2), given or max(past, future), rng.choice(["mean", "previous"])
    levels = [1 if not t else None if rng.random() < 0.2 else rng.randint(t, 2 * t) for t in range(rng.randint(60, 80))]
    first = datetime.datetime(2023, 12, 1)
    rows = [{"level": level, "day": first + datetime.timedelta(t), "t": t} for t, level in enumerate(levels)]
    name, strides = write_table(f"s.{suffix}", rows), rng.sample([f", stride: {given}" if given else "", ""], 2)
    graph = FORECAST % (name, fill, past, strides[0], f"./{name}", future, offset, strides[1])
    trained = tfl("train", "g.yaml", "--json", *NUMPY, graph=graph).json["validation"]

    span = max(past, offset + future)
    starts = range(0, len(rows) - span + 1, stride)
    held = starts[-round(0.3 * len(starts)) :]
    latest = max(start + span - 1 for start in starts if start + span <= held[0])
    series = pd.Series(levels, dtype=float)
    series = (series.ffill() if fill == "previous" else series.fillna(series[: latest + 1].mean())).to_numpy()

    def figures(starts):
        total = sum(series[start : start + past].sum() for start in starts)
        return {"loss": 0, "least_lead": offset, "most_lead": offset, "earliest": starts[0], "total": total}

    model = api.load("runs/g", device="numpy")
    assert model.variables()["latest"] == latest and trained | {"loss": 0} == pytest.approx(figures(held))
    assert model.evaluate(batch_size=3) | {"loss": 0} == pytest.approx(figures(held) | {"examples": len(held)})
    assert model.evaluate(rows) | {"loss": 0} == pytest.approx(figures(starts) | {"examples": len(starts)})
    found, starts = model.predict(rng.choice([name, rows]), keep="t"), range(0, len(rows) - past + 1, stride)
    assert [row["t"] for row in found] == [str(start + past - 1) for start in starts]
    windows = [series[start : start + past] for start in starts]
    np.testing.assert_allclose(np.reshape([row["levels"] for row in found], (-1, past)), windows, 1e-6)


def test_a_series_from_python_lines_up_too(tfl):
    Path("g.yaml").write_text(FORECAST % ("s.csv", "mean", 4, "", "s.csv", 2, 4, ""))
    frame = pd.DataFrame({"t": range(50), "level": 1.0})
    found = api.train("g.yaml", data={"past": frame, "future": frame}, device="numpy")["validation"]
    assert (found["least_lead"], found["most_lead"], found["earliest"]) == (4, 4, 32)


@pytest.mark.parametrize("strides", [("", ""), (", stride: 4", ", stride: 1")])
def test_series_of_two_files_keep_their_own_strides(tfl, strides):
    write_table("hourly.csv", [{"t": t, "level": 1} for t in range(40)])
    write_table("daily.csv", [{"t": 4 * t} for t in range(11)])
    graph = FORECAST % ("hourly.csv", "mean", 4, strides[0], "daily.csv", 1, 1, strides[1])
    assert tfl("train", "g.yaml", *NUMPY, graph=graph).code == 0
    found = tfl("eval", "runs/g", "--json", *NUMPY).json
    assert (found["least_lead"], found["most_lead"]) == (4, 4)
    assert len(tfl("predict", "runs/g", "hourly.csv", "--json", *NUMPY).lines) == 10
    assert len(tfl("run", "runs/g", "--feed", "future=@daily.csv", "--fetch", "future", "--json").json["future"]) == 10


@pytest.mark.parametrize(
    "text", ["v\n1\n\n3\n4\n", 'v\n1\n""\n3\n4\n', "u,v\n0,1\n,\n0,3\n0,4\n", "v\n\n1\n\nNA\n\n3\n\n4\n"]
)
def test_an_empty_row_of_a_series_is_a_gap_that_keeps_its_place(tfl, text):
    Path("s.csv").write_text(text)
    feed = "x=@{file: s.csv, columns: [v], window: 2, fill: previous}"
    graph = "nodes: {x: 'placeholder(float32, [batch, 2])'}"
    assert tfl("run", "g.yaml", "--feed", feed, "--json", *NUMPY, graph=graph).json["x"] == [[1, 1], [3, 4]]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_dates_that_go_back_are_refused_even_if_the_first_is_missing(tfl, suffix):
    days = [None, *(datetime.datetime(2024, 1, day) for day in (9, 8, 7))]
    name = write_table(f"s.{suffix}", [{"day": day, "v": 1} for day in days])
    feed, graph = f"x=@{{file: {name}, columns: [v], window: 2}}", "nodes: {x: 'placeholder(float32, [batch, 2])'}"
    assert "not in order of time" in tfl("run", "g.yaml", "--feed", feed, graph=graph).err
