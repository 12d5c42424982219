"""The vector units that C kernels can be written for."""

from __future__ import annotations

import platform
from typing import NamedTuple

from tfl.devices.compiler.target import Target
from tfl.devices.cpu.threads import working_toolchain
from tfl.devices.cpu.toolchain import Toolchain
from tfl.graphio.diagnostics import TflError, announce, listed


class VectorUnit(NamedTuple):
    macro: str  # That a compiler defines when it may use the unit.
    vector_bytes: int
    registers: int


# Best first.
VECTOR_UNITS = {
    "avx512": VectorUnit("__AVX512VL__", 64, 32),
    "avx2": VectorUnit("__AVX2__", 32, 16),
    "neon": VectorUnit("__aarch64__", 16, 32),
    "sse2": VectorUnit("__SSE2__", 16, 16),
    "none": VectorUnit("__STDC__", 4, 16),
}
_USUAL_UNITS = {"x86_64": "avx2", "amd64": "avx2", "arm64": "neon", "aarch64": "neon"}


def best_unit(toolchain: Toolchain) -> str:
    return next((name for name, unit in VECTOR_UNITS.items() if toolchain.defines(unit.macro)), "none")


def unit_named(name: str) -> str:
    """`native` is the best that this machine's compiler may use."""
    if name != "native":
        return name
    try:
        return best_unit(working_toolchain())
    except TflError as error:
        unit = _USUAL_UNITS.get(platform.machine().lower(), "none")
        message = f"writing for the vector unit {unit}, which is a guess, since {error.first.message}"
        announce(message, f"to choose, pass --target {listed(VECTOR_UNITS, 'or')}")
        return unit


def c_target(unit: str, threads: int) -> Target:
    _, vector_bytes, registers = VECTOR_UNITS[unit]
    return Target(False, threads, vector_bytes, registers, 0, 1, has_double=True, language="c")
