"""The samples run as they are, and learn."""

from pathlib import Path

import numpy as np
import pytest

from support import DEVICES, SAMPLES

FASHION = Path("/usr/share/datasets/fashion-mnist")


def train(tfl, name, *flags):
    return tfl("train", SAMPLES / f"{name}.yaml", "--json", *flags).json


def run(tfl, name, *flags):
    return tfl("run", SAMPLES / f"{name}.yaml", "--json", *flags).json


def test_dataflow(tfl):
    assert run(tfl, "dataflow") == {"y": [[8, 11]], "total": 19, "slope": [[3, 7]], "count": 1}


@pytest.mark.parametrize("device", DEVICES)
def test_conjugate_gradient(tfl, device):
    random = np.random.default_rng(0)
    root, b = random.normal(size=(20, 20)), random.normal(size=20)
    np.savez("system.npz", a=root @ root.T + np.eye(20), b=b)
    solved = run(tfl, "conjugate_gradient", "--feed", "system.npz", "--device", device)
    np.testing.assert_allclose(solved["x"], np.linalg.solve(root @ root.T + np.eye(20), b), atol=1e-8)


def test_regression(tfl):
    train(tfl, "regression")
    found = run(tfl, "regression", "--restore", "runs/regression", "--fetch", "w", "--fetch", "b")
    np.testing.assert_allclose([*np.ravel(found["w"]), found["b"]], [3, -2, 0.5], atol=0.03)


def test_iris(tfl):
    assert train(tfl, "iris")["validation"]["accuracy"] > 0.9


@pytest.mark.slow
def test_digits_and_then_fine_tuning(tfl):
    assert train(tfl, "digits", "--device", "opencl")["validation"]["accuracy"] > 0.95
    assert train(tfl, "finetune", "--restore", "runs/digits", "--restore-skip", "head")["validation"]["accuracy"] > 0.9


def test_vae(tfl):
    assert train(tfl, "vae", "--epochs", 10)["validation"]["reconstruction"] < 21  # The mean digit scores 27.


@pytest.mark.slow
def test_gan(tfl):
    assert train(tfl, "gan", "--epochs", 40)["metrics"]["gap"] < 0.08
    assert np.std(run(tfl, "gan", "--restore", "runs/gan")["fakes"], axis=0).mean() > 0.05


@pytest.mark.parametrize("name", [pytest.param("lstm", marks=pytest.mark.slow), "transformer"])
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_text_models(tfl, name, whole):
    loss = train(tfl, name, *([] if whole else ["--steps", 120, "--device", "numpy"]))["loss"]
    words = run(tfl, name, "--restore", f"runs/{name}")["story"].split()
    known = set((SAMPLES / "story.txt").read_text().split())
    assert loss < (1 if whole else 2.5)  # Letter frequencies alone give 2.9.
    assert np.mean([word in known for word in words]) > (0.7 if whole else 0.2)


@pytest.mark.parametrize("name", ["lenet", pytest.param("resnet", marks=pytest.mark.slow)])
def test_mnist_models_take_idx_files(tfl, name):
    labels = np.arange(64, dtype=np.uint8) % 2
    images = np.random.default_rng(0).integers(0, 256, (2, 28, 28), np.uint8)[labels]
    for prefix in ("train", "t10k"):
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"{prefix}-{kind}-ubyte.gz").write_bytes(header + array.tobytes())
    summary = train(tfl, name, "--data-dir", ".", "--steps", 12, "--learning-rate", 0.001, "--device", "numpy")
    assert summary["metrics"]["accuracy"] == 1


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(("name", "least"), [("lenet", 0.87), ("resnet", 0.91)])
def test_fashion_mnist(tfl, name, least):
    accuracy = train(tfl, name, "--data-dir", FASHION, "--device", "opencl")["validation"]["accuracy"]
    again = tfl(
        "eval",
        SAMPLES / f"{name}.yaml",
        "--data-dir",
        FASHION,
        "--restore",
        f"runs/{name}",
        "--device",
        "numpy",
        "--json",
    ).json
    assert accuracy >= least and again["accuracy"] == pytest.approx(accuracy, abs=2e-4)
