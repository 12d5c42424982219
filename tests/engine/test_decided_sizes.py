"""Steps in which the data decides a size, against numpy and against the same work written with fixed sizes."""

import json

import numpy as np
import pytest

from support import DEVICES, assert_close, error_of, graph_of, run, session_of
from tfl.engine.runtime.lowering.step_program import Mode

RANDOM = np.random.default_rng(0)
VECTOR = {"x": "placeholder(float32, [n])"}


def counted_session(graph, device="numpy"):
    session = session_of(graph, device, expected_steps=None)
    session.compiled = []
    session.on_compile = session.compiled.append
    return session


def with_positives(count, length=12):
    values = RANDOM.uniform(0.5, 2, length).astype(np.float32)
    return values * np.where(RANDOM.permutation(length) < count, 1, -1).astype(np.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_each_stage_is_compiled_once_for_all_data(device):
    nodes = VECTOR | {
        "w": "variable(2.0)",
        "y": "x * w",
        "kept": "boolean_mask(y, y > 0)",
        "steps": "cumsum(kept) * cast(range(size(kept)), float32)",
        "tail": "steps[reduce_sum(cast(x > 100, int32)) + 1 :]",
        "slope": "gradients(reduce_sum(square(kept)), w)",
    }
    session = counted_session(nodes, device)
    for count in (5, 12, 2, 9):
        x = with_positives(count)
        results, kept = session.run(["tail", "slope"], {"x": x}), 2 * x[x > 0]
        assert_close(results["tail"], (np.cumsum(kept) * np.arange(count, dtype=np.float32))[1:])
        assert_close(results["slope"], np.sum(kept * kept))
    assert len(session.compiled) == 3
    for count in (0, 1):
        assert session.run(["tail", "slope"], {"x": with_positives(count)})["tail"].size == 0


SIZED = {
    "range(k)": lambda x, k: np.arange(k, dtype=np.int32),
    "range(k, -3, -2)": lambda x, k: np.arange(k, -3, -2, dtype=np.int32),
    "range(0.0, cast(k, float32), 0.75)": lambda x, k: np.arange(0, k, 0.75, dtype=np.float32),
    "x[:k]": lambda x, k: x[:k],
    "x[-k - 5 : k + 6]": lambda x, k: x[-k - 5 : k + 6],
    "slice(x, [1], [k])": lambda x, k: x[1 : 1 + k],
    "slice(x, [k], [-1])": lambda x, k: x[k:],
    "reshape(tile(x, [k]), stack([k, size(x)]))": lambda x, k: np.tile(x, (k, 1)),
    "reshape(tile(x, [k]), [-1, 4])": lambda x, k: np.tile(x, k).reshape(-1, 4),
    "pad(x, [[k, 1]])": lambda x, k: np.pad(x, (k, 1)),
    "split(x, [k, -1])[1]": lambda x, k: x[k:],
    "top_k(x, k)[0]": lambda x, k: -np.sort(-x)[:k],
    "zeros([k, k]) + x[:k]": lambda x, k: np.tile(x[:k], (k, 1)),
    "cast(size(nonzero(x > 0)), float32)": lambda x, k: np.float32(k),
}


@pytest.mark.parametrize("expression", SIZED)
@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_size_may_come_from_a_convolution(device, expression):
    count = "cast(conv1d(cast(x > 0, float32)[None, :, None], ones([12, 1, 1]), 1, VALID), int32)[0, 0, 0]"
    session = counted_session({"x": "placeholder(float32, [12])", "k": count, "out": expression}, device)
    for k in (3, 2, 4, 0, 1, 9):
        x = with_positives(k)
        assert_close(session.run(["out"], {"x": x})["out"], SIZED[expression](x, k), note=str(k))
        assert k != 4 or len(session.compiled) == 2


def test_a_fed_size_is_compiled_once_in_a_session():
    session = counted_session({"k": "placeholder(int32, [])", "out": "cumsum(range(k))"})
    assert [session.run(["out"], {"k": k})["out"][-1] for k in (3, 5, 9)] == [3, 10, 36]
    assert len(session.compiled) == 2


def test_only_the_last_stage_writes_and_every_stage_draws_alike():
    nodes = {
        "k": "variable(2, trainable=false)",
        "more": "assign_add(k, 1)",
        "noise": "random_normal([more])",
        "kept": "boolean_mask(noise, noise > 0)",
        "total": "variable(0.0)",
        "added": "assign_add(total, reduce_sum(kept))",
        "later": "identity(total, after=[added])",
        "again": "range(cast(later, int32) + 1)",
    }
    session, total = session_of(nodes), 0
    for count in (3, 4, 5, 6):
        results = session.run(["noise", "kept", "again"])
        assert len(results["noise"]) == count
        assert_close(results["kept"], results["noise"][results["noise"] > 0])
        total += results["kept"].sum()
        assert len(results["again"]) == int(total) + 1


def test_a_stage_that_fails_commits_nothing():
    nodes = VECTOR | {"v": "variable(0)", "out": "boolean_mask(x, x > 0)[assign_add(v, 1)]"}
    session = session_of(nodes)
    assert session.run(["out"], {"x": [1, -1, 2]})["out"] == 2
    with pytest.raises(Exception, match="index 2 is out of range for an axis of 2"):
        session.run(["out"], {"x": [1, -1, 2]})
    assert session.values()["v"] == 1


def test_a_result_is_not_computed_again_in_a_later_stage():
    session = counted_session(VECTOR | {"y": "tanh(x)", "out": "boolean_mask(y, y > 0)"})
    session.run(["out"], {"x": [1, -1, 2]})
    assert [[instr.prim for instr in plan.program.instrs].count("tanh") for plan in session.compiled] == [1, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_training_on_chosen_rows_is_training_with_weights_of_zero(device):
    model = {"x": "placeholder(float32, [batch, 3])", "h": "tanh(dense(x, 4))", "chosen": "h[:, 0] > 0"}
    losses = {
        "reduce_sum(square(dense(boolean_mask(h, chosen), 2, scope=last) - 1))": [],
        "reduce_sum(where(chosen[:, None], square(dense(h, 2, scope=last) - 1), 0))": [],
    }
    for loss, seen in losses.items():
        session, random = counted_session(model | {"out": f"minimize({loss}, adam)"}, device), np.random.default_rng(1)
        seen += [session.run(["out"], {"x": random.normal(size=(16, 3))}, Mode(True))["out"] for _ in range(6)]
        assert len(session.compiled) <= 2
    assert_close(*losses.values())


LOOPS = """
blocks:
  short(s, limit):
    return: size(s) < limit
  grow(s, w):
    return: concat([s, tanh(s[-1:] * w + reduce_mean(s))], 0)
  many(s):
    return: size(s) > 1
  larger_half(s):
    return: boolean_mask(s, s > reduce_mean(s)) * 1.5
  add_positives(total, row):
    return: total + reduce_sum(square(boolean_mask(row, row > total / 20)))
  below(s, limit):
    return: s[0] < limit
  add_range(s):
    return: s[0] + 1, s[1] + reduce_sum(range(s[0]))
  count_and_grow(s):
    return: concat([s, cast(assign_add(calls, 1), float32)[None]], 0)
  nested(s):
    return: s[0] + 1, while_loop(short, grow, s[1], w=1.0, limit=size(s[1]) + s[0])
  draw(s):
    return: concat([s, random_uniform([1])], 0)
  positives(x):
    return: boolean_mask(x, x > 0)
  first_positive(x):
    return: boolean_mask(x, x > 0)[:1] + boolean_mask(x, x > 0)[0]
  twice(x):
    return: concat([x, x], 0)
nodes:
  x: placeholder(float32, [n])
  limit: placeholder(int32, [])
  w: variable(0.5)
  calls: variable(0, trainable=false)
  grown: while_loop(short, grow, x, w=w, limit=limit)
  capped: while_loop(short, grow, x, 2, w=w, limit=limit)
  halved: while_loop(many, larger_half, x)
  scanned: scan(add_positives, reshape(x, [3, -1]), 0.0)
  triangles: while_loop(below, add_range, [0, 0], limit=limit)[1]
  counted: while_loop(short, count_and_grow, x[:0], limit=limit)
  deep: while_loop(below, nested, [0, x], limit=limit)[1]
  drawn: while_loop(short, draw, zeros([0]), limit=limit)
  either: cond(x[0] > 0, twice, positives, x)
  guarded: cond(reduce_max(x) > 0, first_positive, twice, x)
  slopes: gradients(reduce_sum(grown) + reduce_sum(halved) + scanned[-1] + reduce_sum(either), [x, w])
outputs: [grown]
"""


def grown(x, w, limit):
    while len(x) < limit:
        x = np.append(x, np.tanh(x[-1] * w + x.mean()))
    return x


def halved(x):
    while len(x) > 1:
        x = x[x > x.mean()] * 1.5
    return x


def scanned(x):
    totals = [x.dtype.type(0)]
    for row in x.reshape(3, -1):
        totals.append(totals[-1] + np.sum(row[row > totals[-1] / 20] ** 2))
    return np.array(totals[1:])


def either(x):
    return np.tile(x, 2) if x[0] > 0 else x[x > 0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_growing_loop_is_compiled_a_few_times_for_any_count(device):
    session, x = counted_session(LOOPS, device), with_positives(2, 3)
    for limit in (40, 9, 4):
        assert_close(session.run(["grown"], {"x": x, "limit": limit})["grown"], grown(x, 0.5, limit))
    assert len(session.compiled) <= 4
    assert_close(session.run(["grown"], {"x": x, "limit": 0})["grown"], x)


@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_loops_and_branches_whose_sizes_change(device):
    session = session_of(LOOPS, device)
    for x in (with_positives(7), -with_positives(5), with_positives(0)):
        expected = {
            "capped": grown(x, 0.5, 14),
            "halved": halved(x),
            "scanned": scanned(x),
            "either": either(x),
            "guarded": 2 * x[x > 0][:1] if x.max() > 0 else np.tile(x, 2),
        }
        for name, value in expected.items():
            assert_close(session.run([name], {"x": x, "limit": 20})[name], value, note=name)
    assert session.run(["triangles"], {"limit": 6})["triangles"] == 0 + 0 + 1 + 3 + 6 + 10
    assert_close(session.run(["deep"], {"x": x, "limit": 4})["deep"], grown(x, 1, 18))
    assert len(set(session.run(["drawn"], {"limit": 5})["drawn"])) == 5
    for first in (1, 4):
        assert session.run(["counted"], {"x": x, "limit": 3})["counted"].tolist() == [first, first + 1, first + 2]


def test_gradients_go_through_them():
    def total(point):
        x, w = point[:-1], point[-1]
        return grown(x, w, 15).sum() + halved(x).sum() + scanned(x)[-1] + either(x).sum()

    x = with_positives(8)
    slopes = run(LOOPS, {"x": x, "limit": 15}, fetch=["slopes"])["slopes"]
    point = np.append(x, 0.5).astype(np.float64)
    expected = [(total(point + step) - total(point - step)) / 2e-6 for step in 1e-6 * np.eye(13)]
    np.testing.assert_allclose(np.append(*slopes), expected, 1e-4)


def test_checking_knows_the_sizes_that_the_data_leaves_alone():
    nodes = {"x": "placeholder(float32, [batch, 3])", "k": "variable(3)", "kept": "boolean_mask(x, x[:, 0] > 0)"}
    graph = graph_of(nodes | {"y": "dense(kept, 5)", "z": "zeros(stack([shape(x)[0], k, 2]))"})
    assert [repr(graph.names[name].checked) for name in "yz"] == ["float32[?, 5]", "float32[batch, ?, 2]"]
    assert repr(graph_of(LOOPS.replace("[n]", "[12]")).names["grown"].checked) == "float32[?]"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("zeros([k - 5])", "a size of 0 or more for shape, not -3"),
        ("reshape(x, [k, 5])", "cannot fit 3 elements into [2, 5]"),
        ("range(0, k, k - 2)", "a delta other than 0"),
        ("range(k, 0)", "cannot get to its limit"),
        ("range(k * 100, dtype=int8)", "reaches 199, which int8 cannot hold"),
        ("reduce_sum(x, k - 2)", "needs to know axis before the step runs"),
        ("segment_sum(x, [0, k, 1])", "must be sorted"),
        ("unsorted_segment_sum(x, [0, k, 1], 2)", "the segment 2 is out of range [0, 2)"),
        ("repeat_elements(x, [1, -k, 1])", "cannot repeat -2 times"),
        ("repeat_elements(x, cast([1, k, 1], int64) * 10**12)", "of memory"),
        ("boolean_mask(x, x > 0) + x", "cannot broadcast"),
    ],
)
def test_errors_give_the_sizes_that_were_found(expression, message):
    nodes = VECTOR | {"k": "variable(2)", "out": expression}
    assert message in error_of(nodes, {"x": [1, -1, 2]}).message


def test_the_commands_take_such_a_graph_or_refuse_it_by_name(tfl):
    graph = LOOPS.replace("[n]", "[12]").replace("[grown]", "[grown, loss]") + "train: {loss: loss}"
    graph = graph.replace(
        "nodes:",
        """nodes:
  labels: placeholder(int32, [12])
  logits: dense(boolean_mask(x, x > w)[:, None], 2)
  loss: reduce_sum(sparse_softmax_cross_entropy_with_logits(boolean_mask(labels, x > w), logits))""",
    )
    assert tfl("bench", "g.yaml", "--train", "--seconds", "0.01", "--device", "numpy", graph=graph).code == 0
    assert tfl("optimize", "g.yaml", "-o", "o.yaml").code == 0
    x = with_positives(5)
    results = tfl("run", "o.yaml", "--fetch", "grown", "--feed", f"x={x.tolist()}", "--feed", "limit=15", "--json").json
    np.testing.assert_allclose(results["grown"], grown(x, 0.5, 15), 1e-5)
    assert "loss (boolean_mask)" in tfl("compile", "g.yaml", "--fetch", "loss", "-o", "m.c").err
    assert "grown (while_loop)" in tfl("convert", "g.yaml", "-o", "m.onnx").err


def test_batches_are_refused_if_a_later_stage_writes(tfl):
    nodes = VECTOR | {"v": "variable(0.0)", "y": "x + assign_add(v, reduce_sum(boolean_mask(x, x > 0)))"}
    outcome = tfl("run", "g.yaml", "--feed", "x=[1, 2, 3]", "--batch-size", "2", graph=json.dumps({"nodes": nodes}))
    assert "cannot split a step that writes v" in outcome.err
