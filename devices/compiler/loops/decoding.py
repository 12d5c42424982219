"""One element of a weight in a storage format, as an expression over its words. `storage_formats.py` has the layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import ZERO, Index, Var, number
from tfl.engine.program.dtypes import FLOAT16, FLOAT32, INT32
from tfl.engine.program.ggml_blocks import EACH_BYTE, GROUP, Blocks
from tfl.engine.program.storage_formats import FORMATS, LANES

_Rows = Callable[[Index], Expr]  # Gives a block's word in a row.


def _bits(op: str, word: Expr, other: Expr | Index | int) -> Expr:
    if isinstance(other, int):
        other = x.scalar((other + 2**31) % 2**32 - 2**31, INT32)
    return x.make(op, INT32, (word, x.position(other, INT32) if isinstance(other, Index) else other))


def _times(value: Expr, factor: Expr | float) -> Expr:
    return x.make("multiply", FLOAT32, (value, factor if isinstance(factor, Expr) else x.scalar(factor, FLOAT32)))


def _as_float(integer: Expr) -> Expr:
    return x.make("cast", FLOAT32, [integer])


def _at_top(word: Expr, field: Index, bits: int) -> Expr:
    """A field as the highest bits of an int32, whose others are 0. Processors mask faster than they shift back."""
    return _bits("bitwise_and", _bits("left_shift", word, number(32 - bits) - field * bits), -(2 ** (32 - bits)))


def _bfloat16(word: Expr, field: Index) -> Expr:
    return x.make("from_bits", FLOAT32, [_at_top(word, field, 16)])


def _float16(word: Expr, field: Index) -> Expr:
    return _as_float(x.make("from_bits", FLOAT16, [_bits("right_shift", word, field * 16)]))


def decoded_element(word_at: Callable[[tuple[Index, ...]], Expr], name: str, output: Index, inner: Index) -> Expr:
    """`terms_of` takes it apart again."""
    format = FORMATS[name]
    place = inner % format.block

    def word_in(row: Index) -> Expr:
        return word_at((output // LANES, inner // format.block, row, output % LANES))

    if format.ggml:
        return _ggml_element(word_in, format.ggml, format.bits, place)
    word, field = word_in(place // format.per_word), place % format.per_word
    if not format.is_scaled:
        return (_bfloat16 if name == "bfloat16" else _float16)(word, field)
    scale = _bfloat16(word_in(number(format.rows - 1)), place // GROUP)
    return _times(_as_float(_at_top(word, field, format.bits)), _times(scale, 2.0 ** (format.bits - 32)))


def _ggml_element(word_in: _Rows, blocks: Blocks, bits: int, place: Index) -> Expr:
    """Each product in it is exact, so it is the very number that GGML decodes."""
    codes = _ggml_codes(word_in, blocks, bits, place // GROUP, place % GROUP // 4)
    scale = _ggml_scale(word_in, blocks, place // blocks.span)
    if bits == 8:
        return _times(_as_float(_at_top(codes, place % 4, 8)), _times(scale, 2.0**-24))
    code = _as_float(_bits("bitwise_and", _bits("right_shift", codes, place % 4 * 8), 2**bits - 1))
    least = _ggml_minimum(word_in, place // GROUP) if blocks.has_minimums else _times(scale, blocks.offset)
    return x.make("subtract", FLOAT32, (_times(code, scale), least))


def _ggml_codes(word_in: _Rows, blocks: Blocks, bits: int, group: Index, quad: Index) -> Expr:
    """A word with a byte for each of a group's codes from 4 * `quad` on. Above its code, a byte may hold anything."""
    first = group * bits + blocks.scale_rows
    if bits == 8:
        return word_in(first + quad)
    low = _bits("right_shift", word_in(first + quad % 4), quad // 4 * 4)
    if bits == 4:
        return low
    runs = 8 // (bits - 4)
    word, at = word_in(first + 4 + quad // runs), quad % runs * (bits - 4)  # They must move from `at` to bit 4.
    high = x.branch(x.within(at, 4), _bits("left_shift", word, number(4) - at), _bits("right_shift", word, at - 4))
    return _bits(
        "bitwise_or", _bits("bitwise_and", low, 0x0F * EACH_BYTE), _bits("bitwise_and", high, 0xF0 * EACH_BYTE)
    )


def _ggml_scale(word_in: _Rows, blocks: Blocks, span: Index) -> Expr:
    if blocks.scale_rows == 1:
        return _float16(word_in(ZERO), span)
    return _times(_float16(word_in(ZERO), ZERO), _units(word_in, span * (blocks.span * 2 // GROUP)))


def _ggml_minimum(word_in: _Rows, group: Index) -> Expr:
    return _times(_float16(word_in(ZERO), number(1)), _units(word_in, group * 2 + 1))


def _units(word_in: _Rows, byte: Index) -> Expr:
    raised = _bits("left_shift", word_in(byte // 4 + 1), number(24) - byte % 4 * 8)
    return _as_float(_bits("right_shift", raised, 24))


class Terms(NamedTuple):
    """A weight is `code * unit * scale - least`."""

    code: Expr
    unit: float
    scale: Expr | None
    least: Expr | None


def terms_of(weight: Expr, in_place: bool) -> Terms:
    """Of a `decoded_element`. A code that is taken `in_place` in its word saves a shift, and has a smaller unit."""
    least = None
    if weight.op == "subtract":
        weight, least = weight.args
    if weight.op != "multiply":
        return Terms(weight, 1, None, least)
    code, scale = weight.args
    if least and in_place and (masked := code.args[0]).args[0].args[1].op == "constant":
        (word, shift), mask = masked.args[0].args, x.value_of(masked.args[1])
        code = _as_float(_bits("bitwise_and", word, mask << x.value_of(shift)))
        return Terms(code, 2.0 ** -x.value_of(shift), scale, least)
    return Terms(code, 1, scale, least)


class ByteGroup(NamedTuple):
    """Each weight is its signed byte times its scale, plus `middle`."""

    words: list[Expr]  # Of four bytes each.
    scales: list[Expr]  # One, or one for each half of the words.
    middle: list[Expr]  # One or none.

    @property
    def floats(self) -> list[Expr]:
        return [*self.scales, *self.middle]


def group_as_bytes(first_word: Expr, name: str, group: Index) -> ByteGroup:
    """One group of the column that begins at `first_word`. A shorter code becomes the top of its byte.

    In int4, the group's even places come before its odd ones.
    """
    format = FORMATS[name]
    block, group = group // (format.block // GROUP), group % (format.block // GROUP)

    def word_in(row: Index) -> Expr:
        assert first_word.index
        return x.load(first_word.data, first_word.index + (block * format.rows + row) * LANES)

    if format.ggml:
        return _ggml_bytes(word_in, format.ggml, format.bits, group)
    words = [word_in(group * format.bits + i) for i in range(format.bits)]
    scale = _bfloat16(word_in(number(format.rows - 1)), group)
    if format.bits == 8:
        return ByteGroup(words, [scale], [])
    raised = [_bits("left_shift", word, 4) for word in words]
    tops = [_bits("bitwise_and", word, 0xF0 * EACH_BYTE) for word in (*raised, *words)]
    return ByteGroup(tops, [_times(scale, 1 / 16)], [])


def _ggml_bytes(word_in: _Rows, blocks: Blocks, bits: int, group: Index) -> ByteGroup:
    count = GROUP // blocks.span
    scales = [_ggml_scale(word_in, blocks, group * count + i) for i in range(count)]
    rows = [word_in(group * bits + (blocks.scale_rows + i)) for i in range(bits)]
    if bits == 8:
        return ByteGroup(rows, scales, [])

    def moved(word: Expr, at: int, to: int, width: int) -> Expr:
        shifted = _bits("left_shift" if to > at else "right_shift", word, abs(to - at))
        return _bits("bitwise_and", shifted, (2**width - 1 << to) * EACH_BYTE)

    words = [moved(rows[quad % 4], quad // 4 * 4, 8 - bits, 4) for quad in range(GROUP // 4)]
    if high := bits - 4:
        tops = [moved(rows[4 + quad * high // 8], quad * high % 8, 8 - high, high) for quad in range(len(words))]
        words = [_bits("bitwise_or", word, top) for word, top in zip(words, tops, strict=True)]
    middle = []
    if blocks.has_minimums:
        middle = [x.make("subtract", FLOAT32, (_times(scales[0], 2 ** (bits - 1)), _ggml_minimum(word_in, group)))]
    signed = [_bits("bitwise_xor", word, 0x80 * EACH_BYTE) for word in words]
    return ByteGroup(signed, [_times(scale, 2.0 ** (bits - 8)) for scale in scales], middle)


def decodes_in_vectors(element: Expr, along: Var) -> bool:
    """Whether the words of each LANES neighbours along an axis lie together."""
    lane = Var(LANES)
    (moved,) = x.substitute([element], {along: Var(along.size).index * LANES + lane.index})
    return all(load.index and load.index.is_contiguous(lane) for load in x.loads_in([moved]))


def packed_bytes(values: Sequence[Expr]) -> Expr:
    """One word of the lowest bytes of four int32, the first in its lowest bits."""
    raised = [_bits("left_shift", _bits("bitwise_and", value, 255), 8 * i) for i, value in enumerate(values)]
    return functools.reduce(lambda word, field: _bits("bitwise_or", word, field), raised)
