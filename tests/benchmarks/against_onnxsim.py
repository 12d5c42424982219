"""Compares `tfl optimize` with onnxsim on the models of real_models.py, which says what they need.

    python tests/benchmarks/against_onnxsim.py FOLDER [--rounds N] [NAME ...]

tfl's file must pass onnx.checker. Nodes are counted in loops and branches too, and without `Constant`. The error is the
largest difference from the original's results in onnxruntime, over their largest value. The three files then take
turns in onnxruntime, and each time is the median ratio to the original's, so below 1 is better.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from real_models import MODELS

from tfl.devices.host.cores import processor_name
from tfl.graphio.importers.onnx.functions import all_nodes

TURN_SECONDS = 0.05


def count_nodes(path):
    return sum(node.op_type != "Constant" for node in all_nodes(onnx.load(path).graph.node))


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(path, options)


def error(found, expected):
    if [x.shape for x in found] != [x.shape for x in expected]:
        return np.inf
    return max(np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in zip(found, expected, strict=True))


def best_seconds(session, feeds):
    """The processor's time, which other work on the machine moves less than the clock's."""
    times = []
    while sum(times) < TURN_SECONDS:
        start = time.thread_time()
        session.run(None, feeds)
        times.append(time.thread_time() - start)
    return min(times)


def compare(name, rounds):
    path, feeds = MODELS[name]()
    paths = [path, ours := Path(f"{name}.tfl.onnx"), theirs := Path(f"{name}.onnxsim.onnx")]
    subprocess.run([sys.executable, "-m", "tfl.cli", "optimize", path, "-o", ours, "--json"], check=True, stdout=-1)
    onnx.checker.check_model(ours)
    if not theirs.exists() and subprocess.run([sys.executable, "-m", "onnxsim", path, theirs], stdout=-1).returncode:
        paths.pop()
    sessions = [session_of(path) for path in paths]
    expected, *results = (session.run(None, feeds) for session in sessions)
    first, *others = np.array([[best_seconds(session, feeds) for session in sessions] for _ in range(rounds)]).T
    cells = [
        f"{side} {count_nodes(file):5} nodes, error {error(found, expected):.0e}, "
        f"time {statistics.median(times / first):.2f}"
        for side, file, found, times in zip(("tfl", "onnxsim"), paths[1:], results, others, strict=False)
    ]
    print(f"{name:11} {count_nodes(path):5} nodes", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the exported and the optimized models are kept")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_intermixed_args()
    print(f"The times are onnxruntime's, on {processor_name()}\n")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.folder)
    for name in arguments.names or MODELS:
        compare(name, arguments.rounds)
