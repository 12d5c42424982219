"""Files of format version 1 keep opening, with the values that they gave when they were made."""

import shutil

import numpy as np
import pytest

from support import ROOT

FLOWERS = "flower=[[1.5, 0.25], [5, 2]]"
LOGITS_AT_STEP_3 = [[0.72897583, 0.060656656, -1.0007919], [0.6240486, 0.54405975, -4.935538]]
LOGITS_AT_STEP_6 = [[0.58519506, 0.0024691075, -0.40394816], [-0.18306458, 0.48865843, -3.725921]]
MODELS = ["model.yaml", "model-optimized.json", "placed.yaml"]
LANGUAGES = ["language.yaml", "language.json", "optimized.yaml", "optimized.json"]


@pytest.fixture(autouse=True)
def old_files(folder, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/version-1", folder, dirs_exist_ok=True)
    monkeypatch.setenv("TFL_DEVICE", "numpy")


@pytest.mark.parametrize("graph", LANGUAGES)
def test_graphs_give_the_same_values(tfl, graph):
    assert tfl("run", graph, "--json").json == {
        "product": [[1, 2, 0], [3, 4, 2]],
        "parts": [[20, 10, 0], [50, 40, 30]],
        "picked": [1.5],
        "left": [2, 4],
        "slope": [30, 40],
        "sums": [1, 3, 6],
        "chosen": 59049,
        "late": 14,
        "draw": [0.5804852, 0.4080193],
        "greeting": "hi 10",
    }


@pytest.mark.parametrize("graph", LANGUAGES)
def test_a_saved_run_goes_on_with_its_variables_and_step(tfl, graph):
    results = tfl("run", graph, "--json", "--restore", "saved.safetensors").json
    assert (results["late"], results["draw"]) == (23, [0.6619166, 0.98010135])


@pytest.mark.parametrize("graph", MODELS)
@pytest.mark.parametrize("path", ["run", "run/model.safetensors", "run/checkpoints/step-00000003.safetensors"])
def test_trained_models_give_the_same_values(tfl, graph, path):
    results = tfl("run", graph, "--json", "--restore", path, "--feed", FLOWERS).json
    np.testing.assert_allclose(results["logits"], LOGITS_AT_STEP_3, atol=1e-5)
    assert results["note"] == "größe"
    measured = tfl("eval", graph, "--json", "--restore", path).json
    assert measured == {"examples": 2, "loss": pytest.approx(4.1622314, 1e-5), "accuracy": 0}


@pytest.mark.parametrize("model", ["model.onnx", "imported.yaml"])
def test_an_exported_model_and_its_import_give_the_same_values(tfl, model):
    logits = tfl("run", model, "--json", "--feed", FLOWERS).json["logits"]
    np.testing.assert_allclose(logits, LOGITS_AT_STEP_3, atol=1e-5)


def test_the_class_list_is_kept(tfl, folder):
    (folder / "later.csv").write_text("species\nvirginica\nversicolor\n")
    feed = "species=@{file: later.csv, columns: [species]}"
    outcome = tfl("run", "model.yaml", "--json", "--restore", "run", "--feed", feed, "--fetch", "species")
    assert outcome.json == {"species": [2, 1]}


@pytest.mark.parametrize("graph", MODELS)
@pytest.mark.parametrize("out", ["run", "afresh"])
def test_training_resumes_in_mid_epoch_and_ends_as_an_unbroken_run_did(tfl, graph, out):
    outcome = tfl("train", graph, "--json", "--out", out, "--resume", "--steps", 6)
    assert ("resuming from step 3" in outcome.err) == (out == "run")
    assert (outcome.json["loss"], outcome.json["validation"]["loss"]) == pytest.approx((1.5566834, 3.0969543), 1e-4)
    logits = tfl("run", graph, "--json", "--restore", out, "--feed", FLOWERS).json["logits"]
    np.testing.assert_allclose(logits, LOGITS_AT_STEP_6, atol=1e-4)


def test_phases_and_windows_train_to_the_same_losses(tfl):
    metrics = tfl("train", "regression.yaml", "--json").json["metrics"]
    assert metrics == pytest.approx({"error": 2.0812385, "penalty": 1.3269717}, 1e-4)


def test_a_batch_norm_whose_averages_were_float16_restores(tfl):
    results = tfl("run", "half.yaml", "--json", "--restore", "half.safetensors").json
    np.testing.assert_allclose(
        results["normal"], [[-0.047912598, 3.4179688], [1.0927734, -1.046875], [3.9433594, 0.06994629]], atol=4e-3
    )
