import numpy as np
import pytest

from support import DEVICES, error_of, graph_of, run, session_of
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.graphio.diagnostics import TflError

pytestmark = pytest.mark.parametrize("device", DEVICES)


def test_a_read_sees_the_last_write_that_it_depends_on(device):
    nodes = {
        "v": "variable(2.0)",
        "first": "assign_add(v, 1)",
        "second": "assign(v, v * 10, after=[first])",
        "before": "v + 0.5",
        "between": "identity(v + 0.5, after=[first])",
        "through_inputs": "second * 0 + v",
        "named_earlier": "identity(before, after=[second])",
    }
    results = run(nodes, device=device, fetch=["before", "between", "through_inputs", "named_earlier", "v", "first"])
    assert results == {"before": 2.5, "between": 3.5, "through_inputs": 30, "named_earlier": 2.5, "v": 30, "first": 3}


def test_two_variables_swap_without_a_temporary(device):
    session = session_of({"a": "variable(1)", "b": "variable(2)", "swap": "group(assign(a, b), assign(b, a))"}, device)
    assert session.run(["swap", "a", "b"]) == {"swap": None, "a": 2, "b": 1}
    assert session.run(["swap", "a", "b"]) == {"swap": None, "a": 1, "b": 2}


def test_unordered_writes_are_an_error_only_when_both_run(device):
    nodes = {"v": "variable(0)", "up": "assign_add(v, 1)", "down": "assign_sub(v, 1)"}
    error = error_of(nodes, device=device)
    assert "up" in error.message and "down" in error.message and "after=" in error.help
    assert run(nodes, device=device, fetch=["down"]) == {"down": -1}


def test_a_failed_step_changes_nothing(device):
    nodes = {
        "v": "variable(0)",
        "i": "placeholder(int32, [])",
        "bump": "assign_add(v, 1)",
        "item": "gather([5, 6], i)",
        "step": "global_step()",
    }
    session = session_of(nodes, device)
    session.run(["bump", "item"], {"i": 0})
    with pytest.raises(TflError, match=r"item: index 2 is out of range \[0, 2\)"):
        session.run(["bump", "item"], {"i": 2})
    assert session.run(["v", "step"]) == {"v": 1, "step": 1}


def test_a_step_runs_only_what_it_needs(device):
    nodes = {
        "v": "variable(0)",
        "x": "placeholder(int32, [3])",
        "hidden": "assign_add(v, 1) + 1 // x",
        "out": "hidden + 1",
        "count": "size(hidden)",
    }
    session = session_of(nodes, device)
    assert session.run(["count", "v"]) == {"count": 3, "v": 0}
    assert session.run(["out", "v"], {"hidden": [1, 2, 3]})["out"].tolist() == [2, 3, 4]
    assert session.run(["v"]) == {"v": 0}


def test_initial_values_may_use_other_variables_and_are_drawn_once(device):
    nodes = {"w": "variable(random_normal([3]))", "copy": "variable(w * 2)", "move": "assign_add(w, ones([3]))"}
    session = session_of(nodes, device)
    first = session.run(["copy", "w"])
    session.run(["move"])
    np.testing.assert_array_equal(first["copy"], first["w"] * 2)
    np.testing.assert_array_equal(session.run(["copy"])["copy"], first["copy"])


def test_a_variable_without_a_value_must_be_assigned_first(device):
    nodes = {"v": "variable(shape=[2], dtype=int32)", "set": "assign(v, [1, 2])", "read": "v + 1"}
    session = session_of(nodes, device)
    with pytest.raises(TflError, match="v is read before it has a value"):
        session.run(["read"])
    session.run(["set"])
    assert session.run(["read"])["read"].tolist() == [2, 3]


def test_the_step_and_the_mode(device):
    session = session_of({"x": "constant(1.0, float64) * (global_step() / 3)", "mode": "training()"}, device)
    assert session.run(["x", "mode"]) == {"x": 0, "mode": False}
    assert session.run(["x", "mode"], mode=Mode(training=True)) == {"x": 1 / 3, "mode": True}


def test_collections_list_nodes_in_file_order_wherever_they_are_asked_for(device):
    nodes = {
        "everything": "stack(collection(losses))",
        "penalty": "add_n([l2_loss(w) for w in collection(trainable_variables)], collections=[losses])",
        "a": "variable(2.0)",
        "frozen": "variable(9.0, trainable=false)",
        "data": "identity(a + frozen, collections=[losses])",
        "count": "size(stack(collection(variables)))",
    }
    results = run(nodes, device=device, fetch=["everything", "count"])
    assert (results["everything"].tolist(), results["count"]) == ([2, 11], 2)


def test_an_assertion_acts_when_it_is_fetched_or_waited_for(device):
    nodes = {
        "x": "placeholder(float32, [2])",
        "ok": "assert_that(x > 0, 'x must be positive')",
        "free": "x + 1",
        "guarded": "log(x, after=[ok])",
    }
    session = session_of(nodes, device)
    assert session.run(["free"], {"x": [1, -1]})["free"].tolist() == [2, 0]
    for fetch in ("ok", "guarded"):
        with pytest.raises(TflError, match="ok: x must be positive"):
            session.run([fetch], {"x": [1, -1]})


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("7 // (i - 3)", "division by zero"),
        ("7 % (i - 3)", "division by zero"),
        ("2 ** -i", "negative power"),
        ("gather([1.0, 2.0], -i)", "index -3 is out of range"),
        ("constant([1, 2])[i]", "index 3 is out of range"),
        ("gather_nd(eye(3), [[0, i]])", "index 3 is out of range"),
        ("scatter_nd([[i]], [1.0], [2])", "index 3 is out of range"),
        ("slice(range(4), [i], [2])", "does not fit"),
        ("sparse_softmax_cross_entropy_with_logits([i], zeros([1, 3]))", "label 3 is out of range"),
        ("inv(fill([2, 2], cast(i, float32)))", "singular"),
        ("check_numerics(log(cast(i - 3, float32)))", "infinity"),
        ("string_to_number(as_string(i) + 'x')", "cannot be read"),
    ],
)
def test_faults_that_only_running_finds_name_their_node(device, expression, message):
    error = error_of({"i": "placeholder(int32, [])", "culprit": expression, "out": "culprit * 1"}, {"i": 3}, device)
    assert message in error.message and error.node == "culprit"


def test_a_fed_size_gets_a_plan_of_its_own_and_other_feeds_do_not(device):
    session, plans = (
        session_of(
            graph_of({"n": "placeholder(int32, [])", "x": "placeholder(float32, [])", "out": "fill([n], x)"}), device
        ),
        [],
    )
    session.on_compile = plans.append
    results = [session.run(["out"], {"n": n, "x": x})["out"].tolist() for n, x in ((2, 1), (2, 5), (3, 5), (2, 7))]
    assert (results, len(plans)) == ([[1, 1], [5, 5], [5, 5, 5], [7, 7]], 2)
