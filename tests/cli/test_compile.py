"""`tfl compile`, and `tfl show --emit`."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import SAMPLES, assert_close, program, tfl_process

STRICT = ["-O2", "-march=native", "-Wall", "-Wextra", "-Werror"]
BUILDS = {
    "gcc": (["gcc", *STRICT], "native", []),
    "clang": (["clang", *STRICT], "native", []),
    "address": (
        ["gcc", "-O1", "-march=native", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
        "native",
        [],
    ),
    # ThreadSanitizer needs addresses that are not randomized as widely as recent kernels do.
    "thread": (["gcc", "-O1", "-march=native", "-fsanitize=thread"], "native", ["setarch", "-R"]),
    "arm": (["aarch64-linux-gnu-gcc", "-O2", "-Wall", "-Werror", "-static"], "neon", ["qemu-aarch64"]),
    "plain": (["gcc", "-O1", "-std=c11", "-Wall", "-Werror", "-DTFL_NO_THREADS"], "none", []),
    "quick": (["gcc", "-O0", "-Wall", "-Werror", "-fsanitize=address"], "none", []),
}
AWKWARD = """
blocks:
  cell(state, row):
    return: tanh(dense(row, 37) + state)
nodes:
  image: placeholder(float32, [batch, 21, 23, 3])
  ids: placeholder(int32, [batch, time])
  features: flatten(max_pool(relu(conv(image, 19, 3)), 3, 2, SAME))
  memory: scan(cell, transpose(embedding(ids, 50, 7), [1, 0, 2]), dense(features, 37))
  shares: softmax(dense(memory[-1], 1001))
  large: cast(sqrt(abs(memory)), float16) > 0.5
outputs: [shares, large]
"""
_random = np.random.default_rng(0)


def built(tfl, build, *arguments, **options):
    """Gives a function that runs the model's program."""
    (compiler, *flags), target, prefix = BUILDS[build]
    compiler, prefix = program(compiler), [program(word) if i == 0 else word for i, word in enumerate(prefix)]
    report = tfl("compile", *arguments, "-o", "model.c", "--main", "--target", target, "--json", **options).json
    done = subprocess.run(
        [compiler, *flags, "model.c", "-o", "model", "-lm", "-lpthread"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")

    def run(*words):
        return subprocess.run([*prefix, "./model", *words], capture_output=True, text=True, timeout=300)

    run.report = report
    return run


def assert_matches_run(tfl, model, inputs, *arguments):
    for name, array in inputs.items():
        np.save(f"{name}.npy", array)
    names = [output["name"] for output in model.report["outputs"]]
    done = model("--threads", "3", *(f"{name}.npy" for name in inputs), *(f"out-{name}.npy" for name in names))
    assert (done.returncode, done.stderr) == (0, "")
    feeds = [word for name in inputs for word in ("--feed", f"{name}=@{name}.npy")]
    assert tfl("run", *arguments, *feeds, "--device", "numpy", "-o", "expected.npz").code == 0
    for name in names:
        assert_close(np.load(f"out-{name}.npy"), np.load("expected.npz")[name], 1e-4)


@pytest.mark.parametrize(
    "build", ["gcc", "clang", "arm", "thread", *(pytest.param(b, marks=pytest.mark.slow) for b in ("address", "plain"))]
)
def test_a_model_builds_cleanly_and_matches_run(tfl, build):
    is_fixed = build in ("clang", "thread")
    model = built(
        tfl, build, "g.yaml", *["--dim", "batch=13", "--dim", "time=5"] * is_fixed, "--threads", 5, graph=AWKWARD
    )
    assert model.report["inputs"][1]["shape"] == ([13, 5] if is_fixed else ["batch", "time"])
    for batch, time in [(13, 5)] if is_fixed else [(13, 5), (1, 1), (2, 35)]:
        inputs = {"image": _random.normal(size=(batch, 21, 23, 3)), "ids": _random.integers(0, 50, (batch, time))}
        assert_matches_run(tfl, model, inputs, "g.yaml")


@pytest.mark.parametrize("build", ["address", pytest.param("thread", marks=pytest.mark.slow)])
def test_open_heights_and_widths_and_their_limits(tfl, build):
    graph = """
    nodes:
      image: placeholder(float32, [1, null, width, 3])
      features: conv(relu(conv(image, 16, 3, 2, VALID)), 5, 3)
      shares: softmax(transpose(features[0], [0, 2, 1]) @ features[0] / 9) @ transpose(features[0], [0, 2, 1])
      row: gather(shares, cast(image[0, 2, 2, 0], int32))
    outputs: [shares, row]
    """
    model = built(tfl, build, "g.yaml", "--threads", 3, graph=graph)
    assert model.report["inputs"][0]["shape"] == [1, "image_1", "width", 3]
    assert model.report["sizes"] == "image_1 of 3 or more and width of 3 or more"
    for shape in [(3, 3), (40, 71), (9, 34)]:
        assert_matches_run(tfl, model, {"image": _random.random((1, *shape, 3))}, "g.yaml")
    for shape, says in [
        ((2, 9), "image_1 of 3 or more"),
        ((0, 9), "width of 3 or more"),
        ((9, 9), "index 7 is out of range [0, 4)"),
    ]:
        np.save("in.npy", np.full((1, *shape, 3), 7))
        assert says in model("in.npy", "a.npy", "b.npy").stderr


@pytest.mark.slow
@pytest.mark.parametrize("build", [build for build in BUILDS if build != "quick"])
@pytest.mark.parametrize(
    ("sample", "name", "shape", "fetches"),
    [
        ("digits", "image", (32, 8, 8, 1), ["logits"]),
        ("lstm", "text", (16, 8), ["logits", "written"]),
        ("transformer", "passage", (16, 96), ["logits", "written"]),
    ],
)
def test_trained_samples(tfl, build, sample, name, shape, fetches):
    assert tfl("train", SAMPLES / f"{sample}.yaml", "--steps", 30, "--out", "run", "--device", "cpu").code == 0
    arguments = [SAMPLES / f"{sample}.yaml", "--restore", "run", *(word for f in fetches for word in ("--fetch", f))]
    assert_matches_run(tfl, built(tfl, build, *arguments), {name: _random.integers(0, 17, shape)}, *arguments)


def test_the_program_names_what_is_wrong_with_its_files(tfl):
    graph = "nodes:\n  ids: placeholder(int16, [2, 3])\n  y: embedding(ids, 1000, 20)\noutputs: [y]"
    model, ids = built(tfl, "address", "g.yaml", graph=graph), np.arange(6).reshape(2, 3)
    for spelled in (ids.astype(">i2"), np.asfortranarray(ids, np.float16), ids.astype(np.uint8)[None, :, None]):
        assert_matches_run(tfl, model, {"ids": spelled}, "g.yaml")

    def complaint(array, cut=0):
        np.save("in.npy", array)
        Path("in.npy").write_bytes(Path("in.npy").read_bytes()[: -cut or None])
        done = model("in.npy", "out.npy")
        assert done.returncode == 1 and not Path("out.npy").exists()
        return done.stderr

    assert "y: index -4 is out of range [0, 1000)" in complaint(ids - 4 * (ids == 0))
    assert "ids must have the shape [2, 3], and in.npy has [3, 2]" in complaint(ids.T)
    assert "cannot hold the 0.5" in complaint(ids / 2) and "cannot hold the 32768" in complaint(ids + 32763)
    assert "cut short" in complaint(ids, 1) and "damaged" in complaint(ids, 100)
    assert "does not hold real numbers" in complaint(ids.astype(str))
    weights = Path("model.weights").read_bytes()
    for damaged in (
        weights[:-1],
        weights + b"\0",
        weights[:4000] + weights[4004:4008] + weights[4000:4004] + weights[4008:],
    ):
        Path("model.weights").write_bytes(damaged)
        assert "model.weights: the file of weights is damaged" in complaint(ids)
    Path("model.weights").unlink()
    assert "cannot be opened" in complaint(ids)
    assert model("in.npy").returncode == 2 and "input  ids: int16 [2, 3]" in model("--help").stdout


CALLER = r"""
#include <stdio.h>
#include "2 fast.h"
int main() {
  model_2_fast_session *session;
  char text[100];
  if (model_2_fast_open(&session, NULL, 0)) return 1;
  const float amounts[] = {2, -1, 3};
  for (int i = 0; i < 3; i++) {
    float total;
    int32_t seven;
    int64_t step;
    model_2_fast_status status = model_2_fast_run(session, amounts + i, &total, &seven, &step);
    if (status) printf("%s\n", model_2_fast_explain(session, status, text, sizeof text));
    else printf("%g %d %d\n", total, (int)seven, (int)step);
  }
  model_2_fast_close(session);
  puts(model_2_fast_inputs[0].name);
}
"""


def test_variables_last_between_runs_and_text_stays_text(tfl):
    graph = r"""
    nodes:
      "a */ \"??/ é": placeholder(float32, [])
      amount: node('a */ "??/ é')
      total: variable(10.0)
      positive: assert_that(amount > 0, '%s \\ "no" */')
      sum: assign_add(total, amount, after=[positive])
      seven: 7
      step: cast(global_step(), int64)
    outputs: [sum, seven, step]
    """
    assert tfl("compile", "g.yaml", "-o", "2 fast.c", "--json", graph=graph).json["weights"] is None
    Path("caller.cpp").write_text(CALLER)
    subprocess.run([program("gcc"), *STRICT, "-trigraphs", "2 fast.c", "caller.cpp", "-lm", "-lpthread"], check=True)
    lines = subprocess.check_output(["./a.out"], text=True).splitlines()
    assert lines[::2] == ["12 7 0", "15 7 1"] and lines[3] == 'a */ "??/ é'
    assert lines[1].startswith("positive: ") and lines[1].endswith('%s \\ "no" */')


def test_short_and_empty_inputs_get_code_of_their_own(tfl):
    graph = """
    nodes:
      x: placeholder(float32, [batch, time])
      head: softmax(x[:, :64])
      tail: x[:, 5:] * 2
      last: pad(x[:, -8:], [[0, 0], [0, maximum(8 - shape(x)[1], 0)]]) @ variable(random_normal([8, 3]))
    outputs: [head, tail, last]
    """
    model = built(tfl, "quick", "g.yaml", graph=graph)
    assert model.report["sizes"] is None and model.report["outputs"][0]["shape"] == ["batch", "64 or time"]
    for shape in [(2, 100), (1, 64), (3, 63), (2, 8), (2, 5), (1, 1), (0, 70), (0, 3), (2, 0)]:
        assert_matches_run(tfl, model, {"x": _random.normal(size=shape)}, "g.yaml")


SWITCHER = r"""
#include <stdio.h>
#include "model.h"
int main(void) {
  model_session *session;
  const float x[9] = {1, 2, 3, 4, 5, 6, 7, 8, 9};
  const int64_t lengths[] = {9, 2, 0, 5, 5, 1};
  float total;
  if (model_open(&session, NULL, 1, 9)) return 1;
  for (int i = 0; i < 6 && !model_run(session, lengths[i], x, &total); i++) printf("%g ", total);
  model_close(session);
}
"""


def test_variables_last_while_the_sizes_move_between_variants(tfl):
    graph = """
    nodes:
      x: placeholder(float32, [time])
      padded: cumsum(pad(x[:4], [[0, maximum(400 - 40 * shape(x)[0], 0)]]))
      total: assign_add(variable(100.0), padded[-1] + reduce_sum(variable(100.0)) - 100)
    outputs: [total]
    """
    assert tfl("compile", "g.yaml", "-o", "model.c", "--target", "none", graph=graph).code == 0
    Path("caller.c").write_text(SWITCHER)
    subprocess.run([program("gcc"), *BUILDS["quick"][0][1:], "model.c", "caller.c", "-lm", "-lpthread"], check=True)
    assert subprocess.check_output(["./a.out"], text=True).split() == ["110", "113", "113", "123", "133", "134"]


@pytest.mark.parametrize(
    ("expression", "says"),
    [
        ("x[7]", "it needs time of 8 or more"),
        ("x + ones([500])[: shape(x)[0]]", "it needs time from 1 to 500"),
        ("reshape(x, [-1, 4])", "4 * (time // 4) == 0"),
        ("unstack(x)[0]", "fixes time at 32"),
        ("squeeze(x)", "refuses some sizes that `tfl run` takes"),
    ],
)
def test_a_bound_is_stated_when_the_model_is_compiled(tfl, expression, says):
    graph = f"nodes:\n  x: placeholder(float32, [time])\n  y: '{expression}'"
    assert says in tfl("compile", "g.yaml", "-o", "model.c", graph=graph).err


def test_all_that_only_numpy_has_is_refused_at_once(tfl):
    graph = "nodes:\n  x: placeholder(float32, [3, 3])\n  a: sort(x)\n  b: as_string(x)\n  c: cholesky(x)"
    outcome = tfl("compile", "g.yaml", "-o", "model.c", graph=graph)
    assert outcome.code == 1 and all(words in outcome.err for words in ("sort (a)", "strings (b)", "cholesky (c)"))
    assert not list(Path().glob("model.*"))


def test_a_feed_is_fixed_and_any_node_can_be_an_input(tfl):
    graph = "nodes:\n  n: placeholder(int32, [])\n  rate: placeholder(float32, [], default=2)\n  y: ones([n]) * rate"
    assert "fix it with --feed n=VALUE" in tfl("compile", "g.yaml", "-o", "model.c", graph=graph).err
    model = built(tfl, "gcc", "g.yaml", "--feed", "n=3", "--input", "rate")
    assert_matches_run(tfl, model, {"rate": np.array(5.0)}, "g.yaml", "--feed", "n=3")


@pytest.mark.parametrize("train", [[], ["--train"]])
@pytest.mark.parametrize(
    "sample", ["digits", "conjugate_gradient", pytest.param("transformer", marks=pytest.mark.slow)]
)
def test_every_stage_prints(tfl, sample, train):
    if train and sample == "conjugate_gradient":
        assert tfl("show", SAMPLES / f"{sample}.yaml", "--emit", "loops", *train).code == 1
        return
    flags = ["show", SAMPLES / f"{sample}.yaml", *train, *(["--fetch", "logits"] * (sample == "transformer")), "--emit"]
    assert "dot(" in tfl(*flags, "program").out and "sum(" in tfl(*flags, "loops").out
    if sample == "digits":
        Path("kernels.c").write_text(tfl(*flags, "source").out)
        subprocess.run([program("gcc"), "-fsyntax-only", "kernels.c"], check=True)


def test_c_is_written_on_a_machine_without_a_compiler(folder):
    outcome = tfl_process("compile", SAMPLES / "iris.yaml", "-o", "m.c", env={"CC": "no-such-compiler"})
    assert outcome.code == 0 and "which is a guess" in outcome.err and (folder / "m.h").exists()
