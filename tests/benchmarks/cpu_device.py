"""The cpu device beside OpenCL on the same processor: steps, a cold start, two jobs at once, and a long loop.

python tests/benchmarks/cpu_device.py [OTHER_TFL]

With OTHER_TFL, such as an earlier release's command, its `--device opencl` is a further column.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from hardware import print_devices

TFL = [sys.executable, "-P", "-m", "tfl.cli"]
GRAPHS = Path(__file__).with_name("graphs")
WORKLOADS = ["mlp", "lenet", "resnet", "lstm", "gpt"]
ROUNDS = 5
LOOP = """
blocks:
  going(n):
    return: n < limit
  step(n):
    return: n + 1
nodes:
  limit: placeholder(int32, [])
  count: while_loop(going, step, 0)
"""


def start(tfl, device, graph, *flags, seconds=0.4, env=None):
    command = [*tfl, "bench", graph, "--device", device, "--seconds", seconds, "--json", *flags]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env={**os.environ, **(env or {})})


def result(process):
    return json.loads(process.communicate()[0])["results"][0]


def steps(ways):
    """The ways take turns, and each one's best median counts."""
    print(f"{'ms':16}", *(f"{name:>8}" for name in ways))
    ratios = []
    for name in WORKLOADS:
        for flags in ([], ["--train"]):
            rounds = [
                [result(start(*way, GRAPHS / f"{name}.yaml", *flags))["median_ms"] for way in ways.values()]
                for _ in range(ROUNDS)
            ]
            best = np.min(rounds, axis=0)
            ratios.append(best / best[0])
            print(f"{name + ' train' * bool(flags):16}", *(f"{ms:8.2f}" for ms in best), flush=True)
    print(f"{'mean, of cpu':16}", *(f"{ratio:8.2f}" for ratio in np.exp(np.log(ratios).mean(axis=0))))


def cold_start(ways):
    def seconds(way):
        with tempfile.TemporaryDirectory() as cache:
            begin = time.perf_counter()
            result(start(*way, GRAPHS / "lenet.yaml", "--train", seconds=0, env={"TFL_CACHE_DIR": cache}))
            return time.perf_counter() - begin

    print(f"{'cold lenet, s':16}", *(f"{min(seconds(way) for _ in range(2)):8.2f}" for way in ways.values()))


def two_jobs():
    """By the steps that each finishes, since a median would hide the long ones."""
    for name in WORKLOADS:
        arguments = (TFL, "cpu", GRAPHS / f"{name}.yaml", "--train")
        alone = result(start(*arguments, seconds=3))["steps"]
        both = [result(process)["steps"] for process in [start(*arguments, seconds=3) for _ in range(2)]]
        print(f"two {name} jobs: each takes {alone / min(both):.2f} times as long at most")


def long_loop():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loop.yaml").write_text(LOOP)
        ms = result(start(TFL, "cpu", Path(folder, "loop.yaml"), "--feed", "limit=1000000"))["median_ms"]
    print(f"a million iterations: {ms:.1f} ms")


if __name__ == "__main__":
    WAYS = {"cpu": (TFL, "cpu"), "opencl": (TFL, "opencl")}
    if sys.argv[1:]:
        WAYS["other"] = (sys.argv[1:], "opencl")
    print_devices("cpu", "opencl")
    steps(WAYS)
    cold_start(WAYS)
    two_jobs()
    long_loop()
