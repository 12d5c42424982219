"""The types and functions that kernels use, made from the templates in the .inc files beside this one.

A kernel calls `exp_f32x16(x)`, and gets the template `exp` in the type `f32x16`. A dialect's own file is searched
before shared.inc, in which a later template replaces an earlier one. A template begins with a line
`// NAMES for TYPES`, which may end in `scalars` or `vectors`, and ends at a blank line. What stands under `// always`
begins every source. In a template:

    $NAME, $STEM    the function's name, and its last word
    $T, $SCALAR     its type, such as f32x16, and a lane's, f32. $NATIVE is the language's own name for $T.
    $N, $X          the number of lanes, and the suffix that gives another type as many: 16 and x16
    $MASK, $BITS    the signed and unsigned integer types of the same size. A comparison gives a $MASK.
    $HALVED         the type with half as many lanes
    $CLN            the number of lanes as OpenCL's names have it, which is nothing for a scalar
    $WIDTH, $BYTES  the bits of a lane, and the bytes of the whole
    $F, $P          `f` or nothing, as in C's `sinf`; `s` or `d`, as in a processor's `sqrtps`
    $EACH(TEXT)     TEXT for each lane, with the lane's number in place of @
    $POLYNOMIAL(x, HIGHEST, ..., LOWEST)
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tfl.devices.compiler.emit.dialects import Dialect
from tfl.engine.program.primitives.functions import THREEFRY_PARITY, THREEFRY_ROTATIONS

_TYPE = r"([fiu](?:8|16|32|64))(?:x(\d+))?"
_CALL = re.compile(rf"\b(\w+?)_{_TYPE}\(")
_SECTION = re.compile(r"^// ([\w, ]+) for ([\w, ]+?)(?: (scalars|vectors))?\n((?:.+\n)+)", re.MULTILINE)
_ALWAYS = re.compile(r"^// always\n((?:.+\n)+)", re.MULTILINE)
_FAMILIES = {
    "floats": ["f32", "f64"],
    "signed": ["i32", "i64"],
    "unsigned": ["u32", "u64"],
    "narrow": ["i8", "i16", "u8", "u16"],
}


class _Call(NamedTuple):
    name: str
    scalar: str
    lanes: int


def prelude(sources: Iterable[str], dialect: Dialect) -> str:
    """All that must stand before these kernels."""
    definitions: dict[_Call, str] = {}
    begun: set[_Call] = set()

    def define_calls(source: str) -> None:
        for name, scalar, lanes in dict.fromkeys(_CALL.findall(source)):
            if (call := _Call(name, scalar, int(lanes or 1))) not in begun:
                begun.add(call)
                text = _definition(call, type(dialect))
                define_calls(text)
                definitions[call] = text

    kernels = "\n".join(sources)
    define_calls(kernels)
    functions = "".join(definitions.values())
    return "".join(_ALWAYS.findall(_text_of(dialect.library))) + _typedefs(functions + kernels, dialect) + functions


def _typedefs(source: str, dialect: Dialect) -> str:
    """A `loose_` type is for loading and storing a vector that is aligned only as its lanes are."""
    lines = []
    for scalar, lanes in sorted(set(re.findall(rf"\b(?:loose_)?{_TYPE}\b", source))):
        name = f"{scalar}x{lanes}" if lanes else scalar
        lines.append(f"typedef {dialect.native_type(scalar, int(lanes or 1))} {name};\n")
        if f"loose_{name}" in source and lanes:
            lines.append(f"typedef {name} __attribute__((aligned({int(scalar[1:]) // 8}))) loose_{name};\n")
    return "".join(lines)


@functools.cache
def _text_of(file: str) -> str:
    return Path(__file__).with_name(file).read_text("utf-8")


@functools.cache
def _templates(file: str) -> dict[tuple[str, str, str], str]:
    return {
        (name, scalar, shape): text
        for names, types, shapes, text in _SECTION.findall(_text_of(file))
        for name in names.split(", ")
        for family in types.split(", ")
        for scalar in _FAMILIES.get(family, [family])
        for shape in ([shapes] if shapes else ["scalars", "vectors"])
    }


@functools.cache
def _definition(call: _Call, dialect: type[Dialect]) -> str:
    key = (call.name, call.scalar, "scalars" if call.lanes == 1 else "vectors")
    text = _templates(dialect.library).get(key) or _templates("shared.inc")[key]
    text = re.sub(r"(?m)^ *//.*\n", "", text)
    text = re.sub(r"\$POLYNOMIAL\((.*?)\)", lambda found: _polynomial(*found[1].split(", ")), text)
    text = re.sub(
        r"\$EACH\((.*?)\)", lambda found: ", ".join(found[1].replace("@", str(i)) for i in range(call.lanes)), text
    )
    fields = _fields(call, dialect())
    return re.sub(r"\$[A-Z]+", lambda found: fields[found[0]], text)


def _polynomial(variable: str, highest: str, *lower: str) -> str:
    text = f"splat_$T({highest})"
    for coefficient in lower:
        text = f"fma_$T({text}, {variable}, splat_$T({coefficient}))"
    return text


def _fields(call: _Call, dialect: Dialect) -> dict[str, str]:
    name, scalar, lanes = call
    suffix, bits = f"x{lanes}" if lanes > 1 else "", scalar[1:]
    fields = {
        "$NAME": name,
        "$STEM": name.rpartition("_")[2],
        "$T": scalar + suffix,
        "$SCALAR": scalar,
        "$NATIVE": dialect.native_type(scalar, lanes),
        "$N": str(lanes),
        "$X": suffix,
        "$CLN": str(lanes) if lanes > 1 else "",
        "$BYTES": str(lanes * int(bits) // 8),
        "$WIDTH": bits,
        "$MASK": f"i{bits}{suffix}",
        "$BITS": f"u{bits}{suffix}",
        "$HALVED": scalar + (f"x{lanes // 2}" if lanes > 2 else ""),
        "$F": "f" if scalar == "f32" else "",
        "$P": "s" if scalar == "f32" else "d",
    }
    if name.startswith("saturate_"):
        fields |= _integer_range(name.removeprefix("saturate_"), suffix)
    if name == "threefry":
        fields |= {"$ROUNDS": "\n  ".join(map(_threefry_round, range(20))), "$PARITY": f"{THREEFRY_PARITY:#x}u"}
    return fields


def _integer_range(scalar: str, suffix: str) -> dict[str, str]:
    is_signed, bits = scalar.startswith("i"), int(scalar[1:])
    magnitude = bits - 1 if is_signed else bits
    highest = f"({scalar}){2**magnitude - 1:#x}"
    return {
        "$RESULT": scalar + suffix,
        "$WHICH": f"i{bits}{suffix}",
        "$HIGHEST": highest,
        "$LOWEST": f"(-{highest} - 1)" if is_signed else "0",
        "$ABOVE": f"0x1p{magnitude}f",
        "$FLOOR": f"-0x1p{magnitude}f" if is_signed else "0.0f",
    }


def _threefry_round(number: int) -> str:
    rotation, injection = THREEFRY_ROTATIONS[number % 8], number // 4 + 1
    text = f"x0 += x1; x1 = ((x1 << {rotation}) | (x1 >> {32 - rotation})) ^ x0;"
    if number % 4 == 3:
        text += f" x0 += k{injection % 3}; x1 += k{(injection + 1) % 3} + {injection}u;"
    return text
