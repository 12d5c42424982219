"""The C source of a compiled model: its header, its kernels, the runtime, and a session around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tfl.devices.compiler.emit.dialects import PlainC
from tfl.devices.compiler.emit.library import prelude
from tfl.devices.compiler.target import Target
from tfl.devices.cpu.command_table import entry_point
from tfl.devices.cpu.threads import runtime_source
from tfl.devices.standalone.c_text import filled
from tfl.devices.standalone.header import Interface
from tfl.devices.standalone.tables import tables_text
from tfl.devices.standalone.variants import Variant, compile_variants
from tfl.devices.standalone.weights import Weights
from tfl.engine.model.recipe import Recipe
from tfl.engine.tools.lone_step import LoneStep
from tfl.graphio.data.tensors.floats import is_bfloat16
from tfl.graphio.diagnostics import TflError, announce, listed

_PREAMBLE = """\
/* Written by `tfl compile`. The header's text comes first, so that this file stands alone. */
#if !defined(_POSIX_C_SOURCE) && defined(__STRICT_ANSI__)
#define _POSIX_C_SOURCE 200809L
#endif
#include <math.h>
#define TFL_VISIBLE static
"""
# program.c converts what it reads with these of the library's functions.
_USED_BY_PROGRAM = "from_half_f32( half_bits_f32( as_half_f64( bits_f32( bits_f64( from_bits_f32( from_bits_f64("


class CModel(NamedTuple):
    source: str
    header: str
    interface: Interface
    weights: Weights
    sizes: str | None  # What the open dimensions must meet, if anything.


def c_model(step: LoneStep, stem: str, target: Target, recipe: Recipe, with_main: bool) -> CModel:
    variants = (coverage := compile_variants(step, target)).variants
    interface = Interface(stem, step, [variant.step for variant in variants[1:] if not variant.cell.is_empty])
    ends = interface.inputs | interface.outputs
    if with_main and (halves := [name for name, tensor in ends.items() if is_bfloat16(tensor.dtype)]):
        message = f"--main reads and writes .npy files, which cannot hold the bfloat16 of {listed(halves)}"
        raise TflError(message, help="cast to and from float32 in the graph, or leave --main out", code="unsupported")
    sizes = coverage.text(interface)
    if not coverage.is_whole:
        message = (
            "the compiled model refuses some sizes that `tfl run` takes, since the graph changes too much with them"
        )
        announce(message, f"it takes {sizes}; for others, fix a dimension with --dim")
    header = interface.header(recipe.classes, {name: recipe.column_names(name) for name in interface.inputs})
    (code, kernel_names), weights = _kernels(variants), Weights()
    needs = ", and ".join(filter(None, [sizes, "no tensor of billions of elements"]))
    tables = tables_text(variants, interface, kernel_names, weights, needs)
    session = filled("session.c", tables=tables, **interface.fields)
    parts = [
        _PREAMBLE,
        header,
        prelude([code, _USED_BY_PROGRAM if with_main else "", "floordiv_i64("], PlainC()),
        code,
        runtime_source(),
        session,
        filled("program.c", **interface.fields) if with_main else "",
    ]
    return CModel("\n".join(parts), header, interface, weights, sizes if coverage.refused else None)


def _kernels(variants: Sequence[Variant]) -> tuple[str, dict[str, str]]:
    """Their text, and the name of each by its source. Variants share those that they have in common."""
    texts, names = [], dict[str, str]()
    for number, (_, compiled, *_) in enumerate(variants):
        for kernel in (kernel for kernel in compiled.distinct_kernels if kernel.source not in names):
            name = names[kernel.source] = compiled.names[kernel.source] + (f"_of_{number}" if number else "")
            entry = entry_point(kernel, f"enter_{name}", name)
            texts += [kernel.source.replace("KERNEL", name), f"static {entry}"]
    return "\n".join(texts), names
