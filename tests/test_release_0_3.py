"""A training folder of tfl 0.3 stays a model by itself, with the values that it gave when it was made."""

import shutil

import numpy as np
import pytest

from support import ROOT


def test_a_folder_predicts_measures_and_trains_on(tfl, folder, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/release-0.3", folder, dirs_exist_ok=True)
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    rows = tfl("predict", "run", "reviews.csv", "--json").lines[:3]
    expected = [[-0.1496509, -0.4140942], [-0.36102092, -0.8440856], [-0.21603951, -0.5668913]]
    np.testing.assert_allclose([row["logits"] for row in rows], expected, 1e-5)
    assert tfl("eval", "run", "--json").json["loss"] == pytest.approx(0.8515958, 1e-5)
    assert tfl("train", "run", "--resume", "--steps", 4, "--json").json["steps"] == 4
