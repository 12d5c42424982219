"""Weights and graph must belong together."""

import json
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tfl import api
from tfl.graphio.data.tensors.file_bytes import mapping_of

STACK = """
blocks:
  layer(x):
    weight: variable(random_normal([2, 2]))
    return: x @ weight
nodes:
  depth: 2
  x: placeholder(float32, [batch, 2], default=[[1, 2]])
  h: repeat(layer, depth, x)
outputs: [h]
inputs: {x: {columns: [a, b]}}
"""
WEIGHTS = {f"h.{i}.weight": np.eye(2, dtype="f4") * 2 for i in range(2)}
USES = [
    ["run"],
    ["predict", "t.csv"],
    ["bench", "--seconds", 0],
    ["convert", "-o", "m.onnx"],
    ["compile", "-o", "m.c"],
]


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    Path("g.yaml").write_text(STACK)
    Path("t.csv").write_text("a,b\n1,2\n")


@pytest.mark.parametrize("use", USES, ids=lambda use: use[0])
def test_every_command_refuses_a_file_with_more_layers(tfl, use):
    save_file(WEIGHTS, "w.safetensors")
    command = [use[0], "g.yaml", *use[1:], "--restore", "w.safetensors", "--set", "depth=1"]
    outcome = tfl(*command)
    assert outcome.code == 1 and "would ignore: h.1.weight" in outcome.err
    assert tfl(*command, "--restore-skip", "h.1").code == 0


@pytest.mark.parametrize(
    "extra", ["h.2.weight h.3.weight", "h.2.weight h.2.bias h.3.weight h.3.bias", "h.0.bias h.1.bias h.1.scale"]
)
def test_the_patterns_that_the_error_gives_leave_the_graph_its_own_weights(tfl, extra):
    save_file(WEIGHTS | dict.fromkeys(extra.split(), np.eye(2, dtype="f4")), "w.safetensors")
    command = ["run", "g.yaml", "--restore", "w.safetensors", "--json"]
    flags = shlex.split(tfl(*command).err.partition("or pass ")[2])
    assert len(flags) == 4 and tfl(*command, *flags).json == {"h": [[4, 8]]}


def test_so_do_freezing_training_and_python(tfl):
    save_file(WEIGHTS, "w.safetensors")
    graph = STACK.replace("depth: 2", "depth: 1").replace(
        "outputs:", "  loss: reduce_sum(h)\ntrain: {loss: loss}\noutputs:"
    )
    assert "would ignore" in tfl("optimize", "g.yaml", "--freeze", "w.safetensors", graph=graph).err
    assert "would ignore" in tfl("train", "g.yaml", "--restore", "w.safetensors", "--steps", 1).err
    with pytest.raises(api.TflError, match="would ignore"):
        api.load("g.yaml", restore="w.safetensors")


@pytest.mark.parametrize(
    ("extra", "is_refused"),
    [
        *((name, True) for name in ("h.0.bias", "h.0.weight_scale", "h.1.weight.absmax", "h.0.lora_A.weight")),
        *((name, False) for name in ("pooler.weight", "classifier.bias", "h.0.rotary.inv_freq")),
    ],
)
def test_a_published_file_may_lose_a_whole_part_and_no_tensor_of_a_layer(tfl, extra, is_refused):
    save_file(WEIGHTS | {extra: np.ones(2, "f4")}, "w.safetensors")
    outcome = tfl("run", "g.yaml", "--restore", "w.safetensors", "--json")
    assert f"would ignore: {extra}" in outcome.err if is_refused else outcome.json == {"h": [[4, 8]]}


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_weights_are_not_used_without_their_scales(tfl, dtype):
    """Their scales may lie under any name."""
    save_file({name: x.astype(dtype) for name, x in WEIGHTS.items()} | {"scales": np.ones(2)}, "w.safetensors")
    outcome = tfl("run", "g.yaml", "--restore", "w.safetensors")
    assert outcome.code == 1 and "would ignore: scales" in outcome.err


def test_a_run_s_variables_must_all_be_used(tfl):
    gained = STACK.replace("outputs: [h]", "  gain: variable(2.0)\n  y: h * gain")
    assert tfl("run", "g.yaml", "--save", "w.safetensors", graph=gained).code == 0
    assert "would ignore: gain" in tfl("run", "g.yaml", "--restore", "w.safetensors", graph=STACK).err
    assert tfl("run", "g.yaml", "--restore", "w.safetensors", "--restore-skip", "gain").code == 0


def test_random_weights_never_predict_and_are_exported_with_a_word(tfl):
    save_file(WEIGHTS, "w.safetensors")
    for flags in ([], ["--restore", "w.safetensors", "--restore-skip", "h.1"]):
        assert "h.1.weight would have random values" in tfl("predict", "g.yaml", "t.csv", *flags).err
        assert "random values" in tfl("run", "g.yaml", "--session", *flags, stdin='{"records": [{"a": 1, "b": 2}]}').out
        for command, output in (("convert", "m.onnx"), ("compile", "m.c")):
            assert "h.1.weight are random" in tfl(command, "g.yaml", "-o", output, *flags).err
    with pytest.raises(api.TflError, match="random values"):
        api.load("g.yaml").predict("t.csv")
    assert tfl("predict", "g.yaml", "t.csv", "--restore", "w.safetensors", "--json").lines == [{"h": [4, 8]}]


def test_a_quantized_llama_is_refused_by_its_settings(tfl):
    tfl("new", "llama", ".")
    config = json.loads(Path("config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    Path("config.json").write_text(json.dumps(config))
    assert "does not compute" in tfl("run", "llama.yaml").err


def test_bfloat16_shards_are_used_where_they_lie(folder):
    Path("hub").mkdir()
    for name, x in WEIGHTS.items():
        save_file({name: np.tile(x, (512, 512)).astype(ml_dtypes.bfloat16)}, f"hub/{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in WEIGHTS}}
    Path("hub/model.safetensors.index.json").write_text(json.dumps(index))
    Path("g.yaml").write_text(
        "nodes:\n" + "".join(f"  {n}: variable(zeros([1024, 1024], bfloat16))\n" for n in WEIGHTS)
    )
    weights = api.load("g.yaml", restore="hub")._model.weights
    assert len(weights) == 2 and all(mapping_of(x) is not None for x in weights.values())


@pytest.mark.parametrize(
    ("name", "kind"), [("m.gguf", "has no general.architecture"), ("m.safetensors", "add --restore")]
)
def test_weights_in_place_of_a_graph_are_called_what_they_are(tfl, name, kind):
    save_file(WEIGHTS, "m.safetensors")
    Path("m.gguf").write_bytes(b"GGUF\3" + bytes(40))
    assert kind in tfl("run", name).err
