"""Whole tiny models under the GPU schedule, on the first OpenCL device. docs/devices.md says how to choose it."""

import json
from pathlib import Path

import encoder_answers
import generator_answers
import language_model_answers
import numpy as np
import picture_answers
import pytest
import tuning_answers

from support import assert_close, gguf_files, machine, tiny_encoders, tiny_generators, tiny_image_models
from support.tiny_adapters import ADAPTERS, CHATS, RATE, STEPS, write_adapter, write_lines
from support.tiny_encoders import assert_alike
from support.tiny_language_models import CONFIGS, write_language_model
from tfl import api
from tfl.engine.program.storage_formats import QUANTIZED_TO

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:(the limit on tokens|cut . text)")]
IDS = np.random.default_rng(0).integers(0, 260, (1, 21), np.int32)
WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}  # Smaller weights are not quantized.


@pytest.fixture(params=["gpu-schedule"], autouse=True)
def opencl_has_the_gpu_schedule(request, folder, monkeypatch):
    """The parameter puts the schedule's name in each test's, so that `-k gpu-schedule` finds these with the others."""
    device, loaded = machine("opencl").choice, []
    monkeypatch.setattr(device, "target", machine(request.param).choice.target)
    monkeypatch.setattr(device, "load", lambda step, load=device.load: loaded.append(step) or load(step))
    yield
    assert any(kernel.group_size > 1 for step in loaded for kernel in step.kernels), "no GPU kernel ran"


def recorded(answers, name):
    return json.loads(answers.FIXTURE.read_text("utf-8"))[name]


def logits(model, device, **options):
    return api.load(model, device=device, **options).run({"input_ids": IDS})["logits"]


@pytest.mark.parametrize("name", CONFIGS)
def test_the_generator(name):
    write_language_model("model", name, generation=language_model_answers.GENERATION)
    model = api.load("model", device="opencl")
    rows = model.predict(language_model_answers.TEXTS, raw=True, batch_size=3)
    rows += model.predict(language_model_answers.CHATS, batch_size=3)
    assert [row["answer"] for row in rows] == recorded(language_model_answers, name)


@pytest.mark.parametrize("name", tiny_encoders.CASES)
def test_text_encoders(name):
    tiny_encoders.write_case("model", name)
    rows = api.load("model", device="opencl").predict(tiny_encoders.CASES[name].inputs)
    assert_alike(rows, recorded(encoder_answers, name))


@pytest.mark.parametrize("name", tiny_image_models.CASES)
def test_image_models(name):
    tiny_image_models.write_case("model", name), tiny_image_models.write_pictures("pictures")
    rows = api.load("model", device="opencl").predict("pictures")
    assert_alike([{key: row[key] for key in ("label", "score")} for row in rows], recorded(picture_answers, name))


@pytest.mark.parametrize("name", ["flan beams", "bart beams", "whisper", "whisper translating with beams"])
def test_encoder_decoders(name):
    tiny_generators.write_case("model", name), tiny_generators.write_sounds("sounds")
    inputs = "sounds" if tiny_generators.CASES[name].is_speech else [{"text": text} for text in tiny_generators.TEXTS]
    rows = api.load("model", device="opencl").predict(inputs, batch_size=2)
    answers = [{key: value for key, value in row.items() if key != "path"} for row in rows]
    assert_alike(answers, recorded(generator_answers, name))


@pytest.mark.parametrize("family", gguf_files.CONFIGS)
def test_gguf_files(family):
    gguf_files.write_twins("m", family)
    np.testing.assert_allclose(logits("m.gguf", "opencl"), logits("m", "numpy"), atol=2e-4)


@pytest.mark.parametrize("name", QUANTIZED_TO)
def test_quantized_models(name):
    write_language_model("model", **WIDE)
    expected = logits("model", "numpy", quantize=name)
    assert np.abs(expected - logits("model", "numpy")).max() > 1e-3
    assert_close(logits("model", "opencl", quantize=name), expected)


@pytest.mark.parametrize(("precision", "weights"), [("bfloat16", None), ("int8", "int8"), ("int8", "int4")])
def test_a_narrow_precision_rounds_no_activation(precision, weights):
    """Only `cpu` has narrow products. Here `int8` still quantizes the weights, and the rest is float32."""
    write_language_model("model", **WIDE)
    found = logits("model", "opencl", precision=precision, quantize="int4" if weights == "int4" else None)
    assert_close(found, logits("model", "numpy", quantize=weights))


def losses(tfl, model, device, *flags):
    write_lines("chats.jsonl", [{"messages": messages} for messages in CHATS])
    flags += ("--lora", 4, "--steps", STEPS, "--learning-rate", RATE, "--batch-size", len(CHATS))
    outcome = tfl("train", model, "chats.jsonl", "--out", device, "--device", device, *flags)
    assert outcome.code == 0, outcome.err
    return [json.loads(line)["loss"] for line in Path(device, "training/metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma 3"])
def test_lora(tfl, name):
    write_adapter("adapter", "base", name, write_language_model("base", ADAPTERS[name][0]))
    assert losses(tfl, "adapter", "opencl") == pytest.approx(recorded(tuning_answers, name)[:-1], abs=2e-4)


def test_one_short_chat_is_learnt_and_continued(tfl):
    """It is small enough for Oclgrind."""
    write_language_model("base", num_hidden_layers=1)
    write_lines("rows.jsonl", [{"prompt": "cat", "completion": "meow"}])
    found = []
    for device in ("opencl", "numpy"):
        flags = ("--lora", 2, "--steps", 2, "--learning-rate", 0.01, "--out", device, "--device", device, "--json")
        loss = tfl("train", "base", "rows.jsonl", *flags).json["loss"]
        found.append([loss, api.load(device, device=device).generate("cat", raw=True, max_tokens=3)])
    assert_alike(*found)


def test_lora_over_quantized_weights(tfl):
    write_language_model("base", **WIDE)
    found, expected = (losses(tfl, "base", device, "--quantize", "int4") for device in ("opencl", "numpy"))
    assert found == pytest.approx(expected, abs=2e-4) and found[-1] < found[0] - 0.01
