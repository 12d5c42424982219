"""How often sizes that vary cause a compilation, and what they cost beside fixed ones.

python tests/benchmarks/varying_lengths.py [--device D] [training] [decoding]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tfl.api
from tfl.engine.runtime.lowering.dynamic_shapes import Opening

GRAPHS = Path(__file__).parent / "graphs"
BATCH = 8


def counted(graph, device, **settings):
    """A session, and the plans that it goes on to compile."""
    session, plans = tfl.api.load(GRAPHS / graph, device=device, set=settings), []
    session._session.on_compile = plans.append
    return session, plans


def seconds_to_train(session, length):
    text = np.random.default_rng(length).integers(0, 256, (BATCH, length + 1), np.int32)
    start = time.perf_counter()
    session.run({"bytes": text[:, :-1], "label": text[:, 1:]}, training=True)
    return time.perf_counter() - start


def train_on_lengths(device, lengths, **settings):
    session, plans = counted("any_length.yaml", device, **settings)
    for length in lengths:
        seconds_to_train(session, length)
    return session, len(plans)


def by_carrying(device, count, **settings):
    """Each way to decode gives the tokens, and the number of compilations."""
    options = ["--carry", "text=next", "--carry", "cache=next_cache", "--steps", str(count), "--device", device]
    options += [f"--set={name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-P", "-m", "tfl.cli", "run", GRAPHS / "growing_cache.yaml", *options, "--raw", "-v"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return [int(word) for word in done.stdout.split()], done.stderr.count("running on")


def by_calling(device, count, **settings):
    (session, plans), feeds, tokens = counted("growing_cache.yaml", device, **settings), {}, []
    for _ in range(count):
        results = session.run(feeds, ["next", "next_cache"])
        feeds = {"text": results["next"], "cache": results["next_cache"]}
        tokens += results["next"].tolist()
    return tokens, len(plans)


def by_looping(device, count, **settings):
    session, plans = counted("growing_cache.yaml", device, count=count, **settings)
    return session.run({}, "looped")["looped"].tolist(), len(plans)


def training(device):
    lengths = np.random.default_rng(0).permutation(np.arange(60, 160)).tolist()
    varying, compilations = train_on_lengths(device, lengths)
    print(f"training on {len(lengths)} lengths: {compilations} compilations")
    fixed, _ = counted("any_length.yaml", device)
    fixed._session.opening = Opening.DATA_DEPENDENT
    totals = np.zeros(2)
    for length in (64, 77, 101, 128, 150):
        seconds_to_train(fixed, length)
        rounds = []
        for other in lengths[:9]:  # Another length comes between, so that the change of size is timed too.
            seconds_to_train(varying, other)
            rounds.append([seconds_to_train(session, length) for session in (varying, fixed)])
        totals += (medians := np.median(rounds, 0))
        print(
            f"  length {length}: {medians[0] * 1e3:.1f} ms, at {medians[1] / medians[0]:.0%} of a fixed shape's speed"
        )
    print(f"  together: {totals[1] / totals[0]:.0%} of fixed shapes' speed")


def decoding(device):
    texts = []
    for way in (by_carrying, by_calling, by_looping):
        with tempfile.TemporaryDirectory() as os.environ["TFL_CACHE_DIR"]:
            start = time.perf_counter()
            tokens, compilations = way(device, 1000)
        print(f"1,000 tokens {way.__name__}: {compilations} compilations, {time.perf_counter() - start:.1f} s in all")
        texts.append(tokens)
    print("  the texts", "agree" if texts[0] == texts[1] == texts[2] else "differ")


if __name__ == "__main__":
    from hardware import print_devices  # The tests import this file from elsewhere.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["training", "decoding"])
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    print_devices(arguments.device)
    for part in arguments.parts:
        {"training": training, "decoding": decoding}[part](arguments.device)
