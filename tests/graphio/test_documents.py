import json
from pathlib import Path

import numpy as np
import pytest

from support import error_of, run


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
        ("nodes:\n  a:1", 2, "a space after the colon"),
        ("nodes: {a: 1}\nseed: '3'", 2, "quotes make it text"),
        ("nodes: {a: 1, b: 2}\noutputs: a, b", 2, "in brackets: [a, b]"),
        ("nodes:\n  a: NaN", 2, "did you mean nan?"),
        ('{\n// a note\n"nodes": {"a": 1}}', 3, "JSON has no comments"),
        ('include: "C:\\data\\x.yaml"', 1, "backslash twice"),
        ("nodes:\n  a: constant('\\ud800')", 2, "not valid Unicode"),
        ("nodes:\n  a: abs(0x" + "f" * 5000 + ")", 2, "too large"),
        ("nodes:\n  a: load('" + "x" * 300 + "')", 2, "too long"),
        ("nodes:\n  a: 1\n  b: (a, ...)", 3, "needs a tensor"),
        ("nodes:\n  a: max_pool(ones([1, 2, 2, 1]), 1, 2 ** 62)", 2, "below 2 ** 31"),
    ],
)
def test_mistakes_have_a_place_and_a_way_out(text, line, message):
    error = error_of(text)
    assert error.location.line == line
    assert message in f"{error.message} {error.help}"


@pytest.mark.parametrize(
    "text",
    [
        "```yaml\nnodes:\n  a: 1 + 2\n```\n",
        "nodes:\n\xa0\xa0a:\xa01\xa0+ 2",
        "name: ''\ndescription: ''\nnodes: {a: 3}",
        '{"nodes": {"a"\n: "string_length(b)", "b": {"op": "constant", "value": "\x85\x7f"}}}',
        'nodes: {a: "1 +\\r2"}',
        "blocks:\n  f(x, \xb5=1):\n    return: x + \xb5\nnodes:\n  a: f(1, \xb5=2)",
    ],
    ids=repr,
)
def test_graphs_as_people_paste_and_type_them(tfl, text):
    assert tfl("run", "g.yaml", "--json", graph=text).json == {"a": 3}


def test_paths_typed_on_windows_or_a_mac_are_found(tfl):
    Path("my files").mkdir()
    np.save("my files/\xe9.npy", np.int32(3))
    for name in ("my files\\\xe9.npy", "my files/e\u0301.npy"):
        graph = json.dumps({"nodes": {"a": {"op": "load", "file": name}}})
        assert tfl("run", "g.yaml", "--json", graph=graph).json == {"a": 3}


def test_a_decimal_comma_is_a_list_and_gets_a_warning(tfl):
    outcome = tfl("validate", "g.yaml", "--json", graph="nodes:\n  rate: 0,5\n  pair: 0, 5\n  size: 1,000")
    assert [(d["code"], d["line"]) for d in outcome.json["diagnostics"]] == [("decimal-comma", 2), ("decimal-comma", 4)]


def test_a_power_of_literals_does_not_wrap_around():
    results = values("nodes:\n  a: constant(1, float64) / 10 ** 20\n  b: 2 ** 62\n  c: !!float 1")
    assert results == {"a": 1e-20, "b": 2**62, "c": 1.0} and type(results["c"]) is float
