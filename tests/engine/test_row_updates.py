"""Steps that change a few rows of a large variable."""

import numpy as np
import pytest

from support import SCHEDULES, assert_close, session_of
from tfl.graphio.diagnostics import TflError

TABLE = {"table": "variable(random_normal([5000, 17]))", "ids": "placeholder(int32, [n])"}
IDS = np.array([7, 4999, 7, 0, 12, 7], np.int32)


def _patched(session, fetches, feeds):
    refs = [session.graph.names[name] for name in fetches]
    return tuple(session.prepare(refs, session.conformed(feeds)).signature.patched)


@pytest.mark.parametrize("device", ["numpy", *SCHEDULES])
def test_rows_are_written_in_place_and_only_if_the_step_succeeds(device):
    nodes = TABLE | {
        "rows": "cast(range(shape(ids)[0]), float32)[:, None] * ones([17])",
        "changed": "tensor_scatter_nd_add(tensor_scatter_nd_update(table, ids[:, None], rows), ids[:, None], rows)",
        "write": "assign(table, changed)",
        "total": "reduce_sum(write, 0)",
    }
    session = session_of(nodes, device)
    assert _patched(session, ["total"], {"ids": IDS}) == ("table",)
    held = session.run(["table"])["table"]
    original, expected = held.copy(), held.copy()
    for ids in (IDS, IDS[::-1] // 2, IDS):
        rows = np.arange(len(ids), dtype=np.float32)[:, None]
        expected[ids] = rows
        np.add.at(expected, ids, rows)
        assert_close(session.run(["total"], {"ids": ids})["total"], expected.sum(0), 1e-4)
    place = id(session.state.variables["table"])
    with pytest.raises(TflError, match="out of range"):
        session.run(["total"], {"ids": IDS + 1})
    session.run(["total"], {"ids": IDS})
    assert id(session.state.variables["table"]) == place
    np.testing.assert_array_equal(session.values()["table"], expected)
    np.testing.assert_array_equal(held, original)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_whoever_holds_the_old_value_keeps_it(device):
    nodes = TABLE | {"write": "group(assign(table, tensor_scatter_nd_add(table, ids[:, None], ones([6, 17]))))"}
    session = session_of(nodes, device)
    session.run(["write"], {"ids": IDS})
    held, values = dict(session.state.variables), session.values()["table"]
    before = values.copy()
    session.run(["write"], {"ids": IDS})
    np.testing.assert_array_equal(values, before)
    assert session.values()["table"][7, 0] == before[7, 0] + 3
    session.state.variables = held
    np.testing.assert_array_equal(session.values()["table"], before)


def _trained(settings, device="numpy", dense="", steps=3):
    loss = f"reduce_sum(sin(gather(table, ids))) + reduce_sum(square(gather(table, ids[:2] + 0))){dense}"
    session = session_of(TABLE | {"loss": loss, "update": f"minimize(loss, learning_rate=0.1, {settings})"}, device)
    for step in range(steps):
        session.run(["update"], {"ids": IDS // (step + 1)})
    return session.values(), _patched(session, ["update"], {"ids": IDS})


@pytest.mark.parametrize(
    ("settings", "device"),
    [("optimizer=sgd", "numpy"), ("optimizer=sgd, clipnorm=1", "numpy"), ("optimizer=adagrad", "cpu")],
)
def test_sgd_and_adagrad_touch_only_the_rows_that_they_must(settings, device):
    (sparse, patched), (dense, none) = _trained(settings, device), _trained(settings, dense=" + 0 * reduce_sum(table)")
    assert "table" in patched and not none
    for name, value in dense.items():
        assert_close(sparse[name], value)


@pytest.mark.parametrize("settings", ["optimizer=adam", "optimizer=momentum", "optimizer=sgd, weight_decay=0.1"])
def test_other_rules_move_every_row(settings):
    assert _trained(settings, steps=1)[1] == ()


def test_lazy_adam_leaves_the_other_rows_and_their_moments_alone():
    table = session_of(TABLE).values()["table"].astype(float)
    m, v = np.zeros_like(table), np.zeros_like(table)
    for step in range(1, 4):
        ids, g = IDS // step, np.zeros_like(table)
        np.add.at(g, ids, np.cos(table[ids]))
        np.add.at(g, ids[:2], 2 * table[ids[:2]])
        m[ids], v[ids] = 0.9 * m[ids] + 0.1 * g[ids], 0.999 * v[ids] + 0.001 * g[ids] ** 2
        table[ids] -= 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * m[ids] / (v[ids] ** 0.5 + 1e-7)
    values, patched = _trained("optimizer=adam, lazy=true")
    assert len(patched) == 3
    assert_close(values["table"], table.astype(np.float32))


def test_lazy_adam_is_refused_where_it_would_move_every_row():
    with pytest.raises(TflError, match="cannot be lazy with gradient_accumulation_steps"):
        _trained("optimizer=adam, lazy=true, gradient_accumulation_steps=2")
