"""The tables in which a compiled model says where everything lies. session.c reads them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.memory import GAP_LINES, spaced
from tfl.devices.cpu.command_table import Orders
from tfl.devices.standalone.c_text import c_string, numbers, row, rows
from tfl.devices.standalone.formulas import Formulas
from tfl.devices.standalone.header import Interface
from tfl.devices.standalone.variants import Variant
from tfl.devices.standalone.weights import Weights
from tfl.engine.program.checks import DETAIL, DETAIL_BITS
from tfl.engine.program.open_sizes import is_open
from tfl.engine.tools.lone_step import STEP_NUMBER

_RELATIONS = {">=": "TFL_NOT_NEGATIVE", "==": "TFL_ZERO", "!=": "TFL_NOT_ZERO"}


def tables_text(
    variants: Sequence[Variant], interface: Interface, kernel_names: Mapping[str, str], weights: Weights, sizes: str
) -> str:
    """Fills `weights` too. `sizes` says for people which ones the model takes."""
    written = {step.variables[place] for step, *_ in variants for place in step.carried}
    each = [Tables(variant, f"_{i}", interface, weights, written) for i, variant in enumerate(variants)]
    texts = [tables.text(kernel_names) for tables in each]
    step, compiled = variants[0].step, variants[0].compiled
    settings = {
        "VARIANTS": len(variants),
        "FIRST_STEP": int(step.values[STEP_NUMBER]),
        "THREADS": compiled.target.units,
        "WEIGHT_BYTES": weights.nbytes,
        "GAP_LINES": GAP_LINES + 1,
        "CONDITIONS": c_string(sizes),
        "DETAIL_BITS": DETAIL_BITS,
        # The variants take turns in one session, which has room for the largest.
        "WORDS": max(tables.word_count for tables in each),
        "ORDERS": max(len(tables.orders.table) for tables in each),
        "MEMORY_BYTES": max(tables.memory_bytes for tables in each),
        "SCRATCH_BYTES": max(tables.layout.scratch_bytes for tables in each),
        "OPEN_SLOTS": max(len(tables.layout.open_slots) for tables in each),
        "FORMULAS": max(len(tables.formulas.numbers) for tables in each) + 1,
    }
    small = b"" if weights.need_a_file else b"".join(weights.chunks())
    return "\n".join(
        [
            *(f"#define TFL_{name} {value}" for name, value in settings.items()),
            *texts,
            numbers("tfl_variant *const tfl_variants", (f"&tfl_variant{tables.suffix}" for tables in each)),
            numbers("uint64_t tfl_checksum", (f"{total}u" for total in weights.checksum())),
            numbers("uint32_t tfl_small_weights", map(hex, np.frombuffer(small, "<u4").tolist() or [0])),
        ]
    )


class Tables:
    """Those of one variant. Their names end in `suffix`."""

    def __init__(
        self, variant: Variant, suffix: str, interface: Interface, weights: Weights, written: Collection[str]
    ) -> None:
        step, compiled, values, self.cell = variant
        assert compiled.layout
        self.compiled, self.step, self.layout, self.orders = compiled, step, compiled.layout, Orders(compiled)
        self.suffix, self.fields = suffix, dict[str, object]()
        self.interface, self.formulas = interface, Formulas(list(interface.dimensions))
        self.word_count, self.memory_bytes = self.layout.word_count, self.layout.fixed_bytes
        word_of, read = self.layout.word_of, dict(compiled.inputs)
        computed = {output.position: output.region for output in compiled.outputs}
        places = [*step.inputs.values(), *step.carried, STEP_NUMBER]
        self.input_words = {place: self._word(read.get(place)) for place in dict.fromkeys([*read, *places])}
        self.output_words = [self._word(computed.get(place)) for place in range(len(step.program.outputs))]

        self.in_memory = {word_of[r]: offset for r, offset in self.layout.fixed.items() if r.data is None}
        self.in_weights = {
            word_of[region]: weights.add(region.data) for region in compiled.constants if region.data is not None
        }
        for place, word in self.input_words.items():
            if place in values and place != STEP_NUMBER:
                name = step.variables.get(place)
                self.in_weights[word] = weights.add(values[place], name if name in written else None)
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

    def _table(self, c_type: str, field: str, items: Iterable[object]) -> str:
        self.fields[field] = name = f"tfl_{field}{self.suffix}"
        return numbers(f"{c_type} {name}", items)

    def text(self, kernel_names: Mapping[str, str]) -> str:
        orders, suffix = self.orders, self.suffix
        starts = {"set_up": orders.add_routine(self.compiled.setup), "run": orders.add_routine(self.compiled.commands)}
        tables = [*self._orders(kernel_names), *self._memory(), *self._sizes(), *self._messages()]
        fields = {
            **self.fields,
            **starts,
            **{name: f"tfl_{name}{suffix}" for name in ("orders", "pieces", "evaluate", "would_overflow")},
            "order_count": len(orders.table),
            "number_word": self.input_words[STEP_NUMBER],
            "status_word": self.output_words[-1],
            "checks": len(self.step.failures),
        }
        members = "".join(f"  .{name} = {value},\n" for name, value in fields.items())
        variant = f"static const tfl_variant tfl_variant{suffix} = {{\n{members}}};"
        return "\n".join([*tables, self.formulas.functions(suffix), variant])

    def _orders(self, kernel_names: Mapping[str, str]) -> list[str]:
        orders = self.orders
        table = [row([f"TFL_{kind.name}", a, 0 if is_open(b) else b, c]) for kind, a, b, c in orders.table]
        counts = [
            (place, self.formulas.number(order.b)) for place, order in enumerate(orders.table) if is_open(order.b)
        ]
        return [
            self._table("tfl_kernel", "kernels", [*(f"enter_{kernel_names[x]}" for x in self.compiled.names), "NULL"]),
            rows(f"tfl_order tfl_orders{self.suffix}", table),
            self._table("int64_t", "arguments", [*orders.arguments, -1]),
            self._table("tfl_open_count", "open_counts", map(row, [*counts, (-1, 0)])),
        ]

    def _memory(self) -> list[str]:
        step, word_of, slots = self.step, self.layout.word_of, self.compiled.slots
        pairs = [(self.input_words[read], self.output_words[written]) for read, written in step.carried.items()]
        variables = [
            (*pair, self.in_weights[pair[0]], step.program.inputs[read].nbytes)
            for pair, read in zip(pairs, step.carried, strict=True)
        ]
        slot_numbers = {slot: number for number, slot in enumerate(self.layout.open_slots)}
        regions = [
            (word_of[r], slot_numbers[slot], self.formulas.number(r.nbytes)) for r, slot in slots.items() if r.is_open
        ]
        borders = [self._border(slot.first) for slot in dict.fromkeys(slots.values()) if slot.first.frame]
        return [
            self._table("int64_t", "input_words", [*(self.input_words[place] for place in step.inputs.values()), -1]),
            self._table(
                "int64_t", "output_words", [*(self.output_words[place] for place in step.outputs.values()), -1]
            ),
            self._table("tfl_place", "in_memory", map(row, [*self.in_memory.items(), (-1, 0)])),
            self._table("tfl_place", "in_weights", map(row, [*self.in_weights.items(), (-1, 0)])),
            self._table("tfl_open_region", "open_regions", map(row, [*regions, (-1, 0, 0)])),
            self._table("tfl_border", "borders", map(row, [*borders, (-1, 0, 0, 0, 0)])),
            self._table("tfl_variable", "variables", map(row, [*variables, (-1, 0, 0, 0)])),
            self._table("tfl_copy", "constant_outputs", map(row, [*self.copies, (-1, 0, 0)])),
        ]

    def _border(self, region: Region) -> tuple[object, ...]:
        assert region.frame
        bits = int.from_bytes(np.full((), region.frame.fill, region.dtype).tobytes(), "little")
        count = self.formulas.number(region.size)
        return self.layout.word_of[region], count, region.dtype.itemsize, f"{bits:#x}u", int(region.is_open)

    def _sizes(self) -> list[str]:
        step = self.step
        conditions = [(self.formulas.number(size), _RELATIONS[relation]) for size, relation in self.cell.conditions]
        ends = [step.program.inputs[place] for place in step.inputs.values()]
        ends += [step.program.outputs[place] for place in step.outputs.values()]
        for tensor in ends:
            self.formulas.number(8 * tensor.size)  # So that a caller's count of bytes cannot overflow either.
        axes = [size for tensor in ends for size in tensor.shape]
        limits = [self.cell.range_of(name)[1] for name in self.interface.dimensions]
        return [
            self._table("int64_t", "dimension_words", [*map(self._word, self.interface.dimensions), -1]),
            self._table("int64_t", "most_sizes", [*("INT64_MAX" if most is None else most for most in limits), -1]),
            self._table("int", "axes", [*map(self.formulas.number, axes), 0]),
            self._table("tfl_condition", "conditions", map(row, [*conditions, (-1, 0)])),
        ]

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
        return [
            rows(f"tfl_piece tfl_pieces{self.suffix}", [*pieces, "{NULL, 0}"]),
            self._table("int", "first_pieces", [*firsts, -1]),
        ]

    def _mentioned_in(self, message: str) -> list[Any]:
        return [size for size in list(self.step.assumptions.mentioned.values()) if repr(size) in message]
