"""The seeds of property tests."""

import os

import pytest


def seeds(quick, slow):
    """Parametrizes `seed`. TFL_TEST_SEEDS=100:200 runs those in place of the usual ones."""
    if given := os.environ.get("TFL_TEST_SEEDS"):
        return pytest.mark.parametrize("seed", range(*map(int, given.split(":"))))
    more = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, quick + slow))
    return pytest.mark.parametrize("seed", [*range(quick), *more])
