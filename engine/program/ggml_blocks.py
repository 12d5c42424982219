"""GGML's blocks of quantized weights, which GGUF files hold, and the rows of words that their bits are moved into.

A weight is `scale * (code - offset) - minimum`. A block's rows are first its scales, and then the codes of each group
of 32 weights: four words with their low 4 bits, and a word for each further bit. Codes of 8 bits are signed bytes.

    The scales of     Row 0                              Rows 1 to 4, with two bytes for each group
    two small blocks  the float16 scale of each
    Q4_K, Q5_K        float16 `d`, and `dmin`            its scale in units of `d`, and its minimum in units of `dmin`
    Q6_K              float16 `d`                        the signed scale of each half of it, in units of `d`

Here an array's first axis counts a block's words, so that each numpy call works on many blocks at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfl.engine.program.dtypes import FLOAT16, FLOAT32, UINT32, Array

GROUP = 32
EACH_BYTE = 0x01010101  # Times a byte, that byte four times.


class Plane(NamedTuple):
    """Some bits of each code. Each `span` bytes hold as many runs of `span` codes as fit, the first run lowest."""

    bits: int
    span: int

    def unpacked(self, words: Array) -> Array:
        """Words of four codes, a byte for each."""
        shifts = np.arange(0, 8, self.bits, dtype=UINT32).reshape(-1, 1, 1)
        fields = words.reshape(-1, 1, self.span // 4, words.shape[-1]) >> shifts
        fields &= (2**self.bits - 1) * EACH_BYTE
        return np.asarray(fields.reshape(-1, words.shape[-1]))

    def packed(self, codes: Array) -> Array:
        runs = codes.reshape(-1, 8 // self.bits, self.span // 4, codes.shape[-1])
        words = runs[:, 0].copy()
        for run in range(1, runs.shape[1]):
            words |= runs[:, run] << run * self.bits
        return words.reshape(-1, codes.shape[-1])


LOW = Plane(4, GROUP // 2)


def high_plane(bits: int) -> Plane:
    """Of codes that have so many bits in all."""
    return Plane(bits - 4, 4)


_Parts = tuple[Array, ...]  # The rows of scales, and then those of each plane.


def _q8_0(words: Array) -> _Parts:
    return _two_scales(words[0], words[8] >> 16), np.concatenate([_unshifted(words[:9]), words[9:]])


def _q4_0(words: Array) -> _Parts:
    return _two_scales(words[0], words[4] >> 16), np.concatenate([_unshifted(words[:5]), words[5:]])


def _q5_0(words: Array) -> _Parts:
    first, second = _unshifted(words[:6]), words[6:]
    high = np.stack([first[0], second[0]])
    high = _bits_by_byte().take(high & 0xFFFF) | _bits_by_byte().take(high >> 16) << 4
    return _two_scales(words[0], words[5] >> 16), np.concatenate([first[1:], second[1:]]), high


def _q4_k(words: Array) -> _Parts:
    return _scales_and_minimums(words), LOW.packed(Plane(4, 32).unpacked(words[4:]))


def _q5_k(words: Array) -> _Parts:
    low, high = Plane(4, 32).unpacked(words[12:]), Plane(1, 32).unpacked(words[4:12])
    return _scales_and_minimums(words), LOW.packed(low), high_plane(5).packed(high)


def _q6_k(words: Array) -> _Parts:
    low, high = Plane(4, 64).unpacked(words[:32]), Plane(2, 32).unpacked(words[32:48])
    return words[[52, 48, 49, 50, 51]], LOW.packed(low), high_plane(6).packed(high)


def _two_scales(first: Array, second: Array) -> Array:
    return np.asarray((first & 0xFFFF | second << 16)[None])


def _unshifted(words: Array) -> Array:
    """The words that begin after a scale of two bytes."""
    return np.asarray(words[:-1] >> 16 | words[1:] << 16)


@functools.cache
def _bits_by_byte() -> Array:
    """For each 16 bits, a word in which bit 4 * i + j has become bit i of byte j."""
    numbers = np.arange(2**16, dtype=UINT32)
    return np.asarray(sum((numbers >> bit & 1) << (bit % 4 * 8 + bit // 4) for bit in range(16)))


def _scales_and_minimums(words: Array) -> Array:
    """They have 6 bits each. Those of the last four groups have their top 2 bits above those of the first four."""
    firsts, rest = words[1:3], np.stack([words[3], words[3] >> 4])
    both = np.stack([firsts & 63 * EACH_BYTE, rest & 15 * EACH_BYTE | firsts >> 2 & 48 * EACH_BYTE])
    pairs = np.stack([both & 0xFFFF, both >> 16], 1).reshape(4, 2, -1)  # Of two groups, for each row.
    apart = pairs & 0xFF | (pairs & 0xFF00) << 8
    return np.concatenate([words[:1], apart[:, 0] | apart[:, 1] << 8])


class Blocks(NamedTuple):
    weights: int  # Of two of GGML's blocks, where those have only one group.
    nbytes: int
    parts: Callable[[Array], _Parts]
    offset: int = 0
    has_minimums: bool = False

    @property
    def scale_rows(self) -> int:
        return 1 if self.weights == 2 * GROUP else 5

    @property
    def span(self) -> int:
        """The weights that share a scale."""
        return GROUP // 2 if self.scale_rows > 1 and not self.has_minimums else GROUP


Q8_0, Q4_0, Q5_0 = Blocks(64, 68, _q8_0), Blocks(64, 36, _q4_0, offset=8), Blocks(64, 44, _q5_0, offset=16)
Q4_K, Q5_K = Blocks(256, 144, _q4_k, has_minimums=True), Blocks(256, 176, _q5_k, has_minimums=True)
Q6_K = Blocks(256, 210, _q6_k, offset=32)


def rows_of(words: Array, blocks: Blocks) -> Array:
    """From the words that a file has for each block."""
    scales, *planes = blocks.parts(words)
    groups = [plane.reshape(blocks.weights // GROUP, -1, words.shape[-1]) for plane in planes]
    return np.concatenate([scales, np.concatenate(groups, 1).reshape(-1, words.shape[-1])])


def weights_of(rows: Array, blocks: Blocks, bits: int) -> Array:
    """As float32, [blocks, weights]."""
    count = rows.shape[-1]
    groups = rows[blocks.scale_rows :].reshape(-1, bits, count)
    words = groups.reshape(-1, count) if bits == 8 else LOW.unpacked(groups[:, :4])
    if 4 < bits < 8:
        words |= high_plane(bits).unpacked(groups[:, 4:]) << 4
    codes = np.ascontiguousarray(words.T).view(np.int8).reshape(count, -1, blocks.span) - np.int8(blocks.offset)
    head = np.ascontiguousarray(rows[: blocks.scale_rows].T)
    halves, units = head[:, :1].view(FLOAT16).astype(FLOAT32), head[:, 1:].view(np.int8)
    if blocks.has_minimums:
        values = (halves[:, :1] * units[:, ::2])[..., None] * codes - (halves[:, 1:] * units[:, 1::2])[..., None]
    else:
        values = (halves[:, :1] * units if units.size else halves)[..., None] * codes
    return np.asarray(values.reshape(count, -1))
