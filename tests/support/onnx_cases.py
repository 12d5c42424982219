"""ONNX's own node tests, and a way to run a model in tfl."""

import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from support import session_of
from tfl.engine.graph.build import build_graph
from tfl.engine.graph.unsupported_nodes import require_supported
from tfl.engine.graph.warnings import roots
from tfl.graphio.models import read_document

MAY_FALL_BACK = {"argsort", "bitcast", "det"}


def _has_one_answer(case):
    """Not those that expect numpy's random draws, or leave out an input."""
    is_fed = all(value is not None for inputs, _ in case.data_sets for value in inputs)
    return is_fed and "bernoulli" not in case.name


@functools.cache
def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if _has_one_answer(case)}


def imported(model, trainable=False):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        return build_graph(read_document(path, trainable=trainable))


def run_graph(graph, feeds, device="numpy"):
    """The outputs in order, and the plan that gave them."""
    session, plans = session_of(graph, device), []
    session.on_compile = plans.append
    results = session.run(graph.outputs, feeds)
    return [results[output.name] for output in graph.document.outputs], plans[0]


def _array(value):
    array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    return array.astype("T") if array.dtype.kind in "OU" else array


def check_case(case, device):
    """Raises TflError if the model is refused, and AssertionError if it gives a wrong value."""
    graph = imported(case.model)
    require_supported(graph, roots(graph))
    for inputs, expected in case.data_sets:
        feeds = {value.name: _array(given) for value, given in zip(case.model.graph.input, inputs, strict=True)}
        results, plan = run_graph(graph, feeds, device)
        for actual, wanted in zip(results, map(_array, expected), strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.name == "bfloat16":  # ONNX's own runner allows it two steps.
                np.testing.assert_allclose(actual.astype(np.float32), wanted.astype(np.float32), 2**-6, case.atol)
            elif wanted.dtype.kind == "f":
                np.testing.assert_allclose(actual, wanted, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(actual, wanted)
        numeric = {i.prim for i in plan.fallbacks if all(x.dtype.kind != "T" for x in (*i.inputs, *i.outputs))}
        assert numeric <= MAY_FALL_BACK
