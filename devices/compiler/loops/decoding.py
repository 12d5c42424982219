"""One element of a weight in a storage format, as an expression over its words. `storage_formats.py` has the layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Index, Var, number
from tfl.engine.program.dtypes import FLOAT16, FLOAT32, INT32
from tfl.engine.program.storage_formats import BLOCK, FORMATS, GROUP, LANES


def _at_top(word: Expr, field: Index, bits: int) -> Expr:
    """A field as the highest bits of an int32, whose others are 0. Processors mask faster than they shift back."""
    raised = x.make("left_shift", INT32, (word, x.position(number(32 - bits) - field * bits, INT32)))
    return x.make("bitwise_and", INT32, (raised, x.scalar(-(2 ** (32 - bits)), INT32)))


def _bfloat16(word: Expr, field: Index) -> Expr:
    return x.make("from_bits", FLOAT32, [_at_top(word, field, 16)])


def decoded_element(word_at: Callable[[tuple[Index, ...]], Expr], name: str, output: Index, inner: Index) -> Expr:
    """An integer format gives a product, of the code and then its scale."""
    format, place = FORMATS[name], inner % BLOCK

    def word_in(row: Index) -> Expr:
        return word_at((output // LANES, inner // BLOCK, row, output % LANES))

    word, field = word_in(place // format.per_word), place % format.per_word
    if name == "bfloat16":
        return _bfloat16(word, field)
    if name == "float16":
        half = x.make("right_shift", INT32, (word, x.position(field * 16, INT32)))
        return x.make("cast", FLOAT32, [x.make("from_bits", FLOAT16, [half])])
    code = x.make("cast", FLOAT32, [_at_top(word, field, format.bits)])
    scale = _bfloat16(word_in(number(format.rows - 1)), place // GROUP)
    lowered = x.make("multiply", FLOAT32, (scale, x.scalar(2.0 ** (format.bits - 32), FLOAT32)))
    return x.make("multiply", FLOAT32, (code, lowered))


def group_as_bytes(first_word: Expr, name: str, group: Index) -> tuple[list[Expr], Expr]:
    """One group of the column that begins at `first_word`, as words of four signed bytes, and their scale.

    A code of 4 bits becomes the high half of its byte, and the group's even places come before its odd ones.
    """
    format, count = FORMATS[name], GROUP // FORMATS[name].per_word

    def word_in(row: Index) -> Expr:
        assert first_word.index
        return x.load(first_word.data, first_word.index + (group // 2 * format.rows + row) * LANES)

    words = [word_in(group % 2 * count + i) for i in range(count)]
    scale = _bfloat16(word_in(number(format.rows - 1)), group % 2)
    if format.bits == 8:
        return words, scale
    raised = [x.make("left_shift", INT32, (word, x.scalar(4, INT32))) for word in words]
    high_halves = [x.make("bitwise_and", INT32, (word, x.scalar(-0x0F0F0F10, INT32))) for word in (*raised, *words)]
    return high_halves, x.make("multiply", FLOAT32, (scale, x.scalar(1 / 16, FLOAT32)))


def decodes_in_vectors(element: Expr, along: Var) -> bool:
    """Whether the words of each LANES neighbours along an axis lie together."""
    lane = Var(LANES)
    (moved,) = x.substitute([element], {along: Var(along.size).index * LANES + lane.index})
    return all(load.index and load.index.is_contiguous(lane) for load in x.loads_in([moved]))


def packed_bytes(values: Sequence[Expr]) -> Expr:
    """One word of the lowest bytes of four int32, the first in its lowest bits."""
    fields = [x.make("bitwise_and", INT32, (value, x.scalar(255, INT32))) for value in values]
    raised = [x.make("left_shift", INT32, (field, x.scalar(8 * i, INT32))) for i, field in enumerate(fields)]
    return functools.reduce(lambda word, field: x.make("bitwise_or", INT32, (word, field)), raised)
