"""Small files that ask for more than any machine has are refused by name."""

import gzip
import io
import json
import os
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import error_of, graph_of, run, tfl_process
from tfl.graphio.data.tensors import file_bytes

FEED = "nodes:\n  x: placeholder(float32)"


def levels(body, count=60, first="x + 1"):
    """Each block's `body` calls the one before it as F."""
    blocks = {f"f{i}(x, y=0)": {"return": body.replace("F", f"f{i - 1}") if i else first} for i in range(count)}
    return json.dumps({"blocks": blocks, "nodes": {"two": 2, "n": f"f{count - 1}(1.0)"}})


def repeated(body, call):
    nodes = {"p": "placeholder(float32, [a, b, c], default=1)", "n": call}
    return json.dumps({"blocks": {"f(x)": {"return": body}}, "nodes": nodes, "outputs": ["n"]})


def chain(first, line, count):
    return f"nodes:\n  x: variable(1.0)\n  a0: {first}\n" + "".join(
        f"  a{i}: {line.replace('THIS', f'a{i}').replace('LAST', f'a{i - 1}')}\n" for i in range(1, count)
    )


PAST_A_LIMIT = {
    "aliases": chain("&a0 [1, 1]", "&THIS [*LAST, *LAST]", 60),
    "merges": chain("&a0 {op: abs, inputs: [1]}", "&THIS {<<: [*LAST, *LAST]}", 60),
    "aliases of a long expression": chain(f"&long add_n([1{', 1 + 1' * 5000}])", "*long", 500),
    "blocks": levels("F(F(x))"),
    "blocks behind conditions": levels("F(F(x)) if rank(x) == 0 else x"),
    "blocks that make no node": levels("F(F(x)) if true else null", first="null"),
    "blocks in repeat": levels("repeat(F, two, x)"),
    "blocks in comprehensions": levels("add_n([F(x) for i in range(2)])"),
    "blocks in cond": levels("cond(true, F, F, x)"),
    "deep blocks": levels("F(x)", 4000),
    "repeat": {"n": "repeat(relu, 10 ** 15, 1.0)"},
    "repeat in repeat": repeated("repeat(relu, 100 * 100, x)", "repeat(f, 10000, 1.0)"),
    "comprehensions": {"n": "[[[0 for a in range(1000)] for b in range(1000)] for c in range(1000)]"},
    "lists that double": repeated("[x, x]", "repeat(f, 60, p)"),
    "lists that deepen": repeated("[x]", "repeat(f, 20000, p)"),
    "brackets": "nodes:\n  n: " + "[" * 100_000,
    "calls": {"n": "abs(" * 150 + "1" + ")" * 150},
    "operators": {"n": "1" + " + 1" * 50_000},
    "a constant too large to fold": {"n": "zeros([reduce_sum(range(10 ** 10))])"},
    "a range whose length overflows": {"n": "range(5, 0, -1e-320)"},
    "a scale that overflows": {"n": "resize(ones([1, 4, 4, 1]), [2, 2], antialias=true, scales=[1e-320, 1])"},
    "rank": {"n": "zeros([" + "1, " * 17 + "])"},
}
SLOW_TO_FIND = {
    "gradients": lambda: chain("tanh(sin(x) * x)", "gradients(LAST, x)", 40),
    "loops in loops": lambda: levels("scan(F, [1.0], 0.0)[0] + x", 30),
    "nodes": lambda: chain("1", "1", 1_000_001),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_limits_are_refused_by_name(name):
    error = error_of(PAST_A_LIMIT[name])
    assert "limit" in error.message and error.location


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW_TO_FIND)
def test_limits_that_take_seconds_to_reach(name):
    assert error_of(SLOW_TO_FIND[name]()).code == "limit"


def test_what_is_large_and_within_the_limits_is_accepted():
    nodes = {"n": "reduce_sum([[i * j for j in [1, 2]] for i in range(300)])", "once": "[0 for i in range(5000)]"}
    assert run(nodes)["n"] == 3 * sum(range(300))
    assert graph_of(levels("F(F(x)) if true else x", 8)).outputs == ["two", "n"]


def test_the_longest_sum_in_a_fresh_process(folder):
    Path("g.yaml").write_text("nodes:\n  n: 1" + " + 1" * 1000)
    assert tfl_process("run", "g.yaml", "--json", "--device", "numpy").json == {"n": 1001}


def test_a_graph_file_past_the_limit_is_not_read(tfl):
    Path("g.yaml").touch()
    os.truncate("g.yaml", 2**28 + 1)
    assert "limit of 256.0 MiB" in tfl("validate", "g.yaml").err


def test_errors_stop_at_a_hundred(tfl):
    outcome = tfl("validate", "g.yaml", "--json", graph=chain("1", "LAST +", 300))
    assert len(json.loads(outcome.out)["diagnostics"]) == 100


@pytest.mark.parametrize(
    "graph",
    [
        {"n": "random_uniform([1000000, 1000000])", "out": "reduce_sum(n)"},
        {"n": "ones([1000000, 1000000])", "out": "reduce_sum(n)"},
        {"n": "variable(zeros([1000000, 1000000]))"},
        repeated("concat([x, x], 0)", "repeat(f, 45, [1.0])"),
    ],
)
def test_a_tensor_too_large_for_memory_is_refused_by_name(graph):
    error = error_of(graph)
    assert (error.code, error.node[0]) == ("memory", "n")


@pytest.mark.skipif(not shutil.which("prlimit"), reason="it needs prlimit, from util-linux")
def test_an_op_whose_tables_outgrow_a_cap_on_memory_is_named(folder):
    Path("g.yaml").write_text("nodes:\n  wide: resize(ones([1, 2, 2, 1]), [2, 2 ** 24], lanczos5)")
    capped = ["prlimit", f"--as={2**30}"]
    outcome = tfl_process("run", "g.yaml", "--device", "numpy", prefix=capped, env={"OPENBLAS_NUM_THREADS": "1"})
    assert outcome.code == 1 and "wide, of shape [16777216, 10], needs 1.2 GiB of memory" in outcome.err


def test_a_size_whose_formula_keeps_doubling_waits_for_its_feed():
    graph = graph_of(repeated("x * x // (x + 1) + x // 2", "zeros([repeat(f, 40, a + b + c) % 3])"))
    assert run(graph, {"p": np.zeros((1, 1, 0))})["n"].shape == (2,)


def idx(*shape):
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


def npy(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


def npz(member, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr("x.npy", member)
    return file.getvalue()


def safetensors(data, **spans):
    header = {key: {"dtype": "U8", "shape": [end - at], "data_offsets": [at, end]} for key, (at, end) in spans.items()}
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text + data


LYING_FILES = {
    "more-idx": (lambda: idx(2**31, 2**31) + bytes(6), "promises"),
    "less-idx": (lambda: idx(2) + bytes(6), "promises 2 bytes of data, and it holds 6"),
    "empty-idx": (lambda: idx(2**31, 0), "holds no data"),
    "more.npy": (lambda: npy((2**40,)), "promises"),
    "header.npy": (lambda: b"\x93NUMPY\2\0" + b"\xff" * 9, "damaged"),
    "more.npz": (lambda: npz(npy((2**40,))), "promises"),
    "more.safetensors": (lambda: safetensors(bytes(4), x=(0, 2**40)), "promises"),
    "header.safetensors": (lambda: struct.pack("<Q", 2**31) + b"{}", "promises a header"),
    "overlap.safetensors": (lambda: safetensors(bytes(4), x=(0, 4), y=(0, 4)), "overlap"),
    "bomb.csv.gz": (lambda: gzip.compress(b"0\n" * 2**21), "limit of 200 times"),
    "bomb-idx.gz": (lambda: gzip.compress(idx(2**23) + bytes(2**23)), "limit of 200 times"),
    "bomb.npz": (lambda: npz(npy((2**23,)) + bytes(2**23)), "limit of 200 times"),
    "bomb.npz.gz": (lambda: gzip.compress(npz(npy((2**23,)) + bytes(2**23))), "limit of 200 times"),
    "bzip2.npz": (lambda: npz(npy((1,)) + bytes(1), zipfile.ZIP_BZIP2), "numpy never uses"),
}


@pytest.mark.parametrize("name", LYING_FILES)
def test_files_that_lie_about_their_size_or_unpack_without_end(tfl, monkeypatch, name):
    monkeypatch.setattr(file_bytes, "UNCHECKED_TENSOR_BYTES", 2**20)
    Path(name).write_bytes(LYING_FILES[name][0]())
    outcome = tfl("run", "g.yaml", "--feed", f"x=@{name}", graph=FEED)
    assert outcome.code == 1 and name in outcome.err and LYING_FILES[name][1] in outcome.err


def test_what_unpacks_past_memory_goes_through_a_temporary_file(folder, monkeypatch):
    monkeypatch.setattr(file_bytes, "IN_MEMORY", 2**20)
    data = idx(9 * 2**20) + bytes(range(256)) * 9 * 2**12
    Path("a.gz").write_bytes(gzip.compress(data, 1))
    contents = file_bytes.file_contents("a.gz")
    assert not isinstance(contents, bytes) and contents[:] == data


def test_a_long_list_of_large_tensors_is_no_setting(tfl):
    graph = "nodes:\n  x: ones([3000, 2000])\n  y: reduce_sum(x, keepdims=[x for i in range(3000)])"
    outcome = tfl("run", "g.yaml", graph=graph)
    assert outcome.code == 1 and "too large to fold" in outcome.err
