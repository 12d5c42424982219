"""numpy, OpenCL and the unoptimized program agree on random graphs.

TFL_TEST_SEEDS=FIRST:LAST chooses the graphs of the slow test.
"""

import os

import pytest

from support import assert_close, graph_of, session_of
from support.random_graphs import random_graph
from tfl.engine.runtime.step_program import Mode


def two_steps(graph, case, device, **options):
    session = session_of(graph, device, **options)
    return [list(session.run(graph.outputs, case.feeds, Mode(training=True)).values()) for _ in range(2)]


def check(seed, *devices):
    case = random_graph(seed)
    graph = graph_of(case.text)
    expected = two_steps(graph, case, "numpy", optimize=False)
    for device in devices:
        assert_close(two_steps(graph, case, device), expected, 1e-3, case.text)


@pytest.mark.parametrize("seed", range(100))
def test_optimizing_changes_nothing(seed):
    check(seed, "numpy")


@pytest.mark.parametrize("seed", range(24))
def test_opencl_agrees(seed):
    check(seed, "opencl" if seed % 3 else "gpu-schedule")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TFL_TEST_SEEDS", "100:400").split(":"))))
def test_many_graphs(seed):
    check(seed, "numpy", "opencl", *["gpu-schedule"] * (seed % 8 == 0))
