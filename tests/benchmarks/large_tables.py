"""Times `tfl train --steps 1` on a table of 9 columns against `pandas.read_csv`, each in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hardware import print_devices

FEATURES = [f"x{i}" for i in range(8)]
ROWS_AT_A_TIME = 100_000
GRAPH = {
    "nodes": {
        "x": "placeholder(float32, [batch, 8])",
        "y": "placeholder(int32, [batch])",
        "loss": "reduce_mean(sparse_softmax_cross_entropy_with_logits(y, dense(x, 3)))",
    },
    "train": {
        "loss": "loss",
        "data": {"x": {"file": "t.csv", "columns": FEATURES}, "y": {"file": "t.csv", "columns": ["y"]}},
    },
}


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float


def write_table(path, rows):
    rng = np.random.default_rng(0)
    with open(path, "w") as file:
        print(*FEATURES, "y", sep=",", file=file)
        for start in range(0, rows, ROWS_AT_A_TIME):
            count = min(ROWS_AT_A_TIME, rows - start)
            numbers, classes = rng.normal(size=(count, 8)).round(4), rng.choice(["bird", "cat", "dog"], count)
            file.writelines(
                f"{','.join(map(str, row))},{name}\n" for row, name in zip(numbers.tolist(), classes, strict=True)
            )


def cost_of(arguments, folder):
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.stderr.read().decode()
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def measure(rows, repeats):
    """The best of several runs, taken in turns."""
    with tempfile.TemporaryDirectory() as folder:
        write_table(Path(folder, "t.csv"), rows)
        Path(folder, "g.json").write_text(json.dumps(GRAPH))
        ours, theirs = [], []
        for repeat in range(repeats):
            ours.append(cost_of(["-m", "tfl.cli", "train", "g.json", "--steps", "1", "--out", f"run{repeat}"], folder))
            theirs.append(cost_of(["-c", "import pandas; pandas.read_csv('t.csv')"], folder))
    return [Cost(*map(min, zip(*runs, strict=True))) for runs in (ours, theirs)]


def ratios(one, other):
    return ", ".join(f"{a / b:.2f} in {name}" for a, b, name in zip(one, other, Cost._fields, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[10**6, 10**7])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_devices()
    first = None
    for rows in options.rows:
        ours, theirs = measure(rows, options.repeats)
        for name, cost in (("tfl", ours), ("pandas", theirs)):
            print(f"{rows:,} rows, {name}: {cost[0]:.2f} s, {cost[1]:.2f} s on the processor, {cost[2]:.0f} MB")
        print(f"  tfl over pandas: {ratios(ours, theirs)}")
        if first:
            print(f"  tfl over its first size: {ratios(ours, first)}")
        first = first or ours
