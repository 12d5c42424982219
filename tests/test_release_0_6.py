"""The kinds of folder that tfl 0.6 added keep opening, with the values that they gave when they were made."""

import shutil

import numpy as np
import pytest

from support import ROOT


@pytest.fixture(autouse=True)
def old_files(folder, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/release-0.6", folder, dirs_exist_ok=True)
    monkeypatch.setenv("TFL_DEVICE", "numpy")


def resumed(tfl, step, *arguments):
    """The training loss with which a run ends, and its validation loss if it has one."""
    outcome = tfl("train", *arguments, "--resume", "--json")
    assert f"resuming from step {step}" in outcome.err
    return tuple(figures["loss"] for figures in (outcome.json, outcome.json["validation"]) if figures)


def test_a_folder_predicts_measures_and_trains_on(tfl):
    rows = tfl("predict", "run", "reviews.csv", "--json").lines[:3]
    expected = [[-0.1496509, -0.4140942], [-0.36102092, -0.8440856], [-0.21603951, -0.5668913]]
    np.testing.assert_allclose([row["logits"] for row in rows], expected, 1e-5)
    assert tfl("eval", "run", "--json").json["loss"] == pytest.approx(0.8515958, 1e-5)
    assert resumed(tfl, 3, "run", "--steps", 4) == pytest.approx((0.66040134, 0.85275677), 1e-4)


def test_a_stopped_run_predicts_and_ends_as_an_unbroken_one_did(tfl):
    (run,) = tfl("runs", "stopped", "--json").json["runs"]
    assert (run["steps"], run["finished"], run["best"]["loss"]) == (4, False, pytest.approx(0.83612114, 1e-5))
    first = tfl("predict", "stopped", "orders.csv", "--json").lines[0]
    assert first["logits"] == pytest.approx([0.67456406, -0.08924487], 1e-4)
    assert resumed(tfl, 4, "stopped") == pytest.approx((0.6363488, 0.8163364), 1e-4)


def test_a_table_s_model(tfl):
    first = tfl("predict", "table", "orders.csv", "--json").lines[0]
    assert (first["mood"], first["probability_glad"]) == ("sad", pytest.approx(0.4935368, 1e-5))
    assert tfl("eval", "table", "--json").json["log_loss"] == pytest.approx(0.68502146, 1e-5)
    assert resumed(tfl, 2, "table", "--steps", 4) == pytest.approx((0.6903708, 0.6850443), 1e-4)


def test_a_tuned_encoder(tfl):
    first = tfl("predict", "encoder", "orders.csv", "--json").lines[0]
    assert (first["label"], first["score"]) == ("glad", pytest.approx(0.5345246, 1e-5))
    assert tfl("eval", "encoder", "--json").json["loss"] == pytest.approx(0.73697627, 1e-5)
    command = ["bert", "{file: orders.csv, columns: [review]}", "--target", "mood", "--out", "encoder", "--steps", 5]
    assert resumed(tfl, 3, *command) == pytest.approx((0.6720703, 0.7731401), 1e-4)


def test_an_adapter_that_has_moved_with_its_base(tfl):
    answer = tfl("predict", "adapter", "chats.jsonl", "--max-tokens", 3, "--json").lines[0]["answer"]
    assert answer == "assistant slow slow" and tfl("convert", "adapter", "-o", "merged").code == 0
    for model in ("adapter", "merged"):
        assert tfl("eval", model, "chats.jsonl", "--json").json["loss"] == pytest.approx(2.766966, 1e-5)
    command = ["llama", "chats.jsonl", "--lora", 1, "--out", "adapter", "--steps", 5, "--batch-size", 2]
    assert resumed(tfl, 3, *command) == pytest.approx((2.7066495,), 1e-4)
