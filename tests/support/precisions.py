"""Sessions in a narrow precision, and what they round their operands to."""

import numpy as np

from support import session_of, with_target
from tfl.devices.cpu.vector_units import c_target


def started(nodes, precision, unit="avx512", weights=None, threads=3, **options):
    device = with_target("cpu", **c_target(unit, threads)._replace(precision=precision)._asdict())
    session = session_of(nodes, device, timings=[], **options)
    session.state.variables.update(weights or {})
    return session


def count(session, words):
    return len({t.kernel for t in session.timings if words in t.schedule and not t.kernel.startswith("pack")})


def assert_near(found, expected, share=2e-6):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max())


def as_bytes(x):
    """Each 32 along the last axis become multiples of their largest over 127."""
    groups = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)]).reshape(*x.shape[:-1], -1, 32)
    scales = np.maximum(np.abs(groups).max(-1, keepdims=True), np.float32(2.0**-95)) * np.float32(1 / 127)
    scales = (scales.view(np.int32) & ~3).view(np.float32)
    rounded = np.rint(groups * (1 / scales).astype(np.float64)) * scales
    return rounded.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]
