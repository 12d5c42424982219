import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from support import SAMPLES, assert_close, graph_of, session_of
from support.op_runs import nodes_and_feeds
from support.op_table import ROWS
from support.random_graphs import random_graph
from tfl.engine.graph.build import build_graph
from tfl.engine.optimizer import algebra
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.graphio.models import read_document

INPUTS = {
    "x": "placeholder(float32, [batch, 4])",
    "y": "placeholder(float32, [batch, 4])",
    "i": "placeholder(int32, [3])",
}
SMALL_SAMPLES = [
    path
    for path in sorted(SAMPLES.glob("[!_]*.yaml"))
    if path.stem not in ("alexnet", "overfeat", "googlenet", "gpt2", "pictures", "sentences")
]


def optimized(tfl, nodes, *flags, outputs=("out",)):
    """The nodes that `optimize` writes, once it has verified them."""
    graph = json.dumps({"nodes": INPUTS | ({"out": nodes} if isinstance(nodes, str) else nodes), "outputs": outputs})
    report = tfl(
        "optimize",
        "g.yaml",
        "-o",
        "o.yaml",
        "--json",
        *flags,
        *(["--verify"] * ("--fast-math" not in flags)),
        graph=graph,
    ).json
    return {
        name: text for name, text in yaml.safe_load(Path("o.yaml").read_text())["nodes"].items() if name not in INPUTS
    }, report


@pytest.mark.parametrize(
    ("name", "nodes", "count"),
    [
        ("prune", {"dead": "exp(y) + 1", "out": "x + 1"}, 2),
        ("fold", {"a": [[1.0, 2.0], [3.0, 4.0]], "out": "reshape(inv(a @ a) * 2, [4]) + x"}, 6),
        ("fold", {"out": "x * size(x[0])"}, 4),
        (
            "cse",
            {"a": "exp(x + y)", "b": "exp(y + x)", "out": "a * b + cast(x > y, float32) + cast(y < x, FLOAT32)"},
            10,
        ),
        ("simplify", {"out": "-(-(x * 1 + 0)) / 1"}, 4),
        ("simplify", {"out": "exp(transpose(transpose(reshape(reshape(x, [-1]), [batch, 4]))))"}, 4),
        ("simplify", {"out": "exp(cast(cast(x, float64), float32))"}, 4),
        ("matmul-order", {"out": "transpose(x) @ y @ ones([4, 1])"}, 7),
    ],
)
def test_each_pass_alone_reaches_its_node_count(tfl, name, nodes, count):
    report = optimized(tfl, nodes, "--passes", name)[1]
    assert [entry["name"] for entry in report["passes"] if entry["changes"]] == [name]
    assert report["nodes_after"] == count and report["flops_after"] <= report["flops_before"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x + 2 * 3", "x + 6"),
        ("reshape(x, [-1, shape(x)[1] // 2])", "reshape(x, [-1, 2])"),
        ("x - -y", "x + y"),
        ("relu(relu(where(1 < 2, x, y)))", "relu(x)"),
        ("transpose(x) @ y", "matmul(x, y, transpose_a=true)"),
        ("(i - i) * 7", "constant([0, 0, 0], int32)"),
        ("cast(cast(i, int64), float32)", "cast(i, float32)"),
        ("x @ ones([4, 90]) @ ones([90, 1])", "x @ constant([[90.0], [90.0], [90.0], [90.0]], float32)"),
    ],
)
def test_what_is_rewritten(tfl, before, after):
    assert optimized(tfl, before)[0]["out"] == after


@pytest.mark.parametrize(
    "expression",
    [
        "x * 0",
        "x - x",
        "x / x",
        "1 - x + 1e-10",
        "exp(log(x))",
        "log(softmax(x))",
        "cast(cast(x, float16), float32)",
        "cast(cast(x, int32), float32)",
        "x + zeros([2, 1, 1])",
        "x[0, 0] + range(5000.0) * 2",
        "random_normal([2]) - random_normal([2], 1.0)",
        "x * 0.0 + x * -0.0",
        "max_pool(pad(x[:, :, None], [[0, 0], [1, 1], [0, 0]]), 2)",
    ],
)
def test_what_is_left_alone(tfl, expression):
    report = optimized(tfl, expression)[1]
    assert [entry for entry in report["passes"] if entry["changes"] and entry["name"] != "prune"] == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("log(softmax(x, 0))", "log_softmax(x, 0)"),
        ("log(1 + x)", "log1p(x)"),
        ("log(exp(x) + 1)", "softplus(x)"),
        ("exp(x) - 1", "expm1(x)"),
        ("log(reduce_sum(exp(x), 1))", "reduce_logsumexp(x, 1)"),
        ("log(sigmoid(x))", "-softplus(-x)"),
    ],
)
def test_fast_math_uses_the_stable_forms_that_validate_asks_for(tfl, before, after):
    assert optimized(tfl, before, "--fast-math", "--verify")[0] == {"out": after}
    assert (
        "unstable" in tfl("validate", "g.yaml", "--json").out
        and "unstable" not in tfl("validate", "o.yaml", "--json").out
    )


def test_gradient_targets_write_order_and_faults_survive(tfl):
    nodes = {
        "a": "x * 1",
        "b": "x * 1",
        "k": 3.0,
        "slopes": "gradients(2 * a + 5 * b + k * k, [a, b, k])",
        "v": "variable(1.0)",
        "early": "v * 1",
        "bump": "assign_add(v, 1)",
        "late": "identity(early + v * 1, after=[bump])",
    }
    optimized(tfl, nodes, outputs=["slopes", "late"])
    assert tfl("run", "o.yaml", "--json", "--feed", "x=[[1, 1, 1, 1]]").json == {
        "slopes": [[[2] * 4], [[5] * 4], 24],
        "late": 3,
    }
    tfl("optimize", "g.yaml", "-o", "o.yaml", graph="nodes:\n  bad: gather([1, 2], 5)\n  fine: 1 + 1")
    assert "index 5" in tfl("run", "o.yaml").err and "fine: 2" in Path("o.yaml").read_text()


def test_the_yaml_keeps_names_expressions_and_order(tfl):
    graph = (
        "nodes:\n  out: relu(twice + twin) * 1\n  q, r: qr(x)\n  twice: (q @ r) * (1 + 1)\n"
        "  twin: 2 * (q @ r)\n  x: placeholder(float32, [n, n])\n"
    )
    assert tfl("optimize", "g.yaml", graph=graph).out == (
        "version: 1\nname: g\nnodes:\n  out: relu(twice + twice)\n  q, r: qr(x)\n  twice: q @ r * 2\n"
        "  x: placeholder(float32, [n, n])\noutputs: [out]\n"
    )


@pytest.mark.parametrize(("extra", "code"), [("", 0), ("  dead: 1 + x\n", 3), ("  twin: exp(x)\n", 3)])
def test_check_writes_nothing_and_fails_on_the_file_s_own_nodes(tfl, extra, code):
    graph = (
        "nodes:\n  width: 2 * 4\n  x: placeholder(float32, [batch, 4])\n  e: exp(x)\n"
        f"{extra}  out: dense(e{' + twin' * ('twin' in extra)}, width)\noutputs: [out]"
    )
    assert tfl("optimize", "g.yaml", "--check", "-o", "o.yaml", graph=graph).code == code
    assert os.listdir() == ["g.yaml"]


def test_a_wrong_rewrite_is_caught_by_verify_and_named_by_compare(tfl, monkeypatch):
    monkeypatch.setitem(algebra.EXACT, "subtract", [lambda r, node: r.become(node, "add", **node.args) or True])
    graph = "nodes:\n  x: placeholder(float32, [3])\n  fine: exp(x)\n  wrong: fine - 1e-2\n  out: wrong * 2"
    outcome = tfl("optimize", "g.yaml", "-o", "o.yaml", "--verify", graph=graph)
    assert outcome.code == 3 and "wrong differs" in outcome.err and not Path("o.yaml").exists()
    tfl("optimize", "g.yaml", "-o", "o.yaml")
    outcome = tfl("compare", "g.yaml", "o.yaml", "--json")
    assert outcome.code == 3 and json.loads(outcome.out)["node"] == "wrong" and "g.yaml:4" in outcome.err
    assert tfl("compare", "g.yaml", "o.yaml", "--atol", 1).code == 0


def test_compare_on_two_devices(tfl):
    assert tfl("compare", SAMPLES / "digits.yaml", "--device", "numpy", "--device", "opencl", "--json").json["ok"]


@pytest.mark.parametrize("out", ["o.yaml", "o.json"])
@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("constant(x)", [1, 2]),
        ("constant([x, x], shape=[4])", [1, 2, 1, 2]),
        ("constant([n, 5])", [2, 5]),
        ("[-inf, 1]", ["-inf", 1]),
        ("atanh([-1, 2])", ["-inf", "nan"]),
    ],
)
def test_constants_are_written_so_that_they_read_back(tfl, expression, value, out):
    graph = json.dumps({"nodes": {"x": "placeholder(float32, [n])", "y": expression}, "outputs": ["x", "y"]})
    assert tfl("optimize", "g.yaml", "-o", out, graph=graph).code == 0
    for file in ("g.yaml", out):
        assert tfl("run", file, "--feed", "x=[1, 2]", "--json").json["y"] == value


def test_a_folded_infinity_is_never_taken_for_a_node_called_inf(tfl):
    graph = "nodes:\n  inf: placeholder(float32, [])\n  y: inf + log(0.0)"
    outcome = tfl("optimize", "g.yaml", graph=graph)
    assert outcome.code == 1 and "rename inf" in outcome.err


def test_a_default_sizes_a_dimension_that_is_the_whole_shape(tfl):
    graph = "nodes:\n  y: placeholder(float32, n, default=[1, 2]) + [3, 4]"
    assert tfl("optimize", "g.yaml", "--verify", graph=graph).code == 0


def assert_stable(tfl, first):
    """Optimizing again changes nothing, under any name."""
    second = f"again{Path(first).suffix}"
    report = tfl("optimize", first, "-o", second, "--check", "--json").json
    tfl("optimize", first, "-o", second)
    assert Path(second).read_text() == Path(first).read_text()
    assert report["nodes_before"] == report["nodes_after"]


@pytest.mark.parametrize("out", ["o.yaml", pytest.param("o.json", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sample", SMALL_SAMPLES, ids=lambda path: path.stem)
def test_every_sample(tfl, sample, out):
    dims = ["--dim", "batch=2"] * ("batch" in sample.read_text()) + ["--set", "length=3"] * (
        "length: 300" in sample.read_text()
    )
    outcome = tfl("optimize", sample, "-o", out, "--verify", "--device", "numpy", *dims)
    assert outcome.code == 0, outcome.err
    assert_stable(tfl, out)
    assert out.endswith("yaml") or all("op" in node for node in json.loads(Path(out).read_text())["nodes"].values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["alexnet", "overfeat", "googlenet", "pictures", "sentences"])
def test_the_large_samples(tfl, name):
    assert (
        tfl(
            "optimize", SAMPLES / f"{name}.yaml", "-o", "o.yaml", "--verify", "--device", "numpy", "--dim", "batch=1"
        ).code
        == 0
    )
    assert_stable(tfl, "o.yaml")


def results_of(graph, feeds):
    session = session_of(graph, optimize=False)
    feeds = {name: value for name, value in feeds.items() if graph.find(name)}
    return [list(session.run(graph.outputs, feeds, Mode(training=True)).values()) for _ in range(2)]


@pytest.mark.parametrize("out", ["o.yaml", pytest.param("o.json", marks=pytest.mark.slow)])
def test_every_op_can_be_written(tfl, out):
    seen = set()
    for row in (row for row in ROWS if not row.ops <= seen):
        seen |= row.ops
        nodes, feeds = nodes_and_feeds(row)
        assert tfl("optimize", "g.yaml", "-o", out, graph=json.dumps({"nodes": nodes})).code == 0, row
        assert_close(
            results_of(build_graph(read_document(out)), feeds), results_of(graph_of(nodes), feeds), 1e-3, str(row)
        )


def planted(case, seed):
    """The same graph, with a dead sub-graph, a twin of one node, and a constant one."""
    graph, rng = json.loads(case.text), random.Random(seed)
    nodes, last = graph["nodes"], graph["outputs"][0]
    plain = nodes | {"twin": f"cos({last} * 3)", "sum": "twin + twin * 0.5"}
    other = rng.choice([name for name in nodes if name.startswith("n")])
    extra = {
        "dead": f"exp({other}) + 1",
        "copy": f"cos(3 * {last})",
        "half": "reduce_mean([[0.25, 0.75]]) * sqrt(4) / 2",
    }
    graph["outputs"].append("sum")
    return json.dumps(graph | {"nodes": plain}), json.dumps(
        graph | {"nodes": plain | extra | {"sum": "twin + copy * half"}}
    )


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 1000))]
)
def test_random_graphs(tfl, seed):
    case, out = random_graph(seed), "o.yaml" if seed % 3 else "o.json"
    plain, text = planted(case, seed)
    least = tfl("optimize", "g.yaml", "-o", out, "--json", graph=plain).json["nodes_after"]
    report = tfl("optimize", "g.yaml", "-o", out, "--json", graph=text).json
    written = build_graph(read_document(out))
    assert report["nodes_after"] <= least + 1 and not {"dead", "copy"} & written.names.keys()  # `half` keeps its name.
    assert written.names["half"].node.inputs == []
    assert_close(results_of(written, case.feeds), results_of(graph_of(text), case.feeds), 1e-3, text)
    assert_stable(tfl, out)


@pytest.fixture
def images(folder):
    random = np.random.default_rng(0)
    np.savez("d.npz", image=random.integers(0, 255, (8, 28, 28), np.uint8), label=random.integers(0, 10, 8))
    return [f"--{kind}={name}=d.npz:{name}" for kind in ("data", "validation") for name in ("image", "label")]


def test_an_optimized_graph_trains_alike_and_opens_the_original_s_checkpoints(tfl, images):
    tfl("optimize", SAMPLES / "resnet.yaml", "-o", "o.yaml")
    flags = (*images, "--device", "numpy", "--batch-size", 4, "--resume", "--steps")
    tfl("train", SAMPLES / "resnet.yaml", "--out", "whole", *flags, 4)
    tfl("train", "o.yaml", "--out", "optimized", *flags, 4)
    tfl("train", SAMPLES / "resnet.yaml", "--out", "mixed", *flags, 2)
    tfl("train", "o.yaml", "--out", "mixed", *flags, 4)
    expected = load_file("whole/model.safetensors")
    for run in ("optimized", "mixed"):
        found = load_file(f"{run}/model.safetensors")
        assert_close([found[name] for name in expected], list(expected.values()), 1e-4)


def test_freezing_leaves_no_variable_batch_norm_or_training(tfl, images):
    tfl("train", SAMPLES / "resnet.yaml", *images, "--device", "numpy", "--steps", 3, "--learning-rate", 0.01)
    assert (
        tfl(
            "optimize",
            SAMPLES / "resnet.yaml",
            "--freeze",
            "runs/resnet",
            "-o",
            "f.json",
            "--verify",
            "--dim",
            "batch=2",
        ).code
        == 0
    )
    frozen = json.loads(Path("f.json").read_text())
    ops = {node["op"] for node in frozen["nodes"].values()}
    assert "train" not in frozen and ops <= {
        "placeholder",
        "load",
        "constant",
        "divide",
        "conv2d",
        "add",
        "relu",
        "reduce_mean",
        "matmul",
    }
    feed = ("--json", "--feed", "image=@d.npz:image")
    expected = tfl("run", SAMPLES / "resnet.yaml", "--restore", "runs/resnet", *feed).json["logits"]
    np.testing.assert_allclose(tfl("run", "f.json", *feed).json["logits"], expected, rtol=1e-3, atol=1e-4)
    assert_stable(tfl, "f.json")


def test_large_constants_never_replace_someone_s_weights(tfl):
    tfl(
        "run",
        "g.yaml",
        "--save",
        "model.safetensors",
        graph="nodes:\n  w: variable(random_normal([99]))\n  out: w * placeholder(float32, [], 1)",
    )
    weights = Path("model.safetensors").read_bytes()
    assert tfl("optimize", "g.yaml", "--freeze", "model.safetensors", "-o", "model.yaml").code == 0
    assert (
        Path("model.safetensors").read_bytes() == weights
        and "model.constants.safetensors" in Path("model.yaml").read_text()
    )


@pytest.mark.parametrize("name", ["transformer", "gan", "dataflow"])
def test_convert_there_and_back_keeps_blocks_and_paths(tfl, name):
    tfl("new", name)
    Path("far").mkdir()
    assert tfl("convert", f"{name}/{name}.yaml", "-o", "far/g.json").code == 0
    assert tfl("validate", "far/g.json", *["--train"] * (name != "dataflow")).code == 0
    tfl("convert", "far/g.json", "-o", f"{name}/back.yaml")
    original = yaml.safe_load(Path(f"{name}/{name}.yaml").read_text().replace("1e-3", "0.001"))
    assert yaml.safe_load(Path(f"{name}/back.yaml").read_text()) == {"version": 1, **original}


def test_reshapes_are_not_joined_where_an_empty_batch_would_tell(tfl):
    nodes, _ = optimized(tfl, "reshape(reshape(x, [-1, 2]), [shape(x)[0], -1, 1])")
    assert str(nodes).count("reshape(") == 2
