"""The op table without TensorFlow: finite differences check the gradients, and numpy checks OpenCL."""

import numpy as np
import pytest

from support import COMPILED, ROOT, SCHEDULES, assert_close, finite_differences, machine, session_of
from support.op_runs import differentiable, nodes_and_feeds, results_of, tolerance
from support.op_table import ROWS, TESTED_ELSEWHERE
from tfl.engine.ops.registry import ALIASES, public_ops

MAY_FALL_BACK = {
    "matrix_inverse",
    "inv",
    "det",
    "solve",
    "cholesky",
    "qr",
    "svd",
    "eigh",
    "norm",
    "sort",
    "argsort",
    "top_k",
    "as_string",
}


def test_every_op_has_a_row():
    covered = {name for row in ROWS for name in row.ops}
    for path, names in TESTED_ELSEWHERE.items():
        text = (ROOT / "tests" / path).read_text()
        covered |= {name for name in names.split() if f"{name}(" in text}
    assert {*(op.name for op in public_ops()), *ALIASES} - covered == set()


def _in_float64(row):
    return row._replace(
        inputs={name: a.astype(np.float64) if a.dtype.kind == "f" else a for name, a in row.inputs.items()}
    )


SMOOTH = [row for row in ROWS if row.smooth and differentiable(row) and not row.ops & {"placeholder", "cast_like"}]


@pytest.mark.parametrize(
    "row", [row for row in SMOOTH if all(a.dtype != np.float16 for a in row.inputs.values())], ids=str
)
def test_first_and_second_derivatives_match_finite_differences(row):
    nodes, feeds = nodes_and_feeds(_in_float64(row))
    if "slopes" not in nodes:
        pytest.skip("it has no float result")
    names = differentiable(row)
    nodes["steepness"] = "add_n([reduce_sum(sin(slope)) for slope in slopes])"
    nodes["curvatures"] = f"gradients(steepness, [{', '.join(names)}])"
    session = session_of(nodes)
    for scalar, gradients in (("total", "slopes"), ("steepness", "curvatures")):
        if (
            scalar == "steepness"
            and row.ops & {"elu", "sigmoid_cross_entropy_with_logits"}
            and 0 in feeds.get("y", [1])
        ):
            continue  # The second derivative is taken at a seam.
        for name, gradient in zip(names, session.run([gradients], feeds)[gradients], strict=True):
            positions = np.random.default_rng(0).permutation(gradient.size)[:5]

            def function(value, name=name, scalar=scalar):
                return session.run([scalar], feeds | {name: value})[scalar]

            expected = finite_differences(function, feeds[name], positions)
            np.testing.assert_allclose(
                gradient.ravel()[positions], expected, rtol=1e-4, atol=1e-5 * max(1, np.abs(gradient).max(initial=0))
            )


def _first_rows():
    """The first row of each op, which is as much as CI has time to compile."""
    seen, numbers = set(), []
    for number, row in enumerate(ROWS):
        if not row.ops <= seen:
            numbers.append(number)
            seen |= row.ops
    return numbers


def _agrees_with_numpy(number, device, among=None):
    row, (*expected, _), (*actual, fallbacks) = (
        ROWS[number],
        results_of(number, "numpy"),
        results_of(number, device, among),
    )
    for ours, theirs in zip(actual, expected, strict=True):
        for one, other in zip(ours, theirs, strict=True):
            assert_close(one, other, tolerance(row, other))
    lacks_double = not machine(device).choice.target.has_double
    assert (
        not fallbacks
        or lacks_double
        or row.ops & MAY_FALL_BACK
        or any(a.dtype.kind == "T" for a in row.inputs.values())
    )


@pytest.mark.parametrize("number", _first_rows(), ids=lambda number: str(ROWS[number]))
@pytest.mark.parametrize("device", COMPILED)
def test_compiled_devices_agree_with_numpy(device, number):
    _agrees_with_numpy(number, device, _first_rows())


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(ROWS)), ids=lambda number: str(ROWS[number]))
@pytest.mark.parametrize("device", SCHEDULES)
def test_every_row_agrees_with_numpy(device, number):
    _agrees_with_numpy(number, device)
