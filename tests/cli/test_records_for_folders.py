"""A model that was trained on a folder of files takes single files, tables and records too."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from tfl import api

GRAPH = """
nodes:
  x: placeholder({dtype}, {shape})
  y: placeholder(int32, [batch])
  logits: dense(reduce_max(reshape(cast(x, float32), [batch, -1]), 1, keepdims=true), 2)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(y, logits))
outputs: [logits]
train:
  loss: loss
  data:
    x: {{folder: files, {keys}}}
    y: {{folder: files, labels: true}}
"""
KINDS = {
    "png": ("float32", "[batch, 4, 4, 3]", "", lambda path, n: Image.new("RGB", (5, 6), (n, 0, 9)).save(path)),
    "wav": ("float32", "[batch, 50]", "", lambda path, n: soundfile.write(path, np.full(45 + 3 * n, n / 9), 8000)),
    "txt": ("int32", "[batch, time]", "vocabulary: 20", lambda path, n: Path(path).write_text(f"word{n} end")),
}


@pytest.mark.filterwarnings("ignore:sounds in")
@pytest.mark.parametrize("suffix", KINDS)
def test_every_way_in_gives_the_folder_s_answers(folder, suffix):
    dtype, shape, keys, write = KINDS[suffix]
    paths = [f"files/{name}/{n}.{suffix}" for n, name in enumerate(["no", "no", "yes", "yes"])]
    for n, path in enumerate(paths):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write(path, n)
    Path("g.yaml").write_text(GRAPH.format(dtype=dtype, shape=shape, keys=keys))
    model = api.load(api.train("g.yaml", device="numpy")["folder"], device="numpy")
    cells = [{"text": Path(path).read_text()} if suffix == "txt" else {"path": path} for path in paths]
    records = [{"label": path.split("/")[1], **cell} for path, cell in zip(paths, cells, strict=True)]
    assert model.evaluate(records) == pytest.approx(model.evaluate("files"))
    expected = [row["logits"] for row in model.predict("files")]
    for rows in (model.predict(records), model.predict(cells), [model.predict(path)[0] for path in paths]):
        np.testing.assert_allclose([row["logits"] for row in rows], expected, rtol=1e-5)


def test_a_record_s_keys_mean_the_same_beside_other_spellings(folder):
    Path("g.yaml").write_text("nodes: {x: 'placeholder(float32, [n, 1])'}\ninputs: {x: {columns: [my_age], fill: 0}}")
    records = [{"my_age": 1}, {"My Age": 2}, {"other": 3}]
    assert api.load("g.yaml", device="numpy").predict(records, fetch="x") == [{"x": [1]}, {"x": [2]}, {"x": [0]}]
