"""Counts the bytes that pass between two threads' caches in a step, which is slow where cores share no cache.

    python tests/benchmarks/crossings.py [--kernels N] NAME ...

It needs gcc, and no such machine. The kernels are built to report every load and store, and a cache is taken to keep a
line until another thread writes it. A line is *read* from another thread, or *taken* from it in order to be written.
"""

import argparse
import collections
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from cases import Tfl, all_cases

TICKS, TICK_SECONDS, LINE_MIB = 2**22, 20e-6, 64 / 2**20


def follow_lines(folder):
    library = Path(folder, "crossings.so")
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", Path(__file__).with_suffix(".c"), "-o", library], check=True)
    os.environ["CC"] = "gcc -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0"
    counts = (ctypes.c_int32 * 2 * TICKS).in_dll(ctypes.CDLL(library, ctypes.RTLD_GLOBAL), "crossings")
    return np.ctypeslib.as_array(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", help="cases whose name or group holds one")
    parser.add_argument("--kernels", type=int, default=0, help="how many of the worst to list")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = follow_lines(folder)
    for case in (case for case in all_cases() if any(name in f"{case.name} {case.group}" for name in arguments.names)):
        step = (tfl := Tfl("cpu")).step(case)
        step(), step()
        counts[:], tfl.session.timings = 0, []
        step()
        kernels = collections.defaultdict(lambda: np.zeros(2))
        for timing in tfl.session.timings:
            ticks = np.arange(int(timing.start / TICK_SECONDS), int(timing.end / TICK_SECONDS) + 1) % TICKS
            kernels[f"{timing.kernel} {timing.schedule}"] += counts[ticks].sum(0) * LINE_MIB
            counts[ticks] = 0
        print("{}: {:.1f} MiB read, {:.1f} taken".format(case.name, *sum(kernels.values())), flush=True)
        for name, (read, taken) in sorted(kernels.items(), key=lambda item: -item[1].sum())[: arguments.kernels]:
            print(f"{read:8.1f} {taken:6.1f}  {name}")


if __name__ == "__main__":
    main()
