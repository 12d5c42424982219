"""The vector units that C kernels can be written for."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Mapping
from typing import NamedTuple

from tfl.devices.compiler.target import Target
from tfl.devices.cpu.threads import working_toolchain
from tfl.devices.cpu.toolchain import Toolchain
from tfl.graphio.diagnostics import TflError, announce, listed


class VectorUnit(NamedTuple):
    macro: str  # That a compiler defines when it may use the unit.
    vector_bytes: int
    registers: int
    # For each narrow precision that the unit can have, the macro of the instructions that make it quicker than float32.
    precisions: Mapping[str, str] = {}


# Best first.
VECTOR_UNITS = {
    "avx512": VectorUnit("__AVX512VL__", 64, 32, {"bfloat16": "__AVX512BF16__", "int8": "__AVX512VNNI__"}),
    "avx2": VectorUnit("__AVX2__", 32, 16, {"int8": "__AVX2__"}),
    "neon": VectorUnit(
        "__aarch64__", 16, 32, {"bfloat16": "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC", "int8": "__ARM_FEATURE_DOTPROD"}
    ),
    "sse2": VectorUnit("__SSE2__", 16, 16),
    "none": VectorUnit("__STDC__", 4, 16),
}
# Intel's processors with AMX, and Apple's, have products of bfloat16 in vectors, but run them no faster than float32.
_SLOW_IN_BFLOAT16 = ("__AMX_BF16__", "__AMXBF16__", "__APPLE__")
_USUAL_UNITS = {"x86_64": "avx2", "amd64": "avx2", "arm64": "neon", "aarch64": "neon"}


def best_unit(toolchain: Toolchain) -> str:
    return next((name for name, unit in VECTOR_UNITS.items() if toolchain.defines(unit.macro)), "none")


def quick_precisions(toolchain: Toolchain) -> list[str]:
    """Those in which the compiler's processor multiplies faster than in float32."""
    is_slow = any(map(toolchain.defines, _SLOW_IN_BFLOAT16))
    macros = VECTOR_UNITS[best_unit(toolchain)].precisions
    return [name for name, macro in macros.items() if toolchain.defines(macro) and not (is_slow and name == "bfloat16")]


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


def c_target(unit: str, threads: int, precision: str = "float32") -> Target:
    """A unit that is named is taken to have all the instructions that it can have. `native` has this machine's."""
    _, vector_bytes, registers, precisions = VECTOR_UNITS[unit_named(unit)]
    is_quick = precision in precisions
    if is_quick and unit == "native":
        with contextlib.suppress(TflError):  # Without a compiler, the unit is a guess anyway.
            is_quick = precision in quick_precisions(working_toolchain())
    precision = precision if is_quick else "float32"
    return Target(False, threads, vector_bytes, registers, 0, 1, has_double=True, language="c", precision=precision)
