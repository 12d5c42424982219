"""Fuzzes for a given time, under a cap of 2 GB, and keeps the files of each new kind of fault."""

import argparse
import gc
import itertools
import resource
import shlex
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from fuzzing import READERS
from fuzzing.cases import make_case, try_case, write_files

parser = argparse.ArgumentParser("python -m fuzzing", description=__doc__)
parser.add_argument("readers", nargs="*", metavar="READER", help=", ".join(READERS))
parser.add_argument("--minutes", type=float, default=10, help="for each reader")
parser.add_argument("--first", type=int, default=1_000_000, help="the first case's seed")
parser.add_argument("--keep", type=Path, default=Path("build/fuzzing"), help="where faulty cases go")
options = parser.parse_args()
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))

faults = set()
for reader in options.readers or READERS:
    end, used, counts = time.monotonic() + 60 * options.minutes, time.process_time(), Counter()
    for seed in itertools.takewhile(lambda _, end=end: time.monotonic() < end, itertools.count(options.first)):
        case = make_case(READERS[reader], seed)
        with tempfile.TemporaryDirectory() as folder:
            verdict, fault = try_case(case, Path(folder), seconds=10)
        counts[verdict] += 1
        if seed % 500 == 0:
            gc.collect()  # Each training case resets the counts that would start a full collection.
        if fault and fault.place not in faults:
            faults.add(fault.place)
            write_files(case, kept := options.keep / f"{reader}-{seed}")
            print(f"{fault.place}: {fault.message[:200]}\n  cd {kept}; tfl {shlex.join(case.command)}", flush=True)
    minutes = f"{options.minutes:g} minutes ({(time.process_time() - used) / 60:.1f} on the processor)"
    print(f"{reader}: {counts.total():,} cases in {minutes}: {dict(counts)}", flush=True)
sys.exit(bool(faults))
