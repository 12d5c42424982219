import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from support import DEVICES, ROOT, TFL, tfl_process

GRAPH = """
nodes:
  x: placeholder(float32, [batch, 2])
  scale: 2
  y: x * scale
  total: reduce_sum(y)
  count: variable(0)
  tick: assign_add(count, 1)
outputs: [y, total]
"""
FEED = ("--feed", "x=[[1, 0.1], [nan, -inf]]")


def test_ways_to_print(tfl):
    assert (
        tfl("run", "g.yaml", "--json", *FEED, graph=GRAPH).out
        == '{"y": [[2.0, 0.2], ["nan", "-inf"]], "total": "nan"}\n'
    )
    assert tfl("run", "g.yaml", "--raw", *FEED).out == "2.0 0.2\nnan -inf\nnan\n"
    assert tfl("run", "-", "--feed", "x=[[1, 2]]", stdin=GRAPH).out == "y: float32 [1, 2] = [[2., 4.]]\ntotal = 6.0\n"


def test_every_way_to_feed(tfl):
    x = np.array([[1, 2], [3, 4]])
    np.save("x.npy", x)
    np.savez("all.npz", x=x)
    safetensors.numpy.save_file({"x": x}, "all.safetensors")
    Path("all.json").write_text('{"x": [[1, 2], [3, 4]]}')
    Path("x.csv").write_text("a,skip,b\n1,0,2\n3,0,4")
    feeds = [
        "x=@x.npy",
        "x=@all.npz:x",
        "all.npz",
        "all.safetensors",
        "all.json",
        "x=@{file: x.csv, columns: [a, b]}",
        "y=[[20, 0]]",
    ]
    for feed, stdin in [
        *((feed, "") for feed in feeds),
        ("x=@-", "1,2\n3,4"),
        ("x=@-", str(x.tolist())),
        ("x=@-", Path("x.npy").read_bytes()),
    ]:
        assert tfl("run", "g.yaml", "--json", "--fetch", "total", "--feed", feed, graph=GRAPH, stdin=stdin).json == {
            "total": 20
        }, feed


def test_feeding_or_setting_any_node(tfl):
    for flags in (["--feed", "scale=0.5"], ["--set", "scale=1 / 2"]):
        assert tfl("run", "g.yaml", "--json", "--feed", "x=[[1, 3]]", *flags, graph=GRAPH).json["total"] == 2
    layers = "nodes:\n  n: 2\n  out: repeat(square, n, 2)"
    assert tfl("run", "g.yaml", "--json", "--set", "n=3", graph=layers).json == {"out": 256}
    assert "--set n=" in tfl("run", "g.yaml", "--feed", "n=3").err


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--feed", "x=[1, 2]"], 1, "x has shape [batch, 2], and was fed [2]"),
        (["--feed", "x=[[1], [1, 2]]"], 1, "not equally long"),
        (["--feed", "x=data.npy"], 1, "@FILE"),
        (["--feed", "count=1.5"], 1, "cannot hold 1.5"),
        (["--feed", "xx=1"], 1, "did you mean x?"),
        (["--fetch", "totl"], 1, "did you mean total?"),
        (["--device", "cuda"], 1, "no device called cuda"),
        (["--device", "opencl:77"], 1, "opencl:77"),
        (["--feed", "x"], 2, "NAME=VALUE"),
        (["-o", "out.txt"], 2, ".npz"),
        (["--steps", "0"], 2, "--steps"),
        ([*FEED, "-o", "missing/out.npz"], 1, "cannot write"),
        ([*FEED, "-o", "out.npy"], 1, "holds one tensor"),
    ],
)
def test_mistakes(tfl, flags, code, message):
    outcome = tfl("run", "g.yaml", *flags, graph=GRAPH)
    assert (outcome.code, outcome.out) == (code, "") and message in outcome.err
    assert [path.name for path in Path().iterdir()] == ["g.yaml"]


def test_every_output_format(tfl):
    for name in ("o.npz", "o.safetensors", "o.json", "o.csv"):
        assert tfl("run", "g.yaml", "--feed", "x=[[1, 2], [3, 4]]", "-o", name, graph=GRAPH) == (0, "", "")
    tfl("run", "g.yaml", "--fetch", "tick", "--steps", 3, "-o", "o.npy")
    for found in (
        np.load("o.npz"),
        safetensors.numpy.load_file("o.safetensors"),
        json.loads(Path("o.json").read_text()),
    ):
        assert {name: np.asarray(found[name]).tolist() for name in found} == {"y": [[2, 4], [6, 8]], "total": 20}
    assert Path("o.csv").read_text() == "y_0,y_1,total\n2.0,4.0,20.0\n6.0,8.0,20.0\n"
    assert np.load("o.npy") == 3


def test_text_in_a_table_does_not_become_a_formula(tfl):
    tfl(
        "run",
        "g.yaml",
        "--feed",
        "s==1+1",
        "-o",
        "o.csv",
        graph="nodes:\n  s: placeholder(string, [])\n  '@t': s\n  n: -1",
    )
    assert Path("o.csv").read_text() == "'@t,n\n'=1+1,-1\n"


def test_steps_carry_and_until(tfl):
    graph = "nodes:\n  x: placeholder(float32, [])\n  half: x / 2\n  done: half < 1\noutputs: [half]"
    flags = ("run", "g.yaml", "--raw", "--feed", "x=8", "--carry", "x=half")
    assert tfl(*flags, "--until", "done", graph=graph).out.split() == ["4.0", "2.0", "1.0", "0.5"]
    assert tfl(*flags, "--until", "done", "--steps", 2).out.split() == ["4.0", "2.0"]
    assert "one boolean" in tfl(*flags, "--until", "half").err


def test_save_and_restore_go_on_exactly(tfl):
    graph = (
        "nodes:\n  w: variable(1.0)\n  name: variable('é')\n"
        "  step: minimize(square(w - random_normal([])), adam)\noutputs: [step, name]"
    )
    whole = tfl("run", "g.yaml", "--json", "--steps", 6, graph=graph).lines
    tfl("run", "g.yaml", "--steps", 3, "--save", "c.safetensors")
    assert tfl("run", "g.yaml", "--json", "--steps", 3, "--restore", "c.safetensors").lines == whole[3:]


def test_restore_checks_every_variable(tfl):
    graph = "nodes:\n  a: variable([0.0, 0.0])\n  b: variable(7)"
    np.savez("w.npz", a=[1.0, 2.0], extra=1)
    np.savez("bad.npz", a=[1.0], b=1)
    assert "no variable called b" in tfl("run", "g.yaml", "--restore", "w.npz", graph=graph).err
    assert "a is [2] in the graph and [1] in bad.npz" in tfl("run", "g.yaml", "--restore", "bad.npz").err
    assert tfl("run", "g.yaml", "--json", "--restore", "w.npz", "--restore-skip", "b*").json == {"a": [1, 2], "b": 7}


def test_a_session_keeps_its_variables_and_survives_bad_lines(tfl):
    lines = [
        '{"fetch": ["tick"]}',
        "not json",
        '{"fetch": ["tick", "y"]}',
        "",
        '{"feed": {"x": [[1, "inf"]]}}',
        '{"fetch": ["tick"]}',
        "[]",
    ]
    answers = tfl("run", "g.yaml", "--session", graph=GRAPH, stdin="\n".join(lines)).lines
    assert ["error" if "error" in answer else answer for answer in answers] == [
        *({"tick": 1}, "error", "error", {"y": [[2, "inf"]], "total": "inf"}, {"tick": 2}, "error")
    ]


def test_a_session_echoes_ids_and_takes_and_gives_files_only_in_its_folders(tfl, folder, monkeypatch):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.save("outside.npy", x)
    (folder / "work").mkdir()
    monkeypatch.chdir(folder / "work")
    np.save("x.npy", x)
    np.savez("all.npz", x=x + 1)
    Path("x.csv").write_text("a,b,c\n1,2,3\n")
    answered = [
        {"id": 1, "feed": {"x": {"file": "x.npy"}}, "fetch": "y", "output": "y.npy"},
        {"id": "a", "feed": "all.npz", "fetch": "y"},
        {"id": None, "feed": {"x": {"file": "x.csv", "columns": ["c", "a"]}}, "fetch": "y"},
    ]
    refused = {
        "outside": {"feed": {"x": {"file": "../outside.npy"}}},
        "lies outside": {"feed": "../outside.npy"},
        "../y.npy lies outside": {"output": "../y.npy"},
        "must end in": {"output": "y.txt"},
        "cannot write": {"output": "missing/y.npy"},
        "standard input": {"feed": {"x": {"file": "-"}}},
        "does not exist": {"feed": {"x": {"file": "missing.npy"}}},
        "must have the form": {"fed": {}},
        "both the request's id": {"fetch": ["tick", "id"]},
    }
    requests = [*answered, *({"id": cause, "fetch": "tick"} | r for cause, r in refused.items()), {"fetch": "tick"}]
    graph = GRAPH.replace("outputs:", "  id: 5\noutputs:")
    answers = tfl("run", "g.yaml", "--session", graph=graph, stdin="\n".join(map(json.dumps, requests))).lines
    assert answers[:3] == [
        {"id": 1, "output": "y.npy"},
        {"id": "a", "y": (2 * x + 2).tolist()},
        {"id": None, "y": [[6, 2]]},
    ]
    assert np.array_equal(np.load("y.npy"), 2 * x)
    assert [answer["id"] for answer in answers[3:-1] if answer["id"] in answer["error"]] == list(refused)
    assert answers[-1] == {"tick": 1}
    allowed = json.dumps({"id": 2, "feed": {"x": {"file": "../outside.npy"}}, "fetch": "id:0"})
    assert tfl("run", "g.yaml", "--session", "--root", folder, stdin=allowed).json == {"id": 2, "id:0": 5}


def test_batches_give_what_one_step_gives_random_draws_included(tfl):
    graph = GRAPH.replace(
        "outputs: [y, total]",
        "  a: dropout(y, 0.5) + random_normal([2])\n  b: random_uniform([3, batch])\noutputs: [a, b]",
    )
    np.save("x.npy", np.ones((11, 2)))
    flags = ("run", "g.yaml", "--json", "--training", "--feed", "x=@x.npy")
    assert tfl(*flags, "--batch-size", 4, graph=graph).json == tfl(*flags).json
    assert "batch axis" in tfl(*flags, "--batch-size", 4, "--fetch", "total").err


@pytest.mark.parametrize("device", DEVICES)
def test_check_numerics_stops_at_the_first_maker_and_lets_masks_through(tfl, device):
    graph = (
        "nodes:\n  x: placeholder(float32, [2])\n  masked: softmax(where([true, false], x, -inf))\n"
        "  bad: log(masked)\n  worse: bad * 0"
    )
    outcome = tfl("run", "g.yaml", "--feed", "x=[1, 2]", "--check-numerics", "--device", device, graph=graph)
    assert outcome.code == 1 and "bad: log makes an infinity" in outcome.err and "g.yaml:4" in outcome.err


@pytest.mark.parametrize("device", DEVICES)
def test_a_trace_names_the_nodes(tfl, device):
    tfl("run", "g.yaml", *FEED, "--trace", "t.json", "--device", device, graph=GRAPH)
    spans = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {node for span in spans for node in span["args"]["nodes"]} >= {"y", "total"} and all(
        span["dur"] > 0 for span in spans
    )


def test_what_a_device_lacks_runs_on_numpy_and_verbose_says_so(tfl):
    graph = (
        "nodes:\n  x: placeholder(float32, [2, 2])\n  i: inv(x * 2)\n"
        "  out: as_string(reduce_sum(i, device=numpy) * 2, 1)"
    )
    outcome = tfl("run", "g.yaml", "--json", "-v", "--device", "opencl", "--feed", "x=[[1, 0], [0, 2]]", graph=graph)
    assert outcome.json == {"out": "1.5"} and "i (matrix_inverse) runs on numpy" in outcome.err


def test_a_tiny_run_loads_nothing_heavy():
    outcome = tfl_process("run", ROOT / "samples/dataflow.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert outcome.code == 0 and not [
        name for name in ("pyopencl", "rich", "safetensors", "tensorboardX") if name in outcome.err
    ]


def test_checks_may_read_a_variable_that_has_only_its_initial_value(tfl):
    graph = "nodes:\n  i: variable(1)\n  a: variable(gather([1.0, 2], i)) * 2"
    assert tfl("run", "g.yaml", "--json", "--check-numerics", graph=graph).json == {"a": 4}
    assert "index 5 is out of range" in tfl("run", "g.yaml", "--set", "i=variable(5)").err


def test_raw_prints_every_row_of_a_long_result(tfl):
    out = tfl("run", "g.yaml", "--raw", graph="nodes:\n  a: reshape(range(40000) / 2, [2, -1, 2])\n  b: [true]").out
    assert out.splitlines() == [*(f"{i}.0 {i}.5" for i in range(20000)), "true"]


def test_a_variable_whose_shape_waits_for_a_feed_asks_for_it(tfl):
    graph = "nodes:\n  x: placeholder(float32, [batch])\n  v: variable(x)"
    assert "--feed x=" in tfl("run", "g.yaml", graph=graph).err


def test_a_closed_pipe_is_quiet():
    command = [*TFL, "run", str(ROOT / "samples/dataflow.yaml"), "--steps", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_batches_of_different_lengths_are_not_joined(tfl, folder):
    (folder / "t.txt").write_text("one\n" * 30 + "two words\n")
    flags = ["--feed", "x=@{file: t.txt, vocabulary: 9}", "--batch-size", 1]
    assert (
        "other sizes in each batch"
        in tfl("run", "g.yaml", *flags, graph="nodes:\n  x: placeholder(int32, [batch, n])").err
    )
