"""WAV files in and out."""

import struct
import wave
from pathlib import Path

import numpy as np
import pytest

TONE = np.sin(np.arange(800) * 2 * np.pi * 200 / 8000) * 0.5


def wav_bytes(samples, width=2, coding=1, rate=8000, extensible=False, size=None):
    samples = samples.reshape(len(samples), -1)
    if coding == 3:
        data = samples.astype(f"<f{width}").tobytes()
    else:
        numbers = np.rint(samples * 2 ** (8 * width - 1)).astype(int).ravel().tolist()
        data = b"".join((n + 128 * (width == 1)).to_bytes(width, "little", signed=width > 1) for n in numbers)
    frame = width * samples.shape[1]
    form = struct.pack("<HHIIHH", 0xFFFE if extensible else coding, samples.shape[1], rate, 0, frame, 8 * width)
    form += (struct.pack("<HHIH", 22, 0, 0, coding) + bytes.fromhex("000000001000800000aa00389b71")) * extensible
    chunks = b"LIST\3\0\0\0abc\0fmt " + struct.pack("<I", len(form)) + form
    return b"RIFF\0\0\0\0WAVE" + chunks + b"data" + struct.pack("<I", size or len(data)) + data


def fed(tfl, source, shape="[n]"):
    return tfl("run", "g.yaml", "--feed", f"x=@{source}", "--json", graph=f"nodes:\n  x: placeholder(float32, {shape})")


@pytest.mark.parametrize(
    "form",
    [{"width": 1}, {}, {"width": 3, "extensible": True}, {"width": 4}, {"width": 4, "coding": 3}, {"size": 2**32 - 1}],
)
def test_every_usual_coding(tfl, form):
    Path("a.wav").write_bytes(wav_bytes(TONE, **form))
    np.testing.assert_allclose(fed(tfl, "a.wav").json["x"], TONE, atol=max(2.0 ** (-8 * form.get("width", 2)), 1e-7))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("[b, n]", [TONE / 2]), ("[b, n, 2]", [np.c_[TONE, 0 * TONE]]), ("[2, n]", [TONE, 0 * TONE])],
)
def test_channels_follow_the_placeholder(tfl, shape, expected):
    Path("a.wav").write_bytes(wav_bytes(np.c_[TONE, 0 * TONE]))
    outcome = fed(tfl, "a.wav", shape)
    np.testing.assert_allclose(outcome.json["x"], expected, atol=1e-4)
    assert ("mixed into one" in outcome.err) == (shape == "[b, n]")


def test_the_rate_is_converted_without_aliases(tfl):
    time = np.arange(4410) / 44100
    Path("a.wav").write_bytes(wav_bytes(np.sin(time * 400 * np.pi) / 2 + np.sin(time * 14000 * np.pi) / 4, rate=44100))
    np.testing.assert_allclose(fed(tfl, "{file: a.wav, rate: 8000}").json["x"][50:-50], TONE[50:-50], atol=3e-3)


def test_a_folder_of_sounds_is_padded(tfl):
    Path("d").mkdir()
    Path("d/a.wav").write_bytes(wav_bytes(TONE))
    Path("d/b.WAV").write_bytes(wav_bytes(TONE[:500]))
    np.testing.assert_allclose(fed(tfl, "d", "[b, n]").json["x"], [TONE, np.pad(TONE[:500], (0, 300))], atol=1e-4)


def test_a_file_that_is_cut_short_is_named(tfl):
    Path("a.wav").write_bytes(wav_bytes(TONE)[:-100])
    assert "a.wav is damaged or cut short" in fed(tfl, "a.wav").err


def test_writing(tfl):
    graph = "nodes: {y: 'reshape([0.0, 0.5, -1.0, 2.0], [1, 1, 4])'}"
    assert tfl("run", "g.yaml", "-o", "y.wav", graph=graph).code == 2
    assert "clipped" in tfl("run", "g.yaml", "-o", "y.wav", "--sample-rate", 22050).err
    with wave.open("y.wav") as file:
        assert (file.getframerate(), file.getnchannels()) == (22050, 1)
        assert struct.unpack("<4h", file.readframes(9)) == (0, 16384, -32768, 32767)


def test_a_single_file_gets_the_rate_of_training_as_a_folder_does(tfl):
    for name, rate, count in (("old", 8000, 800), ("new", 22050, 2205)):
        Path(name).mkdir()
        Path(name, "a.wav").write_bytes(wav_bytes(np.sin(np.arange(count) * 400 * np.pi / rate) / 2, rate=rate))
    graph = "nodes:\n  x: placeholder(float32, [b, n])\n  loss: reduce_mean(x) * variable(0.0)\noutputs: [x]\n"
    assert tfl("train", "g.yaml", graph=graph + "train: {loss: loss, data: {x: {folder: old}}}").code == 0
    for source in ("new", "new/a.wav"):
        (predicted,), run = tfl("predict", "runs/g", source, "--json").lines, ["run", "runs/g", "--json"]
        for samples in (predicted["x"], *tfl(*run, "--feed", f"x=@{source}").json["x"]):
            np.testing.assert_allclose(samples[50:-50], TONE[50:-50], atol=3e-3)
