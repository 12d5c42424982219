"""The kinds of file that tfl 0.2 added keep opening, with the values that they gave when they were made."""

import shutil

import numpy as np
import pytest

from support import ROOT

LOGITS = [[1.0751694, -1.5870582], [-0.7942184, 0.31952944]]


@pytest.fixture(autouse=True)
def old_files(folder, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/release-0.2", folder, dirs_exist_ok=True)
    monkeypatch.setenv("TFL_DEVICE", "numpy")


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        ("model.yaml --restore run", 1e-5),
        ("model.yaml --restore run/model.safetensors", 1e-5),
        ("frozen.yaml", 1e-5),
        ("model.onnx", 2e-3),  # It is quantized.
    ],
)
def test_a_model_still_reads_a_table_as_it_was_trained_to(tfl, model, tolerance):
    file, *flags = model.split()
    rows = tfl("predict", file, "reviews.csv", *flags, "--json").lines[:2]
    assert [row["answer"] for row in rows] == ["glad", "sad"]
    np.testing.assert_allclose([row["logits"] for row in rows], LOGITS, atol=tolerance)


@pytest.mark.parametrize("out", ["run", "afresh"])
def test_a_run_resumes_with_its_frozen_weights_averages_and_best_step(tfl, out):
    outcome = tfl("train", "model.yaml", "--json", "--out", out, "--resume", "--steps", 12)
    assert ("resuming from step 7" in outcome.err) == (out == "run") and "warning" not in outcome.err
    found = outcome.json["loss"], outcome.json["validation"]["loss"], outcome.json["best_step"]
    assert found == pytest.approx((0.08643408, 0.24881478, 6), 1e-4)


@pytest.mark.parametrize(
    ("model", "source", "output", "last", "loss"),
    [
        ("series", "sales.csv", "guess", [-1.251012], 1.8734456),
        ("pictures", "shades", "logits", [-2.5532131, 2.1981363], 0.35165858),
    ],
)
def test_runs_on_a_series_and_on_pictures_predict_and_resume(tfl, model, source, output, last, loss):
    graph, run = f"{model}.yaml", f"{model}-run"
    assert tfl("predict", graph, source, "--restore", run, "--json").lines[-1][output] == pytest.approx(last, 1e-5)
    outcome = tfl("train", graph, "--out", run, "--resume", "--steps", 6, "--json")
    assert "resuming from step 3" in outcome.err and "warning" not in outcome.err
    assert outcome.json["loss"] == pytest.approx(loss, 1e-4)


def test_a_run_can_be_compared(tfl):
    (run,) = tfl("runs", "run", "--json").json["runs"]
    assert (run["steps"], run["best"]["loss"]) == pytest.approx((7, 0.24881478), 1e-4)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        ("wide.yaml --restore wide.safetensors", [0.44558746, -0.055274367, -0.50531715]),
        ("int8.yaml", [0.41729736, -0.08660889, -0.48815918]),
        ("int4.yaml", [0.9921875, 0.26953125, -0.8261719]),
    ],
)
def test_bfloat16_and_quantized_weights(tfl, model, y):
    results = tfl("run", *model.split(), "--json").json
    assert results["widened"] == [1.5, -0.00390625]
    np.testing.assert_allclose(results["y"], y, atol=1e-5)
