"""Times tfl beside PyTorch, JAX, TensorFlow, onnxruntime and OpenVINO, in one run on the same cores.

    python tests/benchmarks/against_peers.py [--peers torch,jax] [--precision bfloat16] [--rounds N] [NAME ...]

Each framework has a process of its own, and they take turns, so that a slow spell of the machine falls on all alike.
A time is the best of the rounds' medians. tfl's results must match PyTorch's before anything is timed.
For the imported models, onnxruntime is that reference, and it and OpenVINO are the rivals.
With `--precision bfloat16`, PyTorch under autocast is one more rival.
"""

import argparse
import multiprocessing
import os
import statistics
import time
import warnings

import numpy as np
from cases import Tfl, all_cases
from hardware import print_devices
from peers import PEERS

RIVALS = ("torch", "autocast", "jax", "tensorflow", "tf-xla")  # The ratio is against the fastest of these.
RUNTIMES = ("onnxruntime", "openvino")  # The rivals for an imported model.
TAKING_PART = {"workloads": (*RIVALS, "onnxruntime"), "imported": RUNTIMES}  # Beside the reference.
ROUND_SECONDS = 0.25
SETTLE_SECONDS = 0.03  # Thread pools spin for a while after their last job.


def serve(name, precision, pipe):
    warnings.simplefilter("ignore")
    framework, step = Tfl("cpu", precision) if name == "tfl" else PEERS[name](), None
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
    def __init__(self, name, precision):
        self.pipe, theirs = multiprocessing.Pipe()
        spawn = multiprocessing.get_context("spawn")
        self.process = spawn.Process(target=serve, args=(name, precision, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, request, case=None):
        time.sleep(SETTLE_SECONDS)
        self.pipe.send((request, case))
        return self.pipe.recv()


def measure(case, workers, rounds, precision):
    case, ours = workers["tfl"].ask("prepare", case)
    reference = "onnxruntime" if case.onnx else "torch"
    # Rounding to 8 bits turns a difference in the last place into a whole step.
    tolerance = (
        0.1 if case.group == "quantized" else 2e-2 if precision != "float32" else 1e-2 if case.training else 1e-4
    )
    for mine, theirs in zip(ours, workers[reference].ask("check", case)[1], strict=True):
        np.testing.assert_allclose(mine, theirs, atol=tolerance * np.abs(theirs).max(), err_msg=case.name)
    others = [name for name in TAKING_PART.get(case.group, ()) if name in RIVALS or not case.training]
    names = [name for name in workers if name in ("tfl", reference, *others)]
    for name in names[1:]:
        workers[name].ask("prepare", case)
    medians = [[workers[name].ask("time") for name in names] for _ in range(rounds)]
    return case.size, dict(zip(names, np.min(medians, axis=0) * 1e3, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="*", help="cases whose name or group (workloads, large, beyond, imported, ops) holds one"
    )
    parser.add_argument("--peers", default=",".join(name for name in PEERS if name != "autocast"))
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_devices("cpu")
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    names = ["tfl", "torch", *["autocast"] * (arguments.precision == "bfloat16"), *arguments.peers.split(",")]
    workers = {name: Worker(name, arguments.precision) for name in dict.fromkeys(names)}
    print(f"| ms | parameters | {' | '.join(workers)} | speed |\n|---|{'--:|' * (len(workers) + 2)}")
    speeds = {"workloads": [], "imported": []}
    for case in all_cases():
        if not arguments.names or any(name in f"{case.name} {case.group}" for name in arguments.names):
            if case.group in ("imported", "quantized") and "onnxruntime" not in workers:
                continue
            size, times = measure(case, workers, arguments.rounds, arguments.precision)
            speed = min(times[name] for name in (RUNTIMES if "onnx" in case.name else RIVALS) if name in times)
            speeds.get(case.group, []).append(speed := speed / times["tfl"])
            cells = [
                f"{times[name]:.3g}" if times.get(name, 1e3) < 1e3 else f"{times[name]:.0f}" if name in times else ""
                for name in workers
            ]
            print(f"| {case.name} | {size / 1e6:.1f} M | {' | '.join(cells)} | {speed:.2f} |", flush=True)
    for group, found in speeds.items():
        if found:
            print(f"\nGeometric mean over the {group}: {statistics.geometric_mean(found):.2f}; least: {min(found):.2f}")


if __name__ == "__main__":
    main()
