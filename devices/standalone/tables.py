"""The tables in which a compiled model says where everything lies. session.c reads them."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.memory import GAP_LINES, spaced
from tfl.devices.cpu.command_table import Orders
from tfl.devices.standalone.c_text import c_string, numbers, row, rows
from tfl.devices.standalone.formulas import Formulas, range_of
from tfl.devices.standalone.header import Interface
from tfl.devices.standalone.weights import Weights
from tfl.engine.program.checks import DETAIL, DETAIL_BITS
from tfl.engine.program.dtypes import Array
from tfl.engine.program.open_sizes import is_open
from tfl.engine.tools.lone_step import STEP_NUMBER, LoneStep
from tfl.graphio.diagnostics import listed

_RELATIONS = {">=": "TFL_NOT_NEGATIVE", "==": "TFL_ZERO", "!=": "TFL_NOT_ZERO"}


class Tables:
    def __init__(self, compiled: Compiled, step: LoneStep, interface: Interface, values: dict[int, Array]) -> None:
        assert compiled.layout
        self.compiled, self.step, self.layout = compiled, step, compiled.layout
        self.interface, self.formulas = interface, Formulas(list(interface.dimensions))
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

    def _word(self, thing: Region | str | None) -> int:
        """What no kernel touches gets a word too, so that session.c can treat all alike."""
        if thing is not None and thing in self.layout.word_of:
            return self.layout.word_of[thing]
        self.word_count += 1
        return self.word_count - 1

    def text(self) -> str:
        orders = Orders(self.compiled)
        starts = {"SET_UP": orders.add_routine(self.compiled.setup), "RUN": orders.add_routine(self.compiled.commands)}
        # Making these tables numbers the formulas and the words, which the settings then count.
        tables = [*self._orders(orders), *self._memory(), *self._sizes(), *self._messages(), *self._weights()]
        settings = starts | {
            "WORDS": self.word_count,
            "NUMBER_WORD": self.input_words[STEP_NUMBER],
            "STATUS_WORD": self.output_words[-1],
            "FIRST_STEP": int(self.step.values[STEP_NUMBER]),
            "THREADS": self.compiled.target.units,
            "MEMORY_BYTES": self.memory_bytes,
            "SCRATCH_BYTES": self.layout.scratch_bytes,
            "WEIGHT_BYTES": self.weights.nbytes,
            "OPEN_SLOTS": len(self.layout.open_slots),
            "GAP_LINES": GAP_LINES + 1,
            "FORMULAS": len(self.formulas.numbers) + 1,
            "CONDITIONS": c_string(self.conditions_text()),
            "CHECKS": len(self.step.failures),
            "DETAIL_BITS": DETAIL_BITS,
        }
        defines = [f"#define TFL_{name} {value}" for name, value in settings.items()]
        return "\n".join([*defines, *tables, self.formulas.functions()])

    def _orders(self, orders: Orders) -> list[str]:
        table = [row([f"TFL_{kind.name}", a, 0 if is_open(b) else b, c]) for kind, a, b, c in orders.table]
        counts = [
            (place, self.formulas.number(order.b)) for place, order in enumerate(orders.table) if is_open(order.b)
        ]
        return [
            numbers("tfl_kernel tfl_kernels", [*(f"enter_{name}" for name in self.compiled.names.values()), "NULL"]),
            rows("tfl_order tfl_orders", table),
            numbers("int64_t tfl_arguments", [*orders.arguments, -1]),
            numbers("tfl_open_count tfl_open_counts", map(row, [*counts, (-1, 0)])),
        ]

    def _memory(self) -> list[str]:
        step, word_of, slots = self.step, self.layout.word_of, self.compiled.slots
        variables = [(self.input_words[read], self.output_words[written]) for read, written in step.carried.items()]
        slot_numbers = {slot: number for number, slot in enumerate(self.layout.open_slots)}
        regions = [
            (word_of[r], slot_numbers[slot], self.formulas.number(r.nbytes)) for r, slot in slots.items() if r.is_open
        ]
        borders = [self._border(slot.first) for slot in dict.fromkeys(slots.values()) if slot.first.frame]
        return [
            numbers("int64_t tfl_input_words", [*(self.input_words[place] for place in step.inputs.values()), -1]),
            numbers("int64_t tfl_output_words", [*(self.output_words[place] for place in step.outputs.values()), -1]),
            numbers("tfl_place tfl_in_memory", map(row, [*self.in_memory.items(), (-1, 0)])),
            numbers("tfl_place tfl_in_weights", map(row, [*self.in_weights.items(), (-1, 0)])),
            numbers("tfl_open_region tfl_open_regions", map(row, [*regions, (-1, 0, 0)])),
            numbers("tfl_border tfl_borders", map(row, [*borders, (-1, 0, 0, 0, 0)])),
            numbers("tfl_variable tfl_variables", map(row, [*variables, (-1, 0)])),
            numbers("tfl_copy tfl_constant_outputs", map(row, [*self.copies, (-1, 0, 0)])),
        ]

    def _border(self, region: Region) -> tuple[object, ...]:
        assert region.frame
        bits = int.from_bytes(np.full((), region.frame.fill, region.dtype).tobytes(), "little")
        count = self.formulas.number(region.size)
        return self.layout.word_of[region], count, region.dtype.itemsize, f"{bits:#x}u", int(region.is_open)

    def _sizes(self) -> list[str]:
        conditions = [
            (self.formulas.number(size), _RELATIONS[relation]) for size, relation in self.step.assumptions.conditions
        ]
        for tensor in (*self.interface.inputs.values(), *self.interface.outputs.values()):
            self.formulas.number(8 * tensor.size)  # So that a caller's count of bytes cannot overflow either.
        return [
            numbers("int64_t tfl_dimension_words", [*map(self._word, self.interface.dimensions), -1]),
            numbers("int tfl_axes", [*map(self.formulas.number, self.interface.axes), 0]),
            numbers("tfl_condition tfl_conditions", map(row, [*conditions, (-1, 0)])),
        ]

    def conditions_text(self) -> str:
        """What the dimensions must meet, for people."""
        texts = []
        for name, shown in self.interface.dimensions.items():
            least, most = range_of(name, self.step.assumptions)
            texts.append(f"{shown} of {least} or more" if most is None else f"{shown} from {least} to {most}")
        for size, relation in self.step.assumptions.conditions:
            if relation == "==":
                texts.append(f"{self.interface.size_text(size)} == 0")
        return listed([*texts, "no tensor of billions of elements"], most=len(texts) + 1)

    def _messages(self) -> list[str]:
        pieces: list[str] = []
        firsts = []
        for diagnostic, has_detail in self.step.failures:
            firsts.append(len(pieces))
            holes = {repr(size): str(self.formulas.number(size)) for size in self._mentioned_in(diagnostic.message)}
            holes |= {DETAIL: "TFL_THEN_DETAIL"} if has_detail else {}
            parts = (
                re.split(f"({'|'.join(map(re.escape, holes))})", diagnostic.message) if holes else [diagnostic.message]
            )
            thens = [*(holes[hole] for hole in parts[1::2]), "TFL_THEN_END"]
            pieces += [row([c_string(text), then]) for text, then in zip(parts[::2], thens, strict=True)]
        return [rows("tfl_piece tfl_pieces", [*pieces, "{NULL, 0}"]), numbers("int tfl_first_pieces", [*firsts, -1])]

    def _mentioned_in(self, message: str) -> list[Any]:
        return [size for size in list(self.step.assumptions.mentioned.values()) if repr(size) in message]

    def _weights(self) -> list[str]:
        small = b"" if self.weights.need_a_file else b"".join(self.weights.chunks())
        return [
            numbers("uint64_t tfl_checksum", (f"{total}u" for total in self.weights.checksum())),
            numbers("uint32_t tfl_small_weights", map(hex, np.frombuffer(small, "<u4").tolist() or [0])),
        ]
