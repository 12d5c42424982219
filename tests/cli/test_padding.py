"""A graph without a mask takes padding for data, and its answers still do not depend on their neighbours."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tfl import api

TEXTS = """
nodes:
  ids: placeholder(int32, [batch, time])
  y: placeholder(float32, [batch])
  features: conv1d(embedding(ids, class_count(ids), 4), variable(random_normal([3, 4, 1])), 1, VALID)
  guess: reduce_mean(features, [1, 2])
  loss: reduce_mean(square(y - guess))
outputs: [guess]
train:
  loss: loss
  data: {ids: {file: t.csv, columns: [text], vocabulary: 20}, y: {file: t.csv, columns: [y]}}
  validation: 0.25
"""
SOUNDS = """
nodes:
  wave: placeholder(float32, [batch, time])
  level: reduce_mean(wave, 1)
"""


def test_texts(tfl):
    records = [{"text": " ".join("abcdefghijkl"[: 1 + i * 5 % 7]), "y": i % 3} for i in range(40)]
    Path("t.csv").write_text("text,y\n" + "".join(f"{r['text']},{r['y']}\n" for r in records))
    Path("g.yaml").write_text(TEXTS)
    model = api.load(api.train("g.yaml", device="numpy")["folder"], device="numpy")
    records[3:3] = [{"text": "a b " * length, "y": 0} for length in (9, 6, 9)]
    alone = [model.predict([record])[0]["guess"] for record in records]
    loss = np.mean([(record["y"] - guess) ** 2 for record, guess in zip(records, alone, strict=True)])
    for size in (2, 64):
        assert [row["guess"] for row in model.predict(records, batch_size=size)] == pytest.approx(alone, abs=1e-6)
        assert model.evaluate(records, batch_size=size)["loss"] == pytest.approx(loss, 1e-5)
    assert tfl("run", "runs/g", "--text", "ids=a", "--json").json["guess"] == pytest.approx(alone[:1], abs=1e-6)


def test_sounds(tfl):
    os.mkdir("sounds")
    for length in (10, 40, 20):
        soundfile.write(f"sounds/{length}.wav", np.full(length, 0.5), 8000)
    assert [row["level"] for row in tfl("predict", "g.yaml", "sounds", "--json", graph=SOUNDS).lines] == [0.5] * 3
