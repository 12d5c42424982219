from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from support import error_of, graph_of, placeholders, run, session_of

SCALE = """
blocks:
  scaled(x, by=2, offset=base):
    w: variable(fill(shape(x), 3.0))
    return: x * w * by + offset
  twice(x):
    inner: scaled(x)
    again: scaled(inner, scope=inner)
    return: again
nodes:
  base: 1
  a: ones([2])
"""


@pytest.mark.parametrize(
    ("expression", "variables"),
    [
        ("scaled(a)", ["n.w"]),
        ("relu(scaled(scaled(a))) + scaled(a)", ["n.scaled_1.w", "n.w", "n.scaled_2.w"]),
        ("scaled(a, scope=other)", ["other.w"]),
        ("twice(a)", ["n.inner.w"]),
        ("twice(twice(a), scope='/far')", ["n.twice_1.inner.w", "far.inner.w"]),
        ("repeat(twice, 2, a)", ["n.0.inner.w", "n.1.inner.w"]),
        ("dense(a[None], 3, bias=false)", ["n.w"]),
    ],
)
def test_variables_are_named_by_scope(expression, variables):
    assert sorted(graph_of(f"{SCALE}  n: {expression}").variables) == sorted(variables)


def test_calls_with_one_scope_share_variables_whichever_comes_first():
    lines = ["  left: dense(a[None], 3)\n", "  right: dense(2 * a[None], 3, scope=left, reuse=true)\n"]
    results = [
        run(SCALE + "".join(order), fetch=["left", "right", "left.w", "right.w"]) for order in (lines, lines[::-1])
    ]
    np.testing.assert_array_equal(results[0]["right"], 2 * results[0]["left"])
    np.testing.assert_array_equal(results[0]["left.w"], results[1]["right.w"])


def test_the_nodes_of_a_call_can_be_used_fetched_and_fed():
    graph = SCALE + "  early: n.inner.w + 1\n  n: twice(a)"
    assert run(graph, fetch=["early"])["early"].tolist() == [4, 4]
    assert run(graph, {"n.inner": [0, 1]}, fetch=["n"])["n"].tolist() == [1, 7]


def test_words_are_read_where_they_are_used():
    graph = """
    blocks:
      made(kind, pad, activation, mode):
        x: cast(conv2d(ones([1, 3, 3, 1]), -ones([3, 3, 1, 1]), 1, pad), kind)
        return: activation(x) if mode == 'apply' else x
      passed(kind):
        return: made(kind, same, abs, apply)
      abs(x):
        return: x * 100
    nodes:
      float64: 7
      sum: passed(float64)
      shape: shape(sum)[1] + float64
    """
    results = run(graph, fetch=["sum", "shape"])
    assert (results["sum"].dtype, results["sum"].min(), results["shape"]) == (np.float64, -900, 10)


def test_lists_conditionals_and_several_results():
    nodes = {
        "widths": [2, 3],
        "parts": "[ones([w]) * i for i, w in [[1, widths[0]], [2, widths[1]]]]",
        "joined": "concat(parts[::-1] if size(parts[0]) == 2 else parts, 0)",
        "values, where": "top_k(joined * range(5.0), 2)",
        "pieces": "split(joined, [1, 4])",
        "conv1/Relu": {"op": "add", "inputs": ["pieces:1", 1], "after": ["where:0"]},
        "out": "node('conv1/Relu')[-1] + values[0]",
    }
    results = run(nodes, fetch=["joined", "where", "pieces:0", "parts:1", "out"])
    assert [value.tolist() for value in results.values()] == [[2, 2, 2, 1, 1], [2, 4], [2], [2, 2, 2], 6]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "  n: scaled(a)\n  m: scaled(ones([3]), scope=n)",
            "n.w is float32 [2] in one call and float32 [3] in another",
        ),
        ("  n: scaled(a, scope=gone, reuse=true)", "no other call creates the scope gone"),
        ("  n: scaled()", "scaled needs x"),
        ("  n: scaled(a, bi=3)", "no parameter called bi"),
        ("  n: scaled(a)\n  n.w: 1", "two nodes are called n.w"),
        ("  n: 1 if training() else 2", "must be known while the graph is built"),
    ],
)
def test_mistakes(lines, message):
    assert message in error_of(SCALE + lines).message


def test_a_block_may_not_call_itself():
    assert "f -> g -> f" in error_of("blocks: {f(x): {return: g(x)}, g(x): {return: f(x)}}\nnodes: {n: f(1)}").message


def test_include_and_load_are_relative_to_the_file_that_names_them(tfl):
    Path("lib").mkdir()
    np.save("lib/table.npy", np.array([1, 2], ">i4"))
    safetensors.numpy.save_file({"k": np.float32([0.5])}, "w.safetensors")
    Path("lib/blocks.yaml").write_text(
        "blocks:\n  add_table(x):\n    return: x + table\nnodes:\n"
        "  table: load('table.npy')\n  broken: load('none.npy')"
    )
    graph = "include: [lib/blocks.yaml]\nnodes:\n  table: 10\n  n: add_table(table)\n  k: load('w.safetensors', 'k')"
    assert tfl("run", "g.yaml", "--json", graph=graph).json == {"n": [11, 12], "k": [0.5]}


def test_load_stays_inside_the_allowed_folders(tfl, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    np.save(outside / "x.npy", np.int32(5))
    Path("link.npy").symlink_to(outside / "x.npy")
    for name in (outside / "x.npy", "link.npy"):
        assert "--root" in tfl("run", "g.yaml", graph=f"nodes:\n  n: load('{name}')").err
        assert tfl("run", "g.yaml", "--json", "--root", outside).json == {"n": 5}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def with_random_weights(expression, x, fetch=("n",), training=False):
    """A block's results on random weights, and those weights by their short names."""
    graph, random = graph_of(placeholders({"x": x}) | {"n": expression}), np.random.default_rng(0)
    weights = {
        name: random.uniform(0.1, 0.6, node.result.start.shape) - 0.3 * ("variance" not in name)
        for name, node in graph.variables.items()
    }
    return run(graph, {"x": x} | weights, fetch=list(fetch), training=training), {
        name[2:]: value for name, value in weights.items()
    }


X = np.random.default_rng(1).normal(size=(2, 5, 6))


def test_lstm():
    results, p = with_random_weights("lstm(x, 3)", X, ["n", "n.state"])
    h = c = np.zeros((2, 3))
    for t in range(5):
        i, f, g, o = np.split(X[:, t] @ p["w"] + h @ p["u"] + p["b"], 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        np.testing.assert_allclose(results["n"][:, t], h)
    np.testing.assert_allclose(results["n.state"], [h, c])


def test_gru_from_a_given_state():
    results, p = with_random_weights("gru(x, 6, x[:, 0])", X, ["n", "n.state"])
    h = X[:, 0]
    for t in range(5):
        (xz, xr, xh), (hz, hr, hh) = (
            np.split(X[:, t] @ p["w"] + p["b"][0], 3, -1),
            np.split(h @ p["u"] + p["b"][1], 3, -1),
        )
        h = sigmoid(xz + hz) * h + (1 - sigmoid(xz + hz)) * np.tanh(xh + sigmoid(xr + hr) * hh)
    np.testing.assert_allclose([results["n"][:, -1], results["n.state"]], [h, h])


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_recurrent_weights_are_laid_out_as_in_keras(name):
    import keras

    results, p = with_random_weights(f"{name.lower()}(x, 3)", X.astype(np.float32))
    layer = getattr(keras.layers, name)(3, return_sequences=True)
    layer.build(X.shape)
    layer.set_weights([p["w"], p["u"], p["b"]])
    np.testing.assert_allclose(results["n"], layer(X), atol=1e-6)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    results, p = with_random_weights(f"attention(x, 2, {causal})", X)
    q, k, v = (np.split(X @ p[f"{name}.w"] + p[f"{name}.b"], 2, -1) for name in ("query", "key", "value"))
    scores = [np.exp(a @ b.swapaxes(1, 2) / 3**0.5) * (np.tri(5) if causal else 1) for a, b in zip(q, k, strict=True)]
    mixed = np.concatenate([s / s.sum(-1, keepdims=True) @ part for s, part in zip(scores, v, strict=True)], -1)
    np.testing.assert_allclose(results["n"], mixed @ p["out.w"] + p["out.b"])


@pytest.mark.parametrize(
    ("call", "training", "axes"),
    [("layer_norm(x)", False, -1), ("batch_norm(x)", True, (0, 1)), ("batch_norm(x)", False, None)],
)
def test_norms(call, training, axes):
    results, p = with_random_weights(call, X, training=training)
    mean, variance = (X.mean(axes, keepdims=True), X.var(axes, keepdims=True)) if axes else (p["mean"], p["variance"])
    np.testing.assert_allclose(results["n"], (X - mean) / np.sqrt(variance + 1e-5) * p["scale"] + p["offset"])


def test_small_blocks():
    nodes = {
        "hits": "accuracy([0, 1, 1], [[2, 1], [0, 3], [5, 4]])",
        "error": "mean_squared_error([1.0, 2.0], [2.0, 5.0])",
        "e": "embedding([1, 1, 0], 2, 3)",
    }
    results = run(nodes, fetch=["hits", "error", "e", "e.table"])
    assert (results["hits"], results["error"]) == (pytest.approx(2 / 3), 5)
    np.testing.assert_array_equal(results["e"], results["e.table"][[1, 1, 0]])


def test_schedules():
    session = session_of({"e": "exponential_decay(8, 2, 0.25)", "c": "cosine_decay(8, 2, warmup=2)"})
    rates = [list(session.run(["e", "c"]).values()) for _ in range(6)]
    np.testing.assert_allclose(np.transpose(rates), [[8, 4, 2, 1, 0.5, 0.25], [0, 4, 8, 4, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("groups", "mask_shape"), [(6, None), (2, None), (3, (2, 5)), (1, (2, 3, 5)), (2, (2, 6, 3, 5))]
)
def test_attention_with_a_mask_and_grouped_heads(causal, groups, mask_shape):
    random = np.random.default_rng(0)
    q, (k, v) = random.normal(size=(2, 3, 6, 4)), random.normal(size=(2, 2, 5, groups, 4))
    mask = random.integers(0, 2, mask_shape or (2, 5)) | (np.arange(5) == 0)
    feeds = {"q": q, "k": k, "v": v, "m": mask}
    nodes = placeholders(feeds) | {"y": f"attend(q, k, v, {'m' if mask_shape else 'null'}, {causal})"}
    scores = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k.repeat(6 // groups, 2)) / 2) * (np.tri(3, 5, 2) if causal else 1)
    scores *= mask.reshape(2, *[1] * (4 - mask.ndim), *mask.shape[1:]) if mask_shape else 1
    expected = np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), v.repeat(6 // groups, 2))
    np.testing.assert_allclose(run(nodes, feeds, fetch=["y"])["y"], expected)


def test_a_query_that_sees_no_key_spoils_no_other():
    nodes = {"x": "placeholder(float64, [b, t, 6])", "y": "attention(attention(x, 3, true, m, 1), 3, true, m)"}
    nodes["m"] = "placeholder(int32, [b, t])"
    padded = run(nodes, {"x": X, "m": [[0, 0, 1, 1, 1]] * 2})["y"]
    np.testing.assert_allclose(padded[:, 2:], run(nodes, {"x": X[:, 2:], "m": [[1, 1, 1]] * 2})["y"])
    changed = run(nodes, {"x": X * [[1], [1], [1], [1], [-9]], "m": [[0, 0, 1, 1, 1]] * 2})["y"]
    np.testing.assert_array_equal(changed[:, :4], padded[:, :4])


@pytest.mark.parametrize("positions", [None, [7, 8, 9, 10, 11], [[0, 1, 2, 3, 4], [3, 3, 0, 1, 9]]])
def test_rotary_positions_turn_pairs_as_complex_numbers(positions):
    x = X.reshape(2, 5, 1, 6)
    found = run(placeholders({"x": x}) | {"y": f"rotary(x, {positions or 'null'}, 500)"}, {"x": x})["y"]
    angles = np.array(positions or range(5))[..., None, None] * 500 ** (-np.arange(3) / 3)
    turned = (x[..., :3] + 1j * x[..., 3:]) * np.exp(1j * angles)
    np.testing.assert_allclose(found, np.concatenate([turned.real, turned.imag], -1), atol=1e-6)


def test_rms_norm_and_lora():
    results, p = with_random_weights("rms_norm(x)", X)
    np.testing.assert_allclose(results["n"], X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6) * p["weight"])
    results, p = with_random_weights("lora(x, 4, rank=2, alpha=6)", X)
    np.testing.assert_allclose(results["n"], 3 * X @ p["lora_a"] @ p["lora_b"])
    assert not run({"y": "lora(ones([2, 3]), 4)"})["y"].any()
