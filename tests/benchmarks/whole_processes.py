"""Times whole processes, from start to answer, beside onnxruntime's, with an empty cache and with a warm one.

    python tests/benchmarks/whole_processes.py
    python tests/benchmarks/whole_processes.py --graph "decoder.yaml --feed token=[5]" --other "old/bin/tfl run"

Each ratio is tfl's figure over the other's, so below 1 is better. It needs onnxruntime, and huggingface_hub unless
--minilm names the model's file.
"""

import argparse
import multiprocessing
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hardware import print_devices

TFL = [sys.executable, "-P", "-m", "tfl.cli"]
REPEATS = 5  # Of a short process, whose median counts.
# Each program runs MODEL on every file of feeds, and saves a part of each result.
LOOP = """
parts = [run(dict(np.load(name))).ravel()[:100].copy() for name in sys.argv[2:]]
np.save("out.npy", np.concatenate(parts))
"""
PROGRAMS = {
    "onnxruntime": "import sys, numpy as np, onnxruntime\nsession = onnxruntime.InferenceSession(sys.argv[1])\n"
    "run = lambda feeds: session.run(None, feeds)[0]" + LOOP,
    "tfl.api": "import sys, numpy as np\nfrom tfl import api\nsession = api.load(sys.argv[1])\n"
    "run = lambda feeds: session.run(feeds)[session.outputs[0]]" + LOOP,
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def make_files(minilm):
    """The jobs `even` and `odd` have no size in common."""
    sys.path.append(str(Path(__file__).parents[1]))
    import onnx

    from support import onnx_models

    os.symlink(minilm or onnx_models.minilm()[0], "minilm.onnx")
    onnx.save(resnet := onnx_models.with_random_weights("resnet50"), "resnet.onnx")
    image = resnet.graph.input[0]
    for axis, name in zip(image.type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
        axis.dim_param = name
    pool = next(node for node in resnet.graph.node if node.op_type == "AveragePool")
    pool.CopyFrom(onnx.helper.make_node("GlobalAveragePool", pool.input, pool.output))
    onnx.save(resnet, "open-resnet.onnx")

    random = np.random.default_rng(0)
    np.savez("image.npz", **{image.name: random.random((1, 3, 224, 224), np.float32)})
    for odd, job in enumerate(("even", "odd")):
        for i, length in enumerate(2 * random.integers(2, 81, 300) - odd):
            ids = random.integers(1000, 30_000, (1, length))
            np.savez(f"text-{job}-{i}.npz", input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
        for i, size in enumerate(2 * random.integers(64, 160, (50, 2)) - odd):
            np.savez(f"image-{job}-{i}.npz", **{image.name: random.random((1, 3, *size), np.float32)})


def measure(command, cache, repeats=1):
    # An installed package has its bytecode, as onnxruntime does.
    env = os.environ | {"TFL_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": "bytecode"}
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        assert process.returncode == 0, f"{command[:6]} failed"
        costs.append(
            Cost(time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
        )
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def program(name, model, feeds):
    return [sys.executable, "-c", PROGRAMS[name], model, *feeds]


def report(name, ours, theirs):
    times = f"{ours.seconds:7.2f} {theirs.seconds:7.2f} {ours.seconds / theirs.seconds:6.2f}"
    memories = f"{ours.megabytes:7.0f} {theirs.megabytes:7.0f} {ours.megabytes / theirs.megabytes:6.2f}"
    print(f"{name:44} {times} {memories}", flush=True)


def beside_onnxruntime(name, command, model, feeds, cache, repeats=1):
    theirs, expected = measure(program("onnxruntime", model, feeds), cache, repeats), np.load("out.npy")
    os.remove("out.npy")
    report(name, measure(command, cache, repeats), theirs)
    np.testing.assert_allclose(np.load("out.npy").ravel()[: expected.size], expected, rtol=1e-2, atol=1e-4)


def many_sizes(name, model, kind, count):
    for job, state in (("even", "empty"), ("odd", "warm")):
        feeds = [f"{kind}-{job}-{i}.npz" for i in range(count)]
        beside_onnxruntime(f"{name}, {state} cache", program("tfl.api", model, feeds), model, feeds, f"cache-{kind}")


def one_answer(name, model, earlier, feed):
    """The cache is warm from the same command on an `earlier` input."""
    commands = {
        "tfl run": lambda feed: [*TFL, "run", model, "--feed", feed, "-o", "out.npy"],
        "tfl.api": lambda feed: program("tfl.api", model, [feed]),
    }
    for way, command in commands.items():
        measure(command(earlier), cache := f"cache-{model}-{way}")
        beside_onnxruntime(f"{name}, {way}, warm cache", command(feed), model, [feed], cache, REPEATS)


def first_answer(arguments, other):
    for state in ("empty", "warm"):
        theirs = measure([*other, *arguments], "cache-other")
        report(f"{Path(arguments[0]).name}, {state} cache", measure([*TFL, "run", *arguments], "cache-graph"), theirs)


def absolute(words):
    return [os.path.abspath(word) if os.path.isfile(word) else word for word in shlex.split(words)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minilm", type=os.path.abspath, help="all-MiniLM-L6-v2's model.onnx")
    parser.add_argument("--graph", type=absolute, help="arguments of `tfl run`, to time beside --other")
    parser.add_argument("--other", type=absolute, help="another installation's `tfl run`, with any options")
    options = parser.parse_args()
    if bool(options.graph) != bool(options.other):
        parser.error("--graph and --other go together")
    print_devices()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # Apart, since a child's peak memory starts at its parent's.
        maker = multiprocessing.get_context("fork").Process(target=make_files, args=[options.minilm])
        maker.start()
        maker.join()
        assert maker.exitcode == 0
        for command in (program(name, "minilm.onnx", ["text-even-0.npz"]) for name in PROGRAMS):
            measure(command, "cache-for-bytecode")
        measure([*TFL, "run", "resnet.onnx", "--feed", "image.npz", "--device", "cpu"], "cache-for-bytecode")
        print(f"{'':44} {'tfl s':>7} {'other':>7} {'ratio':>6} {'tfl MB':>7} {'other':>7} {'ratio':>6}")
        many_sizes("MiniLM, 300 texts", "minilm.onnx", "text", 300)
        many_sizes("ResNet-50, 50 sizes", "open-resnet.onnx", "image", 50)
        one_answer("MiniLM, one text", "minilm.onnx", "text-even-0.npz", "text-odd-0.npz")
        one_answer("ResNet-50, one image", "resnet.onnx", "image.npz", "image.npz")
        if options.graph:
            first_answer(options.graph, options.other)


if __name__ == "__main__":
    main()
