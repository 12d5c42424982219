"""GGML's blocks of quantized weights, which GGUF files hold, and the rows of words that their bits are moved into.

A weight is `scale * (code - offset) - minimum`. A block's rows are first its scales, and then the codes of each group
of 32 weights: four words with their low 4 bits, and a word for each further bit. Neighbouring codes lie in neighbouring
bytes. The first 16 have the low half of each byte of the four words, and the high bits fill a word's bytes from the
lowest bit up, four codes at a time. Codes of 8 bits are signed bytes.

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


def _transposed(words: Array) -> Array:
    """In [any, n, any, blocks] with n fields to a byte, swaps field j of word i with field i of word j."""
    count = words.shape[1]
    for distance in (distance for distance in (1, 2, 4) if distance < count):
        pairs, bits = words.reshape(len(words), -1, 2, distance, *words.shape[2:]), 8 // count * distance
        first, second = pairs[:, :, 0], pairs[:, :, 1]
        change = first >> bits
        change ^= second
        change &= 255 // (2**bits + 1) * EACH_BYTE  # The lower of each two runs of so many bits.
        second ^= change
        change <<= bits
        first ^= change
    return words


_Parts = tuple[Array, ...]  # The rows of scales, those of the low bits, and any of the high bits.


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
    """In the file, each byte is shared by two groups."""
    return _scales_and_minimums(words), _transposed(words[-32:].reshape(4, 2, 4, -1))


def _q5_k(words: Array) -> _Parts:
    """In the file, each byte of high bits is shared by all eight groups."""
    return *_q4_k(words), _transposed(words[4:12].reshape(1, 8, 1, -1))


def _q6_k(words: Array) -> _Parts:
    """In the file, a byte of low bits is shared with the next group but one, and a byte of high bits by four groups."""
    low = _transposed(words[:32].reshape(4, 2, 4, -1)).reshape(2, 2, 2, 4, -1).swapaxes(1, 2)
    high = _transposed(words[32:48].reshape(4, 4, 1, -1)).reshape(2, 2, 4, -1).swapaxes(1, 2)
    return words[[52, 48, 49, 50, 51]], low, high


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
    parts: Callable[[Array], _Parts]  # From the words that a file has for each block, which it may change.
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


def _unpacked(words: Array, bits: int) -> Array:
    """From [groups, words, blocks], the fields of each byte apart: [groups, fields, words, blocks]."""
    return np.asarray(words[:, None] >> np.arange(0, 8, bits, dtype=UINT32)[:, None, None] & (2**bits - 1) * EACH_BYTE)


def weights_of(rows: Array, blocks: Blocks, bits: int) -> Array:
    """As float32, [blocks, weights]."""
    count = rows.shape[-1]
    groups = rows[blocks.scale_rows :].reshape(-1, bits, count)
    words = (groups if bits == 8 else _unpacked(groups[:, :4], 4)).reshape(-1, count)
    if 4 < bits < 8:
        words |= _unpacked(groups[:, 4:], bits - 4).swapaxes(1, 2).reshape(-1, count) << 4
    codes = np.ascontiguousarray(words.T).view(np.int8).reshape(count, -1, blocks.span) - np.int8(blocks.offset)
    head = np.ascontiguousarray(rows[: blocks.scale_rows].T)
    halves, units = head[:, :1].view(FLOAT16).astype(FLOAT32), head[:, 1:].view(np.int8)
    if blocks.has_minimums:
        values = (halves[:, :1] * units[:, ::2])[..., None] * codes - (halves[:, 1:] * units[:, 1::2])[..., None]
    else:
        values = (halves[:, :1] * units if units.size else halves)[..., None] * codes
    return np.asarray(values.reshape(count, -1))
