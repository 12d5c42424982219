"""The languages that kernels are written in. A dialect holds the few spellings in which they differ.

Types have the same names in all of them: `f32`, `u8`, and `f32x16` for a vector of 16 lanes. What needs more than a
spelling is a function in the dialect's library; see library.py.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tfl.devices.compiler.emit.operations import storage_type
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.target import Target

_OPENCL_TYPES = {
    "f32": "float", "f64": "double", "i8": "char", "i16": "short", "i32": "int", "i64": "long",
    "u8": "uchar", "u16": "ushort", "u32": "uint", "u64": "ulong",
}  # fmt: skip


class Dialect(ABC):
    library: str  # The file of its own functions.
    global_space: str  # What stands before the type of a pointer to a tensor.
    scratch_space: str  # Likewise for a pointer to the memory of a kernel's local arrays.

    def pointer(self, region: Region, name: str, is_written: bool) -> str:
        """A kernel's parameter. `name` may begin with `restrict`."""
        return f"{self.global_space}{'' if is_written else 'const '}{storage_type(region.dtype)} *{name}"

    @abstractmethod
    def native_type(self, scalar: str, lanes: int) -> str:
        """The language's own name for a type."""

    @abstractmethod
    def vector(self, c_type: str, lanes: Sequence[str]) -> str: ...

    @abstractmethod
    def lane(self, vector: str, position: int) -> str: ...

    @abstractmethod
    def unroll(self, times: int) -> str: ...

    @abstractmethod
    def qualifiers(self, target: Target) -> str: ...


class OpenCL(Dialect):
    """OpenCL C 1.2, for any driver."""

    library, global_space, scratch_space = "opencl.inc", "global ", "local "

    def native_type(self, scalar: str, lanes: int) -> str:
        return _OPENCL_TYPES[scalar] + (str(lanes) if lanes > 1 else "")

    def vector(self, c_type: str, lanes: Sequence[str]) -> str:
        return f"({c_type})({', '.join(lanes)})"

    def lane(self, vector: str, position: int) -> str:
        return f"({vector}).s{position:x}"

    def unroll(self, times: int) -> str:
        return f"#pragma unroll {times}"

    def qualifiers(self, target: Target) -> str:
        if target.is_gpu:
            return "static inline __attribute__((always_inline))"
        # Unless told the width, clang splits 64-byte vectors in two for Intel's CPUs, and tiles no longer fit.
        return f"static __attribute__((noinline, min_vector_width({8 * target.vector_bytes})))"


class PlainC(Dialect):
    """C11 with the vector types that gcc and clang share."""

    library, global_space, scratch_space = "c.inc", "", ""

    def native_type(self, scalar: str, lanes: int) -> str:
        kind, bits = scalar[0], int(scalar[1:])
        own = _OPENCL_TYPES[scalar] if kind == "f" else f"__{'U' if kind == 'u' else ''}INT{bits}_TYPE__"
        return own if lanes == 1 else f"{own} __attribute__((vector_size({lanes * bits // 8})))"

    def vector(self, c_type: str, lanes: Sequence[str]) -> str:
        return f"({c_type}){{{', '.join(lanes)}}}"

    def lane(self, vector: str, position: int) -> str:
        return f"({vector})[{position}]"

    def unroll(self, times: int) -> str:
        return f"#pragma GCC unroll {times}"

    def qualifiers(self, target: Target) -> str:
        return f"static VECTORS_OF({8 * target.vector_bytes})"


def dialect_of(target: Target) -> Dialect:
    return PlainC() if target.language == "c" else OpenCL()
