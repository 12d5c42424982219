"""What tfl costs apart from a step's own time: starting, compiling, large graphs, memory and the training loop.

python tests/benchmarks/overheads.py [NAME ...]
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cases import HERE, WORKLOADS
from hardware import print_devices

TFL = [str(Path(sys.executable).with_name("tfl"))]
SAMPLES = HERE.parents[1] / "samples"
FASHION = Path("/usr/share/datasets/fashion-mnist")


def timed(*command, env=None):
    """Seconds, peak resident MiB and standard output."""
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env={**os.environ, **(env or {})}
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def start_up():
    Path("tiny.yaml").write_text("nodes: {a: 1, b: 2, c: a + b}")
    commands = ([*TFL, "run", "tiny.yaml"], [sys.executable, "-c", "import numpy, yaml, click"])
    ours, imports = np.min([[timed(*command)[0] for command in commands] for _ in range(15)], axis=0)
    print(f"three nodes: {ours:.3f} s, which is {ours / imports:.2f} times importing numpy, yaml and click")


def chains():
    for count in (10_000, 100_000):
        lines = [f"  n{i}: {'n{} * 0.5 + x' if i % 2 else 'tanh(n{})'}\n".format(i - 1) for i in range(1, count)]
        Path(f"{count}.yaml").write_text(
            "nodes:\n  x: placeholder(float32, [4], default=1)\n  n0: x\n" + "".join(lines)
        )
    for command in ("validate", "run", "optimize"):
        (short, _, _), (long, memory, _) = (
            min(timed(*TFL, command, f"{count}.yaml") for _ in range(2)) for count in (10_000, 100_000)
        )
        print(
            f"{command}, chain of 100,000: {long:.1f} s, {memory:.0f} MiB, {long / short:.1f} times a chain of 10,000"
        )


def first_steps():
    """The whole command, which runs five more steps after the first."""
    for model in WORKLOADS:
        command = [
            *TFL,
            "bench",
            HERE / f"graphs/{model}.yaml",
            "--train",
            "--device",
            "cpu",
            "--seconds",
            0,
            "--json",
        ]
        (cold, _, _), (warm, _, output) = (timed(*command, env={"TFL_CACHE_DIR": f"cache-{model}"}) for _ in range(2))
        later = 5 * json.loads(output)["results"][0]["min_ms"] / 1e3
        print(
            f"{model}, to the end of the first step: {cold - later:.2f} s with "
            f"an empty cache, {warm - later:.2f} s with a warm one"
        )


def _training_start(graph, cache, *flags):
    """Seconds until `train --steps 1` reports its step, and until it has saved and ended."""
    with tempfile.TemporaryDirectory(dir=".") as out:
        command = [*TFL, "train", graph, "--data", "bytes=ids.npy", "--data", "label=ids.npy", "--steps", "1", *flags]
        start = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--device", "cpu", "--out", out],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "TFL_CACHE_DIR": str(cache)},
        )
        first = next(time.perf_counter() for line in process.stderr if line.startswith(b"step 1/1"))
        process.communicate()
        assert process.returncode == 0, command
        return first - start, time.perf_counter() - start


def depth(rounds=2):
    """How the start of training grows with the number of layers."""
    np.save("ids.npy", np.random.default_rng(0).integers(0, 256, (64, 128), np.int32))
    text, times = (HERE / "graphs/gpt.yaml").read_text(), []
    for _, layers in itertools.product(range(rounds), (4, 40)):
        Path("deep.yaml").write_text(text.replace("repeat(layer, 4,", f"repeat(layer, {layers},"))
        with tempfile.TemporaryDirectory(dir=".") as cache:
            times += [_training_start("deep.yaml", cache, *flags) for flags in ([], [], ["--learning-rate", "0.002"])]
    shallow, deep = np.reshape(times, (rounds, 2, 3, 2)).min(0)
    for name, few, many in zip(("an empty cache", "a warm cache", "a new learning rate"), shallow, deep, strict=True):
        for i, end in enumerate(("the first step", "the whole command")):
            print(
                f"{name}, {end}: {few[i]:.2f} s for 4 layers, {many[i]:.2f} s for 40, or {many[i] / few[i]:.2f} times"
            )


def step_memory():
    for model in ("resnet", "gpt"):
        peaks = [
            timed(sys.executable, __file__, "--memory", name, model)[2].decode().strip()
            for name in ("tfl", "tfl", "torch")
        ]
        print(f"{model}, peak resident memory above start-up: tfl {peaks[1]} MiB, PyTorch {peaks[2]} MiB")


def _memory_of(name, model):
    from cases import Case, Tfl, all_cases
    from peers import Torch

    from tfl.devices.discovery import Machine

    def resident(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    case = next(case for case in all_cases() if case.name == f"{model} train")
    if name == "torch":
        Tfl().step(case)  # For the weights and inputs.
        framework = Torch()
        framework.t.optim.Adam([framework.t.zeros(1, requires_grad=True)])  # Its imports belong to start-up.
    else:
        framework = Tfl()
        framework.step(Case("imports", "ops", 'nodes: {a: "placeholder(float32, [1])"}'))()  # Likewise, on numpy.
        Machine("cpu")
    Path("/proc/self/clear_refs").write_text("5")
    before, step = resident("VmRSS"), framework.step(case)
    case.weights = {}  # The benchmark's own copy, which is no part of either framework.
    for _ in range(10):
        step()
    print(round(resident("VmHWM") - before))


def epoch():
    graph, ratios = SAMPLES / "lenet.yaml", []
    for run in range(3):
        step = json.loads(timed(*TFL, "bench", graph, "--train", "--device", "cpu", "--json", "--seconds", 4)[2])[
            "results"
        ][0]
        flags = ["--data-dir", FASHION, "--epochs", 1, "--device", "cpu", "--json", "--out", f"epoch-{run}"]
        ratios.append(json.loads(timed(*TFL, "train", graph, *flags)[2])["examples_per_s"] * step["median_ms"] / 64e3)
    print(f"a LeNet epoch runs at {', '.join(f'{ratio:.0%}' for ratio in ratios)} of the rate that bench --train gives")


def long_runs():
    """Private memory, sampled while training on a 4 GB file."""
    source = np.lib.format.open_memmap("x.npy", "w+", np.float32, (1_000_000, 1000))
    for start in range(0, len(source), 10_000):
        source[start : start + 10_000] = start / len(source)
    del source
    graph = "nodes:\n  x: placeholder(float32, [batch, 1000])\n  loss: reduce_mean(square(dense(x, 8) - 1))\n"
    Path("big.yaml").write_text(graph + "train: {loss: loss, optimizer: adam, batch_size: 64, data: {x: x.npy}}")
    for device in ("numpy", "cpu"):
        process = subprocess.Popen(
            [*TFL, "train", "big.yaml", "--device", device, "--out", device],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        log, samples = Path(device, "metrics.jsonl"), []
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if "RssAnon" in status and log.exists() and 1000 < (steps := log.read_bytes().count(b"\n")) < 15_000:
                samples.append((steps, int(status.split("RssAnon:")[1].split()[0]) / 1024))
            time.sleep(0.05)
        print(
            f"4 GB source on {device}: "
            + ", ".join(f"{mib:.1f} MiB private at step {steps}" for steps, mib in (samples[0], samples[-1]))
        )


def sorting():
    """Why sorting stays on numpy: the usual sort for OpenCL, a bitonic network, beside numpy's stable argsort."""
    from tfl.devices.opencl.driver import cl, list_devices

    context = cl.Context(list_devices()[:1])
    queue = cl.CommandQueue(context)
    kernel = cl.Program(context, """kernel void exchange(global float *keys, global int *order, int run, int gap) {
        int i = get_global_id(0) / gap * gap * 2 + get_global_id(0) % gap, j = i + gap;
        float a = keys[i], b = keys[j]; int p = order[i], q = order[j];
        if ((a > b || (a == b && p > q)) == ((i & run) == 0)) { keys[i] = b; keys[j] = a; order[i] = q; order[j] = p; }
    }""").build().exchange  # fmt: skip
    for bits in (10, 20):
        values, ours, theirs = np.random.default_rng(0).random(2**bits, np.float32), [], []
        for _ in range(4):
            start = time.perf_counter()
            buffers = [
                cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a)
                for a in (values, np.arange(2**bits, dtype=np.int32))
            ]
            for run, gap in ((n, gap) for n in range(1, bits + 1) for gap in reversed(range(n))):
                kernel(queue, (2 ** (bits - 1),), None, *buffers, np.int32(2**run), np.int32(2**gap))
            cl.enqueue_copy(queue, order := np.empty(2**bits, np.int32), buffers[1])
            middle, expected = time.perf_counter(), np.argsort(values, kind="stable")
            theirs.append(middle - start), ours.append(time.perf_counter() - middle)
        np.testing.assert_array_equal(order, expected)
        print(f"sorting {2**bits:,}: numpy {min(ours) * 1e3:.2f} ms, a bitonic network {min(theirs) * 1e3:.2f} ms")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--memory"]:
        sys.exit(_memory_of(*sys.argv[2:]))
    print_devices("cpu", "auto")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for measure in (start_up, chains, first_steps, depth, step_memory, epoch, long_runs, sorting):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure()
