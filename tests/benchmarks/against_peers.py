"""Times tfl beside PyTorch, JAX, TensorFlow and onnxruntime, in one run on the same cores.

    python tests/benchmarks/against_peers.py [--peers torch,jax] [--rounds N] [NAME ...]

Each framework has a process of its own, and they take turns, so that a slow spell of the machine falls on all alike.
A time is the best of the rounds' medians. tfl's results must match PyTorch's before anything is timed.
For the imported models, onnxruntime is both that reference and the only rival.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time
import warnings

import numpy as np
from cases import Tfl, all_cases
from peers import PEERS

RIVALS = ("torch", "jax", "tensorflow", "tf-xla")  # The ratio is against the fastest of these.
ROUND_SECONDS = 0.25
SETTLE_SECONDS = 0.03  # Thread pools spin for a while after their last job.


def serve(name, pipe):
    warnings.simplefilter("ignore")
    framework, step = Tfl() if name == "tfl" else PEERS[name](), None
    while True:
        try:
            request, case = pipe.recv()
        except EOFError:
            return
        if request == "time":
            times, end = [], time.perf_counter() + ROUND_SECONDS
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                step()
                times.append(time.perf_counter() - start)
            pipe.send(statistics.median(times))
        else:
            step = None  # Frees the last case first.
            step = framework.step(case, exact=request == "check")
            pipe.send((case if name == "tfl" else None, [np.array(step()) for _ in range(3)]))


class Worker:
    def __init__(self, name):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(name, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, request, case=None):
        time.sleep(SETTLE_SECONDS)
        self.pipe.send((request, case))
        return self.pipe.recv()


def measure(case, workers, rounds):
    case, ours = workers["tfl"].ask("prepare", case)
    reference = "onnxruntime" if case.onnx else "torch"
    for mine, theirs in zip(ours, workers[reference].ask("check", case)[1], strict=True):
        np.testing.assert_allclose(
            mine, theirs, atol=(1e-2 if case.training else 1e-4) * np.abs(theirs).max(), err_msg=case.name
        )
    names = [
        name
        for name in workers
        if name in ("tfl", reference) or (case.group == "workloads" and (name in RIVALS or not case.training))
    ]
    for name in names[1:]:
        workers[name].ask("prepare", case)
    medians = [[workers[name].ask("time") for name in names] for _ in range(rounds)]
    return dict(zip(names, np.min(medians, axis=0) * 1e3, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="*", help="cases whose name or group (workloads, large, imported, ops) holds one"
    )
    parser.add_argument("--peers", default=",".join(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    workers = {name: Worker(name) for name in dict.fromkeys(["tfl", "torch", *arguments.peers.split(",")])}
    print(f"| ms | {' | '.join(workers)} | speed |\n|---|{'--:|' * (len(workers) + 1)}")
    speeds = []
    for case in all_cases():
        if not arguments.names or any(name in f"{case.name} {case.group}" for name in arguments.names):
            if case.group == "imported" and "onnxruntime" not in workers:
                continue
            times = measure(case, workers, arguments.rounds)
            speed = min([times[name] for name in RIVALS if name in times] or [times["onnxruntime"]]) / times["tfl"]
            speeds += [speed] if case.group == "workloads" else []
            cells = [
                f"{times[name]:.3g}" if times.get(name, 1e3) < 1e3 else f"{times[name]:.0f}" if name in times else ""
                for name in workers
            ]
            print(f"| {case.name} | {' | '.join(cells)} | {speed:.2f} |", flush=True)
    with contextlib.suppress(statistics.StatisticsError):
        print(f"\nGeometric mean over the workloads: {statistics.geometric_mean(speeds):.2f}; least: {min(speeds):.2f}")


if __name__ == "__main__":
    main()
