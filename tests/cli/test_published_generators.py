"""Published encoder-decoders give the answers of transformers."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from generator_answers import FIXTURE, labels, speech_answers, text_answers, tiny_answers
from safetensors.numpy import load_file

from support.tiny_encoders import assert_alike
from support.tiny_generators import CASES, TEXTS, write_case, write_sounds
from support.tiny_models import write_files
from tfl import api
from tfl.graphio.importers.published.hub import hub_folder

pytestmark = pytest.mark.filterwarnings("ignore:(the limit on tokens|cut . text)")
EXPECTED = json.loads(FIXTURE.read_text("utf-8"))
STORY = "The committee met on Tuesday. Its members said that the new roof would cost too much, and went home. "


def answers(model, texts=TEXTS, **options):
    """Without the columns that name the examples."""
    rows = model.predict(texts if isinstance(texts, str) else [{"text": text} for text in texts], **options)
    return [{key: value for key, value in row.items() if key != "path"} for row in rows]


def inputs_for(name):
    if not CASES[name].is_speech:
        return TEXTS
    write_sounds("sounds")
    return "sounds"


def predict(tfl, *arguments):
    Path("texts.txt").write_text(TEXTS[0])
    return tfl("predict", "model", "texts.txt", "--device", "numpy", "--json", *arguments)


def change_config(**settings):
    write_files("model", {"config.json": json.loads(Path("model/config.json").read_text()) | settings})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("whisper ")) for name in CASES]
)
def test_a_tiny_model_gives_the_recorded_answers(folder, name):
    write_case("model", name)
    assert_alike(answers(api.load("model", device="numpy"), inputs_for(name)), EXPECTED[name])


@pytest.mark.parametrize(
    "name", [name if name == "flan beams" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_kernels_give_them_too(folder, name):
    write_case("model", name)
    assert_alike(answers(api.load("model", device="cpu"), inputs_for(name), batch_size=2), EXPECTED[name])


def test_the_cache_gives_the_logits_of_the_whole_sequence(folder):
    from tfl.engine.inference.decoding.decoder import Decoder, Sequences

    write_case("model", "t5 of old")
    model, tokens = api.load("model", device="numpy"), [0, 5, 9, 7]
    inputs = {"input_ids": np.array([[4, 8, 1, 0]], np.int32), "attention_mask": np.array([[1, 1, 1, 0]], np.int32)}
    whole = model.run(inputs | {"decoder_input_ids": [tokens]})["logits"]
    decoder = Decoder(model._session)
    sequences = Sequences(decoder, decoder.encode(model._session.conformed(inputs)), 1)
    for position, token in enumerate(tokens):
        np.testing.assert_allclose(sequences.extend([token]).logits, whole[:, position], atol=1e-5)


@pytest.mark.parametrize(("command", "name"), [("convert", "whisper"), ("optimize", "bart beams")])
def test_a_rewritten_graph_still_generates(tfl, command, name):
    write_case("model", name)
    Path("out").mkdir()
    assert tfl(command, "model", "-o", "out/graph.yaml").code == 0
    write_sounds("sounds")
    third = "sounds/short.wav" if CASES[name].is_speech else TEXTS[2:3]
    assert answers(api.load("out/graph.yaml", device="numpy"), third) == EXPECTED[name][2:3]


def test_an_answer_that_is_cut_off_is_announced(tfl):
    write_case("model", "flan greedy")
    cut = predict(tfl, "--max-tokens", 3)
    assert "cut off" in cut.err and "--max-tokens" in cut.err
    start = json.loads(cut.out)["answer"]
    assert start and EXPECTED["flan greedy"][0]["answer"].startswith(start)
    write_case("model", "flan greedy", eos_token_id=list(range(37)), min_new_tokens=0)
    assert predict(tfl, "--max-tokens", 3).err == ""


def test_a_task_gives_its_prefix_and_its_settings(tfl):
    write_case("model", "flan beams", num_beams=1, max_length=5)
    change_config(task_specific_params={"naming": {"prefix": "the cat ", "num_beams": 3, "max_length": 16}})
    assert answers(api.load("model", device="numpy"), ["sat"], task="naming") == EXPECTED["flan beams"][:1]
    assert "did you mean naming?" in predict(tfl, "--task", "nameing").err


def test_the_language_and_task_of_speech_can_be_chosen(folder):
    name = "whisper translating with beams"
    write_case("model", name, language=None, task=None, num_beams=1)
    model = api.load("model", device="numpy")
    write_sounds("sounds")
    assert answers(model, "sounds/long.flac", language="de", task="translate", beams=2) == EXPECTED[name][1:2]
    with pytest.raises(api.TflError, match="no language called xx"):
        answers(model, "sounds", language="xx")


def test_a_bias_of_the_logits_need_not_be_stored(folder):
    write_case("model", "bart beams")
    weights = load_file("model/model.safetensors")
    write_files("model", {"model.safetensors": weights | {"final_logits_bias": 0 * weights["final_logits_bias"]}})
    expected = answers(api.load("model", device="numpy"), TEXTS[:1])
    del weights["final_logits_bias"]
    write_files("model", {"model.safetensors": weights})
    assert answers(api.load("model", device="numpy"), TEXTS[:1]) == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"do_sample": True},
        {"num_beam_groups": 3},
        {"encoder_no_repeat_ngram_size": 2},
        {"num_beams": "4"},
        {"eos_token_id": 37},
        {"repetition_penalty": 0},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_wrong_or_not_computed_is_refused_by_name(tfl, setting):
    write_case("model", "flan beams", **setting)
    refused = predict(tfl)
    assert refused.code and f"{next(iter(setting))} is" in refused.err and "generation_config.json" in refused.err


def test_an_option_that_the_model_has_no_use_for_is_refused(tfl):
    write_case("model", "bart classifier")
    assert "--max-tokens does nothing for this model" in predict(tfl, "--max-tokens", 3).err


def test_data_of_the_wrong_kind_is_named(tfl):
    write_case("model", "whisper")
    assert "the model hears sounds, and texts.txt is none" in predict(tfl).err
    write_case("other", "flan beams")
    assert "the model reads texts, and sounds holds a sound" in tfl("predict", "other", inputs_for("whisper")).err


def test_a_preprocessor_that_is_not_computed_is_refused_by_name(tfl):
    write_case("model", "whisper")
    write_files("model", {"processor_config.json": {"feature_extractor": {"dither": 0.1}}})
    assert "dither is 0.1" in tfl("predict", "model", inputs_for("whisper")).err


@pytest.mark.oracle
def test_the_recorded_answers_are_those_of_transformers():
    pytest.importorskip("transformers")
    assert_alike(EXPECTED, tiny_answers())


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"])
def test_a_published_model_of_texts(name):
    pytest.importorskip("transformers")
    texts = [*TEXTS[:3], f"translate English to German: {STORY}", f"summarize: {STORY * 60}"]
    expected = text_answers(hub_folder(f"hf:{name}"), texts, max_new_tokens=80)
    assert answers(api.load(f"hf:{name}"), texts, max_tokens=80) == expected


@pytest.mark.oracle
def test_a_published_classifier():
    pytest.importorskip("transformers")
    name, pairs = "hf:facebook/bart-large-mnli", [[text, "It is about a roof."] for text in (*TEXTS[:2], STORY * 60)]
    assert_alike(api.load(name).predict(pairs), labels(str(hub_folder(name)), pairs), 2e-4)


@pytest.mark.oracle
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_a_published_model_of_speech(folder):
    pytest.importorskip("transformers")
    Path("sounds").mkdir()
    for name, voice, text in [("long", "en", STORY * 8), ("short", "en", STORY), ("stereo", "de", "Guten Morgen!")]:
        subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", f"sounds/{name}.wav", text], check=True)
    samples, rate = soundfile.read("sounds/stereo.wav")
    soundfile.write("sounds/stereo.wav", soxr.resample(samples, rate, 44_100)[:, None] * [0.8, 0.3], 44_100)
    soundfile.write("sounds/silence.flac", np.zeros(32_000), 16_000)
    expected = speech_answers(hub_folder("hf:openai/whisper-tiny"), "sounds")
    assert answers(api.load("hf:openai/whisper-tiny"), "sounds") == expected
