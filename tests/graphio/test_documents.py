import json
import random
from pathlib import Path

import pytest

from support import SAMPLES, error_of, graph_of, run
from tfl.engine.runtime.validation import validate
from tfl.graphio.diagnostics import SourceFile, TflError
from tfl.graphio.document import parse_document


def values(text):
    return {name: value.tolist() for name, value in run(text).items()}


def test_scalars_follow_yaml_1_2():
    text = "nodes:\n  yes: [25e-2, .5E1, -.inf]\n  off: [011, 0o11, 0x11, +3]\n  No: True\n  n: identity(No)"
    assert values(text) == {"yes": [0.25, 5, -float("inf")], "off": [11, 9, 17, 3], "n": True}


def test_anchors_and_merges():
    text = (
        "nodes:\n  a: &m [[1, 2]]\n  b: &op {op: matmul, inputs: [a, *m], transpose_b: true}\n"
        "  c: {<<: *op, inputs: [b, b]}"
    )
    assert values(text) == {"c": [[25]]}


def test_json_spells_the_same_data(tfl):
    nodes = {
        "é": [1e-3, float("nan")],
        "s": {"op": "constant", "value": "hi 😀"},
        "i": {"op": "constant", "value": ["-inf", 1], "dtype": "float32"},
    }
    Path("g.json").write_text(json.dumps({"version": 1, "nodes": nodes}, indent="\t"))
    assert tfl("run", "g.json", "--json").json == {"é": [0.001, "nan"], "s": "hi 😀", "i": ["-inf", 1]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tfl, encoding, line_end):
    Path("my graph é.yaml").write_bytes(
        "nodes:\n  größe: 2\n  µ: größe * 3\n  out: µ + 1\n".replace("\n", line_end).encode(encoding)
    )
    assert tfl("run", "my graph é.yaml", "--json").json == {"out": 7}


def test_an_expression_may_span_lines():
    assert values("nodes:\n  a: |\n    1 +  # one\n    2\n  b: a\n    * 4") == {"b": 12}
    assert error_of("nodes:\n  a: |\n    1 +\n    oops\n").location[1:3] == (4, 5)


@pytest.mark.parametrize(
    "line",
    [
        "x: [add(1, 2), 4]",
        "x: [1, 2][0]",
        "x: [i * 2 for i in [1, 2]]",
        "x: [i for i in ones]",
        "x: ones[0: 1]",
        "x: constant('a #b')  # a comment",
        "x: [ones[0], 2]",
        "x: 'a' + 'b'",
    ],
)
def test_where_yaml_cuts_an_expression_short_the_help_shows_a_line_that_works(line):
    start = "nodes:\n  ones: [1, 1]\n  "
    error = error_of(start + line)
    assert error.location.line == 3
    assert "x" in run(start + error.help.partition("quote it: ")[2])


def test_the_help_quotes_only_the_expressions_in_a_flow_mapping():
    assert error_of("nodes: {a: add(1, 2), b: a}").help.endswith('nodes: {a: "add(1, 2)", b: a}')


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("nodes:\n  width: 1\n  width: 2", 3, "width is repeated"),
        ("nodes: {a: 1}\noutput: [a]", 2, "did you mean outputs?"),
        ("version: 2\nfuture: 1", 1, "upgrade"),
        ("nodes:\n  a: !!python/object/apply:os.getcwd []", 2, "tag"),
        ("nodes:\n\ta: 1", 2, "not tabs"),
        ("nodes:\n  a: [1, 2\n  b: 3\n", 3, "line 2"),
        ("nodes:\n  a:", 2, "no definition"),
        ("nodes: {a: 1}\n---\nnodes: {}", 3, "second document"),
        ("nodes:\n  a: 1 < 2 < 3", 2, "(a < b) & (b < c)"),
        ("nodes:\n  a: true and false", 2, "(a) & (b)"),
        ("nodes:\n  a: h.0.wide", 2, "node("),
        ("nodes:\n  a: __import__('os').getcwd()", 2, "plain functions"),
        ("nodes:\n  a: tf.sum(1)", 2, "did you mean reduce_sum?"),
        ('nodes:\n  a: "hi"', 2, "constant('hi')"),
        ("nodes:\n  a: {inputs: [1]}", 2, "needs the key op"),
        ("blocks:\n  f(x):\n    y: x", 2, "returns nothing"),
        ("nodes: {a: 1.0}\ntrain: {loss: a, epochs: many}", 2, "whole number"),
        ("nodes: {a: [1.0]}\ntrain: {loss: a}", 2, "must be a scalar"),
        ("- 1", 1, "holds no graph"),
    ],
)
def test_mistakes_have_a_place_and_a_way_out(text, line, message):
    error = error_of(text)
    assert error.location.line == line
    assert message in f"{error.message} {error.help}"


def doubling(kind, levels):
    if kind == "aliases":
        return "nodes:\n  a0: &a0 [1, 1]\n" + "".join(
            f"  a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, levels)
        )
    blocks = "".join(f"  f{i}(x):\n    return: f{i - 1}(f{i - 1}(x))\n" for i in range(1, levels))
    return f"blocks:\n  f0(x):\n    return: x + 1\n{blocks}nodes:\n  n: f{levels - 1}(1)"


@pytest.mark.parametrize(
    "text",
    [
        doubling("aliases", 60),
        doubling("blocks", 60),
        "nodes:\n  n: repeat(relu, 1000000000, 1.0)",
        "nodes:\n  n: " + "[" * 100_000,
        "nodes:\n  n: " + "abs(" * 150 + "1" + ")" * 150,
        "nodes:\n  n: 1" + " + 1" * 50_000,
        "nodes:\n  n: zeros([" + "1, " * 17 + "])",
    ],
    ids=["aliases", "blocks", "repeat", "lists", "calls", "operators", "rank"],
)
def test_limits_are_refused_by_name(text):
    assert "limit" in error_of(text).message


@pytest.mark.parametrize("op", ["random_uniform", "ones"])
def test_a_tensor_too_large_for_memory_is_refused_by_name(op):
    error = error_of({"big": f"{op}([1000000, 1000000])", "out": "reduce_sum(big)"})
    assert error.code == "memory" and "big" in error.message


def test_a_long_sum_is_no_deep_nesting():
    assert graph_of({"n": "1" + " + 1" * 900}).outputs == ["n"]


@pytest.mark.parametrize("seed", range(10))
def test_damaged_samples_give_errors_and_never_a_crash(seed):
    rng = random.Random(seed)
    texts = [path.read_text() for path in sorted(SAMPLES.glob("*.yaml"))]
    pieces = [
        *"[](){},:*&'\"-.0\n",
        "null",
        "true",
        "-1",
        "1e99",
        "[]",
        "batch",
        "...",
        "float32",
        " if x else ",
        "'s'",
        "=",
        "2 ** 70",
    ]
    refused = 0
    for _ in range(40):
        text = rng.choice(texts)
        at = rng.randrange(text.index("description"), len(text))
        text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 1, 4]) :]
        try:
            refused += validate(parse_document(SourceFile("g.yaml", text), SAMPLES))[0] is None
        except TflError:
            refused += 1
    assert refused > 10
