"""Times MiniLM and ResNet-50 under `--precision int8`, beside their own float32 and onnxruntime's int8.

    python tests/benchmarks/in_bytes.py [--rounds N]

onnxruntime's tools quantize each model in two ways: with scales that are found in every run, and with scales that are
calibrated beforehand. All take turns in one process, and a time is the best of the rounds' medians.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from hardware import print_devices
from onnxruntime import quantization

from tfl import api

sys.path.append(str(Path(__file__).parents[1]))
from support.onnx_models import minilm, with_random_weights


def resnet50(folder):
    """In the form that onnxruntime quantizes best: with `Add` for `Sum`, and its norms folded into its filters."""
    model = with_random_weights("resnet50")
    for node in model.graph.node:
        node.op_type = "Add" if node.op_type == "Sum" else node.op_type
    onnx.save(onnx.version_converter.convert_version(model, 13), folder / "plain.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "resnet50.onnx")
    (image,) = onnxruntime.InferenceSession(folder / "plain.onnx", options).get_inputs()
    return folder / "resnet50.onnx", {image.name: np.random.default_rng(0).random(image.shape, np.float32)}


class OneSample(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.samples = iter([feeds])

    def get_next(self):
        return next(self.samples, None)


def in_onnxruntime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, feeds)[0]


def in_tfl(path, feeds, precision):
    session = api.load(path, device="cpu", precision=precision)
    return lambda: next(iter(session.run(feeds).values()))


def median_ms(step):
    time.sleep(0.05)  # Thread pools spin for a while after their last job.
    times = []
    while sum(times) < 0.15:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def compare(name, path, feeds, folder, rounds):
    unsigned = quantization.QuantType.QUInt8
    has_convolutions = name == "ResNet-50"  # onnxruntime has those only for unsigned weights, unless it is calibrated.
    quantization.quantize_dynamic(
        path, folder / "dynamic.onnx", **{"weight_type": unsigned} if has_convolutions else {}
    )
    quantization.quantize_static(
        path, folder / "static.onnx", OneSample(feeds), per_channel=has_convolutions, activation_type=unsigned
    )
    steps = {
        "tfl, float32": in_tfl(path, feeds, "float32"),
        "tfl, int8": in_tfl(path, feeds, "int8"),
        "onnxruntime, int8": in_onnxruntime(folder / "dynamic.onnx", feeds),
        "onnxruntime, calibrated": in_onnxruntime(folder / "static.onnx", feeds),
    }
    exact = in_onnxruntime(path, feeds)()
    errors = [np.linalg.norm(step() - exact) / np.linalg.norm(exact) for step in steps.values()]
    times = np.min([list(map(median_ms, steps.values())) for _ in range(rounds)], axis=0)
    for side, ms, error in zip(steps, times, errors, strict=True):
        print(f"| {name} | {side} | {ms:.3g} | {ms / times[1]:.2f} | {error:.1%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    print_devices("cpu")
    logging.disable(logging.WARNING)
    print("| Model | In | ms | tfl's speed in int8 | Error |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        compare("MiniLM", *minilm(128), folder, rounds)
        compare("ResNet-50", *resnet50(folder), folder, rounds)


if __name__ == "__main__":
    main()
