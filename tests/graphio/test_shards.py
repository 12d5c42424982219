"""Published weights restore as they are saved: in shards, and beside tensors that tfl cannot use."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

GRAPH = "nodes: {a: variable(0.0), b: variable(0.0), y: a + b}"


def write_model(files):
    Path("hub").mkdir()
    safetensors.numpy.save_file({"a": np.array(1, "f4"), "odd": np.zeros(2, np.complex64)}, "hub/one.safetensors")
    safetensors.numpy.save_file({"b": np.array(2, "f4")}, "hub/two.safetensors")
    index = {"metadata": {}, "weight_map": {"a": "one.safetensors", "odd": "one.safetensors", **files}}
    Path("hub/model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("path", ["hub", "hub/model.safetensors", "hub/model.safetensors.index.json"])
def test_only_what_is_needed_is_read(tfl, path):
    write_model({"b": "two.safetensors", "vision": "not-downloaded.safetensors"})
    assert tfl("run", "g.yaml", "--restore", path, "--json", graph=GRAPH).json == {"y": 3}


@pytest.mark.parametrize(
    ("file", "message"),
    [("three.safetensors", "three.safetensors does not exist"), ("../two.safetensors", "no .safetensors file beside")],
)
def test_a_shard_that_is_needed_must_lie_beside_the_index(tfl, file, message):
    write_model({"b": file})
    assert message in tfl("run", "g.yaml", "--restore", "hub", graph=GRAPH).err
