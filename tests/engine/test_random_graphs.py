"""Every device agrees with the unoptimized program on numpy, on random graphs as written, after `optimize`, and
compiled once for their open sizes.

TFL_TEST_SEEDS=FIRST:LAST chooses the graphs of the slow test, and `-k` its devices:

    TFL_TEST_SEEDS=0:3000 pytest -n 2 -m slow tests/engine/test_random_graphs.py -k "opencl and written"
"""

import os

import numpy as np
import pytest

from support import SCHEDULES
from support.agreement import assert_agrees, tolerance
from tfl.engine.runtime.lowering.dynamic_shapes import Opening

FORMS = {"written": {}, "optimized": {"after_optimize": True}, "open": {"opening": Opening.ALL}}


@pytest.mark.parametrize("seed", range(32))
def test_simplifying_and_optimizing_change_nothing(seed):
    for form in FORMS.values():
        assert_agrees(seed, "numpy", **form)


@pytest.mark.parametrize("seed", range(15))
def test_compiled_devices_agree(seed):
    assert_agrees(
        seed, SCHEDULES[seed % len(SCHEDULES)], **FORMS[{0: "optimized", 1: "open", 2: "open"}.get(seed % 5, "written")]
    )


def test_only_the_elements_that_rounding_moves_are_excused():
    expected = np.array([1, 1, 1, np.inf, np.nan], np.float32)
    allowed = tolerance(expected, [np.array([1, 1 + 2**-22, np.inf, np.inf, np.nan], np.float32)])
    assert allowed[0] < 1e-6 < allowed[1] < 1e-5 and allowed[2] == np.inf and (allowed[3:] < 1e-37).all()
    assert (tolerance(expected, [expected]) < 1e-37).all()


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("device", ["numpy", *SCHEDULES])
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TFL_TEST_SEEDS", "100:400").split(":"))))
def test_many(seed, device, form):
    assert_agrees(seed, device, **FORMS[form])
