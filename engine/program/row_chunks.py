"""Computes a large vocabulary's logits for a few rows at a time, and not at all for the rows that a loss masks.

One loop takes each chunk of rows through the product, the softmax, the loss and their gradients, so nothing is computed
twice. The pass runs after differentiation, on whatever the graph has made of its logits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tfl.engine.program import primitives as p
from tfl.engine.program.dims import Shape, ceil_div
from tfl.engine.program.dtypes import INT32
from tfl.engine.program.elementwise import cast, equal, is_finite, select
from tfl.engine.program.ir import Instr, Program, Tensor, behind, constant, emit, on_behalf_of, substituted
from tfl.engine.program.open_sizes import is_open, same, typical
from tfl.engine.program.registry import Kind, names_of
from tfl.engine.program.row_groups import LEAST_CLASSES, Group, Rows, group_from, possible_logits, rows_and_weight
from tfl.engine.program.row_masks import among_all, rows_that_matter
from tfl.graphio.data.tensors.floats import is_float

_LEAST_BYTES = 2**25  # Of all the logits.
# Rows of a chunk. Each chunk reads the whole weight, and it must repay adding to the weight's gradient too.
_CHUNK, _CHUNK_WITH_SUMS = 128, 256
_VIEWS = names_of(Kind.VIEW)


def with_logits_in_chunks(program: Program) -> Program:
    for product in possible_logits(program):
        if (group := group_from(product, program)) and (replacements := _as_loop(group, program)):
            return with_logits_in_chunks(changed) if (changed := substituted(program, replacements)) else program
    return program


def _as_loop(group: Group, program: Program) -> dict[Tensor, Tensor] | None:
    product, count = group.instrs[0], group.rows.count
    logits, summed = product.output, sum(typical(x.size) for x in group.sums) // product.output.shape[-1]
    size = _CHUNK_WITH_SUMS if summed > 1 else _CHUNK
    with on_behalf_of(product.origin):
        needed = rows_that_matter(group, program)
        # The loop holds its sums twice, which fewer rows would not make up for.
        least = max(2 * size, ceil_div(_LEAST_BYTES, logits.shape[-1] * logits.dtype.itemsize))
        # A masked loss of open size always gets the loop, so that short batches need no step of their own.
        if count < max(least, size + summed) if needed is True else not is_open(count) and count < least:
            return None
        hidden, _ = rows_and_weight(product)
        if needed is True:
            needed = p.iota(count) >= 0
        elif is_float(hidden.dtype):  # 0 times NaN is NaN, so such a row must still reach the loss.
            needed = needed | ~is_finite(p.total(p.reshape(hidden, (count, hidden.size // count)), [1]))
        return _Loop(group, needed, size).results()


class _Loop:
    def __init__(self, group: Group, needed: Tensor, size: int) -> None:
        self.group, self.needed, self.size = group, needed, size
        self.captured: dict[Tensor, None] = {}
        self.chunks: dict[tuple[Tensor, Rows], Tensor] = {}
        self.places: dict[Rows, Tensor] = {}
        count, flags = group.rows.count, cast(needed, INT32)
        self.slots, self.total = p.cumsum(flags, 0) - 1, p.total(flags)  # The needed rows are numbered in order.
        order = p.scatter(p.iota(count, INT32), select(needed, self.slots, -1) + 1, count + 1, "maximum")
        self.turn = Tensor(INT32, ())
        slots = self.turn * size + p.iota(size, INT32)
        self.is_due = slots < self._outer(self.total)  # The last chunk is filled up with copies of the first row.
        self.chosen = p.take(self._outer(order), select(self.is_due, slots, 0) + 1)

    def results(self) -> dict[Tensor, Tensor]:
        group, turns = self.group, ceil_div(self.group.rows.count, self.size)
        for instr in group.instrs:
            with on_behalf_of(instr.origin):
                self.chunks[instr.output, group.rows_of[instr.output]] = self._apply(instr, group.rows_of[instr.output])
        going = self.total > 0
        initial, before = [going, constant(0, INT32)], [going.like(), self.turn]
        after = [(self.turn + 1) * self.size < self.total, self.turn + 1]
        for x in group.results:
            part = self.chunks[x, group.rows_of[x]]
            before.append(so_far := Tensor(x.dtype, x.shape if x in group.sums else (turns, *part.shape)))
            initial.append(p.zeros_like(so_far))
            if x in group.sums:
                after.append(so_far + p.reshape(part, x.shape))
            else:
                after.append(select(equal(p.positions(so_far.shape, 0, INT32), self.turn), part, so_far))
        attrs = {"bodies": [Program([*before, *self.captured], after)], "carried": len(before), "limit": None}
        finals = Instr("while", [*initial, *self.captured], [x.like() for x in before], attrs).outputs[2:]
        pairs = zip(group.results, finals, strict=True)
        return {x: final if x in group.sums else self._spread(final, x) for x, final in pairs}

    def _spread(self, chunks: Tensor, like: Tensor) -> Tensor:
        """Puts the rows back in their places. Those that were skipped are 0."""
        rows = self.group.rows_of[like]
        values = p.take(p.reshape(chunks, (chunks.shape[0] * self.size, *chunks.shape[2:])), self.slots)
        values = _only(self.needed, values, 0)
        return p.reshape(p.take(values, _numbers_of(rows)) if rows.cut else values, like.shape)

    def _outer(self, x: Tensor) -> Tensor:
        """Views and decoding stay inside the loop, where a product can do them as it loads."""
        decoded = behind(x, *_VIEWS, "cast")
        self.captured[behind(decoded if decoded.prim == "decode" else x, *_VIEWS, "decode")] = None
        return x

    def _place(self, rows: Rows) -> Tensor:
        """Where each of the chunk's rows lies among `rows`, or -1."""
        if rows.cut and rows not in self.places:
            self.places[rows] = p.take(self._outer(among_all(p.iota(rows.count, INT32), rows, -1)), self.chosen)
        return self.places.get(rows, self.chosen)

    def _chunk(self, x: Tensor, rows: Rows) -> Tensor:
        """The chunk's rows of a tensor that has `rows`."""
        if (x, rows) not in self.chunks:
            tail = rows.tail_of(x)
            is_wide = 2 * typical(math.prod(tail)) > LEAST_CLASSES
            if is_wide and x.producer and _goes_by_row(x.producer, rows):  # Such as one-hot labels.
                self.chunks[x, rows] = self._apply(x.producer, rows)
            else:
                self.chunks[x, rows] = p.take(p.reshape(self._outer(x), (rows.count, *tail)), self._place(rows))
        return self.chunks[x, rows]

    def _aligned(self, x: Tensor, result: Shape, rows: Rows) -> Tensor:
        """An operand that broadcasts to `result`."""
        count, shape = rows.axes_in(result), (1,) * (len(result) - x.rank) + x.shape
        if all(same(size, 1) for size in shape[:count]):
            return p.reshape(self._outer(x), (1, *shape[count:]))
        if not same(shape[:count], result[:count]):
            x = p.broadcast(x, (*result[:count], *shape[count:]))
        return p.reshape(self._chunk(x, rows), (self.size, *shape[count:]))

    def _apply(self, instr: Instr, rows: Rows) -> Tensor:
        result, attrs = instr.output, instr.attrs
        shape = (self.size, *rows.tail_of(result))
        if instr.prim.is_elementwise or instr.prim == "broadcast":
            operands = [self._aligned(x, result.shape, rows) for x in instr.inputs]
            if instr.prim == "broadcast":
                return p.broadcast(operands[0], shape)
            return emit(instr.prim, operands, result.dtype, shape, **attrs)
        if instr.prim == "dot":
            product = self._dot(instr, rows)
            return product if result in self.group.sums else p.reshape(product, shape)
        (x,), own = instr.inputs, self.group.rows_of.get(instr.inputs[0], rows)
        part, shift = self._chunk(x, own), own.axes_in(x.shape) - 1
        if instr.prim == "reduce":
            axes = [axis - shift for axis in attrs["axes"] if axis > shift]
            if result in self.group.sums:
                return p.total(self._counted(part, rows), [0, *axes])
            part = p.reduce(part, attrs["kind"], axes)
        elif instr.prim == "pad" and own is not rows:
            part = _only(self._place(own) >= 0, part, attrs["value"])
        elif instr.prim == "pad":
            part = emit("pad", [part], x.dtype, shape, before=(0, *attrs["before"][shift + 1 :]), value=attrs["value"])
        elif instr.prim == "slice" and own is rows:
            part = emit("slice", [part], x.dtype, shape, **attrs | {"axis": attrs["axis"] - shift})
        return p.reshape(part, shape)

    def _dot(self, instr: Instr, rows: Rows) -> Tensor:
        *labels, result = instr.attrs["labels"]
        inner = next((i for i, x in enumerate(instr.inputs) if x in self.group.later), None)
        shape, leading = (instr.output.shape, result) if inner is None else (instr.inputs[inner].shape, labels[inner])
        leading = leading[: rows.axes_in(shape)]

        def merged(own: Sequence[int]) -> Sequence[int]:
            return [-1, *own[len(leading) :]] if leading[0] in own else own

        pairs = zip(instr.inputs, labels, strict=True)
        operands = [self._chunk(x, rows) if leading[0] in own else self._outer(x) for x, own in pairs]
        if instr.output in self.group.sums:  # The smaller one is masked, so that the larger is stored only once.
            smaller = min(range(2), key=lambda i: typical(operands[i].size))
            operands[smaller] = self._counted(operands[smaller], rows)
        return p.dot(operands[0], operands[1], merged(labels[0]), merged(labels[1]), merged(result))

    def _counted(self, chunk: Tensor, rows: Rows) -> Tensor:
        """With 0 in the rows that must not count in a sum."""
        return _only(self.is_due & (self._place(rows) >= 0) if rows.cut else self.is_due, chunk, 0)


def _goes_by_row(instr: Instr, rows: Rows) -> bool:
    if instr.prim == "reshape":
        return bool(rows.axes_in(instr.inputs[0].shape))
    return instr.prim.is_elementwise or instr.prim == "broadcast"


def _only(flags: Tensor, x: Tensor, fill: float) -> Tensor:
    return select(p.reshape(flags, (flags.size, *[1] * (x.rank - 1))), x, constant(fill, x.dtype))


def _numbers_of(rows: Rows) -> Tensor:
    """Which row of the logits each of them is."""
    if (cut := rows.cut) is None:
        return p.iota(rows.count, INT32)
    numbers = p.slice_axis(p.reshape(_numbers_of(cut.whole), cut.shape), cut.axis, cut.start, cut.length)
    return p.reshape(numbers, [rows.count])
