"""Checks a random graph's steps on a device against the unoptimized program on numpy.

Each element has a tolerance of its own, found by running the reference a few more times with bad rounding. So a
well-conditioned element is held to some dozens of ulps, an integer to every bit, and a cancellation fails no one.
"""

import copy
import functools

import numpy as np

from support import graph_of, machine, session_of
from support.random_graphs import WIDE, random_graph
from support.rounding import SloppyDevice
from tfl.cli.output.graph_file import GraphOutput
from tfl.engine.graph.build import build_graph
from tfl.engine.optimizer.passes import PASSES, Setting, optimize
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import HostOnly
from tfl.graphio.diagnostics import TflError

_SLOPPY_RUNS = 6
_MARGIN = 8  # Errors can cancel in all the sloppy runs, but hardly ever by this much.


def _results(graph, steps, device, opening=Opening.DATA_DEPENDENT, **options):
    """Every array of every step, by a name that says which it is."""
    session, found = session_of(graph, device, **options), {}
    session.opening = opening
    for number, feeds in enumerate(steps):
        known = {name: value for name, value in feeds.items() if graph.find(name)}
        for name, value in session.run(graph.outputs, known, Mode(training=True)).items():
            items = value if isinstance(value, list) else [value]
            found |= {f"{name}:{i} in step {number}": item for i, item in enumerate(items)}
    return found


@functools.lru_cache(maxsize=1)
def _reference(seed):
    case = random_graph(seed, variety=WIDE)
    graph, steps = graph_of(case.text), [case.feeds, *case.later_feeds]
    try:
        expected = _results(graph, steps, "numpy", optimize=False)
    except TflError:  # The last step may have other sizes, which not every graph takes.
        steps.pop()
        expected = _results(graph, steps, "numpy", optimize=False)
    sloppy = []
    for run in range(_SLOPPY_RUNS):
        devices = copy.copy(machine("numpy"))
        devices.choice = SloppyDevice(devices.host, run, case.exact)
        sloppy.append(_results(graph, steps, devices, optimize=False))
    return (
        case,
        steps,
        {name: (value, tolerance(value, [run[name] for run in sloppy])) for name, value in expected.items()},
    )


def _distance(a, b):
    """0 between equal infinities and between NaNs, and infinite between one of those and anything else."""
    with np.errstate(all="ignore"):
        gaps = np.abs(a.astype(np.float64) - b.astype(np.float64))
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gaps), np.inf, gaps))


def tolerance(expected, sloppy):
    if expected.dtype.kind != "f":
        return None
    moved = np.max([_distance(expected, other) for other in sloppy], axis=0)
    usual, limits = moved[np.isfinite(moved)], np.finfo(expected.dtype)
    floor = np.median(usual) if usual.size else 0
    # An element may come back to its bits in every run by chance. Only where none moved are the bits certain.
    ulp = np.where(np.isfinite(expected), np.abs(expected), 0) * float(limits.eps) * bool(moved.any())
    return _MARGIN * np.where(moved > 0, np.maximum(moved, floor), ulp) + float(limits.tiny)


def optimized_graph(text):
    """What `tfl optimize` would write, as it is read back."""
    passes = [name for name in PASSES if name != "fast-math"]
    optimized = optimize(graph_of(text), passes, Setting(HostOnly(machine("numpy").host), {}))
    return build_graph(GraphOutput(optimized, None).document())


def assert_agrees(seed, device, after_optimize=False, opening=Opening.DATA_DEPENDENT):
    case, steps, expected = _reference(seed)
    results = _results(optimized_graph(case.text) if after_optimize else graph_of(case.text), steps, device, opening)
    assert results.keys() == expected.keys()
    for name, (wanted, allowed) in expected.items():
        actual = results[name]
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), f"{name}\n{case.text}"
        wrong = np.asarray(actual != wanted if allowed is None else _distance(actual, wanted) > allowed)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            within = "" if allowed is None else f" within {allowed[at]:.3g}"
            found = f"{wrong.sum()} of {wrong.size} elements, first at {at}: {actual[at]!s}, not {wanted[at]!s}{within}"
            raise AssertionError(f"seed {seed} on {device}: {name} differs in {found}\n{case.text}")
