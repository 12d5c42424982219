"""bfloat16, against the same ops in float32 and against ml_dtypes' own rounding."""

import ml_dtypes
import numpy as np
import pytest

from support import SCHEDULES, placeholders, run
from support.op_table import ROWS
from tfl import api
from tfl.graphio.diagnostics import TflError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32_ROWS = [
    row
    for row in ROWS
    if row.smooth
    and not row.values_only
    and "float" not in row.expression
    and {a.dtype.name for a in row.inputs.values() if a.dtype.kind == "f"} == {"float32"}
]


@pytest.mark.parametrize("device", ["numpy", *SCHEDULES])
def test_every_operation_rounds_to_even_once(device):
    special = [np.nan, np.inf, -np.inf, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40]
    a = np.concatenate([special, np.random.default_rng(0).normal(size=29)]).astype(np.float32)
    nodes = {"x": "cast(a, bfloat16)", "y": "x * x + 1", "top": "maximum(x, 0.5)", "whole": "cast(x[8:] * 9, int32)"}
    results = run(placeholders({"a": a}) | nodes, {"a": a}, device, list(nodes))
    with np.errstate(all="ignore"):
        x = a.astype(BFLOAT16)
        expected = {"x": x, "y": x * x + BFLOAT16.type(1), "top": np.maximum(x, BFLOAT16.type(0.5))}
    for name, value in (expected | {"whole": (x[8:] * BFLOAT16.type(9)).astype(np.int32)}).items():
        assert results[name].dtype == value.dtype
        np.testing.assert_array_equal(results[name].astype(np.float32), value.astype(np.float32), name)


def _check_rows(rows, device):
    for row in rows:
        narrow = {name: a.astype(BFLOAT16) if a.dtype.kind == "f" else a for name, a in row.inputs.items()}
        wide = {name: a.astype(np.float32) if a.dtype == BFLOAT16 else a for name, a in narrow.items()}
        try:
            actual = run(placeholders(narrow) | {"out": row.expression}, narrow, device)["out"]
        except TflError as error:
            assert "needs float32 or float64" in str(error), row
            continue
        expected = run(placeholders(wide) | {"out": row.expression}, wide)["out"]
        for ours, theirs in zip(*(r if isinstance(r, list) else [r] for r in (actual, expected)), strict=True):
            if theirs.dtype.kind == "f":
                assert ours.dtype in (BFLOAT16, np.float32), row
                allowed = 0.05 * np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
                np.testing.assert_allclose(ours.astype(np.float32), theirs, atol=allowed, err_msg=str(row))


def test_ops_are_close_to_those_in_float32():
    _check_rows(FLOAT32_ROWS, "numpy")


def test_a_norm_that_needs_numpy_beside_a_compiled_device():
    _check_rows([row for row in FLOAT32_ROWS if "'fro'" in row.expression], "cpu")


@pytest.mark.slow
def test_ops_on_the_cpu_device():
    _check_rows(FLOAT32_ROWS, "cpu")


def test_it_trains_and_is_saved_in_16_bits(tfl):
    with open("g.yaml", "w") as file:
        file.write("""
            nodes:
              w: variable(random_normal([3], dtype=bfloat16))
              loss: reduce_sum(square(w - [1, 2, 3]))
              update: minimize(loss, optimizer=sgd, learning_rate=0.25)
        """)
    assert tfl("run", "g.yaml", "--fetch", "update", "--steps", 30, "--save", "w.safetensors").code == 0
    restored = api.load("g.yaml", restore="w.safetensors").variables()["w"]
    assert restored.dtype == BFLOAT16 and restored.tolist() == pytest.approx([1, 2, 3], abs=0.02)
    assert tfl("run", "g.yaml", "--fetch", "w", "--restore", "w.safetensors", "-o", "w.npy").code == 0
    assert np.load("w.npy").tolist() == restored.tolist()
    assert tfl("run", "g.yaml", "--fetch", "w", "--restore", "w.safetensors", "--json").json["w"] == pytest.approx(
        restored.tolist()
    )
    assert "too large for bfloat16" in tfl("run", "g.yaml", "--fetch", "loss", "--feed", "w=[1e39,0,0]").err


def test_its_constants_are_written_and_compared(tfl):
    graph = "nodes:\n  x: placeholder(bfloat16, [2], default=1)\n  y: x * (constant([1.5, -0.1], bfloat16) * 2)\n"
    assert tfl("optimize", "g.yaml", "-o", "o.yaml", "--verify", graph=graph).code == 0
    assert tfl("run", "o.yaml", "--json").json == tfl("run", "g.yaml", "--json").json
    assert tfl("optimize", "g.yaml", "-o", "p.yaml", graph=graph.replace("1.5", "2.5")).code == 0
    assert [change["kind"] for change in tfl("diff", "o.yaml", "p.yaml", "--json").json["changes"]] == ["weight"]
