"""What the tests share."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tfl.devices.discovery import Machine, usable_opencl
from tfl.engine.graph.build import build_graph
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import SourceFile, TflError
from tfl.graphio.syntax.document import parse_document

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "samples"
TFL = [sys.executable, "-P", "-m", "tfl.cli"]
COMPILED = ["cpu", "opencl"]  # The devices that write kernels.
DEVICES = ["numpy", *COMPILED]
SCHEDULES = [*COMPILED, "gpu-schedule"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def lines(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


def tfl_process(*arguments, env=None, prefix=(), **options):
    command = [*prefix, *TFL, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **(env or {})}, timeout=600, **options
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def mpiexec(ranks):
    """The words that start a command on several ranks."""
    program = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    assert program or not os.environ.get("CI"), "CI needs MPI"
    return [program or pytest.skip("there is no mpiexec"), "-n", str(ranks)]


def program(name):
    """The path of a program that CI installs. Elsewhere, a test that needs a missing one is skipped."""
    assert shutil.which(name) or not os.environ.get("CI"), f"CI needs {name}"
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def examples(page, language):
    """`page` may end in `#HEADING`, for only that section."""
    file, _, heading = page.partition("#")
    text = (ROOT / file).read_text("utf-8")
    text = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0] if heading else text
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def graph_of(text):
    """A graph from a whole file's text, or from a mapping of nodes."""
    text = json.dumps({"nodes": text}) if isinstance(text, dict) else textwrap.dedent(text)
    return build_graph(parse_document(SourceFile("g.yaml", text)))


@functools.cache
def machine(device):
    """`gpu-schedule` is the OpenCL device, scheduled as if it were a large GPU."""
    if device in ("opencl", "gpu-schedule") and not usable_opencl():
        assert not os.environ.get("CI"), "CI needs a working OpenCL driver"
        pytest.skip("there is no OpenCL driver")
    if device != "gpu-schedule":
        return Machine(device)
    return with_target(is_gpu=True, units=132, local_bytes=32768)


def with_target(device="opencl", **properties):
    """A device, scheduled for other hardware."""
    import copy

    other = copy.copy(machine(device))
    other.choice = copy.copy(other.choice)
    other.choice.target = other.choice.target._replace(**properties)
    return other


def session_of(graph, device="numpy", **options):
    graph = graph if hasattr(graph, "names") else graph_of(graph)
    return Session(graph, machine(device) if isinstance(device, str) else device, **options)


def run(graph, feeds=None, device="numpy", fetch=None, training=False, **options):
    session = session_of(graph, device, **options)
    return session.run(fetch or session.graph.outputs, feeds, Mode(training))


def error_of(graph, feeds=None, device="numpy"):
    with pytest.raises(TflError) as raised:
        run(graph, feeds, device)
    return raised.value.first


def placeholders(feeds):
    return {
        name: f"placeholder({'string' if a.dtype.kind in 'TU' else a.dtype}, {list(a.shape)})"
        for name, a in feeds.items()
    }


def assert_close(actual, expected, tolerance=1e-5, note=""):
    """Relative to the largest expected value, with types, shapes, NaNs and infinities exactly alike."""
    if isinstance(expected, list):
        assert len(actual) == len(expected), note
        for one, other in zip(actual, expected, strict=True):
            assert_close(one, other, tolerance, note)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, note)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * min(max(float(scale), 0.1), 100), err_msg=note)


def finite_differences(function, x, positions, step=1e-6):
    """The derivative of a scalar function at some flat positions of the float64 array `x`."""

    def moved(position, by):
        other = x.copy()
        other.flat[position] += by
        return function(other)

    return np.array([(moved(position, step) - moved(position, -step)) / (2 * step) for position in positions])
