"""How well training scales to two ranks, and how well `place --measure` predicts `bench`.

python tests/benchmarks/spreading.py [NAME ...]
"""

import json
import os
import sys
import tempfile

from cases import HERE, WORKLOADS
from hardware import print_devices
from overheads import FASHION, SAMPLES, TFL, timed


def reported(*command):
    return json.loads(timed(*command, "--json")[2])


def two_ranks():
    """The best of several runs in turn, each of which has a core a rank."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    for batch in (64, 256):
        train = [*TFL, "train", SAMPLES / "lenet.yaml", "--data-dir", FASHION, "--device", "cpu"]
        train += ["--batch-size", batch, "--steps", 16_000 // batch]
        ways = (["taskset", "-c", first, *train], ["taskset", "-c", f"{first},{second}", *train, "--workers", 2])
        rates = [
            [reported(*way, "--out", f"{batch}-{run}-{i}")["examples_per_s"] for i, way in enumerate(ways)]
            for run in range(4)
        ]
        one, two = map(max, zip(*rates, strict=True))
        print(f"LeNet at batch {batch}: {one:,.0f} examples/s on one rank, {two:,.0f} on two, {two / one:.2f} times")


def predicted_and_timed(model, flags):
    options = [HERE / f"graphs/{model}.yaml", *flags]
    predicted = reported(*TFL, "place", *options, "--measure", "-o", "placed.yaml")["predicted_ms"]
    (result,) = reported(*TFL, "bench", "placed.yaml", *flags, "--device", "cpu", "--seconds", 1)["results"]
    return predicted, result["median_ms"]


def predictions():
    """Three tries of each, since the machine's own speed changes between the two commands."""
    for model in WORKLOADS:
        for flags in ([], ["--train"]):
            tries = [predicted_and_timed(model, flags) for _ in range(3)]
            told = [f"{predicted:.2f} ms for {timed:.2f} ({predicted / timed - 1:+.0%})" for predicted, timed in tries]
            print(f"{model} {'training' if flags else 'forward'}: {', '.join(told)}", flush=True)


if __name__ == "__main__":
    print_devices("cpu")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for measure in (two_ranks, predictions):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure()
