"""The C source of a compiled model: its kernels, the runtime, and tables that say where everything lies."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.emit.dialects import PlainC
from tfl.devices.compiler.emit.library import prelude
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.memory import spaced
from tfl.devices.compiler.pipeline import compile_step
from tfl.devices.compiler.step_cache import lift_constants
from tfl.devices.compiler.support import require_support
from tfl.devices.compiler.target import Target
from tfl.devices.cpu.orders import Orders, entry_point
from tfl.devices.cpu.threads import runtime_source
from tfl.devices.standalone.c_text import c_string, filled, numbers, row, rows
from tfl.devices.standalone.header import Classes, Interface
from tfl.devices.standalone.weights import Weights
from tfl.engine.program.checks import DETAIL, DETAIL_BITS, Check
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.device import Lifetimes
from tfl.engine.tools.lone_step import STEP_NUMBER, LoneStep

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
    memory_bytes: int


def c_model(step: LoneStep, stem: str, target: Target, classes: Classes, with_main: bool) -> CModel:
    require_support(step.program)
    steady = [place for place in step.values if place not in step.carried and place != STEP_NUMBER]
    program, lifetimes, lifted = lift_constants(step.program, Lifetimes((), steady))
    compiled = compile_step(program, lifetimes, target, None)
    tables = _Tables(compiled, step, step.values | dict(enumerate(lifted, len(step.program.inputs))))
    interface = Interface(stem, step)
    header, code = interface.header(classes), _kernels(compiled)
    parts = [
        _PREAMBLE,
        header,
        prelude([code, _USED_BY_PROGRAM if with_main else "", "i64"], PlainC()),
        code,
        runtime_source(),
        filled("session.c", tables=tables.text(), **interface.fields),
        filled("program.c", **interface.fields) if with_main else "",
    ]
    return CModel("\n".join(parts), header, interface, tables.weights, tables.memory_bytes + tables.weights.nbytes)


def _kernels(compiled: Compiled) -> str:
    texts = []
    for kernel in compiled.distinct_kernels:
        name = compiled.names[kernel.source]
        texts += [kernel.source.replace("KERNEL", name, 1), "static " + entry_point(kernel, f"enter_{name}", name)]
    return "\n".join(texts)


class _Tables:
    """What session.c reads."""

    def __init__(self, compiled: Compiled, step: LoneStep, values: dict[int, Array]) -> None:
        assert compiled.layout
        self.compiled, self.step, self.layout = compiled, step, compiled.layout
        self.word_count, self.memory_bytes = self.layout.word_count, self.layout.fixed_bytes
        word_of, read = self.layout.word_of, dict(compiled.inputs)
        computed = {output.position: output.region for output in compiled.outputs}
        places = [*step.inputs.values(), *step.carried, STEP_NUMBER]
        self.input_words = {place: self._word(read.get(place)) for place in dict.fromkeys([*read, *places])}
        self.output_words = [self._word(computed.get(place)) for place in range(len(step.program.outputs))]

        self.weights = weights = Weights()
        self.in_memory = {word_of[r]: offset for r, offset in self.layout.fixed.items() if r.data is None}
        self.in_weights = {
            word_of[region]: weights.add(region.data) for region in compiled.constants if region.data is not None
        }
        for place, word in self.input_words.items():
            if place in values and place != STEP_NUMBER:
                self.in_weights[word] = weights.add(values[place])
        for place, tensor in enumerate(step.program.outputs[:-1]):
            if place not in step.outputs.values():  # A variable's second copy.
                self.in_memory[self.output_words[place]] = self.memory_bytes
                self.memory_bytes += spaced(tensor.nbytes)
        self.copies = [
            (word, weights.add(value), value.nbytes)
            for word, value in zip(self.output_words, compiled.constant_outputs, strict=True)
            if value is not None and value.size
        ]

    def _word(self, region: Region | None) -> int:
        """What no kernel touches gets a word too, so that session.c can treat all alike."""
        if region is not None:
            return self.layout.word_of[region]
        self.word_count += 1
        return self.word_count - 1

    def text(self) -> str:
        compiled, step, orders = self.compiled, self.step, Orders(self.compiled)
        settings = {
            "SET_UP": orders.add_routine(compiled.setup),
            "RUN": orders.add_routine(compiled.commands),
            "WORDS": self.word_count,
            "NUMBER_WORD": self.input_words[STEP_NUMBER],
            "STATUS_WORD": self.output_words[-1],
            "FIRST_STEP": int(step.values[STEP_NUMBER]),
            "THREADS": compiled.target.units,
            "MEMORY_BYTES": self.memory_bytes,
            "SCRATCH_BYTES": self.layout.scratch_bytes,
            "WEIGHT_BYTES": self.weights.nbytes,
            "CHECKS": len(step.checks.described),
            "DETAIL_BITS": DETAIL_BITS,
        }
        borders = [(self.layout.word_of[region], *_border(region)) for region in self.layout.fixed if region.frame]
        variables = [(self.input_words[read], self.output_words[written]) for read, written in step.carried.items()]
        small = b"" if self.weights.need_a_file else b"".join(self.weights.chunks())
        tables = [
            *(f"#define TFL_{name} {value}" for name, value in settings.items()),
            numbers("tfl_kernel tfl_kernels", [*(f"enter_{name}" for name in compiled.names.values()), "NULL"]),
            rows("tfl_order tfl_orders", (row([f"TFL_{order.kind.name}", *order[1:]]) for order in orders.table)),
            numbers("int64_t tfl_arguments", [*orders.arguments, -1]),
            numbers("int64_t tfl_input_words", [*(self.input_words[place] for place in step.inputs.values()), -1]),
            numbers("int64_t tfl_output_words", [*(self.output_words[place] for place in step.outputs.values()), -1]),
            numbers("tfl_place tfl_in_memory", map(row, [*self.in_memory.items(), (-1, 0)])),
            numbers("tfl_place tfl_in_weights", map(row, [*self.in_weights.items(), (-1, 0)])),
            numbers("tfl_border tfl_borders", map(row, [*borders, (-1, 0, 0, 0)])),
            numbers("tfl_variable tfl_variables", map(row, [*variables, (-1, 0)])),
            numbers("tfl_copy tfl_constant_outputs", map(row, [*self.copies, (-1, 0, 0)])),
            rows("tfl_check tfl_checks", [*map(_check, step.checks.described), "{NULL, NULL}"]),
            numbers("uint64_t tfl_checksum", (f"{total}u" for total in self.weights.checksum())),
            numbers("uint32_t tfl_small_weights", map(hex, np.frombuffer(small, "<u4").tolist() or [0])),
        ]
        return "\n".join(tables)


def _border(region: Region) -> tuple[int, int, str]:
    bits = int.from_bytes(np.full((), region.frame and region.frame.fill, region.dtype).tobytes(), "little")
    return region.size, region.dtype.itemsize, f"{bits:#x}u"


def _check(check: Check) -> str:
    name = f"{check.origin.name}: " if check.origin else ""
    before, detail, after = check.message.partition(DETAIL) if check.has_detail else (check.message, "", "")
    return row([c_string(name + before), c_string(after) if detail else "NULL"])
