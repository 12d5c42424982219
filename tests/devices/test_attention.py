"""Attention that never stores its scores, against the same graph written out on numpy."""

import numpy as np
import pytest

from support import assert_close, machine, placeholders, run, session_of, with_target
from tfl.engine.runtime.lowering.dynamic_shapes import Opening

RANDOM = np.random.default_rng(3)
TURNED = "transpose({}, [0, 2, 1, 3])"
SCORES = f"matmul({TURNED.format('q')}, transpose(k, [0, 2, 3, 1])) / 4"


def _mixed(weights):
    return TURNED.format(f"matmul({weights}, {TURNED.format('v')})")


# An expression, and its batch, queries, keys, heads, heads of keys, and depth.
FORMS = {
    "causal": ("attend(q, k, v, causal=true)", (2, 75, 75, 2, 2, 16)),
    "grouped and padded": ("attend(q, k, v, mask=seen, causal=true)", (2, 33, 67, 4, 2, 32)),
    "long": ("attend(q, k, v, causal=true)", (1, 257, 300, 1, 1, 24)),
    "one query": ("attend(q, k, v, mask=seen)", (2, 1, 70, 6, 2, 64)),
    "one query in parts": ("attend(q, k, v, mask=seen)", (3, 1, 801, 10, 2, 96)),
    "three queries": ("attend(q, k, v, causal=true)", (1, 3, 64, 2, 2, 4)),
    "added mask": (_mixed(f"softmax({SCORES} + cast(~seen, float32)[:, None, None] * -3.4e38)"), (2, 40, 99, 3, 3, 16)),
    "capped": (_mixed(f"softmax(5 * tanh({SCORES} / 5) + sin(cast(range(64), float32)))"), (1, 64, 64, 2, 2, 8)),
}


def _feeds(batch, queries, keys, heads, groups, depth):
    shapes = {"q": (queries, heads), "k": (keys, groups), "v": (keys, groups)}
    feeds = {name: RANDOM.normal(size=(batch, *shape, depth)).astype(np.float32) for name, shape in shapes.items()}
    seen = np.arange(keys) < RANDOM.integers(1, keys + 1, (batch, 1))
    seen[0] = seen[0, ::-1]  # Padded at the start, so that the first blocks are hidden.
    return feeds | {"seen": seen}


def _kinds(session):
    kinds = []
    session.on_compile = lambda plan: kinds.extend(k.kind for k in plan.segments[0].executable.compiled.kernels)
    return kinds


def _check(form, device, kernels=2):
    expression, sizes = FORMS[form]
    feeds = _feeds(*sizes)
    nodes = placeholders(feeds) | {"y": expression, "slopes": "gradients(sin(y), [q, k, v])"}
    kinds = _kinds(session := session_of(nodes, device))
    results, expected = session.run(["y", "slopes"], feeds), run(nodes, feeds, fetch=["y", "slopes"])
    assert kinds.count("attention") == kernels
    assert_close([results["y"], *results["slopes"]], [expected["y"], *expected["slopes"]], 2e-5)


@pytest.mark.parametrize("form", ["grouped and padded", "one query", "one query in parts"])
def test_values_and_gradients(form):
    _check(form, "cpu")


@pytest.mark.parametrize("form", [f if f == "capped" else pytest.param(f, marks=pytest.mark.slow) for f in FORMS])
def test_values_and_gradients_on_a_gpu(form):
    """The gradients of the queries and of the keys are a kernel each. A few queries get plain products."""
    _check(form, machine("gpu-schedule"), kernels=3 if FORMS[form][1][1] > 3 else 0)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "opencl", (32, 16), (16, 32), (4, 16)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_on_every_vector_unit(form, device):
    is_named = isinstance(device, str)
    _check(form, machine(device) if is_named else with_target("cpu", vector_bytes=device[0], registers=device[1]))


def test_one_compilation_serves_every_length_in_memory_that_grows_with_it():
    nodes = {name: f"placeholder(float32, [1, {size}, 2, 16])" for name, size in zip("qkv", "mnn", strict=True)}
    nodes |= {"seen": "placeholder(bool, [1, n])", "y": "attend(q, k, v, mask=seen)"}
    kinds = _kinds(session := session_of(nodes, "cpu"))
    session.opening = Opening.LENGTHS
    for queries, keys in [(50, 40), (1, 1), (2, 31), (32, 32), (33, 129), (17, 2)]:
        feeds = _feeds(1, queries, keys, 2, 2, 16)
        assert_close(session.run(["y"], feeds)["y"], run(nodes, feeds, fetch=["y"])["y"])
    assert kinds.count("attention") == 1


@pytest.mark.parametrize("guard", ["{}", "where(is_nan({0}), 0, {0})"])
def test_a_row_that_sees_no_key_and_a_nan_are_as_written(guard):
    feeds = _feeds(2, 9, 40, 1, 1, 4)
    feeds["seen"][1], feeds["q"][0, 3, 0, 0] = False, np.nan
    weights = {"w": f"softmax(where(seen[:, None, None], {SCORES}, -inf))"}
    nodes = placeholders(feeds) | weights | {"y": _mixed(guard.format("w"))}
    kinds = _kinds(session := session_of(nodes, "cpu"))
    assert_close(session.run(["y"], feeds)["y"], run(nodes, feeds, fetch=["y"])["y"])
    assert "attention" in kinds


@pytest.mark.parametrize("device", ["numpy", "cpu", pytest.param("gpu-schedule", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("mask", "queries", "blind"), [("seen", 40, 7), ("null", 45, 5)])
def test_a_query_that_sees_no_key_gives_zeros_and_learns_nothing(device, mask, queries, blind):
    """It is padded on the left, or comes before the first key."""
    feeds = _feeds(2, queries, 40, 2, 1, 8) | {"seen": np.tile(np.arange(40) >= blind, (2, 1))}
    nodes = {"y": f"attend(q, k, v, {mask}, true)", "slopes": "gradients(sin(y), [q, k, v])"}
    session = session_of(placeholders(feeds) | nodes, machine(device))
    kinds = _kinds(session) if device != "numpy" else []
    found = session.run(["y", "slopes"], feeds)
    cuts = {"q": blind, "k": blind * (mask == "seen"), "v": blind * (mask == "seen")}
    rest = {name: feeds[name][:, cut:] for name, cut in cuts.items()}
    expected = run(placeholders(rest) | nodes | {"y": "attend(q, k, v, causal=true)"}, rest, fetch=["y", "slopes"])
    parts = zip([expected["y"], *expected["slopes"]], [blind, *cuts.values()], strict=True)
    padded = [np.pad(part, [(0, 0), (cut, 0), (0, 0), (0, 0)]) for part, cut in parts]
    assert_close([found["y"], *found["slopes"]], padded, 2e-5)
    assert device == "numpy" or "attention" in kinds


@pytest.mark.parametrize("device", ["cpu", "gpu-schedule"])
def test_scores_that_an_earlier_segment_has_made(device):
    """Their scale comes from numpy, so the step is cut between the scores and the softmax."""
    feeds = _feeds(1, 20, 40, 1, 1, 4)
    nodes = {"scores": SCORES.removesuffix(" / 4"), "scale": "1 / sort(reshape(scores, [-1]))[-1]"}
    nodes["y"] = _mixed("softmax(scores * scale)")
    assert_close(*(run(placeholders(feeds) | nodes, feeds, on, ["y"])["y"] for on in (device, "numpy")))


def test_open_lengths_need_no_float64_for_the_scale():
    """Many GPUs have none, and the step would go to numpy and back for one number."""
    nodes = dict.fromkeys("qkv", "placeholder(float32, [1, n, 1, 4])") | {"y": "attend(q, k, v)"}
    feeds, plans = {name: x for name, x in _feeds(1, 40, 40, 1, 1, 4).items() if name in nodes}, []
    session = session_of(nodes, with_target(has_double=False), opening=Opening.ALL, on_compile=plans.append)
    assert_close(session.run(["y"], feeds)["y"], run(nodes, feeds)["y"])
    assert not plans[0].fallbacks


def test_weights_that_are_fetched_too_are_stored():
    feeds = _feeds(1, 9, 40, 1, 1, 4)
    nodes = placeholders(feeds) | {"w": f"softmax({SCORES})", "y": _mixed("w")}
    results, expected = (run(nodes, feeds, device, ["y", "w"]) for device in ("cpu", "numpy"))
    assert_close(list(results.values()), list(expected.values()))
